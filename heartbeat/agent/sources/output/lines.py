"""Finds progress in a stream of output."""

import re
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import regex

LINE_BYTES = 64 * 1024
BACKLOG_BYTES = 8 * 1024 * 1024
_SECONDS_FOR_A_LINE = 0.1
_SECONDS_FOR_A_BATCH = 0.5
_SPLIT_AT_ONCE = 256 * 1024
_TOO_MUCH = "there is more output than can be matched"
_TOO_SLOW = "--progress-regex is too slow for this much output"

_LINE_END = re.compile(rb"[\r\n\x08]+")  # Some progress bars go back with backspaces.
_LINE_ENDS = b"\r\n\x08"
_ESCAPE = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_STEP = re.compile(r"-?[0-9]{1,18}")


class Found(NamedTuple):
    steps: list[int | None]  # One for each match, oldest first.
    skipped: str  # Why some output was not matched, if any was not.


class Lines:
    """One thread feeds it and never waits for matching; another scans what has gathered."""

    def __init__(self, pattern: regex.Pattern[str]) -> None:
        self._pattern = pattern
        self._group = pattern.groupindex.get("step", 1) if pattern.groups else 0
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._overflowed = False
        self._tail = b""  # The unfinished last line.
        self._tail_is_bar = False
        self._in_long_line = False
        self._counted = 0  # How far into it matches have been counted.

    @property
    def waiting(self) -> bool:
        return bool(self._backlog)

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._backlog += data or b"\n"  # The end of the stream ends its last line.
            if len(self._backlog) > BACKLOG_BYTES:
                del self._backlog[:-BACKLOG_BYTES]
                self._overflowed = True

    def scan(self) -> Found:
        with self._lock:
            data, self._backlog = self._backlog, bytearray()
            overflowed, self._overflowed = self._overflowed, False
        if not data:
            return Found([], "")
        skipped = _TOO_MUCH if overflowed else ""
        counted = 0 if overflowed else self._counted
        # After an overflow the first line lacks its beginning, and so does the rest of a line that was too long.
        headless = overflowed or self._in_long_line
        last_end = max(map(data.rfind, _LINE_ENDS))
        if last_end >= 0:
            self._tail_is_bar, self._counted, self._in_long_line = data[last_end] != ord("\n"), 0, False
        tail, self._tail = self._tail, (self._tail if last_end < 0 else b"") + data[last_end + 1 :]

        steps: list[int | None] = []
        give_up = time.thread_time() + _SECONDS_FOR_A_BATCH
        # Newest first: if time runs out, what is lost matters least.
        for number, (line, first) in enumerate(_lines_backwards(data)):
            if first:
                line = tail + line
            try:
                found = [] if first and headless else self._search(line, counted if first else 0, not number)
            except TimeoutError:
                found, skipped = [], _TOO_SLOW
            steps += found
            if not found and (len(line) > LINE_BYTES or (first and headless and line)):
                skipped = skipped or f"a line is longer than {LINE_BYTES} bytes"
            if (skipped or not number % 16) and time.thread_time() > give_up:
                skipped = _TOO_SLOW
                break
        if len(self._tail) > LINE_BYTES or (headless and last_end < 0):
            self._tail, self._counted, self._in_long_line = b"", 0, True
        return Found(steps[::-1], skipped)

    def _search(self, line: bytes, counted: int, unfinished: bool) -> list[int | None]:
        """The step of the line's first new match, if it has one."""
        if not line:
            return []
        text = _ESCAPE.sub(b"", line[:LINE_BYTES]).decode(errors="replace")
        for match in self._pattern.finditer(text, concurrent=True, timeout=_SECONDS_FOR_A_LINE):
            if counted and match.start() < counted:
                continue
            if unfinished:
                # A bar is drawn whole and ended only by the next one. Other lines may be cut in mid-number.
                if self._group and match.end(self._group) == len(text) and not self._tail_is_bar:
                    return []
                self._counted = len(text)
            digits = (match[self._group] or "").strip().replace(",", "").replace("_", "")
            return [int(digits) if self._group and _STEP.fullmatch(digits) else None]
        return []


def _lines_backwards(data: bytearray) -> Iterator[tuple[bytes, bool]]:
    """Each line, and whether it is the first. It splits piece by piece, since a split holds the GIL."""
    rest = b""
    for end in range(len(data), 0, -_SPLIT_AT_ONCE):
        rest, *lines = _LINE_END.split(
            bytes(data[max(end - _SPLIT_AT_ONCE, 0) : end]) + rest[: LINE_BYTES + 1]
        )
        for line in reversed(lines):
            yield line, False
    yield rest, True
