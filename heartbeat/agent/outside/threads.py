"""What one thread is doing, from its wait and its place alone. `graph.py` then follows who holds whom.

The hard part is to tell stuck from resting, since both are parked. A thread rests if it waits for work to come from
elsewhere: at a listener or a terminal, in a library's wait for the next message, at the head of a loop, or where it
has been seen to wait and come back. Where the evidence fits both, it rests.
"""

from heartbeat.agent.outside.event_loops import read_event_loop
from heartbeat.agent.outside.languages.rules import read_without_python
from heartbeat.agent.outside.snapshot import (
    DELEGATING,
    Call,
    Place,
    Process,
    Snapshot,
    Spot,
    Thing,
    Thread,
    Wait,
)
from heartbeat.agent.outside.waits import (
    AT_WORK,
    FOR_EVER,
    IN_SERVICE,
    NAP,
    ON_THE_MOVE,
    WELL,
    Mode,
    Reading,
    awaiting_an_end,
    awaits_reply,
    blocked,
    for_helpers,
    name_of,
    outward,
    sends,
)
from heartbeat.core.text import private

# Programs that send one request and wait for its answer, or for the rest of it.
_ASKERS = frozenset({"curl", "wget", "git-remote-http", "psql", "pg_dump", "mysql", "mysqldump"})
_BOTTOMLESS = frozenset({"yes"})  # Such a program writes until it is blocked, and nobody needs the rest.
_RETRIES_WITHIN = 2.0  # No client gives up so soon, so a wait with this timeout will be begun again.
_TURN = 30.0  # The same holds for a wait for a pool's result with this timeout.
_NOWHERE = Place()


def read_thread(thread: Thread, process: Process, snapshot: Snapshot) -> Reading:
    reading = _read(thread, process, snapshot)
    is_an_idle_chore = thread.place and thread.place.chore and reading.mode in WELL - AT_WORK
    if is_an_idle_chore or thread.last_place.supervises:
        return Reading(Mode.ASIDE)
    return reading


def _read(thread: Thread, process: Process, snapshot: Snapshot) -> Reading:
    place, wait = thread.place or _NOWHERE, thread.wait
    if thread.uninterruptible:
        return Reading(Mode.STUCK, f"blocked {blocked(thread, process, snapshot)}")
    if process.stopped:
        return Reading(Mode.STUCK, "stopped by a signal")
    # On a crowded host a thread may get too little CPU to count as busy. It is still in no system call then.
    if place.spot is Spot.PATTERN and thread.there_since is not None and (thread.usage.busy or wait is None):
        return Reading(Mode.STUCK, "matching one regular expression", since=thread.there_since)
    if thread.usage.traffic or thread.usage.busy or sends(thread):
        return Reading(Mode.WORKS)
    if known := read_without_python(thread, process, snapshot):
        return known
    if thread.foreign or process.name in _BOTTOMLESS:
        return Reading(Mode.ASIDE)
    if place.spot is Spot.FILE_LOCK and not (wait and wait.call is Call.FILE_LOCK):
        return _tries_a_file_lock(thread, process, snapshot)
    if place.spot is Spot.SUBTASKS:
        since = thread.ran_at if thread.parked and wait and wait.timeout is None else thread.there_since
        if since is None or any(snapshot.processes[pid].runs_tasks for pid in process.family):
            return Reading(Mode.RUNS)
        return Reading(Mode.STUCK, "waiting for tasks that no thread here is free to run", since=since)
    if place.spot is Spot.FOR_WORK and not (wait and any(end.writing for end in wait.ends)):
        return Reading(Mode.RESTS)
    if wait is None:
        return Reading(Mode.RUNS)
    if wait.call is Call.IO and any(end.thing is Thing.TERMINAL for end in wait.ends):
        return Reading(Mode.RUNS, "waiting on its terminal")
    if wait.call is Call.SIGNAL or any(end.thing is Thing.LISTENER for end in wait.ends):
        return Reading(Mode.RESTS)
    if process.name in _ASKERS and (asked := [end for end in wait.ends if end.silent_for]):
        return awaits_reply(asked[0], since=snapshot.now - asked[0].silent_for)
    if wait.call is Call.EVENTS:
        return read_event_loop(thread, wait, process, snapshot)
    if not thread.parked or (wait.timeout is not None and wait.timeout < NAP):
        return _keeps_waking(thread, wait, place, process, snapshot)
    if wait.vague and wait.call in (Call.SLEEP, Call.OTHER):
        return Reading(Mode.ASLEEP if wait.call is Call.SLEEP else Mode.QUIET)
    if process.python and thread.place is None:
        return Reading(Mode.UNREAD)
    if wait.call is Call.SLEEP or (place.spot is Spot.EVENT and wait.timeout is not None):
        return _sleeps(thread, wait.timeout or 0.0, place, process)
    what = blocked(thread, process, snapshot)
    reading = _from_outside(thread, wait, place, process, snapshot, f"blocked {what}") or _parked(
        thread, wait, place, process, snapshot, what and f"blocked {what}"
    )
    # On a slow link a thread stays parked while its bytes drain, so count from the last byte.
    if quiet := [end.silent_for for end in wait.ends if end.silent_for]:
        reading = reading._replace(since=max(reading.since or thread.ran_at, snapshot.now - min(quiet)))
    return reading if wait.timeout is None else reading._replace(hard=False)


