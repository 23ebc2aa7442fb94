"""The watchdog's dealings with one target: one ping at a time, and a new connection whenever one breaks.

A session has no timer. The watchdog gives it a turn each interval and checks it while it waits for an answer,
on a clock that stands still whenever the watchdog itself is paused.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from heartbeat.core import limits
from heartbeat.core.fleet.detector import Detector
from heartbeat.core.fleet.entries import Sample, WatchedTarget
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Outage
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.text import printable
from heartbeat.monitor.links import requests
from heartbeat.monitor.links.connection import BrokenError, Connection
from heartbeat.monitor.links.port_check import still_refuses
from heartbeat.monitor.stats import Stats
from heartbeat.rpc import channels
from heartbeat.rpc.credentials import Access
from heartbeat.rpc.reports import Envelope, read_streamed
from heartbeat.system.logs import Repeats
from heartbeat.system.resources import out_of_descriptors
from heartbeat.v1 import heartbeat_pb2

_OUSTED = "another program answers in place of its agent"
# The other side said no, twice: waiting longer would tell us nothing.
_CERTAIN = (channels.REFUSED, "auth", "TLS", "not a gRPC server", _OUSTED)
_KNOCK_AFTER = (channels.REFUSED, channels.TIMED_OUT)
_SYN_LOST = 0.9  # A connect that takes so long was repeated.
_CHECKS_BETWEEN_PROBES = 60
_CROWD = 100  # Sessions that wait at once.
_CROWDED = 12  # The most that a crowd multiplies the patience with a handshake.
# Unasked replies are read no faster than this, after a burst, so that one agent cannot take the whole loop.
_FREE_PUSHES = 20
_PUSH_SPACING = 0.05


class Hooks:
    """Called on the watchdog's loop, so they must return at once."""

    def session_started(self, target: Target) -> None: ...
    def session_reset(self, target: Target, reason: str) -> None: ...
    def ping_started(self, target: Target) -> None: ...
    def ping_ended(self, target: Target, seconds: float, error: str | None) -> None: ...


@dataclass(kw_only=True)
class Shared:
    """What all the sessions of one watchdog have in common."""

    membership: Membership
    changed: Callable[[], None]
    access: Access
    coordinator: str
    stats: Stats
    pauses: Pauses
    hooks: Hooks | None
    waiting: set["Session"] = field(default_factory=set)
    unconnected: dict["Session", None] = field(default_factory=dict)  # In line for a new connection.
    repeats: Repeats = field(default_factory=Repeats)


