"""The wait-for graph of workers that stand still.

Each waiting rank points at the operation that it is in, and each operation at the ranks that have not entered
it. Going through the operation keeps the graph as small as the job: 16,000 ranks in one all-reduce share one
list of who is missing. Following the arrows from a waiting rank ends in one of three ways:

- At a rank that waits for nobody, a root. It holds up all that lead to it.
- In a circle. Ranks that entered different operations under one number form one too, since neither side has
  entered the operation of the other.
- At an operation that nobody in view is missing from. Then the network or a device holds it up, or a rank
  that is out of view.

`arrows.py` draws the arrows from the ranks' stances, and `lockstep.py` gives the verdict on each of these endings.
Workers that are no ranks wait for locks, pipes and results in the same graph, and `awaiting.py` judges those.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from heapq import nsmallest

from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED
from heartbeat.core.model.verdict import Member

_MOST_TRIED = 8  # Each try is a pass over the graph.


@dataclass(eq=False, slots=True)
class Wait:
    """One operation, the ranks that wait in it, and those that they wait for."""

    ranks: list[Member] = field(default_factory=list)
    awaited: list[Member] = field(default_factory=list)
    operation: str = ""
    shape: str = ""
    location: str = ""
    channel: object = None  # With `number`, known only from a rank's own counts.
    number: int = 0
    presumed: bool = False  # The ranks were not seen to wait; they have only come further than the awaited.


def is_mismatch(circle: list[Wait]) -> bool:
    """Whether those ranks have made different calls as one and the same operation of a channel."""
    return circle[0].number > 0 and len({(wait.channel, wait.number) for wait in circle}) == 1


def waits_for_holders(waiters: Sequence[Member], members: Sequence[Member]) -> list[Wait]:
    """For each of the waiters, a wait for those members that hold its lock or pipe, or owe it a result."""
    dead: dict[str, list[Member]] = {}
    living: dict[str, list[Member]] = {}
    for member in with_breaks(members if waiters else ()):
        for key in (member.report.incarnation, *member.report.answers_to):
            (dead if member.report.state in ENDED else living).setdefault(key, []).append(member)
    # A worker that has taken the place of a dead one answers to its keys too, and it is the one that counts.
    answering, waits = dead | living, []
    for waiter in with_breaks(waiters):
        holders = {one.name: one for key in waiter.stance.holders for one in answering.get(key, ())}
        waits.append(Wait([waiter], [*holders.values()], waiter.stance.call, location=waiter.report.location))
    return waits


class WaitGraph:
    def __init__(self, waits: Iterable[Wait]) -> None:
        self.waits = list(waits)
        self._of: dict[str, list[Wait]] = {}  # By rank. With asynchronous operations it can be in several.
        for wait in with_breaks(self.waits):
            for rank in wait.ranks:
                self._of.setdefault(rank.name, []).append(wait)
        awaited = {rank.name: rank for wait in self.waits for rank in wait.awaited}
        self.roots = [rank for name, rank in awaited.items() if name not in self._of]

    def __contains__(self, rank: Member) -> bool:
        """Whether the rank waits."""
        return rank.name in self._of

    def edges(self, most: int) -> dict[str, tuple[str, ...]]:
        """For each rank that waits in a known operation, some of those that it waits for directly."""

        def some(awaited: list[Member]) -> list[str]:
            # One that moves is about to enter, or has done so since its report.
            stopped = [rank for rank in awaited if rank.stance.doing is not Doing.MOVING or rank.is_down()]
            return [
                rank.name
                for rank in nsmallest(most, stopped or awaited, key=lambda rank: rank.report.rank or 0)
            ]

        first = {
            wait: some(wait.awaited) for wait in with_breaks(self.waits) if wait.number or wait.operation
        }
        return {
            name: tuple(dict.fromkeys(other for wait in waits for other in first.get(wait, ())))[:most]
            for name, waits in with_breaks(self._of.items())
        }

    def circle(self, without: Collection[str] = ()) -> list[Wait]:
        """One circle of operations, if there is any that does not go through those ranks."""
        arrows = {
            wait: [later for r in wait.awaited if r.name not in without for later in self._of.get(r.name, ())]
            for wait in with_breaks(self.waits)
        }
        try:
            TopologicalSorter(arrows).prepare()
        except CycleError as error:
            return list(dict.fromkeys(error.args[1]))
        return []

    def in_circles(self) -> set[str]:
        """The workers of all circles, or of the first few if there are many."""
        found: set[str] = set()
        for _ in range(_MOST_TRIED):
            if not (circle := self.circle(without=found)):
                break
            found.update(rank.name for wait in circle for rank in wait.ranks)
        return found

    def leading_to(self, ends: Iterable[str]) -> set[str]:
        """Those workers, and all that wait for one of them, directly or through others."""
        waiters_of: dict[str, list[str]] = {}
        for wait in with_breaks(self.waits):
            for awaited in wait.awaited:
                waiters_of.setdefault(awaited.name, []).extend(rank.name for rank in wait.ranks)
        found = set(unvisited := list(ends))
        while unvisited:
            new = set(waiters_of.get(unvisited.pop(), ())) - found
            found |= new
            unvisited += new
        return found

    def deviant(self, circle: list[Wait], size: int) -> Wait | None:
        """The operation of the minority that left the common path, if one stands out in a job of that size.

        Without those ranks no circle would be left, so they are on this one. Of several operations for which
        that holds, it is the one with the fewest ranks. If two have equally few, either could be wrong.
        """
        if 2 * len(self._of) <= size:
            return None  # Most ranks have yet to take a side.
        few = sorted((w for w in circle if 2 * len(w.ranks) < len(self._of)), key=lambda w: len(w.ranks))
        found: Wait | None = None
        for _ in range(_MOST_TRIED):
            if not few or (found and len(few[0].ranks) > len(found.ranks)):
                return found
            tried = few.pop(0)
            if other := set(self.circle(without={rank.name for rank in tried.ranks})):
                few = [wait for wait in few if wait in other]
            elif found:
                return None
            else:
                found = tried
        return None
