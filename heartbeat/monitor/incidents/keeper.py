"""Keeps an incident for each trouble, and has its evidence saved before anything destroys it.

Which failures are one incident, and when it ends, is for the episodes to say (core/fleet/incidents.py).
"""

import asyncio
import builtins
import contextlib
import dataclasses
import time
from collections.abc import Iterable
from pathlib import Path

from heartbeat.core.errors import HeartbeatError, NotFoundError
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.incident import Incident, merged
from heartbeat.core.model.view import Group
from heartbeat.core.parsing.durations import without_ages
from heartbeat.core.text import quote
from heartbeat.monitor.history.archive import with_evidence
from heartbeat.monitor.incidents.evidence import EvidenceSource, gather
from heartbeat.monitor.incidents.from_episodes import adopt
from heartbeat.monitor.incidents.peers import once_more_wait, waiting_in, with_waits
from heartbeat.monitor.incidents.store import IncidentStore
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.logs import Repeats
from heartbeat.system.loop import cancel
from heartbeat.system.tasks import spawn

AMENDMENTS = 20

_AT_ONCE = 4
_ENDED_KEPT = 1000  # In memory, should they begin again.
_EXPLAINED_WITHIN = 3.0
_SAVE_SECONDS = 15.0
_STOP_SECONDS = 5.0


@dataclasses.dataclass(slots=True, eq=False)
class _Kept:
    incident: Incident  # Without its evidence.
    rounds: int = 0  # Of gathering evidence. That of an earlier run of the daemon counts as one.
    changed: bool = False  # Since it was last saved.
    snapshot: Snapshot | None = None  # From which more evidence is to be gathered.
    peers: Snapshot | None = None  # In which more ranks wait than its evidence has.


