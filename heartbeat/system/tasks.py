"""Background work whose death is noticed. Start every task and long-lived thread through this module.

asyncio keeps only a weak reference to a task, and tells of its exception only when the task is collected. A
thread that raises just ends. Either way the daemon would go on answering while a part of it no longer runs.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from heartbeat.system.logs import Repeats
from heartbeat.system.slow_disk import start_call

T = TypeVar("T")

_FIRST_REST, _LONGEST_REST = 0.1, 5.0

_running: set[asyncio.Task[Any]] = set()
_repeats = Repeats()


def spawn(work: Coroutine[Any, Any, T], name: str, held: set[Any] | None = None) -> asyncio.Task[T]:
    """Run work that ends by itself, and log a fault in it at once. The task is in `held` while it runs."""
    task = asyncio.create_task(work, name=name)
    held = _running if held is None else held
    held.add(task)
    task.add_done_callback(held.discard)
    task.add_done_callback(_log_fault)
    return task


def keep_running(work: Callable[[], Awaitable[object]], name: str) -> asyncio.Task[None]:
    """Run a loop until it returns or its task is cancelled. After a fault it is logged and started again."""

    async def run() -> None:
        restarts = _Restarts(name)
        while True:
            try:
                await work()
                return
            except (Exception, asyncio.CancelledError):
                # A CancelledError can also leak out of something that the loop awaited.
                if task.cancelling():
                    raise
                rest = restarts.after_fault()
            await asyncio.sleep(rest)

    task = spawn(run(), name)
    return task


def keep_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """`keep_running` for a loop that blocks: it runs in a daemon thread, which is started here."""

    def run() -> None:
        restarts = _Restarts(name)
        while True:
            try:
                work()
                return
            except Exception:
                rest = restarts.after_fault()
            time.sleep(rest)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def in_thread(work: Callable[[], T], name: str) -> asyncio.Future[T]:
    """Run a call that may block for good, as reading a process that hangs in the kernel can.

    It gets a daemon thread of its own, since a pool's thread would then keep us from exiting.
    """
    return asyncio.wrap_future(start_call(work, name))


class _Restarts:
    def __init__(self, name: str) -> None:
        self._name = name
        self._repeats = Repeats()
        self._rest = 0.0
        self._failed_at = 0.0

    def after_fault(self) -> float:
        """Log the exception being handled. Returns how long to rest: longer while faults keep coming."""
        now = time.monotonic()
        again = now - self._failed_at < self._rest + _LONGEST_REST
        self._rest = min(max(2 * self._rest, _FIRST_REST), _LONGEST_REST) if again else _FIRST_REST
        self._failed_at = now
        self._repeats.warn("fault", f"a fault in {self._name}, which starts again", trace=True)
        return self._rest


def _log_fault(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        try:
            task.result()
        except Exception:
            _repeats.warn(task.get_name(), f"a fault in {task.get_name()}", trace=True)
