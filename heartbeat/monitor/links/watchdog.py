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
from heartbeat.monitor.links.link import Link
from heartbeat.monitor.links.session import Queues, Session
from heartbeat.system.loop import cancel
from heartbeat.system.resources import raise_open_file_limit
from heartbeat.system.tasks import keep_running

# A connection costs as much as ten pings. Making thousands at once would delay the pings to those that are up.
_CONNECTIONS_IN_A_BATCH = 60
_SPREAD_OVER = 1.0  # At most, unless the fleet is too large for that.
_PINGS_IN_A_BATCH = 200
_CHECKS_IN_A_BATCH, _MOST_TICKS_UNCHECKED = 500, 5
_SPARE_DESCRIPTORS = 100
_RELEASE_ON_STOP = 3.0
_RELEASE_ON_DROP = 60.0


class PingLoop:
    def __init__(
        self, context: LinkContext, tuning: Callable[[str], Tuning], added: Callable[[WatchedTarget], None]
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self._context, self.tuning_of, self._added = context, tuning, added
        self._leaving: dict[Session, float] = {}
        self._batches: dict[int, list[Session]] = {}
        self._queues = Queues()
        self._tick = 0
        self._placed = 0
        self._task: asyncio.Task[None] | None = None
        self.stopping = False

    def watch(self, targets: Iterable[Target]) -> None:
        """Make these the targets. Sessions that stay are not disturbed."""
        if self.stopping:
            return
        wanted = {target.key: target for target in targets}
        context, now = self._context, time.monotonic()
        for key in [
            key for key, s in self.sessions.items() if key not in wanted and not s.watched.target.joined
        ]:
            session = self.sessions.pop(key)
            context.membership.unwatch(session.watched, now)
            self._dismiss(session, _RELEASE_ON_DROP)
        for session in [session for session in self._leaving if session.watched.target.key in wanted]:
            session.conversation.armed = False  # The lease passes to its successor.
            self._end(session)
        for key, target in wanted.items():
            if key not in self.sessions:
                self._admit(target, self._dial, len(wanted))
            elif self.sessions[key].watched.target != target:
                context.membership.watch(target)
        self.retune()
        self._count()
        if wanted:
            self.start()

    def start(self) -> None:
        self._task = self._task or keep_running(self._run, "the watchdog")

    def admit(self, target: Target, link_to: Callable[[WatchedTarget], Link]) -> None:
        """Watch a sidecar that dials us. It stays, whatever `watch` is given, until it is dropped."""
        self._admit(target, link_to, len(self.sessions) + 1)
        self._count()

    def reconnect(self, key: str) -> None:
        """That sidecar has dialled. While we stop, that is the last chance to release its lease."""
        sessions = [self.sessions[key]] if key in self.sessions else list(self._leaving)
        for session in sessions:
            if session.watched.key == key:
                session.reconnect()

    def drop(self, key: str) -> None:
        """That sidecar has gone for good. Its workers that have ended stay listed."""
        if session := self.sessions.pop(key, None):
            self._context.membership.unwatch(session.watched, time.monotonic(), keep_ended=True)
            session.conversation.armed = False
            self._dismiss(session, 0.0)
            self._count()

    def retune(self) -> None:
        for session in self.sessions.values():
            tuning = self.tuning_of(session.watched.target.group)
            if tuning != session.conversation.tuning:
                sooner = tuning.interval < session.conversation.tuning.interval
                session.conversation.retune(tuning)
                if sooner:
                    self._place(session, len(self.sessions))

    async def stop(self, *, release: bool) -> None:
        """No verdict is given from here on."""
        self.stopping = True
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

    def _count(self) -> None:
        stats, targets = self._context.stats, len(self.sessions)
        if targets > stats.targets and (limit := raise_open_file_limit()) < targets + _SPARE_DESCRIPTORS:
            self._context.repeats.warn(
                "descriptors",
                f"{targets} targets need {targets + _SPARE_DESCRIPTORS} open files, but the hard limit is"
                f" {limit}; raise it (ulimit -Hn, LimitNOFILE=) or --shard",
            )
        stats.targets = targets
        self._context.changed()

    def _dial(self, watched: WatchedTarget) -> Link:
        return DialledLink(watched.target, self._context.access)

    def _admit(self, target: Target, link_to: Callable[[WatchedTarget], Link], fleet: int) -> None:
        watched = self._context.membership.watch(target)
        self._added(watched)
        session = self.sessions[target.key] = Session(
            watched, link_to(watched), self.tuning_of(target.group), self._context, self._queues
        )
        self._queues.unconnected[session] = None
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
            self._queues.unconnected[session] = None

    def _end(self, session: Session) -> None:
        del self._leaving[session]
        self._queues.unconnected.pop(session, None)
        self._queues.waiting.discard(session)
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
            self._schedule(session, session.due + session.conversation.tuning.ping_period / TICK)
            if session.task is not None:
                self._guard(session.ping)
            elif session.link.is_worth_trying():
                self._queues.unconnected[session] = None
        self._connect()
        # Thousands wait when the monitor is short of time, and checking them all in each batch would take more.
        if not tick % min(1 + len(self._queues.waiting) // _CHECKS_IN_A_BATCH, _MOST_TICKS_UNCHECKED):
            for session in list(self._queues.waiting):
                self._guard(session.check, awake)
        for session in [
            s for s, deadline in self._leaving.items() if not s.conversation.armed or now > deadline
        ]:
            self._end(session)

    def _connect(self) -> None:
        room = float(_CONNECTIONS_IN_A_BATCH)
        for session in list(self._queues.unconnected):
            if room <= 0:
                return
            del self._queues.unconnected[session]
            if session.task is None and session.link.is_worth_trying():
                room -= 0.25 if session.is_cheap_to_try else 1
                self._guard(session.connect)

    def _guard(self, step: Callable[..., None], *arguments: float) -> None:
        try:
            step(*arguments)
        except Exception:
            self._context.repeats.warn("session", "a fault in one session; the watchdog goes on", trace=True)
