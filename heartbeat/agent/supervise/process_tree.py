"""Some processes and all their descendants, whatever process groups or sessions they have moved to."""

import contextlib
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable

import psutil

KILL_AFTER = 5.0  # From SIGTERM to SIGKILL.
TERMINATE = (signal.SIGTERM, signal.SIGCONT)  # A stopped process acts on no signal but SIGKILL.


def can_see_processes() -> bool:
    """False where /proc belongs to another pid namespace, so that its numbers name other processes."""
    try:
        return sys.platform != "linux" or os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def descendants() -> set[int]:
    """Of this process. It seldom has any at its start, and then /proc need not be read."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    except AttributeError:  # macOS before Python 3.13.
        pass
    return ProcessTree([os.getpid()]).living()


class ProcessTree:
    """Members are known by pid and start time, so a pid that was given out again is never signalled.

    This process is never a member. Its descendants are only if it is one of the roots.
    """

    def __init__(self, roots: Iterable[int]) -> None:
        self._members: set[psutil.Process] = set()
        for pid in roots if can_see_processes() else ():
            with contextlib.suppress(psutil.Error):
                self._members.add(psutil.Process(pid))

    def living(self, spared: Collection[int] = ()) -> set[int]:
        """Looks for new descendants, except at and beneath the `spared`. Reads all of /proc."""
        children = defaultdict(list)
        for pid in psutil.pids() if self._members else ():
            if pid not in spared and pid != os.getpid():
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    children[process.ppid()].append(process)
        found = [member for member in self._members if member.is_running()]
        for member in found:
            found.extend(children.pop(member.pid, ()))
        self._members = set(filter(_is_alive, found))
        return {member.pid for member in self._members} - {os.getpid()}

    def send(self, *signals: int) -> None:
        """To the members as last found."""
        for number in signals:
            for member in self._members:
                if member.pid != os.getpid():
                    with contextlib.suppress(psutil.Error):
                        member.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has exited looks like a zombie while the others run on.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