def _keeps_waking(thread: Thread, wait: Wait, place: Place, process: Process, snapshot: Snapshot) -> Reading:
    """Many libraries wait in short turns. If its stacks stay in one such wait, then being woken is no progress."""
    since = thread.there_since
    one_turn = place.spot is Spot.RESULT and thread.parked and (wait.timeout or NAP) <= _TURN
    if place.spot in DELEGATING and (since is not None or one_turn):
        return for_helpers(place, process)._replace(since=since)
    if (
        since is None
        or place.spot is not Spot.REPLY
        or wait.timeout is None
        or wait.timeout > _RETRIES_WITHIN
    ):
        return Reading(Mode.RUNS)
    if wait.call is Call.SLEEP and wait.holders:
        holder = "its own process" if wait.holders[0] == process.pid else name_of(wait.holders[0], snapshot)
        what = f"retrying a lock of {wait.ends[0].shown}, which {holder} holds"
        return Reading(Mode.HELD, what, wait.holders, well_if=ON_THE_MOVE, reply=True, since=since)
    ends = outward(wait, process)
    # Many quick answers look like one long wait, unless we can see that the connection is silent or who serves it.
    if (
        len(ends) == 1
        and ends[0].thing is Thing.SOCKET
        and not ends[0].accepted
        and (ends[0].silent_for or ends[0].holders)
    ):
        return awaits_reply(ends[0], since=snapshot.now - ends[0].silent_for if ends[0].silent_for else since)
    return Reading(Mode.RUNS)


def _from_outside(
    thread: Thread, wait: Wait, place: Place, process: Process, snapshot: Snapshot, what: str
) -> Reading | None:
    """Reads a wait on a pipe or socket whose other end is no part of the running job. None for any other wait."""
    ends = wait.ends
    if ends and all(end.left_behind for end in ends) and (process.has_zombie or not place.heads_loop):
        return awaits_reply(ends[0], f"{what}, a daemon that a finished command has left behind")
    others = (snapshot.processes.get(pid) for end in ends for pid in end.holders)
    if not any(other and not other.worker for other in others):
        return None
    if len(ends) == 1 and ends[0].untaken_for:
        return awaits_reply(ends[0], what, max(thread.ran_at, snapshot.now - ends[0].untaken_for))
    # Input from elsewhere is work that has not come yet, whatever its sender does.
    return Reading(Mode.RESTS) if all(end.thing is Thing.PIPE and not end.writing for end in ends) else None


def _parked(
    thread: Thread, wait: Wait, place: Place, process: Process, snapshot: Snapshot, what: str
) -> Reading:
    if wait.call is Call.CHILD:
        return Reading(Mode.HELD, what, wait.holders, well_if=awaiting_an_end(place), hard=True)
    if wait.call is Call.FILE_LOCK:
        # A standby waits for the lock of the one in service for as long as that lives.
        well_if = AT_WORK if wait.inherited else IN_SERVICE
        return Reading(Mode.HELD, what, wait.holders, well_if=well_if, hard=True)
    if wait.call is Call.FUTEX:
        return _among_threads(thread, wait, place, process)
    if wait.ends:
        return _on_descriptors(
            thread, wait, place, process, snapshot, what or "waiting on several descriptors"
        )
    return Reading(Mode.QUIET)


def _sleeps(thread: Thread, seconds: float, place: Place, process: Process) -> Reading:
    """A program may sleep for as long as it likes between two pieces of work, but not in the middle of one."""
    what = "in a long sleep"
    if place.paces_loop or thread.came_back_after:
        return Reading(Mode.ASLEEP, what)
    if place.in_task or place.in_round:
        return Reading(Mode.STUCK, f"{what}, in the middle of its work")
    if seconds > FOR_EVER and place.location:
        return for_helpers(place, process, what)
    return Reading(Mode.ASLEEP, what)


def _tries_a_file_lock(thread: Thread, process: Process, snapshot: Snapshot) -> Reading:
    """A library closes the file between its tries, so we can name the holder only if just one lock is held in view."""
    held = [(other.pid, path) for other in snapshot.processes.values() for path in other.file_locks]
    held = [(pid, path) for pid, path in held if pid != process.pid]
    if len({path for _, path in held}) != 1 or thread.there_since is None:
        return Reading(Mode.RUNS, "trying a file lock")
    what = f"blocked on a lock of {private(held[0][1])}, which {name_of(held[0][0], snapshot)} holds"
    holders = tuple(pid for pid, _ in held)
    return Reading(Mode.HELD, what, holders, well_if=IN_SERVICE, since=thread.there_since)


