"""What one look found: processes, their threads, what each thread waits for, and who holds that.

It is plain data, so the reasoning can be tested on snapshots that are made up. Times are the monotonic clock's.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from heartbeat.core.model.doing import Standstill
from heartbeat.core.text import private

# Bytes a second that count as traffic. Reading what is already in memory is cheap, so that takes more.
_BYTES, _CACHED_BYTES = 64e3, 4e6
_PIECE = 2048  # Smaller reads and writes are taken for polling or logging.
_BUSY = 0.3  # The share of time for which a busy thread runs or waits for a core.
_LEAST_RUN = 0.02  # On a crowded host, even a thread that only checks a flag waits long for a core.
_IN_KERNEL = 0.25  # The most of its CPU time that a computing thread spends in system calls.
_FAULTS = 1000  # So many page faults a second show that a thread is filling new memory.


class Usage(NamedTuple):
    """The kernel's counters for a thread or a process, or their rates."""

    user: float = 0.0
    system: float = 0.0
    queued: float = 0.0  # Seconds spent waiting for a core.
    faults: float = 0.0
    read: float = 0.0  # Bytes, from files and pipes.
    reads: float = 0.0
    fetched: float = 0.0  # Bytes that came from storage.
    written: float = 0.0
    writes: float = 0.0
    sent: float = 0.0  # Bytes over TCP.
    received: float = 0.0

    @property
    def traffic(self) -> str:
        """In words, if these rates show bytes on the move. A loop that rereads a flag or prints moves too few."""
        if self.written >= max(_BYTES, _PIECE * self.writes):
            return f"writes {self.written / 1e6:,.1f} MB/s"
        if self.fetched >= _BYTES or self.read >= max(_CACHED_BYTES, _PIECE * self.reads):
            return f"reads {max(self.read, self.fetched) / 1e6:,.1f} MB/s"
        if max(self.sent, self.received) >= _BYTES:
            verb = "sends" if self.sent > self.received else "receives"
            return f"{verb} {max(self.sent, self.received) / 1e6:,.1f} MB/s"
        return ""

    @property
    def busy(self) -> bool:
        used = self.user + self.system
        return used >= _LEAST_RUN and used + self.queued >= _BUSY

    @property
    def starved(self) -> bool:
        """It wants a core all the time, and gets too little of one to show what it would do."""
        return self.queued >= _BUSY and not self.busy

    @property
    def allocates(self) -> bool:
        return self.faults >= _FAULTS

    @property
    def computes(self) -> bool:
        """Busy, and not merely asking the kernel the same thing again and again."""
        return self.busy and (self.system <= _IN_KERNEL * (self.user + self.system) or self.allocates)


class Call(Enum):
    """The kinds of system call in which a thread can sleep."""

    SLEEP = auto()
    FUTEX = auto()  # Every lock, condition and queue among threads.
    CHILD = auto()
    IO = auto()  # Reads, writes or polls a few descriptors.
    EVENTS = auto()  # An event loop's wait.
    FILE_LOCK = auto()
    PATH = auto()  # Opens a file or looks one up.
    SIGNAL = auto()
    OTHER = auto()


class Thing(Enum):
    """What a descriptor leads to."""

    PIPE = auto()
    FIFO = auto()  # Unlike a pipe, it can be opened by anyone at any time.
    SOCKET = auto()
    LISTENER = auto()
    TERMINAL = auto()
    EVENT = auto()  # Timers, signals, changes to files, and devices.
    FILE = auto()


class End(Struct, frozen=True):
    """One descriptor that a thread waits on."""

    thing: Thing
    name: str = ""  # For a person: "a pipe", "the peer 10.0.0.7:5432", a path.
    writing: bool = False
    holders: tuple[int, ...] = ()  # The processes that have its other end, as far as they were found.
    accepted: bool = False  # A connection that came in through the process's own listener.
    asked: bool = False  # This side of the connection was the last to speak.
    answered: bool = False  # The other side has sent something, at any time.
    silent_for: float = 0.0  # Seconds since a byte last went either way over the connection.
    untaken_for: float = 0.0  # Seconds since the peer, if it is on this host, was last seen to read.
    # On a pipe, the only writers are daemons that the reader's own job has started.
    left_behind: bool = False
    # This side has spoken, and the other is not known to have spoken since. The kernel's times are coarse.
    may_have_asked: bool = False

    @property
    def shown(self) -> str:
        """Its name as a sentence quotes it. Paths and addresses are the job's own, and need credentials."""
        return self.name if self.thing in (Thing.PIPE, Thing.TERMINAL) else private(self.name)


