"""Private: the monitor's settings, and the reading of YAML and JSON files."""
