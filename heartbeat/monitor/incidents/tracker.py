"""Keeps a daemon's incidents, and has their evidence saved before anything can destroy it."""

import asyncio
import builtins
import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from heartbeat.core.errors import NotFoundError, UnavailableError
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.view import Event, Group, Kind
from heartbeat.core.policy.engine import FLEET_WAIT
from heartbeat.core.text import quote
from heartbeat.monitor.history.archive import Archive, headline
from heartbeat.monitor.history.disk_thread import DiskThread
from heartbeat.monitor.incidents.evidence import EvidenceSource, gather
from heartbeat.monitor.incidents.grouping import FollowedIncident, Grouping
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.logs import Repeats, log
from heartbeat.system.loop import cancel
from heartbeat.system.tasks import spawn

AMENDMENTS = 20
UNSAVED = 20  # Incidents kept in memory because the disk refused them.

_VERDICTS = (Kind.GROUP, Kind.FLEET)
_CHANGES = (Kind.STATE, Kind.GONE)
_AT_ONCE = 4
_EXPLAINED_WITHIN = 3.0
_START_SECONDS = 2.0
_DISK_SECONDS = 10.0
_SAVE_SECONDS = 15.0
_STOP_SECONDS = 5.0


class Incidents:
    """With no folder it gathers nothing."""

    def __init__(self, folder: Path | None, monitor: EvidenceSource) -> None:
        self.own_url = self.external_url = (
            ""  # Of the status page: where it listens, and where people reach it.
        )
        self._archive = Archive(folder) if folder else None
        self._monitor = monitor
        self._grouping = Grouping(time.time())
        self._busy: dict[FollowedIncident, asyncio.Task[None]] = {}
        self._pending: dict[FollowedIncident, Snapshot] = {}  # Where there is evidence to gather.
        self._unsaved: dict[str, Incident] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._stopping = asyncio.Event()
        self._disk = DiskThread("heartbeat-incidents")
        self._repeats = Repeats()

    async def start(self) -> None:
        if self._archive:
            self._monitor.events.listen(self._heard)
            with contextlib.suppress(OSError):
                self._grouping.adopt(await self._disk.run(self._archive.headlines, _START_SECONDS))

    async def stop(self) -> None:
        """A job that crashed takes its sidecar with it, so what is under way gets a moment to finish."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._monitor.events.flush()
                self._stopping.set()
                if self._busy:
                    await asyncio.wait(self._busy.values())
        self._stopping.set()
        await cancel(list(self._busy.values()))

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
                if tasks := [task for one, task in self._busy.items() if one.incident.group == group]:
                    await asyncio.wait(tasks)

    @property
    def page(self) -> str:
        return self.external_url or self.own_url

    def link(self, group: str, worker: str = "") -> str:
        """The address of the worker's or group's latest incident on the status page, or else of the page."""
        followed = self._grouping.of(group, worker)
        return self.link_to(followed.incident) if followed else self.page

    def link_to(self, incident: Incident) -> str:
        return self.page and f"{self.page}#incident={incident.id}"

    def current(self, group: Group) -> builtins.list[Incident]:
        return self._grouping.current(group)

    def unexplained(self) -> set[str]:
        """The groups that have just failed, and whose stacks may yet add a line to their summary."""
        since = time.time() - _EXPLAINED_WITHIN
        return {one.incident.group for one in self._busy if one.opened > since} - {""}

    def _heard(self, events: Sequence[Event]) -> None:
        news = [e for e in events if e.kind in _VERDICTS or (e.kind in _CHANGES and _matters(e))]
        if not news or self._stopping.is_set():
            return
        snapshot = self._monitor.snapshot()
        groups = {group.name: group for group in snapshot.groups}
        for followed in self._grouping.heard(news, groups, fleet_event=bool(snapshot.fleet_event)):
            if not followed.sealed and followed.rounds <= AMENDMENTS:
                self._pending[followed] = snapshot
                if followed not in self._busy:
                    self._busy[followed] = spawn(
                        self._work(followed, self._grouping.fleet_events), "an incident"
                    )

    async def _work(self, followed: FollowedIncident, fleet_events: int) -> None:
        try:
            incident = followed.incident
            if incident.group and incident.state is State.UNREACHABLE and not followed.rounds:
                # This agent may be the first of many, whose loss is one incident.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), FLEET_WAIT)
                if self._grouping.fleet_events != fleet_events:
                    self._grouping.drop(followed)
                    return
            while (snapshot := self._pending.pop(followed, None)) and not followed.sealed:
                try:
                    async with self._slots:
                        await self._gather(followed, snapshot)
                except Exception as error:
                    self._repeats.warn(
                        "gather", f"the evidence of an incident was lost: {error!r}", trace=True
                    )
        finally:
            del self._busy[followed]
            self._pending.pop(followed, None)

    async def _gather(self, followed: FollowedIncident, snapshot: Snapshot) -> None:
        followed.rounds, before = followed.rounds + 1, followed.incident
        found = await gather(self._monitor, snapshot, before, set(before.culprits))
        if (amended := followed.incident) is not before:
            # More culprits were added meanwhile. The first verdict that named one stays.
            verdict = found if before.culprits else amended
            found = dataclasses.replace(
                found, state=verdict.state, summary=verdict.summary, culprits=amended.culprits
            )
        followed.incident = found
        await self._save(found, first=followed.rounds == 1)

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


def _matters(event: Event) -> bool:
    """Whether a worker has failed, or may have recovered."""
    return event.state in FAILING or event.previous in FAILING or event.previous is State.SUSPECT
