"""What the kernel tells of a process in any language: its files in /proc, its system calls, its sockets, and who is
at the other end of each wait. Nothing here remembers or judges; `followed.py` and `reader.py` do the remembering.
"""
