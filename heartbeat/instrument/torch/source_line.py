"""The line of the job's own code in a stack, such as `train.py:44`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_NOT_THE_JOBS = re.compile(
    rf"/(?:site|dist)-packages/|/lib(?:64)?/python3\.\d+t?/|/torchinductor_|^<(?!string>|stdin>)|^{re.escape(_PACKAGE)}/"
)


def first_line(frames: Iterable[tuple[str, int]]) -> str:
    """`frames` are files and lines, the innermost first. Empty if none is the job's own."""
    own = (f"{os.path.basename(file)}:{line}" for file, line in frames if not _NOT_THE_JOBS.search(file))
    return next(own, "")


def current_line(thread: int) -> str:
    frame, frames = sys._current_frames().get(thread), []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return first_line(frames)
