"""Decides what counts as one incident, and has its evidence saved before anything can destroy it.

A group in lockstep has one incident from when it fails until it recovers. Independent workers fail for
reasons of their own, so one that fails long after the last gets an incident of its own. A fleet event is one
incident, which stands for all the groups that it made unreachable.
"""

import asyncio
import builtins
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from heartbeat.core.errors import NotFoundError, UnavailableError
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.view import Event, Group, Kind
from heartbeat.core.policy.engine import FLEET_WAIT, TOGETHER
from heartbeat.core.text import quote
from heartbeat.monitor.history.archive import Archive, headline, new_id
from heartbeat.monitor.history.disk_thread import DiskThread
from heartbeat.monitor.incidents.evidence import WORKERS, EvidenceSource, gather
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.logs import Repeats, log
from heartbeat.system.loop import cancel
from heartbeat.system.tasks import spawn

AMENDMENTS = 20
UNSAVED = 20  # Incidents kept in memory because the disk refused them.

_VERDICTS = (Kind.GROUP, Kind.FLEET)
_AT_ONCE = 4
_CLOCK_SLACK = 0.1
_START_SECONDS = 2.0
_DISK_SECONDS = 10.0
_SAVE_SECONDS = 15.0
_STOP_SECONDS = 5.0


@dataclasses.dataclass(slots=True)
class _OpenIncident:
    incident: Incident
    suspects: set[str]
    snapshot: Snapshot | None  # Set while there is evidence to gather.
    rounds: int = 0
    task: asyncio.Task[None] | None = None


