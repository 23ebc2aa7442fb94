"""The workers, holds and episodes of a monitor, stored so that after a restart it goes on where it was."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import Entry, Key, Reports, WatchedTarget
from heartbeat.core.fleet.episode import Episode
from heartbeat.core.fleet.episodes import Subject
from heartbeat.core.model.verdict import Member
from heartbeat.system.saved_rows import Facts, Rows, SavedWorker, StoredRows

# The number in each is the version of its format.
_FLEET_PREFIX, _EPISODE_PREFIX = "roster/1/", "episode/1/"
_UNCLAIMED_FOR = 600.0  # Discovery has this long to name a target again.


class SavedFleet:
    """An `embedded` monitor has no rows of its own. It is given those of its agent."""

    def __init__(self, history: Facts, core: MonitorCore, now: float, *, embedded: bool = False) -> None:
        self._history, self._core, self._membership = history, core, core.membership
        self.rows: Rows | None = (
            None if embedded else StoredRows(history, _FLEET_PREFIX, lambda: core.verdicts.epoch)
        )
        self._unclaimed: dict[str, dict[Key, SavedWorker]] = {}  # By target.
        self._started, core.scheduler.restoring = now, True
        for key, value in history.recall_all(_EPISODE_PREFIX).items():
            try:
                subject = msgspec.json.decode(key.removeprefix(_EPISODE_PREFIX), type=Subject)
                core.verdicts.episodes.restore(
                    subject, msgspec.convert(value, Episode).shifted(-core.verdicts.epoch)
                )
            except msgspec.DecodeError:
                continue
        if embedded:
            self._unclaimed[""] = {}  # Restoring goes on until its agent has reported.
        for worker, row in self._load().items():
            self._unclaimed.setdefault(row.target, {})[worker] = row

    def restore(self, watched: WatchedTarget, now: float) -> None:
        """Workers come back with their target, so another list of targets shows none of an earlier one's."""
        for key, row in self._unclaimed.pop(watched.key, {}).items():
            watched.host = row.host or watched.host
            if row.report and row.verdict:
                member = Member(
                    name=key[1],
                    agent=watched.key,
                    host=watched.host,
                    report=row.report,
                    seen_at=min(row.seen_at, now),
                    verdict=row.verdict,
                    since=min(row.since, now),
                    found=now,
                    slowdown=row.slowdown,
                    restarts=row.restarts + row.replacements,
                )
                self._membership.restore(watched, member, row.listed_by, now)
            if (entry := self._core.roster.find(*key)) is None:
                self._put(key, None)
            elif row.held_until is not None and entry.watched is watched:
                self._core.roster.hold([entry], row.held_until)

    def restore_listed(self, watched: WatchedTarget, reports: Reports, now: float) -> None:
        """In a sidecar, before its agent's first report: list again the workers that it still has.

        So nothing that was told of them is told again.
        """
        self._unclaimed = {
            watched.key: {key: row for key, row in self._load().items() if row.incarnation in reports}
        }
        self.restore(watched, now)
        self.expire(now)

    def save(self, workers: Iterable[Key], subjects: Iterable[Subject]) -> None:
        """Those that have changed."""
        verdicts = self._core.verdicts
        for subject in subjects:
            episode = verdicts.episodes.get(subject)
            name = _EPISODE_PREFIX + msgspec.json.encode(subject).decode()
            self._history.remember(name, episode and episode.shifted(verdicts.epoch))
        for key in workers:
            self._put(key, _row(self._core.roster.find(*key)))

    def expire(self, now: float) -> None:
        """Forget what no target has claimed in time."""
        if self._core.scheduler.restoring and (not self._unclaimed or now > self._started + _UNCLAIMED_FOR):
            for workers in self._unclaimed.values():
                for key in workers:
                    if self._core.roster.find(*key) is None:
                        self._put(key, None)
            self._unclaimed.clear()
            self._core.end_restoring(self._started)

    def _load(self) -> dict[Key, SavedWorker]:
        return self.rows.load() if self.rows else {}

    def _put(self, key: Key, row: SavedWorker | None) -> None:
        if self.rows:
            self.rows.put(key, row)


def _row(entry: Entry | None) -> SavedWorker | None:
    if entry is None or (member := entry.published) is None:
        return None
    return SavedWorker(
        target=member.agent,
        host=member.host,
        listed_by=entry.listed_by,
        report=replace(member.report, numbers={}, phase_seconds={}),
        seen_at=member.seen_at,
        verdict=member.verdict,
        since=member.since,
        slowdown=member.slowdown,
        restarts=member.restarts,
        held_until=entry.held_until,
    )
