"""Draws the wait-for graph from the stances of a job's ranks. Each rank's arrow rests on the best that it gives.

1. A rank with an unfinished operation in a channel waits for the members that have not entered it. Where only
   the entries are counted, an operation is unfinished if a member has not entered it.
2. A rank that is blocked on a lock or a pipe waits for the ranks that hold it.
3. A rank that is blocked in a call which no channel counts waits for the ranks that are not blocked.
4. Where none of those leads to anybody, the ranks that have come further in the loop are presumed to wait for those
   that have come least far, or else the ranks that poll for those that do not.

The last two are weaker than a count, so they point at half of the job at most.
"""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from heartbeat.core.diagnosis.graph import Wait, WaitGraph, is_mismatch, waits_for_holders
from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import DEVICE, EXIT, PEERS, POINT_TO_POINT, STEPS, UNKNOWN, UNNAMED, Channel

# These two keep the cost linear, whatever the ranks report. No real job comes near them.
_MOST_WAITS = 16  # In one channel.
_MEMBERS_FOR_EACH_RANK = 64

Sides = list[tuple[Member, Channel]]  # Of one channel: each member that lists it, with its counts.


def wait_graph(ranks: Sequence[Member]) -> WaitGraph:
    graph = WaitGraph(_waits(ranks))
    if not graph.roots and (circle := graph.circle()) and not is_mismatch(circle):
        # An operation can be left running: a pipeline stage posts its receives ahead. So a rank that hangs in its
        # own code can seem to be part of a circle.
        busy = {rank.name for wait in circle for rank in wait.ranks if rank.stance.doing is Doing.STILL}
        if len(busy) == 1:
            return WaitGraph(_waits(ranks, busy.pop()))
    return graph


def _waits(ranks: Sequence[Member], busy: str = "") -> list[Wait]:
    for_holders = waits_for_holders([r for r in ranks if r.stance.holders and _takes_part(r)], ranks)
    waits = [*_in_operations(ranks, busy), *(wait for wait in for_holders if wait.awaited)]
    counted = {rank.name for wait in waits for rank in wait.ranks}
    blocked: list[Member] = []
    free: list[Member] = []
    for rank in with_breaks(ranks):
        if rank.name not in counted:
            call = rank.stance.call not in ("", EXIT) and not rank.stance.holders
            (blocked if call and _takes_part(rank) else free).append(rank)
    # A device with no operation unfinished may be busy with work of its own. It may also be in a collective that no
    # channel counts, as in a CUDA graph, which is the likelier reason when a few other ranks are not blocked at all.
    if not 0 < 2 * sum(rank.report.state is not State.FINISHED for rank in free) <= len(ranks):
        free += filter(_device_has_caught_up, blocked)
        blocked = [rank for rank in blocked if not _device_has_caught_up(rank)]
    living = [rank for rank in free if rank.report.state is not State.FINISHED]
    if any(rank.stance.doing is Doing.WORKING and rank.stance.overdue for rank in living):
        # It goes in and out of calls, so where each rank happens to be says nothing.
        return [*waits, Wait(blocked)]
    # If most ranks have come to their end, it is the others that differ from the rest.
    most_left = blocked and 2 * len(free) > len(ranks) and all(rank.stance.call == EXIT for rank in free)
    if not free or most_left:
        return [*waits, *_by_call([*blocked, *free])]
    if blocked and 2 * len(living) <= len(ranks):
        return [*waits, Wait(blocked, living or free)]
    if not waits and (behind := _behind(free, len(ranks)) or _polled_for(ranks)):
        names = {rank.name for rank in behind}
        return [Wait([rank for rank in ranks if rank.name not in names], behind, presumed=True)]
    return [*waits, Wait(blocked, [rank for rank in living if blocked and not rank.stance.overdue])]


def _device_has_caught_up(rank: Member) -> bool:
    """Whether the rank is blocked on a device that is known to have finished all that its channels count."""
    channels = rank.stance.channels
    return (
        rank.stance.call == DEVICE and bool(channels) and all(side.completed != UNKNOWN for side in channels)
    )


