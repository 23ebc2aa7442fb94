"""Ping and PingStream. The service knows only a `Subject`, so simulated agents can use it too."""

import asyncio
import contextlib
import math
import os
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol

import grpc

from heartbeat.core import limits
from heartbeat.core.errors import RefusedError, UsageError
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import FAILING
from heartbeat.core.model.tuning import TICK
from heartbeat.core.model.view import Event, Kind
from heartbeat.core.progress.calm import is_urgent
from heartbeat.rpc import privacy
from heartbeat.rpc.codec import encode
from heartbeat.rpc.credentials import MEND
from heartbeat.rpc.server import Caller, StatusError
from heartbeat.system.tasks import spawn
from heartbeat.v1 import heartbeat_pb2 as pb
from heartbeat.v1 import report_pb2

STREAMS = 64
QUEUED_PUSHES = 32
LOG_LINES = 32
REPEATS = 16
_NOTHING_NEW = pb.PingRequest()
_INFO, _WARNING, _ERROR = 20, 30, 40

Write = Callable[[pb.PingStreamResponse], Awaitable[None]]


class Subject(Protocol):
    """What is pinged."""

    def hear(self, request: pb.PingRequest, authorized: bool) -> None:
        """A valid ping has come, and is about to be answered."""

    def hang_up(self, coordinator: str) -> None:
        """The stream of a coordinator with credentials has ended."""

    def view(self) -> tuple[Sequence[Report], int, pb.HealthStatus.ValueType]:
        """The reports, their revision, and the health of the whole."""


class _Stream:
    def __init__(self, write: Write, authorized: bool) -> None:
        self.write, self.authorized = write, authorized
        self.coordinator: str | None = None
        self.marks_private = False
        self.opened_at = time.monotonic()
        self.logged = 0  # The number of the last log line that it was sent.
        self.turn = asyncio.Lock()  # Writes take turns, in order.
        self.pushes: deque[pb.PingResponse] = deque(maxlen=QUEUED_PUSHES)
        self.pusher: asyncio.Task[None] | None = None
        # For the next of the further answers to its last ping.
        self.repeater: asyncio.TimerHandle | None = None

    def stop_repeating(self) -> None:
        if self.repeater:
            self.repeater.cancel()
            self.repeater = None


