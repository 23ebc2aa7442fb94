"""An event loop in a thread of its own, and ways to share it fairly."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import uvloop

from heartbeat.core.diagnosis.pacing import give_way
from heartbeat.system.tasks import in_thread

T = TypeVar("T")

SLICE, _REST = 0.003, 0.002
_LONGEST_SLICE = 0.05
_SMOOTHING = 0.25
_REFILLS = 4

# For each loop, the queue in which its passes wait to rest.
_resting: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class _Loop(uvloop.Loop):
    """Takes all of gRPC's pending wake-ups in one turn.

    gRPC's thread writes a byte to a socket for each completed operation and blocks when a few hundred are
    unread, while the loop reads one byte a turn. Behind a long pass over the fleet, whose turns take
    milliseconds, that throttles every ping and every call.
    """

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        def take_all() -> None:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_REFILLS):
                    for _ in fd.recv(1024, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                        callback(*args)

        handler = getattr(callback, "func", callback)
        if isinstance(fd, socket.socket) and getattr(handler, "__name__", "") == "_handle_events":
            super().add_reader(fd, take_all)
        else:
            super().add_reader(fd, callback, *args)


class LoopThread:
    """gRPC's asyncio objects belong to one loop, and the main thread stays free for signals and the user."""

    def __init__(self, name: str) -> None:
        self.loop = _Loop()
        self.loop.set_exception_handler(_report)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        return self.submit(work).result(timeout)

    def stop(self, timeout: float = 2.0) -> None:
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join(timeout)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_forever()
        self.loop.run_until_complete(cancel(asyncio.all_tasks(self.loop)))
        self.loop.close()


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes every loop of the process through one socket, and those that come second find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel tasks and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Slices:
    """How long a pass over the fleet may run before it rests, and so gives the loop a turn.

    Passes rest one after the other. So the loop has a turn between any two slices, however many passes there are.

    Slices are short while the loop has time to spare. A loop that is full of pings takes 100 ms and more to come
    back, and with short slices a diagnosis would then take minutes. So they grow with the usual length of a rest.
    """

    def __init__(self, shortest: float = SLICE) -> None:
        self.length = self._shortest = shortest
        self._away = 0.0

    async def rest(self) -> None:
        async with _resting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            left_at = time.monotonic()
            # One ping takes several turns of the loop, so a bare yield would not let it finish.
            await asyncio.sleep(_REST)
            self.note_rest(time.monotonic() - left_at)

    def note_rest(self, seconds: float) -> None:
        self._away += _SMOOTHING * (seconds - self._away)
        self.length = min(max(self._shortest, self._away / 2), _LONGEST_SLICE)


async def in_turns(work: Callable[[], T], name: str, shortest: float = SLICE) -> T:
    """Run a long computation in a thread that takes turns with the loop, as `paced` does.

    If both simply ran, each of the loop's system calls would wait 5 ms to get the GIL back. So the loop stands still
    during a slice, and between the slices `work` stands still in its loops that are `with_breaks`.
    """
    slices, may_run, done = Slices(shortest), threading.Event(), threading.Event()

    def run() -> T:
        give_way.set(may_run.wait)
        try:
            return work()
        finally:
            done.set()

    may_run.set()
    result = in_thread(run, name)
    try:
        while not done.wait(slices.length):
            may_run.clear()
            await slices.rest()
            may_run.set()
        await slices.rest()
        return await result
    finally:
        may_run.set()
        result.cancel()


async def paced(items: Iterable[T], shortest: float = SLICE) -> AsyncIterator[T]:
    """The items, with a turn for the watchdog whenever making and using them has taken a slice of time."""
    slices, began = Slices(shortest), time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - began > slices.length:
            await slices.rest()
            began = time.monotonic()
