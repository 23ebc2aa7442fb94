"""One spell in which ranks of a job are past their deadlines, though every process runs.

Reports are up to an interval apart. Counts can be trusted at once if there is a moment at which every rank is
known to have stood still. Otherwise the job may be recovering and a report merely old, so a new finding must
stand until later reports bear it out.
"""

import math
from collections.abc import Sequence

from heartbeat.core.diagnosis import summary
from heartbeat.core.diagnosis.finding import UNDECIDED, Finding, accuse
from heartbeat.core.diagnosis.laggards import laggards, stopped_at
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.text import count

_STILL = 0.5  # How long all must have stood still together.
_CONFIRM = 2.0
_STEPS_ALONE = 2  # A rank that takes so many steps without its peers does not wait for them.


class Stall:
    def __init__(self, ranks: Sequence[Member], now: float) -> None:
        self._begin(ranks, now)
        self._waited: dict[str, float] = {}  # When each stalled rank was last found to wait for a peer.
        self._candidate: tuple[object, float] | None = None

    def weigh(
        self, ranks: list[Member], stalled: list[Member], last: Finding, partial: bool, now: float
    ) -> Finding:
        if blockers := {rank.name for rank in (*last.culprits, *last.awaited)}:
            self._began = now  # A peer that recovers has its whole deadline for the rest of its step.
            self._waited.update((rank.name, now) for rank in stalled if rank.name not in blockers)
        going = [rank for rank in ranks if self._goes_on(rank)]
        still = not going and max(map(stopped_at, ranks)) + _STILL <= min(rank.seen_at for rank in ranks)
        if not still and (unheard := tuple(rank for rank in ranks if rank.outage)):
            self._candidate = None
            return _as_before(last, ranks, stalled, now) if last.state else Finding(awaited=unheard)
        found = self._compare(ranks, stalled, going, partial, now)
        if found.culprits and all(self._just_released(rank, now) for rank in found.culprits):
            found = Finding(reprieve="has only just stopped waiting for a peer")
        if not found.culprits and _still_accused(last, stalled):
            # One that stalled while its peers could go on stays the culprit when they stop too.
            found = _as_before(last, ranks, stalled, now)
        gist = _gist(found)
        if self._candidate is None or self._candidate[0] != gist:
            self._candidate = (gist, now)
        if still or gist == _gist(last) or min(r.seen_at for r in stalled) >= self._candidate[1] + _CONFIRM:
            return found
        return _as_before(last, ranks, stalled, now)

    def _begin(self, ranks: Sequence[Member], now: float) -> None:
        self._began = now
        self._beats = {rank.report.incarnation: rank.report.position.beats for rank in ranks}

    def _just_released(self, rank: Member, now: float) -> bool:
        """A wait can end in the middle of a phase, whose own work is then still to be done."""
        return now - self._waited.get(rank.name, -math.inf) < min(rank.report.deadline, SHORTEST_DEADLINE)

    def _goes_on(self, rank: Member) -> bool:
        report = rank.report
        before = self._beats.setdefault(report.incarnation, report.position.beats)
        return report.state is not State.STALLED and report.position.beats >= before + _STEPS_ALONE

    def _compare(
        self, ranks: list[Member], stalled: list[Member], going: list[Member], partial: bool, now: float
    ) -> Finding:
        behind = laggards(ranks)
        overdue = [rank for rank in behind if rank.report.state is State.STALLED and not rank.held]
        if behind and not overdue and {rank.name for rank in going} <= {rank.name for rank in behind}:
            self._begin(ranks, now)
            return _await(behind)
        if not overdue:
            busy = [rank for rank in ranks if rank.report.state is not State.IDLE]
            within = [rank.report.deadline for rank in busy if rank.report.state is not State.STALLED]
            # Any of them may be the one, so the job has the longest of their deadlines.
            if not going and within and now - self._began <= max(within) + _CONFIRM:
                return Finding(reprieve="past its own deadline, but a peer that it may wait for is not")
            if len(busy) == 1 or (going and 2 * len(stalled) <= len(ranks)):
                overdue = stalled
        if partial or not overdue:
            why = "only part of the job is in view" if partial else "the evidence ties"
            sentence = (
                f"{count(len(stalled), 'rank')} {summary.stuck(stalled, now)}; {why}, so no culprit is named"
            )
            return Finding(state=State.STALLED, sentence=sentence)
        return accuse(
            overdue, now, awaited=[rank for rank in behind if rank.report.state is not State.STALLED]
        )


def _gist(finding: Finding) -> object:
    return finding.state, frozenset(rank.name for rank in finding.culprits or finding.awaited)


def _still_accused(last: Finding, stalled: list[Member]) -> list[Member]:
    """The last culprits that have not moved since."""
    places = {rank.name: rank.report.position for rank in last.culprits if rank.report.state is State.STALLED}
    return [rank for rank in stalled if places.get(rank.name) == rank.report.position]


def _as_before(last: Finding, ranks: list[Member], stalled: list[Member], now: float) -> Finding:
    if accused := _still_accused(last, stalled):
        return accuse(accused, now)
    if last.reprieve:
        return last
    named = {rank.name for rank in (*last.culprits, *last.awaited)}
    if awaited := [rank for rank in ranks if rank.name in named]:
        return _await(awaited)
    return last if last.state else Finding(reprieve=UNDECIDED)


def _await(behind: Sequence[Member]) -> Finding:
    for rank in behind:
        if rank.report.declared and rank.report.detour:
            reprieve = f"shares the deadline of {rank.name} in phase {rank.report.phase}"
            return Finding(awaited=tuple(behind), reprieve=reprieve)
    return Finding(awaited=tuple(behind))
