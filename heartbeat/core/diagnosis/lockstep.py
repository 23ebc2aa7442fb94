"""Who holds up a job whose ranks wait for each other: the verdict on its wait-for graph, over time."""

import re
from collections.abc import Sequence
from itertools import islice
from math import inf

from msgspec.structs import replace

from heartbeat.core.diagnosis import evidence, summary
from heartbeat.core.diagnosis.finding import (
    MOST_AWAITED,
    UNDECIDED,
    Finding,
    accuse,
    is_blocked,
    is_down,
    is_waiting,
)
from heartbeat.core.diagnosis.first_failure import FirstFailure
from heartbeat.core.diagnosis.graph import Wait, WaitGraph, is_mismatch
from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.cause import GPU, LINK
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import PENDING
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.progress.table import needs_stacks
from heartbeat.core.text import fold

_MOST_MISSING = 1024
_PAUSED = 1.0  # A held rank that has been quiet for so long may be at a breakpoint.
_STACKS_DUE = 5.0  # How long a verdict waits for stacks that are being read.
_STEPS_ALONE = 2  # A rank that takes so many steps without its peers does not wait for them.
_LONG_WORK = re.compile("checkpoint|ckpt|save|eval|valid|test|predict|compil|teardown", re.IGNORECASE)
_FIRST_TIME = 120.0


