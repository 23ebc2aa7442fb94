"""Pings every target on its interval, in ten batches a second. A timer for each would cost 50% more CPU."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from heartbeat.core.fleet.entries import WatchedTarget
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import TICK, Tuning
from heartbeat.monitor.links.context import LinkContext
from heartbeat.monitor.links.dialled import DialledLink
from heartbeat.monitor.links.session import Session
from heartbeat.system.logs import log
from heartbeat.system.loop import cancel
from heartbeat.system.resources import raise_open_file_limit
from heartbeat.system.tasks import keep_running

# A connection costs as much as ten pings. Making thousands at once would delay the pings to those that are up.
_CONNECTIONS_IN_A_BATCH = 60
_SPREAD_OVER = 1.0  # At most, unless the fleet is too large for that.
_PINGS_IN_A_BATCH = 200
_SPARE_DESCRIPTORS = 100
_RELEASE_ON_STOP = 3.0
_RELEASE_ON_DROP = 60.0


class PingLoop:
    def __init__(
        self, context: LinkContext, tuning: Callable[[str], Tuning], added: Callable[[WatchedTarget], None]
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self._context, self._tuning, self._added = context, tuning, added
        self._leaving: dict[Session, float] = {}
        self._batches: dict[int, list[Session]] = {}
        self._unconnected = context.unconnected
        self._tick = 0
        self._placed = 0
        self._task: asyncio.Task[None] | None = None
        self._stopping = False

    def watch(self, targets: Iterable[Target]) -> None:
        """Make these the targets. Sessions that stay are not disturbed."""
        if self._stopping:
            return
        wanted = {target.key: target for target in targets}
        context, now = self._context, time.monotonic()
        for key in self.sessions.keys() - wanted.keys():
            session = self.sessions.pop(key)
            context.membership.unwatch(session.watched, now)
            self._dismiss(session, _RELEASE_ON_DROP)
        for session in [session for session in self._leaving if session.watched.target.key in wanted]:
            session.conversation.armed = False  # The lease passes to its successor.
            self._end(session)
        for key, target in wanted.items():
            if key not in self.sessions:
                self._admit(target, len(wanted))
            elif self.sessions[key].watched.target != target:
                context.membership.watch(target)
        self.retune()
        if len(wanted) > context.stats.targets:
            _make_room(len(wanted))
        context.stats.targets = len(wanted)
        context.changed()
        if wanted and self._task is None:
            self._task = keep_running(self._run, "the watchdog")

    def retune(self) -> None:
        for session in self.sessions.values():
            tuning = self._tuning(session.watched.target.group)
            if tuning != session.conversation.tuning:
                sooner = tuning.interval < session.conversation.tuning.interval
                session.conversation.retune(tuning)
                if sooner:
                    self._place(session, len(self.sessions))

    async def stop(self, *, release: bool) -> None:
        """No verdict is given from here on."""
        self._stopping = True
        sessions, self.sessions = [*self.sessions.values(), *self._leaving], {}
        for session in sessions:
            session.conversation.armed = session.conversation.armed and release
            self._dismiss(session, _RELEASE_ON_STOP)
        deadline = time.monotonic() + _RELEASE_ON_STOP + len(sessions) / 1000
        while any(session.conversation.armed for session in self._leaving) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for session in list(self._leaving):
            self._end(session)
        await cancel(filter(None, [self._task, *(session.task for session in sessions)]))

    def _admit(self, target: Target, fleet: int) -> None:
        watched = self._context.membership.watch(target)
        self._added(watched)
        link = DialledLink(target, self._context.access)
        session = self.sessions[target.key] = Session(
            watched, link, self._tuning(target.group), self._context
        )
        self._unconnected[session] = None
        self._place(session, fleet)

    def _place(self, session: Session, fleet: int) -> None:
        """Give it its first turn, so that the fleet's pings are spread evenly over the batches."""
        spread = min(
            session.conversation.tuning.interval, max(_SPREAD_OVER, TICK * fleet / _PINGS_IN_A_BATCH)
        )
        self._placed += 1
        self._schedule(session, self._tick + 1 + self._placed % max(1, round(spread / TICK)))

    def _schedule(self, session: Session, due: float) -> None:
        session.due = due
        self._batches.setdefault(math.ceil(due - 1e-6), []).append(session)

    def _dismiss(self, session: Session, patience: float) -> None:
        """End a session, after up to `patience` seconds in which it may release its lease."""
        session.leave()
        self._leaving[session] = time.monotonic() + patience + len(self._leaving) / 1000
        if not session.conversation.armed:
            self._end(session)
        elif session.task is None:
            self._unconnected[session] = None

    def _end(self, session: Session) -> None:
        del self._leaving[session]
        self._unconnected.pop(session, None)
        self._context.waiting.discard(session)
        session.due = math.inf
        if session.task is not None:
            session.task.cancel()
        if session.conversation.armed and session.conversation.tuning.shutdown_timeout is not None:
            name = session.watched.target.name
            message = (
                f"could not release the dead-man timer of {name}; it will end its workers when that runs out"
            )
            self._context.repeats.warn("release", message)

    async def _run(self) -> None:
        context = self._context
        due = time.monotonic()
        while True:
            now = time.monotonic()
            context.pauses.tick(now)
            context.stats.batch_began(max(now - due, 0.0))
            context.stats.lost_seconds = context.pauses.lost
            try:
                self._batch(now)
            except Exception:
                context.repeats.warn("batch", "a fault in the watchdog, which goes on", trace=True)
            # Time that was lost is not made up for with a burst.
            due = max(due, now - TICK) + TICK
            await asyncio.sleep(max(due - time.monotonic(), 0.001))

    def _batch(self, now: float) -> None:
        self._tick = tick = self._tick + 1
        awake = self._context.pauses.awake(now)
        for session in self._batches.pop(tick, ()):
            if not tick - 1 < session.due - 1e-6 <= tick:
                continue  # It has ended, or has moved to another batch.
            self._schedule(session, session.due + max(session.conversation.tuning.interval / TICK, 1))
            if session.task is None:
                self._unconnected[session] = None
            else:
                self._guard(session.ping)
        self._connect()
        for session in list(self._context.waiting):
            self._guard(session.check, awake)
        for session in [
            s for s, deadline in self._leaving.items() if not s.conversation.armed or now > deadline
        ]:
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
            self._context.repeats.warn("session", "a fault in one session; the watchdog goes on", trace=True)


def _make_room(targets: int) -> None:
    limit = raise_open_file_limit()
    if limit < targets + _SPARE_DESCRIPTORS:
        log.warning(
            "%d targets need %d open files, but the hard limit is %d; raise it (ulimit -Hn, LimitNOFILE=) or --shard",
            targets,
            targets + _SPARE_DESCRIPTORS,
            limit,
        )
