"""Private: durations, targets and shards as people write them."""
