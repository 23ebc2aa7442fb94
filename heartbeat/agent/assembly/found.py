"""Joins the workers that were found from outside to those that the sources know.

A rank that is found beneath a launcher may begin to report a moment later. It stays one worker: its record takes
over the row, and goes by the incarnation under which the row was first listed. That holds after a restart of the
agent too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from heartbeat.core.model.observation import Observation, Role
from heartbeat.core.model.origin import Origin


class Seat(NamedTuple):
    """A process's place in a job, by its launcher's variables. The fields are those of an Observation."""

    name: str
    group: str
    rank: int
    world_size: int
    local_world_size: int
    lockstep: bool


class Found(NamedTuple):
    workers: Sequence[Observation] = ()  # The `parent` of each is the worker beneath which it was found.
    seats: Mapping[str, Seat] = {}  # By incarnation: those of the workers that do not report.
    families: Mapping[str, frozenset[int]] = {}  # By incarnation: the pids of each worker.


class Joiner:
    def __init__(self) -> None:
        self.superseded: list[str] = []  # Found workers that are not to be listed, and may be forgotten.
        self._listed: set[str] = set()
        # For the incarnation of a record, that of the row which it took over.
        self._aliases: dict[str, str] = {}
        self._saved: dict[str, str] = {}  # The same, from the agent before this one.
        self._launchers: dict[str, str] = {}  # By name: the group of the ranks that were found beneath it.

    def resume(self, incarnation: str, origin: Origin) -> None:
        self._saved[origin.process] = incarnation

    def origins(self) -> dict[str, Origin]:
        return {row: Origin(record) for record, row in (self._saved | self._aliases).items()}

    def went_into(self, incarnation: str) -> str:
        return self._aliases.get(incarnation) or self._saved.get(incarnation, incarnation)

    def join(self, known: Sequence[Observation], found: Found) -> Sequence[Observation]:
        self.superseded = []
        if not (found.workers or found.seats or self._aliases or self._saved or self._launchers):
            return known
        by_incarnation = {seen.incarnation: seen for seen in known}
        self._aliases = {record: row for record, row in self._aliases.items() if record in by_incarnation}
        records = [
            seen for seen in known if seen.role is Role.WORKER and seen.incarnation not in self._aliases
        ]
        by_pid = {seen.pid: seen for seen in records if seen.pid}
        by_rank: dict[tuple[str, int | None], Observation] = {
            (seen.group, seen.rank): seen for seen in records if seen.rank is not None and not seen.ending
        }
        shown = []
        for seen in found.workers:
            pids = (seen.pid, *found.families.get(seen.incarnation, ()))
            record = next(filter(None, map(by_pid.get, pids)), None) or by_rank.get((seen.group, seen.rank))
            parent = by_incarnation.get(seen.parent)
            # A command whose own progress is counted, as by its output, answers for its ranks.
            counted = parent and parent.expects_progress and parent.role is not Role.LAUNCHER
            if record or (counted and seen.role is Role.WORKER):
                self.superseded.append(seen.incarnation)
                if record and seen.incarnation in self._listed and record.incarnation not in self._listed:
                    self._aliases[record.incarnation] = seen.incarnation
            else:
                shown.append(seen)
        joined = [
            replace(seen, incarnation=row)
            if (row := self.went_into(seen.incarnation)) != seen.incarnation
            else seen
            for seen in known
        ]
        joined += shown
        self._listed = {seen.incarnation for seen in (*known, *shown)}
        beneath = {seen.parent: seen for seen in shown if seen.role is Role.WORKER}
        return [
            self._place(seen, found.seats.get(seen.incarnation), beneath.get(seen.incarnation))
            for seen in joined
        ]

    def _place(self, seen: Observation, seat: Seat | None, beneath: Observation | None) -> Observation:
        """A worker that reports nothing is a rank if it has a seat, and a launcher if it has started ranks."""
        if seen.role in (Role.LAUNCHER, Role.CHILD) or (seen.expects_progress and not seen.found):
            return seen
        # Lightning's first rank starts the others, and is one of them.
        if seat and (beneath is None or (beneath.group, beneath.world_size) == (seat.group, seat.world_size)):
            if beneath is None or beneath.rank != seat.rank:
                return replace(seen, **seat._asdict())
        if beneath and seen.role is Role.COMMAND:
            # So that its name is stable across its restarts.
            self._launchers.setdefault(seen.name, beneath.group)
        group = self._launchers.get(seen.name) if seen.role is Role.COMMAND else beneath and beneath.group
        if group:
            name = f"{seen.name}.launcher" if seen.found else seen.name
            return replace(seen, role=Role.LAUNCHER, group=group, name=name, expects_progress=False)
        return seen
