"""Private: reads a running Python, and finds where its threads and coroutines are.

`schedule.py` decides when, and `stacks.py` reads and remembers. `places.py` turns one stack into a `Place`.
`coroutines.py` and `tasks.py` do the same for asyncio, and `circling.py` follows the threads that go round a loop.
"""
