"""Private: when to act: rules, their budget, leases and restarts."""
