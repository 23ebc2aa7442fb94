"""Reads the goroutines of a Go program from its memory, without pausing it. `go_rules.py` says what they mean.

The runtime's structures change from release to release, so this relies only on what has stayed the same: the first
words of a goroutine's record, the frame pointers in its stack, and the names of the functions in which it waits.
Where any of that does not fit, as on another processor than x86-64, there is no insight.
"""

import contextlib
import os
import platform
import re
import struct
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel.procfs import Memory, memory_of
from heartbeat.agent.outside.languages.executables import Executable, words_of
from heartbeat.agent.outside.languages.go_rules import Goroutine, GoWait, Stuck, stuck_goroutines
from heartbeat.agent.outside.languages.go_tables import GoFrame, GoTables
from heartbeat.agent.outside.snapshot import Call, Insight
from heartbeat.core.text import printable

# The start of the runtime's `g`: the top of its stack, its thread, and the saved stack pointer, program counter and
# address of the record itself. The saved frame pointer is one of the last two words, and the other is 0.
_RECORD = struct.Struct("<8xQ32xQQQQ16xQQ")
_CHANNEL = struct.Struct("<8xQ8xH")  # The start of a channel: its capacity, and the size of its values.
_OF_A_TIMER, _SIZE_OF_A_SIGNAL = (1, 24), 16
# Matched against the names of a parked goroutine's functions, the innermost first. The first row that fits decides.
_WAITS = [
    (re.compile(pattern), wait)
    for pattern, wait in [
        (r"\S+ \S*sync\.runtime_Semacquire(?:RW)?Mutex", GoWait.LOCK),
        (
            r"runtime\.selectgo (?:database/sql\.\(\*DB\)\.conn|\S+/semaphore\.\(\*Weighted\)\.Acquire) ",
            GoWait.LOCK,
        ),
        (r"runtime\.chansend |runtime\.selectgo io\.\(\*pipe\)\.write ", GoWait.SEND),
        (r"runtime\.selectgo net/http\.\(\*\w+Conn\)\.[rR]oundTrip ", GoWait.REQUEST),
        (
            r"runtime\.netpollblock .* (?:database/sql\.|net/http\.\(\*bodyEOFSignal\)\.Read .*io\.ReadAll )",
            GoWait.REPLY,
        ),
        (r"runtime\.chanrecv ", GoWait.RECEIVE),
        (r"\S+ \S+ sync\.\(\*WaitGroup\)\.Wait |sync\.runtime_notifyListWait ", GoWait.GROUP),
        (r"runtime\.selectgo ", GoWait.ANYTHING),
        (r"runtime\.netpollblock .* internal/poll\.\(\*FD\)\.Accept ", GoWait.CALLER),
        (r"runtime\.netpollblock ", GoWait.INPUT),
        (r"runtime\.block ", GoWait.NOTHING),
        (r"time\.Sleep ", GoWait.TIMER),
    ]
]
# The first argument of these is the thing that they wait for.
_TAKE_THE_AWAITED = (
    "runtime.chansend",
    "runtime.chanrecv",
    "runtime.semacquire1",
    "sync.runtime_notifyListWait",
)
_MOST_GOROUTINES, _MOST_FRAMES, _LARGEST_STACK, _LARGEST_GLOBALS = 2048, 64, 2**16, 2**22
_MOST_FOLLOWED = 4096  # Pointers that one reading follows out of the stacks.
_MOST_SOUGHT = 64  # With more awaited things than this, all are taken to be in global variables.
_OBJECT = 128  # So many bytes after a pointer are taken to be the object that it points to.
# Pointers are followed only this far from the list of goroutines. That keeps to Go's own heap, and away from mapped
# files and devices, whose reading could hang.
_HEAP = 2**36
_READ_EVERY = 4.0
_GOES_ON_WITHIN = 30.0
_HOLDS_FOR = 15.0


class _Stack(NamedTuple):
    goroutine: Goroutine
    words: tuple[int, ...]  # Of the frames above the runtime's own.


