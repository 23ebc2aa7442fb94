"""`phase` and `idle`: what a thread or task is doing."""

from __future__ import annotations

from heartbeat.worker import reporter
from heartbeat.worker.record.writer import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable, Generator
    from datetime import timedelta
    from typing import Any, TypeVar

    F = TypeVar("F", bound=Callable[..., Any])


def phase(name: str, timeout: float | timedelta | None = None) -> Phase:
    """Name a part of the work, in a `with` block or as a decorator.

    `timeout` is the most seconds that it may go without progress. Without one it has that of the phase around
    it, or else the agent's.
    """
    if callable(name):
        # Going on would replace the user's function by something that does not call it.
        raise TypeError('a phase needs a name: write @heartbeat.phase("name")')
    return Phase(name if type(name) is str else str(name), None if timeout is None else _seconds(timeout))


def idle() -> Phase:
    """Say that this thread or task waits for work, which may take any time. Also a decorator."""
    return Phase(None, None)


class Phase:
    """One object may be entered again and again, also by several threads and tasks at once."""

    __slots__ = ("_frames", "_name", "_timeout")

    def __init__(self, name: str | None, timeout: float | None) -> None:
        self._name, self._timeout = name, timeout
        self._frames: list[reporter.OpenPhase] = []

    def __enter__(self) -> None:
        self._frames.append(reporter.current().enter(self._name, self._timeout))

    def __exit__(self, *error: object) -> None:
        frame = reporter.current().innermost.get() if len(self._frames) > 1 else None
        while frame is not None and frame not in self._frames:
            frame = frame.parent
        # A generator may be closed by another thread or task than the one that ran it.
        frame = frame or self._frames[0]
        self._frames.remove(frame)
        frame.reporter.leave(frame)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def __call__(self, function: F) -> F:
        import functools
        import inspect
        from typing import cast

        name, timeout = self._name, self._timeout

        def call(*args: Any, **kwargs: Any) -> Any:
            with Phase(name, timeout):
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with Phase(name, timeout):
                return await function(*args, **kwargs)

        # A generator is in the phase while it runs, and not while its consumer does.
        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            inner = function(*args, **kwargs)
            resume, value = inner.send, None
            while True:
                try:
                    with Phase(name, timeout):
                        item = resume(value)
                except StopIteration as end:
                    return end.value
                try:
                    resume, value = inner.send, (yield item)
                except BaseException as error:
                    resume, value = inner.throw, error

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            inner = function(*args, **kwargs)
            resume, value = inner.asend, None
            while True:
                try:
                    with Phase(name, timeout):
                        item = await resume(value)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = inner.asend, (yield item)
                except BaseException as error:
                    resume, value = inner.athrow, error

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.isasyncgenfunction(function):
            wrapper = stream
        return cast("F", functools.wraps(function)(wrapper))


def _seconds(timeout: Any) -> float | None:
    try:
        seconds = float(timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout)
    except Exception:
        seconds = 0.0
    if seconds > 0:
        return seconds
    complain("phase() ignores a timeout that is not a positive number of seconds")
    return None
