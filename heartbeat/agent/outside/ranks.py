"""What holds only for ranks in lockstep: one waits for its peers, or it may be the one that they wait for."""

from heartbeat.agent.outside.graph import Node
from heartbeat.agent.outside.snapshot import Call, Process, Rounds, Spot
from heartbeat.agent.outside.standstills import blame
from heartbeat.agent.outside.waits import Mode
from heartbeat.agent.outside.worker import Worker
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import EXIT

_POLLS_WITHIN = 6.0


def in_a_call_to_peers(worker: Worker) -> Sighting | None:
    """For a rank that waits in a collective, for a message, or for the others to end."""
    subject, lead, patience = worker.subject, worker.lead, worker.patience
    thread, place = lead.thread, lead.thread.place
    if subject.lockstep and thread.flits:
        return Sighting(doing=Doing.WORKING, what="it goes in and out of calls to its peers")
    if not (subject.lockstep and place and place.spot is Spot.PEERS):
        return None
    since = lead.stands_since
    if not subject.counted and (since is None or _library_works(lead.process)):
        return Sighting(doing=Doing.WORKING, what=f"it is in {place.call}")
    if place.call == EXIT:
        return _has_left(worker, "it has called MPI.Finalize", since, place.location)
    return Sighting(
        doing=Doing.WAITING,
        call=place.call,
        what=f"it waits in {place.call}",
        location=place.location,
        since=since,
        deadline=patience.in_view if thread.parked and subject.whole_job else patience.alone,
        patience=patience.awaited,
    )


def awaited(worker: Worker) -> Sighting | None:
    """For a rank that would be well if it ran alone. Its peers may be waiting for it, and then it has to be at work.

    The sighting has no deadline of its own, only a `patience`: the core holds it against that if peers do wait.
    """
    lead, patience = worker.lead, worker.patience
    thread, reading, wait = lead.thread, lead.reading, lead.thread.wait
    if left := next(filter(None, (process.left_python_at for process in worker.family[:2])), None):
        return _has_left(
            worker, "its Python has ended and its process has not, as after an exception under MPI", left
        )
    since = _at_one_place_since(lead)
    held = reading.mode is Mode.HELD
    modes = worker.graph.reach(lead).modes if held else {reading.mode}
    waits_for_work = not modes.isdisjoint({Mode.RESTS, Mode.IDLE, Mode.UNREAD}) and Mode.WORKS not in modes
    helped = held and Mode.RUNS in modes
    if since is None or thread.place is None or waits_for_work or helped or worker.sign(lead):
        return None
    if wait is None and (thread.place.rounds is Rounds.COUNTS or thread.usage.starved):
        return None  # It computes, or would if it had a core. That its stacks stay at one line shows no hang.
    blamed = blame(lead, worker.graph.reach(lead)) if held else lead
    allowed = patience.awaited if (thread.parked or held) and Mode.WORKS not in modes else patience.alone
    if reading.mode is Mode.RUNS and (wait is None or wait.call is Call.SLEEP or wait.timeout is not None):
        # It goes round a loop of its own, and the loop's source tells what for.
        if wait and thread.place.rounds is Rounds.WORKS:
            return None
        checks = thread.place.rounds is Rounds.CHECKS and not thread.usage.busy
        allowed = patience.polling if checks else patience.alone
    return Sighting(
        doing=Doing.STILL,
        what=worker.tell(blamed) if blamed.reading.what else "it stays at one line",
        location=blamed.location or lead.location,
        since=since,
        polls=polls(lead, worker.snapshot.now),
        patience=allowed,
    )


def _has_left(worker: Worker, what: str, since: float | None, location: str = "") -> Sighting:
    """MPI keeps a rank that has finished waiting for the others, so it is at fault only if none of them goes on."""
    return Sighting(
        doing=Doing.STILL,
        call=EXIT,
        what=what,
        location=location,
        since=since,
        polls=True,
        patience=worker.patience.awaited,
    )


def _at_one_place_since(lead: Node) -> float | None:
    """A thread in a short, timed wait may be between two rounds of a loop. Only its stacks tell that it stays there."""
    thread = lead.thread
    untimed = thread.wait is not None and thread.wait.timeout is None  # As at a debugger's prompt.
    return (
        lead.since
        if thread.parked and (untimed or lead.reading.mode is not Mode.RUNS)
        else thread.there_since
    )


def polls(node: Node, now: float) -> bool:
    """Whether it checks something again and again with short sleeps between, so that it may wait for another."""
    thread, wait = node.thread, node.thread.wait
    naps = wait is None or (wait.call is Call.SLEEP and (wait.timeout or 0.0) <= _POLLS_WITHIN)
    again = thread.stacks_read > 1 and now - thread.ran_at <= _POLLS_WITHIN
    return naps and again and not (thread.roams or thread.usage.busy)


def _library_works(process: Process) -> bool:
    """As one does that compiles, or broadcasts a model, while its caller is parked. A GPU's threads only spin."""
    own = (thread.usage for thread in process.threads if thread.foreign)
    return any(usage.traffic or (usage.computes and not process.has_gpu) for usage in own)