class Lockstep:
    """Follows the ranks of one group from one look to the next."""

    def __init__(self) -> None:
        self.first_failure = FirstFailure()
        self._last = Finding()
        self._began = 0.0  # When the job last ran, or waited for a known rank.
        self._beats: dict[str, int] = {}  # Of each rank, when the first one stalled.
        self._stopped: dict[str, float] = {}  # Since when each stalled or awaited rank has stood still.
        self._released: dict[str, float] = {}  # When what a stalled rank may have waited for last moved.

    def examine(self, ranks: Sequence[Member], missing: Sequence[str], whole: bool, now: float) -> Finding:
        """`whole` is false if ranks may be running where we do not look."""
        if found := self.first_failure.review(ranks, self._last, bool(missing), now):
            self._last = Finding()
            return replace(found, edges=evidence.build(ranks).edges(MOST_AWAITED))
        stalled = [
            rank for rank in with_breaks(ranks) if rank.report.state is State.STALLED and not rank.held
        ]
        if any(
            r.stopped_at() > self._stopped[r.name] + _PAUSED
            for r in with_breaks(ranks)
            if r.name in self._stopped
        ):
            self._released |= {rank.name: now for rank in stalled if rank.name in self._stopped}
        if not self._stopped or self._last.awaited or self._last.culprits:
            self._began, self._beats = now, {}
        found = self._look(ranks, stalled, missing, whole, now)
        # What was shown stays while stacks are being read, and while the ranks of a job that goes on are heard.
        undecided = found.reprieve == UNDECIDED and stalled and self._last.awaited and not self._last.state
        going_on = found.awaited and self._last.reprieve and all(self._just_released(r, now) for r in stalled)
        if not undecided and not going_on:
            self._last = found
        found = self._last
        if found.state:
            self.first_failure.restarted_after = ""  # It would read as the story of this trouble's end.
        self._stopped = {
            r.name: r.stopped_at() for r in with_breaks((*stalled, *found.culprits, *found.awaited))
        }
        if not stalled:
            self._released = {}
        return found

    def _look(
        self, ranks: Sequence[Member], stalled: list[Member], missing: Sequence[str], whole: bool, now: float
    ) -> Finding:
        living = [rank for rank in ranks if rank.report.state is not State.FINISHED]
        down = [rank for rank in with_breaks(living) if is_down(rank) and not rank.held]
        held = [r for r in living if r.held and (is_down(r) or r.outage or r.quiet() > _PAUSED)]
        if not down and held and (stalled or self._last.awaited):
            return Finding(awaited=tuple(held))
        if not down and not stalled and not any(needs_stacks(rank.report) for rank in with_breaks(living)):
            return Finding()
        if not down and stalled and missing and whole and not any(map(_has_met_peers, ranks)):
            return Finding(
                state=State.STALLED, sentence=f"{fold(missing, 4)} never joined", absent=tuple(missing)
            )
        # A rank that owes no progress shows nothing by standing still.
        counted = [rank for rank in ranks if rank.report.deadline or rank.report.state is not State.HEALTHY]
        graph = evidence.build(counted)
        pending = now - self._began < _STACKS_DUE and any(r.report.stack_wait == PENDING for r in counted)
        hung = [] if missing else self._hung(graph, counted, stalled, pending, now)
        if down or hung:
            named = {rank.name: rank for rank in (*down, *hung)}
            others = [
                rank for rank in graph.roots if rank.name not in named and rank.report.state in _AT_WORK
            ]
            found = accuse(list(named.values()), now, () if down else others)
        else:
            found = _unnamed(graph, counted, stalled, missing, now - self._began, pending, now)
        return replace(found, edges=graph.edges(MOST_AWAITED))

    def _hung(
        self, graph: WaitGraph, ranks: list[Member], stalled: list[Member], pending: bool, now: float
    ) -> list[Member]:
        """The living or finished ranks that are to blame."""
        # One that stalled while its peers could go on stays the culprit when they stop too.
        before = {rank.name for rank in self._last.culprits if rank.report.state is State.STALLED}
        hung = {rank.name: rank for rank in stalled if rank.name in before and not is_waiting(rank)}
        # Without channels, stacks may yet overturn the marks, and an unheard agent's reports may be old.
        if not any(wait.number for wait in graph.waits) and (pending or any(rank.outage for rank in ranks)):
            return list(hung.values())
        seen_waiting = not any(wait.presumed for wait in graph.waits)
        patience = max((rank.report.deadline for rank in stalled), default=_FIRST_TIME)
        suspects = [
            r for r in graph.roots if _is_overdue(r, bool(stalled), patience if seen_waiting else None)
        ]
        if not graph.roots and self._go_on_alone(ranks, stalled):
            suspects = [r for r in stalled if not is_waiting(r) and r.report.stack_wait != PENDING]
        hung |= {r.name: r for r in suspects if r.name in before or not self._just_released(r, now)}
        return list(hung.values())

    def _just_released(self, rank: Member, now: float) -> bool:
        """A wait can end in the middle of a phase, whose own work is then still to be done.

        Also, reports are up to an interval apart, so that of a rank whose wait is over can still show it behind.
        """
        return now - self._released.get(rank.name, -inf) < min(rank.report.deadline, SHORTEST_DEADLINE)

    def _go_on_alone(self, ranks: list[Member], stalled: list[Member]) -> bool:
        """Whether the stalled wait for nobody, because no peer is left or their peers keep taking steps."""
        busy = [rank for rank in ranks if rank.report.state not in (State.IDLE, State.FINISHED)]
        steps = [
            (rank, rank.report.position.beats) for rank in busy if rank.report.state is not State.STALLED
        ]
        going = [
            beats >= self._beats.setdefault(r.report.incarnation, beats) + _STEPS_ALONE for r, beats in steps
        ]
        return len(busy) == 1 or (any(going) and 2 * len(stalled) <= len(ranks))


_AT_WORK = frozenset({State.STARTING, State.HEALTHY, State.IDLE, State.DRAINING})


def missing_ranks(ranks: Sequence[Member]) -> tuple[str, ...]:
    """The names of the ranks that the world size promises and no agent has reported."""
    seen = {rank.report.rank for rank in ranks}
    size = max(rank.report.world_size for rank in ranks)
    if None in seen:
        return ()
    name, number = ranks[0].name, str(ranks[0].report.rank)
    stem = name.removesuffix(number) if name.endswith(f"rank-{number}") else "rank-"
    return tuple(islice((f"{stem}{rank}" for rank in range(size) if rank not in seen), _MOST_MISSING))


def _has_met_peers(rank: Member) -> bool:
    waits = rank.report.waits
    return rank.report.position.beats > 1 or (
        waits is not None and any(c.completed > 0 for c in waits.channels)
    )


