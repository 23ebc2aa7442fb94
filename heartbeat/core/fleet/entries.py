"""What a monitor keeps about each agent and each worker."""

from array import array
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from heartbeat.core.fleet.flapping import Damper
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, Flag
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Member, Outage, Verdict

Key = tuple[str, str]  # Group and name.
Reports = Mapping[str, Report]  # By incarnation.


class Sample:
    """One reply. Most are replaced by the next before anyone looks, so it is read only on demand."""

    __slots__ = ("_read", "_value", "at")

    def __init__(self, at: float, value: Any, read: Callable[[Any], Reports] | None = None) -> None:
        self.at, self._value, self._read = at, value, read

    @property
    def reports(self) -> Reports:
        if self._read is not None:
            self._value, self._read = self._read(self._value), None
        reports: Reports = self._value
        return reports


class WatchedTarget:
    """One target, and the workers that it reports."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.host = target.host
        self.incarnation = ""
        self.revision = -1
        self.sample = Sample(0.0, {})
        self.outage: Outage | None = None
        self.entries: dict[str, Entry] = {}  # By incarnation.
        self.closed = False  # The agent said that it exits.
        self.watched = True
        self.has_answered = False  # Ever, also before the monitor restarted.
        self.is_twin = False  # Its agent is listed through another address.
        self.advice_is_stale = True

    @property
    def own_incarnation(self) -> str:
        """That of the entry which stands for the target itself: a health server, or an agent with no workers."""
        return f"target:{self.target.key}"


class Row(Struct, frozen=True, kw_only=True):
    """A worker as published. It is replaced, never changed, so a snapshot only has to copy references."""

    group: str
    name: str
    link: WatchedTarget
    report: Report
    seen_at: float
    verdict: Verdict
    since: float
    restarts: int
    straggler_factor: float | None = None


class Entry:
    """One name in one group, through all its incarnations."""

    __slots__ = (
        "damper",
        "drain",
        "expires_at",
        "group",
        "held_until",
        "link",
        "listed_by",
        "name",
        "rates",
        "report",
        "restarts",
        "row",
        "seen_at",
        "unconfirmed",
    )

    def __init__(self, name: str, link: WatchedTarget, report: Report, seen_at: float) -> None:
        self.group, self.name, self.link = report.group, name, link
        self.report, self.seen_at = report, seen_at
        self.restarts = report.restarts
        self.listed_by = ""  # The incarnation of the agent that last spoke of it.
        self.row: Row | None = None
        self.damper: Damper | None = None
        self.held_until: float | None = None
        self.expires_at: float | None = None
        self.unconfirmed = False  # Known from before a restart, ours or its agent's: the last verdict stands.
        self.drain = False  # Its group was told to stop during this incarnation.
        self.rates = array("f")

    @property
    def key(self) -> Key:
        return self.group, self.name

    @property
    def ended(self) -> bool:
        return self.report.state in ENDED

    @property
    def shown(self) -> Verdict | None:
        """The verdict published for this incarnation."""
        row = self.row
        return row.verdict if row and row.report.incarnation == self.report.incarnation else None

    def refresh(self) -> None:
        """Take the counters of the latest reply."""
        sample = self.link.sample
        if sample.at > self.seen_at and (report := sample.reports.get(self.report.incarnation)):
            if report.state is self.report.state:
                self.report, self.seen_at = report, sample.at

    def member(self) -> Member:
        shown, outage = self.shown, self.link.outage
        if self.unconfirmed and self.row and self.row.verdict.state in OUT_OF_TOUCH:
            outage = Outage(self.row.verdict.state, self.row.verdict.reason, self.row.since)
        return Member(
            name=self.name,
            host=self.link.host,
            report=self.report,
            seen_at=self.seen_at,
            outage=None if self.ended else outage,  # A sidecar exits with its job.
            held=self.held_until is not None or Flag.HELD in self.report.flags,
            shown=shown.state if shown else None,
        )
