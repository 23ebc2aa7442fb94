"""Who is to blame once ranks have died.

Peers die of a reset connection within milliseconds, and the launcher kills the rest soon after. Times that
close are not to be trusted, so the manner of death moves each one earlier or later before they are compared.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from heartbeat.core.diagnosis import evidence, summary
from heartbeat.core.diagnosis.finding import Finding, accuse, is_down, lost_a_peer
from heartbeat.core.model.states import ENDED, State
from heartbeat.core.model.verdict import Member

_SIGABRT = 6  # How a communication library's own thread gives up.
_ASKED_TO_END = frozenset({1, 2, 15})  # SIGHUP, SIGINT, SIGTERM: what launchers send.
_AT_ONCE = 0.002
_IN_FLIGHT = 0.5  # How long another host's report of an earlier death may be on its way.
_HUNG = 2.0  # A rank that stood still for so long before a peer gave up was hanging.


class FirstFailure:
    """Remembers the first failure of a job for as long as any of its ranks lies dead."""

    def __init__(self) -> None:
        self.restarted_after = ""  # The first failure of the job's last life.
        self._dead: dict[str, Member] = {}
        self._before = Finding()  # What was known when the first rank died.
        self._found: Finding | None = None

    def review(self, ranks: Sequence[Member], latest: Finding, partial: bool, now: float) -> Finding | None:
        """None if no rank is dead. `latest` is the last finding about the living."""
        # A report's journey can only make a death look later, so the earliest account of it is the best.
        self._dead = {
            rank.report.incarnation: min(rank, self._dead.get(rank.report.incarnation, rank), key=died_at)
            for rank in ranks
            if rank.report.state is State.CRASHED
        }
        if not self._dead:
            if self._found:
                self.restarted_after, self._found = self._found.sentence, None
            return None
        dead, current = list(self._dead.values()), {rank.report.incarnation: rank for rank in ranks}
        if self._found is None:
            self._before = latest
        elif any(culprit.report.incarnation not in current for culprit in self._found.culprits):
            # The launcher is starting the ranks anew, and what is left of the evidence points at victims.
            if max(map(died_at, dead)) < max(map(began_at, ranks)):
                return self._found
            self._before = Finding()
        accused = [current.get(culprit.report.incarnation, culprit) for culprit in self._before.culprits]
        if any(map(_has_recovered, accused, self._before.culprits)):
            self._before = Finding()
        if not self._before.state:
            self._found = _blame(ranks, dead, partial, now)
            return self._found
        alive = (
            accused and not self._before.deadlock and all(rank.report.state not in ENDED for rank in accused)
        )
        sentence = summary.failures(accused, now) if alive else self._before.sentence
        self._found = self._before = replace(self._before, state=State.CRASHED, sentence=sentence, awaited=())
        return self._found


def died_at(member: Member) -> float:
    return member.seen_at - member.report.state_age


def began_at(member: Member) -> float:
    return member.seen_at - member.report.age


def _has_recovered(rank: Member, accused: Member) -> bool:
    """One that only its peers found overdue was healthy by its own account, and must have moved since."""
    moved = accused.report.state is not State.HEALTHY or rank.stopped_at() > accused.stopped_at() + _HUNG
    return rank.alone().state is State.HEALTHY and moved


def _blame(ranks: Sequence[Member], dead: Sequence[Member], partial: bool, now: float) -> Finding:
    first = _first_to_die(dead)
    if _is_consequence(first[0]) and (cause := _cause(ranks, min(dead, key=died_at), partial, now)):
        return replace(cause, state=State.CRASHED)
    sentence = summary.failures(first, now)
    if lost_a_peer(first[0]) or (partial and len(ranks) > 1 and _is_consequence(first[0])):
        return Finding(state=State.CRASHED, sentence=f"{sentence}; the cause lies with another rank")
    elsewhere = any(rank.host != first[0].host and rank.report.state not in ENDED for rank in ranks)
    if elsewhere and _is_consequence(first[0]) and now - died_at(first[0]) < _IN_FLIGHT:
        return Finding(state=State.CRASHED, sentence=sentence)
    if len(first) > 1 and not first[0].report.raised and (len(first) == len(ranks) or not _own_way(first[0])):
        return Finding(state=State.CRASHED, sentence=f"{sentence}, all at once")
    return Finding(state=State.CRASHED, sentence=sentence, culprits=tuple(first))


def _cause(ranks: Sequence[Member], gave_up: Member, partial: bool, now: float) -> Finding | None:
    """What made a rank give up on its peers, if it was no death."""
    if down := [rank for rank in ranks if rank.report.state not in ENDED and is_down(rank)]:
        return accuse(down, now)
    if not lost_a_peer(gave_up):
        return None
    then = died_at(gave_up)
    if left := [rank for rank in ranks if rank.report.state is State.FINISHED and died_at(rank) <= then]:
        return accuse(left, now) if 2 * len(left) <= len(ranks) else None
    behind = [] if partial else evidence.build(ranks).roots
    if behind and all(not rank.report.raised and then - rank.stopped_at() > _HUNG for rank in behind):
        sentence = f"{summary.who(behind)} {summary.stuck(behind, now)} until its peers gave up"
        return Finding(sentence=sentence, culprits=tuple(behind))
    return None


def _first_to_die(dead: Sequence[Member]) -> list[Member]:
    times = [died_at(member) + _handicap(member) for member in dead]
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
    """Whether such a death usually follows another rank's failure."""
    return member.report.signal in (_SIGABRT, *_ASKED_TO_END) or lost_a_peer(member)


def _own_way(member: Member) -> bool:
    return (member.report.raised or member.report.signal != 0) and not _is_consequence(member)


def _handicap(member: Member) -> float:
    report = member.report
    if lost_a_peer(member):
        return 5.0
    if report.signal in _ASKED_TO_END:
        return 1.0
    if report.signal == _SIGABRT:
        return 0.5
    if report.signal:
        return -0.25  # A death is noticed a little after the peers have felt it.
    return 0.0 if report.raised else 0.005
