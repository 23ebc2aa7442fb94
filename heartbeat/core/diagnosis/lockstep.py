"""Who holds up a job whose ranks wait for each other.

`examine` has no memory. It takes the ranks as they are now, so its finding is the same in whatever order their agents
were heard, and after a restart of the monitor. What must be remembered of a trouble is in its episode
(core/fleet/episode.py).
"""

from collections.abc import Sequence
from itertools import islice
from math import inf

from msgspec.structs import replace

from heartbeat.core.diagnosis import summary
from heartbeat.core.diagnosis.arrows import wait_graph
from heartbeat.core.diagnosis.deaths import after_deaths
from heartbeat.core.diagnosis.graph import Wait, WaitGraph, is_mismatch
from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.cause import GPU, LINK
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED, UP, State
from heartbeat.core.model.verdict import Finding, Member
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.text import fold

UNDECIDED = "past its own deadline; being compared with its peers"
MOST_AWAITED = 8
AT_REST = 1.0  # A rank that has been quiet for so long has stopped, as far as reports a ping apart can tell.

_MOST_MISSING = 1024
# What a job waits for a rank in a phase that is long by nature, until it has learned better.
_LONG_PHASE = 120.0


def ranks_of(members: Sequence[Member]) -> list[Member]:
    """Those of the job's present run: none that had finished before it began."""
    ranks = [member for member in members if member.report.lockstep]
    living = [rank for rank in ranks if rank.report.state not in ENDED]
    if not living or len(living) == len(ranks):
        return ranks
    began = min(rank.began_at() for rank in living)
    return [
        rank for rank in ranks if rank.report.state is not State.FINISHED or rank.state_began_at() >= began
    ]


def missing_ranks(ranks: Sequence[Member]) -> tuple[str, ...]:
    """The names of the ranks that the world size promises and no agent has reported."""
    seen = {rank.report.rank for rank in ranks}
    if not ranks or None in seen:
        return ()
    size = max(rank.report.world_size for rank in ranks)
    name, number = ranks[0].name, str(ranks[0].report.rank)
    stem = name.removesuffix(number) if name.endswith(f"rank-{number}") else "rank-"
    return tuple(islice((f"{stem}{rank}" for rank in range(size) if rank not in seen), _MOST_MISSING))


def examine(ranks: Sequence[Member], missing: Sequence[str], whole: bool, now: float) -> Finding:
    """`whole` is false if the `missing` ranks may be running where we do not look."""
    partial = bool(missing) or any(rank.unheard for rank in ranks)
    living = [rank for rank in with_breaks(ranks) if rank.report.state is not State.FINISHED]
    dead = [rank for rank in living if rank.report.state is State.CRASHED]
    down = [rank for rank in with_breaks(living) if rank.is_down() and not rank.held]
    still = [
        rank
        for rank in living
        if not rank.held and (rank.stance.examined or rank.report.state is State.STALLED)
    ]
    stalled = [rank for rank in still if rank.report.state is State.STALLED]
    if not (dead or down):
        held = [r for r in living if r.held and (r.is_down() or r.outage or r.quiet() > AT_REST)]
        if not still or (held and stalled):
            return Finding(awaited=tuple(held) if stalled else (), partial=partial)
        if stalled and missing and whole and not any(map(_has_met_peers, ranks)):
            sentence = f"{fold(missing, 4)} never joined"
            return Finding(state=State.STALLED, sentence=sentence, absent=tuple(missing))
    # A rank that owes no progress shows nothing by standing still. But in a job that is seen from outside it is one
    # that we cannot read just now, and leaving it out could turn a minority of the others into half of the job.
    if not any(rank.report.coverage is Coverage.OUTSIDE for rank in ranks):
        ranks = [
            r for r in ranks if r.report.deadline or r.stance.examined or r.report.state is not State.HEALTHY
        ]
    graph = wait_graph(ranks)
    if dead:
        found = after_deaths(ranks, dead, graph, partial, now)
    elif named := [*down, *(() if missing else _hung(graph, ranks, stalled, now))]:
        names = {rank.name for rank in named}
        others = [rank for rank in graph.roots if rank.name not in names and rank.report.state in UP]
        found = summary.accuse(named, now, () if down else others)
    else:
        found = _unnamed(graph, ranks, stalled, missing, now)
    return replace(found, edges=graph.edges(MOST_AWAITED), partial=found.partial or partial)


