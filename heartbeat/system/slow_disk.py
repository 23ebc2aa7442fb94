"""Reading from a file system that may never answer, such as a network mount whose server is gone.

A call into such a mount cannot be given a timeout or be interrupted. So it is made in a thread that nobody
has to wait for.
"""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from heartbeat.core.errors import HeartbeatError
from heartbeat.core.parsing.durations import spell
from heartbeat.system.logs import Repeats

T = TypeVar("T")

PATIENCE = 5.0
_SLICE = 0.25
_REREAD_AFTER = 1.0
_QUICK = 0.2
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


class NoAnswerError(HeartbeatError):
    """A file system did not answer in time."""


def is_told_to_end() -> bool:
    """Whether a signal that ends a process is waiting. A sidecar keeps signals blocked until it takes them."""
    return any(signal.getsignal(number) is not signal.SIG_IGN for number in signal.sigpending() & _ENDING)


def bounded(
    call: Callable[[], T],
    what: object,
    patience: float = PATIENCE,
    give_up: Callable[[], bool] = is_told_to_end,
) -> T:
    """The call's result, or NoAnswerError about `what`. It blocks, so it is for start-up and shutdown."""
    future = start_call(call, "heartbeat-disk", or_here=True)  # The disk very likely works.
    waited = 0.0
    # Slices are counted, not seconds, so that a pause of this whole process is not held against the disk.
    while not wait([future], _SLICE).done:
        waited += _SLICE
        if waited >= patience or (waited >= 1 and give_up()):
            raise NoAnswerError(f"{what} did not answer in {spell(waited)}; see whether its mount hangs")
    return future.result()


class Followed(Generic[T]):
    """A value from files that may be replaced. It is read again at most once a second, when it is asked for.

    While the files are unreadable or do not answer, the last good value stays. `reread` gets that value.
    """

    def __init__(self, first: T, reread: Callable[[T], T], what: str) -> None:
        self._value, self._reread, self._what = first, reread, what
        self._lock = threading.Lock()
        self._reading: Future[None] | None = None
        self._asked_at = time.monotonic()
        self._quick = True
        self._repeats = Repeats()

    def current(self) -> T:
        """Waits a moment for a fresh value, unless the last read showed the disk to be slow."""
        with self._lock:
            age = time.monotonic() - self._asked_at
            if self._reading and not self._reading.done():
                if age > PATIENCE:
                    self._repeats.warn("hung", f"keeping the {self._what} in use: the disk does not answer")
            elif age > _REREAD_AFTER:
                self._asked_at, patience = time.monotonic(), _QUICK if self._quick else 0
                self._reading = start_call(self._refresh, "heartbeat-disk", or_here=True)
                wait([self._reading], patience)
            return self._value

    def _refresh(self) -> None:
        try:
            self._value = self._reread(self._value)
        except HeartbeatError as error:
            self._repeats.warn("read", f"keeping the {self._what} in use: {error}")
        self._quick = time.monotonic() - self._asked_at < _QUICK


def start_call(call: Callable[[], T], name: str, *, or_here: bool = False) -> Future[T]:
    """In a daemon thread. If none can be had, it raises RuntimeError, or with `or_here` makes the call itself."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:
        if not or_here:
            raise
        run()
    return future