def _polled_for(ranks: Sequence[Member]) -> list[Member]:
    """The minority that does not poll, as when one rank fetches a file and the others watch for it."""
    others = [rank for rank in ranks if not rank.stance.polls]
    seen = all(rank.stance.doing in (Doing.STILL, Doing.WORKING) for rank in others)
    # Ranks that have ended need nothing more, so they do not hurry one that is within its own deadline.
    needed = any(rank.stance.polls and rank.stance.call != EXIT for rank in ranks)
    late = needed or all(rank.stance.overdue for rank in others)
    return others if seen and late and 2 * len(others) <= len(ranks) else []


def _takes_part(rank: Member) -> bool:
    """One that has finished or is down holds up whatever operation it had entered."""
    return rank.report.state is not State.FINISHED and not rank.is_down()


def _in_operations(ranks: Sequence[Member], busy: str) -> list[Wait]:
    """The operations in which ranks wait, by their own counts. The rank called `busy` is taken to wait in none."""
    channels: dict[tuple[str, str], Sides] = {
        (side.name, side.members): []
        for rank in with_breaks(ranks)
        for side in rank.stance.channels
        if side.completed < side.entered
    }
    if not channels:
        return []
    for rank in with_breaks(ranks):
        for side in rank.stance.channels:
            if (sides := channels.get((side.name, side.members))) is not None:
                sides.append((rank, side))
    # A rank that moves lists no channels, and has not entered. Of a rank that has no counts or too many to list,
    # that is a guess, which we make only for a minority.
    guessed = {rank.name for rank in ranks if rank.stance.marks}
    guess = 2 * len(guessed) <= len(ranks)
    by_number = {r.report.rank: r for r in ranks if not r.stance.cut and (guess or r.name not in guessed)}
    waits, room = [], _MEMBERS_FOR_EACH_RANK * len(ranks)
    for key, told in with_breaks(channels.items()):
        sides = _with_completions(told)
        runs, listed = sides[0][1].runs(), {rank.name for rank, _ in sides}
        size = sum(map(len, runs))
        room -= size
        members = filter(None, map(by_number.get, chain(*runs))) if room > 0 and size > len(sides) else ()
        unlisted = [rank for rank in members if rank.name not in listed]
        for wait in _operations_of(key, sides, size, busy):
            wait.awaited = [
                *(rank for rank, side in with_breaks(sides) if _is_missing(side, wait)),
                *unlisted,
            ]
            waits.append(wait)
    return waits


def _with_completions(sides: Sides) -> Sides:
    """Fills in the completions that a supplier could not see: all is taken to have completed that can have.

    That is every operation that all members have entered, unless they have made different calls as the last of those.
    """
    if all(side.completed != UNKNOWN for _, side in sides):
        return sides
    least = min(side.entered for _, side in sides)
    last = [side for _, side in sides if side.entered == least and side.completed in (UNKNOWN, least - 1)]
    named = max(last, key=lambda side: (side.operation != UNNAMED, side.shape), default=None)
    stuck = named is not None and any(_differ(side, named) for side in last)

    def filled(rank: Member, side: Channel) -> Channel:
        if side.entered == least:
            return replace(side, completed=least - (stuck and rank.stance.doing is not Doing.STILL))
        if side.entered == least + 1 or side.operation in POINT_TO_POINT:
            return replace(side, completed=least)
        # What it has named is a later operation.
        return Channel(side.name, side.members, side.entered, least)

    return [
        (rank, filled(rank, side) if side.completed == UNKNOWN else side) for rank, side in with_breaks(sides)
    ]


