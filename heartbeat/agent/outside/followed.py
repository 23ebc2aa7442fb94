"""What is remembered of a process and of its threads from one look to the next.

A look is cheap because most threads are parked. If the CPU clock of a process stands, none of its threads is read.
Otherwise one short file of each tells whether it has been scheduled. A system call is read once for each parking,
and again at each look only for the few threads that matter while they are awake.
"""

import math
import os
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from functools import partial

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.system_calls import SystemCall, kernel_function, may_trace, system_call
from heartbeat.agent.outside.python.places import Trace
from heartbeat.agent.outside.snapshot import Call, Insight, Place, Thread, Usage, Wait

RUNNING = "running"  # The `manner` of a thread that is in no system call.
_WINDOW = 6.0  # Rates are taken over this many seconds.
_MOST_AWAKE = 16  # So many threads of one process have their counters and calls read while they run.
_MOST_HABITS = 32
_BARELY = 0.005  # A thread that uses less of a core than this only wakes to check something.
_NAP_LOOKS = 4
# A process has done more than to start if it runs this long after its start, or has used this much CPU time.
_ACTIVE_AFTER, _ACTIVE_CPU = 2.0, 1.0
_MEMORY_SECONDS = 1.0
_STACKS_KEPT = 16
_IDLE = Usage()


class Rates:
    """Turns totals into rates over the last few seconds."""

    __slots__ = ("_totals", "usage")

    def __init__(self) -> None:
        self._totals: deque[tuple[float, Usage]] = deque()
        self.usage: Usage | None = None

    def note(self, totals: Usage, now: float) -> None:
        kept = self._totals
        kept.append((now, totals))
        while len(kept) > 2 and now - kept[1][0] >= _WINDOW:
            kept.popleft()
        then, before = kept[0]
        if now > then:
            self.usage = Usage(
                *(max(new - old, 0.0) / (now - then) for old, new in zip(before, totals, strict=True))
            )


class FollowedThread:
    """One thread. `snapshot.Thread` explains the fields that it has too."""

    def __init__(self, pid: int, id: int, now: float) -> None:
        self.id, self.folder = id, f"/proc/{pid}/task/{id}"
        self.counts: tuple[int, int, int] | None = None  # The scheduler's, as `procfs.schedule` gives them.
        self.ran_at = self.first_seen = now
        self.parked = False
        self.active = False  # It has run after its process was past its start.
        self.share = Usage()  # Its share of a core since the last look.
        self.totals = Usage()
        self.rates: Rates | None = None  # Kept only for the few threads whose counters are read.
        self.children: list[int] = []
        self.call: SystemCall | None = None
        self.wait: Wait | None = None  # That call, with who holds what it waits for.
        # Its entry in the last snapshot, which is used again as long as nothing about it can have changed.
        self.as_seen: Thread | None = None
        self.settled = False  # It is parked, and `call` has been read since.
        self.dormant = False  # It is parked in a futex, from which only its own process can wake it.
        # Copies of its last timed call. Each stands in for one look that finds it waiting for a core.
        self.naps: list[SystemCall] = []
        self.uninterruptible = ""
        self.manner: Hashable = None  # The kind of its present wait: the call, or the descriptors waited on.
        self.habits: Counter[Hashable] = Counter()  # How often it has come back from each manner of wait.
        # The rest comes from its Python stacks.
        self.foreign = False
        self.place: Place | None = None
        self.place_at = -math.inf
        # A stack that is read while it changes can lose its outer frames, and then looks like a library's own.
        # So a main thread is taken for a chore, and left unread from then on, only after two such stacks in a row.
        self.may_be_misread = id == pid
        self.read_in: Hashable = None  # Its manner when that place was read.
        self.there_since: float | None = None
        self.flits = False
        # For how many stacks in a row it has been at one line, and has not held the GIL.
        self.without_gil = 0
        self.stack: Hashable = None
        self.stack_at = now
        self.activity = -1.0, -1.0  # Its counts of faults and writes when that stack was read.
        self.traces: deque[Trace] = deque(maxlen=_STACKS_KEPT)

    @property
    def usage(self) -> Usage:
        return (self.rates and self.rates.usage) or self.share

    @property
    def habitual(self) -> bool:
        times = self.habits.get(self.manner, 0)
        return times >= 2 and 2 * times >= self.habits.total()

    @property
    def stands(self) -> bool:
        """Whether it is parked, or keeps going back to one wait. Only then is the host searched for its holders."""
        return self.settled or self.there_since is not None


