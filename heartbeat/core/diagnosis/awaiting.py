"""What the wait-for graph says of workers that are no ranks: who is held up by whom.

A worker's stance lists the holders of what it waits for: a lock, a pipe or a result. Each is the incarnation of
another worker, or a key to which one answers. Following them ends in one of these ways:

- At a worker that is failing. It is the culprit, and all that lead to it are `waiting`.
- At a worker with an overdue task. Elsewhere such a task may only be slow, but here it is all that a worker waits
  for, so it is `stalled`.
- In a circle. If each of these waits is certain, the workers are deadlocked, and all of them are `stalled`.
- At a worker that is well. One that waits for its result is `waiting`, unless it is past a deadline that it declared.
- Out of view. One that waits for a result is `waiting`, unless it is past any deadline of its own.
"""

from collections.abc import Sequence

from heartbeat.core.diagnosis.graph import WaitGraph, waits_for_holders
from heartbeat.core.diagnosis.lockstep import MOST_AWAITED
from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.model.verdict import Member, Verdict
from heartbeat.core.text import fold, natural


def held_up(members: Sequence[Member]) -> dict[str, Verdict]:
    """The verdicts on the workers that wait for others, and on those whose overdue tasks they wait for."""
    # They are sorted so that the same circles are found in whatever order their agents were heard.
    waiters = sorted(filter(_waits, members), key=lambda member: member.name)
    graph = WaitGraph(waits_for_holders(waiters, members))
    deadlocked = WaitGraph(wait for wait in graph.waits if _is_certain(wait.ranks[0])).in_circles()
    verdicts = {
        holder.name: Verdict(State.STALLED, flags=holder.alone().flags)
        for wait in graph.waits
        if wait.ranks[0].stance.awaited and all(map(_has_an_overdue_task, wait.awaited))
        for holder in wait.awaited
        if holder not in graph
    }
    failing = (root.name for root in graph.roots if root.alone().state in FAILING)
    troubled = graph.leading_to([*failing, *deadlocked, *verdicts])
    for waiter, wait in zip(waiters, graph.waits, strict=True):
        name, awaited, flags = waiter.name, waiter.stance.awaited, waiter.alone().flags
        holders = {holder.name for holder in wait.awaited}
        # Where some of those that it waits for lead to a trouble, the others are of no interest.
        among = deadlocked if name in deadlocked else troubled
        names = tuple(sorted(holders & among or holders, key=natural))
        reason = f"waiting for {fold(names, 4) or awaited}" + (f" ({awaited})" if names and awaited else "")
        if name in deadlocked:
            verdicts[name] = Verdict(State.STALLED, f"deadlocked: {reason}", names[:MOST_AWAITED], flags)
        elif name in troubled or (awaited and _may_wait(waiter, in_view=bool(names))):
            verdicts[name] = Verdict(State.WAITING, reason, names[:MOST_AWAITED], flags)
    return verdicts


def _waits(member: Member) -> bool:
    """A wait for a lock or pipe is read from outside, and matters only once the worker is stalled by it."""
    stance = member.stance
    if not (stance.holders or stance.awaited) or member.held:
        return False
    if member.alone().state is State.STALLED:
        return not member.report.lockstep  # The graph of its job decides.
    return bool(stance.awaited) and member.alone().state is State.HEALTHY


def _may_wait(waiter: Member, in_view: bool) -> bool:
    return waiter.report.state is not State.STALLED or (in_view and not waiter.report.declared)


def _is_certain(waiter: Member) -> bool:
    """An old report proves nothing."""
    return waiter.stance.certain and not (waiter.unheard or waiter.report.lockstep)


def _has_an_overdue_task(member: Member) -> bool:
    return Flag.OVERDUE in member.report.flags and member.alone().state is State.HEALTHY and not member.held
