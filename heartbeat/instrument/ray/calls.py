"""The calls that one of Ray's workers runs, each as a phase: tasks, an actor's methods, and generators of either."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NamedTuple

from heartbeat.instrument.adapter import Adapter
from heartbeat.instrument.wrapping import hide_frame
from heartbeat.worker import awaits, reporter, work
from heartbeat.worker.open_phase import OpenPhase
from heartbeat.worker.record import layout
from heartbeat.worker.unpatched import thread

CONSTRUCTOR = "__init__"


class Call(NamedTuple):
    phase: OpenPhase
    thread: int
    task: Any  # The asyncio task that runs it, if any.


class Calls:
    """`serve` is called before each, to register the process."""

    def __init__(self, adapter: Adapter, worker: Any, serve: Callable[[], None]) -> None:
        # By Ray's id of the task. Only the call's own frame keeps its phase open, so an interrupt leaves none behind.
        self.open: dict[str, Call] = {}
        self._worker, self._serve = worker, serve
        self._begin, self._end = adapter.guard(self._begin_call), adapter.guard(self._end_call)
        self._pause = adapter.guard(lambda token: token and work.begin_wait(token[1]))
        self._resume = adapter.guard(lambda token: _renew(work.phase_of(token[1])) if token else None)
        self._open_ended: set[str] = set()
        self._steps_at_rest: int | None = None  # When the last call ended, if none is open.
        self._runs_own_loop = False
        self._running: dict[Any, Any] = {}  # By event loop: the task that it ran at the last review.

    def watched(self, function: Any, name: str, open_ended: bool) -> Any:
        """The same function, with a phase. `open_ended`: it may be a loop that is meant never to return."""
        begin, end = functools.partial(self._begin, name, open_ended), self._end

        def call(*args: Any, **kwargs: Any) -> Any:
            token = begin()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                end(token, error)
                hide_frame(error)
                raise
            if inspect.isgenerator(result):
                return self._items(result, token)
            end(token, None)
            return result

        async def wait(*args: Any, **kwargs: Any) -> Any:
            token = begin()
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                end(token, error)
                hide_frame(error)
                raise
            end(token, None)
            return result

        def stream(*args: Any, **kwargs: Any) -> Any:
            return self._async_items(function(*args, **kwargs), begin)

        method = getattr(function, "method", function)  # Ray runs an actor's method through a plain function.
        if inspect.iscoroutinefunction(method):
            return functools.wraps(function)(wait)
        return functools.wraps(function)(stream if inspect.isasyncgenfunction(method) else call)

    def review(self) -> None:
        for task_id, call in list(self.open.items()):
            if not call.phase.open and self.open.get(task_id) is call:
                self.open.pop(task_id, None)
        self._note_own_loop()
        self._excuse_behind_blocked_loops()

    def _begin_call(self, name: str, open_ended: bool) -> Any:
        self._serve()
        self._note_own_loop()
        if self._runs_own_loop:
            return None
        self._steps_at_rest = None
        task_id = self._worker.current_task_id.hex()
        finish = work.begin(name, task_id)
        if open_ended and name not in self._open_ended:
            self._open_ended.add(name)
            work.open_ended(finish)
        loop = asyncio._get_running_loop()
        self.open[task_id] = Call(
            work.phase_of(finish), thread.get_ident(), loop and asyncio.current_task(loop)
        )
        return task_id, finish, name

    def _end_call(self, token: Any, error: BaseException | None) -> None:
        if token is None:
            return
        task_id, finish, name = token
        self.open.pop(task_id, None)
        # A call that fails because another worker has died is not this one's failure.
        if isinstance(error, sys.modules["ray"].exceptions.RayActorError):
            error = None
        if name == CONSTRUCTOR and isinstance(error, Exception):
            work.dying_of(error)
        finish(error)
        if not self.open:
            self._steps_at_rest = reporter.current().record.ints[layout.BEATS]

    def _note_own_loop(self) -> None:
        """An actor that takes steps between its calls has a loop in the background, and is judged on that.

        Its calls get no phases from then on. They are mostly polls, whose progress would hide the loop's hang.
        """
        at_rest, active = self._steps_at_rest, reporter.active
        if active and at_rest is not None and active.record.ints[layout.BEATS] > at_rest and not self.open:
            if self._steps_at_rest is at_rest:  # Else a call has come and gone meanwhile.
                self._runs_own_loop, self._steps_at_rest = True, None
                work.rest(False)

    def _excuse_behind_blocked_loops(self) -> None:
        """While one call blocks an async actor's event loop, the others only wait for their turn."""
        calls = [call for call in list(self.open.values()) if call.task]
        before = self._running
        self._running = {
            loop: asyncio.current_task(loop) for loop in {call.task.get_loop() for call in calls}
        }
        for call in calls:
            loop = call.task.get_loop()
            if call.task is self._running[loop] is before.get(loop):
                if call.phase.reporter.record.notes.get("locations"):
                    call.phase.reporter.record.note(locations=[])  # They would hide the line that blocks.
                for phase in awaits.held_up(loop):
                    _renew(phase)

    def _items(self, items: Generator[Any, Any, Any], token: Any) -> Generator[Any, Any, Any]:
        """Each item is progress. The time until Ray asks for the next is the consumer's."""
        step: Any = items.send
        value = None
        try:
            while True:
                # It is yielded out of the list, so that we do not keep a large item alive.
                made = [step(value)]
                self._pause(token)
                try:
                    step, value = items.send, (yield made.pop())
                except BaseException as error:
                    step, value = items.throw, error
                self._resume(token)
        except StopIteration as stop:
            self._end(token, None)
            return stop.value
        except BaseException as error:
            self._end(token, error)
            hide_frame(error)
            raise

    async def _async_items(
        self, items: AsyncGenerator[Any, Any], begin: Callable[[], Any]
    ) -> AsyncGenerator[Any, Any]:
        step: Any = items.asend
        token, value = begin(), None
        try:
            while True:
                made = [await step(value)]
                self._pause(token)
                try:
                    step, value = items.asend, (yield made.pop())
                except BaseException as error:
                    step, value = items.athrow, error
                self._resume(token)
        except StopAsyncIteration:
            self._end(token, None)
        except BaseException as error:
            self._end(token, error)
            hide_frame(error)
            raise


def _renew(phase: OpenPhase) -> None:
    phase.reporter.renew(phase)
