"""Looks on the node for what the API only names: a container's process, its records, and what is left of its pod."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from heartbeat.agent.kubernetes import cgroups, records
from heartbeat.agent.kubernetes.containers import Container
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.probes.kernel_files import text_of
from heartbeat.system.tasks import in_thread

_READ_SECONDS = 1.0
_EAGER_FOR, _THEN_EVERY = 30.0, 30.0  # A search reads the host's whole tree of cgroups.
_SANDBOX = "pause"


class Finder:
    """Its readings are made in a thread, and applied on the loop to the containers that `is_watched` by then."""

    def __init__(self, is_watched: Callable[[Container], bool], wake: Callable[[], None]) -> None:
        self._is_watched, self._wake = is_watched, wake
        self._searched_at = 0.0

    async def find_processes(self, containers: Sequence[Container]) -> None:
        now = time.monotonic()
        sought = [one for one in containers if not (one.pid or one.fate.died)]
        if not sought or (
            all(now - one.known_at > _EAGER_FOR for one in sought) and now - self._searched_at < _THEN_EVERY
        ):
            return
        self._searched_at = now

        def search() -> list[tuple[Container, Path, cgroups.Process]]:
            roots = cgroups.hierarchies(text_of("/proc/self/mountinfo"))
            places, found = cgroups.locate({one.id for one in sought}, roots), []
            for one in sought:
                if one.id in places and (process := cgroups.first_process(places[one.id])):
                    one.folder = _folder_of(process.pid)
                    found.append((one, places[one.id], process))
            return found

        for container, cgroup, process in await in_thread(search, "heartbeat-cgroups"):
            if self._is_watched(container) and container.fate.died is None:
                container.attach(cgroup, process, self._wake)
                self._wake()

    async def find_records(self, containers: Sequence[Container]) -> None:
        """A program makes its folder with its first record, which may be at any time."""
        sought = [(one, one.folder) for one in containers if one.pid and one.folder and not one.fate.died]

        def search() -> list[tuple[Container, int]]:
            opened = ((one, records.open_folder(one.pid, folder)) for one, folder in sought)
            return [(one, descriptor) for one, descriptor in opened if descriptor is not None]

        for container, descriptor in await in_thread(search, "heartbeat-records") if sought else ():
            info = os.fstat(descriptor)
            # The containers of a pod may share a volume. Its records are then read once, for the first of them.
            beside = (one for one in containers if one.pod.metadata.uid == container.pod.metadata.uid)
            taken = any(one.folder_id == (info.st_dev, info.st_ino) and not one.fate.died for one in beside)
            if taken or not self._is_watched(container):
                os.close(descriptor)
            else:
                container.folder, container.folder_id = None, (info.st_dev, info.st_ino)
                container.read_records_in(descriptor, self._wake)

    async def look_at_pod(self, dead: Container) -> str:
        """For a death that the kubelet has not told. Returns the id of a container that has begun in the pod since."""
        pod = dead.cgroup and cgroups.pod_around(dead.cgroup, dead.pod.metadata.uid)
        if pod is None or dead.fate.died is None:
            return ""
        died_at = dead.fate.died.at

        def look() -> tuple[bool, str]:
            firsts = ((cgroup, cgroups.first_process(cgroup)) for cgroup in cgroups.containers_in(pod))
            began = [
                cgroups.container_of(cgroup)
                for cgroup, first in firsts
                if first and first.stat.name != _SANDBOX and time.monotonic() - first.stat.age > died_at - 1
            ]
            return not cgroups.pids_in(pod), began[0] if len(began) == 1 else ""

        dead.fate.torn_down, successor = await in_thread(look, "heartbeat-cgroups")
        return successor


def _folder_of(pid: int) -> PurePosixPath | None:
    return procfs.within(_READ_SECONDS, lambda: records.folder_of(pid))