class Session:
    def __init__(self, link: WatchedTarget, tuning: Tuning, shared: Shared) -> None:
        self.link, self.tuning, self._shared = link, tuning, shared
        self.task: asyncio.Task[None] | None = None
        self.agent: Connection | None = None  # While an agent answers on it.
        self.due = 0.0  # The watchdog's: when its next turn is.
        self.leaving = False  # It gives no more verdicts, and lives on only to release its lease.
        # A lease from before our own restart may be out, so this is true until an agent has been told otherwise.
        self.armed = True
        self._detector = Detector()
        self._path_test: asyncio.Task[None] | None = None
        self._path_tested_for = 0.0  # The `_asked_at` of that ping.
        self._turn: asyncio.Future[bytes] | None = None
        self._request: bytes | None = None
        self._releases = False
        self._authorized: bool | None = None  # Unknown until an agent has answered.
        self._shaking_hands = self._answering = False
        self._asked_at = 0.0
        self._failures = 0
        self._failing_since = 0.0
        self._reason = ""
        self._pushes = 0

    @property
    def is_cheap_to_try(self) -> bool:
        return self._reason == channels.REFUSED

    def retune(self, tuning: Tuning) -> None:
        self.tuning, self._request = tuning, None

    def leave(self) -> None:
        self.leaving, self._request = True, None
        may_hold = self.tuning.shutdown_timeout is not None if self._authorized is None else self._authorized
        self.armed = self.armed and may_hold
        if self.armed:
            self.ping()

    def connect(self) -> None:
        self._ask()
        self.task = asyncio.create_task(self._run())

    def ping(self) -> None:
        turn = self._turn
        if turn is None or turn.done() or self in self._shared.waiting:
            return
        if self.leaving and not self.armed:
            return  # Any further ping would carry the lease, and take it again.
        self._ask()
        self._pushes = 0
        if self._request is None or self.link.advice_is_stale:
            self._request = self._compose()
        turn.set_result(self._request)

    def check(self, awake: float) -> None:
        """Judge the wait so far."""
        waited, timeout = awake - self._asked_at, self.tuning.ping_timeout
        if waited < timeout:
            return
        if self._answering and waited >= self._detector.test_path_after(timeout):
            self._begin_path_test()
        if waited < self._detector.suspect_after(timeout):
            return
        if waited < self._patience():
            if self.link.outage is None:
                self._tell(
                    State.SUSPECT, f"no answer within {spell(self._detector.suspect_after(timeout))}", waited
                )
        else:
            self._give_up()

    def _give_up(self) -> None:
        if self.task is not None:
            self._failed(channels.TIMED_OUT, "timeout")
            self.task.cancel()
            self._shared.unconnected[self] = None  # It has had its rest while it waited.

    def _begin_path_test(self) -> None:
        if self._path_tested_for != self._asked_at and len(self._shared.waiting) < _CROWD:
            self._end_path_test()
            self._path_tested_for = self._asked_at
            self._path_test = asyncio.create_task(self._test_path())

    def _end_path_test(self) -> None:
        if self._path_test is not None:
            self._path_test.cancel()
            self._path_test = None

    async def _test_path(self) -> None:
        """Start afresh if the path was down and is back. TCP would resend our ping only as late again as the
        outage was long, and the detector would take all that time for a round trip and wait longer still."""
        pauses = self._shared.pauses
        began = pauses.awake(time.monotonic())
        refused = await still_refuses(self.link.target.address, self.tuning.ping_timeout)
        was_down = pauses.awake(time.monotonic()) - began > _SYN_LOST
        if (refused or was_down) and self in self._shared.waiting and self._asked_at == self._path_tested_for:
            self._give_up()

    def _patience(self) -> float:
        """With no round trip measured yet, it allows for a slow link and a lost handshake."""
        patience = self._detector.unreachable_after(self.tuning.ping_timeout)
        if self._shaking_hands and (self._failures or not self.link.incarnation):
            # In a crowd every handshake is slow, and dropping each just before it ends would keep it so for good.
            return patience * min(
                max(len(self._shared.waiting) / _CROWD, 1 if self._failures else 2), _CROWDED
            )
        return patience if self.link.incarnation else 2 * patience

    async def _run(self) -> None:
        try:
            while True:
                try:
                    await self._talk()
                except BrokenError as error:
                    reason = str(error)
                except Exception as error:
                    reason = f"a fault in the monitor: {error!r}"
                    self._shared.repeats.warn(
                        type(error).__name__, f"{self.link.target.name}: {reason}", trace=True
                    )
                self._failed(reason, "error")
                if self._failures > 1 or self.link.closed:
                    return
                self._ask()  # Try once more at once: that tells a dead agent from a dropped connection.
        finally:
            self._shared.waiting.discard(self)
            self.task = None

    async def _talk(self) -> None:
        target, shared = self.link.target, self._shared
        # After a stream breaks, the likeliest cause is an agent that died.
        knocks = self._failures == 1 or self._reason in _KNOCK_AFTER
        if knocks and await still_refuses(target.address, self.tuning.ping_timeout):
            raise BrokenError(channels.REFUSED)
        connection = Connection(target, shared.access)
        self._shaking_hands = True
        try:
            # A channel reconnects by itself, so an agent may take a health server's place unnoticed.
            while not await connection.is_agent():
                await self._check_health(connection)
            self._answering = False
            self._asked_at = shared.pauses.awake(time.monotonic())
            self._request, self._releases = None, False
            first = asyncio.get_running_loop().create_future()
            first.set_result(requests.plain(shared.coordinator))
            pending = [first]
            self.agent = connection
            await connection.converse(lambda: pending.pop() if pending else self._next_turn(), self._take)
        finally:
            self.agent = self._turn = None
            self._shaking_hands = False
            self._end_path_test()
            await connection.close()

    def _next_turn(self) -> asyncio.Future[bytes]:
        self._turn = asyncio.get_running_loop().create_future()
        return self._turn

    async def _check_health(self, connection: Connection) -> None:
        link, self.armed = self.link, False
        if any(not entry.ended for known, entry in link.entries.items() if known != link.own_incarnation):
            raise BrokenError(_OUSTED)  # Its answer says nothing of those workers, which may well live.
        known, reports, revision = None, {}, link.revision
        for _ in range(_CHECKS_BETWEEN_PROBES):
            health = await connection.check()
            now = time.monotonic()
            self._answered(now)
            if health != known:
                known, revision, own = health, revision + 1, link.own_incarnation
                name, group = link.target.name, link.target.group or "default"
                reports = {
                    own: Report(name=name, group=group, incarnation=own, state=health[0], reason=health[1])
                }
            self._hear(link.own_incarnation, revision, Sample(now, reports), False)
            await self._next_turn()
            if link.revision < 0:  # The target's labels changed.
                known = None

    def _take(self, data: bytes) -> Awaitable[None] | None:
        message = Envelope.FromString(data)
        now, reply = time.monotonic(), message.reply
        if not (incarnation := reply.incarnation):
            raise BrokenError("it sends replies that are not an agent's")
        if (incarnation, reply.revision) != (self.link.incarnation, self.link.revision):
            # Damage must not read as workers that are gone.
            heartbeat_pb2.PingStreamResponse.FromString(data)
        asked = not message.pushed and self in self._shared.waiting
        if asked:
            if self._releases:
                self.armed, self._releases, self._request = False, False, None
            greeting = not self._answering
            self._answered(now)
            if greeting:
                self._greet(reply)
        self._hear(incarnation, reply.revision, Sample(now, data, read_streamed), reply.closing)
        if asked:
            if self.leaving and self.armed:
                self.ping()
            return None
        self._pushes += 1
        return asyncio.sleep(_PUSH_SPACING) if self._pushes > _FREE_PUSHES else None

    def _greet(self, reply: heartbeat_pb2.PingResponse) -> None:
        link, name = self.link, self.link.target.name
        link.host = printable(reply.hostname, limits.NAME_LENGTH) or link.target.host
        self._authorized = reply.authorized
        self.armed = self.armed and reply.authorized
        if reply.authorized:
            if self.tuning.shutdown_timeout is not None:
                asyncio.get_running_loop().call_soon(self.ping)  # Arm it now, not an interval later.
        elif self.tuning.shutdown_timeout is not None or self._shared.access.given:
            lost = "verdicts and the dead-man timer" if self.tuning.shutdown_timeout else "verdicts"
            message = (
                f"{name} does not accept our credentials, so it gets no {lost}; give both one --token-file"
            )
            self._shared.repeats.warn("unauthorized", message)

    def _hear(self, incarnation: str, revision: int, sample: Sample, closing: bool) -> None:
        shared = self._shared
        if not self.leaving and shared.membership.heard(
            self.link, incarnation, revision, sample, closing=closing
        ):
            shared.changed()

    def _compose(self) -> bytes:
        shared = self._shared
        advice = shared.membership.board.advice(self.link)
        if not self._authorized:
            return requests.plain(shared.coordinator)
        arms = self.tuning.shutdown_timeout is not None and not self.leaving
        self.armed, self._releases = self.armed or arms, self.armed and not arms
        advises = not self.leaving and not self.link.is_twin
        return requests.full(
            shared.coordinator, self.tuning, advice if advises else None, release=self._releases
        )

    def _ask(self) -> None:
        shared = self._shared
        self._asked_at = shared.pauses.awake(time.monotonic())
        shared.waiting.add(self)
        if shared.hooks and not self.leaving:
            shared.hooks.ping_started(self.link.target)

    def _answered(self, now: float) -> None:
        shared = self._shared
        shared.waiting.discard(self)
        seconds = shared.pauses.awake(now) - self._asked_at
        shared.stats.answered(seconds)
        hooks = None if self.leaving else shared.hooks
        if self._answering:
            self._detector.answered(seconds)
            # Only now: a peer that breaks every stream after one answer must not be redialled without rest.
            self._failures = 0
        else:
            self._answering, self._shaking_hands, self._reason = True, False, ""
            self._failures = min(self._failures, 1)
            if hooks:
                hooks.session_started(self.link.target)
        if hooks:
            hooks.ping_ended(self.link.target, seconds, None)

    def _failed(self, reason: str, result: str) -> None:
        shared, link = self._shared, self.link
        awake, asking = shared.pauses.awake(time.monotonic()), self in shared.waiting
        shared.waiting.discard(self)
        waited = awake - self._asked_at if asking else 0.0
        was_answering, self._answering = self._answering, False
        if was_answering or not self._failures:
            self._failing_since = awake - waited
        self._failures += 1
        self._reason = reason
        if self.leaving:
            self.armed = self.armed and reason != channels.REFUSED and not link.closed
            return
        if asking:
            shared.stats.pings[result] += 1
        shared.stats.resets += was_answering
        if shared.hooks and asking:
            shared.hooks.ping_ended(link.target, waited, reason)
        if shared.hooks and was_answering:
            shared.hooks.session_reset(link.target, reason)
        certain = self._failures > 1 and reason.startswith(_CERTAIN)
        if certain and reason != channels.REFUSED:
            link.closed = False  # Something new listens there.
        confirmed = certain or link.closed or awake - self._failing_since >= self._patience()
        if not certain and out_of_descriptors():
            reason, confirmed = "the monitor is out of file descriptors; raise its limit (ulimit -n)", False
        if not link.closed:
            shared.repeats.warn(reason.partition(":")[0], f"{link.target.name}: {reason}")
        self._tell(State.SUSPECT, reason, waited)
        if confirmed:
            self._tell(
                State.UNREACHABLE, f"its agent was stopped: {reason}" if link.closed else reason, waited
            )

    def _tell(self, state: State, reason: str, waited: float) -> None:
        now, link = time.monotonic(), self.link
        outage = Outage(state, f"{link.target.name}: {reason}", now - waited)
        if not self.leaving and self._shared.membership.missed(link, outage, now):
            self._shared.changed()
