"""Private: reports by HTTP POST as a source, for programs in any language."""
