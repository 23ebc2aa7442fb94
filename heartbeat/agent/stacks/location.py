"""Picks, from the stacks of a worker and its children, the line that its author would want to see."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from heartbeat.core.model.stacks import Frame, Thread

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_PYTHON = re.compile(r"/lib(?:64)?/python3\.[0-9]+t?/|^<(?!string>|stdin>)")
# The worker may have its own copy of us, installed in any way.
_OURS = re.compile(rf"^{re.escape(str(Path(__file__).parents[2]))}/|/heartbeat/(?:worker/[\w/]+|torch)\.py$")
_ENTRY_SCRIPT = re.compile(r"/bin/[^/.]+$")
_WAITS_FOR_CHILD = re.compile(r"/(?:torch/utils/data/|multiprocessing/|concurrent/futures/|subprocess\.py)")


def locate(threads: Sequence[Thread], pid: int, stuck: int) -> str:
    """Such as `train.py:44`, or nothing if no line stands out."""
    if threads and all(thread.pid != pid for thread in threads):
        pid = threads[0].pid  # A shell around the real program.
    own = [thread for thread in threads if thread.pid == pid]
    own.sort(key=lambda thread: (not stuck or thread.id != stuck, not _is_main(thread), not thread.holds_gil))
    children = [_since_fork(thread) for thread in threads if thread.pid != pid and _is_main(thread)]
    first = own[0].frames if own else ()

    inside = itertools.takewhile(lambda frame: not _is_users(frame), first)
    waits_for_child = any(_WAITS_FOR_CHILD.search(frame.file) for frame in inside)
    stacks = [*children, first] if waits_for_child else [first]
    stacks += [thread.frames for thread in own[1:]] + children
    frame = next(filter(_is_users, itertools.chain(*stacks)), None) or _in_installed_program(first)
    return f"{PurePath(frame.file).name}:{frame.line}" if frame else ""


def _is_main(thread: Thread) -> bool:
    return thread.id == thread.pid or thread.name == "MainThread"


def _is_users(frame: Frame) -> bool:
    file = frame.file
    return not (
        _INSTALLED.match(file) or _PYTHON.search(file) or _OURS.search(file) or _ENTRY_SCRIPT.search(file)
    )


def _since_fork(thread: Thread) -> tuple[Frame, ...]:
    """A forked child has its parent's frames beneath its own, which say nothing about the child."""
    return tuple(
        itertools.takewhile(
            lambda frame: not frame.file.endswith("/multiprocessing/process.py"), thread.frames
        )
    )


def _in_installed_program(frames: Sequence[Frame]) -> Frame | None:
    """Where the program itself is an installed package, it is the one at the bottom of the stack."""
    installed = [(match[1], frame) for frame in frames if (match := _INSTALLED.match(frame.file))]
    installed = [
        (package, frame) for package, frame in installed if package not in ("heartbeat", "click", "typer")
    ]
    if installed:
        return next(frame for package, frame in installed if package == installed[-1][0])
    return next((frame for frame in frames if _ENTRY_SCRIPT.search(frame.file)), None)
