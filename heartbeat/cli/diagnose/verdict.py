"""One verdict from the accounts of all hosts. The monitor's core gives it, as it would for agents that it pings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from heartbeat.cli.diagnose.account import COUNTED
from heartbeat.cli.diagnose.doubts import Doubt, doubts_about, doubts_of_hosts
from heartbeat.cli.diagnose.hosts import Answer
from heartbeat.cli.diagnose.watching import OVERTIME
from heartbeat.core.diagnosis import summary
from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import Key, Sample
from heartbeat.core.model.doing import Standstill
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group, Worker, trouble_first
from heartbeat.core.privacy import shown
from heartbeat.monitor.snapshot import Snapshot

_OVERRUN = OVERTIME + 3.0  # A watch takes longer than it was asked to, above all on a busy host.
# In a group's sentence, and in a worker's reason.
_BEFORE_THE_TIME = re.compile(r" stuck for (?=[0-9])|, for (?=[^,]+ \(deadline )")


class Outcome(StrEnum):
    TROUBLE = "trouble"
    WELL = "well"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True, kw_only=True)
class Trouble:
    group: str
    state: State
    sentence: str
    culprits: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Trouble comes first in each list, and of the stacks the culprits' come first."""

    workers: Sequence[Worker]
    groups: Sequence[Group]
    troubles: Sequence[Trouble]
    doubts: Sequence[Doubt]
    stacks: Sequence[Stacks]
    members: dict[Key, Member]  # With the agents' reports.

    @property
    def outcome(self) -> Outcome:
        if self.troubles:
            return Outcome.TROUBLE
        return Outcome.CANNOT_TELL if self.doubts else Outcome.WELL


def conclude(
    answers: Sequence[Answer], now: float, epoch: float, *, watched: float, all_hosts: bool
) -> Findings:
    """`epoch` is the Unix time at which the clock of `now` read zero. Each host has `watched` for so many seconds.

    `all_hosts`: the job has no others, so a rank that is on none of them does not run at all.
    """
    whole = all_hosts and not any(answer.account.gaps for answer in answers)
    core = MonitorCore(whole_fleet=whole)
    core.verdicts.epoch = epoch
    accounts = {}
    # All are heard before the first step. A verdict on part of a job would be remembered, and colour the next.
    for number, (account, at, _) in enumerate(answers):
        target = core.membership.watch(Target(account.host, str(number)))
        target.host, accounts[target.key] = account.host, account
        sample = Sample(at - account.age, {report.incarnation: report for report in account.reports})
        core.membership.heard(target, account.identity or target.key, 0, sample)
    core.step(now)

    snapshot = Snapshot(core.roster, 0)
    troubles, groups, bounded = [], [], set()
    doubts, stacks, listed = doubts_of_hosts(answers), [], {}
    for group in snapshot.groups:
        members = snapshot.members(group.name)
        names = {member.name for member in members if _is_a_lower_bound(member, watched)}
        bounded |= {(group.name, name) for name in names}
        troubles += [
            replace(one, sentence=_at_least(one.sentence)) if names.intersection(one.culprits) else one
            for one in _troubles(group, members, now)
        ]
        groups.append(replace(group, summary=_at_least(group.summary)) if names else group)
        blind = {m.name: gap for m in members if (gap := accounts[m.agent].blind.get(m.report.incarnation))}
        doubts += doubts_about(group, members, blind, watched)
        for member in sorted(members, key=lambda one: one.name not in group.culprits):
            listed[group.name, member.name] = member
            if taken := accounts[member.agent].stacks.get(member.report.incarnation):
                stacks.append(replace(taken, worker=member.name, group=group.name))
    workers = [
        replace(one, reason=_at_least(one.reason)) if (one.group, one.name) in bounded else one
        for one in sorted(snapshot.workers(), key=trouble_first)
    ]
    return Findings(
        workers=[shown(worker, owner=True) for worker in workers],
        groups=[shown(group, owner=True) for group in groups],
        troubles=[shown(trouble, owner=True) for trouble in troubles],
        doubts=[shown(doubt, owner=True) for doubt in doubts],
        stacks=stacks,
        members=listed,
    )


def _troubles(group: Group, members: Sequence[Member], now: float) -> list[Trouble]:
    """One for a job. Programs that name no group share one, so there each place of failure has its own."""
    alike: dict[tuple[State, str], list[Member]] = {}
    for member in members:
        if member.verdict.state in FAILING:
            alike.setdefault((member.verdict.state, member.report.location), []).append(member)
    if group.failing and (group.lockstep or len(alike) < 2):
        return [Trouble(group=group.name, state=group.state, sentence=group.summary, culprits=group.culprits)]
    return [
        Trouble(
            group=group.name,
            state=state,
            sentence=summary.failures(failed, now),
            culprits=tuple(member.name for member in failed),
        )
        for (state, _), failed in alike.items()
    ]


def _is_a_lower_bound(member: Member, watched: float) -> bool:
    """Nothing tells since when a thread has polled or work has waited, so that time counts only from our arrival.

    A sidecar that reports a backlog may also have come after it began.
    """
    if member.verdict.state is not State.STALLED or member.report.coverage in COUNTED:
        return False
    return member.stance.standstill is Standstill.BACKLOG or member.quiet() <= watched + _OVERRUN


def _at_least(sentence: str) -> str:
    return _BEFORE_THE_TIME.sub(r"\g<0>at least ", sentence)
