"""What the workers of a container are called. It reads nothing.

Dots join the parts, as in the cluster's own names. A slash would be taken for the one in `GROUP/WORKER`.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from heartbeat.agent.kubernetes.pods import Pod
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.model.observation import Observation, Role
from heartbeat.core.text import printable

_INTERCHANGEABLE = ("Deployment", "ReplicaSet", "DaemonSet")  # Their pods have no number, so none has a rank.
_ONE_JOB = ("Pod", "PyTorchJob")


class Names:
    """For one container. `first` is the incarnation of its first process."""

    def __init__(self, pod: Pod, container: str, first: str) -> None:
        metadata, self._owner = pod.metadata, pod.owner
        # Its owner runs no other job of ranks beside this pod's.
        self.only_job = self._owner.kind in _ONE_JOB
        self._pod, self._namespace, self._first = metadata.name, metadata.namespace, first
        self._stem = metadata.name if container == pod.main_container else f"{metadata.name}.{container}"
        self._attributes = {"pod": f"{metadata.namespace}/{metadata.name}"}
        # These last, since a launcher is still one when its workers have ended.
        self._group = self._in_namespace(self._owner.name)
        self._launches = False

    def give(self, workers: Sequence[Observation]) -> list[Observation]:
        for seen in workers:
            # Each replica of a server may be a job of ranks. In one group they would be compared with each other.
            if seen.lockstep and not self.only_job and self._is_all_in_the_pod(seen):
                self._group = self._in_namespace(self._pod)
            self._launches |= seen.role is Role.WORKER and seen.incarnation != self._first
        return [
            replace(
                self._as_launcher(seen),
                name=printable(self._name(seen), NAME_LENGTH),
                group=self._group,
                attributes={**seen.attributes, **self._attributes},
            )
            for seen in workers
        ]

    def _as_launcher(self, seen: Observation) -> Observation:
        silent = seen.incarnation == self._first and not (seen.expects_progress or seen.lockstep)
        return replace(seen, role=Role.LAUNCHER) if silent and self._launches else seen

    def _name(self, seen: Observation) -> str:
        if seen.incarnation == self._first:
            return self._stem
        if seen.rank is not None and seen.role is not Role.CHILD:
            return f"{self._stem}.rank{seen.rank}" + ".launcher" * (seen.role is Role.LAUNCHER)
        if seen.found:
            return seen.name  # A child that has died is named after its parent.
        # A worker's own name has that of its host in it, which is the pod's.
        return f"{self._stem}.{seen.name.replace(f'-{self._pod}', '', 1)}"

    def _is_all_in_the_pod(self, seen: Observation) -> bool:
        if seen.local_world_size or seen.world_size <= 1:
            return seen.local_world_size >= seen.world_size or seen.world_size <= 1
        return self._owner.kind in _INTERCHANGEABLE

    def _in_namespace(self, name: str) -> str:
        return f"{printable(name, NAME_LENGTH - len(self._namespace) - 1)}.{self._namespace}"
