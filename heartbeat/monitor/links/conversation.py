"""What a monitor and one target say to each other: the lease and the verdicts go out, reports come in."""

import asyncio
import functools
import re
from collections.abc import Callable

from msgspec.structs import replace

from heartbeat.core import limits
from heartbeat.core.fleet.advice import advice_for
from heartbeat.core.fleet.entries import Sample, WatchedTarget
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.core.privacy import sealed
from heartbeat.core.text import printable
from heartbeat.monitor.links.context import LinkContext
from heartbeat.monitor.links.link import BrokenError
from heartbeat.rpc.codec import encode
from heartbeat.rpc.outages import CallFailure, OutageKind
from heartbeat.rpc.reports import Envelope, read_streamed
from heartbeat.v1 import heartbeat_pb2 as pb

_ADVICE_OUTLASTS = 3  # Pings, each with its timeout.
# Writing a ping costs as much as reading its answer, so one with nothing to say asks for several.
_REPEATS = 4


class Conversation:
    """It outlasts connections, as the lease does. `ping` asks the session to send a ping now."""

    def __init__(
        self, watched: WatchedTarget, tuning: Tuning, context: LinkContext, ping: Callable[[], None]
    ) -> None:
        self.tuning = tuning
        self.leaving = False  # The target is no longer watched. All that is left is to release the lease.
        # Whether the agent may hold a lease of ours. One may be left from before our own restart, so this
        # is true until the agent has answered a release.
        self.armed = True
        self._watched, self._context, self._ping = watched, context, ping
        self._request: bytes | None = None  # Most pings are the same as the last.
        self._advice: list[GroupAdvice] = []
        self._has_news = False
        self._releases = False  # That request releases the lease.
        self._authorized: bool | None = None  # Unknown until an agent has answered.
        self._health: tuple[State, str] | None = None
        self._health_reports: dict[str, Report] = {}

    def retune(self, tuning: Tuning) -> None:
        self.tuning, self._request, self._has_news = tuning, None, True

    def leave(self) -> None:
        self.leaving, self._request, self._has_news = True, None, True
        may_hold = self.tuning.shutdown_timeout is not None if self._authorized is None else self._authorized
        self.armed = self.armed and may_hold

    def opening(self) -> bytes:
        """The first ping on a connection. It needs no credentials; the answer says whether ours are good."""
        self._request, self._releases = None, False
        return _serialize(self._plain_ping())

    def has_news(self) -> bool:
        """Whether the next ping would say more than the last, apart from the ages and counts in a summary."""
        self._refresh_advice()
        return self._has_news

    def request(self) -> bytes:
        self._refresh_advice()
        if self._request is None:
            ping = self._compose()
            # A lease lives on pings, and hooks are told of each.
            if not (ping.shutdown_mode or self.leaving or self._context.hooks):
                ping.repeats, ping.repeat_seconds = _REPEATS, self.tuning.ping_period
                if ping.HasField("advice"):
                    ping.advice.valid_seconds += ping.repeats * ping.repeat_seconds
            self._request = _serialize(ping)
        self._has_news = False
        return self._request

    def read(self, data: bytes) -> pb.PingStreamResponse:
        """A reply without its workers, which are parsed only when someone looks at them."""
        message = Envelope.FromString(data)
        reply = message.reply
        if not (incarnation := reply.incarnation):
            raise BrokenError(CallFailure(OutageKind.BAD_REPLY, "it sends replies that are not an agent's"))
        if (incarnation, reply.revision) != (self._watched.incarnation, self._watched.revision):
            # Parse it all, so that a damaged list raises here and does not read as workers that are gone.
            pb.PingStreamResponse.FromString(data)
        return message

    def hear(
        self, message: pb.PingStreamResponse, data: bytes, now: float, *, asked: bool, first: bool
    ) -> None:
        """`asked`: it answers our last ping. `first`: it is the first answer on its connection."""
        reply = message.reply
        if asked and self._releases:
            self.armed, self._releases, self._request = False, False, None
        if first:
            self._greet(reply)
        sample = Sample(now, data, read_streamed if reply.marks_private else _read_unmarked)
        # True for a push, and False for an answer. None for the first reply, which must be read at once.
        pushed = None if first else not (asked or message.repeated)
        self._record(reply.incarnation, reply.revision, sample, reply.closing, pushed)
        if asked and self.leaving and self.armed:
            self._ping()

    def expect_health(self) -> None:
        """A plain gRPC server answers at the target's address."""
        watched, self.armed, self._health = self._watched, False, None
        if any(entry.report.incarnation != watched.own_incarnation for entry in watched.living()):
            # An agent was here, and this server's health says nothing of its workers, which may well live.
            raise BrokenError(CallFailure.of(OutageKind.REPLACED))

    def hear_health(self, health: tuple[State, str], now: float) -> None:
        watched = self._watched
        own, revision = watched.own_incarnation, watched.revision
        if health != self._health or revision < 0:  # Negative after the target's labels have changed.
            self._health, self._health_reports = health, {own: watched.own_report(*health)}
            revision += 1
        self._record(own, revision, Sample(now, self._health_reports), False)

    def _refresh_advice(self) -> None:
        if self._watched.advice_is_stale:
            advice = advice_for(self._watched, self._context.membership.roster.groups)
            self._has_news |= list(map(_gist, advice)) != list(map(_gist, self._advice))
            self._advice, self._request = advice, None

    def _greet(self, reply: pb.PingResponse) -> None:
        watched, arms = self._watched, self.tuning.shutdown_timeout is not None
        watched.host = printable(reply.hostname, limits.NAME_LENGTH) or watched.target.host
        self._authorized = reply.authorized
        self.armed = self.armed and reply.authorized
        if reply.authorized:
            if arms:
                asyncio.get_running_loop().call_soon(self._ping)  # Arm it now, not an interval later.
        elif arms or self._context.access.given:
            lost = "verdicts and the dead-man timer" if arms else "verdicts"
            self._context.repeats.warn(
                "unauthorized",
                f"{watched.target.name} does not accept our credentials, so it gets no {lost};"
                " give both one --token-file",
            )

    def _record(
        self, incarnation: str, revision: int, sample: Sample, closing: bool, pushed: bool | None = None
    ) -> None:
        context = self._context
        if not self.leaving and context.membership.heard(
            self._watched, incarnation, revision, sample, closing=closing, pushed=pushed
        ):
            context.changed()

    def _plain_ping(self) -> pb.PingRequest:
        return pb.PingRequest(coordinator=self._context.coordinator, marks_private=True)

    def _compose(self) -> pb.PingRequest:
        """Every ping carries the lease, so an agent that restarts is armed again by the next one."""
        tuning, ping = self.tuning, self._plain_ping()
        if not self._authorized:
            return ping
        if not self.leaving and not self._watched.is_twin:
            ping.advice.valid_seconds = _ADVICE_OUTLASTS * (tuning.interval + tuning.ping_timeout)
            ping.advice.groups.extend(encode(group, pb.GroupAdvice) for group in self._advice)
        lease = None if self.leaving else tuning.shutdown_timeout
        self._releases = self.armed and lease is None
        if lease is not None:
            self.armed = True
            ping.shutdown_mode = pb.SHUTDOWN_MODE_WAIT_FOR_COORDINATOR
            ping.watchdog_config.timeout_ms = round(lease * 1000)
            if tuning.exit_code is not None:
                ping.exit_code.exit_code = tuning.exit_code
        elif self._releases:
            ping.shutdown_mode = pb.SHUTDOWN_MODE_NOT_CONFIGURED
            ping.watchdog_config.timeout_ms = -1
        return ping


def _gist(advice: GroupAdvice) -> GroupAdvice:
    return replace(advice, summary=_without_numbers(advice.summary))


@functools.lru_cache(maxsize=64)
def _without_numbers(summary: str) -> str:
    return re.sub(r"[0-9.]+", "", summary)


def _read_unmarked(data: bytes) -> dict[str, Report]:
    """The workers of an agent that does not tell which parts of its sentences are private."""
    return {incarnation: sealed(report) for incarnation, report in read_streamed(data).items()}


def _serialize(ping: pb.PingRequest) -> bytes:
    return pb.PingStreamRequest(ping=ping).SerializeToString()