class Wait(Struct, frozen=True):
    call: Call
    verb: str = ""  # For a person, before the name of an end: "reading".
    ends: tuple[End, ...] = ()
    timeout: float | None = None  # About how long it may last in all. None if there is no limit.
    holders: tuple[int, ...] = ()  # The children that it waits for, or the processes that hold the file lock.
    inherited: bool = False  # They only inherited that lock, from an earlier step of the waiter's own job.
    address: int = 0  # The address of the futex.
    shared: bool = False  # That futex is in memory that other processes have too.
    owner: int = 0  # The thread that holds that futex, if it is a mutex of the C library.
    vague: bool = False  # We may not trace it, so the kind of call is all that is known.


class Spot(Enum):
    """The kinds of place in Python code at which a thread can wait."""

    OTHER = auto()
    FOR_WORK = auto()  # A library's wait for the next task, message or request.
    PEERS = auto()  # A call that waits for other ranks, or for a device.
    REPLY = auto()  # A client's wait for the answer to its request.
    LOCK = auto()
    FILE_LOCK = auto()  # A library that tries a file lock again and again.
    HELPERS = auto()  # For a thread or a child to end.
    RESULT = auto()  # For work that it has handed to a pool or a queue to be done.
    LOADER = auto()  # The same, for the processes of a data loader.
    SUBTASKS = auto()  # A task waits for others that it has sent to its own framework.
    GET = auto()  # From a queue among threads or processes.
    PUT = auto()  # Into such a queue, which is full.
    EVENT = auto()  # An event, a condition or a semaphore.
    LOOP = auto()  # An event loop with nothing to run.
    TIMER = auto()  # A coroutine's sleep.
    # A regular expression. One match that takes seconds is backtracking, and may take years.
    PATTERN = auto()


DELEGATING = (Spot.HELPERS, Spot.RESULT, Spot.LOADER)


class Rounds(Enum):
    """What the loop around a line does between its pauses. A stack finds a thread in the pause, and misses that."""

    UNKNOWN = auto()
    WATCHES = auto()  # It only asks whether a thread, a child or a future of its own has finished.
    CHECKS = auto()  # It only tests whether to go on.
    COUNTS = auto()  # It has no pause, and goes through items with no way out but their end.
    WORKS = auto()  # It makes calls that have no say in whether it goes on, and it has an end to come to.


class Deed(Enum):
    """What one thread can do that ends the wait of another."""

    SIGNALS = auto()  # It sets an event, notifies a condition or comes to a barrier.
    RELEASES = auto()
    PUTS = auto()
    TAKES = auto()  # It takes from a queue, or reads from a pipe.
    FINISHES = auto()  # It calls `task_done`.
    RESOLVES = auto()  # It gives a future its result.
    CHANGES = auto()  # It changes a list, a set or a dictionary.
    ASSIGNS = auto()


ANY_OBJECT = ""


class Act(NamedTuple):
    deed: Deed
    target: str  # The name of the object in its source file, or ANY_OBJECT if it could be any.


class Need(NamedTuple):
    """What has to happen for a wait to end, as the program's source tells it."""

    acts: frozenset[Act]  # Any one of these will do.
    file: str
    by_callback: bool = False  # A library or another file may call the code that does it.
    by_signal: bool = False  # The handler of a signal does it.
    # It takes no other thread: a signal or a timer may end the wait, or nothing is meant to.
    unprompted: bool = False

    def is_met_by(self, acts: Iterable[Act], *, same_file: bool = True) -> bool:
        """In another file the same object may have any name. Only a variable that is assigned keeps its own."""
        deeds = {needed.deed for needed in self.acts} - {Deed.ASSIGNS}
        on_any_object = {deed for deed in deeds if not same_file or Act(deed, ANY_OBJECT) in self.acts}
        return any(
            act in self.acts or act.deed in on_any_object or (act.deed in deeds and act.target == ANY_OBJECT)
            for act in acts
        )


