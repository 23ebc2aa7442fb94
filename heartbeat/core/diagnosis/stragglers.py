"""Workers that are persistently slower than their like.

Ranks in lockstep all run at the slowest one's rate, so the straggler is the one that computes longest and
waits least. Independent workers are compared by step rate.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member, Slowdown
from heartbeat.core.progress.pace import lower_median

_RANK_REVIEWS = 3
_WORKER_REVIEWS = 6  # One long pause, such as a checkpoint, can depress a rate in five of them.
_CLEAR_REVIEWS = 2
_KEEP = 0.6  # Of the margin that raised the flag.
_LEAST_EXCESS = 0.01  # Seconds a step; below that it is the scheduler's doing.
_LEAST_SHARE = 0.15  # Of a step. Waits are sampled, and a smaller difference can be chance.
_DATA = "data"
_MOST_OF_A_STEP = 0.75  # A loader that takes less may be hidden behind the device's work.
_PEERS_SAMPLED = 32
_FEWEST_STEPS = 3
_FEWEST_WORKERS = 3  # Of two rates, neither is the normal one.
_MOST_IDLE = 0.1
_SIGMAS = 4.0
_NUMBERS = re.compile(r"[\W\d_]+")


class _Step(NamedTuple):
    """A rank's mean step between two reviews."""

    seconds: float
    phases: Mapping[str, float]


class _Timing(NamedTuple):
    """A rank's counters when it had last taken steps, and its mean step up to then."""

    beats: int
    at: float
    totals: Mapping[str, float]
    step: _Step | None


class _Cost(NamedTuple):
    """A member that is slower than its like, with its seconds a step and theirs."""

    member: Member
    own: float
    usual: float
    where: str = ""


@dataclass(slots=True)
class _Case:
    factor: float = 1.0
    where: str = ""
    slow: int = 0
    cleared: int = 0
    counts: tuple[int, int | None] | None = None  # Its beats and its step at its last slow review.
    expected: float = 0.0  # Steps that its peers took meanwhile.
    taken: float = 0.0
    flagged: bool = False


class Stragglers:
    """Reviews one group every few seconds."""

    def __init__(self) -> None:
        self._cases: dict[tuple[str, str], _Case] = {}
        self._reviewed_at: float | None = None
        self._timed: dict[str, _Timing] = {}  # By incarnation.

    def resume(self, member: Member, slowdown: Slowdown) -> None:
        """It was a straggler before the monitor restarted, and stays one until reviews clear it."""
        self._cases[member.name, member.report.incarnation] = _Case(
            slowdown.factor, slowdown.where, flagged=True
        )

    def review(self, members: Sequence[Member], now: float, factor: float) -> dict[str, Slowdown]:
        """The stragglers, by name."""
        elapsed = 0.0 if self._reviewed_at is None else min(now - self._reviewed_at, 10.0)
        self._reviewed_at = now
        before, self._cases = self._cases, {}
        for member, own, usual, where in _costs(members, self._steps(members)):
            key = (member.name, member.report.incarnation)
            case = before.get(key)
            flagged = case is not None and case.flagged
            if own / usual >= (1 + (factor - 1) * _KEEP if flagged else factor):
                case = self._cases[key] = case or _Case()
                # With no new step, the same figures are no new evidence.
                counts = member.report.position.beats, member.report.step
                case.slow += counts != case.counts
                case.factor, case.cleared, case.counts = own / usual, 0, counts
                case.where = where or case.where
                case.expected += elapsed / usual
                case.taken += elapsed / own
                case.flagged = flagged or _proven(case, member.report.lockstep)
        for key, case in before.items():
            if case.flagged and key not in self._cases and case.cleared + 1 < _CLEAR_REVIEWS:
                case.cleared += 1
                self._cases[key] = case
        if not self._cases:
            return {}
        running = {(m.name, m.report.incarnation) for m in members if m.report.state is State.HEALTHY}
        return {
            key[0]: Slowdown(round(c.factor, 2), c.where)
            for key, c in self._cases.items()
            if c.flagged and key in running
        }

    def _steps(self, members: Sequence[Member]) -> dict[str, _Step]:
        """By name, for the ranks. A report has only the totals of its phases, so two are subtracted."""
        before, self._timed, steps = self._timed, {}, {}
        for member in with_breaks(members):
            report = member.report
            # A stall is no slow step, so the timing begins anew after it.
            if not report.lockstep or not report.phase_seconds or report.state is State.STALLED:
                continue
            timing = _Timing(report.position.beats, member.stopped_at(), report.phase_seconds, None)
            earlier = before.pop(report.incarnation, timing)
            taken, seconds = timing.beats - earlier.beats, timing.at - earlier.at
            if taken >= _FEWEST_STEPS and seconds > 0:
                spent = {name: total - earlier.totals.get(name, 0.0) for name, total in timing.totals.items()}
                # A phase around an epoch adds all its time at once.
                phases = {phase: time / taken for phase, time in spent.items() if 0 < time <= 1.5 * seconds}
                earlier = timing._replace(step=_Step(seconds / taken, phases))
            self._timed[report.incarnation] = earlier
            if earlier.step:
                steps[member.name] = earlier.step
        return steps


