"""Private: the watchdog, and its session with each target."""
