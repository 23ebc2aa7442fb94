"""Private: wires an agent, a monitor and their servers into one process."""
