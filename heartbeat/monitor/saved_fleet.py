"""The workers, holds and episodes of a monitor, stored so that after a restart it goes on where it was."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import Entry, Key, Reports, WatchedTarget
from heartbeat.core.fleet.episode import Episode, Spell
from heartbeat.core.fleet.episodes import Subject
from heartbeat.core.model.verdict import Member
from heartbeat.system.saved_rows import Facts, Rows, SavedWorker, StoredRows

# The number in each is the version of its format.
_FLEET_PREFIX, _EPISODE_PREFIX, _FORGOTTEN_PREFIX = "roster/1/", "episode/1/", "forgotten/1/"
_EPISODE_TIMES = (
    "stopped_at",
    "flaps_until",
    "opened",
    "changed_at",
    "confirmed_at",
    "unbroken_since",
    "unseen_until",
)
_UNCLAIMED_FOR = 600.0  # Discovery has this long to name a target again.

K = TypeVar("K")
V = TypeVar("V")


class SavedFleet:
    """An `embedded` monitor has no rows of its own. It is given those of its agent.

    `stopped_at` is the Unix time up to which the daemon's last run watched.
    """

    def __init__(
        self, history: Facts, core: MonitorCore, now: float, stopped_at: float, *, embedded: bool = False
    ) -> None:
        self._history, self._core, self._membership = history, core, core.membership
        self.rows: Rows | None = (
            None if embedded else StoredRows(history, _FLEET_PREFIX, lambda: core.verdicts.epoch)
        )
        self._unclaimed: dict[str, dict[Key, SavedWorker]] = {}  # By target.
        self._started, core.scheduler.restoring = now, True
        epoch = core.verdicts.epoch
        for subject, episode in self._recall(_EPISODE_PREFIX, Subject, Episode):
            episode = _shifted(episode, -epoch)
            episode.lose_sight(min(stopped_at - epoch, now), now)
            core.verdicts.episodes.restore(subject, episode)
        forgotten = sorted(self._recall(_FORGOTTEN_PREFIX, tuple[str, str], float), key=lambda one: one[1])
        core.roster.forgotten = {key: until - epoch for key, until in forgotten}
        self._forgotten = set(core.roster.forgotten)  # Those that are stored.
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
            elif entry.watched is watched:
                entry.has_replaced = row.has_replaced
                if row.held_until is not None:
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
            self._remember(_EPISODE_PREFIX, subject, episode and _shifted(episode, verdicts.epoch))
        if (forgotten := self._core.roster.forgotten).keys() != self._forgotten:
            for key in forgotten.keys() ^ self._forgotten:
                self._remember(
                    _FORGOTTEN_PREFIX, key, forgotten[key] + verdicts.epoch if key in forgotten else None
                )
            self._forgotten = set(forgotten)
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

    def _recall(self, prefix: str, key_type: type[K], value_type: type[V]) -> Iterator[tuple[K, V]]:
        for name, value in self._history.recall_all(prefix).items():
            with contextlib.suppress(msgspec.DecodeError):
                yield (
                    msgspec.json.decode(name.removeprefix(prefix), type=key_type),
                    msgspec.convert(value, value_type),
                )

    def _remember(self, prefix: str, key: object, value: object) -> None:
        self._history.remember(prefix + msgspec.json.encode(key).decode(), value)

    def _load(self) -> dict[Key, SavedWorker]:
        return self.rows.load() if self.rows else {}

    def _put(self, key: Key, row: SavedWorker | None) -> None:
        if self.rows:
            self.rows.put(key, row)


def _shifted(episode: Episode, seconds: float) -> Episode:
    """The same on another clock. It is stored in Unix time, as the monotonic clock restarts with the host."""
    spells = [
        Spell(one.state, one.began + seconds, one.found + seconds, one.ended and one.ended + seconds)
        for one in episode.spells
    ]
    times = {name: at + seconds for name in _EPISODE_TIMES if (at := getattr(episode, name))}
    return replace(episode, spells=spells, carriers=None, **times)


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
        has_replaced=entry.has_replaced,
    )
