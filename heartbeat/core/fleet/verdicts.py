"""The published verdicts: each group is diagnosed when it changes, and every change becomes an event."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from heartbeat.core.diagnosis.group import Diagnoser
from heartbeat.core.diagnosis.stragglers import Stragglers
from heartbeat.core.fleet.advice import Advisers
from heartbeat.core.fleet.entries import Entry, Key, Row, WatchedTarget
from heartbeat.core.fleet.flapping import Damper
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.verdict import Diagnosis, GroupAdvice, Member, Verdict
from heartbeat.core.model.view import Event, Group, Kind

# A larger group is diagnosed at a measured pace, and meanwhile publishes what needs no diagnosis.
SMALL_GROUP = 64
_REST_FOR_EACH_MEMBER = 150e-6  # About three times what reading and diagnosing one costs.
_AGAIN_AFTER = 0.5


class Crew:
    """The workers of one group."""

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.entries: dict[str, Entry] = {}
        self.counts: Counter[State] = Counter()
        self.diagnoser = Diagnoser()
        self.stragglers = Stragglers()
        self.factors: dict[str, float] = {}
        self.diagnosis: Diagnosis | None = None
        self.lockstep = False
        self.advises = False
        self.since = now
        self.rests_until = now
        self.reviewed_at = now


class Board:
    def __init__(self, *, whole_fleet: bool) -> None:
        self.epoch = 0.0  # Unix time at monotonic zero; for display alone.
        self.crews: dict[str, Crew] = {}
        self.rows: dict[Key, Row] = {}
        self.troubled: dict[Key, Row] = {}
        self.groups: dict[str, Group] = {}
        self.advisers = Advisers()
        self.events: list[Event] = []
        self.changed: dict[Key, Row | None] = {}  # Since the owner last cleared it.
        self._whole_fleet = whole_fleet
        self._touched: dict[Entry, None] = {}
        self._due: dict[Crew, float] = {}
        self._outdated: set[Crew] = set()

    def find(self, group: str, name: str) -> Entry | None:
        crew = self.crews.get(group)
        return crew.entries.get(name) if crew else None

    def add(self, entry: Entry, now: float) -> None:
        if entry.group not in self.crews:
            self.crews[entry.group] = Crew(entry.group, now)
        self.crews[entry.group].entries[entry.name] = entry
        if entry.row is not None:
            self._put(entry, None, entry.row)
        self.touch(entry)

    def remove(self, entry: Entry, reason: str, now: float) -> None:
        crew = self.crews[entry.group]
        del crew.entries[entry.name]
        self._touched.pop(entry, None)
        if entry.row is not None:
            self._tell(now, Kind.GONE, entry.group, entry.name, entry.row.verdict.state, None, reason)
            self._put(entry, entry.row, None)
        self._due[crew] = crew.rests_until
        if not crew.entries:
            if crew.diagnosis and crew.diagnosis.state in FAILING:
                self._tell(now, Kind.GROUP, crew.name, "", crew.diagnosis.state, None, "no longer listed")
            del self.crews[crew.name], self._due[crew]
            self.groups.pop(crew.name, None)
            self._outdated.discard(crew)

    def touch(self, entry: Entry) -> None:
        self._touched[entry] = None

    def reconsider(self, crews: Iterable[Crew]) -> None:
        for crew in crews:
            self._due[crew] = crew.rests_until

    def settle(self, now: float) -> None:
        """Publish all that has been touched."""
        touched, self._touched = self._touched, {}
        small: dict[Crew, None] = {}
        for entry in touched:
            crew = self.crews[entry.group]
            if len(crew.entries) <= SMALL_GROUP:
                small[crew] = None
                continue
            self._due[crew] = crew.rests_until
            verdict = entry.member().alone()
            unknown = entry.shown is None or entry.shown.state in OUT_OF_TOUCH
            new = unknown and verdict.state is not State.STALLED
            if new or not entry.report.lockstep or verdict.state in ENDED | OUT_OF_TOUCH:
                self._publish(crew, entry, verdict, now)
        for crew in small:
            for entry in crew.entries.values():
                entry.refresh()
            self.diagnose(crew, now)
        self._update_groups()

    def due(self, now: float) -> list[Crew]:
        """The groups to `diagnose` now, once their entries have been refreshed."""
        return [crew for crew, time in self._due.items() if time <= now]

    def review(self, crew: Crew, members: list[Member], factor: float, now: float) -> None:
        """Look for stragglers, which no change of state would reveal."""
        factors = crew.stragglers.review(members, now, factor)
        crew.reviewed_at = now
        if factors != crew.factors and self.crews.get(crew.name) is crew:
            crew.factors = factors
            self.reconsider([crew])

    def diagnose(self, crew: Crew, now: float) -> None:
        if self.crews.get(crew.name) is not crew:
            return
        entries = list(crew.entries.values())
        members = [entry.member() for entry in entries]
        diagnosis = crew.diagnoser.diagnose(
            members, now, whole_fleet=self._whole_fleet, stragglers=crew.factors
        )
        diagnosis = self.advisers.weigh(crew.name, members, diagnosis)
        again = diagnosis.unsettled or diagnosis.state in FAILING
        for entry, member in zip(entries, members, strict=True):
            self._publish(crew, entry, diagnosis.verdicts.get(entry.name) or member.alone(), now)
            again = again or (entry.damper is not None and entry.damper.unsettled(now))
        crew.lockstep = any(member.report.lockstep for member in members)
        self._publish_group(crew, diagnosis, now)
        self._update_advice(crew, diagnosis)
        rest = len(entries) * _REST_FOR_EACH_MEMBER
        crew.rests_until = now + rest
        self._due.pop(crew, None)
        if again:
            # Where only the ages in a sentence can change, there is less hurry.
            self._due[crew] = now + (max(_AGAIN_AFTER, rest) if diagnosis.unsettled else max(1.0, 2 * rest))
        self._update_groups()

    def advice(self, link: WatchedTarget) -> list[GroupAdvice]:
        """What to send back to that agent."""
        link.advice_is_stale = False
        own: dict[Crew, list[Entry]] = {}
        for entry in link.entries.values():
            if not entry.ended and (crew := self.crews[entry.group]).advises:
                own.setdefault(crew, []).append(entry)
        return [
            GroupAdvice(
                group=crew.name,
                size=len(crew.entries),
                state=crew.diagnosis.state,
                summary=crew.diagnosis.summary,
                culprits=crew.diagnosis.culprits[:SMALL_GROUP],
                verdicts={
                    entry.report.incarnation: verdict
                    for entry in entries
                    if (verdict := entry.shown) and verdict.state not in OUT_OF_TOUCH
                },
                draining=tuple(entry.report.incarnation for entry in entries if entry.drain),
            )
            for crew, entries in own.items()
            if crew.diagnosis
        ]

    def _update_advice(self, crew: Crew, diagnosis: Diagnosis) -> None:
        advised = crew.advises
        noteworthy = diagnosis.state in FAILING or diagnosis.verdicts or diagnosis.culprits
        crew.advises = bool(crew.factors or (crew.lockstep and noteworthy)) or any(
            entry.drain and not entry.ended for entry in crew.entries.values()
        )
        if advised or crew.advises:
            for entry in crew.entries.values():
                entry.link.advice_is_stale = True

    def _publish(self, crew: Crew, entry: Entry, verdict: Verdict, now: float) -> None:
        if entry.unconfirmed:
            return
        report, before, shown = entry.report, entry.row, entry.shown
        factor = None if verdict.state in ENDED else crew.factors.get(entry.name)
        if factor and Flag.STRAGGLER not in verdict.flags:
            verdict = replace(verdict, flags=(*verdict.flags, Flag.STRAGGLER))
        if entry.damper is None and verdict.state in FAILING:
            entry.damper = Damper()
        if entry.damper is not None:
            verdict = entry.damper.damp(verdict, report.incarnation, now)
        if before and shown and shown.state is verdict.state:
            same = before.link is entry.link and before.restarts == entry.restarts
            if same and shown == verdict and before.straggler_factor == factor:
                if report.state is not before.report.state or report.actionable != before.report.actionable:
                    self._put(entry, before, replace(before, report=report, seen_at=entry.seen_at))
                return
            since = before.since
            kind = Kind.FLAG if set(shown.flags) != set(verdict.flags) else None
        else:
            since, kind = self._began(entry, verdict, now), Kind.STATE
        row = Row(
            group=entry.group,
            name=entry.name,
            link=entry.link,
            report=report,
            seen_at=entry.seen_at,
            verdict=verdict,
            since=since,
            restarts=entry.restarts,
            straggler_factor=factor,
        )
        self._put(entry, before, row)
        if kind:
            self.changed[entry.key] = row
            reason = verdict.reason or report.reason
            previous = before.verdict.state if before else None
            self._tell(now, kind, entry.group, entry.name, previous, verdict.state, reason, verdict.flags)

    @staticmethod
    def _began(entry: Entry, verdict: Verdict, now: float) -> float:
        """When the state really began, which can be well before we heard of it."""
        if verdict.state in OUT_OF_TOUCH and entry.link.outage:
            return entry.link.outage.since
        if verdict.state is not entry.report.state:
            return now
        began = entry.seen_at - entry.report.state_age
        return now if entry.shown and entry.row and began < entry.row.since and not entry.ended else began

    def _put(self, entry: Entry, before: Row | None, row: Row | None) -> None:
        crew, key = self.crews[entry.group], entry.key
        entry.row = row
        self._outdated.add(crew)
        self.troubled.pop(key, None)
        if before:
            crew.counts[before.verdict.state] -= 1
        if row is None:
            del self.rows[key]
            self.changed[key] = None
            return
        self.rows[key] = row
        crew.counts[row.verdict.state] += 1
        if row.verdict.flags or row.verdict.state in FAILING:
            self.troubled[key] = row

    def _publish_group(self, crew: Crew, diagnosis: Diagnosis, now: float) -> None:
        before, crew.diagnosis = crew.diagnosis, diagnosis
        self._outdated.add(crew)
        previous = before.state if before else None
        if previous is not diagnosis.state and not (previous in FAILING and diagnosis.state in FAILING):
            rows = (entry.row for entry in crew.entries.values() if entry.row)
            began = [row.since for row in rows if row.verdict.state is diagnosis.state]
            crew.since = max(min(began, default=now), crew.since if before else -self.epoch)
        elif before and previous is diagnosis.state and before.culprits == diagnosis.culprits:
            return
        if previous in FAILING or diagnosis.state in FAILING:
            self._tell(now, Kind.GROUP, crew.name, "", previous, diagnosis.state, diagnosis.summary)

    def _update_groups(self) -> None:
        while self._outdated:
            crew = self._outdated.pop()
            diagnosis = crew.diagnosis or Diagnosis(state=State.STARTING, summary="being listed")
            self.groups[crew.name] = Group(
                name=crew.name,
                state=diagnosis.state,
                culprits=diagnosis.culprits,
                summary=diagnosis.summary,
                since=crew.since + self.epoch,
                lockstep=crew.lockstep,
                counts={state: crew.counts[state] for state in State if crew.counts[state]},
                missing=diagnosis.missing,
            )

    def _tell(
        self,
        now: float,
        kind: Kind,
        group: str,
        worker: str,
        previous: State | None,
        state: State | None,
        reason: str,
        flags: tuple[Flag, ...] = (),
    ) -> None:
        self.events.append(
            Event(
                time=now + self.epoch,
                kind=kind,
                group=group,
                worker=worker,
                previous=previous,
                state=state,
                reason=reason,
                flags=flags,
            )
        )
