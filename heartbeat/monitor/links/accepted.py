"""The link to a sidecar that dials the monitor."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from heartbeat.core import limits
from heartbeat.core.errors import UnavailableError
from heartbeat.core.fleet.entries import WatchedTarget
from heartbeat.core.model.states import State
from heartbeat.core.text import printable
from heartbeat.monitor.links.link import BrokenError, Connection, Link, NextRequest, TakeReply
from heartbeat.rpc.outages import CallFailure, OutageKind
from heartbeat.system.tasks import spawn
from heartbeat.v1 import join_pb2

# A result is alone in its message, so the first byte tells it from a reply without any parsing.
_RESULT_TAG = join_pb2.JoinRequest(result=join_pb2.CallResult()).SerializeToString()[:1]


class AcceptedConnection(Connection):
    """The monitor's end of a Join stream, after the handshake. The call's handler waits for `closed`."""

    def __init__(self, context: Any, name: str) -> None:
        self.closed = asyncio.Event()
        self._context, self._name = context, name
        self._turn = asyncio.Lock()  # gRPC takes one write at a time.
        self._ids = itertools.count(1)
        self._results: dict[int, asyncio.Future[join_pb2.CallResult]] = {}

    async def health_check(self) -> None:
        return None

    async def converse(self, next_request: NextRequest, take: TakeReply) -> None:
        writer = spawn(self._write_pings(next_request), "the writer of pings")
        try:
            with contextlib.suppress(grpc.aio.BaseError):
                while (data := await self._context.read()) is not grpc.aio.EOF:
                    if data[:1] == _RESULT_TAG:
                        self._take_result(join_pb2.JoinRequest.FromString(data).result)
                    elif (rest := take(data)) is not None:
                        await rest
        finally:
            writer.cancel()
        raise BrokenError(CallFailure.of(OutageKind.LOST))

    async def call(self, method: str, request: Message, timeout: float) -> bytes:
        call = join_pb2.Call(id=next(self._ids), method=method, request=request.SerializeToString())
        self._results[call.id] = asyncio.get_running_loop().create_future()
        # In a task of its own: a write that is cancelled halfway would spoil the stream for the pings.
        spawn(self._write(join_pb2.JoinResponse(call=call).SerializeToString()), "a call to a sidecar")
        try:
            async with asyncio.timeout(timeout):
                result = await self._results[call.id]
        except TimeoutError:
            raise UnavailableError(f"no answer from {self._name}: timed out") from None
        finally:
            del self._results[call.id]
        if result.error:
            raise UnavailableError(printable(result.error, limits.REASON_LENGTH))
        return result.response

    async def close(self) -> None:
        self.end()

    def end(self) -> None:
        self.closed.set()
        for id in self._results:
            self._take_result(
                join_pb2.CallResult(id=id, error=f"no answer from {self._name}: connection lost")
            )

    def _take_result(self, result: join_pb2.CallResult) -> None:
        if (pending := self._results.get(result.id)) and not pending.done():
            pending.set_result(result)

    async def _write_pings(self, next_request: NextRequest) -> None:
        while True:
            await self._write(await next_request())

    async def _write(self, data: bytes) -> None:
        async with self._turn:
            try:
                await self._context.write(data)
            except Exception:  # gRPC raises errors of several unexported kinds at a caller that has gone.
                self.end()


class AcceptedLink(Link):
    """`is_expected` says whether a sidecar that last joined at a given time is still excused for its absence."""

    no_connection = CallFailure(OutageKind.LOST, "connection lost, and it has not dialled again")
    tests_path = False

    def __init__(self, watched: WatchedTarget, is_expected: Callable[[float], bool]) -> None:
        self.connection: AcceptedConnection | None = None  # The latest.
        self.joined_at = -math.inf
        self._watched, self._is_expected = watched, is_expected
        self._offered = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self.connection is not None and not self.connection.closed.is_set()

    def offer(self, connection: AcceptedConnection) -> None:
        """It replaces the last one: a sidecar may notice a broken connection before we do."""
        if self.connection is not None:
            self.connection.end()
        self.connection, self.joined_at = connection, time.monotonic()
        self._offered.set()

    async def connect(self) -> Connection:
        await self._offered.wait()
        self._offered.clear()
        assert self.connection is not None
        return self.connection

    async def refuses(self, timeout: float) -> bool:
        return False

    def is_worth_trying(self) -> bool:
        outage = self._watched.outage
        given_up = self._watched.closed or (outage is not None and outage.state is State.UNREACHABLE)
        return self._offered.is_set() or not given_up

    def is_excused(self) -> bool:
        return self._watched.closed or self._is_expected(self.joined_at)
