"""A worker's last words. The kernel's exit status is better, but does not reach another container."""

from __future__ import annotations

import atexit
import os
import sys
import time

from heartbeat.worker.record import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from heartbeat.worker.record.writer import Record

_SEEDED = 0x330E  # What srand48 puts below the seed, by POSIX.


def arrange(record: Record) -> None:
    """Have the record tell how this process ends."""
    atexit.register(_at_exit, record, os.getpid())
    # multiprocessing leaves its forked children through os._exit, but runs its own finalizers first.
    process, util = sys.modules.get("multiprocessing.process"), sys.modules.get("multiprocessing.util")
    if process and util and process.parent_process():
        util.Finalize(None, _at_child_exit, (record,), exitpriority=-1000)


def exit_code(words: bytes) -> int | None:
    """What the process passed to exit(), if the C library has written that into these words of its record."""
    mark, status = memoryview(words)[8 * layout.EXIT_STATUS :][:4].cast("H")
    return status & 0xFF if mark == _SEEDED else None


def _at_exit(record: Record, pid: int) -> None:
    if pid != os.getpid():
        return
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # Prompts, notebooks and test runners leave errors there too, which they have survived.
    fatal = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    _leave(record, error if fatal else None)
    _keep_exit_status(record)


def _at_child_exit(record: Record) -> None:
    error = sys.exception()
    caller = sys._getframe().f_back
    while error is None and caller is not None and caller.f_code.co_name != "_bootstrap":
        # Since Python 3.12.4 the finalizers run when the error has already become an exit code.
        if caller.f_code.co_name in ("_launch", "main") and "multiprocessing" in caller.f_code.co_filename:
            error = SystemExit(caller.f_locals.get("code"))
        caller = caller.f_back
    _leave(record, error)


def _leave(record: Record, error: BaseException | None) -> None:
    if isinstance(error, SystemExit):
        record.note(
            exit_code=error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
        )
    elif error is not None:
        try:
            words = str(error)
        except Exception:
            words = ""
        record.note(error=layout.clip(type(error).__name__ + (words and f": {words}"), layout.TEXT_BYTES))
    record.floats[layout.LEFT_AT] = time.monotonic()


def _keep_exit_status(record: Record) -> None:
    """Python shows an exit handler no exit code; glibc's on_exit does, but after the interpreter is gone.

    So the handler must be a C function of an int and a pointer that stores the one at the other. srand48_r is
    that: it writes the seed into 24 bytes of the caller's, and does nothing else.
    """
    if record.mapping is None:
        return
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        on_exit, store = libc.on_exit, libc.srand48_r
        words = ctypes.c_char.from_buffer(record.mapping, 8 * layout.EXIT_STATUS)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))  # The mapping must outlive the interpreter.
        on_exit(store, ctypes.byref(words))
    except Exception:
        return  # Another C library, or a Python without ctypes.
