"""A job keeps its group when `run` starts its command again.

Some launchers make up a new id at each start, and the ranks name their group after it: `train-18149d48`. The job
would then come back in a new group, while the old one stayed crashed and went on paging. So a job of the new start
takes the group of the job that had the same first word in the start before.

A job on several hosts is left alone. Its id is given by the user, and its other hosts could not follow a new name.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from heartbeat.core.model.observation import Observation


class Reruns:
    def __init__(self) -> None:
        self._command = ""  # The incarnation of the command's present start.
        # For this start and the one before: the group that a job's ranks give, and the group that it is listed in.
        self._groups: dict[str, str] = {}
        self._before: dict[str, str] = {}

    def regroup(self, workers: Sequence[Observation], command: str) -> Sequence[Observation]:
        if command != self._command:
            self._command, self._before, self._groups = command, self._groups or self._before, {}
        for seen in workers:
            local = seen.lockstep and seen.local_world_size == seen.world_size
            # The records of the start before linger for a moment, and are no job of this one.
            if local and seen.group not in self._groups and not (seen.ending and seen.group in self._before):
                self._groups[seen.group] = self._before.get(seen.group) or self._inherit(seen.group)
        if not self._before:
            return workers
        groups = self._before | self._groups
        return [replace(seen, group=groups.get(seen.group, seen.group)) for seen in workers]

    def _inherit(self, group: str) -> str:
        alike = (old for old in self._before.values() if old.partition("-")[0] == group.partition("-")[0])
        return next((old for old in alike if old not in self._groups.values()), group)