class PingService:
    """Call `publish` whenever the subject may have changed. No ping is answered before the first call."""

    def __init__(
        self,
        subject: Subject,
        hostname: str = "",
        token_missing_at: Callable[[], float] = lambda: -math.inf,
    ) -> None:
        self._token_missing_at = token_missing_at
        self._subject = subject
        self._hostname = hostname or socket.gethostname()
        self._incarnation = os.urandom(8).hex()
        self._ready = asyncio.Event()
        self._revision, self._health = -1, pb.HEALTH_STATUS_OK
        self._reports: Sequence[Report] = ()  # Of that revision.
        self._closing = False
        self._streams: set[_Stream] = set()
        self._listening: set[_Stream] = set()  # Those that have had their first answer.
        self._log: deque[pb.LogEvent] = deque(maxlen=LOG_LINES)
        self._logged = 0

    @property
    def watched(self) -> bool:
        """Whether any monitor would hear of a change."""
        return bool(self._listening)

    def publish(self) -> None:
        self._ready.set()
        reports, revision, health = self._subject.view()
        urgent, self._health = health != self._health, health  # A trouble can be confirmed by time alone.
        if revision != self._revision:
            before, self._reports, self._revision = self._reports, reports, revision
            urgent = urgent or is_urgent(before, reports)
        if urgent:
            self._push()

    def log(self, events: Sequence[Event]) -> None:
        for event in events[-LOG_LINES:]:
            self._log.append(_log_line(event))
            self._logged += 1

    async def close(self, timeout: float) -> None:
        """Deliver the last states to every open stream."""
        self._closing = True
        self._push()
        if pushers := [stream.pusher for stream in self._listening if stream.pusher]:
            await asyncio.wait(pushers, timeout=timeout)

    async def Ping(self, request: pb.PingRequest, caller: Caller) -> pb.PingResponse:
        await self._hear(request, caller.authorized)
        reply = self._reply()
        reply.authorized = caller.authorized
        reply.worker_log.extend(self._log)
        return reply

    async def PingStream(self, requests: AsyncIterator[pb.PingStreamRequest], caller: Caller) -> None:
        await self.answer((request.ping async for request in requests), caller.write, caller.authorized)

    async def answer(self, pings: AsyncIterator[pb.PingRequest], write: Write, authorized: bool) -> None:
        """Serve one stream of pings until it ends, whichever side made its connection."""
        if len(self._streams) >= STREAMS:
            message = f"the agent serves {STREAMS} streams already, which is the limit"
            raise StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        stream = _Stream(write, authorized)
        self._streams.add(stream)
        try:
            async for ping in pings:
                self._check_token_was_there(stream)
                await self._hear(ping, stream.authorized)
                stream.coordinator, stream.marks_private = ping.coordinator, ping.marks_private
                self._plan_repeat(stream, ping.repeats, ping.repeat_seconds)
                await self._answer_on(stream, pb.PingStreamResponse(repeats_left=ping.repeats))
        finally:
            stream.stop_repeating()
            self._streams.discard(stream)
            self._listening.discard(stream)
            stream.pushes.clear()
            if authorized and (coordinator := stream.coordinator) is not None:
                if not any(other.coordinator == coordinator for other in self._streams):
                    self._subject.hang_up(coordinator)

    async def _answer_on(self, stream: _Stream, response: pb.PingStreamResponse) -> None:
        async with stream.turn:
            await self._flush(stream)  # An answer must not overtake an older revision.
            if stream in self._streams:
                self._listening.add(stream)
                await self._write(stream, response, self._reply())

    def _plan_repeat(self, stream: _Stream, left: int, seconds: float) -> None:
        def repeat() -> None:
            self._plan_repeat(stream, left - 1, seconds)
            spawn(answer_again(), "a repeated answer")

        async def answer_again() -> None:
            self._subject.hear(_NOTHING_NEW, authorized=False)
            with contextlib.suppress(Exception):  # As in `_deliver`.
                await self._answer_on(stream, pb.PingStreamResponse(repeated=True, repeats_left=left - 1))

        stream.stop_repeating()
        if left:
            stream.repeater = asyncio.get_running_loop().call_later(seconds, repeat)

    def _check_token_was_there(self, stream: _Stream) -> None:
        """A stream shows its credentials only once. One that found no token file must dial again."""
        if not stream.authorized and stream.opened_at < self._token_missing_at() + 1 < time.monotonic():
            raise StatusError(grpc.StatusCode.UNAVAILABLE, "the agent's token file is back; connect again")

    async def _hear(self, request: pb.PingRequest, authorized: bool) -> None:
        _check(request, authorized)
        if not request.marks_private:
            privacy.seal(request.advice)
        await self._ready.wait()
        self._subject.hear(request, authorized)

    def _reply(self) -> pb.PingResponse:
        reports, revision, health = self._subject.view()
        return pb.PingResponse(
            health_status=pb.HEALTH_STATUS_SHUTTING_DOWN if self._closing else health,
            hostname=self._hostname,
            incarnation=self._incarnation,
            revision=revision,
            workers=[encode(report, report_pb2.Report) for report in reports],
            closing=self._closing,
        )

    def _push(self) -> None:
        if self._listening:
            reply = self._reply()
            for stream in self._listening:
                stream.pushes.append(reply)  # A slow reader loses the oldest; each reply is complete.
                if stream.pusher is None or stream.pusher.done():
                    stream.pusher = spawn(self._deliver(stream), "a push to a monitor")

    async def _deliver(self, stream: _Stream) -> None:
        # gRPC raises errors of several unexported kinds at a caller that has gone. Its reader ends the stream.
        with contextlib.suppress(Exception):
            async with stream.turn:
                await self._flush(stream)

    async def _flush(self, stream: _Stream) -> None:
        while stream.pushes:
            await self._write(stream, pb.PingStreamResponse(pushed=True), stream.pushes.popleft())

    async def _write(self, stream: _Stream, response: pb.PingStreamResponse, reply: pb.PingResponse) -> None:
        response.reply.CopyFrom(reply)
        response.reply.authorized, response.reply.marks_private = stream.authorized, stream.marks_private
        if unsent := self._logged - stream.logged:
            response.reply.worker_log.extend(list(self._log)[-unsent:])
            stream.logged = self._logged
        if not (stream.authorized and stream.marks_private):
            privacy.show(response, owner=stream.authorized)
        await stream.write(response)


def _check(request: pb.PingRequest, authorized: bool) -> None:
    if request.shutdown_mode not in pb.ShutdownMode.values():
        raise UsageError(f"{request.shutdown_mode} is not a shutdown_mode")
    if not -1 <= request.watchdog_config.timeout_ms <= limits.LONGEST_DURATION * 1000:
        raise UsageError(f"timeout_ms must be from 0 to {limits.LONGEST_DURATION * 1000:.0f}, or -1 for none")
    if not 0 <= request.exit_code.exit_code <= 255:
        raise UsageError("exit_code must be from 0 to 255")
    if len(request.coordinator) > limits.NAME_LENGTH:
        raise UsageError(f"coordinator is longer than {limits.NAME_LENGTH} characters")
    if not 0 <= request.advice.valid_seconds <= limits.LONGEST_DURATION:
        raise UsageError(f"advice.valid_seconds must be from 0 to {limits.LONGEST_DURATION:.0f}")
    if request.repeats and not (
        request.repeats <= REPEATS and TICK <= request.repeat_seconds <= limits.LONGEST_DURATION
    ):
        raise UsageError(
            f"repeats must be at most {REPEATS}, with repeat_seconds from {TICK} to {limits.LONGEST_DURATION:.0f}"
        )
    guarded = ("watchdog_config", "exit_code", "advice")
    if not authorized and (request.shutdown_mode or any(map(request.HasField, guarded))):  # type: ignore[arg-type]
        raise RefusedError(f"shutdown fields and advice in a ping need credentials; {MEND}")


def _log_line(event: Event) -> pb.LogEvent:
    level = (
        _ERROR if event.state in FAILING else _WARNING if event.kind is Kind.ACTION or event.flags else _INFO
    )
    subject = event.worker or event.group
    if subject and event.state and event.kind is not Kind.GONE:
        subject += f" is {event.state}"
    message = ": ".join(filter(None, (subject, event.reason)))
    return pb.LogEvent(wall_time=event.time, log_message=pb.LogMessage(level=level, message=message))
