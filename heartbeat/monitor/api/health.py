"""grpc.health.v1: "" is the daemon, `workers` is all of its workers, and a name or GROUP/NAME is that worker."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from heartbeat.core import limits
from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.states import FAILING, UP
from heartbeat.core.text import quote
from heartbeat.monitor.monitor import Monitor
from heartbeat.rpc.server import StatusError
from heartbeat.rpc.standard import HealthCheckResponse

_UNKNOWN = HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)


class HealthService:
    def __init__(self, monitor: Monitor) -> None:
        self._scheduler = monitor.scheduler
        self._changed = asyncio.Event()
        self._watchers = 0
        self._closing = False
        monitor.events.listen(lambda _: self._wake())

    def close(self) -> None:
        self._closing = True
        self._wake()

    async def Check(self, request: Any, context: Any) -> Any:
        if (response := self._answer(request.service)) is _UNKNOWN:
            raise NotFoundError(f"there is no worker {quote(request.service)}")
        return response

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        if self._watchers >= limits.SUBSCRIBERS:
            raise StatusError(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the limit is {limits.SUBSCRIBERS} watchers"
            )
        self._watchers += 1
        try:
            last = None
            while True:
                changed, closing = self._changed, self._closing
                if (response := self._answer(request.service)) != last:
                    yield (last := response)
                if closing:
                    return
                await changed.wait()
        finally:
            self._watchers -= 1

    def _wake(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _answer(self, service: str) -> Any:
        scheduler = self._scheduler
        if service == "":
            serving = not self._closing
        elif service == "workers":
            serving = not any(
                member.verdict.state in FAILING for member in scheduler.verdicts.troubled.values()
            )
        else:
            group, _, name = service.partition("/")
            found = [
                scheduler.find(group, name),
                *(each.entries.get(service) for each in scheduler.groups.values()),
            ]
            entries = [entry for entry in found if entry and entry.published]
            if not entries:
                return _UNKNOWN
            entries = [entry for entry in entries if not entry.ended] or entries
            serving = all(entry.published and entry.published.verdict.state in UP for entry in entries)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
