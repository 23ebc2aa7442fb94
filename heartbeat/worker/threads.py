"""Deaths that leave the process alive: of a thread that reports, and of the main thread."""

from __future__ import annotations

import _thread
import sys

from heartbeat.worker import ending, errors
from heartbeat.worker.record import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from heartbeat.worker.record.writer import Record


class ThisThread(_thread._local):
    """Each thread sees values of its own."""

    id = 0  # The system's; 0 until its first phase.
    phases = 0  # The outermost ones that it has entered.
    loops = False  # It has beaten, idled or come back for more work, so it is meant to go on.


class ThreadWatch:
    """Uses `threading` only once the job has imported it, as there are no other threads before."""

    def __init__(self, record: Record, thread: ThisThread) -> None:
        self._record, self._thread = record, thread
        self._hooked = False

    def begins_to_loop(self) -> None:
        self._thread.loops = True
        self.install()
        if self._record.notes.get("fault") and _thread.get_native_id() != self._record.notes.get("pid"):
            self._record.note(fault="")  # This thread takes the place of the one that died.

    def install(self) -> None:
        """Call it now and then: the job may import `threading` late, and others add to its shutdown."""
        threading = sys.modules.get("threading")
        callbacks = getattr(threading, "_threading_atexits", None)
        if threading is None or callbacks is None or not hasattr(threading, "excepthook"):
            return
        if not self._hooked and self._thread.loops and _thread.get_ident() != threading.main_thread().ident:
            self._hooked, self._next_hook = True, threading.excepthook
            threading.excepthook = self._on_exception  # type: ignore[attr-defined]
        # Python calls these, the last one first, once the main thread has ended and before it waits for the
        # others. Ours must come before that of `concurrent.futures`, which itself waits for threads.
        if callbacks[-1:] != [self._on_shutdown] and not getattr(threading, "_SHUTTING_DOWN", False):
            callbacks[:] = [*(call for call in callbacks if call != self._on_shutdown), self._on_shutdown]

    def _on_exception(self, arguments: Any) -> None:
        error = arguments.exc_value
        if self._thread.loops and isinstance(error, Exception):
            name = layout.clip(str(getattr(arguments.thread, "name", "")), layout.LABEL_BYTES)
            self._record.note(fault=f"its thread {name} died of {errors.describe_with_place(error)}")
        self._next_hook(arguments)

    def _on_shutdown(self) -> None:
        # A main thread that simply returns may leave the work to the others.
        if error := ending.uncaught():
            ending.leave(self._record, error)
