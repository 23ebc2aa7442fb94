"""What keeps us from saying that all is well.

To a daemon a worker is healthy until it is shown not to be, since it goes on watching. Someone who asks once needs
more: they are told that all is well only of workers that were seen to move or to rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from heartbeat.agent.outside.worker import SHORT
from heartbeat.cli.diagnose.account import COUNTED, Gap
from heartbeat.cli.diagnose.hosts import Answer
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED, FAILING, State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group
from heartbeat.core.model.waits import EXIT
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.text import fold, natural

_MOMENT = 3.0  # A worker that has stood still for less than this was seen to move.
_MARGIN = 5.0
_AT_WORK = (Doing.MOVING, Doing.WORKING)
_ENDED_RANK = "the whole job runs on this host, so look in its output for a rank that has ended"
_NO_JOB = Gap(
    "no job was found",
    "name its pid, or run this as the job's user on the job's host; --hosts and --slurm ask other hosts",
)


@dataclass(frozen=True, kw_only=True)
class Doubt:
    """It is about those workers of that group. With none, it is about the whole group, or else the hosts."""

    sentence: str
    mend: str = ""
    hosts: tuple[str, ...] = ()
    group: str = ""
    workers: tuple[str, ...] = ()


def doubts_of_hosts(answers: Sequence[Answer]) -> list[Doubt]:
    hosts: dict[Gap, list[str]] = {}
    for account, _, failed in answers:
        for gap in account.gaps:
            told = Gap(f"did not answer, so the view is partial: {gap.sentence}", gap.mend) if failed else gap
            hosts.setdefault(told, []).append(account.host)
    if not hosts and not any(answer.account.reports for answer in answers):
        hosts[_NO_JOB] = [answer.account.host for answer in answers]
    return [Doubt(sentence=gap.sentence, mend=gap.mend, hosts=tuple(names)) for gap, names in hosts.items()]


def doubts_about(
    group: Group, members: Sequence[Member], blind: Mapping[str, Gap], watched: float
) -> list[Doubt]:
    """`blind` has, by name, why less than all is seen of a worker. The watch took `watched` seconds."""
    living = [m for m in members if m.report.state not in ENDED and not m.report.launcher]
    unseen: dict[Gap, list[Member]] = {}
    unclear: dict[tuple[str, str], list[Member]] = {}
    a_peer_works = any(m.report.lockstep and m.stance.doing in _AT_WORK for m in living)
    finishing = not group.missing and _is_finishing([m for m in living if m.report.lockstep])
    for member in living:
        well = _is_well(member, watched) or (finishing and member.report.lockstep)
        if member.name in blind and not (well and member.report.coverage in COUNTED):
            unseen.setdefault(blind[member.name], []).append(member)
        elif not (well or _is_explained(member, group, a_peer_works)):
            unclear.setdefault((member.stance.sentence, member.report.phase), []).append(member)
    doubts = [_doubt(group, alike, gap) for gap, alike in unseen.items()]
    doubts += [_doubt(group, alike, _why_unclear(alike, watched)) for alike in unclear.values()]
    if group.missing and (doubts or group.failing) and not set(group.missing) & set(group.culprits):
        one_host = all(m.report.local_world_size == m.report.world_size for m in members if m.report.lockstep)
        mend = _ENDED_RANK if one_host else "ask all of the job's hosts, with --hosts or --slurm"
        doubts.append(Doubt(sentence=f"{fold(group.missing, 4)} not in view", mend=mend, group=group.name))
    return doubts


def _is_well(member: Member, watched: float) -> bool:
    report, stance = member.report, member.stance
    if stance.doing in (*_AT_WORK, Doing.RESTING) or report.state is State.IDLE:
        return True
    if stance.holders and not report.deadline:  # Whoever holds what it waits for is well.
        return True
    # A count tells whether it has moved during the watch. Some standstills that are seen from outside are timed only
    # from when they were first noticed, which is a little after the watch began.
    moment = min(watched, SHORTEST_DEADLINE) if report.coverage in COUNTED else min(watched / 4, _MOMENT)
    return stance.since is not None and member.quiet() < moment


def _is_finishing(ranks: Sequence[Member]) -> bool:
    """Whether some ranks have ended, and the others wait for nobody and would be well if they ran alone."""
    rest = [rank for rank in ranks if rank.stance.call != EXIT]
    alone = not any(r.stance.may_wait or r.stance.doing is Doing.UNKNOWN or r.report.deadline for r in rest)
    return alone and 0 < len(rest) < len(ranks)


def _is_explained(member: Member, group: Group, a_peer_works: bool) -> bool:
    """Whether its standstill is part of a trouble that is told, or a wait for a rank that is at work."""
    if group.failing and (member.report.lockstep or member.verdict.state is State.WAITING):
        return True
    return member.verdict.state in FAILING or (
        member.report.lockstep and member.stance.may_wait and a_peer_works
    )


def _why_unclear(alike: Sequence[Member], watched: float) -> Gap:
    first = alike[0]
    if first.stance.since is None:
        sentence = first.stance.sentence or "too little of it was seen"
        return Gap(sentence, "watch for longer with --for, or look with a tool of its own language")
    stood = min(member.quiet() for member in alike)
    phase = first.report.phase and f" in {first.report.phase}"
    sentence = f"{first.stance.sentence or f'no progress{phase}'}, for {spell(stood)} so far"
    left = max(m.report.deadline - m.report.silence for m in alike)
    if left <= 0:  # As for ranks that wait for a peer which seems to rest.
        left = max(*(m.stance.patience - m.report.silence for m in alike), SHORT.alone - stood, 0)
    return Gap(sentence, f"it may yet go on; to find out, add --for {math.ceil(watched + left + _MARGIN)}s")


def _doubt(group: Group, members: Sequence[Member], gap: Gap) -> Doubt:
    return Doubt(
        sentence=gap.sentence,
        mend=gap.mend,
        hosts=tuple(sorted({member.host for member in members}, key=natural)),
        group=group.name,
        workers=tuple(sorted((member.name for member in members), key=natural)),
    )
