"""Private: the monitor's settings, from its file and its flags."""
