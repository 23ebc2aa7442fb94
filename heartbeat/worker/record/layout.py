"""The record: a file for each reporting process, `PID-RANDOM.hb`, that it maps and an agent reads.

Version 1 is 72 KiB in the host's byte order. Times are on the writer's monotonic clock.

    word     0..31    single values, named below
    word    32..63    the named numbers, in the order of the notes' `numbers`
    word    64..191   for each of the notes' `phases`: times completed, seconds in all
    word   192..3263  for each open phase: a packed word (0 if the slot is free), the time of its last
                      progress, how often it has made progress
    byte 26112..      two cells for the notes: length (4 bytes), CRC-32 (4 bytes), JSON

There is no lock or sequence counter that a stopped or killed writer could leave held. What changes often is
one aligned 8-byte word, written with one store and meaningful alone; `struct.pack_into` would not do, as it
zeroes first. What is longer, and changes seldom, is in the notes. New notes go into the cell that is not in
use, and then GENERATION moves on, so the cell that it points to is always whole. A name is in the notes
before a word refers to it, so a reader takes the words first and the notes second.

The writer holds a POSIX lock on byte 0 for life. Such a lock is not inherited by a child, goes with its
process, and shows across pid namespaces. The reporting children of a worker number themselves by locking its
later bytes.

A later release may use spare words and add keys to the notes under the same version.
"""

from __future__ import annotations

import os
import sys

SUFFIX = ".hb"
SIZE = 73728
MAGIC_VALUE = int.from_bytes(b"HEARTBT\n", sys.byteorder)
VERSION_VALUE = 1

MAGIC = 0
VERSION = 1
GENERATION = 2  # Of the notes. Its lowest bit is the cell.
STOP = 3  # The one word that the agent writes: MAGIC_VALUE asks the worker to stop.
STARTED_AT = 4  # float
PROGRESS_AT = 5  # float; 0 before the first
STEP = 6  # The user's own number, or NO_STEP.
BEATS = 7
MARKS = 8
MARKS_AT_STEP = 9
MARKS_PER_STEP = 10
COLLECTIVES = 11
COLLECTIVES_PER_STEP = 12
IN_COLLECTIVE = 13
COMPUTE_SECONDS = 14  # float
WAIT_SECONDS = 15  # float
BACKLOG = 16
BACKLOG_SINCE = 17  # float
SLOTS_USED = 18  # No slot from this one on has ever been used.
LEFT_AT = 19  # float; when the interpreter began to exit, else 0
EXIT_STATUS = 20  # Three words, which the C library fills: see ending.py.

NUMBERS, MOST_NUMBERS = 32, 32
TOTALS, MOST_PHASES = 64, 64
SLOTS, MOST_SLOTS, SLOT_WORDS = 192, 1024, 3
WORDS = SLOTS + SLOT_WORDS * MOST_SLOTS
CELL_SIZE = (SIZE - 8 * WORDS) // 2

NO_STEP = -(2**63)
IDLE, OTHER = 0, 1  # The first two of the notes' `phases`.

# In bytes of UTF-8. At these lengths the notes fit their cell even if JSON must escape every character.
LABEL_BYTES = 64
TEXT_BYTES = 1000
NAME_LENGTH = 200  # In characters.

_THREAD_MASK = 2**22 - 1  # Linux has no larger id.
_LONGEST_TIMEOUT_MS = 2**33 - 1


def pack_slot(phase: int, thread: int, timeout: float | None) -> int:
    """From the lowest bit: 1, the phase (7 bits), the thread (22), the timeout in ms (33; 0 is none)."""
    milliseconds = 0 if timeout is None else max(1, round(min(timeout * 1000, _LONGEST_TIMEOUT_MS)))
    return 1 | phase << 1 | (thread if thread <= _THREAD_MASK else 0) << 8 | milliseconds << 30


def unpack_slot(word: int) -> tuple[int, int, float | None]:
    return word >> 1 & 127, word >> 8 & _THREAD_MASK, (word >> 30 & _LONGEST_TIMEOUT_MS) / 1000 or None


def cell_offset(generation: int) -> int:
    return 8 * WORDS + (generation & 1) * CELL_SIZE


def seal(notes: bytes) -> bytes:
    """The content of a cell."""
    from binascii import crc32

    return len(notes).to_bytes(4, sys.byteorder) + crc32(notes).to_bytes(4, sys.byteorder) + notes


def read_notes(descriptor: int) -> bytes | None:
    """The current notes; None if they are damaged."""
    # A reader that is slow enough meets the writer in its cell. The checksum tells, and it tries again.
    for _ in range(16):
        generation = int.from_bytes(os.pread(descriptor, 8, 8 * GENERATION), sys.byteorder)
        cell = os.pread(descriptor, CELL_SIZE, cell_offset(generation))
        notes = cell[8 : 8 + int.from_bytes(cell[:4], sys.byteorder)]
        if notes and cell.startswith(seal(notes)):
            return notes
    return None


def clock_id() -> str:
    """Equal in two processes that read the same monotonic clock. Empty where there is no /proc."""
    identity = ""
    for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"):
        try:
            with open(path) as file:
                identity += " ".join(file.readline().split()) + ";"
        except OSError:
            continue
    return identity


def clip(text: str, most_bytes: int) -> str:
    """One printable line that fits the record."""
    text = text[:most_bytes]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)
    return text.encode()[:most_bytes].decode(errors="ignore")
