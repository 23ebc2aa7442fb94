"""Keeps gRPC's blocking calls out of the main thread, where Ctrl-C raises an exception at any point.

gRPC does not survive that: a call that is interrupted as it starts stays registered with its channel, and
closing the channel then waits for it for good.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_CLOSES_WITHIN = 0.5
_WAKE_EVERY = 0.1  # The kernel may hand a signal to another thread, which does not end the main one's wait.


class _Call(Generic[T]):
    """Its thread is a daemon, unlike an executor's, so the program can exit while the call still waits."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._result: Any = None
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, name="heartbeat-client", daemon=True).start()

    def _run(self) -> None:
        try:
            self._result = self._call()
        except BaseException as error:
            self._error = error
        finally:
            self._running.release()

    def result(self) -> T:
        while not self._running.acquire(timeout=_WAKE_EVERY):
            pass
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # A cycle through its traceback would keep the call's socket open.
        result: T = self._result
        return result


def shielded(call: Callable[[], T]) -> T:
    """The call's result. Ctrl-C ends the wait for it, and leaves the call itself undisturbed."""
    return _Call(call).result() if threading.current_thread() is threading.main_thread() else call()


def close_shielded(close: Callable[[], None]) -> None:
    """Closing a channel waits for each call on it to be wound up, which must not keep a program from ending.

    While Python exits, a new thread never runs, or is refused. Nothing needs closing then.
    """
    if not sys.is_finalizing():
        closing = threading.Thread(target=close, name="heartbeat-client", daemon=True)
        with contextlib.suppress(RuntimeError):
            closing.start()
            closing.join(_CLOSES_WITHIN)


def at_once(calls: Sequence[Callable[[], T]]) -> list[T]:
    """The results of calls that run at the same time, shielded in the same way."""
    if len(calls) == 1:
        return [shielded(calls[0])]
    started = [_Call(call) for call in calls]
    return [call.result() for call in started]
