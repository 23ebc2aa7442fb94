"""The published verdict on each worker and group. Every change of one becomes an event."""

import math
from typing import Any

from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry, Key, WorkerGroup
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.verdict import Confirmation, Diagnosis, Finding, Member, Slowdown, Verdict
from heartbeat.core.model.view import Event, Group, Kind

# A service goes from one to the other with every lull in its traffic, which would bury all else in the history.
_AT_WORK = (State.HEALTHY, State.IDLE)
_NOT_DIAGNOSED = Diagnosis(state=State.STARTING, summary="being listed")


class Verdicts:
    """What readers are shown. A published `Member` is replaced, never changed, so a snapshot copies references."""

    def __init__(self) -> None:
        self.epoch = 0.0  # Unix time at monotonic zero; for display alone.
        self.members: dict[Key, Member] = {}
        self.groups: dict[str, Group] = {}
        self.episodes = Episodes(lambda: self.epoch)
        # The owner takes these two away, to store them.
        self.events: list[Event] = []
        self.changed: dict[Key, None] = {}
        self._outdated: set[WorkerGroup] = set()

    def publish(self, group: WorkerGroup, entry: Entry, verdict: Verdict, now: float) -> None:
        if entry.stale:
            return
        report, before, shown = entry.report, entry.published, entry.shown
        slowdown = None if verdict.state in ENDED else group.straggler_factors.get(entry.name)
        if slowdown and Flag.STRAGGLER not in verdict.flags:
            verdict = _as_straggler(verdict, slowdown)
        if shown and shown.state is State.UNREACHABLE and verdict.state is State.SUSPECT:
            verdict = replace(verdict, state=State.UNREACHABLE)  # A missed ping is no sign of life.
        verdict = self.episodes.follow_worker(entry, verdict, now)
        if before and shown and shown.state is verdict.state:
            same = before.agent == entry.watched.key and before.restarts == entry.restarts
            if same and shown == verdict and before.slowdown == slowdown:
                if _evidence(report) != _evidence(before.report):
                    self.put(group, entry, replace(before, report=report, seen_at=entry.seen_at))
                return
            since, found = before.since, before.found
        else:
            since, found = _began(entry, verdict, now), now
        member = replace(entry.member(), verdict=verdict, since=since, found=found, slowdown=slowdown)
        self.put(group, entry, member)
        if kind := _kind_of_change(shown, verdict):
            reason = verdict.reason or report.reason
            previous = before.verdict.state if before else None
            # A restarted monitor finds out who waits by itself, and a hang would store every rank of the job.
            if not (previous is State.HEALTHY and verdict.state is State.WAITING):
                self.changed[entry.key] = None
            self._tell(
                now,
                kind,
                previous,
                verdict.state,
                reason,
                group=entry.group,
                worker=entry.name,
                flags=verdict.flags,
            )

    def publish_alone(self, group: WorkerGroup, entry: Entry, now: float) -> None:
        """Publish a verdict that needs no look at the peers. A stalled rank may only be waiting, so its is left."""
        verdict, shown = entry.member().alone(), entry.shown
        new = (shown is None or shown.state in OUT_OF_TOUCH) and verdict.state is not State.STALLED
        if new or not entry.report.lockstep or verdict.state in ENDED or verdict.state in OUT_OF_TOUCH:
            self.publish(group, entry, verdict, now)

    def put(self, group: WorkerGroup, entry: Entry, member: Member | None) -> None:
        """Show a worker as `member`, or no longer show it, without an event."""
        key, before, entry.published = entry.key, entry.published, member
        self._outdated.add(group)
        group.troubled.pop(entry.name, None)
        if before:
            group.counts[before.verdict.state] -= 1
        if member is None:
            del self.members[key]
            self.changed[key] = None
            return
        self.members[key] = member
        group.counts[member.verdict.state] += 1
        if member.verdict.flags or member.verdict.state in FAILING:
            group.troubled[entry.name] = member

    def renew(self, group: WorkerGroup, entry: Entry) -> None:
        """Show the latest counters, so that the report on which the verdict was given need not be kept too."""
        before = entry.published
        if before and before.report is not entry.report and before.report.essence() == entry.report.essence():
            if self.members.get(entry.key) is before and entry.name not in group.troubled:
                entry.published = replace(before, report=entry.report, seen_at=entry.seen_at)
                self.members[entry.key] = entry.published

    def withdraw(self, group: WorkerGroup, entry: Entry, reason: str, now: float) -> None:
        """A worker has left its group. The group goes with the last one."""
        if entry.published is not None:
            previous = entry.published.verdict.state
            self._tell(now, Kind.GONE, previous, None, reason, group=entry.group, worker=entry.name)
            self.put(group, entry, None)
        self.episodes.close([Subject(group.name, entry.name)], now)
        if not group.entries:
            self.episodes.close(self.episodes.subjects(group.name), now)
            if group.diagnosis and (group.diagnosis.state in FAILING or group.confirmation.confirmed):
                self._tell(now, Kind.GROUP, group.diagnosis.state, None, "no longer listed", group=group.name)
            self.groups.pop(group.name, None)
            self._outdated.discard(group)

    def publish_group(
        self, group: WorkerGroup, diagnosis: Diagnosis, confirmation: Confirmation, told: bool, now: float
    ) -> None:
        """`told`: its trouble had its event before the monitor restarted.

        `since` is kept while a group goes from one failing state to another: it is the same trouble.
        """
        summary = "; ".join(filter(None, (diagnosis.summary, confirmation.remark)))
        # The rest is about single workers, which are published by now, and would keep their old reports alive.
        kept = replace(diagnosis, summary=summary, verdicts={}, finding=Finding())
        before, group.diagnosis = group.diagnosis, kept
        was_confirmed, group.confirmation = group.confirmation.confirmed, confirmation
        self._outdated.add(group)
        previous = before.state if before else None
        if previous is not diagnosis.state and not (previous in FAILING and diagnosis.state in FAILING):
            listed = (entry.published for entry in group.entries.values() if entry.published)
            members = group.troubled.values() if diagnosis.state in FAILING else listed
            began = [member.since for member in members if member.verdict.state is diagnosis.state]
            group.since = max(min(began, default=now), group.since if before and not told else -self.epoch)
        if told and previous not in FAILING and diagnosis.state in FAILING:
            return
        changed = before is None or previous is not diagnosis.state or before.culprits != diagnosis.culprits
        if changed and (previous in FAILING or diagnosis.state in FAILING):
            self._tell(now, Kind.GROUP, previous, diagnosis.state, summary, group=group.name)
        elif confirmation.confirmed != was_confirmed:
            reason = f"{'no longer confirmed' if was_confirmed else 'confirmed'}: {summary}"
            self._tell(now, Kind.GROUP, previous, diagnosis.state, reason, group=group.name)

    def update_groups(self) -> None:
        """Bring `groups` up to date, once after many workers have been published."""
        while self._outdated:
            group = self._outdated.pop()
            diagnosis = group.diagnosis or _NOT_DIAGNOSED
            self.groups[group.name] = Group(
                name=group.name,
                state=diagnosis.state,
                culprits=diagnosis.culprits,
                summary=diagnosis.summary,
                since=group.since + self.epoch,
                lockstep=group.lockstep,
                counts={state: group.counts[state] for state in State if group.counts[state]},
                missing=diagnosis.missing,
                confirmed=group.confirmation.confirmed,
            )

    def tell_of_fleet(self, state: State, reason: str, now: float) -> None:
        previous = State.UNREACHABLE if state is State.HEALTHY else State.HEALTHY
        self._tell(now, Kind.FLEET, previous, state, reason)

    def _tell(
        self, now: float, kind: Kind, old: State | None, new: State | None, why: str, **about: Any
    ) -> None:
        self.events.append(
            Event(time=now + self.epoch, kind=kind, previous=old, state=new, reason=why, **about)
        )


