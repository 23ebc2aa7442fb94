"""Follows a daemon's incidents from beginning to end, and has their evidence saved before anything destroys it."""

import asyncio
import builtins
import contextlib
import dataclasses
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.view import Event, Group, Kind
from heartbeat.core.policy.timing import FLEET_WAIT, SETTLE
from heartbeat.core.text import quote
from heartbeat.monitor.incidents.evidence import EvidenceSource, gather
from heartbeat.monitor.incidents.flags import FlagIncidents
from heartbeat.monitor.incidents.grouping import FollowedIncident, Grouping
from heartbeat.monitor.incidents.store import IncidentStore
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.logs import Repeats
from heartbeat.system.loop import cancel
from heartbeat.system.tasks import keep_running, spawn

AMENDMENTS = 20

_VERDICTS = (Kind.GROUP, Kind.FLEET)
_OF_WORKERS = (Kind.STATE, Kind.FLAG, Kind.GONE)
_AT_ONCE = 4
_REVIEW = 1.0
_EXPLAINED_WITHIN = 3.0
_SAVE_SECONDS = 15.0
_STOP_SECONDS = 5.0


class Incidents:
    """With no folder it gathers nothing."""

    def __init__(self, folder: Path | None, monitor: EvidenceSource) -> None:
        self.own_url = ""  # Where the status page listens.
        self.external_url = ""  # Where people reach it.
        self._store = IncidentStore(folder) if folder else None
        self._monitor = monitor
        self._started = time.time()
        self._settled = False  # The fleet has had time to show which earlier incidents go on.
        self._grouping, self._flags = Grouping(self._started), FlagIncidents()
        self._open: set[FollowedIncident] = set()
        self._busy: dict[FollowedIncident, asyncio.Task[None]] = {}
        # What is to be saved: with a snapshot to gather evidence from, or else the headline alone.
        self._pending: dict[FollowedIncident, Snapshot | None] = {}
        self._reviewing: builtins.list[asyncio.Task[None]] = []
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._stopping = asyncio.Event()
        self._repeats = Repeats()

    async def start(self) -> None:
        if self._store:
            self._monitor.events.listen(self._heard)
            for incident in await self._store.earlier():
                followed = FollowedIncident(
                    incident, incident.time, incident.time, ended=incident.ended, sealed=True
                )
                (self._flags if incident.flag else self._grouping).adopt(followed)
                if incident.ended is None:
                    self._open.add(followed)
            self._reviewing = [keep_running(self._keep_reviewing, "the review of incidents")]

    async def stop(self) -> None:
        """A job that crashed takes its sidecar with it, so what is under way gets a moment to finish."""
        await cancel(self._reviewing)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._monitor.events.flush()
                self._stopping.set()
                if self._busy:
                    await asyncio.wait(self._busy.values())
        self._stopping.set()
        await cancel(list(self._busy.values()))

    @property
    def revision(self) -> int:
        """Grows whenever an incident is saved."""
        return self._store.revision if self._store else 0

    async def list(self, group: str = "") -> builtins.list[Incident]:
        """Newest first, without their evidence. A fleet event is listed for every group."""
        found = await self._store.headlines() if self._store else []
        wanted = [one for one in found if not group or one.group in (group, "")]
        return sorted(wanted, key=lambda one: one.time, reverse=True)

    async def get(self, id: str) -> Incident:
        if self._store is None:
            raise NotFoundError(f"there is no incident {quote(id)}: this daemon keeps none")
        return await self._store.get(id)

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

    def link(self, group: str, worker: str = "", *, failing: bool = True) -> str:
        """The address of the worker's or group's latest incident on the status page, or else of the page."""
        followed = (
            self._grouping.of(group, worker) if failing else next(iter(self._flags.current(group)), None)
        )
        return self.link_to(followed.incident) if followed else self.page

    def link_to(self, incident: Incident) -> str:
        return self.page and f"{self.page}#incident={incident.id}"

    def current(self, group: Group) -> builtins.list[Incident]:
        """Those behind a failing group's state."""
        return [followed.incident for followed in self._grouping.current(group)]

    def unexplained(self) -> set[str]:
        """The groups that have just failed, and whose stacks may yet add a line to their summary."""
        since = time.time() - _EXPLAINED_WITHIN
        return {one.incident.group for one in self._busy if one.opened > since} - {""}

    def _heard(self, events: Sequence[Event]) -> None:
        of_workers = (e for e in events if e.kind in _OF_WORKERS)
        flagged = sum(self._flags.note(e.group, e.worker, e.state, e.flags, e.time) for e in of_workers)
        news = [event for event in events if _matters(event)]
        if (news or flagged) and not self._stopping.is_set():
            snapshot = self._monitor.snapshot()
            groups = {group.name: group for group in snapshot.groups}
            if news:
                self._grew(
                    self._grouping.heard(news, groups, fleet_event=bool(snapshot.fleet_event)), snapshot
                )
            self._review(snapshot, groups)

    async def _keep_reviewing(self) -> None:
        """Some changes have no event: a fleet event that grows, or a recovery while the daemon was down."""
        while True:
            await asyncio.sleep(_REVIEW)
            if not self._settled and time.time() - self._started > SETTLE:
                # Workers that were restored with their flags have had no event.
                await self._monitor.events.flush()
                if any(followed.incident.flag for followed in self._open):
                    for w in self._monitor.snapshot().troubled():
                        self._flags.note(w.group, w.name, w.state, w.flags, time.time())
                self._settled = True
            if self._open or self._flags:
                await self._monitor.events.flush()
                snapshot = self._monitor.snapshot()
                self._review(snapshot, {group.name: group for group in snapshot.groups})

    def _review(self, snapshot: Snapshot, groups: dict[str, Group]) -> None:
        """Note which incidents have ended, and which have begun again."""
        now = time.time()
        self._grew(self._flags.review(groups, now), snapshot)
        going_on = {one for name in groups if self._flags for one in self._flags.current(name)}
        going_on.update(one for g in groups.values() if g.failing for one in self._grouping.current(g))
        if snapshot.fleet_event and (fleet := self._grouping.of("")):
            going_on.add(fleet)
            # It begins with the first few agents, and the rest follow within seconds.
            if snapshot.agents_lost > fleet.agents_lost and fleet.opened >= self._started:
                fleet.agents_lost = snapshot.agents_lost
                fleet.incident = dataclasses.replace(fleet.incident, summary=snapshot.fleet_event)
                self._grew([fleet], snapshot)
        for followed in going_on ^ self._open:
            earlier = followed.opened < self._started and not followed.seen
            if followed in going_on:
                followed.ended = None
                self._open.add(followed)
            elif earlier and not self._settled:
                continue
            else:
                # Of an incident that the first release stored, neither its beginning nor its end is known.
                unknown = self._started if followed.incident.began else followed.incident.time
                followed.ended = unknown if earlier else now
                self._open.remove(followed)
            self._save(followed, None)
        for followed in going_on:
            followed.seen = True

    def _grew(self, grown: Iterable[FollowedIncident], snapshot: Snapshot) -> None:
        for followed in grown:
            followed.ended = None
            self._open.add(followed)
            self._save(followed, snapshot if followed.rounds <= AMENDMENTS else None)

    def _save(self, followed: FollowedIncident, snapshot: Snapshot | None) -> None:
        self._pending[followed] = snapshot or self._pending.get(followed)
        if followed not in self._busy:
            self._busy[followed] = spawn(self._work(followed, self._grouping.fleet_events), "an incident")

    async def _work(self, followed: FollowedIncident, fleet_events: int) -> None:
        try:
            incident = followed.incident
            if (
                incident.group
                and incident.state is State.UNREACHABLE
                and not (followed.rounds or followed.sealed)
            ):
                # This agent may be the first of many, whose loss is one incident.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), FLEET_WAIT)
                if self._grouping.fleet_events != fleet_events:
                    self._grouping.drop(followed)
                    self._open.discard(followed)
                    return
            while followed in self._pending:
                snapshot = self._pending.pop(followed)
                try:
                    async with self._slots:
                        await self._write(followed, snapshot)
                except Exception as error:
                    self._repeats.warn(
                        "gather", f"the evidence of an incident was lost: {error!r}", trace=True
                    )
        finally:
            del self._busy[followed]
            self._pending.pop(followed, None)

    async def _write(self, followed: FollowedIncident, snapshot: Snapshot | None) -> None:
        assert self._store is not None
        before = followed.incident
        if snapshot is None or (followed.sealed and (followed.rounds or before.folder)):
            await self._store.save_headline(dataclasses.replace(before, ended=followed.ended))
            return
        followed.rounds += 1
        found = await gather(self._monitor, snapshot, before, set(before.culprits))
        if (amended := followed.incident) is not before:
            # More culprits were added meanwhile. The first verdict that named one stays.
            verdict = found if before.culprits else amended
            found = dataclasses.replace(
                found, state=verdict.state, summary=verdict.summary, culprits=amended.culprits
            )
        followed.incident = found
        await self._store.save(dataclasses.replace(found, ended=followed.ended), first=followed.rounds == 1)


def _matters(event: Event) -> bool:
    """Whether a group has changed, or a worker has failed or may have recovered."""
    unwell = event.state in FAILING or event.previous in FAILING or event.previous is State.SUSPECT
    return event.kind in _VERDICTS or (event.kind in (Kind.STATE, Kind.GONE) and unwell)
