"""Private: the mapped file through which a worker reports."""
