"""The kinds of stance. They are apart from it so that `heartbeat status` can have them without importing msgspec."""

from enum import StrEnum


class Doing(StrEnum):
    MOVING = "moving"  # Its progress is counted, and advances.
    WORKING = "working"  # No count advances, but it computes, moves bytes, or its children do.
    RESTING = "resting"  # It waits for work, and none is waiting.
    WAITING = "waiting"  # It is blocked in a call that waits for others.
    STILL = "still"  # It is in code of its own, and nothing moves.
    ENDED = "ended"
    UNKNOWN = "unknown"  # We cannot see.


class Standstill(StrEnum):
    """What is seen to stand still, which decides how soon that is confirmed."""

    LOOP = "loop"  # The program's own loop, or a job of ranks.
    BACKLOG = "backlog"  # A service at which work waits.
    TASK = "task"  # One task or request, which may only be slow.
    # Never confirmed: a task that its framework will end if it goes on for too long, or a wait for something
    # elsewhere that may yet come.
    LIMITED = "limited"
    DEADLOCK = "deadlock"  # Threads or processes that are proven to wait for each other.


TASKS = frozenset({Standstill.BACKLOG, Standstill.TASK, Standstill.LIMITED})
