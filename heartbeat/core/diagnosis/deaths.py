"""Who is to blame once ranks have died.

Peers die of a reset connection within milliseconds, and the launcher kills the rest soon after. Times that
close are not to be trusted, so the manner of death moves each one earlier or later before they are compared.
"""

from collections.abc import Sequence
from signal import SIGABRT

from msgspec.structs import replace

from heartbeat.core.diagnosis import summary
from heartbeat.core.diagnosis.graph import WaitGraph, is_mismatch
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED, State
from heartbeat.core.model.verdict import Finding, Member
from heartbeat.core.progress.endings import REQUESTS_TO_END
from heartbeat.core.progress.stance import STANDSTILL

_AT_ONCE = 0.002
_IN_FLIGHT = 0.5  # How long another host's report of an earlier death may be on its way.


def after_deaths(
    ranks: Sequence[Member], dead: Sequence[Member], graph: WaitGraph, partial: bool, now: float
) -> Finding:
    """`partial`: some ranks are out of view, and may have died first."""
    first, last_death = _first_to_die(dead), max(rank.state_began_at() for rank in dead)
    sentence = summary.failures(first, now)
    if any(rank.restarts and rank.began_at() > last_death for rank in ranks):
        # The launcher is starting the ranks anew, and what is left of the evidence may point at victims.
        return Finding(state=State.CRASHED, sentence=sentence, partial=True)
    if earlier := _earlier_trouble(
        ranks, first[0], min(dead, key=Member.state_began_at), graph, partial, now
    ):
        return replace(earlier, state=State.CRASHED)
    follows = _is_consequence(first[0])
    if first[0].report.lost_peer or (partial and follows):
        return Finding(state=State.CRASHED, sentence=f"{sentence}; the cause lies with another rank")
    elsewhere = any(rank.host != first[0].host and rank.report.state not in ENDED for rank in ranks)
    if elsewhere and follows and now - first[0].state_began_at() < _IN_FLIGHT:
        return Finding(state=State.CRASHED, sentence=sentence)
    moving = any(rank.stance.doing is Doing.MOVING and rank.report.state not in ENDED for rank in ranks)
    if moving and first[0].report.signal == SIGABRT and now - last_death < STANDSTILL + _IN_FLIGHT:
        # It may have been sent what it did not expect. Its peers tell their calls once they stand or have died.
        return Finding(state=State.CRASHED, sentence=sentence)
    if len(first) > 1 and not first[0].report.raised and (len(first) == len(ranks) or not _own_way(first[0])):
        return Finding(state=State.CRASHED, sentence=f"{sentence}, all at once")
    return Finding(state=State.CRASHED, sentence=sentence, culprits=tuple(first))


def _earlier_trouble(
    ranks: Sequence[Member], first: Member, earliest: Member, graph: WaitGraph, partial: bool, now: float
) -> Finding | None:
    """What was wrong with the job before any rank died, if anything. The dead keep their last stances."""
    then, gave_up = earliest.state_began_at(), _is_consequence(first) and earliest.report.lost_peer
    if _is_consequence(first) and (down := [r for r in ranks if r.report.state not in ENDED and r.is_down()]):
        return summary.accuse(down, now)
    if _is_consequence(first) and (circle := graph.circle()) and is_mismatch(circle):
        deviant = None if partial else graph.deviant(circle, len(ranks))
        culprits = tuple(deviant.ranks) if deviant else ()
        return Finding(sentence=summary.deadlock(circle, deviant, True), culprits=culprits)
    if gave_up and (
        left := [r for r in ranks if r.report.state is State.FINISHED and r.state_began_at() <= then]
    ):
        return summary.accuse(left, now) if 2 * len(left) <= len(ranks) else None

    def hung(rank: Member) -> bool:
        if gave_up:  # A peer's own timeout can be shorter than our deadline.
            return not rank.report.raised and then - rank.stopped_at() > STANDSTILL
        return rank.stance.overdue and rank.stopped_at() + rank.report.deadline < then

    if partial or not graph.roots or not all(map(hung, graph.roots)):
        return None
    sentence = f"{summary.who(graph.roots)} {summary.stuck(graph.roots, now)}"
    return Finding(sentence=sentence + gave_up * " until its peers gave up", culprits=tuple(graph.roots))


def _first_to_die(dead: Sequence[Member]) -> list[Member]:
    times = [member.state_began_at() + _handicap(member) for member in dead]
    earliest = min(times)
    first = dead[times.index(earliest)]
    # No peer and no launcher makes a rank die in the very same way of its own.
    alike = 1.0 if _own_way(first) else _AT_ONCE
    return [
        member
        for member, time in zip(dead, times, strict=True)
        if time - earliest <= (alike if member.report.reason == first.report.reason else 0.0)
    ]


def _is_consequence(member: Member) -> bool:
    """Whether such a death usually follows another rank's failure. SIGABRT is how a communication library gives up."""
    return member.report.signal in (SIGABRT, *REQUESTS_TO_END) or member.report.lost_peer


def raised_by_itself(member: Member) -> bool:
    return member.report.raised and not _is_consequence(member)


def _own_way(member: Member) -> bool:
    return (member.report.raised or member.report.signal != 0) and not _is_consequence(member)


def _handicap(member: Member) -> float:
    report = member.report
    if report.lost_peer:
        return 5.0
    if report.signal in REQUESTS_TO_END:
        return 1.0
    if report.signal == SIGABRT:
        return 0.5
    if report.signal:
        return -0.25  # A death is noticed a little after the peers have felt it.
    return 0.0 if report.raised else 0.005
