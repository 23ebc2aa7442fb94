"""Private: a command's output as a source."""