def may_be_proven(rank: Member) -> bool:
    """Whether its own report rules out that the rank waits for a peer, wherever that peer may be."""
    stance = rank.stance
    caught_up = stance.channels and all(side.completed == side.entered for side in stance.channels)
    free = stance.doing is Doing.STILL or bool(caught_up and not stance.cut)
    return rank.is_down() or (free and not (stance.call or stance.holders or stance.polls))


def is_proven(finding: Finding) -> bool:
    """Whether no further rank could clear the culprits: each is down, or waits for nobody while a peer waits for it."""
    awaited = {name for names in finding.edges.values() for name in names}
    proofs = [may_be_proven(rank) and (rank.is_down() or rank.name in awaited) for rank in finding.culprits]
    return finding.state is State.STALLED and bool(proofs) and all(proofs)


def _has_met_peers(rank: Member) -> bool:
    return rank.report.position.beats > 1 or any(side.completed > 0 for side in rank.stance.channels)


def _hung(graph: WaitGraph, ranks: Sequence[Member], stalled: list[Member], now: float) -> list[Member]:
    """The living or finished ranks that are to blame."""
    counted = any(wait.number for wait in graph.waits)
    # Without counts, stacks may yet overturn the marks, and the reports of an unheard agent may mislead.
    if not counted and any(rank.stance.pending or rank.unheard for rank in ranks):
        return []
    presumed = any(wait.presumed for wait in graph.waits)
    patience = inf if presumed else max((rank.report.deadline for rank in stalled), default=_LONG_PHASE)
    # A rank that polls may itself be waiting, so any other that is waited for and may yet go on explains it all.
    explained = any(
        rank.report.state in UP and not _is_overdue(rank, bool(stalled), patience) for rank in graph.roots
    )
    roots = [rank for rank in graph.roots if not (explained and rank.stance.polls and rank.stance.patience)]
    hung = {rank.name: rank for rank in roots if _is_overdue(rank, bool(stalled), patience)}
    # A rank that nobody waits for can be hung too: its peers may be held up before they get far enough, or not need
    # it, or have finished.
    alone = [rank for rank in stalled if rank not in graph and not rank.stance.pending]
    if alone and (counted or not graph.roots):
        busy = [rank for rank in ranks if rank.report.state not in (State.IDLE, State.FINISHED)]
        few = 2 * len(alone if counted else stalled) <= len(ranks)
        if len(busy) == 1 or (few and (counted or _go_on_without(stalled, busy))):
            hung |= {rank.name: rank for rank in alone}
    # When a standstill ends, a rank that waited in the middle of a phase has the rest of that phase still to do.
    # Its report may also be from before the end. So it gets a moment.
    released = now - _resumed_at(ranks) if hung else inf
    return [
        rank
        for rank in hung.values()
        if released >= min(rank.report.deadline, SHORTEST_DEADLINE)
        and not rank.unheard
        and not rank.is_down()
    ]


def _is_overdue(root: Member, peers_overdue: bool, patience: float) -> bool:
    """For a rank that others wait for. `patience` is their deadline."""
    report, stance = root.report, root.stance
    if root.held or stance.doing is Doing.WORKING:
        return False
    if report.state in (State.STALLED, State.FINISHED):
        return report.state is State.STALLED or peers_overdue
    if stance.patience:
        return report.silence > stance.patience
    # A phase with no history has the start-up timeout, which is too long to keep a whole job waiting.
    allowed = max(patience, _LONG_PHASE if stance.long else SHORTEST_DEADLINE)
    return stance.first_time and report.position.beats > 0 and report.silence > allowed


def _go_on_without(stalled: list[Member], ranks: list[Member]) -> bool:
    """Whether a rank has taken a step since the others were found overdue."""
    overdue_at = min(rank.state_began_at() for rank in stalled)
    steps = (rank.seen_at - age for rank in ranks if (age := rank.report.step_age) is not None)
    return any(stepped_at > overdue_at for stepped_at in steps)


