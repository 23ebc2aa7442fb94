"""What a table keeps across the agent's own death: learned deadlines, restarts, endings and holds."""

import hashlib
import json
import time
from typing import Any

import msgspec

from heartbeat.agent.embedded_monitor import FactStore
from heartbeat.core.model.report import Report
from heartbeat.core.model.view import json_safe
from heartbeat.core.progress.judge import Judge
from heartbeat.core.progress.table import Key, LocalWorker, WorkerTable
from heartbeat.system.logs import log

_PREFIX = "agent/1/"
_LEARNED_EVERY = 2.0
_TOUCH_EVERY = 60.0  # So that a later start can tell how long ago a worker was last seen.
_ABANDONED_AFTER = 7 * 86400.0


class _Saved(msgspec.Struct, kw_only=True):
    """Times are Unix seconds, since the monotonic clock starts again with the host."""

    key: Key
    wanted: Key
    incarnation: str
    restarts: int
    learned: Any
    judged_at: float
    held_until: float | None = None
    ended_at: float | None = None
    report: Report | None = None


class SavedWorkers:
    """`subject` says what is watched. What was saved about another subject is never applied."""

    def __init__(self, store: FactStore, table: WorkerTable, subject: str, *, list_ended: bool) -> None:
        self._store, self._table, self._list_ended = store, table, list_ended
        self._prefix = f"{_PREFIX}{hashlib.sha256(ascii(subject).encode()).hexdigest()[:16]}/"
        self._saved: dict[Key, tuple[object, ...]] = {}
        self._revision = 0
        self._due = 0.0

    def restore(self, now: float) -> None:
        offset = time.time() - now
        for name, value in self._store.recall_all(_PREFIX).items():
            try:
                saved = msgspec.convert(value, _Saved, strict=False)
            except msgspec.ValidationError as error:
                log.warning("the history's note %s cannot be read and is left out: %s", name, error)
                continue
            age, ours = now + offset - saved.judged_at, name.startswith(self._prefix)
            # An agent finds its living workers again after an outage of any length.
            over = ours and age > self._table.retention and (saved.report or not self._list_ended)
            if over or (not ours and age > _ABANDONED_AFTER):
                self._store.remember(name, None)
            elif ours:
                self._table.restore(self._entry(saved, now, offset))
                self._saved[saved.key] = ()

    def save(self, now: float) -> None:
        if self._table.revision == self._revision and now < self._due:
            return
        self._revision, self._due = self._table.revision, now + _LEARNED_EVERY
        entries = self._table.entries
        for key in self._saved.keys() - entries.keys():
            del self._saved[key]
            self._store.remember(self._name(key), None)
        for key, entry in entries.items():
            if entry.report is None:
                continue
            learned = entry.judge.learned()
            touched = entry.judged_at // _TOUCH_EVERY
            gist = entry.incarnation, entry.held_until, entry.ended_at, learned, touched
            if gist != self._saved.get(key):
                self._saved[key] = gist
                self._store.remember(self._name(key), _plain(entry, learned, now))

    def _name(self, key: Key) -> str:
        return self._prefix + json.dumps(key)

    def _entry(self, saved: _Saved, now: float, offset: float) -> LocalWorker:
        entry = LocalWorker(
            saved.key, Judge(self._table.settings, saved.learned), saved.incarnation, saved.wanted
        )
        entry.restarts, entry.judged_at = saved.restarts, now
        if saved.held_until is not None:
            entry.held_until = saved.held_until - offset
        if saved.ended_at is not None and self._list_ended:
            entry.report, entry.judged_at = saved.report, min(saved.judged_at - offset, now)
            entry.ended_at = min(saved.ended_at - offset, now)
        return entry


def _plain(entry: LocalWorker, learned: Any, now: float) -> Any:
    offset = time.time() - time.monotonic()
    saved = _Saved(
        key=entry.key,
        wanted=entry.wanted,
        incarnation=entry.incarnation,
        restarts=entry.restarts,
        learned=learned,
        judged_at=entry.judged_at + offset,
        held_until=entry.held_until + offset if entry.held_until > now else None,
        ended_at=None if entry.ended_at is None else entry.ended_at + offset,
        report=None if entry.ended_at is None else entry.report,
    )
    return json_safe(msgspec.to_builtins(saved))
