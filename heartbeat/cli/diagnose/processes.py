"""The processes of this host at one moment, and what each is by the look of it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import psutil

from heartbeat.agent.outside.kernel import procfs
from heartbeat.worker import identity, launchers

T = TypeVar("T")

READ_SECONDS = 1.0  # Reading the command line of a process that hangs in the kernel can hang too.
_OURS = ("heartbeat", "heartbeatd")


@dataclass(eq=False)
class Process:
    pid: int
    parent: int
    user: int
    name: str
    ended: bool = False

    @cached_property
    def command(self) -> list[str]:
        """Empty for a thread of the kernel."""
        return self._read(psutil.Process.cmdline, [self.name])

    @cached_property
    def program(self) -> str:
        return self._read(psutil.Process.exe, "")

    @cached_property
    def variables(self) -> Mapping[str, str]:
        return self._read(psutil.Process.environ, {})

    @cached_property
    def streams(self) -> list[str]:
        """What its standard input, output and error are, such as `pipe:[4711]`."""
        return [procfs.link(f"/proc/{self.pid}/fd/{number}") for number in range(3)]

    @cached_property
    def job(self) -> str:
        """The name of the job in which it is one of several ranks or tasks, if it is."""
        place = launchers.placement(self.variables)
        if not place or place.world_size < 2 or identity.command_rank(self.variables, self.command) is None:
            return ""
        return identity.group_name(self.variables, self.command, self.pid)

    @cached_property
    def network(self) -> str:
        return procfs.link(f"/proc/{self.pid}/ns/net")

    @property
    def subcommand(self) -> str:
        """`run` for `heartbeat run`, however that was started. Empty for any other program."""
        words = self.command
        if words and os.path.basename(words[0]).startswith("python"):
            words = [word for word in words[1:] if not word.startswith("-")]
        return words[1] if len(words) > 1 and os.path.basename(words[0]) in _OURS else ""

    def _read(self, read: Callable[[psutil.Process], T], otherwise: T) -> T:
        def attempt() -> T | None:
            with contextlib.suppress(psutil.Error, OSError):
                return read(psutil.Process(self.pid))
            return None

        found = procfs.within(READ_SECONDS, attempt)
        return otherwise if found is None else found


class ProcessTable:
    def __init__(self, processes: Iterable[Process]) -> None:
        self.by_pid = {process.pid: process for process in processes}
        self._children: dict[int, list[Process]] = {}
        for process in self.by_pid.values():
            if process.parent != process.pid:
                self._children.setdefault(process.parent, []).append(process)

    @classmethod
    def read(cls) -> "ProcessTable":
        return cls(filter(None, map(_process, psutil.pids())))

    def children(self, process: Process) -> list[Process]:
        return self._children.get(process.pid, [])

    def tops(self) -> list[Process]:
        """Those whose parent we cannot see: the first process, and whatever has entered a container."""
        return [one for one in self.by_pid.values() if next(self.ancestors(one), None) is None]

    def ancestors(self, process: Process) -> Iterator[Process]:
        """The nearest first. Pids that were reused while we read can make a circle."""
        seen = {process}
        while (parent := self.by_pid.get(process.parent)) and parent not in seen:
            seen.add(process := parent)
            yield parent

    def families(self, roots: Iterable[Process]) -> set[Process]:
        """These and all their descendants."""
        found, pending = set(), list(roots)
        while pending:
            if (process := pending.pop()) not in found:
                found.add(process)
                pending += self.children(process)
        return found


def _process(pid: int) -> Process | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            # A main thread that left before the others shows as a zombie too.
            ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            # psutil would read the command line to complete a long name.
            name = os.fsdecode(procfs.read(f"/proc/{pid}/comm")).strip() or process.name()
            return Process(pid, process.ppid(), process.uids().real, name, ended)
    except psutil.Error:
        return None
