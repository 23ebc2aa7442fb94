"""Private: systemd's notify protocol as a source."""
