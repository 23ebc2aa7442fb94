"""The other containers of a sidecar's pod, where they share one process namespace.

A container's command is started from outside that namespace, so its parent's pid is 0 there. The same holds for
`kubectl exec` and probes, which inherit its variables. So of those with one HEARTBEAT_NAME, the oldest counts.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.sources.base import Setup, Source
from heartbeat.agent.sources.process import ProcessSource
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.model.observation import Observation, Role
from heartbeat.core.text import printable
from heartbeat.system.logs import log
from heartbeat.system.tasks import keep_thread

_LOOK_EVERY = 1.0
# Looks. The other containers start after the sidecar, and their images may take long to pull.
_WARN_AFTER = 60
_MOST_PROCESSES = 4096
_NOTHING = (
    "no other container is in sight; the pod needs shareProcessNamespace, one user for all, and HEARTBEAT_NAME"
    " in each container to watch"
)


class _Command(NamedTuple):
    name: str
    group: str
    process: ProcessSource


class ContainerSource(Source):
    WATCHES_PID = True

    def __init__(self) -> None:
        self._found: deque[_Command] = deque()  # Filled by a thread.
        self._commands: list[_Command] = []
        self._watched: dict[str, _Command] = {}  # By incarnation, as of the last poll.
        self._launchers: set[str] = set()
        self._closed = threading.Event()
        self._wake: Callable[[], None] = lambda: None

    @classmethod
    def create(cls, value: Any, setup: Setup) -> Source:
        return cls()

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        keep_thread(self._keep_looking, "heartbeat-containers")

    def poll(self, now: float) -> Sequence[Observation]:
        while self._found:
            self._commands.append(self._found.popleft())
            self._commands[-1].process.start(self._wake)
        lives = [(command, seen) for command in self._commands for seen in command.process.poll(now)]
        self._commands = [command for command, _ in lives]
        self._watched = {seen.incarnation: command for command, seen in lives}
        self._launchers &= self._watched.keys()
        return [replace(seen, name=command.name, group=command.group) for command, seen in lives]

    def amend(self, workers: Sequence[Observation], now: float) -> Sequence[Observation]:
        """Beneath a start script, the program that reports has the container's name, and the script gives way."""
        taken = {(w.group, w.name) for w in workers if w.incarnation not in self._watched and not w.ending}
        for seen in workers:
            if (
                seen.incarnation in self._watched
                and not seen.expects_progress
                and (seen.group, seen.name) in taken
            ):
                self._launchers.add(seen.incarnation)
        return [
            replace(seen, name=f"{seen.name[: NAME_LENGTH - 9]}.launcher", role=Role.LAUNCHER)
            if seen.incarnation in self._launchers
            else seen
            for seen in workers
        ]

    def forget(self, incarnation: str) -> None:
        if command := self._watched.get(incarnation):
            command.process.forget(incarnation)

    def close(self) -> None:
        self._closed.set()
        for command in self._commands:
            command.process.close()

    def _keep_looking(self) -> None:
        names: dict[tuple[int, int], tuple[str, str]] = {}  # By birth and pid: the name and group.
        listed: set[tuple[int, int]] = set()
        in_vain = 0
        while True:
            names = {key: names.get(key) or _name_of(key[1]) for key in sorted(_started_from_outside())}
            oldest = {named: key for key, named in reversed(names.items()) if named[0]}
            for (name, group), key in oldest.items():
                if key not in listed and (process := _watch(key[1])):
                    self._found.append(_Command(name, group, process))
                    self._wake()
            listed = set(oldest.values())
            # One that has no name yet may be the runtime's own program, about to become the container's command.
            names = {key: named for key, named in names.items() if named[0]}
            if (in_vain := 0 if listed else in_vain + 1) == _WARN_AFTER:
                log.warning(_NOTHING)
            if self._closed.wait(_LOOK_EVERY):
                return


def _started_from_outside() -> list[tuple[int, int]]:
    stats = ((pid, procfs.stat(f"/proc/{pid}")) for pid in procfs.numbers_in("/proc", _MOST_PROCESSES))
    return [
        (stat.born, pid)
        for pid, stat in stats
        if stat and not stat.parent and not stat.ended and pid != os.getpid()
    ]


def _name_of(pid: int) -> tuple[str, str]:
    env = procfs.environment(pid)
    name, group = (
        printable(env.get(key, "").strip(), NAME_LENGTH) for key in ("HEARTBEAT_NAME", "HEARTBEAT_GROUP")
    )
    return name, group or "default"


def _watch(pid: int) -> ProcessSource | None:
    try:
        return ProcessSource(pid, presume_clean=True)
    except UsageError:  # It has just ended.
        return None
