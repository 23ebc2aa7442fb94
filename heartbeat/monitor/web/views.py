"""What the status page reads, under /ui/. These shapes are private: they change together with the page."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from heapq import nsmallest
from typing import Any, TypeVar

from msgspec.json import encode

from heartbeat import __version__
from heartbeat.core.diagnosis.folding import fold_stacks
from heartbeat.core.model.incident import EVIDENCE, MOST_WORKERS, Incident
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import FAILING, TABLE, State
from heartbeat.core.model.view import Event, Group, Kind, Worker, as_json
from heartbeat.core.privacy import shown
from heartbeat.core.text import fold, public
from heartbeat.monitor.incidents.wait_chain import Waiter, paced_wait_chain, wait_chain
from heartbeat.monitor.monitor import Monitor
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.monitor.web.lost_time import lost_time_view
from heartbeat.system.loop import paced

T = TypeVar("T")

_GROUPS = 200
_NAMES = 12
_LIVE_WORKERS = 256  # Up to here the map also shows counters, and so is made anew for each request.
_MAP_SECONDS = 30.0
_ACTIONS = 12
_LOOK_BACK = 500
_TIMELINE = 200
_PART = 512

_STATES = {
    state: {"failing": state in FAILING, "urgency": row.urgency, "meaning": row.meaning}
    for state, row in TABLE.items()
}


class Views:
    """For one kind of reader: the `owner` has credentials. Whatever has a sentence goes through `_shown`."""

    def __init__(self, monitor: Monitor, token_path: Callable[[], str], *, owner: bool) -> None:
        self._monitor, self._token_path, self._owner = monitor, token_path, owner
        self._life = secrets.token_hex(4)
        self._actions: deque[Event] = deque(maxlen=_ACTIONS)
        self._map: tuple[str, list[bytes]] = "", []

    async def start(self) -> None:
        self._monitor.events.listen(self._note)
        stored = await self._monitor.events.recent("", None, _LOOK_BACK)
        known = {event.sequence: event for event in (*stored, *self._actions)}
        self._actions.clear()
        self._note([known[sequence] for sequence in sorted(known)])

    def _shown(self, item: T) -> T:
        return shown(item, owner=self._owner)

    def _note(self, events: Sequence[Event]) -> None:
        self._actions.extend(self._shown(event) for event in events if event.kind is Kind.ACTION)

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
            "owner": self._owner,
            "fleet_event": public(snapshot.fleet_event),
            "keeps_history": self._monitor.history.durable,
            "history_problem": self._monitor.history.problem,
            "failing_groups": sum(group.failing or group.confirmed for group in snapshot.groups),
            "groups": [
                _group(self._shown(group), self._began(group))
                for group in nsmallest(_GROUPS, snapshot.groups, key=_most_pressing)
            ],
            "history": f"{self._life}-{self._monitor.incidents.revision}",
            "out_of_sight": [
                (group, since)
                for group in self._monitor.incidents.groups_with_open_ones()
                if (since := self._monitor.ledger.out_of_sight_since(group)) is not None
            ],
            "token_path": self._token_path(),
            "actions": [as_json(event) for event in self._actions],
        }
        return [encode(summary)]

    def _began(self, group: Group) -> float:
        """When the present trouble began, which for a hang is well before its verdict."""
        verdicts = self._monitor.verdicts
        episodes = verdicts.episodes.of(group.name).items() if group.failing else ()
        going_on = (
            one.spells[-1].began for subject, one in episodes if one.ended is None and not subject.flag
        )
        began = min(going_on, default=None)
        return group.since if began is None else began + verdicts.epoch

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
        worker = self._shown(self._monitor.snapshot().worker(group, name))
        rates = self._monitor.rates(group, name)
        events = await self._monitor.events.recent(group, name, _TIMELINE)
        timeline = [as_json(self._shown(event)) for event in events]
        return [encode({"time": time.time(), "worker": as_json(worker), "events": timeline, "rates": rates})]

    async def stacks(self, group: str, name: str) -> list[bytes]:
        """Those of this moment or, for a worker that is gone, those captured when it stalled."""
        found = await self._monitor.stacks(group, [name])
        if not any(stacks.threads for stacks in found):
            captured = await self._monitor.stacks(group, [name], captured=True)
            found = [stacks for stacks in captured if stacks.threads] or found
        return [encode(found)]

    async def waits(self, group: str) -> list[bytes]:
        members = self._monitor.snapshot().members(group)
        waiters = [Waiter.of_member(member) async for member in paced(members)]
        return [encode(await paced_wait_chain(waiters))]

    async def folded_stacks(self, group: str, names: Sequence[str]) -> list[bytes]:
        snapshot = self._monitor.snapshot()
        failing = [name for name in names if snapshot.worker(group, name).failing]
        stacks = await self._monitor.stacks(group, names, captured=True)
        return [encode(_folded(stacks, failing, len(snapshot.members(group))))]

    async def history(self) -> list[bytes]:
        incidents = await self._monitor.incidents.list()
        return [encode([_headline(self._shown(incident)) for incident in incidents])]

    async def lost_time(self, seconds: float) -> list[bytes]:
        return [encode(await lost_time_view(await self._monitor.lost_time(time.time() - seconds)))]

    async def incident(self, id: str) -> list[bytes]:
        """Without its stacks, which need the token."""
        incident = self._shown(await self._monitor.incidents.get(id))
        evidence = {
            "workers": [as_json(worker) for worker in incident.workers if worker.name in incident.culprits],
            # An earlier release kept no drawing, and no more than some of the workers.
            "waits": incident.waits or wait_chain(map(Waiter.of_worker, incident.workers)),
            "cut_at": MOST_WORKERS if len(incident.workers) >= MOST_WORKERS and not incident.waits else 0,
            "events": [as_json(event) for event in incident.events],
            "locations": {one.worker: one.location for one in incident.stacks},
            "has_stacks": bool(incident.stacks),
        }
        return [encode(_headline(incident) | evidence)]

    async def saved_stacks(self, id: str) -> list[bytes]:
        incident = await self._monitor.incidents.get(id)
        known = max(len(incident.workers), sum(box.count for box in incident.waits if box.state))
        return [encode(_folded(incident.stacks, incident.culprits, known))]


def _most_pressing(group: Group) -> tuple[bool, bool, float]:
    """A job that hangs still holds its machines, while a crash is over. Of each kind the newest comes first."""
    return (
        not (group.failing or group.confirmed or group.culprits),
        group.state is State.CRASHED,
        -group.since,
    )


def _headline(incident: Incident) -> dict[str, Any]:
    return {name: getattr(incident, name) for name in incident.__slots__ if name not in EVIDENCE} | {
        "began": incident.began or incident.time,
        "has_beginning": bool(incident.began),
        "culprits": incident.culprits[:_NAMES],
        "more_culprits": max(0, len(incident.culprits) - _NAMES),
    }


def _folded(stacks: Sequence[Stacks], culprits: Collection[str], workers: int) -> dict[str, Any]:
    """Equal stacks once, the culprits' first. Only a culprit's own line is marked. The group has `workers` in all."""
    lines = {one.worker: one.location for one in stacks if one.worker in culprits}
    folds = sorted(fold_stacks(stacks), key=lambda one: lines.keys().isdisjoint(one.workers))
    return {
        "time": min((one.time for one in stacks), default=0),
        "sampled": len({one.worker for one in stacks if one.threads}),
        "workers": workers,
        "errors": [f"{one.worker}: {one.error}" for one in stacks if one.error],
        "folds": [
            {
                "workers": fold(one.workers),
                "threads": one.thread_names[:_NAMES],
                "frames": one.frames,
                "location": next((lines[name] for name in one.workers if name in lines), ""),
            }
            for one in folds
        ],
    }


def _group(group: Group, began: float) -> dict[str, Any]:
    return {
        "name": group.name,
        "state": group.state,
        "summary": group.summary,
        "since": group.since,
        "began": began,
        "confirmed": group.confirmed,
        "waiting": group.counts.get(State.WAITING, 0),
        "culprits": group.culprits[:_NAMES],
        "more_culprits": max(0, len(group.culprits) - _NAMES),
    }


def _row(worker: Worker, live: bool) -> tuple[Any, ...]:
    row = worker.group, worker.name, worker.host, worker.agent, worker.state, worker.flags
    return (*row, worker.step, worker.steps_per_second) if live else row
