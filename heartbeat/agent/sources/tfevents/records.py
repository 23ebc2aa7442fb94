"""Reads the records of a TensorBoard event file while it is being written.

A record is a length (8 bytes), a checksum of the length (4), the payload and a checksum of the payload (4).
"""

import re
import struct
from collections.abc import Callable, Iterator

import google_crc32c

RECORD_BYTES = 16 * 1024 * 1024
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_BLOCK = 16 * 1024
_LONGEST_MESSAGE = 2**31  # Protobuf's own limit.
# Only a length that fits into four bytes and is not zero is worth a checksum.
_MAYBE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4})", re.DOTALL)

Read = Callable[[int, int], bytes]  # Takes a count and an offset, like pread.


def checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class RecordReader:
    """A place in one file. It keeps no data between calls, so a thousand of them cost nothing."""

    def __init__(self) -> None:
        self.offset = 0
        self.problem = ""  # The first one.
        self._lost = False  # The offset may be inside a record.
        self._doubted = -1

    def skip_to(self, offset: int) -> None:
        """Go on at the first whole record from `offset`, if that is ahead."""
        if offset > self.offset:
            self.offset, self._lost = offset, True

    def records(self, read: Read, size: int) -> Iterator[bytes | None]:
        """The new payloads, and None for each stretch passed over. The caller may stop at any point."""
        block, block_at = b"", 0

        def take(offset: int, count: int) -> bytes:
            nonlocal block, block_at
            if offset < block_at or offset + count > block_at + len(block):
                block, block_at = read(max(count, _BLOCK), offset), offset
            return block[offset - block_at : offset - block_at + count]

        while self.offset + _HEADER.size <= size:
            start = self.offset
            header = take(start, _HEADER.size)
            if len(header) < _HEADER.size:
                return
            if self._lost:
                self._search(block, block_at)
                yield None
                continue
            length = _length(header)
            end = start + _HEADER.size + (length or 0) + _CHECKSUM.size
            if length is None:
                if self._may_be_filled_in(header):
                    return
                self._damaged(start + 1)
            elif length > RECORD_BYTES:
                self._note(f"skipped a record of {length} bytes, over the limit of {RECORD_BYTES >> 20} MiB")
                self.offset = end
            else:
                body = take(start + _HEADER.size, length + _CHECKSUM.size) if end <= size else b""
                if len(body) < length + _CHECKSUM.size:
                    return  # The writer has not finished it.
                payload, footer = body[:length], body[length:]
                if _CHECKSUM.pack(checksum(payload)) == footer:
                    self.offset = end
                    yield payload
                    continue
                if self._may_be_filled_in(footer):
                    return
                # Not from its end: if it was cut short, the next record lies within its length.
                self._damaged(start + _HEADER.size)
            yield None

    def _search(self, block: bytes, block_at: int) -> None:
        first = self.offset - block_at
        last = min(first + _BLOCK, len(block))
        for match in _MAYBE_HEADER.finditer(block, first, last):
            if _length(block[match.start() : match.start() + _HEADER.size]):
                self.offset, self._lost = block_at + match.start(), False
                return
        self.offset = block_at + last - _HEADER.size + 1

    def _may_be_filled_in(self, data: bytes) -> bool:
        """NFS can show a file's new size before its new bytes, which read as zeros: look once more."""
        first_look, self._doubted = self._doubted != self.offset, self.offset
        return first_look and not any(data)

    def _damaged(self, go_on_at: int) -> None:
        self._note(f"bad checksum at byte {self.offset}; reading on from the next good record")
        self.skip_to(go_on_at)

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem


def _length(header: bytes) -> int | None:
    length: int
    length, expected = _HEADER.unpack(header)
    return length if length < _LONGEST_MESSAGE and checksum(header[:8]) == expected else None
