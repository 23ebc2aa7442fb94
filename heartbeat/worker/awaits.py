"""Finds the line at which an asyncio task or a gevent greenlet hangs.

No thread's stack shows it, as the thread has gone on to other tasks. While a loop's tasks have phases open, a timer on
that loop looks at those that are making no progress. It starts no thread, and so says nothing while the loop is
blocked, when the thread's stack has the line. For gevent, the loop is its hub and the tasks are its greenlets.
"""

from __future__ import annotations

import gc
import os
import sys
from contextvars import Context

from heartbeat.worker import errors, unpatched
from heartbeat.worker.open_phase import ref
from heartbeat.worker.record import layout
from heartbeat.worker.safety import reraise_if_from_handler
from heartbeat.worker.unpatched import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

    from heartbeat.worker.open_phase import OpenPhase

_LOOK_EVERY = 0.5
_MOST_LOCATIONS = 8
_DEEPEST = 256
_ANYIO_JOBS = ("run", "_run_job")  # In which its threads call the user's function, by its version.
_AWAITED = {
    "cr": "cr_await",
    "gi": "gi_yieldfrom",
    "ag": "ag_await",
}  # By the prefix of the frame's attribute.
_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")
# By loop and slot: a phase, and a reference to its task.
_followed: dict[Any, dict[int, tuple[OpenPhase, Any]]] = {}


def follow(phase: OpenPhase) -> None:
    """If an asyncio task or a greenlet of gevent's is running, it is the one that does this phase's work."""
    asyncio = sys.modules.get("_asyncio")
    if asyncio is not None and (loop := asyncio._get_running_loop()) is not None:
        task = sys.modules["asyncio.tasks"].current_task(loop)
    elif "gevent.hub" in sys.modules and (loop := hub()) is not None:
        task = sys.modules["greenlet"].getcurrent()
    else:
        return
    if task is None:
        return
    if (phases := _followed.get(loop)) is None:
        for closed in [other for other in list(_followed) if _is_closed(other)]:
            _followed.pop(closed, None)
        phases = _followed[loop] = {}
        _look_later(loop)
    phases[phase.slot] = phase, ref(task)


def hub() -> Any:
    """gevent's hub in this thread, if it has one. This makes none."""
    existing = getattr(sys.modules.get("gevent.hub"), "_get_hub", None)
    found = existing and existing()
    return found if found is not None and found.loop is not None else None


def phases_on(loop: Any) -> list[OpenPhase]:
    """The open phases of that loop's tasks."""
    return [phase for phase, _ in list(_followed.get(loop, {}).values()) if phase.open]


def tasks_on(loop: Any) -> list[Any]:
    """The tasks of that loop that have a phase open."""
    return [task() for phase, task in list(_followed.get(loop, {}).values()) if phase.open]


def held_up(loop: Any) -> list[OpenPhase]:
    """The open phases of a blocked loop's tasks, but for the task that blocks it. Any thread may call this."""
    followed = [(phase, task()) for phase, task in list(_followed.get(loop, {}).values()) if phase.open]
    if _is_hub(loop):  # A greenlet has a frame only while it is suspended.
        return [phase for phase, task in followed if getattr(task, "gr_frame", None)]
    running = sys.modules["asyncio.tasks"].current_task(loop)
    return [phase for phase, task in followed if task is not running]


def line_of_task(task: Any) -> str:
    """`app.py:7`: the user's line at which it waits, if it is in the user's code. Call it on the task's loop."""
    return _users_line(_outward(task.gr_frame) if hasattr(task, "gr_frame") else frames_of(task))


def line_of_thread(ident: int) -> str:
    return _users_line(_stack(ident))


def _users_line(frames: Sequence[FrameType]) -> str:
    own = [frame for frame in frames if not errors.is_library(frame.f_code.co_filename)]
    line = f"{os.path.basename(own[-1].f_code.co_filename)}:{own[-1].f_lineno}" if own else ""
    return layout.clip(line, layout.PLACE_BYTES)


def _is_hub(loop: Any) -> bool:
    return hasattr(loop, "gr_frame")


def _is_closed(loop: Any) -> bool:
    return bool(loop.dead if _is_hub(loop) else loop.is_closed())


def _look_later(loop: Any) -> None:
    if not _is_hub(loop):
        loop.call_later(_LOOK_EVERY, _look, loop, context=Context())
        return

    def look() -> None:
        timer.close()
        _look(loop)

    # With no reference it does not keep `gevent.wait()` waiting, nor hide a `LoopExit`.
    timer = loop.loop.timer(_LOOK_EVERY, ref=False)
    timer.start(look)


