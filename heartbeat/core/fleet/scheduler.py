"""Which groups are due for a diagnosis, and the steps of one.

A group is due when one of its workers has changed, and again and again while time alone can change its verdict.
Every group is diagnosed by the same steps. They are a generator, so that the daemon can go on pinging between the
steps for a large one. Until such a diagnosis is done, the verdicts that need no look at the peers are published
without it, and so is a culprit that its nearest peers prove. Publishing a diagnosis also updates the group's episodes,
its incidents and whether it is confirmed.

Three values time a group's diagnoses. `_due` has the time at which the group is next looked at even if nothing changes.
`rests_until` is the earliest time at which a new diagnosis may begin. `under_way` is a token for the diagnosis that is
running: if it is replaced or cleared, that diagnosis is out of date and stops at its next step.
"""

import heapq
from collections.abc import Callable, Collection, Generator, Iterator

from heartbeat.core.diagnosis.group import diagnose
from heartbeat.core.diagnosis.lockstep import is_proven, may_be_proven
from heartbeat.core.diagnosis.undiagnosed import without_diagnosis
from heartbeat.core.fleet.advice import update_advice
from heartbeat.core.fleet.confirmation import confirm
from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.episodes import Subject, in_a_lull
from heartbeat.core.fleet.incidents import give_incidents
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.states import FAILING
from heartbeat.core.model.tuning import TICK, Tuning
from heartbeat.core.model.verdict import Confirmation, Diagnosis, Member

# Each step yields nothing, or a long computation that touches no shared state and so may run in another thread.
Steps = Iterator[Callable[[], None] | None]
_Diagnosing = Generator[Callable[[], None] | None, None, float]  # It returns when to look again.

# Decoding a reply is dear, so a diagnosis takes the newest counters of so many workers at most, the oldest first.
# Any change in more than a counter is read as it comes.
_AT_A_TIME = 512
_NEARBY = 32  # Ranks on each side. Jobs are laid out so that neighbours share a channel.
# Seconds until a group is diagnosed again. It waits twice as long if only the ages in its summary can change.
_AGAIN_AFTER = 0.5


def take(steps: Steps) -> None:
    for computation in steps:
        if computation:
            computation()


