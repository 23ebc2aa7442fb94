"""What is read of programs in other languages than Python, whose system calls alone may not tell a hang from rest.

Go (`goroutines.py`) and shell scripts (`scripts.py`) each have a follower, which reads a process at each look and
gives an `Insight`. `insights.py` chooses the follower, and `rules.py` says what follows for the worker.
"""
