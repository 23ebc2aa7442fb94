"""Decides which failures are one incident. It has no clock and does no input or output.

- A job in lockstep has one incident from when it fails until it recovers.
- Independent workers fail for reasons of their own, so one that fails long after the last gets its own incident.
  It stays with that incident until it recovers, whatever other failing states it goes through.
- The same failure of the same workers, soon after they recovered, belongs to the incident that they had.
- A fleet event is one incident, which stands for all the groups that it made unreachable.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.view import Event, Group, Kind
from heartbeat.core.policy.timing import TOGETHER
from heartbeat.monitor.history.archive import headline, new_id
from heartbeat.monitor.incidents.evidence import WORKERS

RELAPSE = 60.0
FOLLOWED = 32  # Incidents of one group.

_CLOCK_SLACK = 0.1
_NOT_WELL = FAILING | {State.SUSPECT}


@dataclasses.dataclass(slots=True, eq=False)
class FollowedIncident:
    """An incident that further failures may yet belong to."""

    incident: Incident
    opened: float  # When it began, or last began again.
    changed: float  # When one of its workers, or its group, last failed or recovered.
    failing: set[str] = dataclasses.field(default_factory=set)
    ended: float | None = None
    seen: bool = False  # This run of the daemon has seen it go on.
    sealed: bool = False  # Its evidence is on disk alone, and nothing is added to it.
    rounds: int = 0  # Of gathering evidence.
    agents_lost: int = 0  # The most that a fleet event has lost at one time.


class Grouping:
    def __init__(self, started: float) -> None:
        self.fleet_events = 0
        self._started = self._swept = started
        self._followed: dict[str, list[FollowedIncident]] = {}  # Oldest first, by group; the fleet's is "".
        self._announced: set[str] = set()  # Groups whose failure has had its event.
        self._due: dict[FollowedIncident, None] = {}

    def adopt(self, followed: FollowedIncident) -> None:
        """An incident of the daemon's earlier runs. Give them oldest first."""
        self._follow(followed)

    def drop(self, followed: FollowedIncident) -> None:
        group = followed.incident.group
        self._followed[group] = [other for other in self._followed.get(group, ()) if other is not followed]

    def of(self, group: str, worker: str = "") -> FollowedIncident | None:
        """The latest incident that blames this worker, or else the group's latest."""
        return self._blaming(group, worker) or next(reversed(self._followed.get(group, ())), None)

    def current(self, group: Group) -> list[FollowedIncident]:
        """The incidents behind a failing group's state: the latest of each independent culprit, or else its own."""
        followed = self._followed.get(group.name, [])
        unplaced, found = set() if group.lockstep else set(group.culprits), []
        for one in reversed(followed):
            if not unplaced.isdisjoint(one.incident.culprits):
                unplaced.difference_update(one.incident.culprits)
                found.append(one)
        return found or [
            one for one in followed[-1:] if one.sealed or one.opened + _CLOCK_SLACK >= group.since
        ]

    def heard(
        self, events: Sequence[Event], groups: Mapping[str, Group], *, fleet_event: bool
    ) -> list[FollowedIncident]:
        """The incidents that are new or have grown, and so need evidence."""
        failures: dict[str, list[Event]] = {}
        for event in events:
            swept = fleet_event and event.state is State.UNREACHABLE
            if event.kind in (Kind.STATE, Kind.GONE):
                if event.state in FAILING and not swept:
                    failures.setdefault(event.group, []).append(event)
                elif event.state not in _NOT_WELL and (followed := self._blaming(event.group, event.worker)):
                    if event.previous in FAILING or event.worker in followed.failing:
                        followed.changed = event.time
                    followed.failing.discard(event.worker)
            elif event.state not in FAILING:
                self._announced.discard(event.group)
                if latest := self.of(event.group):
                    latest.changed = event.time
            elif event.kind is Kind.FLEET:
                self.fleet_events += 1
                self._begin(event, event.reason, ())
            else:
                self._announced.add(event.group)
                if not swept:
                    self._group_failed(event, groups.get(event.group), failures)
        for name, failed in failures.items():
            if (group := groups.get(name)) and group.failing and not group.lockstep:
                self._workers_failed(group, failed)
        self._sweep(events[-1].time, groups, fleet_event)
        due, self._due = list(self._due), {}
        return due

    def _group_failed(self, event: Event, group: Group | None, failures: dict[str, list[Event]]) -> None:
        failed = [failure.worker for failure in failures.get(event.group, ())]
        # The group may have recovered while its event was being stored.
        culprits = group.culprits if group and group.failing else failed
        latest = self.of(event.group)
        ongoing = latest if latest and group and group.since <= latest.opened + _CLOCK_SLACK else None
        if event.previous not in FAILING:
            failures.pop(event.group, None)
            # A restarted daemon can find a failure that it has already recorded.
            if not (event.previous is None and ongoing and ongoing.sealed):
                self._begin(event, event.reason, culprits)
        elif group and group.lockstep:
            if ongoing:
                self._amend(ongoing, event, culprits)
            elif event.previous is State.UNREACHABLE:
                self._begin(event, event.reason, culprits)  # It came out of a fleet event broken.

    def _workers_failed(self, group: Group, failed: Sequence[Event]) -> None:
        """Independent workers, in a group that is failing."""
        new = [event for event in failed if not self._goes_on(event)]
        if not new:
            return
        first, names, latest = new[0], [event.worker for event in new], self.of(group.name)
        present = latest and not latest.sealed and group.since <= latest.opened + _CLOCK_SLACK
        if latest and present and abs(first.time - latest.opened) < TOGETHER:
            self._amend(latest, None, names)
        elif group.name in self._announced or group.since < self._started:
            self._begin(first, f"{first.worker} is {first.state}: {first.reason}", names)
        # Otherwise the group's own event is still to come, and begins the incident.

    def _goes_on(self, event: Event) -> bool:
        """Whether this failure of a worker is part of an incident that it already has."""
        if (followed := self._blaming(event.group, event.worker)) is None:
            return False
        # After a crash comes another process, whose failure is its own.
        unbroken = event.previous is not State.CRASHED and (
            event.previous in FAILING
            or (event.previous is State.SUSPECT and event.worker in followed.failing)
        )
        if not unbroken and not _is_relapse(followed, event):
            return False
        followed.changed = event.time
        followed.failing.add(event.worker)
        if not unbroken:
            followed.opened = event.time
        self._due[followed] = None
        return True

    def _begin(self, event: Event, summary: str, culprits: Sequence[str]) -> None:
        named = tuple(dict.fromkeys(culprits))[:WORKERS]
        followed = self._blaming(event.group, named[0]) if named else self.of(event.group)
        before = set(followed.incident.culprits) if followed else set()
        if followed and _is_relapse(followed, event) and before.issuperset(named) and (named or not before):
            followed.opened = followed.changed = event.time
            self.drop(followed)
        else:
            incident = Incident(
                id=new_id(event.time, event.group),
                time=event.time,
                group=event.group,
                state=event.state or State.UNREACHABLE,
                summary=summary,
                culprits=named,
            )
            followed = FollowedIncident(incident, event.time, event.time)
        followed.failing.update(named)
        self._follow(followed)
        self._due[followed] = None

    def _amend(self, followed: FollowedIncident, verdict: Event | None, names: Sequence[str]) -> None:
        incident, known = followed.incident, set(followed.incident.culprits)
        new = [name for name in dict.fromkeys(names) if name not in known][: WORKERS - len(known)]
        if not new:
            return
        if verdict and verdict.state and not incident.culprits:
            incident = dataclasses.replace(incident, state=verdict.state, summary=verdict.reason)
        followed.incident = dataclasses.replace(incident, culprits=(*incident.culprits, *new))
        followed.failing.update(new)
        self._due[followed] = None

    def _blaming(self, group: str, worker: str) -> FollowedIncident | None:
        followed = reversed(self._followed.get(group, ()))
        return next((one for one in followed if worker in one.incident.culprits), None)

    def _follow(self, followed: FollowedIncident) -> None:
        group = followed.incident.group
        self._followed[group] = [*self._followed.get(group, ()), followed][-FOLLOWED:]

    def _sweep(self, now: float, groups: Mapping[str, Group], fleet_event: bool) -> None:
        """Forget the groups that have long been well, and the evidence of all but a group's latest incident."""
        if 0 <= now - self._swept < RELAPSE:
            return
        self._swept = now
        for name, followed in list(self._followed.items()):
            quiet = [one for one in followed if now - one.changed > RELAPSE]
            failing = groups[name].failing if name in groups else fleet_event and not name
            if not failing and len(quiet) == len(followed):
                del self._followed[name]
            for one in quiet:
                if one is not followed[-1]:
                    one.incident, one.sealed = headline(one.incident), True


def _is_relapse(followed: FollowedIncident, event: Event) -> bool:
    return event.state is followed.incident.state and 0 <= event.time - followed.changed < RELAPSE
