"""Turns an address in the code of a Go program into a function and a line.

Every Go program carries a table for that, even a stripped one, since its runtime needs it to print a panic. The
parts of it that are read here, as Go's own `debug/gosym` does, have not changed since Go 1.18.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from heartbeat.agent.outside.kernel.procfs import Memory
from heartbeat.agent.outside.languages.executables import Executable, text_at

_MAGIC = (0xFFFFFFF0, 0xFFFFFFF1)
# The magic number, the count of functions, the start of the code, and the offsets of five tables.
_HEADER = struct.Struct("<I4xQ8xQ5Q")
_ROW = struct.Struct("<II")  # Where a function's code starts, and where its description is.
# Offsets of its name, its files, its lines, and its package's files.
_FUNCTION = struct.Struct("<4xi12xII4xI")
_LONGEST_NAME, _LONGEST_RUNS = 512, 16384
_MOST_KEPT = 4096


class GoFrame(NamedTuple):
    function: str  # Such as "net/http.(*conn).serve". Empty if the address is not in the program's Go code.
    file: str = ""
    line: int = 0


class GoTables:
    """Raises LookupError or struct.error for a program that has no such table, or one of another layout."""

    def __init__(self, executable: Executable, memory: Memory) -> None:
        sections = executable.sections
        start = (sections.get(".gopclntab") or sections[".data.rel.ro.gopclntab"]).address
        magic, self._count, code, *offsets = _HEADER.unpack(memory(start, _HEADER.size))
        if magic not in _MAGIC:
            raise LookupError("an unknown version of Go")
        self._code: int = code or sections[".text"].address  # Go 1.26 leaves it out of the header.
        self._names, self._packages, self._files, self._runs, self._rows = (start + at for at in offsets)
        self._known: dict[int, GoFrame] = {}

    def frame(self, address: int, memory: Memory) -> GoFrame:
        """`address` is one to which a call will return."""
        if address not in self._known:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            self._known[address] = self._look_up(address - 1 - self._code, memory)
        return self._known[address]

    def _look_up(self, offset: int, memory: Memory) -> GoFrame:
        def row(number: int) -> tuple[int, int]:
            return _ROW.unpack(memory(self._rows + number * _ROW.size, _ROW.size))

        number = bisect_right(range(self._count + 1), offset, key=lambda number: row(number)[0]) - 1
        if not 0 <= number < self._count:
            return GoFrame("")
        entry, described_at = row(number)
        name, files_at, lines_at, package = _FUNCTION.unpack(
            memory(self._rows + described_at, _FUNCTION.size)
        )
        function = text_at(memory(self._names + name, _LONGEST_NAME))
        files, lines = (list(_runs(memory(self._runs + at, _LONGEST_RUNS))) for at in (files_at, lines_at))
        if not (files_at and lines_at and files):
            return GoFrame(function)
        # The compiler copies small functions, such as `Mutex.Lock`, into their callers. The line that a person needs
        # is the caller's, so go back to the last instruction that comes from the function's own file.
        own_file, offset = files[0][2], offset - entry
        offset = max(
            min(end - 1, offset) for start, end, file in files if file == own_file and start <= offset
        )
        line = next((line for _, end, line in lines if offset < end), 0)
        path_at = int.from_bytes(memory(self._packages + 4 * (package + own_file), 4), "little")
        return GoFrame(function, text_at(memory(self._files + path_at, _LONGEST_NAME)), line)


def _runs(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The start, end and value of each run of instructions. Stored are the change of value and the length."""
    numbers, start, value = _varints(data), 0, -1
    for change, length in zip(numbers, numbers, strict=False):
        if start and not change:
            return
        value += ~(change >> 1) if change & 1 else change >> 1
        yield start, start + length, value
        start += length


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
