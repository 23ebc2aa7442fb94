"""The watchdog's session with one target: one ping at a time, and a new connection whenever one breaks.

The link makes the connections, and the conversation decides what is said on them. The session times the
answers and decides when the target is suspect or unreachable. It has no timer: the watchdog gives it a turn
each interval and checks it while it waits, on a clock that stands still whenever the watchdog itself is paused.

An agent can be asked to answer one ping several times. A turn then sends nothing, and waits for the next of those
answers as if it had been asked for at the time when it is due.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from heartbeat.core.fleet.detector import Detector
from heartbeat.core.fleet.entries import WatchedTarget
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Outage
from heartbeat.core.parsing.durations import spell
from heartbeat.monitor.links.context import LinkContext
from heartbeat.monitor.links.conversation import Conversation
from heartbeat.monitor.links.link import BrokenError, Connection, Link
from heartbeat.rpc.outages import CallFailure, OutageKind
from heartbeat.system.resources import out_of_descriptors
from heartbeat.system.tasks import spawn

# The other side has said no. If it does so twice, waiting longer would tell us nothing.
_CERTAIN = {OutageKind.REFUSED, OutageKind.AUTH, OutageKind.TLS, OutageKind.NOT_GRPC, OutageKind.REPLACED}
_LIKELY_DOWN = {OutageKind.REFUSED, OutageKind.TIMED_OUT}
_SYN_LOST = 0.9  # A connect that takes so long had to repeat its SYN.
_CHECKS_BETWEEN_PROBES = 60  # After so many health checks, ask again whether it is an agent.
_BUSY = 100  # With so many sessions waiting at once, the monitor itself may be what is slow.
_MOST_BUSY_FACTOR = 12
# Pushed replies are read no faster than this, after a burst, so that one agent cannot take the whole loop.
_FREE_PUSHES = 20
_PUSH_SPACING = 0.05


class Queues:
    """The sessions that need something of the watchdog before their next turn."""

    def __init__(self) -> None:
        self.waiting: set[Session] = set()  # For an answer or a connection, so their wait must be checked.
        self.unconnected: dict[Session, None] = {}  # In line for a new connection.


class Session:
    def __init__(
        self, watched: WatchedTarget, link: Link, tuning: Tuning, context: LinkContext, queues: Queues
    ) -> None:
        self.watched, self.link, self._context, self._queues = watched, link, context, queues
        self.conversation = Conversation(watched, tuning, context, self.ping)
        self.task: asyncio.Task[None] | None = None  # While it connects or is connected.
        self.agent: Connection | None = None  # While an agent answers on it.
        self.due = 0.0  # The watchdog's tick of its next turn.
        self._detector = Detector()
        self._path_test: asyncio.Task[None] | None = None
        self._path_tested_for = 0.0  # The `_asked_at` of that ping.
        self._turn: asyncio.Future[bytes] | None = None
        self._connecting = self._shaking_hands = self._answering = False
        self._asked_at = 0.0
        self._failures = 0
        self._failing_since = 0.0
        self._last_failure: OutageKind | None = None
        self._pushes = 0
        self._repeat_due: float | None = None  # When the agent's next answer is, if it has promised one.

    @property
    def is_cheap_to_try(self) -> bool:
        return self._last_failure is OutageKind.REFUSED

    def leave(self) -> None:
        """Give no more verdicts, and release the lease."""
        self.conversation.leave()
        self.ping()

    def connect(self) -> None:
        self._ask()
        self.task = spawn(self._run(), "a session")

    def reconnect(self) -> None:
        """The link has a new connection, which replaces any that is in use."""
        if self.task is None:
            self.connect()
        elif not self._connecting:
            self._answering = False
            self.task.cancel()
            self._queues.unconnected[self] = None
        elif self in self._queues.waiting:
            self._asked_at = self._context.pauses.awake(time.monotonic())

    def ping(self) -> None:
        turn, conversation = self._turn, self.conversation
        if turn is None or turn.done() or self in self._queues.waiting:
            return
        if conversation.leaving and not conversation.armed:
            return  # Nothing is left to say.
        self._pushes = 0
        if self._repeat_due is None or conversation.has_news():
            self._ask()
            turn.set_result(conversation.request())
        elif (
            self._repeat_due - self._context.pauses.awake(time.monotonic()) < conversation.tuning.interval / 2
        ):
            # Else this turn's answer has come already.
            self._asked_at = self._repeat_due
            self._queues.waiting.add(self)

    def check(self, awake: float) -> None:
        """Judge the wait so far."""
        waited, timeout = awake - self._asked_at, self.conversation.tuning.ping_timeout
        if waited < timeout or (self._connecting and self.link.is_excused()):
            return
        if self._answering and waited >= self._detector.test_path_after(timeout):
            self._begin_path_test()
        if waited < (suspect_after := self._detector.suspect_after(timeout)):
            return
        if waited >= self._patience():
            self._give_up()
        elif self.watched.outage is None:
            self._tell(State.SUSPECT, f"no answer within {spell(suspect_after)}", waited)

    def _give_up(self) -> None:
        if self.task is not None:
            failure = self.link.no_connection if self._connecting else CallFailure.of(OutageKind.TIMED_OUT)
            self._failed(failure, "timeout")
            self.task.cancel()
            self._queues.unconnected[self] = None  # No backoff: the wait itself was long enough.

    def _begin_path_test(self) -> None:
        if self._path_tested_for != self._asked_at and len(self._queues.waiting) < _BUSY:
            self._end_path_test()
            self._path_tested_for = self._asked_at
            self._path_test = spawn(self._test_path(), "the test of a network path")

    def _end_path_test(self) -> None:
        if self._path_test is not None:
            self._path_test.cancel()
            self._path_test = None

    async def _test_path(self) -> None:
        """While an answer is late, find out whether the network is down, and reconnect as soon as it is back.

        TCP doubles the time between resends, so after an outage our ping would arrive only as much later
        again. The detector would take all that time for one round trip, and wait even longer the next time.
        """
        pauses = self._context.pauses
        began = pauses.awake(time.monotonic())
        refused = await self.link.refuses(self.conversation.tuning.ping_timeout)
        was_down = pauses.awake(time.monotonic()) - began > _SYN_LOST
        if (refused or was_down) and self in self._queues.waiting and self._asked_at == self._path_tested_for:
            self._give_up()

    def _patience(self) -> float:
        """How long to wait before the target is unreachable.

        It is doubled for a target that has never answered, since no round trip has been measured yet. It
        grows further for a handshake while many sessions wait: then every handshake is slow, and dropping
        each just before it ends would keep them all slow for good.
        """
        patience = self._detector.unreachable_after(self.conversation.tuning.ping_timeout)
        if self._shaking_hands and (self._failures or not self.watched.incarnation):
            busy = len(self._queues.waiting) / _BUSY
            return patience * min(max(busy, 1 if self._failures else 2), _MOST_BUSY_FACTOR)
        return patience if self.watched.incarnation else 2 * patience

    async def _run(self) -> None:
        try:
            while True:
                try:
                    await self._talk()
                    failure = CallFailure.of(OutageKind.LOST)
                except BrokenError as error:
                    failure = error.failure
                except DecodeError:
                    failure = CallFailure.of(OutageKind.BAD_REPLY)
                except Exception as error:
                    failure = CallFailure(OutageKind.OTHER, f"a fault in the monitor: {error!r}")
                    message = f"{self.watched.target.name}: {failure.reason}"
                    self._context.repeats.warn(type(error).__name__, message, trace=True)
                self._failed(failure, "error")
                if self._failures > 1 or self.watched.closed:
                    return
                self._ask()  # Try once more at once: that tells a dead agent from a dropped connection.
        finally:
            self._queues.waiting.discard(self)
            self.task = None

    async def _talk(self) -> None:
        """Use one connection until it breaks."""
        # After a stream breaks, the likeliest cause is an agent that died.
        likely_down = self._failures == 1 or self._last_failure in _LIKELY_DOWN
        if likely_down and await self.link.refuses(self.conversation.tuning.ping_timeout):
            raise BrokenError(CallFailure.of(OutageKind.REFUSED))
        self._connecting = True
        try:
            connection = await self.link.connect()
        finally:
            self._connecting = False
        self._shaking_hands = True
        try:
            # A channel reconnects by itself, so an agent may take a health server's place unnoticed.
            while check := await connection.health_check():
                await self._check_health(check)
            self._answering = False
            self._asked_at = self._context.pauses.awake(time.monotonic())
            opening = asyncio.get_running_loop().create_future()
            opening.set_result(self.conversation.opening())
            pending = [opening]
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

    async def _check_health(self, check: Callable[[], Awaitable[tuple[State, str]]]) -> None:
        self.conversation.expect_health()
        for _ in range(_CHECKS_BETWEEN_PROBES):
            health = await check()
            now = time.monotonic()
            self._answered(now)
            self.conversation.hear_health(health, now)
            await self._next_turn()

    def _take(self, data: bytes) -> Awaitable[None] | None:
        message, now = self.conversation.read(data), time.monotonic()
        promised = message.repeated and self._repeat_due is not None
        asked = (
            not (message.pushed or message.repeated)
            and self._repeat_due is None
            and self in self._queues.waiting
        )
        first = asked and not self._answering
        if asked:
            self._answered(now)
        elif promised:
            self._answered_again(now)
        if (asked or promised) and message.repeats_left:
            self._repeat_due = self._context.pauses.awake(now) + self.conversation.tuning.ping_period
        self.conversation.hear(message, data, now, asked=asked, first=first)
        if asked:
            return None
        self._pushes += 1
        return asyncio.sleep(_PUSH_SPACING) if self._pushes > _FREE_PUSHES else None

    def _ask(self) -> None:
        context = self._context
        self._asked_at, self._repeat_due = context.pauses.awake(time.monotonic()), None
        self._queues.waiting.add(self)
        if context.hooks and not self.conversation.leaving:
            context.hooks.ping_started(self.watched.target.name)

    def _answered(self, now: float) -> None:
        context = self._context
        self._queues.waiting.discard(self)
        seconds = context.pauses.awake(now) - self._asked_at
        context.stats.answered(seconds)
        hooks = None if self.conversation.leaving else context.hooks
        if self._answering:
            self._learn(seconds)
            # Not at the first answer: a peer that breaks every stream after one would be redialled in a loop.
            self._failures = 0
        else:
            self._answering, self._shaking_hands, self._last_failure = True, False, None
            self._failures = min(self._failures, 1)
            if hooks:
                hooks.session_started(self.watched.target.name)
        if hooks:
            hooks.ping_ended(self.watched.target.name, seconds, None)

    def _answered_again(self, now: float) -> None:
        assert self._repeat_due is not None
        late, self._repeat_due = self._context.pauses.awake(now) - self._repeat_due, None
        self._queues.waiting.discard(self)
        self._context.stats.pings["ok"] += 1
        self._learn(max(self._detector.mean + late, 0.0))

    def _learn(self, round_trip: float) -> None:
        detector, timeout = self._detector, self.conversation.tuning.ping_timeout
        believed = round_trip < timeout or self.link.tests_path
        detector.answered(round_trip if believed else min(round_trip, detector.longest_believable(timeout)))

    def _failed(self, failure: CallFailure, result: str) -> None:
        """Count a broken connection. `result` is the label of the ping in the metrics."""
        context, target = self._context, self.watched.target
        awake, asking = context.pauses.awake(time.monotonic()), self in self._queues.waiting
        self._queues.waiting.discard(self)
        waited = awake - self._asked_at if asking else 0.0
        was_answering, self._answering = self._answering, False
        if was_answering or not self._failures:
            self._failing_since = awake - waited
        self._failures += 1
        self._last_failure = failure.kind
        if self.conversation.leaving:
            if failure.kind is OutageKind.REFUSED or self.watched.closed:
                self.conversation.armed = False  # The agent has gone, and its lease with it.
            return
        if asking:
            context.stats.pings[result] += 1
        context.stats.resets += was_answering
        if context.hooks and asking:
            context.hooks.ping_ended(target.name, waited, failure.reason)
        if context.hooks and was_answering:
            context.hooks.session_reset(target.name, failure.reason)
        if not self.link.is_excused():
            self._judge(failure, awake - self._failing_since, waited)

    def _judge(self, failure: CallFailure, failing_for: float, waited: float) -> None:
        """One failure makes the target suspect. It is unreachable once that is certain, or has lasted."""
        watched, (kind, reason) = self.watched, failure
        certain = self._failures > 1 and kind in _CERTAIN
        if certain and kind is not OutageKind.REFUSED:
            watched.closed = False  # Something new listens there.
        confirmed = certain or watched.closed or failing_for >= self._patience()
        if not certain and out_of_descriptors():
            kind, confirmed = OutageKind.NO_DESCRIPTORS, False
            reason = "the monitor is out of file descriptors; raise its limit (ulimit -n)"
        if not watched.closed:
            self._context.repeats.warn(kind, f"{watched.target.name}: {reason}")
        self._tell(State.SUSPECT, reason, waited)
        if confirmed:
            reason = f"its agent was stopped: {reason}" if watched.closed else reason
            self._tell(State.UNREACHABLE, reason, waited)

    def _tell(self, state: State, reason: str, waited: float) -> None:
        now, watched = time.monotonic(), self.watched
        outage = Outage(state, f"{watched.target.name}: {reason}", now - waited)
        if not self.conversation.leaving and self._context.membership.missed(watched, outage, now):
            self._context.changed()
