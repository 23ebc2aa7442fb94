"""A thread for work on a disk that may never answer."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE = 5.0
_ROOM = 1024


class DiskThread:
    """Runs calls one by one. Unlike an executor's, its thread cannot keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.Queue[tuple[Callable[[], Any], Future[Any]]] = queue.Queue()
        self._lock = threading.Lock()
        self._running = False

    async def run(self, call: Callable[[], T], timeout: float) -> T:
        """The call's result, or TimeoutError. A call that has not begun by then is dropped."""
        future: Future[T] = Future()
        with self._lock:
            if self._calls.qsize() >= _ROOM:
                raise TimeoutError("the disk does not answer")
            self._calls.put((call, future))
            if not self._running:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._running = True
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise TimeoutError("the disk does not answer") from None

    def _work(self) -> None:
        while True:
            try:
                call, future = self._calls.get(timeout=_IDLE)
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._running = False
                        return
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
