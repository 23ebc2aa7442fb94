"""How a sidecar comes to agree with a fleet monitor that sees more of a group than it does.

With each ping the fleet monitor sends advice: its diagnosis of that agent's groups, where there is something to
say. The monitor embedded in the sidecar weighs it against its own.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry, WatchedTarget, WorkerGroup
from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.states import FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.verdict import Diagnosis, Finding, GroupAdvice, Member, Verdict
from heartbeat.core.text import printable

_MAY_BE_WAITING = frozenset({State.STARTING, State.HEALTHY, State.IDLE, State.STALLED})
_FROM_THE_FLEET = (Flag.STRAGGLER, Flag.HELD)
_ADVISERS = 16
_MOST_CULPRITS = 64
_DIES_OF_IT_WITHIN = 120.0  # After the ranks of one host were given up, ending them can take this long.


def update_advice(group: WorkerGroup, diagnosis: Diagnosis) -> None:
    """After a diagnosis, decide whether the group's agents need to hear it.

    This also notes two facts that a sidecar needs in order to restart a job on several hosts: when another host ended
    the job as hung, and whether any rank wrote a checkpoint, which shows that the failed run made progress.
    """
    # Until a monitor that has restarted has heard every agent, its finding no trouble must not end a sidecar's.
    noteworthy = diagnosis.state in FAILING or (
        (diagnosis.verdicts or diagnosis.culprits)
        and not any(entry.stale for entry in group.entries.values())
    )
    advised = group.advises
    group.advises = bool(group.straggler_factors or (group.lockstep and noteworthy)) or any(
        entry.drain and not entry.ended for entry in group.entries.values()
    )
    fails, group.checkpointed = group.lockstep and diagnosis.state in FAILING, False
    for entry in group.entries.values() if advised or group.advises else ():
        report, entry.watched.advice_is_stale = entry.report, True
        if fails and report.checkpoint_age is not None:
            group.checkpointed = True
        if fails and report.given_up_at_age:
            at = entry.began_at() + report.given_up_at_age
            group.given_up_at = at if group.given_up_at is None else max(at, group.given_up_at)


def _should_follow(entry: Entry, given_up_at: float | None) -> bool:
    """Whether this rank's sidecar should apply its `--on-stall`, because another host has ended the job as hung.

    That host "gave up" at `given_up_at`. The rank follows if it is of the same run, and has stood still or died since.

    One that began later is of the next run, and one that goes on does not need the host that has left.
    """
    report = entry.report
    if given_up_at is None or not report.lockstep or report.given_up_at_age:
        return False
    began = entry.began_at()
    if began >= given_up_at:
        return False
    if report.state is State.CRASHED:
        return abs(entry.state_began_at() - given_up_at) < _DIES_OF_IT_WITHIN
    return not entry.ended and report.stance.examined and began + (report.stance.since or 0.0) < given_up_at


def advice_for(watched: WatchedTarget, groups: Mapping[str, WorkerGroup]) -> list[GroupAdvice]:
    """What to send to that agent."""
    watched.advice_is_stale = False
    own: dict[WorkerGroup, list[Entry]] = {}
    for entry in watched.entries.values():
        group = groups[entry.group]
        # Advice on a worker that has ended is of no use to most agents. But a Kubernetes node agent, which is what
        # `ephemeral` marks, goes on listing dead ranks, and must know whether they were to blame.
        of_interest = not entry.ended or (watched.target.ephemeral and group.lockstep)
        if group.advises and (of_interest or _should_follow(entry, group.given_up_at)):
            own.setdefault(group, []).append(entry)
    return [
        GroupAdvice(
            group=group.name,
            size=len(group.entries),
            state=group.diagnosis.state,
            summary=group.diagnosis.summary,
            culprits=group.diagnosis.culprits[:_MOST_CULPRITS],
            verdicts={
                entry.report.incarnation: verdict
                for entry in entries
                if (verdict := entry.shown) and verdict.state not in OUT_OF_TOUCH
            },
            draining=tuple(entry.report.incarnation for entry in entries if entry.drain),
            given_up=tuple(
                one.report.incarnation for one in entries if _should_follow(one, group.given_up_at)
            ),
            checkpointed=group.checkpointed,
        )
        for group, entries in own.items()
        if group.diagnosis
    ]


class Advisers:
    """The latest advice of each monitor that pings us."""

    def __init__(self) -> None:
        self._advice: dict[str, tuple[float, dict[str, GroupAdvice]]] = {}

    def take(self, coordinator: str, groups: Sequence[GroupAdvice], until: float) -> bool:
        """Whether it differs from what that monitor said before."""
        before = self._advice.get(coordinator)
        if before is None and len(self._advice) >= _ADVISERS:
            return False
        advice = {group.group: group for group in groups}
        self._advice[coordinator] = until, advice
        return before is None or before[1] != advice

    def expire(self, now: float) -> bool:
        lapsed = [coordinator for coordinator, (until, _) in self._advice.items() if until <= now]
        for coordinator in lapsed:
            del self._advice[coordinator]
        return bool(lapsed)

    def widest(self, group: str) -> GroupAdvice | None:
        offers = (advice[group] for _, advice in self._advice.values() if group in advice)
        return max(offers, key=lambda advice: advice.size, default=None)

    def weigh(self, group: str, members: Sequence[Member], own: Diagnosis, ongoing: bool) -> Diagnosis:
        """Our own diagnosis, unless a monitor sees more, or is about to.

        A trouble that is `ongoing` does not end because the monitor has nothing to say, as when it has just restarted.
        """
        if not self._advice:
            return own
        advice = self.widest(group)
        ranks = [member.report.world_size for member in members if member.report.lockstep]
        if advice.size <= len(members) if advice else len(ranks) >= max(ranks, default=0):
            return own
        if advice is None and ongoing and own.finding.state:
            return own
        verdicts = {member.name: _adopt(member, advice) for member in members}
        failing = any(verdict.state in FAILING for verdict in verdicts.values())
        if advice is None or (failing and advice.state not in FAILING):
            if failing or own.state not in FAILING:
                return replace(own, verdicts=verdicts, nonfinite=None)
            return Diagnosis(
                state=State.HEALTHY, summary=_AWAITED, verdicts=verdicts, unsettled=own.unsettled
            )
        named = {member.name: member for member in members if member.name in advice.culprits}
        finding = Finding(
            state=advice.state,
            sentence=printable(advice.summary.partition("; ")[0], REASON_LENGTH),
            culprits=tuple(named.values()),
            absent=tuple(name for name in advice.culprits if name not in named),
        )
        return Diagnosis(
            state=advice.state,
            summary=advice.summary,
            culprits=advice.culprits,
            verdicts=verdicts,
            unsettled=own.unsettled,
            finding=finding if ranks and advice.state in FAILING else Finding(),
            nonfinite=None if advice.state in FAILING or own.nonfinite is None else advice.culprits,
        )


_AWAITED = "no progress; the monitor, which sees the whole group, has yet to say why"


def _adopt(member: Member, advice: GroupAdvice | None) -> Verdict:
    """Our own verdict stands, unless it is a stall in lockstep: that may be a wait for a peer on another host."""
    own = member.alone()
    advised = advice.verdicts.get(member.report.incarnation) if advice else None
    flags = own.flags
    if advised:
        flags += tuple(flag for flag in _FROM_THE_FLEET if flag in advised.flags and flag not in flags)
        if advised.state is State.WAITING and own.state in _MAY_BE_WAITING:
            return Verdict(State.WAITING, advised.reason, advised.waiting_for, flags)
        # A rank that is well by itself can be what its peers on other hosts wait for.
        if advised.state is State.STALLED and own.state in _MAY_BE_WAITING and member.stance.examined:
            return Verdict(State.STALLED, advised.reason, (), flags)
    if own.state is State.STALLED and member.report.lockstep:
        if advised and (advised.state is State.STALLED or advised.reason):
            return Verdict(advised.state, advised.reason, (), flags)
        return Verdict(
            State.STARTING if member.verdict.state is State.STARTING else State.HEALTHY, _AWAITED, (), flags
        )
    return Verdict(own.state, own.reason, (), flags)