class FollowedProcess:
    """One process. Each look calls `glance`, and then `examine` and `note_traffic` unless its worker is moving."""

    def __init__(self, pid: int, stat: procfs.Stat, now: float) -> None:
        self.pid, self.folder, self.stat = pid, f"/proc/{pid}", stat
        self.born_at = now - stat.age
        self.looked_at = self.first_seen = now
        self.threads: dict[int, FollowedThread] = {}
        self.descriptors: dict[int, str] = {}
        self.program = procfs.link(f"{self.folder}/exe")
        self.traceable = True
        self._tried = ""  # The program that it ran when `traceable` was found out.
        self.active = False
        self.alive_at = now
        self.killed_at = math.inf  # When it was first seen with SIGKILL pending.
        self.was_parked = False  # Its main thread has been seen to wait, as a helper's does between requests.
        self.listens = self.serves_natively = False
        self.file_locks: tuple[str, ...] = ()
        self.insight: Insight | None = None
        self.totals = Usage()
        self.rates = Rates()
        self.socket_bytes: dict[str, tuple[int, int]] = {}
        self._clock: int | None = None
        self._described_at: int | None = None  # Its CPU clock when its descriptors were last read.
        self._python: dict[str, list[bool]] = {}  # For its present program; empty until the reading has come.

    @property
    def children(self) -> list[int]:
        return [child for thread in self.threads.values() for child in thread.children]

    @property
    def runs_python(self) -> bool:
        """Told by the name of its program, or by its having loaded libpython, as uWSGI has."""
        if os.path.basename(self.program).lower().startswith("python"):
            return True
        if self.program not in self._python:
            reading = procfs.sooner_or_later(_MEMORY_SECONDS, lambda: _has_loaded_python(self.folder))
            self._python = {self.program: reading}
        return any(self._python[self.program])

    def glance(self, now: float) -> bool:
        """Note which threads have run, and any new children. False if the process is gone."""
        clock, stat = procfs.cpu_clock(self.pid), procfs.stat(self.folder)
        if stat is None or stat.born != self.stat.born:
            return False
        self.stat = stat
        if clock is not None and clock == self._clock and stat.state != "R":
            for thread in self.threads.values():
                thread.parked, thread.share = True, _IDLE
        elif not stat.ended:
            self._glance_at_threads(now)
            self.active |= self._clock is not None and self._is_past_its_start(self.looked_at)
            self.active |= sum(stat.own[:2]) + sum(stat.reaped[:2]) >= _ACTIVE_CPU
        if not stat.ended:
            self.alive_at = now
            self.was_parked |= self.pid in self.threads and self.threads[self.pid].parked
        self._clock, self.looked_at = clock, now
        return True

    def examine(
        self, wanted: Collection[int], settle: float, clocks: procfs.SchedulerClocks, now: float
    ) -> None:
        """Read its descriptors and counters, and the calls of the threads that have been parked for `settle`.

        The main thread and the `wanted` ones are read even while they are awake.
        """
        if self._clock is None or self._described_at != self._clock:
            self._described_at = self._clock
            self.descriptors = procfs.descriptors(self.pid)
            if (program := procfs.link(f"{self.folder}/exe")) != self._tried or not program:
                self.program, self._tried = program or self.program, program
                self.traceable = may_trace(self.pid)
            totals = Usage(*map(sum, zip(self.stat.own, self.stat.reaped, strict=True)))
            self.totals = _keeping_sockets(procfs.with_io(totals, self.folder), self.totals)
        awake = [thread for thread in self.threads.values() if not thread.parked]
        awake.sort(key=lambda t: (t.id != self.pid and t.id not in wanted, t.foreign, -t.share.user))
        for thread in awake[:_MOST_AWAKE]:
            thread.rates = thread.rates or Rates()
            if stat := procfs.stat(thread.folder):
                totals = stat.own._replace(queued=thread.counts[1] / 1e9 if thread.counts else 0.0)
                thread.totals = _keeping_sockets(procfs.with_io(totals, thread.folder), thread.totals)
            if not thread.foreign:
                self._read_call(thread, 0.0)
        for thread in awake[_MOST_AWAKE:]:
            thread.rates = None
        for thread in self.threads.values():
            if thread.parked and not thread.settled:
                if thread.ran_at == self.first_seen:
                    self._date_back(thread, clocks)
                if now - thread.ran_at >= settle:
                    self._read_parked(thread, now)
                    # Looks may be far apart, so ask the scheduler when it really ran last.
                    if thread.id == self.pid and not self.active:
                        self.active = self._is_past_its_start(clocks.last_ran(thread.folder) or 0.0)

    def note_traffic(self, sockets: Iterable[tuple[str, int, int]], now: float) -> None:
        """End a look, given the bytes sent and received on each of its connections.

        The kernel does not count those by thread. They go to the one that waits on the connection, or else to the
        one that has run most.
        """
        before = self.socket_bytes
        self.socket_bytes = {key: (sent, received) for key, sent, received in sockets}
        moved = []
        for key, (sent, received) in self.socket_bytes.items():
            # The bytes of a new connection have all passed since the last look, unless this is the first.
            sent_before, received_before = before.get(key, (0, 0) if self.rates.usage else (sent, received))
            if (sent, received) != (sent_before, received_before):
                moved.append((key, sent - sent_before, received - received_before))
        close = [thread for thread in self.threads.values() if thread.rates]
        if moved and close:
            busiest = max(self.threads.values(), key=lambda thread: thread.share.user)
            waiters = {self.descriptors.get(n): t for t in close if t.call for n, _ in t.call.descriptors}
            for key, sent, received in moved:
                for owner in (self, waiters.get(key, busiest)):
                    totals = owner.totals
                    owner.totals = totals._replace(
                        sent=totals.sent + sent, received=totals.received + received
                    )
        queued = sum(thread.counts[1] for thread in close if thread.counts) / 1e9
        self.rates.note(self.totals._replace(queued=queued), now)
        for thread in close:
            if thread.rates:
                thread.rates.note(thread.totals, now)
                if thread.parked and thread.rates.usage == _IDLE and thread.id != self.pid:
                    thread.rates = None

    def _is_past_its_start(self, ran_at: float) -> bool:
        """On a crowded host a start takes long, so the time that it has waited for a core is left out."""
        main = self.threads.get(self.pid)
        queued = main.counts[1] / 1e9 if main and main.counts else 0.0
        return ran_at - self.born_at - queued >= _ACTIVE_AFTER

    def _glance_at_threads(self, now: float) -> None:
        ids = procfs.numbers_in(f"{self.folder}/task", procfs.MOST_THREADS)
        before = self.threads
        self.threads = {id: before.get(id) or FollowedThread(self.pid, id, now) for id in ids}
        # Another thread has taken over its children.
        lost_a_thread = not before.keys() <= self.threads.keys()
        seconds = max(now - self.looked_at, 1e-3) * 1e9
        for thread in self.threads.values():
            counts, earlier = procfs.schedule(thread.folder), thread.counts
            thread.counts = counts
            # A kernel that keeps no such counts gives zeros, and then no thread is ever taken to be parked.
            thread.parked = counts == earlier and bool(counts and counts[2])
            if not thread.parked or lost_a_thread:
                thread.children = procfs.children(thread.folder)
            if thread.parked:
                thread.share = _IDLE
            elif counts and earlier:
                thread.share = Usage(
                    (counts[0] - earlier[0]) / seconds, 0.0, (counts[1] - earlier[1]) / seconds
                )
                self._note_return(thread, now)

    def _note_return(self, thread: FollowedThread, now: float) -> None:
        """The thread has run since the last look, so its wait is over."""
        if thread.manner and (thread.manner in thread.habits or len(thread.habits) < _MOST_HABITS):
            thread.habits[thread.manner] += 1
        thread.ran_at = now
        thread.active = thread.active or self._is_past_its_start(self.looked_at)
        thread.wait = thread.as_seen = None
        thread.call, thread.manner, thread.settled, thread.uninterruptible = None, None, False, ""

    def _date_back(self, thread: FollowedThread, clocks: procfs.SchedulerClocks) -> None:
        """For a thread that was already parked at our first look, find out since when."""
        if (ran_at := clocks.last_ran(thread.folder)) is not None:
            thread.ran_at = min(max(ran_at, self.born_at), thread.ran_at - 1e-6)
            thread.active = self._is_past_its_start(thread.ran_at)
            self.active |= thread.active

    def _read_parked(self, thread: FollowedThread, now: float) -> None:
        stat = procfs.stat(thread.folder)
        if stat and stat.state == "D":
            thread.uninterruptible = kernel_function(thread.folder) or "the kernel"
        if not thread.foreign or thread.uninterruptible:
            self._read_call(thread, now - thread.ran_at)
        thread.dormant = "futex" in kernel_function(thread.folder)
        # A thread may only seem parked, because it has had no core since the last look. That one is read again.
        thread.settled = bool(stat and stat.state in "SD")

    def _read_call(self, thread: FollowedThread, waited: float) -> None:
        memory = partial(procfs.memory, self.pid)

        def bounded(address: int, size: int) -> bytes:
            return procfs.within(_MEMORY_SECONDS, lambda: memory(address, size)) or b""

        # A thread that hangs in the kernel may hold the lock on the memory of its process.
        hangs = thread.uninterruptible or self.stat.state == "D"
        thread.wait = None
        call = system_call(self.pid, thread.id, bounded if hangs else memory, waited)
        # On a crowded host, a look often finds a thread that polls while it waits for a core between two naps.
        if call or thread.parked or thread.share.user >= _BARELY:
            thread.naps = [call] * _NAP_LOOKS if call and call.timeout is not None else []
        elif thread.naps:
            call = thread.naps.pop()
        thread.call = call
        if call is None:
            thread.manner = RUNNING
        elif call.call is Call.IO:
            thread.manner = tuple(self.descriptors.get(number) for number, _ in call.descriptors)
        else:
            thread.manner = call.call, call.timeout is None


def _keeping_sockets(fresh: Usage, old: Usage) -> Usage:
    return fresh._replace(sent=old.sent, received=old.received)


def _has_loaded_python(folder: str) -> bool:
    return b"/libpython3" in procfs.read(f"{folder}/maps", 2**20)
