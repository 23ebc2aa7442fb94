"""One connection to one target: finds out what it is, and then carries the pings."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from heartbeat.core import limits
from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.text import quote
from heartbeat.rpc import channels
from heartbeat.rpc.credentials import Access, Metadata
from heartbeat.v1 import heartbeat_pb2

_PING = "/heartbeat.v1.HeartbeatService/Ping"
_PING_STREAM = "/heartbeat.v1.HeartbeatService/PingStream"
_CHECK = "/grpc.health.v1.Health/Check"
_NOT_AN_ANSWER = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_SERVING = health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING).SerializeToString()


class BrokenError(Exception):
    """Why a connection is of no more use. Only words: a kept gRPC error would keep its socket open."""


class Connection:
    def __init__(self, target: Target, access: Access) -> None:
        self._target, self._access = target, access
        self._stream: Any = None
        self.channel = channels.open_aio_channel(target.address, access)
        self._check: Any = self.channel.unary_unary(_CHECK)
        self._question = health_pb2.HealthCheckRequest(service=target.service or "").SerializeToString()

    async def close(self) -> None:
        if self._stream is not None:
            self._stream.cancel()
            self._stream = None
        await self.channel.close()

    def credentials(self) -> Metadata:
        """Only for a target that has shown itself to be an agent."""
        return self._access.metadata(self._target.address)

    async def is_agent(self) -> bool:
        """Asked of every new connection, and with no token: the port may have passed to another program."""
        if self._target.service is not None:
            return False
        ping: Any = self.channel.unary_unary(_PING)
        try:
            # Empty, since an echo of our coordinator field would read as an incarnation.
            data: bytes = await ping(b"")
            return bool(heartbeat_pb2.PingResponse.FromString(data).incarnation)
        except DecodeError:
            return False
        except grpc.aio.AioRpcError as error:
            if error.code() not in _NOT_AN_ANSWER:
                return channels.is_daemon(error)
            reason = channels.explain(error.code(), error.details())
        raise BrokenError(reason)

    async def converse(
        self,
        next_request: Callable[[], Awaitable[bytes]],
        take: Callable[[bytes], Awaitable[None] | None],
    ) -> None:
        """Write each request as it comes and hand over each reply, until the stream breaks."""
        stream: Any = self.channel.stream_stream(_PING_STREAM)(metadata=self.credentials())
        self._stream = stream
        writer = asyncio.create_task(_write(stream, next_request))
        reason = "connection lost"
        try:
            while (data := await stream.read()) is not grpc.aio.EOF:
                if (rest := take(data)) is not None:
                    await rest
        except DecodeError:
            reason = "it sends replies that cannot be read"
        except grpc.aio.AioRpcError as error:
            reason = channels.explain(error.code(), error.details())
        finally:
            writer.cancel()
        raise BrokenError(reason)

    async def check(self) -> tuple[State, str]:
        """Ask grpc.health.v1."""
        service = self._target.service
        subject = f"service {quote(service)}" if service else "it"
        try:
            data = await self._check(self._question)
            if data == _SERVING:
                return State.HEALTHY, f"{subject} says SERVING"
            return _health(health_pb2.HealthCheckResponse.FromString(data).status, subject)
        except DecodeError:
            reason = "it sends replies that cannot be read"
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                return _health(health_pb2.HealthCheckResponse.SERVICE_UNKNOWN, subject)
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return (
                    State.UNHEALTHY,
                    "it answers, but has no health checks; add grpc.health.v1 to the server",
                )
            reason = channels.explain(error.code(), error.details())
        raise BrokenError(reason)


def _health(status: int, subject: str) -> tuple[State, str]:
    statuses = health_pb2.HealthCheckResponse.ServingStatus
    if status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN:
        what = 'the service ""' if subject == "it" else subject
        return State.UNHEALTHY, f"unknown service: the server does not know {what}; name one that it has"
    name = statuses.Name(status) if status in statuses.values() else "UNKNOWN"
    state = State.HEALTHY if name == "SERVING" else State.UNHEALTHY
    return state, f"{subject} says {name}"[: limits.REASON_LENGTH]


async def _write(stream: Any, next_request: Callable[[], Awaitable[bytes]]) -> None:
    try:
        while True:
            await stream.write(await next_request())
    except (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
        return  # The reader learns why.
