"""Tells a task that a framework hands out from a part of the user's own loop.

The user's own loop says when it waits, with `idle()`. A framework's loop cannot, so a process that only runs a
framework's tasks must be taken to wait for work whenever none is running.
"""

from __future__ import annotations

import _thread
import sys

from heartbeat.worker import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# These call the user's main function, a thread's or a coroutine's, and hand out no tasks.
_STARTERS = ("runpy", "importlib", "threading", "asyncio", "contextlib", "multiprocessing.process")
_COROUTINE = 0x80  # In a code object's flags.


def is_task(frame: FrameType, decorated_in: str | None) -> bool:
    """Whether the function that opens a phase in this frame was called by another package's code.

    `decorated_in` is the module of the function, if the frame is that of our decorator around it.
    """
    caller = frame.f_back
    if caller is None or not errors.is_library(caller.f_code.co_filename):
        return False
    module = str(caller.f_globals.get("__name__"))
    own = decorated_in or str(frame.f_globals.get("__name__"))
    if module.partition(".")[0] in (*_STARTERS, own.partition(".")[0]) or module in _STARTERS:
        return False
    return not module.startswith("_frozen_importlib")


def is_surely_task(frame: FrameType, decorated_in: str | None) -> bool:
    """A `with` block in the main thread may also be in a main function, which click or Hydra has called."""
    threading = sys.modules.get("threading")
    in_thread = threading is not None and _thread.get_ident() != threading.main_thread().ident
    return decorated_in is not None or in_thread or bool(frame.f_code.co_flags & _COROUTINE)
