"""The membership and the holds, kept in the history so that a restarted monitor goes on where it was."""

import msgspec
from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry, Key, WatchedTarget
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.report import Report
from heartbeat.core.model.verdict import Member, Verdict
from heartbeat.monitor.history import History

_PREFIX = "roster/1/"  # As the first release wrote it. The number is the version of the format below.
_UNCLAIMED_FOR = 600.0  # Discovery has this long to name a target again.


class _Stored(msgspec.Struct, kw_only=True):
    """Times are Unix seconds."""

    target: str
    host: str
    name: str
    report: Report
    seen_at: float
    verdict: Verdict
    since: float
    restarts: int
    held_until: float | None = None


class SavedFleet:
    def __init__(self, history: History, membership: Membership, now: float) -> None:
        self._history, self._membership = history, membership
        self._unclaimed: dict[str, dict[str, _Stored]] = {}
        self._claim_by = now + _UNCLAIMED_FOR
        for key, value in history.recall_all(_PREFIX).items():
            try:
                stored = msgspec.convert(value, _Stored)
            except msgspec.ValidationError:
                continue
            self._unclaimed.setdefault(stored.target, {})[key] = stored

    def restore(self, watched: WatchedTarget, now: float) -> None:
        """Workers come back with their target, so another list of targets shows none of an earlier one's."""
        scheduler, epoch = self._membership.scheduler, self._membership.verdicts.epoch
        for key, stored in self._unclaimed.pop(watched.key, {}).items():
            watched.host = stored.host
            member = Member(
                name=stored.name,
                agent=watched.key,
                host=stored.host,
                report=stored.report,
                seen_at=min(stored.seen_at - epoch, now),
                verdict=stored.verdict,
                since=min(stored.since - epoch, now),
                restarts=stored.restarts,
            )
            self._membership.restore(watched, member, now)
            if (entry := scheduler.find(member.report.group, member.name)) is None:
                self._history.remember(key, None)
            elif stored.held_until is not None and entry.watched is watched:
                self._membership.hold([entry], stored.held_until - epoch)

    def save(self, key: Key, entry: Entry | None) -> None:
        stored = None
        if entry is not None and (member := entry.published) is not None:
            epoch = self._membership.verdicts.epoch
            stored = _Stored(
                target=member.agent,
                host=member.host,
                name=member.name,
                report=replace(member.report, numbers={}, phase_seconds={}, nonfinite=None),
                seen_at=member.seen_at + epoch,
                verdict=member.verdict,
                since=member.since + epoch,
                restarts=member.restarts,
                held_until=None if entry.held_until is None else entry.held_until + epoch,
            )
        self._history.remember(_PREFIX + msgspec.json.encode(key).decode(), stored)

    def expire(self, now: float) -> None:
        if self._unclaimed and now > self._claim_by:
            for workers in self._unclaimed.values():
                for key, stored in workers.items():
                    if self._membership.scheduler.find(stored.report.group, stored.name) is None:
                        self._history.remember(key, None)
            self._unclaimed.clear()
