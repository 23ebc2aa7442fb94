"""The membership and the holds, kept in the history so that a restarted monitor goes on where it was."""

import msgspec
from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry, Key, Reports, WatchedTarget
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import FAILING
from heartbeat.core.model.verdict import Member, Verdict
from heartbeat.monitor.history import History

_PREFIX = "roster/1/"  # As the first release wrote it. The number is the version of the format below.
_FAILURES_PREFIX = "failures/1/"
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
    """A sidecar's agent remembers its workers itself. Its monitor keeps `failures_only`, to tell of each once."""

    def __init__(
        self, history: History, membership: Membership, now: float, *, failures_only: bool = False
    ) -> None:
        self._failures_only = failures_only
        self._prefix = _FAILURES_PREFIX if failures_only else _PREFIX
        self._history, self._membership = history, membership
        self._unclaimed: dict[str, dict[str, _Stored]] = {}
        self._claim_by = now + _UNCLAIMED_FOR
        for key, value in history.recall_all(self._prefix).items():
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

    def restore_failures(self, watched: WatchedTarget, reports: Reports, now: float) -> None:
        """Before the agent's first report: list again the failures that it still has, and forget the rest."""
        found = {key: stored for workers in self._unclaimed.values() for key, stored in workers.items()}
        self._unclaimed = {watched.key: {}}
        for key, stored in found.items():
            report = reports.get(stored.report.incarnation)
            if report and report.state is stored.verdict.state:
                self._unclaimed[watched.key][key] = stored
            else:
                self._history.remember(key, None)
        self.restore(watched, now)

    def save(self, key: Key, entry: Entry | None) -> None:
        stored = None
        member = entry and entry.published
        if entry and member and (member.verdict.state in FAILING or not self._failures_only):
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
        self._history.remember(self._prefix + msgspec.json.encode(key).decode(), stored)

    def expire(self, now: float) -> None:
        if self._unclaimed and now > self._claim_by:
            for workers in self._unclaimed.values():
                for key, stored in workers.items():
                    if self._membership.scheduler.find(stored.report.group, stored.name) is None:
                        self._history.remember(key, None)
            self._unclaimed.clear()
