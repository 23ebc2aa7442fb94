"""Private: the fleet of `heartbeat demo`, and the faults played on it."""
