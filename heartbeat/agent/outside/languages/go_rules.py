"""Tells from a Go program's goroutines whether it is stuck. It reads nothing itself.

Go ends a program in which every goroutine is blocked. So one that hangs always has a bystander that could still
wake: a ticker, a handler for signals, a server for metrics. The question is whether any of those could release the
goroutine that is blocked, and to do so it has to know the channel or the lock.

Healthy programs leak blocked goroutines all the time. So only some count: the main one, one that waits for a lock,
and the handler of a request that cannot hand on its work. And a healthy main goroutine often stays alive by waiting
for what never comes, so such a wait counts only if something else is amiss.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from heartbeat.core.text import count


class GoWait(StrEnum):
    """What a goroutine is doing. Each value follows "it is" in a sentence."""

    LOCK = "waiting for a lock"
    SEND = "blocked sending on a channel"
    REPLY = "waiting for the answer to a request that has no timeout"
    RECEIVE = "waiting to receive from a channel"
    GROUP = "waiting for other goroutines"
    ANYTHING = "waiting on channels"  # In a `select`, or for a value that it drops, as in `<-done`.
    # These need no other goroutine in order to go on.
    RUNNING = "running"
    TIMER = "waiting for a timer"
    CALLER = "waiting for a caller"
    # It may be a long poll. The rules for any language judge it, by whether the server has ever answered.
    REQUEST = "waiting for the answer to an HTTP request"
    INPUT = "waiting for input"
    SIGNAL = "waiting for a signal"
    NOTHING = "staying alive"  # In `select {}`.


_IN_MID_WORK = (GoWait.LOCK, GoWait.SEND, GoWait.REPLY)
_FOR_NEWS = (GoWait.RECEIVE, GoWait.GROUP, GoWait.ANYTHING)
_MOST_TELLING = (*_IN_MID_WORK, GoWait.RECEIVE)


class Goroutine(NamedTuple):
    wait: GoWait
    awaited: int = 0  # The address of the channel, lock or group. 0 if that is not known.
    is_global: bool = False  # That is in a global variable, so every goroutine knows it.
    # The awaited addresses that its stack leads to. None if not read.
    knows: frozenset[int] | None = frozenset()
    location: str = ""  # Its innermost line outside the standard library.
    functions: tuple[str, ...] = ()  # Those outside the standard library that it is in, the innermost first.
    is_main: bool = False
    handles_request: bool = False
    in_library: bool = False  # It runs none of the program's own code, so it may call back into any of it.
    key: tuple[int, int] = (0, 0)  # It stays the same for as long as the goroutine's stack does.


class Stuck(NamedTuple):
    first: Goroutine  # The one that shows that the program is stuck.
    what: str
    cause: Goroutine  # The one whose line says most.


def stuck_goroutines(goroutines: Sequence[Goroutine], has_timers: bool) -> list[Stuck]:
    """`has_timers` says that some timer of the program is set, which the kernel shows."""
    blocked = _unsupplied(goroutines, has_timers)
    found = []
    for one in blocked:
        if one.is_main:
            telling = (o for wait in _MOST_TELLING for o in (one, *blocked) if o.wait is wait and o.location)
            cause = next(telling, one)
            what = (
                f"{one.wait}"
                if cause is one
                else f"{one.wait} at {one.location}, and {_tell(cause, blocked)}"
            )
            found.append(Stuck(one, what, cause))
        elif one.location and _counts_by_itself(one) and all(o.cause.location != one.location for o in found):
            found.append(Stuck(one, f"held up, since {_tell(one, blocked)}", one))
    return found


def _counts_by_itself(one: Goroutine) -> bool:
    """Whether it shows that the program is stuck even while the main goroutine is well."""
    return one.wait is GoWait.LOCK or (one.wait is GoWait.SEND and one.handles_request)


def _tell(one: Goroutine, blocked: Sequence[Goroutine]) -> str:
    alike = sum(other.location == one.location for other in blocked)
    return f"{count(alike, 'goroutine')} {'is' if alike == 1 else 'are'} {one.wait}"


def _unsupplied(goroutines: Sequence[Goroutine], has_timers: bool) -> list[Goroutine]:
    """The blocked goroutines that nothing can release, directly or by way of others."""
    # A timer for which no goroutine waits will call a function, and that may release anyone who waits for news.
    calls_back = has_timers and not any(one.wait is GoWait.TIMER for one in goroutines)
    hears_signals = any(one.wait is GoWait.SIGNAL for one in goroutines)

    # A wait for news may be for a timer's function, or only a way to stay alive. It is surely meant to end soon only
    # if a goroutine that is blocked in the middle of its work knows the channel or the group.
    held_up = (one for one in goroutines if one.wait in _IN_MID_WORK)
    owed = {address for one in held_up for address in one.knows or () if address != one.awaited}

    def is_patient(one: Goroutine) -> bool:
        return one.wait in _FOR_NEWS and one.awaited not in owed

    def may_wake(one: Goroutine) -> bool:
        if is_patient(one):
            return has_timers or hears_signals
        if one.wait is GoWait.REPLY:
            return has_timers
        return calls_back if one.wait in _FOR_NEWS else one.wait not in _IN_MID_WORK

    # A server has thousands of goroutines of a few kinds, and one of each kind speaks for all.
    kinds = {one._replace(key=(0, 0)) for one in goroutines}
    free = [one for one in kinds if may_wake(one) and one.wait is not GoWait.NOTHING]
    blocked = {one for one in kinds if not may_wake(one)}
    for supplier in free:
        released = {waiter for waiter in blocked if is_patient(waiter) or _may_release(supplier, waiter)}
        blocked -= released
        free += released
    return [one for one in goroutines if one._replace(key=(0, 0)) in blocked]


def _is_more_than_a_ticker(one: Goroutine) -> bool:
    """The search for what a goroutine knows is bounded, so it clears only the simplest: one plain function.

    A method may reach anything through its receiver, and a goroutine in nested calls is in the middle of some work.
    """
    functions = [name for name in one.functions if ".gowrap" not in name]
    pauses = one.wait in (GoWait.TIMER, GoWait.ANYTHING) and not one.in_library
    return pauses and (len(functions) > 1 or any(".(*" in name for name in functions))


def _may_release(supplier: Goroutine, waiter: Goroutine) -> bool:
    if waiter.wait is GoWait.REPLY:
        return False
    knows = supplier.knows is None or waiter.awaited in supplier.knows or _is_more_than_a_ticker(supplier)
    listens = supplier.wait is GoWait.CALLER or (supplier.wait is GoWait.INPUT and supplier.in_library)
    if listens and _counts_by_itself(waiter):
        return False
    if waiter.wait is GoWait.LOCK and waiter.awaited:
        # Only its holder can release it, which is often a goroutine further on in the same function. Any function
        # may have taken a global lock, but none keeps it while it only stays alive.
        is_at_work = bool(supplier.functions) and supplier.wait not in (GoWait.SIGNAL, GoWait.ANYTHING)
        in_same_function = not set(waiter.functions[:1]).isdisjoint(supplier.functions)
        return knows or in_same_function or (waiter.is_global and is_at_work)
    may_know = waiter.is_global or not (waiter.awaited or supplier.wait is GoWait.SIGNAL)
    if knows or (may_know and supplier.functions):
        return True
    # A request or a library's callback may bring anything, but it does not take work that is being handed on.
    from_outside = supplier.wait in (GoWait.CALLER, GoWait.INPUT, GoWait.REQUEST) or supplier.in_library
    return from_outside and waiter.wait not in (GoWait.SEND, GoWait.LOCK)
