"""An agent's list of workers: who goes by which name, who came back, who is held, and who may go.

`WorkerTable.step` is the one entry to an agent's decisions. The daemon, the replay of a recording and the simulated
jobs all drive it.
"""

import copy
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from heartbeat.core import limits
from heartbeat.core.model.cause import Cause, bounded, in_order
from heartbeat.core.model.observation import Observation, Role
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.states import ENDED, State
from heartbeat.core.progress.calm import POLL_WHEN_CALM
from heartbeat.core.progress.endings import ExpectedEnd
from heartbeat.core.progress.judge import Judge, JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.workload import Workload

Key = tuple[str, str]  # Group and name.

# An ending stays with its source until the history has surely stored it.
_SETTLE = 3.0
_NOTHING: Mapping[Any, Any] = {}


@dataclass(frozen=True, slots=True)
class StopOrder:
    """A worker was told to stop."""

    reason: str
    deadline: float = math.inf
    by_signal: bool = False
    spreads: bool = False  # Its whole group should stop too.


@dataclass(slots=True, eq=False)
class LocalWorker:
    """One name, and its latest incarnation."""

    key: Key
    judge: Judge
    incarnation: str = ""
    wanted: Key = ("", "")  # Differs from the key by a suffix.
    restarts: int = 0
    report: Report | None = None  # None: only remembered, not listed.
    judged_at: float = 0.0
    ended_at: float | None = None
    held_until: float = -math.inf
    order: StopOrder | None = None
    forced: str = ""  # The last signal that it was sent because its grace had run out.
    given_up_at_age: float = 0.0
    before: "LocalWorker | None" = None  # What to go back to if this incarnation takes another name.

    @property
    def live(self) -> bool:
        return self.report is not None and self.ended_at is None