class Scheduler:
    """`whole_fleet` is false in a sidecar. `on_fault` is told of an exception in the work on a group."""

    def __init__(
        self,
        membership: Membership,
        whole_fleet: bool,
        tuning_of: Callable[[str], Tuning],
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self.now = 0.0  # That of the monitor's latest step. It goes on during a long diagnosis.
        self.restoring = False  # What was listed before the monitor restarted may still come back.
        self._membership, self._roster = membership, membership.roster
        self.verdicts = self._roster.verdicts
        self._whole_fleet, self._tuning_of, self._on_fault = whole_fleet, tuning_of, on_fault
        self._due: dict[WorkerGroup, float] = {}

    def diagnose_due(self, start: Callable[[int, Steps], bool], by_time: bool) -> None:
        """Begin the diagnosis of each group that has changed, and with `by_time` of those whose time has come.

        `start` is given the size of a group and its steps, and says whether it has taken them all.
        """
        due = [group for group, at in self._due.items() if at <= self.now] if by_time else []
        self._roster.reconsider(due)
        touched, self._roster.touched = self._roster.touched, {}
        for group, changed in touched.items():
            if not self._is_listed(group):
                self._due.pop(group, None)
            elif not ((steps := self._begin(group, changed)) and start(len(group.entries), steps)):
                for entry in filter(group.has, changed):
                    self.verdicts.publish_alone(group, entry, self.now)

    def _is_listed(self, group: WorkerGroup) -> bool:
        return self._roster.groups.get(group.name) is group

    def _begin(self, group: WorkerGroup, changed: Collection[Entry]) -> Steps | None:
        """The steps of a diagnosis that are left to take, or None if the group is due only when it has rested.

        That ranks wait is the first news of most hangs, and is given a moment for the culprit's to follow. A failure
        that is no mere wait cuts the rest short.
        """
        waits = [entry.report.only_waits() for entry in changed]
        if failed := [
            e for e, only in zip(changed, waits, strict=True) if e.report.state in FAILING and not only
        ]:
            group.rests_until = self.now
            if self._name_from_nearby(group, failed):
                group.under_way = None  # A diagnosis that is under way knows less.
                group.rests_until = self.now + _AGAIN_AFTER
        elif waits and all(waits) and group.diagnosis and group not in self._due:
            group.rests_until = self.now + _AGAIN_AFTER
        if group.under_way or self.now < group.rests_until:
            self._due[group] = group.rests_until
            return None
        self._due.pop(group, None)
        group.under_way = object()
        return self._unless_replaced(group, group.under_way, self._diagnosis(group))

    def _name_from_nearby(self, group: WorkerGroup, failed: list[Entry]) -> bool:
        """Diagnose the ranks next to one that has failed, and publish that if the rest could not overturn it.

        The diagnosis of a whole job takes turns with the news of thousands of waiting peers, for seconds. This one
        takes the same time at any size, and is tried once between two of those.
        """
        shown = group.diagnosis
        suspect = next((entry.report.rank for entry in failed if may_be_proven(entry.member())), None)
        if suspect is None or not shown or shown.culprits or shown.missing or group.looked_nearby:
            return False
        # What is said of a hold or a NaN depends on every rank.
        if len(group.entries) <= _AT_A_TIME or any(
            m.held or m.report.nonfinite for m in group.troubled.values()
        ):
            return False
        group.looked_nearby, wanted = True, frozenset(range(suspect - _NEARBY, suspect + _NEARBY))
        nearby = [entry for entry in group.entries.values() if entry.report.rank in wanted]
        take(self._catch_up(nearby))
        looked_at = [(entry, entry.member()) for entry in nearby if group.has(entry)]
        diagnosis = self._conclude(group, [member for _, member in looked_at], part=True)
        if proven := is_proven(diagnosis.finding):
            for entry, _ in looked_at:
                entry.changed = False
            take(self._publish(group, looked_at, diagnosis))
        return proven

    def _unless_replaced(self, group: WorkerGroup, token: object, steps: _Diagnosing) -> Steps:
        """The steps, and then when the group is due again."""
        began, again = self.now, 2 * _AGAIN_AFTER
        try:
            while group.under_way is token:
                yield next(steps)
        except StopIteration as end:
            again = end.value
        except Exception as error:
            self._on_fault(group.name, error)
        finally:
            if group.under_way is token:
                self._end(group, began, again)

    def _end(self, group: WorkerGroup, began: float, again: float) -> None:
        took, group.under_way, group.looked_nearby = self.now - began, None, False
        if took and group.rests_until <= began:  # Else a failure has come meanwhile.
            group.rests_until = self.now + TICK + took / 2
        if group in self._due:
            self._roster.reconsider([group])
        elif again and self._is_listed(group):
            self._due[group] = self.now + max(again, 2 * took)
        self.verdicts.update_groups()

    def _diagnosis(self, group: WorkerGroup) -> _Diagnosing:
        behind = (e for e in group.entries.values() if e.watched.newest or e.watched.sample.at > e.seen_at)
        yield from self._catch_up(heapq.nsmallest(_AT_A_TIME, behind, key=lambda one: one.seen_at))
        self._roster.drop_replaced(group, self.now)
        looked_at: list[tuple[Entry, Member]] = []
        for number, entry in enumerate(list(group.entries.values())):
            if group.has(entry):
                entry.changed = False
                looked_at.append((entry, entry.member()))
            if number % _AT_A_TIME == 0:
                yield None
        found: list[Diagnosis] = []
        members = [member for _, member in looked_at]
        yield lambda: found.append(self._conclude(group, members))
        return (yield from self._publish(group, looked_at, found[0]))

    def _catch_up(self, entries: list[Entry]) -> Iterator[None]:
        for entry in entries:
            self._membership.catch_up(entry.watched)
            entry.refresh()
            yield None

    def _conclude(self, group: WorkerGroup, members: list[Member], part: bool = False) -> Diagnosis:
        try:
            return diagnose(
                members,
                self.now,
                whole_fleet=self._whole_fleet,
                part=part,
                stragglers=group.straggler_factors,
                revise=self.verdicts.episodes.reviser(group.name, self.now),
            )
        except Exception as error:
            self._on_fault(group.name, error)
            return without_diagnosis(members, error)

    def _publish(
        self, group: WorkerGroup, looked_at: list[tuple[Entry, Member]], diagnosis: Diagnosis
    ) -> Generator[None, None, float]:
        """One worker at each step, and then the group. Returns when to look again unasked, or 0 for never."""
        verdicts, episodes = self.verdicts, self.verdicts.episodes
        members = [member for _, member in looked_at]
        if not self._is_listed(group) or not members:
            return 0.0
        before = episodes.open_in(group.name, self.now)
        told = any(episode.incident and not subject.flag for subject, episode in before.items())
        diagnosis = self._membership.advisers.weigh(
            group.name, members, diagnosis, Subject(group.name) in before
        )
        group.lockstep = any(member.report.lockstep for member in members)
        episodes.follow_job(group.name, members, diagnosis, self.now)
        news = [
            (entry, verdict)
            for entry, member in looked_at
            if (verdict := diagnosis.verdicts.get(entry.name) or member.alone()) is not member.verdict
            or member is not entry.published
            or entry.name in group.straggler_factors
        ]
        # The culprits come first, and the group need not wait until thousands of their peers have been shown waiting.
        news.sort(key=lambda item: item[1].state not in FAILING)
        for batch in filter(None, (news[:_AT_A_TIME], news[_AT_A_TIME:])) if news else [[]]:
            for entry, verdict in batch:
                if not entry.changed:  # Else it is left to the next diagnosis.
                    verdicts.publish(group, entry, verdict, self.now)
                yield None
            if not self._is_listed(group):
                return 0.0
            shown, confirmation = self._with_episodes(group, diagnosis)
            verdicts.publish_group(group, shown, confirmation, told, self.now)
        update_advice(group, shown)
        if shown.unsettled:
            return _AGAIN_AFTER
        pending = shown.state in FAILING or confirmation.remark or episodes.has_pending(group.name, self.now)
        return 2 * _AGAIN_AFTER if pending else 0.0

    def _with_episodes(self, group: WorkerGroup, diagnosis: Diagnosis) -> tuple[Diagnosis, Confirmation]:
        """Once its workers are published: what to show of the group, and whether that is confirmed."""
        episodes, now = self.verdicts.episodes, self.now
        episodes.follow_flags(group.name, group.troubled.values(), diagnosis, now)
        troubles = {
            subject: episode
            for subject, episode in episodes.open_in(group.name, now).items()
            if subject == Subject(group.name) or subject.worker in group.entries
        }
        give_incidents(episodes, group, troubles, diagnosis, now)
        if troubles and diagnosis.state not in FAILING:
            diagnosis = in_a_lull(troubles.values(), diagnosis)
        tuning = self._tuning_of(group.name)
        return diagnosis, confirm(episodes, group, troubles, diagnosis, tuning, self.restoring, now)
