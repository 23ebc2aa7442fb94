"""The one entry to a monitor's decisions.

Replies and outages go into `membership`. Then `step` is called with the time, and the verdicts, events and episodes
come out in `verdicts`. The daemon, the replay of a recording and the simulated jobs all drive this.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from heartbeat.core.fleet.entries import WorkerGroup
from heartbeat.core.fleet.episodes import Subject
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.fleet.roster import Roster
from heartbeat.core.fleet.scheduler import Scheduler, Steps, take
from heartbeat.core.fleet.verdicts import Verdicts
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import TICK, Tuning
from heartbeat.core.model.verdict import Member

_REVIEW = 5.0
_REVIEWED_IN_THAT_TIME = 4096  # Workers. A larger fleet is reviewed less often, which bounds the cost.
_RATES_KEPT = 120
_MOVING = frozenset({State.HEALTHY, State.DRAINING, State.IDLE})


class Pass(Enum):
    """Work whose cost grows with the number of workers."""

    READING = auto()  # Of the replies that were put aside.
    DIAGNOSIS = auto()  # Of one group.
    REVIEW = auto()  # Of every worker, since stragglers and step rates show in no change of state.


# Given a pass, the number of its workers and its steps. It takes the steps now or later, and says if they are done.
Start = Callable[[Pass, int, Steps], bool]


def at_once(kind: Pass, workers: int, steps: Steps) -> bool:
    take(steps)
    return True


def _raise(group: str, error: Exception) -> None:
    raise error


class MonitorCore:
    """`whole_fleet` is false in a sidecar. `on_fault` is told of an exception in the work on a group."""

    def __init__(
        self,
        *,
        whole_fleet: bool,
        tuning_of: Callable[[str], Tuning] = lambda group: Tuning(),
        on_fault: Callable[[str, Exception], None] = _raise,
    ) -> None:
        self.verdicts = Verdicts()
        self.roster = Roster(self.verdicts, lambda group: tuning_of(group).retention)
        self.membership = Membership(self.roster)
        self.scheduler = Scheduler(self.membership, whole_fleet, tuning_of, on_fault)
        self._tuning_of, self._on_fault = tuning_of, on_fault
        self._ticked_at = -math.inf
        self._review_at: float | None = None
        self._under_way: set[Pass] = set()

    def step(self, now: float, start: Start = at_once) -> None:
        """Call it after each change, and a few times a second."""
        scheduler, roster = self.scheduler, self.roster
        scheduler.now = now
        if ticks := now - self._ticked_at >= TICK:
            self._ticked_at = now
            if self.membership.advisers.expire(now):
                roster.reconsider()
            roster.expire(now)
            if self.membership.unread:
                self._start_once(Pass.READING, self._read(), start)
            self._review_at = now + _REVIEW if self._review_at is None else self._review_at
            if now >= self._review_at:
                self._review_at = max(self._review_at + self.review_period(), now + _REVIEW / 2)
                self.verdicts.episodes.expire(now)
                self._start_once(Pass.REVIEW, self._review(), start)
        self.verdicts.episodes.follow_fleet(roster.mass_loss, self._all_heard, now)
        scheduler.diagnose_due(partial(start, Pass.DIAGNOSIS), by_time=ticks)
        self.verdicts.update_groups()

    def end_restoring(self, started: float) -> None:
        """The troubles of workers that have not come back ended, for all we know, when the monitor `started`."""

        def is_listed(subject: Subject) -> bool:
            group = self.roster.groups.get(subject.group)
            return not subject.group or (
                group is not None and (not subject.worker or subject.worker in group.entries)
            )

        self.scheduler.restoring, episodes = False, self.verdicts.episodes
        episodes.close([subject for subject in episodes.subjects() if not is_listed(subject)], started)

    def review_period(self) -> float:
        return _REVIEW * max(1, math.ceil(len(self.verdicts.members) / _REVIEWED_IN_THAT_TIME))

    def _all_heard(self) -> bool:
        entries = (entry for group in self.roster.groups.values() for entry in group.entries.values())
        return not self.scheduler.restoring and not any(entry.stale for entry in entries)

    def _start_once(self, kind: Pass, steps: Steps, start: Start) -> None:
        def marked() -> Steps:
            try:
                yield from steps
            finally:
                self._under_way.discard(kind)

        if kind not in self._under_way:
            self._under_way.add(kind)
            start(kind, len(self.verdicts.members), marked())

    def _read(self) -> Steps:
        for watched in self.membership.unread.targets():
            self.membership.catch_up(watched)
            yield None

    def _review(self) -> Steps:
        for group in list(self.roster.groups.values()):
            members = []
            for entry in list(group.entries.values()):
                moving = entry.published is not None and entry.published.verdict.state in _MOVING
                if moving:
                    entry.refresh()
                    self.verdicts.renew(group, entry)
                members.append(entry.member())
                entry.rates.append(entry.report.steps_per_second if moving else 0.0)
                del entry.rates[:-_RATES_KEPT]
                yield None
            before = group.straggler_factors
            yield partial(self._find_stragglers, group, members)
            group.reviewed_at = self.scheduler.now
            if group.straggler_factors != before:
                self.roster.reconsider([group])

    def _find_stragglers(self, group: WorkerGroup, members: list[Member]) -> None:
        try:
            factor = self._tuning_of(group.name).straggler_factor
            group.straggler_factors = group.stragglers.review(members, self.scheduler.now, factor)
        except Exception as error:
            self._on_fault(group.name, error)
