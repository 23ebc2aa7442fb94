"""How the wait of one thread is read: what it is doing, whom it waits for, and the words for that."""

from enum import Enum, auto
from typing import NamedTuple

from heartbeat.agent.outside.snapshot import Call, End, Place, Process, Snapshot, Spot, Thing, Thread, Wait
from heartbeat.core.text import private

NAP = 600.0  # A wait that ends by itself sooner than this is never a stall.
LONGEST_PAUSE = 30.0  # A loop that pauses for longer has too few rounds in a minute to be judged by them.
FOR_EVER = 86400.0  # A timeout beyond this is a way to say never.
SLOW_ANSWER = 5.0  # A program with timers may have other things to do, so a younger request says nothing.
KEPT_OPEN = "waiting for the end of a command's output, which a daemon that it has left behind keeps open"
_LEAST_SEND_TIMEOUT = 5.0


class Mode(Enum):
    WORKS = auto()  # It computes or moves bytes.
    RUNS = auto()  # It is scheduled now and then, or a timer or a person will soon wake it.
    RESTS = auto()  # It waits for work from elsewhere.
    IDLE = auto()  # It waits for work from its own program.
    ASLEEP = auto()  # In a long sleep that it asked for.
    QUIET = auto()  # Parked in a call that only a stack could explain, and it has no stack that we can read.
    UNREAD = auto()  # Parked, and its stack has yet to be read.
    HELD = auto()  # It waits for other threads or processes, and is well if they are.
    STUCK = auto()  # It is parked at no resting place, and nobody in view can be waited for.
    ASIDE = auto()  # It has no bearing on the worker's health.


AT_WORK = frozenset({Mode.WORKS})
ON_THE_MOVE = AT_WORK | {Mode.RUNS}
IN_SERVICE = ON_THE_MOVE | {Mode.RESTS, Mode.IDLE}
WELL = IN_SERVICE | {Mode.ASLEEP, Mode.QUIET}


class Reading(NamedTuple):
    mode: Mode
    what: str = ""  # Follows "it is": "blocked reading a pipe".
    # A HELD thread waits for these processes, or for these threads of its own process.
    processes: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    well_if: frozenset[Mode] = frozenset()  # It is well if a thread that it waits for is in such a mode.
    hard: bool = False  # Only those can release it: no timer will, and no signal is meant to.
    reply: bool = False  # It waits for the answer to a request.
    since: float | None = None  # When the wait began, if not when the thread last ran.
    location: str = ""  # The line of the coroutine that waits, in an event loop.
    starved: bool = False  # It is STUCK at a resting place, since nothing is left that could send it work.


def awaiting_an_end(place: Place) -> frozenset[Mode]:
    """The modes that excuse a wait for another to finish. A long sleep does not, if it holds up a task."""
    return WELL - {Mode.ASLEEP} if place.in_task else WELL


def for_helpers(place: Place, process: Process, what: str = "") -> Reading:
    if place.exiting:
        what = "waiting to exit, since its main thread has ended"
    elif not what:
        what = (
            "waiting for work that it has handed out"
            if place.spot is Spot.RESULT
            else "waiting for a thread or child"
        )
    return Reading(Mode.HELD, what, (process.pid, *process.children), well_if=awaiting_an_end(place))


def awaits_reply(end: End, what: str = "", since: float | None = None) -> Reading:
    """A peer's timers and its other callers do nothing for this one, so only a peer at work excuses the wait."""
    what = what or f"waiting for an answer from {end.shown}"
    return Reading(Mode.HELD, what, end.holders, well_if=AT_WORK, reply=True, since=since)


def outward(wait: Wait, process: Process) -> list[End]:
    """The ends of a wait, without the pipes, socket pairs and counters by which a process only wakes itself."""
    ends = (end for end in wait.ends if not end.name.endswith("[eventfd]"))
    return [end for end in ends if end.holders != (process.pid,) or end.thing is Thing.FIFO or end.asked]


def sends(thread: Thread) -> bool:
    """Whether it keeps being woken in a write, which only a reader's taking its bytes can do."""
    wait = thread.wait
    if (
        wait is None
        or thread.parked
        or not thread.habitual
        or (wait.timeout or FOR_EVER) < _LEAST_SEND_TIMEOUT
    ):
        return False
    return (
        any(end.writing and end.thing is Thing.SOCKET for end in wait.ends) and wait.verb != "connecting to"
    )


def blocked(thread: Thread, process: Process, snapshot: Snapshot) -> str:
    """What the kernel says that it waits for: "reading the peer 10.0.0.7:5432". Empty for a sleep or a futex."""
    wait, words = thread.wait, ""
    if wait and wait.call is Call.CHILD:
        child = name_of(wait.holders[0], snapshot) if len(wait.holders) == 1 else ""
        words = f"waiting for its child {child}" if child else "waiting for a child"
    elif wait and wait.call is Call.FILE_LOCK:
        holder = next((f", which {name_of(pid, snapshot)} holds" for pid in wait.holders), "")
        words = f"on a lock of {wait.ends[0].shown if wait.ends else 'a file'}{holder}"
    elif wait and wait.call in (Call.IO, Call.PATH) and len(ends := outward(wait, process) or wait.ends) == 1:
        other = next((pid for pid in ends[0].holders if pid != process.pid), 0)
        link = "shared with" if ends[0].thing is not Thing.SOCKET else "of"
        words = f"{wait.verb} {ends[0].shown}" + (f" {link} {name_of(other, snapshot)}" if other else "")
    if function := thread.uninterruptible:
        state = "uninterruptible" if function == "the kernel" else f"uninterruptible, in {function}"
        return f"{words or 'in the kernel'} ({state})"
    return words


def name_of(pid: int, snapshot: Snapshot) -> str:
    process = snapshot.processes.get(pid)
    return f"process {pid} ({private(process.name)})" if process and process.name else f"process {pid}"
