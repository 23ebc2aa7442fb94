"""The one sentence about a group."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from heartbeat.core.diagnosis.graph import Wait
from heartbeat.core.model.cause import BLOCKED, EXCEPTION
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED, TABLE, State
from heartbeat.core.model.verdict import Finding, Member, Slowdown
from heartbeat.core.model.waits import EXIT, POINT_TO_POINT
from heartbeat.core.parsing.durations import spell
from heartbeat.core.text import count, fold, natural, printable

_MOST_TOLD = 2
_DETAIL_LENGTH = 160
_UNEVEN = ", as with uneven inputs"


def who(members: Sequence[Member]) -> str:
    hosts = fold((member.host for member in members if member.host), 3)
    return fold((member.name for member in members), 4) + (f" on {hosts}" if hosts else "")


def accuse(culprits: Sequence[Member], now: float, awaited: Sequence[Member] = ()) -> Finding:
    sentence = failures(culprits, now)
    return Finding(state=State.STALLED, sentence=sentence, culprits=tuple(culprits), awaited=tuple(awaited))


def failures(members: Sequence[Member], now: float) -> str:
    """What is wrong with each, or with each kind if they are many."""
    kinds: dict[State, list[Member]] = {}
    for member in members:
        kinds.setdefault(member.outage.state if member.outage else member.report.state, []).append(member)
    parts = []
    for state, alike in sorted(kinds.items(), key=lambda kind: -TABLE[kind[0]].urgency):
        if len(alike) > _MOST_TOLD or state is State.UNREACHABLE:
            parts.append(f"{who(alike)} {_trouble(alike, now)}")
        else:
            parts += [
                f"{who([m])} {_trouble([m], now)}" for m in sorted(alike, key=lambda m: natural(m.name))
            ]
    return "; ".join(parts)


def stuck(members: Sequence[Member], now: float, *, line: bool = True) -> str:
    """`stuck in data for 12 s at train.py:44`, with as much of it as they have in common."""
    first = members[0].report
    seconds = min((m.state_began_at() if m.report.state in ENDED else now) - m.stopped_at() for m in members)
    phase = _shared(member.report.phase for member in members)
    agreed = _shared if first.lockstep else _shared_by_most
    # The stack of the last of a pool to stall may not have been read yet.
    located = [member for member in members if first.lockstep or member.report.location]
    location = agreed(member.report.location for member in located) if line else ""
    counted = first.coverage in (Coverage.ADAPTER, Coverage.CALLS)
    where = f" in {phase}" if phase else " at start-up" if counted and first.progress_age is None else ""
    where = where.replace(" in after ", " after ")  # A phase may be named for what came before it.
    seen = agreed(member.stance.sentence for member in members) if line else ""
    seen = seen.removesuffix(f" at {location}") if seen.count(" at ") == 1 else seen
    return (
        f"stuck{where} for {spell(seconds)}"
        + (f" at {location}" if location else "")
        + (f": {seen}" if seen else "")
    )


def overdue(members: Sequence[Member]) -> str:
    phase, line = _shared(m.report.phase for m in members), _shared(m.report.location for m in members)
    return (
        f"{fold((m.name for m in members), 4)} overdue"
        + (phase and f" in {phase}")
        + (line and f" at {line}")
    )


def awaited(ranks: Sequence[Member]) -> str:
    """Why it is no trouble that the job waits for these."""
    if all(rank.unheard for rank in ranks):
        return f"{who(ranks)} not heard from"
    working = all(rank.stance.doing is Doing.WORKING for rank in ranks)
    return f"{who(ranks)} behind, " + ("but working" if working else "within its deadline")


def undecided(ranks: Sequence[Member], why: str, now: float) -> str:
    """Their line is given only if their stacks show no wait: that of a waiting rank leads the reader astray."""
    line = all(rank.stance.doing is Doing.STILL for rank in ranks)
    return f"{count(len(ranks), 'rank')} {stuck(ranks, now, line=line)}; {why}, so no culprit is named"


def tie(ranks: Sequence[Member]) -> str:
    """A rank may wait for the wrong message, or another may have failed to send it. The reader needs their lines."""
    places: dict[tuple[str, str], list[str]] = {}
    for rank in ranks:
        places.setdefault((rank.stance.call, rank.report.location), []).append(rank.name)
    messages = any(call in POINT_TO_POINT for call, _ in places)
    if (
        not messages
        or len(places) > _MOST_TOLD
        or not all(call == EXIT or (call and line) for call, line in places)
    ):
        return "the evidence ties"
    sides = sorted(places.items(), key=lambda side: (len(side[1]), side[0]))
    told = (f"{fold(names, 4)} in {call}" + (line and f" at {line}") for (call, line), names in sides)
    return f"with {' and '.join(told)}, the evidence ties"


def deadlock(circle: Sequence[Wait], deviant: Wait | None, mismatch: bool) -> str:
    """`rank-1 called barrier at train.py:11 as operation 41; 2 ranks called all_reduce at train.py:13`."""
    first = deviant or min(circle, key=lambda wait: (len(wait.ranks), natural(wait.ranks[0].name)))
    others = sorted((wait for wait in circle if wait is not first), key=lambda wait: -len(wait.ranks))
    shapes = len({wait.operation for wait in circle}) == 1

    def call(wait: Wait) -> str:
        many = wait is not first and len(wait.ranks) > 1
        names = count(len(wait.ranks), "rank") if many else fold((rank.name for rank in wait.ranks), 4)
        shape = f" of {wait.shape}" if shapes and wait.shape else ""
        where = f" at {wait.location}" if wait.location else ""
        return f"{names} called {wait.operation or 'a collective'}{shape}{where}"

    parts = [call(first) + (f" as operation {first.number}" if mismatch else "")]
    parts += map(call, others[:_MOST_TOLD])
    if not mismatch:
        parts.append("they wait for each other")
    parts += _uneven(first, others[0]) or _uneven(others[0], first)
    return "; ".join(parts) + ("" if deviant else "; either side may be wrong, so no culprit is named")


def _uneven(done: Wait, stepping: Wait) -> list[str]:
    """Says so if the ranks of one side ran out of data while those of the other began another step."""
    names = fold((rank.name for rank in done.ranks), 4)
    if any(rank.stance.exhausted for rank in stepping.ranks):
        return []
    if all(rank.stance.exhausted for rank in done.ranks):
        return [f"uneven inputs: {names} ran out of data"]
    # A loop over a plain generator does not show that it has ended. A barrier is what usually follows it.
    unseen = all(rank.stance.exhausted is None for rank in done.ranks)
    if done.operation == "barrier" and unseen and len(done.ranks) <= len(stepping.ranks):
        return [f"uneven inputs, if {names} ran out of data"]
    return []


def cause(suspects: Sequence[Member]) -> str:
    """The most telling cause that one of them has. An exception is in the words about the crash already."""
    for member in suspects:
        for found in member.report.causes:
            if found.kind == BLOCKED and member.stance.sentence:
                continue  # The words about its standstill have that.
            if found.kind != EXCEPTION or member.report.state not in (State.CRASHED, State.UNHEALTHY):
                return f"{member.name}: {found.sentence}" if len(suspects) > 1 else found.sentence
    return ""


def census(states: Counter[State], noun: str) -> str:
    """`3 workers healthy, 1 idle`."""
    (state, number), *rest = sorted(states.items(), key=lambda item: (-item[1], item[0]))
    return ", ".join([f"{count(number, noun)} {state}", *(f"{n} {other}" for other, n in rest)])


def slow(stragglers: Mapping[str, Slowdown], members: Sequence[Member]) -> str:
    worst = max(members, key=lambda member: stragglers[member.name].factor)
    others = f", and so are {count(len(members) - 1, 'other')}" if len(members) > 2 else ""
    if len(members) == 2:
        others = f", and so is {next(member.name for member in members if member is not worst)}"
    return f"{who([worst])} is a straggler ({stragglers[worst.name]}){others}"


def _trouble(members: Sequence[Member], now: float) -> str:
    first = members[0]
    if first.outage and first.outage.state is State.UNREACHABLE:
        return f"unreachable for {spell(now - first.outage.since)}" + _detail(
            member.outage.reason if member.outage else "" for member in members
        )
    report = first.report
    # Its peers can find it overdue first, also where an adapter takes it to be idle.
    if report.state in (State.STALLED, State.HEALTHY, State.STARTING, State.IDLE):
        return stuck(members, now)
    if report.state is State.FROZEN:
        phase = _shared(member.report.phase for member in members)
        seconds = report.state_age + now - first.seen_at
        location = _shared(member.report.location for member in members)
        where, length = f" in {phase}" if phase else "", f" for {spell(seconds)}" if seconds >= 1 else ""
        return f"frozen{where}{length}" + (f" at {location}" if location else "")
    if report.state is State.FINISHED:
        return "finished before the others" + (_UNEVEN if report.position.beats else "")
    return report.state + _detail(member.report.reason for member in members)


def _detail(reasons: Iterable[str]) -> str:
    reason = _shared(reasons)
    return f" ({printable(reason, _DETAIL_LENGTH)})" if reason else ""


def _shared_by_most(texts: Iterable[str]) -> str:
    """What more than half say. One of a pool may be held up by something else than the rest."""
    counts = Counter(texts)
    return next((text for text, number in counts.items() if 2 * number > counts.total()), "")


def _shared(texts: Iterable[str]) -> str:
    different = set(texts)
    return different.pop() if len(different) == 1 else ""
