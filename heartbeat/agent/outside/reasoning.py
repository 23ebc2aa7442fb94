"""Turns a snapshot into a sighting of each worker. It reads nothing, and remembers nothing.

The first of these that fits decides:

1. Some of its threads are in a proven deadlock.
2. It is a rank that waits for its peers, or it waits for something that another worker holds.
3. It leaves work waiting, and shows no sign of work.
4. One of its threads is parked at no resting place, and nobody that it waits for is at work. Or its source shows
   that nobody is left to end a wait, or that a loop gets nowhere.
5. It works, or it rests.

`standstills.py`, `suppliers.py` and `ranks.py` have the first four. A sighting of a standstill says when that began
and how long it may last. The core then decides whether it is overdue.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from heartbeat.agent.outside import ranks, standstills
from heartbeat.agent.outside.graph import Node, ThreadGraph
from heartbeat.agent.outside.languages.rules import script_line, shut_in
from heartbeat.agent.outside.snapshot import Call, Process, Snapshot, Spot, Thing
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.outside.waits import Mode, blocked
from heartbeat.agent.outside.worker import Patience, Worker
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Sighting
from heartbeat.core.text import count


def sightings(snapshot: Snapshot, subjects: Iterable[Subject], patience: Patience) -> dict[str, Sighting]:
    graph = ThreadGraph(snapshot)
    workers = {s.incarnation: Worker(graph, s, patience) for s in subjects if graph.nodes.get(s.pid)}
    found = {incarnation: _sighting(worker) for incarnation, worker in workers.items()}
    # A long sleep is a worker's own business only until it keeps another waiting.
    for waiting in list(found.values()):
        for holder in waiting.holders if waiting.deadline and waiting.since is not None else ():
            if holder in found and found[holder].since is None:
                found[holder] = standstills.holding_up(workers[holder], found[holder], waiting)
    return found


def _sighting(worker: Worker) -> Sighting:
    subject = worker.subject
    found = (
        standstills.deadlock(worker)
        or ranks.in_a_call_to_peers(worker)
        or standstills.held_by_another(worker)
    )
    if subject.counted:
        found = found or _silent(worker)
    elif not (subject.launcher and _has_workers_beneath(worker)):
        found = (
            found
            or standstills.backlog_or_stuck(worker)
            or shut_in(worker.family, worker.snapshot, worker.patience.alone)
        )
    if found and not found.location:
        found = replace(found, location=script_line(worker.family))
    if subject.lockstep and not subject.counted and found and found.doing is Doing.STILL:
        found = replace(found, patience=found.patience or worker.patience.awaited)
    found = found or (ranks.awaited(worker) if subject.lockstep else None) or _well(worker)
    owing = filter(None, map(worker.by_id.get, subject.threads))
    work = {node.thread.id: sign for node in owing if (sign := worker.sign(node))}
    in_kernel = any(node.thread.uninterruptible for node in worker.nodes)
    return replace(found, work=work, cause=_blocked(worker), uninterruptible=in_kernel)


def _has_workers_beneath(worker: Worker) -> bool:
    return bool(
        worker.other_workers(child for process in worker.family for child in process.children)
    ) or any(
        child not in worker.snapshot.processes for process in worker.family for child in process.children
    )


def _silent(worker: Worker) -> Sighting:
    """For a worker that its own counts show to stand still, and that waits for no other."""
    lead = worker.lead
    if lead.thread.place is None:
        return Sighting(what="its stacks are not read")
    return Sighting(doing=Doing.STILL, polls=ranks.polls(lead, worker.snapshot.now))


def _well(worker: Worker) -> Sighting:
    modes = {node.reading.mode for node in worker.nodes}
    for node in worker.nodes:
        if node.reading.mode is Mode.HELD and node.matters:
            modes |= worker.graph.reach(node).modes
    if Mode.WORKS in modes:
        traffic = next(filter(None, (process.usage.traffic for process in worker.family)), "")
        return Sighting(doing=Doing.WORKING, what=f"it {traffic or 'computes'}")
    # A server's timers wake it too, so what its first thread does says most.
    if Mode.RUNS in modes and worker.lead.reading.mode is not Mode.RESTS:
        if any(node.reading.mode is Mode.RUNS and not node.thread.parked for node in worker.nodes):
            return Sighting(doing=Doing.WORKING, what="it runs now and then")
    unread = [node for node in worker.nodes if node.reading.mode is Mode.UNREAD and node.matters]
    # A runtime such as Go's keeps a timer of its own on a futex, so that one is no sign of rest.
    timers = (node.thread.wait for node in worker.nodes if node.reading.mode is Mode.RUNS)
    if worker.lead.reading.mode is Mode.QUIET and all(wait and wait.call is Call.FUTEX for wait in timers):
        modes.discard(Mode.RUNS)
    if unread or (Mode.QUIET in modes and modes <= {Mode.QUIET, Mode.HELD, Mode.ASIDE, Mode.STUCK}):
        return Sighting(what="it is parked, and no stack tells where")
    for node in worker.nodes:
        if doubt := _doubt(node):
            # A long poll is released within a minute or so, and that will settle it.
            soon = worker.snapshot.now - node.process.unanswered[0] < worker.patience.alone
            return Sighting(what=doubt, pending=soon and not worker.subject.lockstep)
    for node in (node for node in worker.nodes if node.matters):
        lasts = worker.snapshot.now - node.since >= worker.patience.alone
        if _is_not_read(worker, node):
            what = f"{worker.tell(node)}, whose reader may be slow or stuck"
            return Sighting(doing=Doing.UNKNOWN if lasts else Doing.RESTING, what=what)
    return Sighting(
        doing=Doing.RESTING, what="it waits for work" if Mode.RESTS in modes else "it sleeps or waits"
    )


def _is_not_read(worker: Worker, node: Node) -> bool:
    """Whether it is blocked in a write, and no person is what the reader waits for, as with a pager."""
    wait = node.thread.wait
    if node.reading.mode is not Mode.HELD or not (wait and any(end.writing for end in wait.ends)):
        return False
    waits = (end.thread.wait for end in worker.graph.reach(node).ends)
    return not any(end.thing is Thing.TERMINAL for one in waits if one for end in one.ends)


def _doubt(node: Node) -> str:
    """Why a worker that seems to rest may be hung in a way that does not show."""
    process: Process = node.process
    listens_only = {task.place.spot for task in node.thread.tasks if task.place.location} == {Spot.FOR_WORK}
    if node.thread.id == process.pid and process.unanswered and not listens_only:
        return f"it has not answered {count(len(process.unanswered), 'request')}, which may be slow or stuck"
    return ""


def _blocked(worker: Worker) -> str:
    """What the kernel says that the worker is blocked on. Its idle threads are left out, since they always wait."""
    lead, root = worker.lead, worker.family[0]
    told = [node for node in worker.nodes if node.thread.uninterruptible]
    if (
        lead.thread.wait is None
        or lead.reading.mode is Mode.HELD
        or not blocked(lead.thread, lead.process, worker.snapshot)
    ):
        mains = (worker.by_id.get(process.pid) for process in worker.family if process is not lead.process)
        told += [
            n for n in mains if n and n.thread.wait and n.thread.wait.call is not Call.CHILD and _leads_out(n)
        ]
    for node in (*told, lead, worker.by_id.get(root.pid) if lead.process is not root else None):
        if node and node.thread.parked and (what := blocked(node.thread, node.process, worker.snapshot)):
            who = "" if node.process is root else f"its process {node.process.pid} is "
            return f"{who}blocked {what}"
    return ""


def _leads_out(node: Node) -> bool:
    """Whether it waits for something other than its own family, as an idle child does not."""
    wait = node.thread.wait
    inward = wait is not None and any(pid in node.process.family for end in wait.ends for pid in end.holders)
    return not inward and node.reading.mode in (Mode.HELD, Mode.STUCK, Mode.QUIET, Mode.RESTS)
