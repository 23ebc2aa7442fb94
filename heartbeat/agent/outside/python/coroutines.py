"""Reads the suspended coroutines of a Python process from its memory, since they are in no thread's stack.

Python keeps no list of them that could be followed from outside. So the pages that the process has in memory are
searched for objects of the type `coroutine`. Each holds its own frame, whose last value is the one that it awaits.
The process is not paused, so whatever does not make sense is left out.
"""

import os
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.stacks.location import is_users
from heartbeat.core.model.stacks import TASKS_NAME, Frame, Thread
from heartbeat.core.text import count, printable

MOST_MEMORY = 2**30  # A search takes about a second for so much.
SECONDS = 5.0  # The longest that a search may take.
_MOST_SHOWN = 32
_RUNS_A_LOOP = re.compile(r"/python(3\.[0-9]+t?)/asyncio/(?:base_events|runners)\.py$")
_MOST_COROUTINES, _MOST_FRAMES = 20_000, 64
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PIECE = 256 * _PAGE
_LONGEST = 2**16  # Of a name or a table of lines.
_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) rw-p \w+ \S+ \d+ *(.*)$")
_RESIDENT = re.compile(rb"[\x80-\xff]+")  # In the highest bytes of the entries of /proc/PID/pagemap.


class _Layout(NamedTuple):
    """Offsets from CPython's headers, for a 64-bit build with the GIL."""

    frame: int  # Of the frame in a coroutine. The coroutine's state is five bytes before it.
    code: int  # Of the code object in that frame.
    first_line: int  # Of the first line's number in a code object.
    text: int  # Of the characters in a string of ASCII.
    wide_text: int  # Of the characters in any other string.
    suspended: tuple[int, ...]  # The states of a coroutine that is suspended.


_LAYOUTS = {
    "3.11": _Layout(80, 32, 72, 48, 72, (-1,)),
    "3.12": _Layout(72, 0, 68, 40, 56, (-1,)),
    "3.13": _Layout(72, 0, 68, 40, 56, (-1, -2)),
    "3.14": _Layout(72, 0, 68, 40, 56, (-1, -2)),
}
_TYPE, _TYPE_NAME, _TYPE_SIZE = 8, 24, 32
_INSTRUCTION, _TOP, _VALUES = 56, 64, 72  # In a frame.
_WRAPPED = 16  # The coroutine, in what its `__await__` returns.
_FILE_NAME = 112  # In a code object. Its name, its qualified name and its table of lines follow.


class Chain(NamedTuple):
    """One task: a coroutine, and those that it awaits in turn."""

    frames: tuple[Frame, ...]  # Innermost first.
    mark: int  # It changes when the task goes on.
    # For a task that polls, this one stays the same from round to round. It goes by the values of its callers, and by
    # the first variable of the coroutine that sleeps.
    lasting_mark: int


class _Coroutine(NamedTuple):
    frame: Frame
    awaited: int
    values: bytes


def event_loops(stacks: Iterable[Thread]) -> dict[int, str]:
    """The threads that run a loop of asyncio, each with the version of its Python."""
    return {
        one.id: found[1]
        for one in stacks
        for frame in one.frames
        if (found := _RUNS_A_LOOP.search(frame.file))
    }


def suspended_tasks(pid: int, stacks: Iterable[Thread]) -> list[Thread]:
    """For showing beside these stacks of the process's threads. All the tasks at one place make one entry."""
    version = next(iter(event_loops(stacks).values()), "")
    stat = procfs.stat(f"/proc/{pid}") if version else None
    if stat is None or stat.memory > MOST_MEMORY:
        return []
    places = Counter(chain.frames for chain in procfs.within(SECONDS, Coroutines(pid, version).read) or ())
    # The user's own come first, and of those the rarest, since the odd one out is the news.
    order = sorted(
        places, key=lambda frames: (not any(map(is_users, frames)), places[frames], frames[-1].line)
    )
    return [
        Thread(pid=pid, name=TASKS_NAME + count(places[frames], "task"), frames=frames)
        for frames in order[:_MOST_SHOWN]
    ]