class Goroutines:
    """Follows one Go process. Making it raises LookupError or struct.error for any other."""

    def __init__(self, process: FollowedProcess, executable: Executable) -> None:
        if platform.machine() != "x86_64":
            raise LookupError("the stacks of this processor are not known")
        self._process = process
        self._globals = [executable.sections[name] for name in (".data", ".bss")]
        self._image = range(self._globals[0].address, sum(executable.sections[".noptrbss"][::2]))
        with memory_of(process.pid) as memory:
            self._tables = GoTables(executable, memory)
            self._list = self._find_list(memory)
        self._goroutines: list[Goroutine] = []
        self._read_at = 0.0
        self._last: tuple[Stuck | None, float] = None, 0.0  # The last finding, and when it was made.
        self._came_back: set[int] = set()  # The goroutines that have seemed stuck, and have gone on.
        self._stuck_since: dict[tuple[int, int], float] = {}

    def insight(self, family: Sequence[FollowedProcess], now: float) -> Insight | None:
        process = self._process
        if any(one.rates.usage and (one.rates.usage.busy or one.rates.usage.traffic) for one in family):
            self._stuck_since, self._read_at = {}, 0.0
            return None
        ran_at = max(thread.ran_at for thread in process.threads.values())
        if not self._read_at or (ran_at >= self._read_at and now - self._read_at >= _READ_EVERY):
            self._read_at, self._goroutines = now, self.read()
        if not any(one.is_main or one.wait is GoWait.RUNNING for one in self._goroutines):
            return None
        # One thread waits for the network, and its timeout is that of the next timer.
        polls = any(target == "anon_inode:[eventpoll]" for target in process.descriptors.values())
        calls = (thread.call for thread in process.threads.values() if thread.call)
        has_timers = polls and not any(call.call is Call.EVENTS and call.timeout is None for call in calls)
        found = stuck_goroutines(self._goroutines, has_timers)
        # A request waits from when it was sent, though the timer for its connection may hide that for a while.
        timed = [one.first for one in found] + [one for one in self._goroutines if one.wait is GoWait.REPLY]
        present = {one.key for one in self._goroutines}
        since = {one.key: now for one in timed} | self._stuck_since
        self._stuck_since = {key: at for key, at in since.items() if key in present}
        self._came_back |= {address for address, _ in since.keys() - present}
        # A supplier that we did not recognize has released those before, so they are given time to go on again.
        found = [
            one
            for one in found
            if one.first.key[0] not in self._came_back or now - since[one.first.key] > _GOES_ON_WITHIN
        ]
        if found:
            self._last = min(found, key=lambda one: (since[one.first.key], not one.first.is_main)), now
        # One reading may catch a bystander while it runs, when it could do anything. That does not end a standstill.
        stuck, found_at = self._last
        if not (stuck and stuck.first.key in self._stuck_since and now - found_at < _HOLDS_FOR):
            asks = (one.location for one in self._goroutines if one.is_main and one.wait is GoWait.REQUEST)
            wakes = any(one.wait is GoWait.TIMER for one in self._goroutines)
            return Insight(location=next(asks, ""), wakes=wakes)
        return Insight(
            stuck.what,
            since[stuck.first.key],
            stuck.cause.location,
            self._may_be_meant(stuck.cause, has_timers),
        )

    def _may_be_meant(self, cause: Goroutine, has_timers: bool) -> bool:
        """Who knows which channel is only inferred. So a standstill is sure only if nothing but a signal is awaited."""
        if cause.wait is GoWait.REPLY:
            return cause.key[0] in self._came_back  # It may be one of many long polls.
        return has_timers or any(
            one.wait in (GoWait.RUNNING, GoWait.CALLER, GoWait.INPUT) for one in self._goroutines
        )

    def _find_list(self, memory: Memory) -> int:
        """The address of the runtime's list of all goroutines, which in a stripped program has no name.

        It is the global slice whose first two items each point to a record that holds its own address.
        """

        def is_a_record(address: int) -> bool:
            data = memory(address, _RECORD.size)
            return len(data) == _RECORD.size and _RECORD.unpack(data)[4] == address

        start, _, size = self._globals[1]
        words = words_of(memory(start, min(size, _LARGEST_GLOBALS)))
        for at, (items, length, room) in enumerate(zip(words, words[1:], words[2:], strict=False)):
            is_a_slice = 0 < length <= room < 2**20 and _LARGEST_STACK <= items < 2**47
            if is_a_slice and sum(map(is_a_record, words_of(memory(items, 16)))) == 2:
                return start + 8 * at
        raise LookupError("no list of goroutines was found")

    def read(self) -> list[Goroutine]:
        """Empty if there are too many, or if the memory changed too much meanwhile."""
        with contextlib.suppress(struct.error, ValueError), memory_of(self._process.pid) as memory:
            items, length = words_of(memory(self._list, 16))
            addresses = words_of(memory(items, 8 * length)) if length <= _MOST_GOROUTINES else ()
            stacks = [stack for address in addresses if (stack := self._stack(address, memory))]
            return self._with_knowledge(stacks, range(items - _HEAP, items + _HEAP), memory)
        return []

    def _stack(self, address: int, memory: Memory) -> _Stack | None:
        """None for a goroutine that has ended, or that is the runtime's own."""
        top, thread, pointer, counter, _, *saved = _RECORD.unpack(memory(address, _RECORD.size))
        innermost = self._tables.frame(counter, memory).function
        if not top or innermost.startswith("runtime.goexit"):
            return None
        if innermost in ("runtime.notetsleepg", "os/signal.signal_recv"):
            return _Stack(Goroutine(GoWait.SIGNAL), ())
        words = words_of(memory(pointer, min(top - pointer, _LARGEST_STACK))) if 0 < pointer < top else ()
        if thread or innermost != "runtime.gopark" or not words:
            return _Stack(Goroutine(GoWait.RUNNING, knows=None), ())
        # Each frame holds the place of its caller's frame, then the address to return to, and then its arguments.
        frames: list[GoFrame] = []
        places = [((saved[0] or saved[1]) - pointer) // 8]
        while 0 <= places[-1] < len(words) - 1 and len(frames) < _MOST_FRAMES:
            frames.append(self._tables.frame(words[places[-1] + 1], memory))
            places.append((words[places[-1]] - pointer) // 8)
        if all(frame.function.startswith("runtime.") for frame in frames):
            return None
        arguments = words[places[1] + 2 : places[1] + 4] if frames[0].function in _TAKE_THE_AWAITED else ()
        # The collector may move a stack, which changes only the pointers into it.
        key = address, hash(tuple(word for word in words if not top - _LARGEST_STACK <= word <= top))
        above = next(n for n, frame in enumerate(frames) if not frame.function.startswith("runtime."))
        return _Stack(_describe(frames, arguments, memory)._replace(key=key), words[places[above] :])

    def _with_knowledge(self, stacks: Sequence[_Stack], heap: range, memory: Memory) -> list[Goroutine]:
        """Adds which awaited things each stack points to, directly or by way of one object."""
        awaited = sorted({stack.goroutine.awaited for stack in stacks} - {0})
        on_channels = (GoWait.SEND, GoWait.RECEIVE, GoWait.ANYTHING)
        channels = {stack.goroutine.awaited for stack in stacks if stack.goroutine.wait in on_channels}
        variables = b"".join(
            memory(at, min(size // 8 * 8, _LARGEST_GLOBALS)) for at, _, size in self._globals if awaited
        )
        in_globals = {
            one for one in awaited if len(awaited) > _MOST_SOUGHT or one.to_bytes(8, "little") in variables
        }
        objects: dict[int, tuple[int, ...]] = {}

        def known_by(words: Sequence[int]) -> frozenset[int] | None:
            followed = {word for word in words if word in heap and not word % 8}
            for pointer in followed - objects.keys():
                if len(objects) >= _MOST_FOLLOWED:
                    return None
                objects[pointer] = words_of(memory(pointer, _OBJECT))
            pointers = set(words).union(*(objects[pointer] for pointer in followed))
            # A lock or a group is often a field of a larger object, while a channel is an object of its own.
            near = ((p, one) for p in pointers for one in awaited[bisect_left(awaited, p) :][:4])
            return frozenset(
                one for p, one in near if one == p or (one < p + _OBJECT and one not in channels)
            )

        signals = any(stack.goroutine.wait is GoWait.SIGNAL for stack in stacks)
        found = []
        for one, words in stacks:
            if (
                one.wait in (GoWait.RECEIVE, GoWait.ANYTHING)
                and signals
                and _channel(one.awaited, memory)[1] == _SIZE_OF_A_SIGNAL
            ):
                one = one._replace(wait=GoWait.SIGNAL)
            knows = known_by(words) if awaited and one.functions else one.knows
            is_global = one.awaited in in_globals or one.awaited in self._image
            found.append(one._replace(knows=knows, is_global=is_global))
        return found


def _describe(frames: Sequence[GoFrame], arguments: Sequence[int], memory: Memory) -> Goroutine:
    """`frames` begin with the caller of `runtime.gopark`, and `arguments` are its first two."""
    names = [frame.function for frame in frames]
    outside = [frame for frame in frames if not _is_standard(frame) and frame.file != "<autogenerated>"]
    own = [frame for frame in outside if "@v" not in frame.file and "/vendor/" not in frame.file]
    wait = next((wait for pattern, wait in _WAITS if pattern.match(" ".join(names) + " ")), GoWait.RUNNING)
    awaited, destination = arguments if len(arguments) == 2 else (0, 0)
    if wait is GoWait.RECEIVE:
        if _channel(awaited, memory) == _OF_A_TIMER:
            wait = GoWait.TIMER
        elif not destination and "runtime.chanrecv1" in names:
            wait = GoWait.ANYTHING
    where = next(iter(own or outside), None)
    return Goroutine(
        wait,
        0 if wait is GoWait.TIMER else awaited,
        location=printable(f"{os.path.basename(where.file)}:{where.line}", 100) if where else "",
        functions=tuple(frame.function for frame in outside),
        is_main="runtime.main" in names,
        handles_request="net/http.(*conn).serve" in names,
        in_library=not own,
    )


def _channel(address: int, memory: Memory) -> tuple[int, int]:
    return _CHANNEL.unpack(memory(address, _CHANNEL.size).ljust(_CHANNEL.size, b"\0"))


def _is_standard(frame: GoFrame) -> bool:
    """The standard library's packages have no dot in their first name, and their files are in folders of that name."""
    package = re.match(r"(?:[\w-]+/)*\w+(?=\.[^/]*$)", frame.function.partition("[")[0])
    if not package or package[0] == "main":
        return not frame.function
    folder = os.path.dirname(frame.file)
    return (
        folder == package[0] or folder.endswith((f"/src/{package[0]}", "/src/runtime")) or folder == "runtime"
    )