class Incidents:
    """With no folder it gathers nothing."""

    def __init__(self, folder: Path | None, monitor: EvidenceSource) -> None:
        self._archive = Archive(folder) if folder else None
        self._monitor = monitor
        self._open: dict[str, _OpenIncident] = {}  # By group; the fleet's is under "".
        self._announced: set[str] = set()  # Failing groups, with or without an open incident.
        self._earlier: dict[str, float] = {}  # When each group's last incident before this run was.
        self._busy: dict[asyncio.Task[None], str] = {}
        self._unsaved: dict[str, Incident] = {}
        self._fleet_events = 0
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._stopping = asyncio.Event()
        self._disk = DiskThread("heartbeat-incidents")
        self._repeats = Repeats()

    async def start(self) -> None:
        if self._archive:
            self._monitor.events.listen(self._heard)
            with contextlib.suppress(OSError):
                earlier = await self._disk.run(self._archive.headlines, _START_SECONDS)
                self._earlier = {incident.group: incident.time + _CLOCK_SLACK for incident in earlier}

    async def stop(self) -> None:
        """A job that crashed takes its sidecar with it, so what is under way gets a moment to finish."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._monitor.events.flush()
                self._stopping.set()
                if self._busy:
                    await asyncio.wait(self._busy)
        self._stopping.set()
        await cancel(self._busy)

    async def list(self, group: str = "") -> builtins.list[Incident]:
        """Newest first, without their evidence. A fleet event is listed for every group."""
        found = {id: headline(incident) for id, incident in self._unsaved.items()}
        if archive := self._archive:
            try:
                found |= {one.id: one for one in await self._disk.run(archive.headlines, _DISK_SECONDS)}
            except OSError as error:
                if not found:
                    raise UnavailableError(f"the incidents cannot be read: {error}") from None
        wanted = [one for one in found.values() if not group or one.group in (group, "")]
        return sorted(wanted, key=lambda one: one.time, reverse=True)

    async def get(self, id: str) -> Incident:
        if id in self._unsaved:
            return self._unsaved[id]
        if (archive := self._archive) is None:
            raise NotFoundError(f"there is no incident {quote(id)}: this daemon keeps none")
        try:
            return await self._disk.run(lambda: archive.load(id), _DISK_SECONDS)
        except OSError as error:
            raise UnavailableError(f"the incident cannot be read: {error}") from None

    async def saved(self, group: str) -> None:
        """Wait, though not for ever, until the evidence on this group's failures so far is written."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_SECONDS):
                await self._monitor.events.flush()
                if tasks := [task for task, its_group in self._busy.items() if its_group == group]:
                    await asyncio.wait(tasks)

    def _heard(self, events: Sequence[Event]) -> None:
        news = [e for e in events if e.kind in _VERDICTS or (e.kind is Kind.STATE and e.state in FAILING)]
        if not news or self._stopping.is_set():
            return
        snapshot = self._monitor.snapshot()
        groups = {group.name: group for group in snapshot.groups}
        failures: dict[str, builtins.list[Event]] = {}
        for event in news:
            swept = bool(snapshot.fleet_event) and event.state is State.UNREACHABLE
            if event.kind is Kind.STATE:
                if not swept:
                    failures.setdefault(event.group, []).append(event)
            elif event.state not in FAILING:
                self._open.pop(event.group, None)
                self._announced.discard(event.group)
            elif event.kind is Kind.FLEET:
                self._fleet_events += 1
                self._begin(event, event.reason, (), snapshot)
            else:
                self._announced.add(event.group)
                if not swept:
                    self._group_failed(event, groups.get(event.group), failures, snapshot)
        for name, failed in failures.items():
            if (group := groups.get(name)) and group.failing and not group.lockstep:
                self._workers_failed(group, failed, snapshot)

    def _group_failed(
        self,
        event: Event,
        group: Group | None,
        failures: dict[str, builtins.list[Event]],
        snapshot: Snapshot,
    ) -> None:
        failed = [failure.worker for failure in failures.get(event.group, ())]
        # The group may have recovered while its event was being stored.
        culprits = group.culprits if group and group.failing else failed
        case = self._open.get(event.group)
        if event.previous not in FAILING:
            if event.previous is None and group and group.since <= self._earlier.get(group.name, 0.0):
                return  # A restarted daemon finds the failure that it had already recorded.
            failures.pop(event.group, None)
            self._begin(event, event.reason, culprits, snapshot)
        elif group and group.lockstep:
            if case:
                self._amend(case, event, culprits, snapshot)
            elif event.previous is State.UNREACHABLE:
                self._begin(event, event.reason, culprits, snapshot)  # It came out of a fleet event broken.

    def _workers_failed(self, group: Group, failed: Sequence[Event], snapshot: Snapshot) -> None:
        """Independent workers, in a group that is failing."""
        first, names, case = failed[0], [event.worker for event in failed], self._open.get(group.name)
        if case and abs(first.time - case.incident.time) < TOGETHER:
            self._amend(case, None, names, snapshot)
        elif group.name in self._announced:
            self._begin(first, f"{first.worker} is {first.state}: {first.reason}", names, snapshot)

    def _begin(self, event: Event, summary: str, culprits: Sequence[str], snapshot: Snapshot) -> None:
        named = tuple(dict.fromkeys(culprits))[:WORKERS]
        incident = Incident(
            id=new_id(event.time, event.group),
            time=event.time,
            group=event.group,
            state=event.state or State.UNREACHABLE,
            summary=summary,
            culprits=named,
        )
        self._open[event.group] = case = _OpenIncident(incident, set(named), snapshot)
        self._work_on(case)

    def _amend(
        self, case: _OpenIncident, verdict: Event | None, names: Sequence[str], snapshot: Snapshot
    ) -> None:
        new = [name for name in dict.fromkeys(names) if name not in case.suspects]
        if not new or case.rounds > AMENDMENTS or len(case.suspects) >= WORKERS:
            return
        incident = case.incident
        if verdict and verdict.state and not incident.culprits:
            incident = dataclasses.replace(incident, state=verdict.state, summary=verdict.reason)
        case.incident = dataclasses.replace(incident, culprits=(*incident.culprits, *new)[:WORKERS])
        case.suspects, case.snapshot = set(case.incident.culprits), snapshot
        self._work_on(case)

    def _work_on(self, case: _OpenIncident) -> None:
        if case.task is None or case.task.done():
            case.task = spawn(self._work(case, self._fleet_events), "an incident")
            self._busy[case.task] = case.incident.group
            case.task.add_done_callback(self._busy.pop)

    async def _work(self, case: _OpenIncident, fleet_events: int) -> None:
        group = case.incident.group
        if group and case.incident.state is State.UNREACHABLE and not case.rounds:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), FLEET_WAIT)
            if self._fleet_events != fleet_events:
                if self._open.get(group) is case:
                    del self._open[group]
                return
        while (snapshot := case.snapshot) is not None:
            case.snapshot, case.rounds, before = None, case.rounds + 1, case.incident
            try:
                async with self._slots:
                    found = await gather(self._monitor, snapshot, before, case.suspects)
                    if (amended := case.incident) is not before:
                        verdict = found if before.culprits else amended
                        found = dataclasses.replace(
                            found, state=verdict.state, summary=verdict.summary, culprits=amended.culprits
                        )
                    case.incident = found
                    await self._save(found, first=case.rounds == 1)
            except Exception as error:
                self._repeats.warn("gather", f"the evidence of an incident was lost: {error!r}", trace=True)

    async def _save(self, incident: Incident, *, first: bool) -> None:
        archive = self._archive
        assert archive is not None
        try:
            folder = await self._disk.run(lambda: archive.save(incident), _DISK_SECONDS)
        except OSError as error:
            self._repeats.warn("save", f"incident {incident.id} is kept in memory only: {error}")
            self._unsaved[incident.id] = incident
            if len(self._unsaved) > UNSAVED:
                del self._unsaved[next(iter(self._unsaved))]
            return
        self._unsaved.pop(incident.id, None)
        if first:
            log.info("incident saved in %s", folder)
        with contextlib.suppress(OSError):
            await self._disk.run(archive.prune, _DISK_SECONDS)
