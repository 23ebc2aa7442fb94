"""The list of workers. Each keeps one name through its restarts, and stays for a while after it has ended."""

from collections.abc import Callable, Iterable
from itertools import takewhile

from msgspec.structs import replace

from heartbeat.core import limits
from heartbeat.core.fleet.entries import Entry, WatchedTarget, WorkerGroup
from heartbeat.core.fleet.mass_loss import MassLoss
from heartbeat.core.fleet.naming import SKEW, name_for
from heartbeat.core.fleet.recurrence import late_at, missed_run
from heartbeat.core.fleet.replacement import replaced
from heartbeat.core.fleet.verdicts import Verdicts
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.verdict import Member

_TIME_TO_FIND = 15.0  # A restarted agent may need this long to find all its workers again.
_DRAIN_SPREADS_FOR = 10.0  # After the worker that was told first has ended.
_LOST = "gone when its agent came back; how it ended is unknown"


class Roster:
    """`retention` says for how long a group lists a worker that has ended."""

    def __init__(self, verdicts: Verdicts, retention: Callable[[str], float]) -> None:
        self.verdicts, self.retention = verdicts, retention
        self.targets: dict[str, WatchedTarget] = {}
        self.groups: dict[str, WorkerGroup] = {}
        self.mass_loss = MassLoss(verdicts.tell_of_fleet)
        # The ended workers that we no longer list though their agents still do, by target and incarnation, each with
        # the time at which its retention is over.
        self.forgotten: dict[tuple[str, str], float] = {}
        self.refused = 0  # Workers left out for lack of room.
        # The groups that need a diagnosis, each with its workers that have changed. The scheduler takes them away.
        self.touched: dict[WorkerGroup, dict[Entry, None]] = {}
        self._timed: set[Entry] = set()  # Those that are held, or are due to leave.

    def find(self, group: str, name: str) -> Entry | None:
        found = self.groups.get(group)
        return found.entries.get(name) if found else None

    def touch(self, entry: Entry) -> None:
        """Note that more than the counters of this worker has changed."""
        self.touched.setdefault(self.groups[entry.group], {})[entry] = None
        entry.changed = True

    def reconsider(self, groups: Iterable[WorkerGroup] | None = None) -> None:
        """Have these groups, or else all, diagnosed again though none of their workers has changed."""
        for group in self.groups.values() if groups is None else groups:
            self.touched.setdefault(group, {})

    def take(self, watched: WatchedTarget, report: Report, now: float) -> None:
        """List what that agent says of one of its workers."""
        if (entry := watched.entries.get(report.incarnation)) is not None:
            if (entry.group, entry.report.name) == (report.group, report.name):
                self._update(entry, report, now)
                return
            self.remove(entry, f"now listed as {report.name} in {report.group}", now)
        if report.state in ENDED and (
            report.state_age >= self.retention(report.group)
            or (watched.key, report.incarnation) in self.forgotten
        ):
            return
        listed = self.groups[report.group].entries if report.group in self.groups else {}
        if (name := name_for(listed, watched, report, now)) is None:
            return
        if name in listed:
            self._hand_over(listed[name], watched, report, now)
        elif len(self.verdicts.members) >= limits.WORKERS_PER_MONITOR:
            self.refused += 1
        else:
            entry = Entry(report.group, name, watched, report, now, report.restarts)
            self._update(self._add(entry, now), report, now)

    def restore(self, watched: WatchedTarget, saved: Member, listed_by: str, now: float) -> bool:
        """List a worker as it was before the monitor restarted, unless its time is over or its name is taken."""
        if self.find(saved.report.group, saved.name) or saved.report.incarnation in watched.entries:
            return False
        entry = Entry(saved.report.group, saved.name, watched, saved.report, saved.seen_at, saved.restarts)
        entry.stale, entry.listed_by = not entry.ended, listed_by
        if entry.ended:
            # A sidecar's row tells of an ending before its verdict does.
            ended_at = saved.since if saved.verdict.state in ENDED else saved.state_began_at()
            if (until := self._listed_until(entry, ended_at)) <= now and not saved.report.expect_every:
                return False
            self.expire_at(entry, until)
        group = self.groups[self._add(entry, now).group]
        self.verdicts.put(group, entry, saved)
        if saved.slowdown:
            group.straggler_factors[entry.name] = saved.slowdown
            group.stragglers.resume(saved, saved.slowdown)
        return True

    def miss(self, entry: Entry, now: float) -> None:
        """Its agent answers, but no longer speaks of it."""
        watched = entry.watched
        restarted = entry.listed_by != watched.incarnation
        # An agent that keeps inventing workers fills only its own share of the list.
        if len(watched.entries) > 2 * limits.WORKERS_PER_AGENT:
            self.remove(entry, "its agent has too many workers to keep it", now)
        elif entry.ended or (entry.stale and entry.expires_at is not None):
            return
        elif restarted and entry.published and entry.report.incarnation != watched.own_incarnation:
            entry.stale = True
            self.expire_at(entry, now + _TIME_TO_FIND)
        else:
            self.remove(entry, "its agent answers, and does not list it", now)

    def hold(self, entries: Iterable[Entry], until: float | None) -> None:
        for entry in entries:
            entry.held_until = until
            self._timed.add(entry)
            self.touch(entry)

    def drain(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not entry.drain and not entry.ended:
                entry.drain = True
                self.touch(entry)

    def forget(self, entries: Iterable[Entry], reason: str, now: float) -> None:
        """Stop listing workers for good. A target that is left with none stays quiet until it answers again."""
        targets = set()
        for entry in entries:
            targets.add(watched := entry.watched)
            if entry.ended:
                self.forgotten[watched.key, entry.report.incarnation] = now + self.retention(entry.group)
            self.remove(entry, reason, now)
        for watched in targets:
            if watched.outage and not watched.living():
                watched.closed = True
                self.mass_loss.regain(watched.key, now)

    def drop_replaced(self, group: WorkerGroup, now: float) -> None:
        for old, new, reason in replaced(group):
            for entry in new:
                entry.has_replaced, self.verdicts.changed[entry.key] = True, None
            self.forget(old, reason, now)

    def remove(self, entry: Entry, reason: str, now: float) -> None:
        group = self.groups[entry.group]
        del entry.watched.entries[entry.report.incarnation], group.entries[entry.name]
        self._timed.discard(entry)
        self.touched.setdefault(group, {}).pop(entry, None)
        entry.changed = True  # So that a diagnosis that is under way does not publish it again.
        self.verdicts.withdraw(group, entry, reason, now)
        if not group.entries:
            del self.groups[group.name], self.touched[group]
        self.drop_if_unused(entry.watched)

    def drop_if_unused(self, watched: WatchedTarget) -> None:
        if not watched.wanted and not watched.entries:
            self.targets.pop(watched.key, None)

    def expire_at(self, entry: Entry, time: float) -> None:
        entry.expires_at = time
        self._timed.add(entry)

    def expire(self, now: float) -> None:
        self.mass_loss.expire(now)
        for over in list(takewhile(lambda key: self.forgotten[key] <= now, self.forgotten)):
            del self.forgotten[over]
        for entry in list(self._timed):
            if entry.held_until is not None and entry.held_until <= now:
                self.hold([entry], None)
            if entry.expires_at is not None and entry.expires_at <= now:
                self._time_is_up(entry, now)
            elif entry.expires_at is None and entry.held_until is None:
                self._timed.discard(entry)

    def _time_is_up(self, entry: Entry, now: float) -> None:
        report, restarts = entry.report, entry.restarts
        if entry.stale and entry.watched.wanted:
            self._update(entry, replace(report, state=State.CRASHED, reason=_LOST, state_age=0), now)
        elif report.expect_every and report.state is State.FINISHED:
            self._hand_over(entry, entry.watched, missed_run(report, entry.seen_at, now), now)
            entry.restarts = restarts  # A run that did not come is no restart.
        else:
            self.remove(entry, "its retention is over", now)

    def _add(self, entry: Entry, now: float) -> Entry:
        if entry.group not in self.groups:
            self.groups[entry.group] = WorkerGroup(entry.group, now)
        self.groups[entry.group].entries[entry.name] = entry.watched.entries[entry.report.incarnation] = entry
        self.touch(entry)
        return entry

    def _hand_over(self, entry: Entry, watched: WatchedTarget, report: Report, now: float) -> None:
        """Give the name of this entry to a new incarnation, or to the same one under another address."""
        former = entry.watched
        del former.entries[entry.report.incarnation]
        if report.incarnation != entry.report.incarnation:
            entry.restarts += max(1, report.restarts - entry.report.restarts)
            entry.drain = False
        # A sidecar that joined has another key after each start, so it is done with once its workers have moved on.
        if former is not watched and former.target.joined and not former.living():
            former.closed = former.closed or former.outage is not None or not former.incarnation
        entry.watched = watched
        entry.take(report, now)
        watched.entries[report.incarnation] = entry
        self.drop_if_unused(former)
        self._update(entry, report, now)
        self.touch(entry)

    def _update(self, entry: Entry, report: Report, now: float) -> None:
        before, shown = entry.report, entry.shown
        entry.take(report, now)
        entry.restarts = max(entry.restarts, report.restarts)
        entry.listed_by = entry.watched.incarnation
        if Flag.HELD in before.flags and Flag.HELD not in report.flags:
            entry.held_until = None  # Released at the agent.
        if report.drains_group and not entry.drain:
            self._spread_drain(entry, now)
        if entry.ended:
            self.expire_at(entry, self._listed_until(entry, now - report.state_age))
        else:
            entry.expires_at = None
        is_back = entry.stale or not shown or shown.state in OUT_OF_TOUCH
        if is_back or before.essence() != entry.report.essence():
            entry.stale = False
            self.touch(entry)

    def _spread_drain(self, source: Entry, now: float) -> None:
        """Tell the peers of a worker that was told to stop to do the same.

        Its report says `drains_group` long after the order, so workers that began since are left out.
        """
        since_order = source.report.state_age
        if not source.ended or since_order < _DRAIN_SPREADS_FOR:
            peers = self.groups[source.group].entries.values()
            self.drain(peer for peer in peers if now - peer.began_at() >= since_order - SKEW)
        source.drain = True

    def _listed_until(self, entry: Entry, ended_at: float) -> float:
        if entry.report.expect_every:
            return late_at(entry.report, entry.seen_at)
        return ended_at + self.retention(entry.group)
