"""Private: results as text for a terminal."""
