"""Limits the CPU time that the analysis of one source file may take.

A file's size does not bound that. Many steps of the analysis compare each of some things with each of some others,
so a generated file with thousands of assignments or calls can take minutes, in which no worker is looked at.
"""

import contextlib
import itertools
import math
import sys
import time
from collections.abc import Iterator

_MINUTE = 60.0
_CALLS_BETWEEN_CHECKS = 256


class Allowance:
    """So many seconds within a minute. Once they have been used up there are none again, since the file is to blame."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._left = seconds
        self._renewed_at = -math.inf

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Raises TimeoutError when the time is up, from wherever the code in the block then is."""
        if self._left <= 0:
            raise TimeoutError
        if time.monotonic() - self._renewed_at > _MINUTE:
            self._left, self._renewed_at = self._seconds, time.monotonic()
        end, calls = time.thread_time() + self._left, itertools.count()

        # Python calls this at each call of a built-in function, and every loop of the analysis has one. The other
        # events also come while a generator is being discarded, where an exception would be ignored.
        def check(frame: object, event: str, argument: object) -> None:
            if event == "c_call" and not next(calls) % _CALLS_BETWEEN_CHECKS and time.thread_time() > end:
                raise TimeoutError

        before = sys.getprofile()
        try:
            sys.setprofile(check)
            yield
        finally:
            self._left = end - time.thread_time()
            sys.setprofile(before)
