"""Passes a request about some workers on to the agents that have them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import grpc

from heartbeat.core.errors import HeartbeatError, NotFoundError, UnavailableError, UsageError
from heartbeat.core.fleet.entries import Entry, WatchedTarget
from heartbeat.core.fleet.verdicts import Board
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.text import fold, quote
from heartbeat.monitor.links.connection import Connection
from heartbeat.rpc.channels import as_error
from heartbeat.rpc.codec import decode
from heartbeat.rpc.control import AgentControl
from heartbeat.v1 import heartbeat_pb2, heartbeat_pb2_grpc, monitor_pb2, monitor_pb2_grpc

T = TypeVar("T")
Order = Callable[[AgentControl, str, list[str]], Awaitable[T]]

MOST_STACKS = 1024
_AT_ONCE = 64
_TIMEOUT = 5.0
_STACKS_TIMEOUT = 25.0


class RemoteAgent:
    def __init__(self, connection: Connection, address: str) -> None:
        self._connection, self._address = connection, address

    async def stacks(self, group: str, workers: Sequence[str], captured: bool) -> list[Stacks]:
        request = heartbeat_pb2.GetStacksRequest(group=group, workers=workers, captured=captured)
        stub = heartbeat_pb2_grpc.HeartbeatServiceStub(self._connection.channel)
        response = await self._call(stub.GetStacks, request, _STACKS_TIMEOUT)
        return [decode(stacks, Stacks) for stacks in response.stacks]

    async def shutdown(
        self, group: str, workers: Sequence[str], grace: float | None, exit_code: int | None
    ) -> None:
        request = monitor_pb2.ShutdownRequest(
            group=group, workers=workers, grace_seconds=grace, exit_code=exit_code
        )
        await self._order(monitor_pb2_grpc.MonitorServiceStub(self._connection.channel).Shutdown, request)

    async def hold(self, group: str, workers: Sequence[str], seconds: float) -> None:
        request = monitor_pb2.HoldRequest(group=group, workers=workers, seconds=seconds)
        await self._order(monitor_pb2_grpc.MonitorServiceStub(self._connection.channel).Hold, request)

    async def _order(self, method: Any, request: object) -> None:
        if errors := (await self._call(method, request, _TIMEOUT)).errors:
            raise UnavailableError(errors[0])

    async def _call(self, method: Any, request: object, timeout: float) -> Any:
        try:
            return await method(request, timeout=timeout, metadata=self._connection.credentials())
        except grpc.RpcError as error:
            problem = as_error(error, self._address)
        except (grpc.aio.UsageError, asyncio.CancelledError):
            # A reset of the session closes the channel, and that cancels the call but not our task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            problem = UnavailableError(f"no answer from {self._address}: connection lost")
        raise problem


def find(board: Board, group: str, names: Sequence[str]) -> list[Entry]:
    """The named workers, or with no names the whole group."""
    if group and group not in board.crews:
        raise NotFoundError(f"there is no group {quote(group)}; see 'heartbeat status'")
    if not names:
        if not group:
            raise UsageError("name a worker or a group")
        return list(board.crews[group].entries.values())
    entries = []
    for name in dict.fromkeys(names):
        crews = [board.crews[group]] if group else board.crews.values()
        found = [crew.entries[name] for crew in crews if name in crew.entries]
        # An earlier job's rank-0 is still listed, but nobody means it.
        found = [entry for entry in found if not entry.ended] or found
        if not found:
            place = f" in {quote(group)}" if group else ""
            raise NotFoundError(f"there is no worker {quote(name)}{place}; see 'heartbeat status'")
        if len(found) > 1:
            groups = fold(entry.group for entry in found)
            raise UsageError(f"{quote(name)} is in several groups ({groups}); add --group")
        entries += found
    return entries


async def fan_out(
    entries: Sequence[Entry], reach: Callable[[WatchedTarget], AgentControl], order: Order[T]
) -> list[tuple[list[Entry], T | HeartbeatError]]:
    """One call for each agent and group, with its result or its error."""
    batches: dict[tuple[WatchedTarget, str], list[Entry]] = {}
    for entry in entries:
        batches.setdefault((entry.link, entry.group), []).append(entry)
    room = asyncio.Semaphore(_AT_ONCE)

    async def send(
        link: WatchedTarget, group: str, batch: list[Entry]
    ) -> tuple[list[Entry], T | HeartbeatError]:
        async with room:
            try:
                return batch, await order(reach(link), group, [entry.report.name for entry in batch])
            except HeartbeatError as error:
                return batch, error

    return await asyncio.gather(*(send(link, group, batch) for (link, group), batch in batches.items()))


async def take_stacks(
    entries: Sequence[Entry], reach: Callable[[WatchedTarget], AgentControl], captured: bool
) -> list[Stacks]:
    if len(entries) > MOST_STACKS:
        raise UsageError(
            f"that is {len(entries)} workers, and the limit for stacks is {MOST_STACKS}; name some"
        )
    taken = []
    for batch, result in await fan_out(entries, reach, lambda agent, *whom: agent.stacks(*whom, captured)):
        failed = isinstance(result, HeartbeatError)
        found = {} if isinstance(result, HeartbeatError) else {stacks.worker: stacks for stacks in result}
        for entry in batch:
            none = Stacks(worker=entry.name, group=entry.group, error=str(result) if failed else "none came")
            taken.append(replace(found.get(entry.report.name, none), worker=entry.name))
    return taken
