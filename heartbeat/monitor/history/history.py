"""The history of one daemon, written by a thread of its own so that no disk can hold up the pings."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from heartbeat.core.errors import UnavailableError
from heartbeat.core.model.view import Event
from heartbeat.core.privacy import concealed, with_sentences
from heartbeat.monitor.history import database, writes
from heartbeat.monitor.history.availability import Watch
from heartbeat.monitor.history.bookmark import Bookmark
from heartbeat.monitor.history.disk_thread import DiskThread
from heartbeat.monitor.history.store import Store
from heartbeat.monitor.history.stretches import Stretch
from heartbeat.system.logs import Repeats, log
from heartbeat.system.slow_disk import NoAnswerError, bounded
from heartbeat.system.tasks import keep_thread

T = TypeVar("T")

FILE = "history.sqlite3"
RETENTION = 30 * 86400.0
SIZE = 128 * 1024 * 1024
BACKLOG = 50_000  # Events that wait for a failed store to come back.
PATIENCE = 3.0  # How long a write may hold its events back.

# Without this fact the others are from a release that did not mark what is private in them.
_MARKED = "marked"
_AT_ONCE = 4000
_TICK = 5.0  # How often the store learns that we are still watching.
_BREAK = 3 * _TICK
_RETRY = 1.0
_GATHER = 0.2  # Facts wait this long for an event to share a commit with.
_AWAITED_IN_PLACE = 0.005
_OPENING = 10.0
_READING = 30.0


class History:
    """With no folder, or while the store fails, it works from memory. `problem` then says what is wrong.

    `resumes` tells whether this daemon carries on with the workers that its last run knew.
    """

    def __init__(
        self, folder: Path | None, *, retention: float = RETENTION, size: int = SIZE, resumes: bool = True
    ) -> None:
        self.retention = retention
        self.problem = ""
        self._size = size
        self._lock = threading.Condition()
        self._facts: dict[str, bytes] = {}
        self._changed: dict[str, bytes | None] = {}
        self._events: deque[Event] = deque(maxlen=BACKLOG)
        self._stretches: deque[Stretch] = deque(maxlen=BACKLOG)
        self._waiter: Future[bool] | None = None
        self._damage: Exception | None = None
        self._closing = False
        self._found: int | None = None
        self._bookmarked = 0
        self._repeats = Repeats()
        self._reader, self._marker = DiskThread("heartbeat-history-read"), DiskThread("heartbeat-bookmark")
        now = time.time()
        self._watch = Watch(now, now, resumes)
        self.watched_until = 0.0  # By earlier runs.
        self._store = Store(folder / FILE, self._opened) if folder else None
        self.last_sequence = 0  # Of earlier runs.
        if self._store:
            self._start(self._store)

    def _start(self, store: Store) -> None:
        self._bookmark = Bookmark(store.path)
        with contextlib.suppress(NoAnswerError):
            self._bookmarked = bounded(self._bookmark.read, "the runtime folder")
        self._tried = threading.Event()
        self._thread = keep_thread(lambda: self._run(store), "heartbeat-history")
        try:
            bounded(self._tried.wait, store.path, _OPENING)
        except NoAnswerError:
            self._report(f"{store.path} is on a disk that does not answer")
        # An unread store may hold any number, but none as high as the clock's microseconds.
        found = time.time_ns() // 1000 if self._found is None else self._found
        self.last_sequence = max(found, self._bookmarked)

    @property
    def durable(self) -> bool:
        """Whether remembering is of any use to a later run."""
        return self._store is not None

    def recall(self, key: str) -> Any:
        """What was remembered under this key, or None. It never touches the disk."""
        return _decode(self._facts.get(key))

    def recall_all(self, prefix: str) -> dict[str, Any]:
        """By whole key."""
        with self._lock:
            found = [(key, value) for key, value in self._facts.items() if key.startswith(prefix)]
        return {key: value for key, text in found if (value := _decode(text)) is not None}

    def remember(self, key: str, value: Any) -> None:
        """Stored no later than any event that comes after it. None forgets."""
        text = None if value is None else msgspec.json.encode(value)
        with self._lock:
            if text == self._facts.get(key):
                return
            if text is None:
                del self._facts[key]
            else:
                self._facts[key] = text
            if self._store:
                if not self._changed:
                    self._lock.notify()
                self._changed[key] = text
                if text is None and self.problem and len(self._changed) > len(self._facts) + BACKLOG:
                    del self._changed[key]  # Names come and go for as long as the store is down.

    def add_stretches(self, stretches: Sequence[Stretch]) -> None:
        """Stored no later than any fact that is remembered after them."""
        if self._store:
            with self._lock:
                self._stretches.extend(stretches)

    def unwritten_stretches(self) -> list[Stretch]:
        with self._lock:
            return list(self._stretches)

    async def keep(self, events: Sequence[Event]) -> bool:
        """Whether these numbered events are now stored. If not, they will be when the store is back.

        One call at a time, and none after `close`.
        """
        if self._store is None:
            return False
        waiter: Future[bool] = Future()
        with self._lock:
            self._events.extend(events)
            self._waiter = None if self.problem or self._closing else waiter
            waiting = self._waiter is not None
            self._lock.notify()
        if waiting:
            # Most writes take a millisecond or two. To hear of one through a busy loop takes several of its turns.
            wait([waiter], _AWAITED_IN_PLACE)
            written = asyncio.wrap_future(waiter)
            # In short waits, so that a pause of this whole process is not held against the disk.
            for _ in range(10):
                if waiter.done():
                    break
                await asyncio.wait([written], timeout=PATIENCE / 10)
            with self._lock:
                if not waiter.done():
                    self._report(f"{self._store.path} is on a disk that does not answer")
                elif waiter.result():
                    return True
        self._bookmarked = last = events[-1].sequence
        with contextlib.suppress(TimeoutError):
            await self._marker.run(lambda: self._bookmark.write(last), PATIENCE / 3)
        return False

    async def read(self, question: Callable[[sqlite3.Connection], T]) -> T:
        """The answer, worked out off the loop. Raises UnavailableError."""
        store = self._store
        if store is None or not store.readable:
            raise UnavailableError(f"there is no stored history: {self.problem or 'this daemon keeps none'}")

        def ask() -> T:
            with contextlib.closing(database.open_to_read(store.path)) as db:
                return question(db)

        try:
            return await self._reader.run(ask, PATIENCE if self.problem else _READING)
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            if type(error) is sqlite3.DatabaseError:
                self._damage = error
            raise UnavailableError(f"the history in {store.path} cannot be read: {error}") from None

    def watch(self) -> Watch:
        """The present stretch of watching, up to now."""
        watch, now = self._watch, time.time()
        return watch._replace(ended=now) if 0 <= now - watch.ended <= _BREAK else watch

    def close(self) -> None:
        """Write what is queued, unless the disk hangs."""
        with self._lock:
            self._closing = True
            self._lock.notify()
        if self._store:
            self._thread.join(PATIENCE)

    def _opened(self, sequence: int, facts: dict[str, bytes], watched_until: float) -> None:
        with self._lock:
            if self._found is None:
                self.watched_until = watched_until
            self._found, marked = sequence, _MARKED in facts
            # The file may be a new one, or one that we could not read at first.
            self._changed |= {key: text for key, text in self._facts.items() if facts.get(key) != text}
            facts = {key: text for key, text in facts.items() if key not in self._changed}
            self._facts |= facts
            if not marked:
                sealed = {key: _sealed(text) for key, text in facts.items()} | {_MARKED: b"true"}
                self._facts |= sealed
                self._changed |= sealed

    def _run(self, store: Store) -> None:
        pruned_at = -_TICK
        while True:
            closing = self._closing
            try:
                if damage := self._damage:
                    self._damage = None
                    raise damage
                db = store.connection()
                self._write(db)
                self._tried.set()
                if not closing and time.monotonic() - pruned_at >= _RETRY:
                    while writes.prune(db, time.time() - self.retention, self._size):
                        self._write(db)
                    pruned_at = time.monotonic()
            except Exception as error:
                problem = store.failed(error)
                with self._lock:
                    self._report(problem)
                    self._answer(stored=False)
                self._tried.set()
            if closing:
                store.close()
                return
            self._rest()

    def _rest(self) -> None:
        with self._lock:
            if self.problem:
                self._lock.wait_for(lambda: self._closing, _RETRY)
            else:
                self._lock.wait_for(lambda: self._closing or self._events or self._changed, _TICK)
                self._lock.wait_for(lambda: self._closing or self._events, _GATHER)

    def _write(self, db: sqlite3.Connection) -> None:
        """Commit all that is queued."""
        while True:
            with self._lock:
                events = list(islice(self._events, _AT_ONCE))
                facts, self._changed = self._changed, {}
                stretches = list(self._stretches)
            now, watch = time.time(), self._watch
            unbroken = 0 <= now - watch.ended <= _BREAK or (self.problem and now >= watch.ended)
            self._watch = watch._replace(ended=now) if unbroken else Watch(now, now, resumed=True)
            try:
                writes.write(db, events, facts, self._watch, stretches)
            except Exception:
                with self._lock:
                    self._changed = facts | self._changed
                raise
            with self._lock:
                for stretch in stretches:
                    if self._stretches and self._stretches[0] is stretch:
                        self._stretches.popleft()
                while events and self._events and self._events[0].sequence <= events[-1].sequence:
                    self._events.popleft()
                if self._events:
                    continue
                self._answer(stored=True)
                self._report("")
            if events and 0 < self._bookmarked <= events[-1].sequence:
                self._bookmarked = 0
                self._bookmark.clear()
            return

    def _answer(self, *, stored: bool) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            waiter.set_result(stored)

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            self._repeats.warn("store", f"history is not being stored, and monitoring goes on: {problem}")
        elif self.problem and not problem:
            log.info("history is being stored again")
        self.problem = problem


def _sealed(text: bytes) -> bytes:
    return msgspec.json.encode(with_sentences(_decode(text), concealed))


def _decode(text: bytes | None) -> Any:
    try:
        return text and msgspec.json.decode(text)
    except msgspec.DecodeError:
        return None
