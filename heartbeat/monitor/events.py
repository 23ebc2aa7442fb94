"""Numbers events, stores them, and only then publishes them.

A subscriber is no more than a position in the log. It reads from the latest events in memory or, further
back, from the store, so a slow one costs nothing; what neither holds any more is counted in `Event.missed`.
"""

import asyncio
import dataclasses
import sqlite3
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeVar

from heartbeat.core.errors import HeartbeatError, UnavailableError
from heartbeat.core.limits import SUBSCRIBERS
from heartbeat.core.model.incident import Availability
from heartbeat.core.model.view import Event, Selection
from heartbeat.monitor.history import History, reads
from heartbeat.system.logs import Repeats
from heartbeat.system.loop import paced
from heartbeat.system.tasks import keep_running

IN_MEMORY = 20_000

_COMMIT = 2000
_BATCH = 500  # Under gRPC's 4 MiB with the longest names and reasons.
_UNCOUNTABLE = 10**12  # A gap this wide is a jump in the numbering, not a count of events.
_ALL = Selection()

T = TypeVar("T")
Listener = Callable[[Sequence[Event]], None]


class TooManySubscribers(HeartbeatError):
    pass


class EventLog:
    """Belongs to one event loop."""

    def __init__(self, history: History) -> None:
        self.sequence = history.last_sequence  # The last one published.
        self._history = history
        self._numbered = self.sequence
        self._waiting: deque[Event] = deque()
        self._latest: list[Event] = []
        self._floor = self.sequence  # Every published event after this one is in `_latest`.
        self._listeners: list[Listener] = []
        self._subscribers = 0
        self._appended = asyncio.Event()
        self._published = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._stopping = self._stopped = False
        self._repeats = Repeats()

    async def start(self) -> None:
        self._task = keep_running(self._run, "the publishing of events")

    async def stop(self) -> None:
        """Publish what is waiting. Subscriptions end once they have caught up."""
        self._stopping = True
        self._appended.set()
        if self._task:
            await self._task
        self._stopped = True
        self._published.set()

    def append(self, events: Sequence[Event]) -> None:
        for event in events:
            event.sequence = self._numbered = self._numbered + 1
            # SQLite's JSON keeps 15 digits, and a replayed event must equal the one that was published.
            event.time = round(event.time, 5)
        self._waiting.extend(events)
        self._appended.set()

    async def flush(self) -> None:
        """Wait until all that was appended so far is published."""
        numbered = self._numbered
        while self.sequence < numbered and not self._stopped:
            await self._published.wait()

    def listen(self, listener: Listener) -> None:
        """It is called on the loop with each batch that is published, and must not block."""
        self._listeners.append(listener)

    async def subscribe(
        self,
        after: int | None = None,
        since: float | None = None,
        recent: int = 0,
        selection: Selection | None = None,
        follow: bool = True,
        problems: list[str] | None = None,
    ) -> AsyncGenerator[tuple[list[Event], int], None]:
        """Batches of events, each with the number from which to resume. The first comes at once.

        An `after` that this log never reached is from another log: the subscriber then gets this one from its
        beginning, and is told that it missed something. If the store cannot be read, the batches hold what is in
        memory, and the reason is added to `problems` before the next one.
        """
        if self._subscribers >= SUBSCRIBERS:
            raise TooManySubscribers(f"{SUBSCRIBERS} subscribers are watching events, which is the limit")
        self._subscribers += 1
        problems = [] if problems is None else problems
        try:
            selection, end, missed = selection or _ALL, self.sequence, 0
            if after is None:
                position = await (
                    self._last(selection, recent, problems) if since is None else self._since(since, problems)
                )
            elif after > end:
                position, missed = await self._since(0.0, problems), 1
            else:
                position = after
            first = True
            while True:
                batch = []
                events, reached = await self._after(position, self.sequence if follow else end, problems)
                for event in events:
                    missed += _gap(position, event.sequence - 1)
                    position = event.sequence
                    if selection.allows(event.group, event.worker, event.state, event.flags):
                        batch.append(dataclasses.replace(event, missed=missed) if missed else event)
                        missed = 0
                missed += _gap(position, reached)
                position = reached
                over = (self._stopped and position >= self.sequence) if follow else position >= end
                if batch or first or over:
                    yield batch, position
                if over:
                    return
                first = False
                if position < self.sequence:
                    await asyncio.sleep(0.001)  # A long replay shares the loop.
                else:
                    await self._published.wait()
        finally:
            self._subscribers -= 1

    async def recent(self, group: str, name: str | None, limit: int) -> list[Event]:
        """The last events of a worker, a group or, with an empty group, of everything; oldest first."""
        selection = Selection(
            groups=frozenset([group] if group else []), names=frozenset([name] if name else [])
        )
        floor, found = await self._from_memory(selection, limit)
        if (more := limit - len(found)) > 0 and floor:
            found[:0] = await self._read(lambda db: reads.latest(db, selection, floor, more), []) or []
        return found

    async def availability(self, since: float, selection: Selection | None = None) -> list[Availability]:
        """From the stored events. Raises UnavailableError if there is no store to read."""
        watch = self._history.watch()
        return await self._history.read(lambda db: reads.availability(db, since, selection or _ALL, watch))

    async def _run(self) -> None:
        while self._waiting or not self._stopping:
            if not self._waiting:
                await self._appended.wait()
                self._appended.clear()
                continue
            events = [self._waiting.popleft() for _ in range(min(_COMMIT, len(self._waiting)))]
            stored = False
            try:
                stored = await self._history.keep(events)
            finally:
                self._publish(events, stored=stored)
            if self._waiting:
                await asyncio.sleep(0.001)

    def _publish(self, events: list[Event], *, stored: bool) -> None:
        for event in events:
            event.stored = stored
        self._latest += events
        if len(self._latest) > IN_MEMORY + _COMMIT:
            self._floor = self._latest[-IN_MEMORY - 1].sequence
            self._latest = self._latest[-IN_MEMORY:]
        self.sequence = events[-1].sequence
        published, self._published = self._published, asyncio.Event()
        published.set()
        for listener in self._listeners:
            try:
                listener(events)
            except Exception as error:
                self._repeats.warn(listener, f"a listener to events failed: {error!r}", trace=True)

    async def _after(self, position: int, end: int, problems: list[str]) -> tuple[list[Event], int]:
        """The next events, and the position up to which there are no others."""
        while position < self._floor and position < end:
            up_to = min(self._floor, end)
            events = await self._read(
                partial(reads.after, sequence=position, up_to=up_to, limit=_BATCH), problems
            )
            if events:
                return events, events[-1].sequence
            position = up_to
        index = bisect_right(self._latest, position, key=attrgetter("sequence"))
        events = [event for event in self._latest[index : index + _BATCH] if event.sequence <= end]
        return events, events[-1].sequence if events else position

    async def _read(self, question: Callable[[sqlite3.Connection], T], problems: list[str]) -> T | None:
        """None if the store cannot answer. That is a problem unless this daemon never had one."""
        try:
            return await self._history.read(question)
        except UnavailableError as error:
            if self._history.durable or self._history.problem:
                self._repeats.warn("read", str(error))
                problems.append(str(error))
            return None

    async def _since(self, time: float, problems: list[str]) -> int:
        """The position before the first event at or after this time."""
        floor, latest = self._floor, self._latest[:]
        if floor:
            first = await self._read(lambda db: reads.first_since(db, time), problems)
            if first is not None and first <= floor:
                return first - 1
        return next((e.sequence - 1 for e in latest if e.time >= time), floor + len(latest))

    async def _last(self, selection: Selection, count: int, problems: list[str]) -> int:
        """The position before the last `count` events of a selection."""
        end = self.sequence
        floor, found = await self._from_memory(selection, count)
        if (more := count - len(found)) > 0 and floor:
            if first := await self._read(
                lambda db: reads.start_of_latest(db, selection, floor, more), problems
            ):
                return first - 1
        return found[0].sequence - 1 if found else end

    async def _from_memory(self, selection: Selection, count: int) -> tuple[int, list[Event]]:
        floor = self._floor
        found: list[Event] = []
        async for event in paced(reversed(self._latest)):
            if len(found) >= count:
                break
            if selection.allows(event.group, event.worker, event.state, event.flags):
                found.append(event)
        return floor, found[::-1]


def _gap(position: int, reached: int) -> int:
    return 1 if reached - position >= _UNCOUNTABLE else reached - position