class Incidents:
    """With no folder it gathers nothing."""

    def __init__(self, folder: Path | None, episodes: Episodes, monitor: EvidenceSource) -> None:
        self.own_url = ""  # Where the status page listens.
        self.external_url = ""  # Where people reach it.
        self._store = IncidentStore(folder) if folder else None
        self._episodes, self._monitor = episodes, monitor
        self._open: dict[str, _Kept] = {}
        self._ended: dict[str, _Kept] = {}  # The oldest first.
        self._busy: dict[_Kept, asyncio.Task[None]] = {}
        self._watching_peers: dict[_Kept, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._stopped = False
        self._repeats = Repeats()

    async def start(self) -> None:
        for incident in await self._store.earlier() if self._store else ():
            (self._open if incident.ended is None else self._ended)[incident.id] = _Kept(incident, rounds=1)
        adopt(self._episodes, [kept.incident for kept in self._open.values()])

    async def stop(self) -> None:
        """A job that crashed takes its sidecar with it, so what is under way gets a moment to finish."""
        self._stopped = True
        await cancel(list(self._watching_peers.values()))
        if self._busy:
            await asyncio.wait(self._busy.values(), timeout=_STOP_SECONDS)
        await cancel(list(self._busy.values()))

    @property
    def revision(self) -> int:
        """Grows whenever an incident is saved."""
        return self._store.revision if self._store else 0

    async def list(self, group: str = "") -> builtins.list[Incident]:
        """Newest first, without their evidence. A fleet event is listed for every group."""
        found = await self._store.headlines() if self._store else []
        wanted = [_in_hindsight(one) for one in found if not group or one.group in (group, "")]
        return sorted(wanted, key=lambda one: one.time, reverse=True)

    async def get(self, id: str) -> Incident:
        if self._store is None:
            raise NotFoundError(f"there is no incident {quote(id)}: this daemon keeps none")
        return _in_hindsight(await self._store.get(id))

    async def saved(self, group: str) -> None:
        """Wait, though not for ever, until the evidence on this group's failures so far is written."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_SECONDS):
                await self._monitor.events.flush()
                if tasks := [task for kept, task in self._busy.items() if kept.incident.group == group]:
                    await asyncio.wait(tasks)

    @property
    def page(self) -> str:
        return self.external_url or self.own_url

    def link(self, group: str, worker: str = "", *, failing: bool = True) -> str:
        """The address of the worker's or group's latest incident on the status page, or else of the page."""
        own = self._episodes.get(Subject(group, worker)) if failing else None
        if own and (kept := self._find(own.incident)):
            return self.link_to(kept.incident)
        latest = max(self._going_on(group, flags=not failing), key=lambda one: one.time, default=None)
        return self.link_to(latest) if latest else self.page

    def link_to(self, incident: Incident) -> str:
        return self.page and f"{self.page}#incident={incident.id}"

    def current(self, group: Group) -> builtins.list[Incident]:
        """Those behind a failing group's state."""
        return self._going_on(group.name, flags=False)

    def groups_with_open_ones(self) -> set[str]:
        return {kept.incident.group for kept in self._open.values()}

    def unexplained(self) -> set[str]:
        """The groups that have just failed, and whose stacks may yet add a line to their summary."""
        since = time.time() - _EXPLAINED_WITHIN
        return {kept.incident.group for kept in self._busy if kept.incident.time > since} - {""}

    def note(self, incidents: Iterable[Incident]) -> None:
        """Take incidents as their episodes now have them."""
        snapshot = None
        for latest in incidents if self._store and not self._stopped else ():
            kept = self._find(latest.id) or _Kept(latest)
            before, kept.incident = kept.incident, merged(kept.incident, latest)
            if kept.rounds and kept.incident == before:
                continue
            again = before.ended is not None and latest.ended is None
            grew = again or (before.culprits, before.summary) != (
                kept.incident.culprits,
                kept.incident.summary,
            )
            if (grew or not kept.rounds) and kept.rounds <= AMENDMENTS:
                kept.snapshot = snapshot = snapshot or self._monitor.snapshot()
            self._open.pop(latest.id, None)
            self._ended.pop(latest.id, None)
            (self._open if latest.ended is None else self._ended)[latest.id] = kept
            self._save_soon(kept)
        while len(self._ended) > _ENDED_KEPT:
            del self._ended[next(iter(self._ended))]

    def _find(self, id: str) -> _Kept | None:
        return self._open.get(id) or self._ended.get(id)

    def _going_on(self, group: str, *, flags: bool) -> builtins.list[Incident]:
        episodes = self._episodes.open_in(group, time.monotonic())
        ids = dict.fromkeys(one.incident for subject, one in episodes.items() if bool(subject.flag) == flags)
        return [kept.incident for kept in map(self._find, ids) if kept]

    def _save_soon(self, kept: _Kept) -> None:
        kept.changed = True
        if kept not in self._busy:
            self._busy[kept] = spawn(self._keep_saving(kept), "an incident")

    async def _watch_peers(self, kept: _Kept, known: int) -> None:
        """Apart from the saving, for which an action waits."""
        try:
            if snapshot := await once_more_wait(self._monitor.snapshot, kept.incident.group, known):
                kept.peers = snapshot
                self._save_soon(kept)
        finally:
            del self._watching_peers[kept]

    async def _keep_saving(self, kept: _Kept) -> None:
        try:
            while kept.changed:
                await self._monitor.events.flush()  # They are part of the evidence.
                async with self._slots:
                    snapshot, kept.snapshot, kept.changed = kept.snapshot, None, False
                    await self._save(kept, snapshot)
                    if kept.peers:
                        await self._save_peers(kept, kept.peers)
        except Exception as error:
            self._repeats.warn("gather", f"the evidence of an incident was lost: {error!r}", trace=True)
        finally:
            del self._busy[kept]

    async def _save(self, kept: _Kept, snapshot: Snapshot | None) -> None:
        assert self._store is not None
        incident = before = kept.incident
        if snapshot is None:
            await self._store.save_headline(incident)
            return
        kept.rounds += 1
        with contextlib.suppress(HeartbeatError):  # It has been pruned, and gets its evidence anew.
            if kept.rounds > 1:
                incident = with_evidence(incident, await self._store.get(incident.id))
        found = await gather(self._monitor, snapshot, incident, set(incident.culprits))
        # Gathering adds the user's line to the summary. The episodes may have had news meanwhile.
        summary = found.summary if kept.incident.summary == before.summary else kept.incident.summary
        hosts = {worker.host for worker in found.workers if worker.name in found.culprits}
        kept.incident = dataclasses.replace(kept.incident, summary=summary, hosts=tuple(sorted(hosts - {""})))
        await self._store.save(with_evidence(kept.incident, found), first=kept.rounds == 1)
        if not (found.flag or self._stopped or kept in self._watching_peers):
            self._watching_peers[kept] = spawn(
                self._watch_peers(kept, waiting_in(found)), "an incident's peers"
            )

    async def _save_peers(self, kept: _Kept, snapshot: Snapshot) -> None:
        assert self._store is not None
        kept.peers = None
        with contextlib.suppress(HeartbeatError):  # It has been pruned.
            found = await with_waits(await self._store.get(kept.incident.id), snapshot)
            await self._store.save(with_evidence(kept.incident, found), first=False)


def _in_hindsight(incident: Incident) -> Incident:
    """Its sentence gives an age as of the verdict, which would contradict the length that is shown beside it."""
    return dataclasses.replace(incident, summary=without_ages(incident.summary))