class Ahead(NamedTuple):
    """What a thread can still do, by all the code that it can reach from where it is."""

    acts: frozenset[Act] = frozenset()
    files: frozenset[str] = frozenset()  # Those of its own frames.
    calls_out: bool = False  # It calls code that we have not read.
    endless: bool = False  # It is in a loop that has no way out.
    only_ticks: bool = False  # Its loop is a heartbeat, or does nothing but log.

    def may_meet(self, need: Need) -> bool:
        same_file = self.files <= {need.file}
        return need.is_met_by(self.acts, same_file=same_file) or (
            self.calls_out and (need.by_callback or not same_file)
        )


class Loop(NamedTuple):
    """A loop that goes round until something happens which it cannot bring about by itself."""

    line: int
    # If it tests only variables of its own program. Otherwise it asks the world outside.
    need: Need | None = None
    only_waits: bool = True  # It does no work on the way.
    stays_alive: bool = False  # What it waits for is the order to stop.
    fills: bool = False  # It does not wait. It keeps filling a queue, which another has to empty.
    spins: bool = False  # It has no pause.
    in_pause: bool = False  # The thread was found in its pause.
    retries: bool = False  # It goes round because an attempt has failed.
    gathers: bool = False  # It reads piece after piece, so it gets on for as long as bytes come.
    asks_for_status: bool = False  # It compares an answer with words, such as "done".
    # Variables that it tests, and computes from their own earlier values.
    carried: frozenset[str] = frozenset()
    counters: frozenset[str] = frozenset()  # Variables that change in every round and have no say in its end.
    in_a_loop: bool = False  # An outer loop may begin it again with the same values.


class Circling(NamedTuple):
    """A thread has been seen to go round such a loop, and nothing has come of it."""

    loop: Loop
    location: str
    since: float


class Place(Struct, frozen=True, kw_only=True):
    """Where a Python thread or coroutine is."""

    spot: Spot = Spot.OTHER
    call: str = ""  # If the spot is PEERS, the name of the call.
    location: str = ""  # The user's own innermost line. Empty in a thread that runs only a library's code.
    chore: bool = False  # The thread only serves the rest of the program: a progress bar, an idle pool.
    supervises: bool = False  # It only replaces a pool's processes, so it does no work even while it spins.
    pooled: bool = False  # It belongs to a pool, so it may have taken a task whenever it has run.
    in_task: bool = False  # A scheduler, pool or server has called the user's code, which has not returned.
    heads_loop: bool = False  # Waiting here is the first thing that a loop does, as in a consumer.
    paces_loop: bool = False  # Each round of a loop comes through this line.
    can_end: bool = False  # That loop has a way out, so it expects to be told when the work is over.
    rounds: Rounds = Rounds.UNKNOWN
    in_round: bool = False  # It is in the middle of a loop's round, and that loop sleeps at another line.
    exiting: bool = False  # The main thread has ended, and Python waits for the others.
    has_lock: bool = False  # It is inside a `with` block of a lock, or has called `acquire`.
    holds_gil: bool = False
    need: Need | None = None  # What would end its wait on an event, a queue or a future.
    ahead: Ahead | None = None  # None if that is not known, so that it may do anything.
    loop: Loop | None = None
    work_follows: bool = False  # Its line is followed by more than logging and cleaning up.
    joins: bool = False  # It waits for other threads or tasks of its process to end.
    joined: int = 0  # The thread that it waits for, if that is known.
    stopping: bool = False  # It has told those that it waits for to stop.
    timed: bool = False  # A coroutine's wait has a time limit.
    forked: bool = False  # Its process was started by `multiprocessing`.
    is_main: bool = False  # It is the coroutine for which the event loop was started.


