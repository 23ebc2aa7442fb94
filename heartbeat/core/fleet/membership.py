"""Who is in the fleet: replies and outages go in, and each worker gets one name for as long as it is listed."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from heartbeat.core import limits
from heartbeat.core.fleet.entries import Entry, Row, Sample, WatchedTarget
from heartbeat.core.fleet.mass_loss import MassLoss
from heartbeat.core.fleet.naming import name_for
from heartbeat.core.fleet.verdicts import Board
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Outage
from heartbeat.core.model.view import Event, Kind

# A restarted agent may need this long to find all its workers again.
_TIME_TO_FIND = 15.0
_DRAIN_SPREADS_FOR = 10.0  # After the worker that was told first has ended.
_LOST = "gone when its agent came back; how it ended is unknown"


class Membership:
    def __init__(self, board: Board, retention: Callable[[str], float]) -> None:
        self.board = board
        self.links: dict[str, WatchedTarget] = {}
        self.mass_loss = MassLoss()
        self.refused = 0  # Workers left out for lack of room.
        self._retention = retention
        self._agents: dict[str, WatchedTarget] = {}  # By incarnation.
        self._timed: set[Entry] = set()

    def watch(self, target: Target) -> WatchedTarget:
        link = self.links.setdefault(target.key, WatchedTarget(target))
        link.target, link.watched, link.revision = target, True, -1
        for entry in link.entries.values():
            if not entry.ended:
                entry.expires_at = None
        return link

    def unwatch(self, link: WatchedTarget, now: float) -> None:
        """Scaling down is not failing: only workers that had failed stay, until their retention is over."""
        link.watched = False
        self._regained(link, now)
        self._release(link)
        for entry in list(link.entries.values()):
            state = entry.shown.state if entry.shown and not entry.ended else entry.report.state
            if state in FAILING and link.has_answered:
                kept_until = now + self._retention(entry.group)
                self._expire_at(
                    entry,
                    min(entry.expires_at, kept_until) if entry.ended and entry.expires_at else kept_until,
                )
            else:
                self._remove(entry, "its target was removed", now)
        self._forget_if_empty(link)

    def restore(self, link: WatchedTarget, row: Row, now: float) -> None:
        """List a worker as it was before the monitor restarted, until its agent is heard or missed."""
        if self.board.find(row.group, row.name) or row.report.incarnation in link.entries:
            return
        entry = Entry(row.name, link, row.report, row.seen_at)
        if entry.ended:
            if row.since + self._retention(row.group) <= now:
                return
            self._expire_at(entry, row.since + self._retention(row.group))
        elif row.verdict.state is State.UNREACHABLE:
            link.outage = Outage(State.UNREACHABLE, row.verdict.reason, row.since)
        entry.row, entry.restarts, entry.unconfirmed = row, row.restarts, not entry.ended
        link.entries[row.report.incarnation] = entry
        link.closed = all(entry.ended for entry in link.entries.values())
        link.has_answered = (
            row.report.state is not State.STARTING or row.report.incarnation != link.own_incarnation
        )
        self.board.add(entry, now)

    def heard(
        self, link: WatchedTarget, incarnation: str, revision: int, sample: Sample, *, closing: bool = False
    ) -> bool:
        """Take a reply. Whether it held more than new counters; if not, it has cost nothing for each worker."""
        if revision == link.revision and incarnation == link.incarnation and not link.outage and not closing:
            link.sample = sample
            return False
        now = sample.at
        self._release(link)
        self._regained(link, now)
        link.incarnation, link.revision, link.sample = incarnation, revision, sample
        link.outage, link.closed, link.has_answered = None, closing, True
        first = self._agents.setdefault(incarnation, link)
        if link.is_twin != (is_twin := first is not link and first.outage is None):
            link.is_twin, link.advice_is_stale = is_twin, True
        if is_twin:
            # One agent under two addresses: list its workers once, and look again at the next reply.
            link.revision, link.closed, link.sample = -1, True, Sample(now, {})
        else:
            self._agents[incarnation] = link
        reports = link.sample.reports
        for report in sorted(reports.values(), key=lambda report: report.state not in ENDED):
            self._take(link, report, now)
        for entry in [entry for known, entry in link.entries.items() if known not in reports]:
            self._miss(entry, now)
        self._trim(link, now)
        return True

    def missed(self, link: WatchedTarget, outage: Outage, now: float) -> bool:
        """The agent does not answer. Whether that is news."""
        before = link.outage
        living = [entry for entry in link.entries.values() if not entry.ended]
        if before is not None:
            if before.state is State.UNREACHABLE and outage.state is State.SUSPECT:
                return False
            outage = replace(outage, since=before.since)
            listed = living or link.closed
            if outage == before and listed and not any(entry.unconfirmed for entry in living):
                return False
        link.outage = outage
        for entry in living:
            entry.unconfirmed, entry.expires_at = False, None
            self.board.touch(entry)
        if not living and not link.closed:
            target = link.target
            own = Report(
                name=target.name,
                group=target.group or "default",
                incarnation=link.own_incarnation,
                state=State.STARTING,
            )
            self._take(link, own, now)
        if outage.state is State.UNREACHABLE and link.has_answered and not link.closed:
            if self.mass_loss.lose(link.target.key, len(self.links), outage.since, now):
                self._tell_of_fleet(State.UNREACHABLE, self.mass_loss.summary, now)
        return True

    def hold(self, entries: Iterable[Entry], until: float | None) -> None:
        for entry in entries:
            entry.held_until = until
            self._timed.add(entry)
            self.board.touch(entry)

    def drain(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not entry.drain and not entry.ended:
                entry.drain = True
                self.board.touch(entry)

    def expire(self, now: float) -> None:
        if self.mass_loss.lapse(now):
            self._tell_of_fleet(
                State.HEALTHY, "the agents that were lost at once stay lost, and now count one by one", now
            )
        for entry in list(self._timed):
            if entry.held_until is not None and entry.held_until <= now:
                self.hold([entry], None)
            if entry.expires_at is not None and entry.expires_at <= now:
                if entry.unconfirmed and entry.link.watched:
                    self._update(
                        entry, replace(entry.report, state=State.CRASHED, reason=_LOST, state_age=0), now
                    )
                else:
                    self._remove(entry, "its retention is over", now)
            elif entry.expires_at is None and entry.held_until is None:
                self._timed.discard(entry)

    def _take(self, link: WatchedTarget, report: Report, now: float) -> None:
        entry = link.entries.get(report.incarnation)
        if entry is not None:
            if (entry.group, entry.report.name) == (report.group, report.name):
                self._update(entry, report, now)
                return
            self._remove(entry, f"now listed as {report.name} in {report.group}", now)
        if report.state in ENDED and report.state_age >= self._retention(report.group):
            return
        if (name := name_for(self.board, link, report, now)) is None:
            return
        if holder := self.board.find(report.group, name):
            self._hand_over(holder, link, report, now)
        else:
            self._add(name, link, report, now)

    def _add(self, name: str, link: WatchedTarget, report: Report, now: float) -> None:
        if len(self.board.rows) >= limits.WORKERS_PER_MONITOR:
            self.refused += 1
            return
        entry = link.entries[report.incarnation] = Entry(name, link, report, now)
        self.board.add(entry, now)
        self._update(entry, report, now)

    def _hand_over(self, entry: Entry, link: WatchedTarget, report: Report, now: float) -> None:
        former = entry.link
        del former.entries[entry.report.incarnation]
        if report.incarnation != entry.report.incarnation:
            entry.restarts += max(1, report.restarts - entry.report.restarts)
            entry.drain = False
        entry.link, entry.report = link, report
        link.entries[report.incarnation] = entry
        self._forget_if_empty(former)
        self._update(entry, report, now)

    def _update(self, entry: Entry, report: Report, now: float) -> None:
        before, shown = entry.report, entry.shown
        entry.report, entry.seen_at = report, now
        entry.restarts = max(entry.restarts, report.restarts)
        entry.listed_by = entry.link.incarnation
        if Flag.HELD in before.flags and Flag.HELD not in report.flags:
            entry.held_until = None  # Released at the agent.
        if report.drains_group and not entry.drain:
            self._spread_drain(entry, now)
        if entry.ended:
            self._expire_at(entry, now - report.state_age + self._retention(entry.group))
        else:
            entry.expires_at = None
        if (
            entry.unconfirmed
            or not shown
            or shown.state in OUT_OF_TOUCH
            or before.essence() != report.essence()
        ):
            entry.unconfirmed = False
            self.board.touch(entry)

    def _spread_drain(self, source: Entry, now: float) -> None:
        """A report keeps its mark long after the order, which must not reach those who came later."""
        since_order = source.report.state_age
        if not source.ended or since_order < _DRAIN_SPREADS_FOR:
            peers = self.board.crews[source.group].entries.values()
            self.drain(peer for peer in peers if now - peer.seen_at + peer.report.age >= since_order - 1)
        source.drain = True

    def _miss(self, entry: Entry, now: float) -> None:
        """Its agent answers, but no longer speaks of it."""
        if entry.ended or (entry.unconfirmed and entry.expires_at is not None):
            return
        restarted = entry.listed_by != entry.link.incarnation
        if restarted and entry.row and entry.report.incarnation != entry.link.own_incarnation:
            entry.unconfirmed = True
            self._expire_at(entry, now + _TIME_TO_FIND)
        else:
            self._remove(entry, "its agent answers, and does not list it", now)

    def _trim(self, link: WatchedTarget, now: float) -> None:
        """An agent that keeps inventing workers fills only its own share."""
        extra = len(link.entries) - 2 * limits.WORKERS_PER_AGENT
        if extra > 0:
            unlisted = [entry for known, entry in link.entries.items() if known not in link.sample.reports]
            for entry in unlisted[:extra]:
                self._remove(entry, "its agent has too many workers to keep it", now)

    def _expire_at(self, entry: Entry, time: float) -> None:
        entry.expires_at = time
        self._timed.add(entry)

    def _remove(self, entry: Entry, reason: str, now: float) -> None:
        del entry.link.entries[entry.report.incarnation]
        self._timed.discard(entry)
        self.board.remove(entry, reason, now)
        self._forget_if_empty(entry.link)

    def _forget_if_empty(self, link: WatchedTarget) -> None:
        if not link.watched and not link.entries:
            self.links.pop(link.target.key, None)

    def _release(self, link: WatchedTarget) -> None:
        if self._agents.get(link.incarnation) is link:
            del self._agents[link.incarnation]

    def _regained(self, link: WatchedTarget, now: float) -> None:
        if self.mass_loss.regain(link.target.key):
            self._tell_of_fleet(
                State.HEALTHY, "the agents that were lost at once are back, or were removed", now
            )

    def _tell_of_fleet(self, state: State, reason: str, now: float) -> None:
        previous = State.UNREACHABLE if state is State.HEALTHY else State.HEALTHY
        time = now + self.board.epoch
        self.board.events.append(
            Event(time=time, kind=Kind.FLEET, previous=previous, state=state, reason=reason)
        )
