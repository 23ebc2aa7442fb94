"""The ways in which any worker can stand still: a deadlock, a wait for another, work that waits, a stuck thread."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from heartbeat.agent.outside.graph import Node, Reach
from heartbeat.agent.outside.snapshot import Call, Spot
from heartbeat.agent.outside.suppliers import forsaken
from heartbeat.agent.outside.waits import Mode
from heartbeat.agent.outside.worker import Worker
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.stance import Sighting
from heartbeat.core.text import private

_LEARNED = 5.0  # A wait may last this many times as long as an earlier one at its place that ended well.
_SLOW_REQUEST = 120.0
_SAME_STANDSTILL = 20.0  # Two ways of finding one standstill may date it this far apart.
_MOST_TOLD = 3
_MOST_SIGNS = 8


def deadlock(worker: Worker) -> Sighting | None:
    for node in worker.nodes:
        if reach := worker.graph.deadlock(node):
            caught = sorted((n for n in reach.held.values() if n.reading.hard), key=lambda n: n is not node)
            alone = "" if caught[1:] else ", and no thread is left that could release it"
            others = worker.other_workers(n.process.pid for n in reach.held.values())
            lines = (
                n.location
                for n in (node, *reach.held.values())
                if n.process in worker.family[:1] or n is node
            )
            return Sighting(
                doing=Doing.WAITING if others else Doing.STILL,
                call="a lock" if others else "",
                holders=others,
                what=f"deadlock: {'; '.join(map(worker.tell, caught[:_MOST_TOLD]))}{alone}",
                location=next(filter(None, lines), ""),
                since=max(n.since for n in reach.held.values()),
                deadline=worker.patience.deadlock,
                standstill=Standstill.DEADLOCK,
            )
    return None


def held_by_another(worker: Worker) -> Sighting | None:
    lead, patience = worker.lead, worker.patience
    reading = lead.reading
    # Waiting for a child or for input is how a supervisor or a consumer rests, whatever the other does.
    if reading.mode is Mode.HELD and Mode.ASLEEP not in reading.well_if and lead.stands_since is not None:
        if holders := worker.other_workers(reading.processes):
            well = worker.graph.is_well(lead)
            return Sighting(
                doing=Doing.WAITING,
                call="a lock" if _wants_a_lock(lead) else "a pipe or socket",
                holders=holders,
                what=worker.tell(lead),
                location=lead.location,
                since=lead.since,
                deadline=0.0 if well or not _is_suspect(worker, lead) else patience.alone,
                patience=patience.awaited,
            )
    return None


def holding_up(worker: Worker, own: Sighting, waiting: Sighting) -> Sighting:
    """For a worker that would be well by itself, but keeps another waiting."""
    what = f"{worker.tell(worker.lead)}, and another worker waits for it"
    location, since = worker.lead.location, waiting.since
    return replace(
        own, doing=Doing.STILL, what=what, location=location, since=since, deadline=waiting.deadline
    )


def backlog_or_stuck(worker: Worker) -> Sighting | None:
    """Bytes that wait for a moment in one process must not hide a thread that has long been stuck in another."""
    backlog = _backlog(worker)
    if backlog and backlog.standstill is Standstill.BACKLOG and _due_at(backlog) <= worker.snapshot.now:
        return backlog
    shown, inferred = (
        min(filter(None, (backlog, _stuck(worker))), key=_due_at, default=None),
        forsaken(worker),
    )
    # What the source suggests is never confirmed, so it must not hide what the kernel shows.
    if shown and inferred and _due_at(shown) > max(worker.snapshot.now, _due_at(inferred) + _SAME_STANDSTILL):
        return inferred
    return shown or inferred


def blame(node: Node, reach: Reach) -> Node:
    """Of a held thread and all that it waits for, the one whose line says most about the standstill."""
    if node.reading.reply and not any(end.location for end in reach.ends if end.reading.mode is Mode.STUCK):
        return node  # The server may be well, and only have lost this request.
    if node.spot is Spot.RESULT and all(end.reading.starved for end in reach.ends) and reach.ends:
        return node  # The consumers have done all their work, so the waiter has miscounted or lost some.
    ends = [end for end in reach.ends if end.reading.mode in (Mode.STUCK, Mode.ASLEEP)]
    ends += [held for held in reach.held.values() if not (held.reading.processes or held.reading.threads)]
    ends += [held for held in reach.held.values() if held.location and Mode.RUNS not in held.reading.well_if]
    ends += [held for held in reach.held.values() if held.location and held.spot is Spot.EVENT]
    ends += [held for held in reach.held.values() if held.thread.place and held.thread.place.in_task]
    return next((end for end in ends if end.location), ends[0] if ends else node)


def _backlog(worker: Worker) -> Sighting | None:
    behind = [process for process in worker.family if process.backlog]
    backlog = min(
        (process.backlog for process in behind if process.backlog), key=lambda b: b.since, default=None
    )
    # A rank reads its peers' bytes only when it needs them.
    if backlog is None or worker.subject.lockstep:
        return None
    nodes = [node for process in behind for node in worker.graph.nodes[process.pid].values()]
    for node in _busiest(nodes):
        if sign := worker.sign(node):
            return Sighting(doing=Doing.WORKING, what=sign)
    if any(_naps_in_a_task(node) for node in nodes):
        return Sighting(doing=Doing.WORKING, what="it handles a slow request")
    stuck = sorted(
        (n for n in nodes if n.location), key=lambda n: not (n.thread.place and n.thread.place.in_task)
    )
    deadline = worker.patience.backlog if backlog.sure else worker.patience.alone / 2
    return Sighting(
        doing=Doing.STILL,
        what=f"work waits: {private(backlog.what)}",
        location=stuck[0].location if stuck else "",
        since=backlog.since,
        deadline=deadline if backlog.standstill is Standstill.BACKLOG else worker.patience.alone,
        standstill=backlog.standstill,
    )


def _stuck(worker: Worker) -> Sighting | None:
    """The thread that will be overdue first, of those that are stuck."""
    found = []
    for node in (node for node in worker.nodes if node.matters):
        mode, since, blamed = node.reading.mode, node.since, node
        if mode is Mode.HELD and not worker.graph.is_well(node) and _is_suspect(worker, node):
            reach = worker.graph.reach(node)
            blamed = blame(node, reach)
            # A server's threads also run for its other callers, so they do not date a wait for its answer.
            since = since if node.reading.reply else max(since, reach.since)
            if worker.other_workers([blamed.process.pid]):
                continue  # That worker gets a verdict of its own.
        elif mode is not Mode.STUCK:
            continue
        deadline = max(
            worker.patience.alone, _LEARNED * max(n.thread.came_back_after for n in (node, blamed))
        )
        if node.spot is Spot.PEERS and blamed.process is not node.process and blamed.spot is not Spot.PEERS:
            deadline = worker.patience.awaited  # They are ranks, though no variable says so.
        order = since + deadline, not (blamed.location or node.location), node.reading.starved
        found.append((order, since, deadline, node, blamed))
    if not found:
        return None
    _, since, deadline, node, blamed = min(found, key=lambda one: one[0])
    caller = worker.lead.location if worker.lead.reading.mode is Mode.HELD else ""
    rests = blamed.reading.mode is Mode.ASLEEP or blamed.reading.starved  # That alone would not be a fault.
    # One task that hangs may only be slow, and so may an answer. The program's own loop has nothing else to do.
    slow = any(n.reading.reply or (n.thread.place and n.thread.place.in_task) for n in (node, blamed))
    meant = any(n.process.insight and n.process.insight.may_be_meant for n in (node, blamed))
    return Sighting(
        doing=Doing.STILL,
        what=worker.tell(blamed) + (f", and {worker.tell(node)}" if rests and blamed is not node else ""),
        location=blamed.location or node.location or caller,
        since=since,
        deadline=deadline,
        standstill=Standstill.LIMITED if meant else Standstill.TASK if slow else Standstill.LOOP,
    )


def _is_suspect(worker: Worker, node: Node) -> bool:
    """Whether a wait that nobody is about to end is a fault. A standby waits from its start, and means to."""
    patient = Mode.RESTS in node.reading.well_if and not (node.thread.place and node.thread.place.in_task)
    if patient and node.process.serves_natively and not worker.subject.lockstep:
        return False
    expects = node.spot is Spot.RESULT or (node.spot is Spot.GET and node.process.has_zombie)
    return not patient or expects or any(process.active for process in worker.family)


def _due_at(sighting: Sighting) -> float:
    return math.inf if sighting.since is None else sighting.since + sighting.deadline


def _busiest(nodes: Sequence[Node]) -> list[Node]:
    """The few threads in which a sign of work could be: those that run most, and those that handle a task."""
    likely = (n for n in nodes if not n.thread.parked or (n.thread.place and n.thread.place.in_task))
    return sorted(likely, key=lambda node: -node.thread.usage.user)[:_MOST_SIGNS]


def _wants_a_lock(node: Node) -> bool:
    wait = node.thread.wait
    return node.spot in (Spot.LOCK, Spot.FILE_LOCK) or bool(wait and wait.call is Call.FILE_LOCK)


def _naps_in_a_task(node: Node) -> bool:
    wait, place = node.thread.wait, node.thread.place
    soon = wait is not None and wait.call is Call.SLEEP and (wait.timeout or 0.0) <= _SLOW_REQUEST
    return soon and node.thread.parked and bool(place and place.location)
