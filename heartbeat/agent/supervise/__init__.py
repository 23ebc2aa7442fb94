"""Private: starting, signalling and stopping processes."""
