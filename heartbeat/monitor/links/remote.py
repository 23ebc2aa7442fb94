"""An agent in another process, as a monitor's commands see it."""

from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from heartbeat.core.errors import UnavailableError
from heartbeat.core.model.stacks import Stacks
from heartbeat.monitor.links.link import Connection
from heartbeat.rpc import methods
from heartbeat.rpc.codec import decode
from heartbeat.v1 import heartbeat_pb2, monitor_pb2

M = TypeVar("M", bound=Message)

_TIMEOUT = 5.0
_STACKS_TIMEOUT = 25.0


class RemoteAgent:
    """AgentControl over a session's connection."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name

    async def stacks(self, group: str, workers: Sequence[str], captured: bool) -> list[Stacks]:
        request = heartbeat_pb2.GetStacksRequest(group=group, workers=workers, captured=captured)
        response = await self._call(
            methods.GET_STACKS, request, heartbeat_pb2.GetStacksResponse, _STACKS_TIMEOUT
        )
        return [decode(stacks, Stacks) for stacks in response.stacks]

    async def shutdown(
        self, group: str, workers: Sequence[str], grace: float | None, exit_code: int | None, rule: str = ""
    ) -> None:
        request = monitor_pb2.ShutdownRequest(
            group=group, workers=workers, grace_seconds=grace, exit_code=exit_code, rule=rule
        )
        if errors := (await self._call(methods.SHUTDOWN, request, monitor_pb2.ShutdownResponse)).errors:
            raise UnavailableError(errors[0])

    async def hold(self, group: str, workers: Sequence[str], seconds: float) -> None:
        request = monitor_pb2.HoldRequest(group=group, workers=workers, seconds=seconds)
        if errors := (await self._call(methods.HOLD, request, monitor_pb2.HoldResponse)).errors:
            raise UnavailableError(errors[0])

    async def forget(self, group: str, workers: Sequence[str]) -> None:
        request = monitor_pb2.ForgetRequest(group=group, workers=workers)
        await self._call(methods.FORGET, request, monitor_pb2.ForgetResponse)

    async def _call(self, method: str, request: Message, response: type[M], timeout: float = _TIMEOUT) -> M:
        try:
            return response.FromString(await self._connection.call(method, request, timeout))
        except DecodeError:
            raise UnavailableError(f"{self._name} sends replies that cannot be read") from None
