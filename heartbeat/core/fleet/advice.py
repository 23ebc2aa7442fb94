"""How a sidecar comes to agree with a fleet monitor that sees more of a group than it does."""

from collections.abc import Sequence

from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.model.verdict import Diagnosis, GroupAdvice, Member, Verdict

_MAY_BE_WAITING = frozenset({State.STARTING, State.HEALTHY, State.IDLE, State.STALLED})
_FROM_THE_FLEET = (Flag.STRAGGLER, Flag.HELD)
_ADVISERS = 16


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

    def weigh(self, group: str, members: Sequence[Member], own: Diagnosis) -> Diagnosis:
        """Our own diagnosis, unless a monitor sees more, or is about to."""
        if not self._advice:
            return own
        advice = self.widest(group)
        ranks = [member.report.world_size for member in members if member.report.lockstep]
        if advice.size <= len(members) if advice else len(ranks) >= max(ranks, default=0):
            return own
        verdicts = {member.name: _adopt(member, advice) for member in members}
        failing = any(verdict.state in FAILING for verdict in verdicts.values())
        if advice and (advice.state in FAILING or not failing):
            state, summary, culprits = advice.state, advice.summary, advice.culprits
        elif failing or own.state not in FAILING:
            state, summary, culprits = own.state, own.summary, own.culprits
        else:
            state, summary, culprits = State.HEALTHY, _AWAITED, ()
        return Diagnosis(
            state=state, summary=summary, culprits=culprits, verdicts=verdicts, unsettled=own.unsettled
        )


_AWAITED = "no progress; the monitor, which sees the whole group, has yet to say why"


def _adopt(member: Member, advice: GroupAdvice | None) -> Verdict:
    """What we see for ourselves stands, but for a stall in lockstep, which may be a wait for a peer elsewhere."""
    own = member.alone()
    advised = advice.verdicts.get(member.report.incarnation) if advice else None
    flags = own.flags
    if advised:
        flags += tuple(flag for flag in _FROM_THE_FLEET if flag in advised.flags and flag not in flags)
        if advised.state is State.WAITING and own.state in _MAY_BE_WAITING:
            return Verdict(State.WAITING, advised.reason, advised.waiting_for, flags)
    if own.state is State.STALLED and member.report.lockstep:
        if advised and (advised.state is State.STALLED or advised.reason):
            return Verdict(advised.state, advised.reason, (), flags)
        return Verdict(
            State.STARTING if member.shown is State.STARTING else State.HEALTHY, _AWAITED, (), flags
        )
    return Verdict(own.state, own.reason, (), flags)
