"""The fleet at one moment. Every reader is served from one, so no two of them disagree."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from heartbeat.core.errors import NotFoundError
from heartbeat.core.fleet.roster import Roster
from heartbeat.core.model.cause import SLOW_PHASE, Cause
from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group, Selection, Worker, trouble_first
from heartbeat.core.text import quote

_STANDING_STILL = ENDED | OUT_OF_TOUCH | {State.WAITING}


class Snapshot:
    """Taking one copies references; a worker is built only when it is read."""

    def __init__(self, roster: Roster, sequence: int) -> None:
        verdicts = roster.verdicts
        self._epoch = verdicts.epoch
        self._members = verdicts.members.copy()
        self.troubled_members = [one for group in roster.groups.values() for one in group.troubled.values()]
        self._groups = list(verdicts.groups.values())
        # Two mappings, since thousands of new pairs would set off the garbage collector at each snapshot.
        self._targets = roster.targets.copy()
        self._samples = {key: watched.sample for key, watched in roster.targets.items()}
        # By group, the workers for which it is confirmed.
        self.confirmed = {
            name: g.confirmation.workers for name, g in roster.groups.items() if g.confirmation.confirmed
        }
        self.sequence = sequence
        self.fleet_event = roster.mass_loss.summary
        self.size = len(self._members)

    @cached_property
    def groups(self) -> list[Group]:
        return sorted(self._groups, key=trouble_first)

    def workers(self, selection: Selection | None = None) -> Iterator[Worker]:
        """In no set order."""
        members: Iterable[Member] = self._members.values()
        if selection is not None and selection != Selection():
            members = (
                m
                for m in members
                if selection.allows(m.report.group, m.name, m.verdict.state, m.verdict.flags)
            )
        return map(self._worker, members)

    def members(self, group: str) -> Sequence[Member]:
        """A group's workers as they were published, with the agents' reports."""
        return self._by_group.get(group, ())

    @cached_property
    def _by_group(self) -> dict[str, list[Member]]:
        groups: dict[str, list[Member]] = {}
        for (group, _), member in self._members.items():
            groups.setdefault(group, []).append(member)
        return groups

    def troubled(self) -> Iterator[Worker]:
        """Those that are failing or flagged."""
        return map(self._worker, self.troubled_members)

    def found(self, group: str, name: str) -> float:
        """When this monitor first showed the worker in its present state, on the monotonic clock."""
        return self._members[group, name].found

    def worker(self, group: str, name: str) -> Worker:
        if (member := self._members.get((group, name))) is None:
            raise NotFoundError(f"there is no worker {quote(name)} in {quote(group)}; see 'heartbeat status'")
        return self._worker(member)

    def _worker(self, member: Member) -> Worker:
        verdict, report, seen_at = member.verdict, member.report, member.seen_at
        watched, sample = self._targets.get(member.agent), self._samples.get(member.agent)
        if sample and sample.at > seen_at and (latest := sample.reports.get(report.incarnation)):
            report, seen_at = latest, sample.at
        agent, host = (watched.target.name, watched.host) if watched else (member.agent, member.host)
        worker = report.as_worker(agent, host, seen_at + self._epoch)
        agrees = verdict.state is report.state
        worker.name, worker.restarts, worker.since = member.name, member.restarts, member.since + self._epoch
        worker.state, worker.flags, worker.waiting_for = verdict.state, verdict.flags, verdict.waiting_for
        worker.reason = verdict.reason or (report if agrees else member.report).reason
        worker.actionable = verdict.allows_action(report)
        if slowdown := member.slowdown:
            worker.straggler_factor = slowdown.factor
            if slowdown.where:
                worker.causes = (
                    *worker.causes,
                    Cause(SLOW_PHASE, f"its extra time is spent {slowdown.where}"),
                )
        if verdict.state in _STANDING_STILL:
            worker.steps_per_second = 0.0
        return worker
