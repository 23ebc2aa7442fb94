"""Workers that are persistently slower than their like.

Ranks in lockstep all run at the slowest one's rate, so the straggler is the one that computes longest and
waits least. Independent workers are compared by step rate.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member

_RANK_REVIEWS = 3
_WORKER_REVIEWS = 4  # One long job depresses a rate for longer than it moves a median.
_CLEAR_REVIEWS = 2
_KEEP = 0.6  # Of the margin that raised the flag.
_LEAST_EXCESS = 0.01  # Seconds a step; below that it is the scheduler's doing.
_FEWEST_WORKERS = 3  # Of two rates, neither is the normal one.
_MOST_IDLE = 0.1
_SIGMAS = 4.0
_NUMBERS = re.compile(r"[\W\d_]+")


@dataclass(slots=True)
class _Case:
    factor: float = 1.0
    slow: int = 0
    cleared: int = 0
    beats: int = -1  # At its last slow review.
    expected: float = 0.0  # Steps that its peers took meanwhile.
    taken: float = 0.0
    flagged: bool = False


class Stragglers:
    """Reviews one group every few seconds."""

    def __init__(self) -> None:
        self._cases: dict[tuple[str, str], _Case] = {}
        self._reviewed_at: float | None = None

    def review(self, members: Sequence[Member], now: float, factor: float) -> dict[str, float]:
        """The stragglers, and how many times slower each is."""
        elapsed = 0.0 if self._reviewed_at is None else min(now - self._reviewed_at, 10.0)
        self._reviewed_at = now
        before, self._cases = self._cases, {}
        for member, own, usual in _costs(members):
            key = (member.name, member.report.incarnation)
            case = before.get(key)
            flagged = case is not None and case.flagged
            if own / usual >= (1 + (factor - 1) * _KEEP if flagged else factor):
                case = self._cases[key] = case or _Case()
                # With no new step, the same figures are no new evidence.
                case.slow += member.report.position.beats != case.beats or not member.report.lockstep
                case.factor, case.cleared, case.beats = own / usual, 0, member.report.position.beats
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
        return {key[0]: round(c.factor, 2) for key, c in self._cases.items() if c.flagged and key in running}


def _proven(case: _Case, lockstep: bool) -> bool:
    if lockstep:
        return case.slow >= _RANK_REVIEWS
    # A count of jobs of random length varies by about its square root.
    return case.slow >= _WORKER_REVIEWS and case.expected - case.taken > _SIGMAS * math.sqrt(case.expected)


def _costs(members: Sequence[Member]) -> Iterator[tuple[Member, float, float]]:
    """Each member that is slower than its like, with its seconds a step and theirs."""
    stages: defaultdict[object, list[Member]] = defaultdict(list)
    pools: defaultdict[object, list[Member]] = defaultdict(list)
    for member in members:
        report = member.report
        if report.state is not State.HEALTHY or member.outage or member.held or report.launcher:
            continue
        if report.lockstep:
            if report.compute_seconds > 0:
                position = report.position
                known = position.collectives_per_step > 0
                stages[position.collectives_per_step, 0 if known else position.marks_per_step].append(member)
        elif report.steps_per_second > 0 and report.idle_share < _MOST_IDLE:
            # Sharing the default group says nothing about doing the same work.
            stem = _NUMBERS.sub("", member.name) if report.group == "default" else ""
            pools[stem, frozenset(report.phase_seconds), frozenset(report.numbers)].append(member)
    for stage in stages.values():
        yield from _slow_ranks(stage)
    for pool in pools.values():
        if len(pool) >= _FEWEST_WORKERS:
            usual = _lower_median([1 / member.report.steps_per_second for member in pool])
            yield from ((m, own, usual) for m in pool if (own := 1 / m.report.steps_per_second) > usual)


def _slow_ranks(stage: list[Member]) -> Iterator[tuple[Member, float, float]]:
    usual = _lower_median([member.report.compute_seconds for member in stage])
    usual_wait = -_lower_median([-member.report.wait_seconds for member in stage])
    for member in stage:
        excess = member.report.compute_seconds - usual
        # Slowness matters only if the others really wait for it.
        if excess >= _LEAST_EXCESS and usual_wait - member.report.wait_seconds >= excess / 2:
            yield member, member.report.compute_seconds, usual


def _lower_median(values: list[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]
