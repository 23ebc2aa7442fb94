"""What the status page reads, under /ui/. These shapes are private: they change together with the page."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec.json import encode

from heartbeat import __version__
from heartbeat.core.model.states import FAILING, TABLE
from heartbeat.core.model.view import Event, Group, Kind, Worker, as_json
from heartbeat.monitor.monitor import Monitor
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.loop import paced

_GROUPS = 200
_NAMES = 12
_LIVE_WORKERS = 256  # Up to here the map also shows counters, and so is made anew for each request.
_MAP_SECONDS = 30.0
_EARLIER = 12
_LOOK_BACK = 500
_TIMELINE = 200
_PART = 512

_STATES = {
    state: {"failing": state in FAILING, "urgency": row.urgency, "meaning": row.meaning}
    for state, row in TABLE.items()
}


class Views:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._life = secrets.token_hex(4)
        self._earlier: deque[Event] = deque(maxlen=_EARLIER)
        self._map: tuple[str, list[bytes]] = "", []

    async def start(self) -> None:
        self._monitor.events.listen(self._note)
        stored = await self._monitor.events.recent("", None, _LOOK_BACK)
        known = {event.sequence: event for event in (*stored, *self._earlier)}
        self._earlier.clear()
        self._note([known[sequence] for sequence in sorted(known)])

    def _note(self, events: Sequence[Event]) -> None:
        self._earlier.extend(event for event in events if event.kind in (Kind.GROUP, Kind.FLEET, Kind.ACTION))

    async def summary(self) -> list[bytes]:
        """Asked for each second, so it takes no work for each worker."""
        snapshot = self._monitor.snapshot()
        summary = {
            "time": time.time(),
            "version": __version__,
            "map": self._map_version(snapshot),
            "states": _STATES,
            "size": snapshot.size,
            "targets": self._monitor.stats.targets,
            "fleet_event": snapshot.fleet_event,
            "history_problem": self._monitor.history.problem,
            "failing_groups": sum(group.failing or group.confirmed for group in snapshot.groups),
            "groups": [_group(group) for group in islice(snapshot.groups, _GROUPS)],
            "earlier": [as_json(event) for event in self._earlier],
        }
        return [encode(summary)]

    def _map_version(self, snapshot: Snapshot) -> str:
        """Every change of a state or flag is an event, so a large map stands until the next one."""
        period = 0.5 if snapshot.size <= _LIVE_WORKERS else _MAP_SECONDS
        return f"{self._life}-{snapshot.sequence}-{snapshot.size}-{time.monotonic() // period:.0f}"

    async def map(self) -> list[bytes]:
        """A row for each worker. The browser sorts and filters them, and spares the daemon that."""
        snapshot = self._monitor.snapshot()
        version = self._map_version(snapshot)
        if self._map[0] != version:
            live = snapshot.size <= _LIVE_WORKERS
            parts = [b'{"version":' + encode(version) + b',"workers":[']
            rows: list[tuple[Any, ...]] = []
            async for worker in paced(snapshot.workers()):
                if len(rows) == _PART:
                    parts.append(encode(rows)[1:-1] + b",")
                    rows = []
                rows.append(_row(worker, live))
            self._map = version, [*parts, encode(rows)[1:] + b"}"]
        return self._map[1]

    async def worker(self, group: str, name: str) -> list[bytes]:
        worker = self._monitor.snapshot().worker(group, name)
        rates = self._monitor.rates(group, name)
        events = await self._monitor.events.recent(group, name, _TIMELINE)
        timeline = [as_json(event) for event in events]
        return [encode({"time": time.time(), "worker": as_json(worker), "events": timeline, "rates": rates})]

    async def stacks(self, group: str, name: str) -> list[bytes]:
        """Those of this moment or, for a worker that is gone, those captured when it stalled."""
        found = await self._monitor.stacks(group, [name])
        if not any(stacks.threads for stacks in found):
            captured = await self._monitor.stacks(group, [name], captured=True)
            found = [stacks for stacks in captured if stacks.threads] or found
        return [encode(found)]


def _group(group: Group) -> dict[str, Any]:
    return {
        "name": group.name,
        "state": group.state,
        "summary": group.summary,
        "since": group.since,
        "culprits": group.culprits[:_NAMES],
        "more_culprits": max(0, len(group.culprits) - _NAMES),
    }


def _row(worker: Worker, live: bool) -> tuple[Any, ...]:
    row = worker.group, worker.name, worker.host, worker.agent, worker.state, worker.flags
    return (*row, worker.step, worker.steps_per_second) if live else row
