"""MonitorService, and the stacks call of HeartbeatService."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from heartbeat.core import limits
from heartbeat.core.errors import UnavailableError, UsageError
from heartbeat.core.model.view import Selection, Worker, trouble_first
from heartbeat.core.text import natural, printable
from heartbeat.monitor.events import TooManySubscribers
from heartbeat.monitor.links import commands
from heartbeat.monitor.monitor import Monitor
from heartbeat.rpc import methods
from heartbeat.rpc.codec import FLAGS, STATES, decode, encode
from heartbeat.rpc.server import StatusError
from heartbeat.system.loop import paced
from heartbeat.v1 import heartbeat_pb2
from heartbeat.v1 import monitor_pb2 as pb

_LISTINGS = 8
_LISTING_LASTS = 60.0
_PAGE_BYTES = 3 * 1024 * 1024  # Under the 4 MiB that a client accepts by default.


class MonitorService:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._listings: dict[str, tuple[asyncio.TimerHandle, list[Worker], int]] = {}

    async def ListWorkers(self, request: pb.ListWorkersRequest, context: Any) -> pb.ListWorkersResponse:
        response = pb.ListWorkersResponse()
        if request.page_token:
            listing, _, offset = request.page_token.partition(":")
            workers, start, response.sequence = self._resume(listing, offset)
        else:
            selection, snapshot = _selection(request.selection), self._monitor.snapshot()
            keyed = [(trouble_first(worker), worker) async for worker in paced(snapshot.workers(selection))]
            keyed.sort(key=lambda pair: pair[0])
            listing, workers, start = secrets.token_hex(8), [worker for _, worker in keyed], 0
            response.fleet_event, response.sequence = snapshot.fleet_event, snapshot.sequence
            async for group in paced(snapshot.groups):
                if not selection.groups or group.name in selection.groups:
                    response.groups.append(encode(group, pb.Group))
        size, end = response.ByteSize(), start
        most = min(request.page_size or limits.PAGE_SIZE, limits.PAGE_SIZE)
        async for worker in paced(workers[start : start + most]):
            response.workers.append(message := encode(worker, pb.Worker))
            size, end = size + message.ByteSize(), end + 1
            if size > _PAGE_BYTES:
                break
        if end < len(workers):
            response.next_page_token = f"{listing}:{end}"
            self._keep(listing, workers, response.sequence)
        else:
            self._forget(listing)
        return response

    async def GetWorker(self, request: pb.GetWorkerRequest, context: Any) -> pb.GetWorkerResponse:
        if not request.name:
            raise UsageError("name a worker")
        (entry,) = commands.find(self._monitor.roster, request.group, [request.name])
        return pb.GetWorkerResponse(worker=encode(self._monitor.snapshot().worker(*entry.key), pb.Worker))

    async def ListGroups(self, request: pb.ListGroupsRequest, context: Any) -> pb.ListGroupsResponse:
        groups = self._monitor.snapshot().groups
        return pb.ListGroupsResponse(groups=[encode(group, pb.Group) async for group in paced(groups)])

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Any
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        problems: list[str] = []
        batches = self._monitor.events.subscribe(
            after=min(request.after_sequence, 2**63 - 1) if request.HasField("after_sequence") else None,
            since=_time(request.since) if request.HasField("since") else None,
            recent=request.recent,
            selection=_selection(request.selection),
            follow=not request.stop_at_end,
            problems=problems,
        )
        try:
            async with contextlib.aclosing(batches):
                async for events, sequence in batches:
                    yield pb.WatchEventsResponse(
                        events=[encode(e, pb.Event) for e in events],
                        sequence=sequence,
                        problem="".join(problems[:1]),
                    )
                    problems.clear()
        except TooManySubscribers as error:
            raise StatusError(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)) from None

    async def ListAvailability(
        self, request: pb.ListAvailabilityRequest, context: Any
    ) -> pb.ListAvailabilityResponse:
        with _needs_the_store():
            rows = await self._monitor.events.availability(
                _time(request.since), _selection(request.selection)
            )
        return pb.ListAvailabilityResponse(
            workers=[encode(row, pb.Availability) async for row in paced(rows)]
        )

    async def ListLostTime(self, request: pb.ListLostTimeRequest, context: Any) -> pb.ListLostTimeResponse:
        with _needs_the_store():
            period = await self._monitor.lost_time(_time(request.since), frozenset(request.groups))
        names = sorted(period.tallies, key=natural)
        groups = [encode(period.tallies[name].result(name), pb.LostTime) async for name in paced(names)]
        return pb.ListLostTimeResponse(groups=groups, recorded_from=period.recorded_from)

    async def Hold(self, request: pb.HoldRequest, context: Any) -> pb.HoldResponse:
        seconds = _seconds(request.seconds, "seconds")
        held, errors = await self._monitor.hold(request.group, request.workers, seconds)
        return pb.HoldResponse(workers=held, errors=errors)

    async def Shutdown(self, request: pb.ShutdownRequest, context: Any) -> pb.ShutdownResponse:
        grace = (
            _seconds(request.grace_seconds, "grace_seconds") if request.HasField("grace_seconds") else None
        )
        if not 0 <= request.exit_code <= 255:
            raise UsageError("exit_code must be from 0 to 255")
        exit_code = request.exit_code if request.HasField("exit_code") else None
        rule = printable(request.rule, limits.NAME_LENGTH)
        told, errors = await self._monitor.shutdown(request.group, request.workers, grace, exit_code, rule)
        return pb.ShutdownResponse(workers=told, errors=errors)

    async def Forget(self, request: pb.ForgetRequest, context: Any) -> pb.ForgetResponse:
        forgotten, errors = await self._monitor.forget(request.group, request.workers)
        return pb.ForgetResponse(workers=forgotten, errors=errors)

    async def serve_joined(self, method: str, data: bytes) -> Message:
        """Answer a call that came over this sidecar's own connection to a monitor."""
        calls: dict[str, tuple[Callable[..., Awaitable[Message]], type[Message]]] = {
            methods.GET_STACKS: (self.GetStacks, heartbeat_pb2.GetStacksRequest),
            methods.HOLD: (self.Hold, pb.HoldRequest),
            methods.SHUTDOWN: (self.Shutdown, pb.ShutdownRequest),
            methods.FORGET: (self.Forget, pb.ForgetRequest),
        }
        if method not in calls:
            raise UnavailableError("the sidecar does not offer this call; upgrade it")
        body, request_class = calls[method]
        return await body(request_class.FromString(data), None)

    async def ListIncidents(self, request: pb.ListIncidentsRequest, context: Any) -> pb.ListIncidentsResponse:
        with _needs_the_store():
            incidents = await self._monitor.incidents.list(request.group)
        return pb.ListIncidentsResponse(incidents=[encode(incident, pb.Incident) for incident in incidents])

    async def GetIncident(self, request: pb.GetIncidentRequest, context: Any) -> pb.GetIncidentResponse:
        with _needs_the_store():
            incident = await self._monitor.incidents.get(request.id)
        return pb.GetIncidentResponse(incident=encode(incident, pb.Incident))

    async def GetStacks(
        self, request: heartbeat_pb2.GetStacksRequest, context: Any
    ) -> heartbeat_pb2.GetStacksResponse:
        taken = await self._monitor.stacks(request.group, request.workers, request.captured)
        stacks = [encode(each, heartbeat_pb2.Stacks) async for each in paced(taken)]
        return heartbeat_pb2.GetStacksResponse(stacks=stacks)

    def _keep(self, listing: str, workers: list[Worker], sequence: int) -> None:
        self._forget(listing)
        expiry = asyncio.get_running_loop().call_later(_LISTING_LASTS, self._forget, listing)
        self._listings[listing] = expiry, workers, sequence
        if len(self._listings) > _LISTINGS:
            self._forget(next(iter(self._listings)))

    def _forget(self, listing: str) -> None:
        if kept := self._listings.pop(listing, None):
            kept[0].cancel()

    def _resume(self, listing: str, offset: str) -> tuple[list[Worker], int, int]:
        if not (offset.isascii() and offset.isdigit() and len(offset) < 10):
            raise UsageError("page_token is not one that this daemon gave")
        if listing not in self._listings:
            raise StatusError(grpc.StatusCode.ABORTED, "the listing has expired; start it again")
        _, workers, sequence = self._listings[listing]
        return workers, int(offset), sequence


@contextlib.contextmanager
def _needs_the_store() -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise StatusError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None


def _selection(message: pb.Selection) -> Selection:
    if not (STATES.keys() >= set(message.states) and FLAGS.keys() >= set(message.flags)):
        raise UsageError("the selection has a state or a flag that this daemon does not know")
    return decode(message, Selection)


def _time(value: float) -> float:
    if not math.isfinite(value):
        raise UsageError("since must be a time in Unix seconds")
    return value


def _seconds(value: float, field: str) -> float:
    if not 0 <= value <= limits.LONGEST_DURATION:
        raise UsageError(f"{field} must be from 0 to {limits.LONGEST_DURATION:.0f}")
    return value
