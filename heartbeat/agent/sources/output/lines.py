"""Finds progress in a stream of output."""

import math
import re
import threading
import time
from typing import NamedTuple

# Unlike `re`, it can match without the GIL and give up, so a slow pattern holds up neither output nor pings.
import regex

from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote

PATTERN_LENGTH = 1000
LINE_BYTES = 4096
BACKLOG_BYTES = 1024 * 1024
_REPEATS = 50_000
_SECONDS_FOR_A_LINE = 0.1
_SECONDS_FOR_A_BATCH = 0.5

_LINE_END = re.compile(rb"[\r\n\x08]+")  # Some progress bars go back with backspaces.
_ESCAPE = re.compile(rb"\x1b\[[0-?]{0,64}[ -/]?[@-~]")
_LEAST_REPEATS = re.compile(r"\{([0-9]+)")
_STEP = re.compile(r"-?[0-9]{1,18}")


class Found(NamedTuple):
    steps: list[int | None]  # One for each match, oldest first.
    too_slow: bool


def compile_pattern(text: str) -> regex.Pattern[str]:
    if not 0 < len(text) <= PATTERN_LENGTH:
        raise UsageError(f"--progress-regex takes 1 to {PATTERN_LENGTH} characters, such as 'step (\\d+)'")
    # The engine writes out each counted repeat, so nested ones could take all memory.
    if math.prod(max(int(count), 1) for count in _LEAST_REPEATS.findall(text)) > _REPEATS:
        raise UsageError(f"--progress-regex {quote(text)} has too many counted repeats; use + for {{n}}")
    try:
        re.compile(text)  # The promise is Python's syntax, whichever engine runs it.
        return regex.compile(text)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--progress-regex {quote(text)} is not a regular expression: {error}") from None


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
        self._counted = 0  # How far into it matches have been counted.

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._backlog += data or b"\n"  # The end of the stream ends its last line.
            if len(self._backlog) > BACKLOG_BYTES:
                del self._backlog[:-BACKLOG_BYTES]
                self._overflowed = True

    def scan(self) -> Found:
        with self._lock:
            data, overflowed = bytes(self._backlog), self._overflowed
            self._backlog.clear()
            self._overflowed = False
        if not data:
            return Found([], False)
        lines = _LINE_END.split(data)
        lines[0] = b"" if overflowed else self._tail + lines[0]
        counted, self._counted = self._counted, self._counted if len(lines) == 1 else 0
        self._tail = lines[-1]
        if len(lines) > 1:
            self._tail_is_bar = data[-len(self._tail) - 1] != ord("\n")

        steps: list[int | None] = []
        too_slow = False
        give_up = time.thread_time() + _SECONDS_FOR_A_BATCH
        # Newest first: if time runs out, what is lost matters least.
        for index in reversed(range(len(lines))):
            try:
                steps += self._search(lines[index], 0 if index else counted, index == len(lines) - 1)
            except TimeoutError:
                too_slow = True
            if time.thread_time() > give_up:
                too_slow = True
                break
        if len(self._tail) > LINE_BYTES:
            self._tail, self._counted = b"", 0
        return Found(steps[::-1], too_slow)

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