def in_tasks() -> list[OpenPhase]:
    """The open phases of all asyncio tasks. Any thread may call this."""
    return [phase for phases in list(_followed.values()) for phase, _ in list(phases.values()) if phase.open]


def _look(loop: Any) -> None:
    phases = _followed[loop] = {
        slot: entry for slot, entry in _followed.get(loop, {}).items() if entry[0].open
    }
    if not phases:
        del _followed[loop]
        return
    _look_later(loop)
    try:
        _locate({phase: task() for phase, task in phases.values() if phase.slot and not phase.children})
    except Exception as error:
        reraise_if_from_handler(error)


def _locate(tasks: dict[OpenPhase, Any]) -> None:
    """The agent shows the phase that is furthest past its deadline.

    Each name has a deadline of its own, which we do not know. So the oldest phase of each name comes first, or a few
    long polls would crowd out a request that hangs.
    """
    now = monotonic()

    def progress_at(phase: OpenPhase) -> float:
        return phase.reporter.record.floats[phase.slot + 1]

    silent = [
        phase for phase in tasks if phase.phase != layout.IDLE and now - progress_at(phase) > _LOOK_EVERY
    ]
    silent.sort(key=lambda phase: progress_at(phase) + (phase.timeout or 10.0))
    oldest = {phase.phase: phase for phase in reversed(silent)}
    silent.sort(key=lambda phase: oldest[phase.phase] is not phase)
    located = [
        [phase.slot, progress_at(phase), line]
        for phase in silent[:_MOST_LOCATIONS]
        if (line := line_of_task(tasks[phase]))
    ]
    if silent and located != (record := silent[0].reporter.record).notes.get("locations", []):
        record.note(locations=located)


def frames_of(task: Any) -> list[FrameType]:
    """It goes on into a task that is awaited, the first unfinished one of a `gather`, and anyio's worker thread."""
    found: list[FrameType] = []
    while task is not None and len(found) < _DEEPEST:
        if not (chain := _chain(task.get_coro())):
            break
        found += chain
        for frame in chain:
            if frame.f_code.co_name == "run_sync_in_worker_thread":
                return found + _stack_of_job(frame.f_locals.get("future"))
        name, values = found[-1].f_code.co_name, found[-1].f_locals
        # `wait_for` and a task group wait on a future of their own, and hold the tasks beside it.
        waiter = getattr(task, "_fut_waiter", None)
        inner: list[Any] = [waiter, *getattr(waiter, "_children", ())]
        if name in ("wait_for", "_wait", "__aexit__", "_aexit"):
            inner += [values.get("fut"), *values.get("fs", ()), *getattr(values.get("self"), "_tasks", ())]
        task = next(
            (one for one in inner if hasattr(one, "get_coro") and one is not task and not one.done()), None
        )
    return found


def _chain(step: Any) -> list[FrameType]:
    """The frames of a coroutine and of those that it awaits."""
    found: list[FrameType] = []
    while step is not None and len(found) < _DEEPEST:
        # Compiled code and `async for` await through an object that gives no access to what it wraps.
        if type(step).__name__ in _WRAPPERS:
            step = next(iter(gc.get_referents(step)), None)
        kind = next((kind for kind in _AWAITED if hasattr(step, f"{kind}_frame")), None)
        if kind is None:
            break
        if frame := getattr(step, f"{kind}_frame"):  # A compiled coroutine may have none.
            found.append(frame)
        step = getattr(step, _AWAITED[kind], None)
    return found


def _stack_of_job(future: object) -> list[FrameType]:
    """That of the thread in which anyio runs the call whose result this future is to get."""
    for stack in map(_outward, sys._current_frames().values() if future is not None else ()):
        for frame in stack:
            of_anyio = frame.f_globals.get("__name__") == "anyio._backends._asyncio"
            if of_anyio and frame.f_code.co_name in _ANYIO_JOBS and frame.f_locals.get("future") is future:
                return stack
    return []


def _stack(thread: int) -> list[FrameType]:
    return _outward(sys._current_frames().get(thread))


def _outward(frame: FrameType | None) -> list[FrameType]:
    """That frame and its callers, the outermost first."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


unpatched.os.register_at_fork(after_in_child=_followed.clear)  # A forked child keeps its parent's hub.
