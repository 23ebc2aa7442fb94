"""One start of one container: its first process, its records, and what the kubelet has said of it."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from heartbeat.agent import process_state
from heartbeat.agent.kubernetes.cgroups import Process, pids_of_pod
from heartbeat.agent.kubernetes.endings import UNEXPLAINED, Fate, ending_told, settle
from heartbeat.agent.kubernetes.naming import Names
from heartbeat.agent.kubernetes.pods import Pod, Terminated
from heartbeat.agent.sources.record.source import Permitted, RecordSource
from heartbeat.core.model.observation import Ending, Observation
from heartbeat.core.privacy import Ours
from heartbeat.system.resources import out_of_descriptors
from heartbeat.worker.record import layout

UNSEEN = "the node agent finds no process in its cgroup; it needs hostPID, and cannot see into a sandbox"

_FOUND_WITHIN = 15.0
# An ending keeps its row for this long before the next start takes it, or nobody would see it.
_SHOWN_FOR = 3.0


class Container:
    """For the agent's loop. `before` is the start that came before this one."""

    def __init__(self, id: str, name: str, pod: Pod, before: "Container | None", now: float) -> None:
        self.id, self.name, self.pod = id, name, pod
        self.incarnation = f"container-{id[:24]}"
        self.names = Names(pod, name, self.incarnation)
        self.fate = Fate(restarts=pod.restarts_containers)
        self.known_at = self.started_at = now
        self.ended_at: float | None = None  # When its ending was first given to be judged.
        self.cgroup: Path | None = None
        self.pid = 0
        self.folder: PurePosixPath | None = None  # Where its records would be, while they are not found.
        self.folder_id: tuple[int, int] | None = None  # The device and inode, once they are.
        self._before = before
        self._born = 0
        self._listed = False
        self._in_status = True
        self._pidfd: int | None = None
        self._descriptor: int | None = None
        self.reader: RecordSource | None = None

    def hear(self, pod: Pod, starts: Mapping[str, Terminated | None], now: float) -> None:
        """Take each version of its pod, in order. `starts` are those that its status has, by id."""
        self.pod, fate, told = pod, self.fate, starts.get(self.id)
        self._in_status = self.id in starts and not pod.gone
        # A controller may delete a pod because it has failed, and that excuses nothing.
        if fate.told is None or pod.eviction:
            fate.departure = pod.departure
        if told and fate.told is None:
            fate.told, fate.told_at = told, now
        if told and not self.pid and fate.died is None:
            self.started_at = _monotonic(told.started_at or told.finished_at, now)
            fate.died = ending_told(told, _monotonic(told.finished_at, now))

    def attach(self, cgroup: Path, process: Process, wake: Callable[[], None]) -> None:
        self.cgroup, self.pid, self._born = cgroup, process.pid, process.stat.born
        self.started_at = time.monotonic() - process.stat.age
        if (pidfd := process_state.open_pidfd(self.pid)) is None:
            return
        if self._state() == "X":  # It ended after it was found, and the number may be another's by now.
            os.close(pidfd)
            return

        def on_death() -> None:
            loop.remove_reader(pidfd)
            wake()

        self._pidfd, loop = pidfd, asyncio.get_running_loop()
        loop.add_reader(pidfd, on_death)

    def read_records_in(self, descriptor: int, wake: Callable[[], None]) -> None:
        """The folder may be on a volume that it shares with a pod which has not opted in."""
        cgroup, uid = self.cgroup, self.pod.metadata.uid
        only = Permitted(lambda: pids_of_pod(cgroup, uid) if cgroup else (), _own_namespace(self.pid))
        self._descriptor = descriptor
        self.reader = RecordSource(Path(f"/proc/self/fd/{descriptor}"), only=only)
        self.reader.start(wake)

    def life(self, now: float) -> Observation | None:
        """That of its first process. None while that is still being looked for."""
        fate, state = self.fate, self._state() if self.pid and self.fate.died is None else None
        if state is not None and state in "ZX":
            # With no descriptor of it, its number is its own only while it is a zombie.
            known = state == "Z" or self._pidfd is not None
            code = process_state.returncode_of(self.pid, self._pidfd) if known else None
            fate.died = _unknown(now) if code is None else process_state.ending_of(code, now)
        if not (self.pid or fate.died):
            if now - self.known_at < _FOUND_WITHIN:
                return None
            if not self._in_status:  # A status keeps only two starts, and we have missed the end of this one.
                fate.died = _unknown(now)
        return Observation(
            incarnation=self.incarnation,
            name=self.name,
            started_at=self.started_at,
            pid=self.pid,
            stopped=state == "T",
            ending=fate.died and replace(fate.died, detail=Ours(fate.died.detail)),
            expects_progress=False,
            blind="" if self.pid or fate.died else Ours(UNSEEN),
        )

    def records(self, now: float) -> list[Observation]:
        """With names that no other container's can have, until `Names` gives the real ones."""
        if self.reader is None:
            return []
        found = []
        for seen in self.reader.poll(now):
            # A volume outlives its container, and keeps the records of the start before.
            if seen.pid or seen.started_at >= self.started_at - 1:
                parent = seen.parent and f"{self.incarnation}/{seen.parent}"
                own = f"{self.incarnation}/{seen.incarnation}"
                found.append(replace(seen, incarnation=own, parent=parent, group=self.incarnation))
            elif seen.ending:
                self.reader.forget(seen.incarnation)
        return found

    def present(self, workers: Sequence[Observation], hearing: bool, now: float) -> list[Observation]:
        """Its workers as they are to be judged: named, and with their endings explained.

        `hearing` is whether the API server answers, so that the kubelet's reason for an ending can still come.
        """
        if before := self._before:
            if before.ended_at is None or now - before.ended_at < _SHOWN_FOR:
                return []
            self._before = None
        named = self.names.give(workers)
        settled = [
            settle(seen, seen.incarnation == self.incarnation, self.fate, hearing, now) for seen in named
        ]
        first = next((seen for seen in settled if seen.incarnation == self.incarnation), None)
        # One that ended before we saw it would otherwise pass for a recovery from the crash before.
        if first is None or (first.dismissed == UNEXPLAINED and not self._listed):
            return []
        self._listed = True
        if first.ending and self.ended_at is None:
            self.ended_at = now
        return settled

    def close(self) -> None:
        if self.reader:
            self.reader.close()
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
        for descriptor in (self._pidfd, self._descriptor):
            if descriptor is not None:
                os.close(descriptor)
        self.reader = self._pidfd = self._descriptor = None

    def _state(self) -> str | None:
        """The letter that `ps` shows, and X if it is gone. None if we cannot tell."""
        stat = process_state.stat_of(self.pid)
        if not stat:
            return None if out_of_descriptors() else "X"
        if int(stat[process_state.STARTED]) != self._born:
            return "X"
        state = stat[process_state.STATE].decode()
        # A main thread that left before the others shows as a zombie too.
        return "S" if state == "Z" and int(stat[process_state.THREADS]) > 1 else state


def _own_namespace(pid: int) -> str:
    """That of its pids. Empty if it is the host's, which any pod may share."""
    try:
        namespace = os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return ""
    return "" if namespace == layout.pid_namespace() else namespace


def _unknown(now: float) -> Ending:
    return Ending(now, False, "ended with a status that the kubelet has not told", unknown=True)


def _monotonic(time_of_day: datetime | None, now: float) -> float:
    """The kubelet is on this host, so its clock is ours. It gives 1970 for a container that never started."""
    at = time_of_day.timestamp() if time_of_day else 0.0
    return now - max(time.time() - at, 0.0) if at > 0 else now