class WorkerTable:
    def __init__(
        self, settings: JudgeSettings, retention: float, now: float, most: int = limits.WORKERS_PER_AGENT
    ) -> None:
        self.settings, self.retention, self._most = settings, retention, most
        self.pauses = Pauses(now, POLL_WHEN_CALM)
        self.entries: dict[Key, LocalWorker] = {}
        self.reports: list[Report] = []
        self.revision = 0
        self.changed_at = 0.0  # When that revision began.
        self.refused = 0  # Workers beyond the limit.
        self.settled: list[str] = []  # Incarnations that their sources may now forget.
        self.blanket: StopOrder | None = None  # For every worker, also for those still to come.
        self._expected = ExpectedEnd("", -math.inf)
        self._places: dict[str, LocalWorker] = {}
        self._past: set[str] = set()  # No longer listed, but a source may still tell of them.
        self._pools: dict[str, Workload] = {}  # By the incarnation of their parent.
        self._essences: list[tuple[object, ...]] = []

    def restore(self, entry: LocalWorker) -> None:
        self.entries[entry.key] = self._places[entry.incarnation] = entry

    def live(self) -> list[LocalWorker]:
        return [entry for entry in self.entries.values() if entry.live]

    def select(self, group: str, names: Collection[str]) -> list[LocalWorker]:
        """The listed workers of that group with those names. An empty part allows all."""
        listed = (entry for entry in self.entries.values() if entry.report is not None)
        return [e for e in listed if group in ("", e.key[0]) and (not names or e.key[1] in names)]

    def forget(self, entries: Iterable[LocalWorker]) -> None:
        """Drop those that have ended, before their retention is over."""
        self._drop([entry for entry in entries if not entry.live])

    def give_up(self) -> None:
        """The command is being ended as hung. The reports of its ranks say so, for the other hosts of their job."""
        for entry in self.live():
            if entry.report and entry.report.lockstep:
                entry.given_up_at_age = entry.report.age

    def excuse(self, reason: str, until: float, *, by_hangup: bool = False) -> None:
        """A signal was passed on to the workers: one that it ends before `until` is finished, not crashed."""
        self._expected = ExpectedEnd(reason, until, by_hangup)

    def step(
        self,
        observations: Sequence[Observation],
        now: float,
        sightings: Mapping[str, Sighting] = _NOTHING,
        causes: Mapping[tuple[str, State], tuple[Cause, ...]] = _NOTHING,
        unseen: Collection[str] = (),
    ) -> None:
        """Judge every worker, and bring `reports` and `revision` up to date.

        `sightings` are by incarnation, and the probes' `causes` by incarnation and state. The `unseen` incarnations
        keep their last verdict, because their source has failed.
        """
        self.pauses.tick(now)
        present = {seen.incarnation for seen in observations}.union(unseen)
        self._past &= present
        for parent in (
            self._pools.keys() - {seen.parent for seen in observations} - present if self._pools else ()
        ):
            del self._pools[parent]
        self.settled = list(self._past)
        self.refused = 0
        for entry in self.entries.values():
            if entry.live and entry.incarnation not in present:
                entry.report, entry.judged_at = None, now

        # Known workers come first: one that ends or is renamed frees its name for a newcomer.
        newcomers = []
        for seen in observations:
            known = self._places.get(seen.incarnation)
            if known is None:
                if seen.incarnation not in self._past:
                    newcomers.append(seen)
            elif known.ended_at is not None:
                if now - known.judged_at > _SETTLE:
                    self.settled.append(seen.incarnation)
            elif known.wanted == (seen.group, seen.name):
                self._judge(known, seen, sightings, now)
            elif moved := self._move(known, seen):
                self._judge(moved, seen, sightings, now)
        for seen in sorted(newcomers, key=lambda seen: seen.started_at):
            if admitted := self._admit(seen):
                self._judge(admitted, seen, sightings, now)
            else:
                self.refused += 1
                if seen.ending:
                    self.settled.append(seen.incarnation)

        self._drop([entry for entry in self.entries.values() if self._expired(entry, now)])
        for entry in self.entries.values() if causes else ():
            if entry.report and (found := causes.get((entry.incarnation, entry.report.state))):
                own = entry.report.causes if entry.live and entry.judged_at == now else ()
                entry.report = replace(entry.report, causes=bounded(in_order(own, found)))
        self.reports = [_aged(e, e.report, now) for e in self.entries.values() if e.report is not None]
        essences = [report.essence() for report in self.reports]
        if essences != self._essences or not self.revision:
            self._essences = essences
            self.revision, self.changed_at = self.revision + 1, now

    def _judge(
        self, entry: LocalWorker, seen: Observation, sightings: Mapping[str, Sighting], now: float
    ) -> None:
        order = entry.order = entry.order or self.blanket
        why = order.reason if order else self._expected.reason if self._expected.covers(seen, now) else ""
        why = why or seen.dismissed
        sighting, held = sightings.get(seen.incarnation) or Sighting(), now < entry.held_until
        report = entry.judge.judge(
            seen, now, self.pauses, sighting=sighting, draining=why, held=held, pools=self._pools
        )
        if report.state in ENDED:
            entry.ended_at, entry.before = min(seen.ending.at, now) if seen.ending else now, None
            if order and entry.forced and report.state is State.FINISHED:
                late = f"did not stop within the grace, and was sent {entry.forced}"
                report = replace(report, reason=f"{report.reason}; it {late}")
        entry.judged_at = now
        entry.report = replace(
            report,
            name=entry.key[1],
            restarts=entry.restarts,
            drains_group=order is not None and order.spreads,
            given_up_at_age=entry.given_up_at_age,
        )

    def _admit(self, seen: Observation) -> LocalWorker | None:
        key = next(k for k in _keys(seen) if k not in self.entries or not self.entries[k].live)
        entry = self.entries.get(key)
        if entry is None:
            if len(self.entries) >= self._most and not self._make_room():
                return None
            entry = self.entries[key] = LocalWorker(key, Judge(self.settings))
        else:
            entry.before = None
            entry.before = copy.copy(entry)
            entry.judge = entry.judge.successor()
            self._retire(entry)
            # A pool replaces its processes as a matter of course.
            crashed = entry.report is not None and entry.report.state is State.CRASHED
            entry.restarts += crashed or seen.role is not Role.CHILD
            entry.ended_at, entry.order, entry.forced = None, None, ""
            entry.given_up_at_age = 0.0
        entry.incarnation, entry.wanted = seen.incarnation, (seen.group, seen.name)
        self._places[seen.incarnation] = entry
        return entry

    def _move(self, entry: LocalWorker, seen: Observation) -> LocalWorker | None:
        """It has told us its real name, so the one that it had is as if never taken."""
        del self._places[entry.incarnation], self.entries[entry.key]
        if entry.before:
            self.restore(entry.before)
        if moved := self._admit(seen):
            moved.order, moved.held_until = entry.order, max(moved.held_until, entry.held_until)
        return moved

    def _make_room(self) -> bool:
        def worth(entry: LocalWorker) -> tuple[bool, float]:
            return entry.report is not None and entry.report.state is State.CRASHED, entry.judged_at

        oldest = min((entry for entry in self.entries.values() if not entry.live), key=worth, default=None)
        self._drop([oldest] if oldest else [])
        return oldest is not None

    def _expired(self, entry: LocalWorker, now: float) -> bool:
        since = entry.judged_at if entry.ended_at is None else entry.ended_at
        return not entry.live and now - since > self.retention

    def _drop(self, entries: Iterable[LocalWorker]) -> None:
        for entry in entries:
            del self.entries[entry.key]
            self._retire(entry)

    def _retire(self, entry: LocalWorker) -> None:
        del self._places[entry.incarnation]
        if entry.ended_at is not None:
            self._past.add(entry.incarnation)
            self.settled.append(entry.incarnation)


def _keys(seen: Observation) -> Iterator[Key]:
    yield seen.group, seen.name
    for number in itertools.count(2):
        suffix = f".{number}"
        yield seen.group, seen.name[: limits.NAME_LENGTH - len(suffix)] + suffix


def _aged(entry: LocalWorker, report: Report, now: float) -> Report:
    """An ended worker is judged no more, but its ages go on."""
    passed = now - entry.judged_at
    if entry.ended_at is None or passed <= 0:
        return report
    return replace(
        report,
        age=report.age + passed,
        state_age=report.state_age + passed,
        progress_age=None if report.progress_age is None else report.progress_age + passed,
        checkpoint_age=None if report.checkpoint_age is None else report.checkpoint_age + passed,
        step_age=None,
        resumed_age=None,
    )
