"""Private: what a monitor knows of its fleet: membership, reachability and published verdicts."""