def _has_faulty_hardware(rank: Member) -> bool:
    return any(cause.kind in (GPU, LINK) for cause in rank.report.causes)


def _is_overdue(root: Member, peers_overdue: bool, patience: float | None) -> bool:
    """`patience` is the deadline of the ranks that wait for it; None if they are only presumed to."""
    report = root.report
    if root.held or report.state is State.STALLED:
        return not root.held
    if report.state is State.FINISHED:
        return peers_overdue
    # A phase with no history has the start-up timeout, which is too long to keep a whole job waiting.
    if patience is None or not report.first_time or not report.position.beats:
        return False
    return report.silence > max(
        patience, _FIRST_TIME if _LONG_WORK.search(report.phase) else SHORTEST_DEADLINE
    )


def _unnamed(
    graph: WaitGraph,
    ranks: list[Member],
    stalled: list[Member],
    missing: Sequence[str],
    lasted: float,
    pending: bool,
    now: float,
) -> Finding:
    """The finding when no root is overdue."""
    if (circle := graph.circle()) and (found := _deadlock(graph, circle, bool(stalled), bool(missing))):
        return found
    if not stalled:
        return Finding(reprieve=UNDECIDED)
    if at_work := [rank for rank in graph.roots if rank.report.state in _AT_WORK]:
        declared = next((rank for rank in at_work if rank.report.declared and rank.report.detour), None)
        reprieve = (
            f"shares the deadline of {declared.name} in phase {declared.report.phase}" if declared else ""
        )
        return Finding(awaited=tuple(at_work), reprieve=reprieve)
    if unheard := tuple(rank for rank in ranks if rank.outage):
        return Finding(awaited=unheard)
    if pending or (graph.roots and not missing):
        return Finding(reprieve=UNDECIDED)
    # Any rank that is not yet overdue may be the one, so the job has the longest of their deadlines.
    early = (r for r in ranks if r.report.state in _AT_WORK and not (r.report.first_time and is_waiting(r)))
    within = [rank.report.deadline for rank in early]
    if within and lasted <= max(within) + _PAUSED:
        return Finding(reprieve="past its own deadline, but a peer that it may wait for is not")
    if missing:
        sentence = summary.undecided(stalled, "only part of the job is in view", now)
        free = tuple(rank for rank in ranks if not is_waiting(rank))
        return Finding(state=State.STALLED, sentence=sentence, awaited=free, unseen=tuple(missing))
    if entered := [wait for wait in graph.waits if wait.number and not wait.awaited]:
        inside = list({rank.name: rank for wait in entered for rank in wait.ranks}.values())
        if 0 < 2 * len(faulty := [rank for rank in inside if _has_faulty_hardware(rank)]) <= len(inside):
            return accuse(faulty, now)
        why = f"all have entered {entered[0].operation or 'one operation'} and it does not complete"
        sentence = summary.undecided(inside, f"{why}, which points at the network or a device", now)
        return Finding(state=State.STALLED, sentence=sentence, awaited=tuple(inside))
    return Finding(state=State.STALLED, sentence=summary.undecided(stalled, "the evidence ties", now))


def _deadlock(graph: WaitGraph, circle: list[Wait], overdue: bool, partial: bool) -> Finding | None:
    """None while the circle may still open: an operation can be left running by a rank that works on."""
    inside = list({rank.name: rank for wait in circle for rank in wait.ranks}.values())
    mismatch = is_mismatch(circle)
    proven = mismatch or (circle[0].number > 0 and all(map(is_blocked, inside)))
    if not overdue and not (proven and min(rank.quiet() for rank in inside) >= SHORTEST_DEADLINE):
        return None
    deviant = None if partial else graph.deviant(circle)
    return Finding(
        state=State.STALLED,
        sentence=summary.deadlock(circle, deviant, mismatch),
        culprits=tuple(deviant.ranks) if deviant else (),
        awaited=() if deviant else tuple(inside),
        deadlock=proven,
    )
