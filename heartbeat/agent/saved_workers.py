"""What a sidecar keeps across its own death: learned deadlines, restarts, endings, holds, and what it has shown.

Each worker has one row, which the agent makes and forgets. The sidecar's monitor adds its verdict to that row.
"""

import hashlib
import time

from msgspec.structs import replace

from heartbeat.agent.poller import Poller
from heartbeat.core.progress.judge import Judge
from heartbeat.core.progress.table import Key, LocalWorker, WorkerTable
from heartbeat.system.saved_rows import Facts, SavedWorker, StoredRows

_PREFIX = "agent/1/"
_SHOWN_BY_EARLIER_RELEASES = "failures/1/"  # Their sidecars kept a second row for the verdict.
_LEARNED_EVERY = 2.0
_TOUCH_EVERY = 60.0  # So that a later start can tell how long ago a worker was last seen.
_ABANDONED_AFTER = 7 * 86400.0


class SavedWorkers:
    """`subject` says what is watched. What was saved about another subject is never applied.

    Give it the `poller` where the workers may outlive the sidecar.
    """

    def __init__(
        self,
        facts: Facts,
        table: WorkerTable,
        subject: str,
        *,
        list_ended: bool,
        poller: Poller | None = None,
    ) -> None:
        self._poller = poller
        self._facts, self._table, self._list_ended = facts, table, list_ended
        self._prefix = f"{_PREFIX}{hashlib.sha256(ascii(subject).encode()).hexdigest()[:16]}/"
        self._stored = StoredRows(facts, self._prefix, _epoch)
        self._rows: dict[Key, SavedWorker] = {}
        self._revision = 0
        self._due = 0.0

    def restore(self, now: float) -> None:
        self._forget_other_subjects(now)
        for key, row in self._stored.load().items():
            # An agent finds its living workers again after an outage of any length.
            if now - row.judged_at > self._table.retention and (row.ended_at or not self._list_ended):
                self._stored.put(key, None)
            else:
                self._rows[key] = row
                self._table.restore(self._entry(key, row, now))
                # A time below zero is from before this boot, which no process has outlived.
                if self._poller and row.origin and row.judged_at > 0:
                    self._poller.resume(row.incarnation, row.origin, ended=row.ended_at is not None)
        earlier = StoredRows(self._facts, _SHOWN_BY_EARLIER_RELEASES, _epoch)
        for key, shown in earlier.load().items():
            self.put(key, shown)
            earlier.put(key, None)

    def save(self, now: float) -> None:
        if self._table.revision == self._revision and now < self._due:
            return
        self._revision, self._due = self._table.revision, now + _LEARNED_EVERY
        entries = self._table.entries
        for key in self._rows.keys() - entries.keys():
            del self._rows[key]
            self._stored.put(key, None)
        origins = self._poller.origins() if self._poller else {}
        for key, entry in entries.items():
            row = self._rows.get(key)
            if row := _updated(row, entry, now) if entry.report else row:
                self._store(key, replace(row, origin=origins.get(row.incarnation)))

    def load(self) -> dict[Key, SavedWorker]:
        """For the sidecar's monitor."""
        return dict(self._rows)

    def put(self, key: Key, row: SavedWorker | None) -> None:
        """For the sidecar's monitor: what it now shows of this worker, or None if it no longer lists it."""
        if (own := self._rows.get(key)) is None:
            return
        if row is None:
            self._store(key, replace(own, verdict=None))
        elif row.report and row.report.incarnation == own.incarnation:
            if own.ended_at is None:  # The agent's report of an ending is the fuller one.
                own = replace(own, report=row.report, seen_at=row.seen_at)
            shown = replace(own, verdict=row.verdict, since=row.since, slowdown=row.slowdown)
            self._store(
                key, replace(shown, has_replaced=row.has_replaced, replacements=row.restarts - own.restarts)
            )

    def _store(self, key: Key, row: SavedWorker) -> None:
        if row != self._rows.get(key):
            self._rows[key] = row
            self._stored.put(key, row)

    def _entry(self, key: Key, row: SavedWorker, now: float) -> LocalWorker:
        entry = LocalWorker(key, Judge(self._table.settings, row.learned), row.incarnation, row.wanted)
        entry.restarts, entry.judged_at = row.restarts, now
        if row.held_until is not None:
            entry.held_until = row.held_until
        if row.ended_at is not None and self._list_ended:
            entry.report, entry.judged_at, entry.ended_at = (
                row.report,
                min(row.judged_at, now),
                min(row.ended_at, now),
            )
        return entry

    def _forget_other_subjects(self, now: float) -> None:
        """Those that have not been watched for a week."""
        prefixes = {name.partition("[")[0] for name in self._facts.recall_all(_PREFIX)}
        for prefix in prefixes - {self._prefix}:
            other = StoredRows(self._facts, prefix, _epoch)
            for key, row in other.load().items():
                if now - row.judged_at > _ABANDONED_AFTER:
                    other.put(key, None)


def _updated(row: SavedWorker | None, entry: LocalWorker, now: float) -> SavedWorker:
    """The row with the agent's part up to date. A verdict on an earlier incarnation is dropped."""
    if row is None or row.incarnation != entry.incarnation:
        row = SavedWorker(incarnation=entry.incarnation, wanted=entry.wanted, judged_at=entry.judged_at)
    if entry.ended_at is not None:
        at = entry.judged_at
        row = replace(row, ended_at=entry.ended_at, report=entry.report, seen_at=at, judged_at=at)
    elif abs(entry.judged_at - row.judged_at) >= _TOUCH_EVERY:
        row = replace(row, judged_at=entry.judged_at)
    held_until = entry.held_until if entry.held_until > now else None
    return replace(row, restarts=entry.restarts, learned=entry.judge.learned(), held_until=held_until)


def _epoch() -> float:
    return time.time() - time.monotonic()