def _operations_of(key: object, sides: Sides, size: int, busy: str) -> list[Wait]:
    """Those of one channel. Each rank waits in its oldest unfinished one."""
    done = max(side.completed for _, side in sides)
    by_all = min(side.entered for _, side in sides) if len(sides) == size else 0
    waits: dict[object, Wait] = {}
    for rank, side in with_breaks(sides):
        if not side.is_open or not _takes_part(rank) or rank.name == busy:
            continue
        # Counts can be out of date, as when a held GIL stops the adapter. So an operation that a peer has completed
        # holds only a rank that is seen to be blocked. One that all have entered does not hold a rank that is seen
        # in its own code, unless the adapter has looked it up by name at this standstill.
        looked_up = side.operation and side.operation not in POINT_TO_POINT
        if side.entered <= done and not rank.stance.call:
            continue
        if side.entered <= by_all and rank.stance.doing is Doing.STILL and not looked_up:
            continue
        call = (side.completed, side.operation, side.shape) if len(waits) < _MOST_WAITS else next(iter(waits))
        if call not in waits:
            location = side.location or rank.report.location
            waits[call] = Wait([], [], side.operation, side.shape, location, key, side.completed + 1)
        waits[call].ranks.append(rank)
    return list(waits.values())


def _is_missing(side: Channel, wait: Wait) -> bool:
    """Whether that member has not entered the operation: it is not there yet, or has entered another."""
    if side.entered < wait.number:
        return True
    return side.completed + 1 == wait.number and _differ(side, wait)


def _differ(one: Channel, other: Channel | Wait) -> bool:
    """Whether two calls are known not to be the same operation."""
    if one.operation in POINT_TO_POINT:
        return False
    if UNNAMED in (one.operation, other.operation):
        return one.operation.endswith("barrier") or other.operation.endswith("barrier")
    pairs = (one.operation, other.operation), (one.shape, other.shape)
    return any(its and ours and its != ours for its, ours in pairs)


def _by_call(blocked: list[Member]) -> list[Wait]:
    """Every rank waits. If they are blocked in two different calls, each side waits for the other.

    A few ranks that wait for a message may as well be the victims of a sender among the many, so that is a tie.
    """
    calls: dict[str, list[Member]] = {}
    for rank in blocked:
        calls.setdefault(rank.stance.call, []).append(rank)
    fewest = min(calls, key=lambda call: (len(calls[call]), call not in POINT_TO_POINT), default="")
    if len(calls) != 2 or fewest in POINT_TO_POINT or not calls.keys().isdisjoint({PEERS, DEVICE, "wait"}):
        return [Wait(blocked)]
    sides = list(calls.items())
    return [
        Wait(ranks, others, call, location=ranks[0].report.location)
        for (call, ranks), (_, others) in (sides, sides[::-1])
    ]


def _behind(ranks: list[Member], size: int) -> list[Member]:
    """The minority that has come least far, by the channels of their marks. Empty while any of them moves.

    The rare phases are asked first: a rank in an evaluation that all take part in may be waiting there for a rank
    that has not reached it.
    """
    if not all(rank.stance.marks for rank in ranks):
        return []
    finished = [rank for rank in ranks if rank.report.state is State.FINISHED]
    if 0 < 2 * len(finished) < len(ranks) and not any(rank.stance.rare for rank in ranks):
        return finished
    channels: dict[str, Sides] = {}
    for rank in with_breaks(ranks):
        for side in rank.stance.marks:
            channels.setdefault(side.name, []).append((rank, side))
    for name in sorted(channels, key=lambda name: (name == STEPS, name)):
        sides = channels[name]
        # One whose place is unknown is given the benefit of the doubt.
        level = max(side.place for _, side in sides)
        places = [(side.entered, level if side.place < 0 else side.place) for _, side in sides]
        last = min(places)
        behind = [rank for (rank, _), place in zip(sides, places, strict=True) if place == last]
        ahead = any(side.is_open and place > last for (_, side), place in zip(sides, places, strict=True))
        if ahead and 2 * len(behind) <= size and (not last[0] or _count_alike([side for _, side in sides])):
            return behind
    return []


def _count_alike(sides: list[Channel]) -> bool:
    """The stages of a pipeline do not. Ranks that accumulate gradients do, though one may be some steps behind."""
    counts = [side.entered for side in sides]
    most = max(counts)
    allowed = most // 10 if 2 * counts.count(most) > len(counts) else 0
    return len({side.shape for side in sides}) == 1 and most - min(counts) <= max(allowed, 1)
