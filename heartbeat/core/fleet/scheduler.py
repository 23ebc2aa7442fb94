"""When each group is diagnosed.

A small group is diagnosed as soon as one of its workers changes. A large one rests between diagnoses, for a time
in proportion to its size, and meanwhile publishes the verdicts that need no look at the peers. A group whose
verdict can change with time alone is diagnosed again without being asked.
"""

from collections.abc import Callable, Iterable

from heartbeat.core.diagnosis.undiagnosed import without_diagnosis
from heartbeat.core.fleet.advice import Advisers, update_advice
from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.steadiness import still_failing
from heartbeat.core.fleet.verdicts import Verdicts
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Member

SMALL_GROUP = 64
_REST_FOR_EACH_MEMBER = 150e-6  # About three times what reading and diagnosing one costs.
_AGAIN_AFTER = 0.5
_NEEDS_NO_PEERS = ENDED | OUT_OF_TOUCH


def _raise(group: str, error: Exception) -> None:
    raise error


class Scheduler:
    """`whole_fleet` is false in a sidecar. `on_fault` is told of an exception in the work on a group."""

    def __init__(
        self,
        *,
        whole_fleet: bool,
        tuning_of: Callable[[str], Tuning] = lambda group: Tuning(),
        on_fault: Callable[[str, Exception], None] = _raise,
    ) -> None:
        self.groups: dict[str, WorkerGroup] = {}
        self.verdicts = Verdicts()
        self.advisers = Advisers()
        self._whole_fleet, self._tuning_of, self._on_fault = whole_fleet, tuning_of, on_fault
        self._touched: dict[Entry, None] = {}
        self._due: dict[WorkerGroup, float] = {}

    def find(self, group: str, name: str) -> Entry | None:
        found = self.groups.get(group)
        return found.entries.get(name) if found else None

    def add(self, entry: Entry, now: float, published: Member | None = None) -> None:
        """`published` is what was shown of it before the monitor restarted."""
        if (group := self.groups.get(entry.group)) is None:
            group = self.groups[entry.group] = WorkerGroup(entry.group, now)
        group.entries[entry.name] = entry
        if published is not None:
            self.verdicts.put(group, entry, published)
            group.failed_before |= published.verdict.state in FAILING
        self.touch(entry)

    def remove(self, entry: Entry, reason: str, now: float) -> None:
        group = self.groups[entry.group]
        del group.entries[entry.name]
        self._touched.pop(entry, None)
        self.verdicts.withdraw(group, entry, reason, now)
        self._due[group] = group.rests_until
        if not group.entries:
            del self.groups[group.name], self._due[group]

    def touch(self, entry: Entry) -> None:
        """More than its counters has changed."""
        self._touched[entry] = None

    def reconsider(self, groups: Iterable[WorkerGroup]) -> None:
        for group in groups:
            self._due[group] = group.rests_until

    def settle(self, now: float) -> None:
        """Deal with all that has been touched."""
        touched: dict[WorkerGroup, list[Entry]] = {}
        for entry in self._touched:
            touched.setdefault(self.groups[entry.group], []).append(entry)
        self._touched = {}
        self.reconsider(touched)
        for group, entries in touched.items():
            try:
                if len(group.entries) > SMALL_GROUP:
                    self._publish_alone(group, entries, now)
                else:
                    for entry in group.entries.values():
                        entry.refresh()
                    self._diagnose(group, now)
            except Exception as error:
                self._on_fault(group.name, error)
        self.verdicts.update_groups()

    def due(self, now: float) -> list[WorkerGroup]:
        """The groups to `diagnose` now, once their entries have been refreshed."""
        return [group for group, time in self._due.items() if time <= now]

    def diagnose(self, group: WorkerGroup, now: float) -> None:
        if self.groups.get(group.name) is group:
            try:
                self._diagnose(group, now)
            except Exception as error:
                self._on_fault(group.name, error)
            self.verdicts.update_groups()

    def review(self, group: WorkerGroup, members: list[Member], now: float) -> None:
        """Look for stragglers, which no change of state would reveal."""
        group.reviewed_at = now
        try:
            factors = group.stragglers.review(members, now, self._tuning_of(group.name).straggler_factor)
        except Exception as error:
            self._on_fault(group.name, error)
            return
        if factors != group.straggler_factors and self.groups.get(group.name) is group:
            group.straggler_factors = factors
            self.reconsider([group])

    def _publish_alone(self, group: WorkerGroup, entries: list[Entry], now: float) -> None:
        """A stalled rank may only be waiting, so its verdict is left to the diagnosis."""
        for entry in entries:
            verdict, shown = entry.member().alone(), entry.shown
            new = (shown is None or shown.state in OUT_OF_TOUCH) and verdict.state is not State.STALLED
            if new or not entry.report.lockstep or verdict.state in _NEEDS_NO_PEERS:
                self.verdicts.publish(group, entry, verdict, now)

    def _diagnose(self, group: WorkerGroup, now: float) -> None:
        entries = list(group.entries.values())
        members = [entry.member() for entry in entries]
        try:
            diagnosis = group.diagnoser.diagnose(
                members, now, whole_fleet=self._whole_fleet, stragglers=group.straggler_factors
            )
        except Exception as error:
            self._on_fault(group.name, error)
            diagnosis = without_diagnosis(members, error)
        diagnosis = self.advisers.weigh(group.name, members, diagnosis)
        again = diagnosis.unsettled or diagnosis.state in FAILING
        for entry, member in zip(entries, members, strict=True):
            self.verdicts.publish(group, entry, diagnosis.verdicts.get(entry.name) or member.alone(), now)
            again = again or (entry.damper is not None and entry.damper.unsettled(now))
        group.lockstep = any(member.report.lockstep for member in members)
        confirmation = group.confirmer.review(
            [entry.published for entry in entries if entry.published],
            diagnosis,
            self._tuning_of(group.name),
            now,
            never_answered={entry.name for entry in entries if not entry.watched.has_answered},
        )
        if (kept := still_failing(group, diagnosis, now)) and self._tuning_of(group.name).min_up is None:
            confirmation = group.confirmation
        self.verdicts.publish_group(group, kept or diagnosis, confirmation, now)
        update_advice(group, diagnosis)
        rest = len(entries) * _REST_FOR_EACH_MEMBER
        group.rests_until = now + rest
        self._due.pop(group, None)
        if again or kept or confirmation.unsettled:
            # Where only the ages in a sentence can change, there is less hurry.
            self._due[group] = now + (max(_AGAIN_AFTER, rest) if diagnosis.unsettled else max(1.0, 2 * rest))
