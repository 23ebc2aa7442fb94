"""When each group is diagnosed.

A small group is diagnosed as soon as one of its workers changes. A larger one is diagnosed in steps, between which
the monitor goes on, and then rests for a time in proportion to what that took. Meanwhile it publishes the verdicts
that need no look at the peers, and a hung rank that a look at a few of them can name. A group whose verdict can
change with time alone is diagnosed again without being asked.
"""

from collections.abc import Callable, Iterable, Iterator

from heartbeat.core.diagnosis import early
from heartbeat.core.diagnosis.undiagnosed import without_diagnosis
from heartbeat.core.fleet.advice import Advisers, update_advice
from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.steadiness import still_failing
from heartbeat.core.fleet.verdicts import Verdicts
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Diagnosis, Member, Slowdown

SMALL_GROUP = 64
_MOST_SUSPECTS = 8
_AGAIN_AFTER = 0.5
_NEEDS_NO_PEERS = ENDED | OUT_OF_TOUCH


def _raise(group: str, error: Exception) -> None:
    raise error


def _is_whole(group: WorkerGroup, world_size: int) -> bool:
    ranks = {entry.report.rank for entry in group.entries.values() if entry.report.lockstep}
    return ranks.issuperset(range(world_size))


class DiagnosisTurn:
    """One diagnosis of a group: its workers as they were when each was added."""

    def __init__(self, group: WorkerGroup, now: float) -> None:
        self.group, self.began = group, now
        self.entries: list[Entry] = []
        self.members: list[Member] = []
        self.again: float | None = (
            1.0  # The least time to the next one, if time alone can change the verdict.
        )

    def add(self, entry: Entry) -> None:
        if self.group.entries.get(entry.name) is entry:
            entry.changed = False
            self.entries.append(entry)
            self.members.append(entry.member())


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
        entry.changed = True
        self.verdicts.withdraw(group, entry, reason, now)
        self._due[group] = group.rests_until
        if not group.entries:
            del self.groups[group.name], self._due[group]

    def touch(self, entry: Entry) -> None:
        """More than its counters has changed."""
        self._touched[entry] = None
        entry.changed = True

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
            if len(group.entries) <= SMALL_GROUP and not group.in_diagnosis:
                for entry in group.entries.values():
                    entry.refresh()
                self.diagnose(group, now)
                continue
            try:
                self._publish_alone(group, entries, now)
                self._name_early(group, entries, now)
            except Exception as error:
                self._on_fault(group.name, error)
        self.verdicts.update_groups()

    def due(self, now: float) -> list[WorkerGroup]:
        """The groups to diagnose now."""
        return [group for group, time in self._due.items() if time <= now and not group.in_diagnosis]

    def diagnose(self, group: WorkerGroup, now: float) -> None:
        """All the steps below at once."""
        if turn := self.begin(group, now):
            for entry in group.entries.values():
                turn.add(entry)
            for _ in self.publish(turn, self.conclude(turn, now), now):
                pass
            self.end(turn, now)

    def begin(self, group: WorkerGroup, now: float) -> DiagnosisTurn | None:
        """None if the group has gone, or is being diagnosed already. Else add its entries, and `end` the turn."""
        if self.groups.get(group.name) is not group or group.in_diagnosis:
            return None
        group.in_diagnosis = True
        self._due.pop(group, None)
        return DiagnosisTurn(group, now)

    def conclude(self, turn: DiagnosisTurn, now: float) -> Diagnosis:
        """It touches nothing but the turn and the group's diagnoser, so it may run in another thread."""
        group = turn.group
        try:
            return group.diagnoser.diagnose(
                turn.members, now, whole_fleet=self._whole_fleet, stragglers=group.straggler_factors
            )
        except Exception as error:
            self._on_fault(group.name, error)
            return without_diagnosis(turn.members, error)

    def publish(self, turn: DiagnosisTurn, diagnosis: Diagnosis, now: float) -> Iterator[None]:
        """One worker at each step, and then the group. A worker that has changed meanwhile is left to the next turn."""
        group = turn.group
        try:
            diagnosis = self.advisers.weigh(group.name, turn.members, diagnosis)
            again = diagnosis.state in FAILING
            for entry, member in zip(turn.entries, turn.members, strict=True):
                if group.named_early_at > turn.began and diagnosis.state not in FAILING:
                    return  # It is from before the hang.
                if not entry.changed:
                    verdict = diagnosis.verdicts.get(entry.name) or member.alone()
                    self.verdicts.publish(group, entry, verdict, now)
                again = again or (entry.damper is not None and entry.damper.unsettled(now))
                yield
            overtaken = group.named_early_at > turn.began and not diagnosis.culprits
            if self.groups.get(group.name) is group and not overtaken:
                group.lockstep = any(member.report.lockstep for member in turn.members)
                again = self._publish_group(group, turn.entries, diagnosis, now) or again
                update_advice(group, diagnosis)
                # Where only the ages in a sentence can change, there is less hurry.
                turn.again = _AGAIN_AFTER if diagnosis.unsettled else 1.0 if again else None
        except Exception as error:
            self._on_fault(group.name, error)

    def end(self, turn: DiagnosisTurn, now: float) -> None:
        group, took = turn.group, now - turn.began
        group.in_diagnosis, group.rests_until = False, now + took / 2
        if group in self._due:
            self._due[group] = group.rests_until
        elif turn.again is not None and self.groups.get(group.name) is group:
            self._due[group] = now + max(turn.again, 2 * took)
        self.verdicts.update_groups()

    def find_stragglers(self, group: WorkerGroup, members: list[Member], now: float) -> dict[str, Slowdown]:
        """No change of state would reveal them. Like `conclude`, it may run in another thread."""
        try:
            return group.stragglers.review(members, now, self._tuning_of(group.name).straggler_factor)
        except Exception as error:
            self._on_fault(group.name, error)
            return group.straggler_factors

    def flag_stragglers(self, group: WorkerGroup, factors: dict[str, Slowdown], now: float) -> None:
        group.reviewed_at = now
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

    def _name_early(self, group: WorkerGroup, changed: list[Entry], now: float) -> None:
        """Only in a whole job that was running undisturbed. Anything subtler is left to the full diagnosis."""
        last = group.diagnosis
        if not self._whole_fleet or last is None or last.state in FAILING:
            return
        stalled = (e for e in changed if e.report.state is State.STALLED and e.shown and not e.shown.reason)
        suspects = {entry: member for entry in stalled if early.may_be_culprit(member := entry.member())}
        if not 0 < len(suspects) <= _MOST_SUSPECTS:
            return
        # The last diagnosis may be from when the monitor had heard only a part of the job.
        if last.missing and not _is_whole(group, next(iter(suspects)).report.world_size):
            return
        numbers = set().union(*map(early.some_peers, suspects.values()))
        peers = [
            entry.latest()
            for entry in group.entries.values()
            if entry.report.rank in numbers and entry not in suspects and not entry.ended
        ]
        if diagnosis := early.diagnose_early(list(suspects.values()), peers, now):
            culprits = [group.entries[name] for name in diagnosis.culprits]
            for entry in culprits:
                self.verdicts.publish(group, entry, suspects[entry].alone(), now)
            self._publish_group(group, culprits, diagnosis, now)
            group.named_early_at = now

    def _publish_group(
        self, group: WorkerGroup, entries: list[Entry], diagnosis: Diagnosis, now: float
    ) -> bool:
        """Returns whether time alone can change what was published."""
        tuning = self._tuning_of(group.name)
        confirmation = group.confirmer.review(
            [entry.published for entry in entries if entry.published],
            diagnosis,
            tuning,
            now,
            never_answered={entry.name for entry in entries if not entry.watched.has_answered},
        )
        if (kept := still_failing(group, diagnosis, now)) and tuning.min_up is None:
            confirmation = group.confirmation
        self.verdicts.publish_group(group, kept or diagnosis, confirmation, now)
        return kept is not None or confirmation.unsettled
