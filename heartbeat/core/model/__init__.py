"""Private: the data that passes between the parts."""
