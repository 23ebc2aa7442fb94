"""Private: the worker library's records as a source."""
