"""Pings every target on its interval, in ten batches a second: a timer for each would cost half as much again."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from heartbeat.core.fleet.entries import WatchedTarget
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import TICK, Tuning
from heartbeat.monitor.links.session import Session, Shared
from heartbeat.system.logs import log
from heartbeat.system.loop import cancel
from heartbeat.system.resources import raise_open_file_limit

# A connection costs as much as ten pings. Making thousands at once would delay the pings to those that are up.
_CONNECTIONS_IN_A_BATCH = 60
_SPREAD_OVER = 1.0  # At most, unless the fleet is too large for that.
_PINGS_IN_A_BATCH = 200
_SPARE_DESCRIPTORS = 100
_RELEASE_ON_STOP = 3.0
_RELEASE_ON_DROP = 60.0


class PingLoop:
    def __init__(
        self, shared: Shared, tuning: Callable[[str], Tuning], added: Callable[[WatchedTarget], None]
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self._shared, self._tuning, self._added = shared, tuning, added
        self._leaving: dict[Session, float] = {}
        self._batches: dict[int, list[Session]] = {}
        self._unconnected = shared.unconnected
        self._tick = 0
        self._placed = 0
        self._task: asyncio.Task[None] | None = None
        self._stopping = False

    def watch(self, targets: Iterable[Target]) -> None:
        """Make these the targets. Sessions that stay are not disturbed."""
        if self._stopping:
            return
        wanted = {target.key: target for target in targets}
        shared, now = self._shared, time.monotonic()
        for key in self.sessions.keys() - wanted.keys():
            session = self.sessions.pop(key)
            shared.membership.unwatch(session.link, now)
            self._dismiss(session, _RELEASE_ON_DROP)
        for session in [session for session in self._leaving if session.link.target.key in wanted]:
            session.armed = False  # The lease passes to its successor.
            self._end(session)
        for key, target in wanted.items():
            if key not in self.sessions:
                self._admit(target, len(wanted))
            elif self.sessions[key].link.target != target:
                shared.membership.watch(target)
        self.retune()
        if len(wanted) > shared.stats.targets:
            _make_room(len(wanted))
        shared.stats.targets = len(wanted)
        shared.changed()
        if wanted and self._task is None:
            self._task = asyncio.create_task(self._run())

    def retune(self) -> None:
        for session in self.sessions.values():
            tuning = self._tuning(session.link.target.group)
            if tuning != session.tuning:
                sooner = tuning.interval < session.tuning.interval
                session.retune(tuning)
                if sooner:
                    self._place(session, len(self.sessions))

    async def stop(self, *, release: bool) -> None:
        """No verdict is given from here on."""
        self._stopping = True
        sessions, self.sessions = [*self.sessions.values(), *self._leaving], {}
        for session in sessions:
            session.armed = session.armed and release
            self._dismiss(session, _RELEASE_ON_STOP)
        deadline = time.monotonic() + _RELEASE_ON_STOP + len(sessions) / 1000
        while any(session.armed for session in self._leaving) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for session in list(self._leaving):
            self._end(session)
        await cancel(filter(None, [self._task, *(session.task for session in sessions)]))

    def _admit(self, target: Target, fleet: int) -> None:
        link = self._shared.membership.watch(target)
        self._added(link)
        session = self.sessions[target.key] = Session(link, self._tuning(target.group), self._shared)
        self._unconnected[session] = None
        self._place(session, fleet)

    def _place(self, session: Session, fleet: int) -> None:
        spread = min(session.tuning.interval, max(_SPREAD_OVER, TICK * fleet / _PINGS_IN_A_BATCH))
        self._placed += 1
        self._schedule(session, self._tick + 1 + self._placed % max(1, round(spread / TICK)))

    def _schedule(self, session: Session, due: float) -> None:
        session.due = due
        self._batches.setdefault(math.ceil(due - 1e-6), []).append(session)

    def _dismiss(self, session: Session, patience: float) -> None:
        session.leave()
        self._leaving[session] = time.monotonic() + patience + len(self._leaving) / 1000
        if not session.armed:
            self._end(session)
        elif session.task is None:
            self._unconnected[session] = None

    def _end(self, session: Session) -> None:
        del self._leaving[session]
        self._unconnected.pop(session, None)
        self._shared.waiting.discard(session)
        session.due = math.inf
        if session.task is not None:
            session.task.cancel()
        if session.armed and session.tuning.shutdown_timeout is not None:
            name = session.link.target.name
            message = (
                f"could not release the dead-man timer of {name}; it will end its workers when that runs out"
            )
            self._shared.repeats.warn("release", message)

    async def _run(self) -> None:
        shared = self._shared
        due = time.monotonic()
        while True:
            now = time.monotonic()
            shared.pauses.tick(now)
            shared.stats.batch_began(max(now - due, 0.0))
            shared.stats.lost_seconds = shared.pauses.lost
            try:
                self._batch(now)
            except Exception:
                shared.repeats.warn("batch", "a fault in the watchdog, which goes on", trace=True)
            # Time that was lost is not made up for with a burst.
            due = max(due, now - TICK) + TICK
            await asyncio.sleep(max(due - time.monotonic(), 0.001))

    def _batch(self, now: float) -> None:
        self._tick = tick = self._tick + 1
        awake = self._shared.pauses.awake(now)
        for session in self._batches.pop(tick, ()):
            if not tick - 1 < session.due - 1e-6 <= tick:
                continue  # It has ended, or has moved to another batch.
            self._schedule(session, session.due + max(session.tuning.interval / TICK, 1))
            if session.task is None:
                self._unconnected[session] = None
            else:
                self._guard(session.ping)
        self._connect()
        for session in list(self._shared.waiting):
            self._guard(session.check, awake)
        for session in [s for s, deadline in self._leaving.items() if not s.armed or now > deadline]:
            self._end(session)

    def _connect(self) -> None:
        room = float(_CONNECTIONS_IN_A_BATCH)
        for session in list(self._unconnected):
            if room <= 0:
                return
            del self._unconnected[session]
            if session.task is None:
                room -= 0.25 if session.is_cheap_to_try else 1
                self._guard(session.connect)

    def _guard(self, step: Callable[..., None], *arguments: float) -> None:
        try:
            step(*arguments)
        except Exception:
            self._shared.repeats.warn("session", "a fault in one session; the watchdog goes on", trace=True)


def _make_room(targets: int) -> None:
    limit = raise_open_file_limit()
    if limit < targets + _SPARE_DESCRIPTORS:
        log.warning(
            "%d targets need %d open files, but the hard limit is %d; raise it (ulimit -Hn, LimitNOFILE=) or --shard",
            targets,
            targets + _SPARE_DESCRIPTORS,
            limit,
        )
