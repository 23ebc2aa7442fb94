"""Builds the wait-for graph from the best evidence that all ranks give: channels, else stacks, else marks."""

from collections.abc import Iterator, Sequence
from itertools import chain

from heartbeat.core.diagnosis.finding import is_blocked, is_down, is_waiting, lost_a_peer, waits_for_peers
from heartbeat.core.diagnosis.graph import Wait, WaitGraph, is_mismatch
from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.states import ENDED, STUCK, State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import MOVING, NO, NONE, POINT_TO_POINT, STANDSTILL, Channel

# These two keep the cost linear, whatever the ranks report. No real job comes near them.
_MOST_WAITS = 16  # In one channel.
_MEMBERS_FOR_EACH_RANK = 64
_AT_REST = ENDED | STUCK


def build(ranks: Sequence[Member]) -> WaitGraph:
    still = [rank for rank in with_breaks(ranks) if not _moves(rank) and not _is_out(rank)]
    if not still or not all(rank.report.waits for rank in still):
        return WaitGraph(_from_stacks_and_marks(ranks))
    graph = WaitGraph(_from_channels(ranks))
    if not graph.roots and (circle := graph.circle()) and not is_mismatch(circle):
        # A pipeline stage posts its receives ahead, so one that hangs in its own code can seem to wait.
        busy = {rank.name for wait in circle for rank in wait.ranks if _seems_busy(rank)}
        if len(busy) == 1:
            return WaitGraph(_from_channels(ranks, busy.pop()))
    return graph


def _moves(rank: Member) -> bool:
    return rank.report.state not in _AT_REST and rank.report.silence < STANDSTILL


def _is_out(rank: Member) -> bool:
    """Whatever operation it had entered, it takes no part in it now."""
    return rank.report.state is State.FINISHED or is_down(rank)


def _seems_busy(rank: Member) -> bool:
    waits = rank.report.waits
    return waits is not None and (
        waits.blocked == NO or (not waits.blocked and rank.report.stack_wait == NONE)
    )


def _from_channels(ranks: Sequence[Member], busy: str = "") -> list[Wait]:
    by_number = {rank.report.rank: rank for rank in ranks}
    channels: dict[tuple[str, str], list[tuple[Member, Channel]]] = {}
    for rank in with_breaks(ranks):
        for side in rank.report.waits.channels if rank.report.waits else ():
            channels.setdefault((side.name, side.members), []).append((rank, side))
    waits, room = [], _MEMBERS_FOR_EACH_RANK * len(ranks)
    for key, sides in with_breaks(channels.items()):
        if not (found := _waits_in(key, sides, busy)):
            continue
        # A rank that moves sends no channels, so it counts as not having entered.
        runs, listed = sides[0][1].runs(), {rank.name for rank, _ in sides}
        room -= sum(map(len, runs))
        members = filter(None, map(by_number.get, chain(*runs))) if room > 0 else ()
        unlisted = [
            r for r in members if r.name not in listed and not (r.report.waits and r.report.waits.cut)
        ]
        for wait in found:
            wait.awaited = [
                *(rank for rank, side in with_breaks(sides) if _is_missing(side, wait)),
                *unlisted,
            ]
        waits += found
    counted = {rank.name for wait in waits for rank in wait.ranks}
    # Some waits have no channel, such as one for a key of the store.
    elsewhere = [
        rank
        for rank in with_breaks(ranks)
        if rank.name not in counted and waits_for_peers(rank) and not _is_out(rank)
    ]
    free = [rank for rank in ranks if rank.name not in counted and not waits_for_peers(rank)]
    if elsewhere:
        waits.append(Wait(elsewhere, free if 2 * len(free) <= len(ranks) else []))
    # A second hang counts even if the first keeps its peers from getting far enough to wait for it.
    hung = [rank for rank in free if rank.report.state is State.STALLED]
    return [*waits, Wait(awaited=hung)] if waits and 2 * len(hung) <= len(ranks) else waits


def _waits_in(key: object, sides: list[tuple[Member, Channel]], busy: str) -> list[Wait]:
    """The operations of one channel in which ranks wait. Each rank waits in its oldest unfinished one."""
    if all(side.completed >= side.entered for _, side in sides):
        return []
    done = max(side.completed for _, side in sides)
    by_all = min(side.entered for _, side in sides) if len(sides) == sum(map(len, sides[0][1].runs())) else 0
    waits: dict[object, Wait] = {}
    for rank, side in with_breaks(sides):
        if side.completed >= side.entered or _is_out(rank) or rank.name == busy:
            continue
        # A held GIL stops the sampling, so the counts can still show an operation that is long over.
        # Without a flight recorder they always do.
        if side.entered <= done and not is_blocked(rank):
            continue
        if side.entered <= by_all and not _is_recorded(side) and _seems_busy(rank):
            continue
        call = (side.completed, side.operation, side.shape) if len(waits) < _MOST_WAITS else next(iter(waits))
        if call not in waits:
            location = side.location or rank.report.location
            waits[call] = Wait([], [], side.operation, side.shape, location, key, side.completed + 1)
        waits[call].ranks.append(rank)
    return list(waits.values())


