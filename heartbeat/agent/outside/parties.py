"""Describes a worker's threads and coroutines alike, by what each one waits for and what it can still do.

`suppliers.py` then works out which of those waits can end.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from heartbeat.agent.outside.event_loops import may_time_out
from heartbeat.agent.outside.graph import Node
from heartbeat.agent.outside.snapshot import (
    ANY_OBJECT,
    Act,
    Ahead,
    Call,
    Circling,
    Deed,
    Need,
    Place,
    Spot,
    Task,
    Thing,
)
from heartbeat.agent.outside.waits import LONGEST_PAUSE, ON_THE_MOVE, Mode, outward
from heartbeat.agent.outside.worker import Worker

_A_READER = Need(frozenset({Act(Deed.TAKES, ANY_OBJECT)}), "", by_callback=True)
_WAITS = {
    Spot.EVENT: "waiting for a signal that no thread or task is left to give",
    Spot.GET: "waiting on an empty queue that nothing is left to fill",
    Spot.PUT: "waiting for room in a queue that nothing is left to empty",
    Spot.RESULT: "waiting for work that nothing is left to finish",
    Spot.OTHER: "waiting for a future that nothing is left to resolve",
}


@dataclass(eq=False)
class Party:
    """The threads, or the tasks of an event loop, that are at one place."""

    node: Node
    place: Place
    ahead: Ahead | None  # None if it may do anything.
    moves: bool  # It computes, or a timer will soon wake it.
    since: float | None = None  # When it came to a stand. None if it keeps waking.
    is_task: bool = False
    runs_python: bool = True
    need: Need | None = None  # It can do nothing until another party has done this.
    joins: bool = False  # It can do nothing until other parties have finished.
    circling: Circling | None = None
    what: str = ""  # Follows "it is".

    def may_meet(self, need: Need) -> bool:
        return self.runs_python and (self.ahead is None or self.ahead.may_meet(need))

    @property
    def location(self) -> str:
        if self.circling:
            return self.circling.location
        return self.place.location or (self.node.thread.last_place.location if self.only_ticks else "")

    @property
    def only_ticks(self) -> bool:
        return bool(self.ahead and self.ahead.only_ticks)

    @property
    def is_idle(self) -> bool:
        """Whether it waits as a consumer does, which is no fault as long as nobody waits for it in turn."""
        repeats = self.place.heads_loop or self.place.paces_loop or self.node.reading.mode is Mode.IDLE
        return repeats and not self.circling


def parties_of(worker: Worker) -> list[Party]:
    named = {worker.lead.thread.id, *(node.thread.place.joined for node in worker.nodes if node.thread.place)}
    # Of the hundreds of threads that a pool may have at one place, the one that came last stands for all.
    distinct = {
        (node.process.pid, id(node.thread.place), node.reading.mode, node.thread.circling)
        if node.thread.place and node.thread.id not in named
        else node.thread.id: node
        for node in sorted(worker.nodes, key=lambda node: node.since)
    }
    # A child whose stacks cannot be read just now is still Python if it runs the same program as one that is.
    pythons = {process.name for process in worker.family if process.python}
    found = [party for node in distinct.values() for party in _parties(node, worker)]
    for party in found:
        party.runs_python = party.node.process.name in pythons or party.node.process.name.startswith("python")
    return found


def _parties(node: Node, worker: Worker) -> Iterator[Party]:
    thread, mode = node.thread, node.reading.mode
    # A thread that has woken since its last stack has no place, but one that circles is known to be in its loop still.
    place, wait = thread.place or (thread.last_place if thread.circling else Place()), thread.wait
    ahead = thread.last_place.ahead  # It holds however old it is, since a thread can only ever do less.
    if thread.tasks:
        yield _event_loop(node, thread.last_place)
        limited = any(may_time_out(task.place) for task in thread.tasks)
        yield from (_task(node, task, limited) for task in thread.tasks)
    elif _is_blocked_by_its_own(node, worker):
        yield Party(node, place, ahead, False, node.since, need=_A_READER, what=node.reading.what)
    elif mode is Mode.WORKS or not (mode is Mode.ASIDE or place.chore):
        timeout = wait.timeout if wait else 0.0
        moves = mode in ON_THE_MOVE or bool(wait and wait.call is Call.EVENTS and timeout is not None)
        party = Party(node, place, ahead, moves, what=node.reading.what)
        party.since = node.since if timeout is None else None
        pauses = not thread.parked if timeout is None else timeout <= LONGEST_PAUSE
        if thread.circling and pauses and not (thread.circling.loop.fills and place.need):
            _note_loop(party, thread.circling)
        elif (since := node.stands_since) is not None and _waits_among_its_own(node):
            _note_wait(party, since, is_timed=timeout is not None)
        yield party


def _event_loop(node: Node, place: Place) -> Party:
    """The loop itself runs callbacks. When `asyncio.run` ends, it cancels the tasks that are left and waits."""
    loop = Party(node, Place(spot=Spot.LOOP), Ahead(calls_out=True), moves=False)
    if place.stopping and place.spot is Spot.LOOP:
        loop.place, loop.joins, loop.what = place, True, "waiting for the tasks that it has told to stop"
        loop.since = min(task.since for task in node.thread.tasks)
    return loop


def _task(node: Node, task: Task, may_be_limited: bool) -> Party:
    place, loop = task.place, task.place.loop
    rests = place.spot in (Spot.FOR_WORK, Spot.GET, Spot.EVENT) or (
        place.heads_loop and place.spot is not Spot.TIMER
    )
    party = Party(node, place, place.ahead, not rests, task.since if rests else None, is_task=True)
    if place.timed or may_be_limited:
        return party
    # The variables of a task are not read, so a loop that could only be judged by them is left alone.
    if loop and place.spot is Spot.TIMER and (loop.need or not (loop.carried or loop.asks_for_status)):
        _note_loop(party, Circling(loop, place.location, task.since))
    else:
        _note_wait(party, task.since, is_timed=False)
    return party


def _note_wait(party: Party, since: float, *, is_timed: bool) -> None:
    place, wait = party.place, party.node.thread.wait
    if place.need:
        # A wait with a timeout ends by itself, unless it is a `get` that is only tried again.
        if is_certain(place.need, party.node) and (place.spot is Spot.GET or not is_timed):
            party.need, party.since, party.moves, party.what = place.need, since, False, _WAITS[place.spot]
        return
    for_a_child = bool(wait and wait.call is Call.CHILD)
    joins = place.joins or (not party.is_task and (for_a_child or place.spot in (Spot.HELPERS, Spot.RESULT)))
    if joins and (not is_timed or party.node.reading.mode is Mode.HELD):
        party.joins, party.since, party.moves = True, since, False
        party.what = (party.what or "waiting for other tasks") + " after an order to stop" * place.stopping


def _note_loop(party: Party, circling: Circling) -> None:
    loop = circling.loop
    party.circling, party.since = circling, circling.since
    which = f"(from {circling.location.partition(':')[0]}:{loop.line})"
    if loop.fills:
        party.what = f"filling a queue {which} that nothing is left to empty"
    elif not loop.only_waits:
        party.what = f"still going round its loop {which}"
    elif not loop.need:
        verb = "spinning" if loop.spins else "retrying" if loop.retries else "polling"
        party.what = f"{verb} in vain in a loop {which}"
    elif is_certain(loop.need, party.node):
        party.need, party.moves = loop.need, False
        party.what = f"polling for what nothing is left to do, in a loop {which}"


def is_certain(need: Need, node: Node) -> bool:
    """Whether only a thread or task that we see can meet it. A library's native thread may run a callback."""
    process = node.process
    has_hidden_callers = process.serves_natively or not process.self_contained
    return not (need.unprompted or (need.by_callback and has_hidden_callers)) and _is_all_in_view(node)


def _is_all_in_view(node: Node) -> bool:
    """Whether every process that may share its queues, pipes and variables is a part of its worker."""
    process, wait = node.process, node.thread.wait
    holders = (pid for end in (wait.ends if wait and not node.thread.tasks else ()) for pid in end.holders)
    has_unseen_parent = node.thread.last_place.forked and process.pid == process.family[0]
    return {*process.children, *holders} <= set(process.family) and not has_unseen_parent


def _waits_among_its_own(node: Node) -> bool:
    reading = node.reading
    waits = reading.mode in (Mode.HELD, Mode.IDLE, Mode.RUNS) and not reading.reply
    return waits and bool(node.thread.wait) and _is_all_in_view(node)


def _is_blocked_by_its_own(node: Node, worker: Worker) -> bool:
    """Whether it cannot write to a pipe that only Python processes of its own worker could read."""
    wait = node.thread.wait
    if node.reading.mode is not Mode.HELD or not node.reading.hard or wait is None:
        return False
    pythons = {process.pid for process in worker.family if process.python}
    ends = outward(wait, node.process)
    return bool(ends) and all(e.writing and e.thing is Thing.PIPE and set(e.holders) <= pythons for e in ends)
