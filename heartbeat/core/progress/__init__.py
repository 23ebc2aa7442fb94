"""Private: judging one worker, and an agent's table of workers."""
