"""Finds the sections and exported variables of a running program, so that they can be read from its memory."""

import os
import struct
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs

# From elf.h, for 64-bit programs on little-endian machines.
_MAGIC = b"\x7fELF\x02\x01"
# Entry point, start and count of the sections, and the one with their names.
_HEADER = struct.Struct("<24xQ8xQ12xHH")
_SECTION = struct.Struct("<I12xQQQ24x")  # Name, address, offset in the file and size.
_SYMBOL = struct.Struct("<I4xQ8x")  # Name and address.
_AT_ENTRY = 9
_LARGEST_TABLE = 2**20


class Section(NamedTuple):
    address: int  # In the memory of the process.
    offset: int  # In the file.
    size: int


class Executable:
    """Making one opens the program's file, which may block. It raises OSError or ValueError if that cannot be read."""

    def __init__(self, pid: int) -> None:
        self._path = f"/proc/{pid}/exe"
        header = self._read(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError("not a 64-bit ELF file")
        entry, start, count, with_names = _HEADER.unpack(header)
        try:
            rows = list(_SECTION.iter_unpack(self._read(start, count * _SECTION.size)))
            names = self._read(*rows[with_names][2:])
            # The kernel may have loaded the program at any address, and says where its entry point has gone.
            self._shift: int = (
                dict(struct.iter_unpack("<QQ", procfs.read(f"/proc/{pid}/auxv")))[_AT_ENTRY] - entry
            )
        except (struct.error, LookupError, OverflowError) as error:
            raise ValueError("its table of sections is damaged") from error
        self.sections = {
            text_at(names, name): Section(address + self._shift, offset, size)
            for name, address, offset, size in rows
        }

    def variable(self, name: str) -> int:
        """The address of a variable that the program exports, or 0."""
        if not {".dynsym", ".dynstr"} <= self.sections.keys():
            return 0
        symbols, names = (self._read(*self.sections[table][1:]) for table in (".dynsym", ".dynstr"))
        rows = _SYMBOL.iter_unpack(symbols[: len(symbols) - len(symbols) % _SYMBOL.size])
        wanted = name.encode() + b"\0"
        return next((address + self._shift for at, address in rows if names.startswith(wanted, at)), 0)

    def _read(self, offset: int, size: int) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), min(size, _LARGEST_TABLE), offset)


def text_at(data: bytes, start: int = 0) -> str:
    """The C string that begins there."""
    end = data.find(b"\0", start)
    return data[start : end if end >= 0 else None].decode(errors="replace")


def words_of(data: bytes) -> tuple[int, ...]:
    """The bytes as 64-bit numbers, which may be pointers."""
    return struct.unpack_from(f"<{len(data) // 8}Q", data)
