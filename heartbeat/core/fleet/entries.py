"""What a monitor keeps about each target, worker and group."""

from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from heartbeat.core.diagnosis.lockstep import AT_REST
from heartbeat.core.diagnosis.stragglers import Stragglers
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import (
    NOT_JUDGED,
    Confirmation,
    Diagnosis,
    Member,
    Outage,
    Slowdown,
    Verdict,
)

Key = tuple[str, str]  # Group and name.
Reports = Mapping[str, Report]  # By incarnation.

_MAY_STAND_STILL = frozenset({State.STARTING, State.HEALTHY, State.IDLE})


class Sample:
    """One reply. Most are replaced by the next before anyone looks, so it is read only on demand."""

    __slots__ = ("_read", "_value", "at")

    def __init__(self, at: float, value: Any, read: Callable[[Any], Reports] | None = None) -> None:
        self.at, self._value, self._read = at, value, read

    @property
    def reports(self) -> Reports:
        if self._read is not None:
            self._value, self._read = self._read(self._value), None
        reports: Reports = self._value
        return reports


class WatchedTarget:
    """One target, and the workers that it reports."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.key = target.key
        self.host = target.host
        self.incarnation = ""
        self.revision = -1
        self.sample = Sample(0.0, {})
        self.newest: Sample | None = None  # Set while later replies than `sample` are unread.
        self.outage: Outage | None = None
        self.entries: dict[str, Entry] = {}  # By incarnation.
        self.closed = False  # The agent said that it exits.
        self.wanted = True  # False once it is off the list of targets, and kept only for its failed workers.
        self.has_answered = False  # Ever, also before the monitor restarted.
        # A sidecar that goes with its job, and that has not been heard since the monitor started. Its job may have
        # ended well while there was nobody to tell.
        self.may_have_left = False
        self.is_twin = False  # Its agent is listed through another address.
        self.advice_is_stale = True

    @property
    def own_incarnation(self) -> str:
        """That of the entry which stands for the target itself: a health server, or an agent with no workers."""
        return f"target:{self.key}"

    def own_report(self, state: State, reason: str = "") -> Report:
        name, group = self.target.name, self.target.group or "default"
        return Report(name=name, group=group, incarnation=self.own_incarnation, state=state, reason=reason)

    def living(self) -> list["Entry"]:
        return [entry for entry in self.entries.values() if not entry.ended]


@dataclass(slots=True, eq=False)
class Entry:
    """One name in one group, through all its incarnations."""

    group: str
    name: str
    watched: WatchedTarget
    report: Report
    seen_at: float
    restarts: int
    listed_by: str = ""  # The incarnation of the agent that last spoke of it.
    published: Member | None = None
    changed: bool = False  # Since it was last added to a diagnosis.
    held_until: float | None = None
    expires_at: float | None = None
    stale: bool = False  # Not heard of since we or its agent restarted, so its last verdict stands.
    drain: bool = False  # Its group was told to stop during this incarnation.
    has_replaced: bool = False  # It has been taken for the replacement of a lost worker.
    rates: "array[float]" = field(default_factory=lambda: array("f"))

    @property
    def key(self) -> Key:
        return self.group, self.name

    @property
    def ended(self) -> bool:
        return self.report.state in ENDED

    @property
    def shown(self) -> Verdict | None:
        """The verdict published for this incarnation."""
        last = self.published
        return last.verdict if last and last.report.incarnation == self.report.incarnation else None

    def began_at(self) -> float:
        return self.seen_at - self.report.age

    def state_began_at(self) -> float:
        return self.seen_at - self.report.state_age

    def take(self, report: Report, seen_at: float) -> None:
        """Hold this report in place of the last."""
        last = self.report
        if report.incarnation == last.incarnation:
            if last.state is State.STALLED and report.state in _MAY_STAND_STILL:
                report = _same_stall(last, report)
            elif last.state in ENDED and report.state in ENDED:
                # A report's journey can only make a death look later, so the earliest account of it is the best.
                seen_at = min(seen_at, self.state_began_at() + report.state_age)
        self.report, self.seen_at = report, seen_at

    def refresh(self) -> None:
        """Take the counters of the latest reply."""
        sample = self.watched.sample
        if sample.at > self.seen_at and (report := sample.reports.get(self.report.incarnation)):
            self.take(report, sample.at)

    def member(self) -> Member:
        """The worker as it is now, in a form that later replies do not change."""
        watched, last = self.watched, self.published
        as_usual = not (self.stale or watched.outage or watched.newest or self.held_until)
        if (
            last
            and last.report is self.report
            and as_usual
            and not (last.outage or last.unheard or last.held)
        ):
            if last.agent == watched.key and last.restarts == self.restarts:
                return last  # As for most workers of a large job, nothing has changed since it was published.
        shown, outage = self.shown, self.watched.outage
        if self.stale and self.published and self.published.verdict.state in OUT_OF_TOUCH:
            outage = Outage(self.published.verdict.state, self.published.verdict.reason, self.published.since)
        return Member(
            name=self.name,
            agent=self.watched.key,
            host=self.watched.host,
            report=self.report,
            seen_at=self.seen_at,
            outage=None if self.ended else outage,  # A sidecar exits with its job.
            unheard=not self.ended and (self.stale or outage is not None or self.watched.newest is not None),
            held=self.held_until is not None or Flag.HELD in self.report.flags,
            restarts=self.restarts,
            verdict=shown or NOT_JUDGED,
        )


def _same_stall(last: Report, report: Report) -> Report:
    """A stall lasts until the worker moves, also when its agent has restarted or cannot see for a while.

    An agent counts only the silence that it has watched, so it calls such a worker healthy for a whole deadline.
    """
    since, before = report.stance.since, last.stance.since
    if (
        since is None
        or before is None
        or abs(since - before) > AT_REST
        or report.stance.doing is Doing.WORKING
    ):
        return report
    silence = report.age - since
    if silence - report.silence < AT_REST or (report.declared and silence <= report.deadline):
        return report  # It was given more time.
    # The verdict and its evidence stand, but its ages must go on, or the worker would seem to have moved.
    ages = {name: getattr(report, name) for name in ("age", "progress_age", "step_age", "checkpoint_age")}
    ages["state_age"] = last.state_age + report.age - last.age
    return replace(last, **ages, silence=silence, flags=report.flags, actionable=False)


class WorkerGroup:
    """The workers of one group, and what is shown of it."""

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.entries: dict[str, Entry] = {}  # By name.
        self.counts: Counter[State] = Counter()  # Of the published states.
        self.troubled: dict[str, Member] = {}  # By name, those that are shown as failing or flagged.
        self.diagnosis: Diagnosis | None = None
        self.confirmation = Confirmation()
        self.first_seen = self.since = now
        self.rests_until = now  # A group that takes long to diagnose is not diagnosed again before this.
        self.under_way: object = None  # Stands for the diagnosis that has begun and not ended.
        self.looked_nearby = False  # Since the last diagnosis of all its workers.
        self.lockstep = False
        self.advises = False  # Its agents are sent the diagnosis.
        self.given_up_at: float | None = None  # When a sidecar last ended its part of this job as hung.
        self.checkpointed = False  # It is failing, and one of its workers has written a checkpoint.
        self.stragglers = Stragglers()
        self.straggler_factors: dict[str, Slowdown] = {}
        self.reviewed_at = now

    def has(self, entry: Entry) -> bool:
        """Whether that worker is still listed."""
        return self.entries.get(entry.name) is entry