def _resumed_at(ranks: Sequence[Member]) -> float:
    """When a rank last went on after a standstill."""
    return max(
        (r.seen_at - r.report.resumed_age for r in ranks if r.report.resumed_age is not None), default=-inf
    )


def _unnamed(
    graph: WaitGraph, ranks: Sequence[Member], stalled: list[Member], missing: Sequence[str], now: float
) -> Finding:
    """The finding when no rank that is waited for is overdue."""
    circle = graph.circle()
    if circle and (found := _deadlock(graph, circle, ranks, bool(stalled), bool(missing))):
        return found
    resumed_at = _resumed_at(ranks)
    if all(rank.seen_at < resumed_at + AT_REST for rank in stalled):  # None is known to be stalled still.
        return Finding(reprieve=UNDECIDED)
    if at_work := [rank for rank in graph.roots if rank.report.state in UP]:
        declared = next((rank for rank in at_work if rank.report.declared and rank.stance.rare), None)
        reprieve = declared and f"shares the deadline of {declared.name} in phase {declared.report.phase}"
        return Finding(awaited=tuple(at_work), reprieve=reprieve or "")
    if unheard := tuple(rank for rank in ranks if rank.unheard):
        return Finding(awaited=unheard)
    if any(rank.stance.pending for rank in ranks) or (graph.roots and not missing):
        return Finding(reprieve=UNDECIDED)
    # Any rank that is not yet overdue may be the one, so the job has the longest of their deadlines. One that was
    # frozen has its whole deadline from when it was continued.
    within = [r for r in ranks if r.report.state in UP and not (r.stance.first_time and r.stance.may_wait)]
    began = max(resumed_at, min(rank.state_began_at() for rank in stalled))
    if any(now - _timed_from(r, began) <= r.report.deadline + AT_REST for r in within):
        return Finding(reprieve="past its own deadline, but a peer that it may wait for is not")
    if missing:
        sentence = summary.undecided(stalled, "only part of the job is in view", now)
        free = tuple(rank for rank in ranks if not rank.stance.may_wait)
        return Finding(state=State.STALLED, sentence=sentence, awaited=free, unseen=tuple(missing))
    entered = [wait for wait in graph.waits if wait.number and not wait.awaited]
    # Where no supplier sees operations end, it is only known that every rank is blocked.
    inside = _inside(entered) or (ranks if all(rank.stance.call for rank in ranks) else [])
    faulty = [rank for rank in inside if any(cause.kind in (GPU, LINK) for cause in rank.report.causes)]
    if 0 < 2 * len(faulty) <= len(inside):
        return summary.accuse(faulty, now)
    if entered:
        why = f"all have entered {entered[0].operation or 'one operation'} and it does not complete"
        sentence = summary.undecided(inside, f"{why}, which points at the network or a device", now)
        return Finding(state=State.STALLED, sentence=sentence, awaited=tuple(inside))
    return Finding(state=State.STALLED, sentence=summary.undecided(stalled, summary.tie(ranks), now))


def _timed_from(rank: Member, began: float) -> float:
    """When its deadline began to run, in a standstill that `began` then."""
    return max(began, rank.seen_at - rank.report.silence) if rank.stopped_at() < began else began


def _deadlock(
    graph: WaitGraph, circle: list[Wait], ranks: Sequence[Member], overdue: bool, partial: bool
) -> Finding | None:
    """None while the circle may still open: an operation can be left running by a rank that works on."""
    inside, mismatch = _inside(circle), is_mismatch(circle)
    proven = mismatch or (circle[0].number > 0 and all(rank.stance.call for rank in inside))
    if not overdue and not (proven and min(rank.quiet() for rank in inside) >= SHORTEST_DEADLINE):
        return None
    if any(rank.unheard for rank in inside):
        return None
    deviant = None if partial else graph.deviant(circle, len(ranks))
    return Finding(
        state=State.STALLED,
        sentence=summary.deadlock(circle, deviant, mismatch),
        culprits=tuple(deviant.ranks) if deviant else (),
        awaited=() if deviant else tuple(inside),
        deadlock=proven,
    )


def _inside(waits: list[Wait]) -> list[Member]:
    return list({rank.name: rank for wait in waits for rank in wait.ranks}.values())