class Coroutines:
    """Reads those of one process, whose Python has the given version."""

    def __init__(self, pid: int, version: str) -> None:
        self._pid, self._layout = pid, _LAYOUTS.get(version)
        self._type = 0
        self._bytes: procfs.Memory  # Set for the time of one reading.

    def read(self) -> list[Chain]:
        """It may block, as any reading of a process's memory can. It finds none in a Python that we do not know."""
        if self._layout is None:
            return []
        with procfs.memory_of(self._pid) as self._bytes:
            found = self._suspended(self._layout)
        chains = []
        for address in found.keys() - {one.awaited for one in found.values()}:
            chain = [found[address]]
            while chain[-1].awaited in found and len(chain) < _MOST_FRAMES:
                chain.append(found[chain[-1].awaited])
            frames = tuple(one.frame for one in reversed(chain))
            first = [one.values[:-8][:8] for one in chain[-2:-1]]
            chains.append(Chain(frames, hash((address, *chain)), hash((address, *chain[:-2], *first))))
        return chains

    def _suspended(self, layout: _Layout) -> dict[int, _Coroutine]:
        rows = _MAPPING.findall(procfs.read(f"/proc/{self._pid}/maps", 2**22))
        mappings = [(int(start, 16), int(end, 16), path.rpartition(b"/")[2]) for start, end, path in rows]
        interpreter = (m for m in mappings if m[2].startswith((b"python", b"libpython3")))
        self._type = self._type or next(filter(None, (self._find_type(*m[:2]) for m in interpreter)), 0)
        found: dict[int, _Coroutine] = {}
        frames: dict[tuple[int, int], Frame] = {}
        for start, end, name in mappings:
            for at in (
                self._pointers_to(self._type, start, end) if self._type and name in (b"", b"[heap]") else ()
            ):
                try:
                    if one := self._coroutine(at - _TYPE, layout, frames):
                        found[at - _TYPE] = one
                except (struct.error, ValueError, StopIteration):
                    continue
                if len(found) > _MOST_COROUTINES:
                    return {}  # A part of them would mislead.
        return found

    def _find_type(self, start: int, end: int) -> int:
        """Finds the type `coroutine` in the interpreter's data, by way of `type`, which is its own type."""
        words = memoryview(self._bytes(start, min(end - start, 2**23))).cast("Q")
        selves = (word for n, word in enumerate(words) if word == start + 8 * n - _TYPE)
        meta = next((one for one in selves if self._is_named(one, b"type")), 0)
        types = (at - _TYPE for at in self._pointers_to(meta, start, end)) if meta else ()
        return next((one for one in types if self._is_named(one, b"coroutine")), 0)

    def _is_named(self, type: int, name: bytes) -> bool:
        return self._bytes(self._word(type + _TYPE_NAME), len(name) + 1) == name + b"\0"

    def _pointers_to(self, target: int, start: int, end: int) -> Iterator[int]:
        """A page that is not in memory is not read, since that would bring it in."""
        wanted = struct.pack("Q", target)
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as pages:
            entries = os.pread(
                pages.fileno(), min(end - start, 4 * MOST_MEMORY) // _PAGE * 8, start // _PAGE * 8
            )
        for run in _RESIDENT.finditer(entries[7::8]):
            stop = start + run.end() * _PAGE
            for piece in range(start + run.start() * _PAGE, stop, _PIECE):
                data, at = self._bytes(piece, min(_PIECE, stop - piece)), -1
                while (at := data.find(wanted, at + 1)) >= 0:
                    yield piece + at

    def _coroutine(
        self, address: int, layout: _Layout, frames: dict[tuple[int, int], Frame]
    ) -> _Coroutine | None:
        data, values = self._bytes(address, layout.frame + _VALUES), address + layout.frame + _VALUES
        references, state = struct.unpack_from(f"I{layout.frame - 9}xb", data)
        code, instruction, top = (
            struct.unpack_from("Q", data, layout.frame + at)[0] for at in (layout.code, _INSTRUCTION, _TOP)
        )
        # Since Python 3.14 the top is an address and not a count, and the lowest bit of a value is a tag.
        size = top - values if 0 < top - values < _LONGEST else 8 * (top & 0xFFFFFFFF)
        if not references or state not in layout.suspended or not 0 < size < _LONGEST:
            return None
        if (code, instruction) not in frames:
            frames[code, instruction] = self._frame(code & ~1, instruction, layout)
        held = self._bytes(values, size)
        awaited = int.from_bytes(held[-8:], "little") & ~1
        if self._word(awaited + _TYPE) != self._type:
            awaited = self._word(awaited + _WRAPPED)
        return _Coroutine(frames[code, instruction], awaited, held)

    def _frame(self, code: int, instruction: int, layout: _Layout) -> Frame:
        kind = self._word(code + _TYPE)
        if not self._is_named(kind, b"code"):
            raise ValueError("no code")
        file, name, _, lines = struct.unpack("4Q", self._bytes(code + _FILE_NAME, 32))
        (first,) = struct.unpack("i", self._bytes(code + layout.first_line, 4))
        table = self._bytes(lines + 32, min(self._word(lines + 16), _LONGEST))
        line = first + _lines_before(table, (instruction - code - self._word(kind + _TYPE_SIZE)) // 2)
        return Frame(self._text(name, layout), self._text(file, layout), line)

    def _text(self, address: int, layout: _Layout) -> str:
        length, state = struct.unpack("16xQ8xB", self._bytes(address, 33))
        width, is_ascii = state >> 2 & 7, state & 0x40
        data = self._bytes(
            address + (layout.text if is_ascii else layout.wide_text), min(length * width, _LONGEST)
        )
        return printable(data.decode({2: "utf-16-le", 4: "utf-32-le"}.get(width, "latin-1"), "replace"), 300)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._bytes(address, 8), "little")


def _lines_before(table: bytes, instruction: int) -> int:
    """How far an instruction's line is from the first, by the format of CPython's InternalDocs/code_objects.md."""
    lines = 0
    for entry in re.findall(rb"[\x80-\xff][\x00-\x7f]*", table):
        kind = entry[0] >> 3 & 15
        if kind in (13, 14):  # A signed number follows, in groups of six bits.
            last = next(n for n, byte in enumerate(entry[1:]) if not byte & 64)
            number = sum((byte & 63) << 6 * n for n, byte in enumerate(entry[1 : last + 2]))
            lines += -(number >> 1) if number & 1 else number >> 1
        elif 10 <= kind <= 12:
            lines += kind - 10
        instruction -= (entry[0] & 7) + 1
        if instruction < 0:
            return lines
    raise ValueError("no such instruction")
