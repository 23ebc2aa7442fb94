"""Private: taking a worker's stacks, and finding the user's line in them."""
