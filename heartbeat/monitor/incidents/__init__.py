"""Private: what counts as an incident, and the evidence kept of it."""