def _as_straggler(verdict: Verdict, slowdown: Slowdown) -> Verdict:
    if verdict.state is State.HEALTHY and not (verdict.reason or verdict.flags):
        where = slowdown.where and f", {slowdown.where}"
        verdict = replace(verdict, reason=f"{slowdown.factor:.1f}x slower than its peers{where}")
    return replace(verdict, flags=(*verdict.flags, Flag.STRAGGLER))


def _kind_of_change(shown: Verdict | None, verdict: Verdict) -> Kind | None:
    """None if it is not worth an event."""
    if shown and (shown.state is verdict.state or (shown.state in _AT_WORK and verdict.state in _AT_WORK)):
        return Kind.FLAG if set(shown.flags) != set(verdict.flags) else None
    return Kind.STATE


def _evidence(report: Report) -> tuple[object, ...]:
    """What can change under one verdict, and decides whether a trouble is confirmed or acted on."""
    return report.state, report.actionable, report.onset, report.stance.overdue and report.stance.standstill


def _began(entry: Entry, verdict: Verdict, now: float) -> float:
    """When the state really began, which can be well before we heard of it."""
    if verdict.state in OUT_OF_TOUCH and entry.watched.outage:
        return entry.watched.outage.since
    if verdict.state is State.WAITING:
        return min(
            max(entry.member().stopped_at(), entry.published.since if entry.published else -math.inf), now
        )
    if verdict.state is not entry.report.state:
        return now
    began = entry.state_began_at()
    # The agent may have called it stalled all the while that we showed it as waiting.
    overruled = entry.shown and entry.published and began < entry.published.since and not entry.ended
    return now if overruled else began