class Task(NamedTuple):
    """The suspended coroutines of an event loop that are at one place."""

    place: Place
    since: float  # Since then, none of the tasks that were seen there has left.


class Thread(Struct, frozen=True, kw_only=True):
    id: int
    ran_at: float  # When it was last scheduled.
    parked: bool = False  # It was not scheduled between the last two looks.
    uninterruptible: str = ""  # If it is in state D, the kernel's function or "the kernel".
    usage: Usage = Usage()
    wait: Wait | None = None  # None if it runs, or if that was not read.
    habitual: bool = False  # Most looks have found it in a wait like this one, and it came back.
    place: Place | None = None  # None if it runs no Python, or if that was not read.
    tasks: tuple[Task, ...] = ()  # The suspended tasks of its event loop, if they were read.
    foreign: bool = False  # It is known to run no Python, in a process that does.
    there_since: float | None = None  # Since when its stacks have agreed, and nothing else has moved.
    flits: bool = False  # Between its last two stacks it went into or out of a call that waits for peers.
    stacks_read: int = 0  # How many of its stacks have been read since its worker last moved.
    roams: bool = False  # Its recent stacks differ by more than the few lines of a polling loop.
    in_native_code: bool = False  # Its last few stacks found it at one line, and without the GIL.
    came_back_after: float = 0.0  # The longest wait at this place that was seen to end.
    last_place: Place = Place()  # Where its last stack found it, however long ago.
    circling: Circling | None = None
    active: bool = False  # It has run after its process was past its start.


class Backlog(Struct, frozen=True):
    """Work that has come to a process, and that it does not take."""

    what: str  # "2 connections to port 8000 not accepted"
    since: float
    sure: bool = True  # False if work that is merely slow would leave the same trace.
    # Another kind if the requests were taken, and may be long polls.
    standstill: Standstill = Standstill.BACKLOG


class Insight(Struct, frozen=True):
    """What the goroutines of a Go program, or the script of a shell, add to what its threads show."""

    what: str = ""  # How it is stuck, if it is. It follows "it is".
    since: float | None = None  # None if it is not stuck.
    location: str = ""
    # A healthy program may wait so for any length of time, so it is never confirmed.
    may_be_meant: bool = False
    helpers: tuple[int, ...] = ()  # The processes whose work would explain the wait.
    for_input: bool = False  # It is also explained if one of those is waiting for work.
    in_step: bool = False  # The script waits for a command that is meant to end.
    wakes: bool = False  # It is not stuck, and a timer will wake it.


class Process(Struct, frozen=True, kw_only=True):
    pid: int
    name: str = ""
    worker: str = ""  # The incarnation of the worker that it is part of. Empty if it only holds something.
    children: tuple[int, ...] = ()
    family: tuple[int, ...] = ()  # All processes of its worker.
    threads: tuple[Thread, ...] = ()
    usage: Usage = Usage()  # This includes the children that have ended.
    python: bool = False  # It runs Python, and its stacks can be read.
    stopped: bool = False
    has_gpu: bool = False
    serves_natively: bool = False  # It has a listener that no Python thread attends, so a library's own may.
    runs_tasks: bool = False  # A thread was last seen in a task, and not waiting for subtasks.
    # Since when it has been a Python with no interpreter, as in its exit.
    left_python_at: float | None = None
    listens: bool = False
    self_contained: bool = False  # No signal's handler and no native thread could bring it work.
    has_zombie: bool = False  # A child has ended, and it has yet to collect it.
    active: bool = False  # It has done more than to start.
    backlog: Backlog | None = None
    insight: Insight | None = None
    unanswered: tuple[float, ...] = ()  # When each request came that may be slow or stuck, the oldest first.
    lock_holders: tuple[int, ...] = ()  # The threads whose stacks showed them inside a lock.
    file_locks: tuple[str, ...] = ()  # The paths of the file locks that it holds.


class Snapshot(Struct, frozen=True):
    now: float
    processes: Mapping[int, Process] = field(default_factory=dict)