def _proven(case: _Case, lockstep: bool) -> bool:
    if lockstep:
        return case.slow >= _RANK_REVIEWS
    # A count of jobs of random length varies by about its square root.
    return case.slow >= _WORKER_REVIEWS and case.expected - case.taken > _SIGMAS * math.sqrt(case.expected)


def _costs(members: Sequence[Member], steps: Mapping[str, _Step]) -> Iterator[_Cost]:
    stages: defaultdict[object, list[Member]] = defaultdict(list)
    pools: defaultdict[object, list[Member]] = defaultdict(list)
    for member in with_breaks(members):
        report = member.report
        if report.state is not State.HEALTHY or member.outage or member.held or report.launcher:
            continue
        if report.lockstep:
            if report.compute_seconds > 0 or member.name in steps:
                stages[report.position.marks_per_step].append(member)
        elif report.steps_per_second > 0 and report.idle_share < _MOST_IDLE:
            # Sharing the default group says nothing about doing the same work.
            stem = _NUMBERS.sub("", member.name) if report.group == "default" else ""
            pools[stem, frozenset(report.phase_seconds), frozenset(report.numbers)].append(member)
    for stage in stages.values():
        yield from _slow_ranks(stage, steps)
    for pool in pools.values():
        if len(pool) >= _FEWEST_WORKERS:
            usual = lower_median([1 / member.report.steps_per_second for member in pool])
            yield from (_Cost(m, own, usual) for m in pool if (own := 1 / m.report.steps_per_second) > usual)


def _slow_ranks(stage: list[Member], steps: Mapping[str, _Step]) -> Iterator[_Cost]:
    usual = lower_median([member.report.compute_seconds for member in stage])
    usual_wait = -lower_median([-member.report.wait_seconds for member in stage])
    timed = [steps[member.name].phases for member in stage if member.name in steps]
    usual_data = lower_median([phases.get(_DATA, 0.0) for phases in timed] or [0.0])
    for member in with_breaks(stage):
        report, step = member.report, steps.get(member.name)
        excess = report.compute_seconds - usual
        least = max(_LEAST_EXCESS, _LEAST_SHARE * (report.compute_seconds + report.wait_seconds))
        # Slowness matters only if the others really wait for it.
        if usual > 0 and excess >= least and usual_wait - report.wait_seconds >= excess / 2:
            yield _Cost(
                member, report.compute_seconds, usual, _slow_phase(member, step, timed, usual) if step else ""
            )
        elif step and report.wait_seconds <= usual_wait:
            # On a GPU the host does not see its waits, but a rank that spends nearly all of each step in its
            # loader, as its peers do not, must be setting the pace.
            data = step.phases.get(_DATA, 0.0)
            if data >= _MOST_OF_A_STEP * step.seconds and data - usual_data >= _LEAST_EXCESS:
                yield _Cost(
                    member, step.seconds, max(step.seconds - data + usual_data, _LEAST_EXCESS), f"in {_DATA}"
                )


def _slow_phase(member: Member, step: _Step, timed: list[Mapping[str, float]], usual: float) -> str:
    """Where most of a rank's extra time goes, if that can be told.

    The peers wait inside their phases, which makes those look as long as the straggler's. But their own work in
    a phase is no more than `usual`, their work in a whole step, and the straggler hardly waits at all.
    """
    report, sample = member.report, timed[:: len(timed) // _PEERS_SAMPLED + 1]
    theirs = {phase: lower_median([peer.get(phase, 0.0) for peer in sample]) for phase in step.phases}
    most = max(usual - theirs.get(_DATA, 0.0), 0.0)
    extra = {
        f"in {phase}": seconds - min(theirs[phase], usual if phase == _DATA else most)
        for phase, seconds in step.phases.items()
    }
    named = " and ".join(sorted(step.phases)) if len(step.phases) <= 2 else "its phases"
    extra[f"outside {named}"] = step.seconds - sum(step.phases.values()) - most
    where = max(extra, key=extra.__getitem__)
    telling = extra[where] >= max((report.compute_seconds - usual) / 2, report.wait_seconds)
    return where if step.phases and telling else ""
