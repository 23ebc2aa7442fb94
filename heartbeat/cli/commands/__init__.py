"""Private: one module for each command."""
