"""The agent in the same process, as a sidecar's own monitor sees it."""

import time
from collections.abc import Callable, Sequence

from heartbeat.core.fleet.entries import Sample, WatchedTarget
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.report import Report
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.monitor.incidents.keeper import Incidents
from heartbeat.monitor.saved_fleet import SavedFleet
from heartbeat.rpc.control import Standing


class LocalAgent:
    def __init__(
        self,
        watched: WatchedTarget,
        membership: Membership,
        settle: Callable[[], None],
        incidents: Incidents,
        saved: SavedFleet,
    ) -> None:
        self._watched, self._membership, self._settle = watched, membership, settle
        self._incidents, self._saved = incidents, saved

    def report(self, reports: Sequence[Report], revision: int) -> None:
        sample = Sample(time.monotonic(), {report.incarnation: report for report in reports})
        if not self._watched.has_answered:
            self._saved.restore_listed(self._watched, sample.reports, sample.at)
        if self._membership.heard(self._watched, "local", revision, sample):
            self._settle()

    def advise(self, coordinator: str, groups: Sequence[GroupAdvice], valid_seconds: float) -> None:
        roster, entries = self._membership.roster, self._watched.entries
        if not self._membership.advisers.take(coordinator, groups, time.monotonic() + valid_seconds):
            return
        for advice in groups:
            roster.drain(entries[known] for known in advice.draining if known in entries)
        for entry in entries.values():
            roster.touch(entry)
        self._settle()

    def standing(self, incarnation: str) -> Standing:
        entry = self._watched.entries.get(incarnation)
        if entry is None or (verdict := entry.shown) is None:
            return Standing(False, False)
        actionable = verdict.allows_action(entry.report)
        if advice := self._membership.advisers.widest(entry.group):
            return Standing(actionable, entry.drain, incarnation in advice.given_up, advice.checkpointed)
        return Standing(actionable, entry.drain)

    async def evidence_saved(self, group: str) -> None:
        await self._incidents.saved(group)