def _is_recorded(side: Channel) -> bool:
    """Whether the flight recorder showed that collective unfinished at a standstill, which no stack overrules."""
    return bool(side.operation) and side.operation not in POINT_TO_POINT


def _is_missing(side: Channel, wait: Wait) -> bool:
    """Whether that member has not entered the operation: it is not there yet, or has entered another."""
    if side.entered < wait.number:
        return True
    pairs = (side.operation, wait.operation), (side.shape, wait.shape)
    differs = any(its and ours and its != ours for its, ours in pairs)
    return differs and side.completed + 1 == wait.number and side.operation not in POINT_TO_POINT


def _from_stacks_and_marks(ranks: Sequence[Member]) -> Iterator[Wait]:
    """With no channels, the whole job is taken for one. Only a minority, or one of two, is ever awaited."""
    waiting = [
        rank for rank in with_breaks(ranks) if not _is_out(rank) and (is_waiting(rank) or lost_a_peer(rank))
    ]
    if len(waiting) == len(ranks):
        waiting = [
            rank for rank in waiting if not _moves(rank)
        ]  # The others were only caught in a short wait.
    names = {rank.name for rank in waiting}
    finished = [rank for rank in ranks if rank.report.state is State.FINISHED]
    rest = [rank for rank in ranks if rank.name not in names and rank.report.state is not State.FINISHED]
    if any(rank.report.stack_wait == MOVING for rank in rest):
        return  # The job is at work, and where each rank happens to be says nothing.
    if not rest and not finished:
        yield from _by_call(waiting)
    elif waiting and 2 * len(rest) <= len(ranks):
        yield Wait(waiting, rest or finished)
    elif 0 < len(finished) < len(rest) and not any(rank.report.detour for rank in rest):
        yield Wait([*waiting, *rest], finished, presumed=True)
    elif 0 < 2 * len(behind := _behind([*rest, *finished])) <= len(ranks):
        names = {rank.name for rank in behind}
        yield Wait([rank for rank in ranks if rank.name not in names], behind, presumed=True)
    elif waiting:
        yield Wait(waiting, [rank for rank in rest if rank.report.state is not State.STALLED])


def _by_call(waiting: list[Member]) -> list[Wait]:
    """All ranks wait. If their stacks show two different collectives, each side waits for the other."""
    calls: dict[str, list[Member]] = {}
    for rank in waiting:
        calls.setdefault(rank.report.stack_wait if waits_for_peers(rank) else "", []).append(rank)
    if len(calls) != 2 or not calls.keys().isdisjoint({"", *POINT_TO_POINT}):
        return []
    sides = list(calls.items())
    return [
        Wait(ranks, others, call, location=ranks[0].report.location)
        for (call, ranks), (_, others) in (sides, sides[::-1])
    ]


def _behind(ranks: list[Member]) -> list[Member]:
    """The ranks that have come least far, by their phases and steps; none if these cannot be compared."""
    reports = [rank.report for rank in ranks]
    if unbegun := [rank for rank in ranks if rank.report.progress_age is None]:
        return unbegun
    # A rank in a rare phase, such as a checkpoint, has more marks than the peers that wait for it. So it is
    # behind, unless they enter that phase too and have not reached it yet.
    if away := [rank for rank in ranks if rank.report.detour]:
        phase = away[0].report.phase
        if any(not r.detour and (r.detoured or phase not in r.phase_seconds) for r in reports):
            return away
    beats = [report.position.beats for report in reports]
    # Ranks that accumulate gradients meet only now and then, so one can be several steps behind.
    in_step = max(beats) - min(beats) <= max(
        1, max(beats) // 10 if 2 * beats.count(max(beats)) > len(beats) else 0
    )
    rhythms = {(r.position.marks_per_step, r.position.collectives_per_step) for r in reports}
    if not in_step or len(rhythms) > 1 or any(map(_moves, ranks)):
        return []  # The stages of a pipeline count differently.
    # One that has been through a rare phase in this step has extra marks, and is taken to be level.
    level = max((r.position.marks_in_step for r in reports if not r.detoured), default=0)
    places = [(r.position.beats, level if r.detoured else r.position.marks_in_step) for r in reports]
    last = min(places)
    return [rank for rank, place in zip(ranks, places, strict=True) if place == last]
