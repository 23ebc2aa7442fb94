"""Finds the system's id of each thread in a dump, by which its stack is matched with what the kernel says of it.

py-spy gives no id for Python 3.10 and older unless it may pause the process. And for a process in a container it
gives the id that the thread has in there.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from heartbeat.agent.outside.kernel import procfs

_RECORD_BYTES = 1024  # Every C library keeps a thread's id near the start of its record of that thread.


def system_ids(pid: int, threads: Sequence[tuple[int | None, int]]) -> list[int]:
    """Each of `threads` is the id that py-spy gave, and the address of the thread's record. 0 stands for unknown."""
    try:
        ours = {int(name) for name in os.listdir(f"/proc/{pid}/task")}
    except OSError:
        return [told or 0 for told, _ in threads]
    known = (
        {id: id for id in ours}
        if innermost_id(pid, pid) == pid
        else {innermost_id(pid, id): id for id in ours}
    )
    return [known.get(told or 0) or _from_record(pid, address, known) for told, address in threads]


class InnerThreads:
    """Turns the id that a thread has inside its container into ours. 0 stands for unknown."""

    def __init__(self) -> None:
        self._known: dict[int, int] = {}

    def outer(self, pid: int, inner: int) -> int:
        if pid and inner not in self._known:
            with contextlib.suppress(OSError):
                listed = {int(name) for name in os.listdir(f"/proc/{pid}/task")}
                self._known = {theirs: ours for theirs, ours in self._known.items() if ours in listed}
                self._known |= {innermost_id(pid, id): id for id in listed.difference(self._known.values())}
            self._known.setdefault(inner, 0)
        return self._known.get(inner, 0)


def innermost_id(pid: int, id: int) -> int:
    """The id under which that thread knows itself, which in a container is not the one that we see."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"NSpid:.*?(\d+)\n", Path(f"/proc/{pid}/task/{id}/status").read_bytes()):
            return int(found[1])
    return id


def _from_record(pid: int, address: int, known: dict[int, int]) -> int:
    """The place of the id differs between libraries, so it is the one id of the process that the record holds."""
    record = procfs.memory(pid, address, _RECORD_BYTES)
    words = memoryview(record.ljust(_RECORD_BYTES, b"\0")).cast("i")
    found = {known[word] for word in words if word in known}
    if len(found) > 1:
        # In a container the process's own id is a small number, which may be there by chance.
        found.discard(pid)
    return found.pop() if len(found) == 1 else 0