def _among_threads(thread: Thread, wait: Wait, place: Place, process: Process) -> Reading:
    if wait.owner and any(other.id == wait.owner for other in process.threads):
        what = f"blocked on a mutex that thread {wait.owner} holds"
        return Reading(Mode.HELD, what, threads=(wait.owner,), well_if=IN_SERVICE | {Mode.QUIET}, hard=True)
    if thread.place is None:
        return Reading(Mode.QUIET)
    sharers = (process.pid, *process.children)
    if wait.shared or place.spot is Spot.PEERS:
        sharers = process.family
    spot = place.spot
    if spot is Spot.LOCK:
        # A lock at the head of a loop lets consumers take turns, and its holder may well be resting.
        well_if = IN_SERVICE if place.heads_loop else ON_THE_MOVE
        if wait.shared:
            return Reading(
                Mode.HELD, "waiting for a lock", sharers, well_if=well_if, hard=not place.heads_loop
            )
        if process.lock_holders:
            return Reading(
                Mode.HELD, "waiting for a lock", threads=process.lock_holders, well_if=well_if, hard=True
            )
        well_if = well_if if place.heads_loop else AT_WORK
        return Reading(Mode.HELD, "waiting for a lock", (process.pid,), well_if=well_if, hard=True)
    if spot is Spot.PUT:  # A producer may run ahead of a consumer that waits for its next caller.
        return Reading(
            Mode.HELD, "waiting for room in a queue", sharers, well_if=ON_THE_MOVE | {Mode.RESTS}, hard=True
        )
    if spot is Spot.PEERS:
        return Reading(Mode.HELD, f"waiting in {place.call}", sharers, well_if=ON_THE_MOVE)
    if spot in DELEGATING:
        return for_helpers(place, process)
    # A database may run in the process's own native threads.
    if spot is Spot.REPLY and not any(other.foreign and other.usage.busy for other in process.threads):
        return Reading(Mode.HELD, "waiting for an answer", well_if=AT_WORK, reply=True)
    if place.heads_loop or thread.came_back_after or (spot is Spot.EVENT and place.paces_loop):
        return Reading(Mode.IDLE, "waiting on an empty queue" if spot is Spot.GET else "")
    if spot is Spot.GET:
        return Reading(Mode.HELD, "waiting on an empty queue", sharers, well_if=WELL - {Mode.IDLE})
    if spot is Spot.EVENT:
        well_if = AT_WORK if place.in_task or place.in_round else WELL
        return Reading(Mode.HELD, "waiting for an event", sharers, well_if=well_if)
    # It is in a native library, whose own threads may be what it waits for.
    if any(other.foreign and not other.parked for other in process.threads):
        return Reading(Mode.RUNS)
    return Reading(Mode.HELD, "parked in a native call", sharers, well_if=WELL)


def _on_descriptors(
    thread: Thread, wait: Wait, place: Place, process: Process, snapshot: Snapshot, what: str
) -> Reading:
    ends = outward(wait, process) or list(wait.ends)
    holders = tuple(dict.fromkeys(pid for end in ends for pid in end.holders))
    things = {end.thing for end in ends}
    if things == {Thing.FILE}:
        return Reading(Mode.STUCK, what)
    if any(end.writing for end in ends):
        hard = things <= {Thing.PIPE, Thing.SOCKET} and bool(holders)
        return Reading(Mode.HELD, what, holders, well_if=ON_THE_MOVE, hard=hard)
    # A two-way pipe of `multiprocessing` is a socket. So is a connection to a manager, but a manager listens, and
    # other programs may feed it.
    serves = any(other.listens for other in filter(None, map(snapshot.processes.get, holders)))
    two_way = place.spot is Spot.GET and things == {Thing.SOCKET} and not serves
    if holders and (things == {Thing.PIPE} or (two_way and set(holders) <= set(process.family))):
        if place.heads_loop and place.spot is Spot.GET:
            return Reading(Mode.IDLE, what)
        well_if = WELL - {Mode.IDLE} if place.spot is Spot.GET else awaiting_an_end(place)
        return Reading(Mode.HELD, what, holders, well_if=well_if, hard=process.pid not in holders)
    if Thing.FIFO in things and (place.in_task or place.in_round) and not place.heads_loop:
        return Reading(Mode.HELD, what, holders, well_if=ON_THE_MOVE)
    if things != {Thing.SOCKET} or len(ends) > 1 or ends[0].accepted:
        return Reading(Mode.RESTS)
    if place.spot is Spot.REPLY:
        return awaits_reply(ends[0], what)
    if place.heads_loop or thread.habitual or thread.came_back_after:
        return Reading(Mode.RESTS)
    if ends[0].asked or place.in_task or place.in_round:
        return awaits_reply(ends[0], what) if place.location else Reading(Mode.QUIET, what)
    return Reading(Mode.RESTS)
