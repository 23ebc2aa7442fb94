"""The containers of the pods that have opted in, and what they are to the agent: two sources and a probe."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from heartbeat.agent.kubernetes import cgroups
from heartbeat.agent.kubernetes.containers import Container
from heartbeat.agent.kubernetes.deleted import Deleted
from heartbeat.agent.kubernetes.endings import OUT_OF_MEMORY
from heartbeat.agent.kubernetes.pods import ContainerStatus, Pod, Terminated, bare_id
from heartbeat.agent.probes.base import Probe, Probed
from heartbeat.agent.sources.base import Source
from heartbeat.core.model.cause import MEMORY, Cause
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.states import State

KUBELET = "kubelet"  # A kind of cause.

_RECENT = 60.0  # A container that ended longer before we heard of it is history, unless it is to start again.
_KEPT_FOR = 30.0  # After its ending, for its cause and its event.


class Containers(Source):
    """The first process of each. `drop_found` is told of a worker that was found in one that we no longer watch."""

    WATCHES_PID = True

    def __init__(self, drop_found: Callable[[str], None]) -> None:
        self.by_id: dict[str, Container] = {}
        self.homes: dict[str, Container] = {}  # By the incarnation of each worker. It is replaced whole.
        self.hearing: Callable[[], bool] = lambda: False
        self._drop_found, self._deleted = drop_found, Deleted()
        # By pod: the ids that we are done with, and that its status still has.
        self._over: dict[str, set[str]] = {}

    def take(self, pod: Pod, now: float) -> None:
        """Each version of a pod that has opted in."""
        uid = pod.metadata.uid
        told = {id: ended for status in pod.status.container_statuses for id, ended in _starts(status)}
        for status in pod.status.container_statuses:
            for id, ended in _starts(status):
                known = id in self.by_id or id in self._over.get(uid, ())
                if not known and _is_news(status, ended, pod):
                    self.add(id, status.name, pod, now)
        for container in self.of_pod(uid):
            container.hear(pod, told, now)
        self._deleted.note(pod, (), now)
        self._over[uid] = self._over.get(uid, set()) & told.keys()
        if pod.gone or not self._over[uid]:
            del self._over[uid]

    def add(self, id: str, name: str, pod: Pod, now: float) -> None:
        before = [one for one in self.of_pod(pod.metadata.uid) if one.name == name]
        self.by_id[id] = Container(id, name, pod, before[-1] if before else None, now)

    def withdraw(self, pod: Pod) -> None:
        for container in self.of_pod(pod.metadata.uid):
            self.by_id.pop(container.id).close()
        self._over.pop(pod.metadata.uid, None)
        self._deleted.forget(pod)

    def of_pod(self, uid: str) -> list[Container]:
        return [one for one in self.by_id.values() if one.pod.metadata.uid == uid]

    def pids(self) -> set[int]:
        """All that may be read. Any thread may ask, and it blocks."""
        places = [one.cgroup for one in list(self.by_id.values()) if one.cgroup]
        return set().union(*map(cgroups.pids_in, places))

    def poll(self, now: float) -> Sequence[Observation]:
        for container in [one for one in self.by_id.values() if now - (one.ended_at or now) > _KEPT_FOR]:
            self.by_id.pop(container.id).close()
            if not container.pod.gone:
                self._over.setdefault(container.pod.metadata.uid, set()).add(container.id)
        return [seen for container in self.by_id.values() if (seen := container.life(now))]

    def amend(self, workers: Sequence[Observation], now: float) -> Sequence[Observation]:
        firsts = {container.incarnation: container for container in self.by_id.values()}
        homes: dict[str, Container] = {}
        inside: dict[Container, list[Observation]] = {}
        for seen in workers:
            # One that was found from outside keeps its incarnation when it begins to report. If that was
            # before this agent began, only the group of its record tells its container.
            home = firsts.get(seen.incarnation.partition("/")[0]) or self.homes.get(seen.incarnation)
            home = home or self.homes.get(seen.parent) or firsts.get(seen.group)
            if home and self.by_id.get(home.id) is home:
                homes[seen.incarnation] = home
                inside.setdefault(home, []).append(seen)
            else:
                self._drop_found(seen.incarnation)
        self.homes, shown = homes, self._deleted.last_starts(now)
        for container, own in inside.items():
            shown += (judged := container.present(own, self.hearing(), now))
            self._deleted.note(container.pod, judged, now)
        return shown

    def close(self) -> None:
        while self.by_id:
            self.by_id.popitem()[1].close()


class Records(Source):
    """The workers inside them that report, through adapters or calls."""

    def __init__(self, containers: Containers) -> None:
        self._containers = containers

    def poll(self, now: float) -> Sequence[Observation]:
        return [seen for container in self._containers.by_id.values() for seen in container.records(now)]

    def forget(self, incarnation: str) -> None:
        for reader, record in self._find(incarnation):
            reader.forget(record)

    def request_stop(self, incarnation: str) -> bool:
        return any(reader.request_stop(record) for reader, record in self._find(incarnation))

    def _find(self, incarnation: str) -> Iterator[tuple[Source, str]]:
        first, _, record = incarnation.partition("/")
        containers = self._containers.by_id.values()
        return ((one.reader, record) for one in containers if one.reader and one.incarnation == first)


class KubeletProbe(Probe):
    """Gives the kubelet's reason for the death of a container as the cause of the workers that died with it."""

    OPEN = True

    def __init__(self, containers: Containers) -> None:
        self._containers = containers

    def look(self, workers: Sequence[Probed], now: float) -> Iterator[tuple[str, Cause]]:
        for report, _ in workers:
            container = self._containers.homes.get(report.incarnation)
            if report.state is not State.CRASHED or container is None:
                continue
            reason = container.fate.told.telling_reason if container.fate.told else ""
            if failure := container.pod.failure:
                yield report.incarnation, Cause(KUBELET, failure)
            elif reason == OUT_OF_MEMORY:
                # Its other ranks may have died of losing the one that was killed.
                if report.signal == signal.SIGKILL or report.incarnation == container.incarnation:
                    yield report.incarnation, Cause(MEMORY, f"killed for memory: the kubelet says {reason}")
            elif reason:
                yield report.incarnation, Cause(KUBELET, f"the kubelet says {reason}")


def _starts(status: ContainerStatus) -> Iterator[tuple[str, Terminated | None]]:
    """The id of the start before and of the present one, as far as there are any, each with its ending."""
    for ended in (status.last_state.terminated, status.state.terminated):
        if ended and (
            id := ended.container_id or (status.container_id if ended is status.state.terminated else "")
        ):
            yield bare_id(id), ended
    if status.state.running is not None and status.container_id:
        yield bare_id(status.container_id), None


def _is_news(status: ContainerStatus, ended: Terminated | None, pod: Pod) -> bool:
    """Whether a start that we have not seen is worth listing. One that is over counts only if it is the latest."""
    if ended is None or pod.gone:
        return not pod.gone
    if ended is not status.state.terminated:
        return status.state.waiting is not None
    return time.time() - (ended.finished_at.timestamp() if ended.finished_at else -math.inf) < _RECENT
