"""Points at which the diagnosis of a large job can stop for a moment, so that the monitor goes on pinging."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

# Set by a caller that runs the diagnosis in a thread. It may block, and changes no result.
give_way: ContextVar[Callable[[], object] | None] = ContextVar("give_way", default=None)

_BETWEEN_STOPS = 128


def with_breaks(items: Iterable[T]) -> Iterable[T]:
    """Wrap the items of any loop that does more than a line of work for each rank or channel."""
    stop = give_way.get()
    return items if stop is None else _stopping(iter(items), stop)


def _stopping(items: Iterator[T], stop: Callable[[], object]) -> Iterator[T]:
    while some := list(islice(items, _BETWEEN_STOPS)):
        yield from some
        stop()
