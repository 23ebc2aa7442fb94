"""The one thread that the adapters of a process share. It starts when first needed, and a fork drops its calls."""

from __future__ import annotations

import _thread
import os
import re
import signal
import sys
import time
import warnings

from heartbeat.worker import family

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_SLEEP = 0.25  # How soon a call that was added meanwhile is noticed.
_MODULUS = 2**31 - 1


class _Repeated:
    def __init__(self, seconds: float, call: Callable[[], object], uneven: bool) -> None:
        self.seconds, self.call = seconds, call
        self._random = 1 if uneven else 0  # The `random` module's state is the job's.
        self.schedule()

    def schedule(self) -> None:
        self._random = self._random * 48271 % _MODULUS
        factor = 0.5 + self._random / _MODULUS if self._random else 1
        self.due = time.monotonic() + self.seconds * factor


_calls: dict[_Repeated, None] = {}
_starters: dict[int, _Repeated] = {}  # By pid: the call for which the thread was started.


def every(seconds: float, call: Callable[[], object], uneven: bool = False) -> Callable[[], None]:
    """`call` must not raise. The result cancels it. `uneven` intervals cannot keep time with the job's steps."""
    if not _starters and family.subinterpreter():
        raise RuntimeError("its thread would abort the process when this subinterpreter is destroyed")
    repeated = _Repeated(seconds, call, uneven)
    _calls[repeated] = None
    if _starters.setdefault(os.getpid(), repeated) is repeated:
        # Not through `threading`: a job may join every thread that it lists, or wait until it counts only one.
        _thread.start_new_thread(_run, ())
    return lambda: _calls.pop(repeated, None)


def _run() -> None:
    # A signal that the kernel gave to this thread would not interrupt the call that the job is blocked in.
    if _thread.get_native_id() != os.getpid():  # Under gevent, this "thread" is the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        for repeated in list(_calls):
            if repeated.due <= time.monotonic() and repeated in _calls:
                repeated.call()
                repeated.schedule()
        now = time.monotonic()
        time.sleep(max(min([_LONGEST_SLEEP, *(repeated.due - now for repeated in list(_calls))]), 0))


def _before_fork() -> None:
    """From 3.12, Python warns of a fork beside other threads. Ours is no cause: a child needs none of its locks."""
    if _starters:
        message = re.compile(rf"This process \(pid={os.getpid()}\) is multi-threaded")
        ours = "ignore", message, DeprecationWarning, None, 0
        others = [entry for entry in warnings.filters if entry != ours]
        warnings.filters[:] = [ours, *others] if len(sys._current_frames()) <= 2 else others  # type: ignore[index]


def _after_fork() -> None:
    _calls.clear()
    _starters.clear()


os.register_at_fork(after_in_child=_after_fork)
if sys.version_info >= (3, 12):
    os.register_at_fork(before=_before_fork)
