"""The verdict on a group: its state, its culprits, who merely waits for them, and one sentence about it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from heartbeat.core.diagnosis import summary
from heartbeat.core.diagnosis.awaiting import held_up
from heartbeat.core.diagnosis.deaths import raised_by_itself
from heartbeat.core.diagnosis.lockstep import (
    AT_REST,
    MOST_AWAITED,
    UNDECIDED,
    examine,
    missing_ranks,
    ranks_of,
)
from heartbeat.core.diagnosis.pacing import with_breaks
from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.states import ENDED, FAILING, TABLE, Flag, State
from heartbeat.core.model.verdict import Diagnosis, Finding, Member, Slowdown, Verdict
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.progress.numeric import describe
from heartbeat.core.text import count, fold, natural, printable

_SPREAD = 5.0  # How long a rank may stand in one step, and yet be about to report a NaN of its own.
_HOLDS_UP = "stands still while its peers wait for it"
_MAY_WAIT = frozenset({State.STARTING, State.HEALTHY, State.STALLED})
_WELL = (State.SUSPECT, State.DRAINING, State.HEALTHY, State.WAITING, State.STARTING, State.IDLE)


def diagnose(
    members: Sequence[Member],
    now: float,
    *,
    whole_fleet: bool,
    part: bool = False,
    stragglers: Mapping[str, Slowdown] | None = None,
    revise: Callable[[Finding, Sequence[Member]], Finding] = lambda finding, ranks: finding,
) -> Diagnosis:
    """`whole_fleet` is false in a sidecar, which knows that there may be other hosts.

    With `part`, the members are only some of a job whose ranks are all listed, and the result holds if `is_proven`.

    `revise` is given the finding and the ranks. With it the job's episode keeps up what is no longer in view.
    """
    if not members:
        return Diagnosis(state=State.FINISHED, summary="no workers")
    ranks = ranks_of(members)
    missing = () if part else missing_ranks(ranks)
    whole = whole_fleet or all(r.report.local_world_size == r.report.world_size for r in ranks)
    finding = revise(examine(ranks, missing, whole, now), ranks) if ranks else Finding()
    verdicts = _excuses(ranks, finding) | held_up(members)
    states = {m.name: (verdicts.get(m.name) or m.alone()).state for m in with_breaks(members)}

    in_step = {rank.name for rank in ranks}
    failed = [m for m in members if states[m.name] in FAILING and m.name not in in_step]
    if finding.state or not all(member.report.launcher for member in failed):
        failed = [member for member in failed if not member.report.launcher]
    # One that died of another's failure is no culprit. It is told of only if that failure is out of view.
    own = [member for member in failed if not member.report.lost_peer]
    failed = own if own or finding.state else failed
    culprits = [*(member.name for member in (*finding.culprits, *own)), *finding.absent]
    workers = [member for member in members if not member.report.launcher] or members
    noun = "rank" if len(ranks) == len(workers) else "worker"

    origin, nonfinite = _nonfinite(members, partial=bool(missing))
    if finding.state or failed:
        blamed = [states[member.name] for member in failed] + (
            [finding.worst_state()] if finding.state else []
        )
        state = max(blamed, key=lambda state: TABLE[state].urgency)
        parts = [finding.sentence, summary.failures(failed, now), *_aftermath(ranks, states, finding)]
        elsewhere = failed and not own
        parts.append(
            "the cause lies with another worker" if elsewhere else summary.cause([*finding.culprits, *own])
        )
        if not ranks and len(workers) > len(failed) and not failed[0].report.launcher:
            others = Counter(states[m.name] for m in workers if states[m.name] not in FAILING)
            parts.append(summary.census(others, noun) if others else "")
        parts.append(nonfinite)
    else:
        state, culprits = _well(members, states), list(origin or ())
        parts = [nonfinite, *_remarks(members, finding, stragglers or {}), finding.sentence]
        parts.append(summary.census(Counter(states[member.name] for member in workers), noun))
    if missing and not finding.absent:
        parts.append(f"{fold(missing, 4)} not seen by " + ("any watched agent" if whole else "this agent"))
    return Diagnosis(
        state=state,
        summary=printable("; ".join(filter(None, parts)), REASON_LENGTH),
        culprits=tuple(sorted(culprits, key=natural)),
        verdicts=verdicts,
        missing=missing,
        unsettled=bool(
            finding.state or finding.awaited or finding.reprieve or (nonfinite and origin is None)
        ),
        finding=finding,
        nonfinite=origin,
    )


def _nonfinite(members: Sequence[Member], partial: bool) -> tuple[tuple[str, ...] | None, str]:
    """Where a NaN began, in names and in words. The names are None if there is no NaN, or they may still change."""
    bad = [(m, m.report.nonfinite) for m in members if m.report.nonfinite]
    if not bad:
        return None, ""
    first = min((nonfinite for _, nonfinite in bad), key=lambda nonfinite: nonfinite.step)
    origin = [member for member, nonfinite in bad if nonfinite.step == first.step]
    if not origin[0].report.lockstep:
        return tuple(member.name for member, _ in bad), f"{describe(first)} in {summary.who(origin)}"
    ranks = [member for member in members if member.report.lockstep]
    if partial:  # It spreads to every rank within a step, so it may have come from one that is out of view.
        return (), f"{describe(first)} in {summary.who(origin)}"
    if len(origin) == len(ranks) > 1:
        return (), f"{describe(first)} in all {len(ranks)} ranks at once"
    behind = (r for r in ranks if not r.report.nonfinite and (r.report.step or 0) <= first.step)
    if any(
        r.report.state not in ENDED and not r.is_down() and (r.unheard or r.quiet() < _SPREAD) for r in behind
    ):
        return None, describe(first)
    return tuple(member.name for member in origin), f"{describe(first)}, first in {summary.who(origin)}"


def _remarks(members: Sequence[Member], finding: Finding, stragglers: Mapping[str, Slowdown]) -> list[str]:
    """What is worth saying about a group that is not failing."""
    remarks = []
    if slow := [member for member in members if member.name in stragglers]:
        remarks += [summary.slow(stragglers, slow), summary.cause(slow)]
    if held := [member for member in members if member.held and member.report.state not in ENDED]:
        remarks.append(f"{summary.who(held)} held")
    elif finding.awaited and not finding.reprieve:
        remarks.append(summary.awaited(finding.awaited))
    flagged = [member for member in members if member.report.flags]
    if late := [member for member in flagged if Flag.OVERDUE in member.report.flags]:
        remarks.append(summary.overdue(late))
    for flag, words in (Flag.PLATEAU, "on a plateau"), (Flag.CHECKPOINT_STALE, "late with a checkpoint"):
        if names := [member.name for member in flagged if flag in member.report.flags]:
            remarks.append(f"{fold(names, 4)} {words}")
    return remarks


def _excuses(ranks: list[Member], finding: Finding) -> dict[str, Verdict]:
    """The verdicts that differ from the ranks' own. Most are on those that stopped through no fault of theirs."""
    ahead_of = () if finding.reprieve else (*finding.culprits, *finding.awaited)
    names = [*(member.name for member in ahead_of), *finding.absent, *finding.unseen]
    if not names and not finding.reprieve:
        return {}
    everyone = tuple(sorted(names[: 8 * MOST_AWAITED], key=natural)[:MOST_AWAITED])
    reasons = {everyone: f"waiting for {fold(names, 4)}"}
    at_fault = {rank.name for rank in finding.culprits or (finding.awaited if finding.deadlock else ())}
    # A rank that is not overdue itself waits if it has stopped too, unless it went on for long without them.
    at_rest = min([AT_REST, *(m.report.silence / 2 for m in ahead_of if m.report.state is State.STALLED)])
    latest = max(map(Member.stopped_at, ahead_of), default=float("inf")) + SHORTEST_DEADLINE
    restarted = (
        max(map(Member.state_began_at, ahead_of), default=0.0) if finding.state is State.CRASHED else None
    )
    named, verdicts = set(names), {}
    for rank in with_breaks(ranks):
        own = rank.alone()
        if own.state not in _MAY_WAIT or rank.held:
            continue
        stalled = own.state is State.STALLED
        if not names or rank.name in named:
            if stalled and not names and rank.verdict.state is State.WAITING:
                verdicts[rank.name] = replace(rank.verdict, flags=own.flags)  # Nothing says otherwise yet.
            elif stalled and not finding.state:
                verdicts[rank.name] = Verdict(State.HEALTHY, finding.reprieve or UNDECIDED, flags=own.flags)
            elif not stalled and rank.name in at_fault and finding.state is State.STALLED:
                verdicts[rank.name] = Verdict(State.STALLED, _HOLDS_UP, flags=own.flags)
        elif (
            stalled
            or (rank.stance.patience and rank.stance.call)
            or (
                rank.report.deadline
                and rank.quiet() >= at_rest
                and rank.stopped_at() <= latest
                and (restarted is None or rank.began_at() < restarted)
            )
        ):
            awaited = finding.edges.get(rank.name) or everyone
            if awaited not in reasons:
                reasons[awaited] = f"waiting for {fold(awaited, 4)}"
            verdicts[rank.name] = Verdict(State.WAITING, reasons[awaited], awaited, own.flags)
    return verdicts


def _aftermath(ranks: list[Member], states: Mapping[str, State], finding: Finding) -> list[str]:
    named = {member.name for member in finding.culprits}
    waiting = sum(states[rank.name] is State.WAITING for rank in ranks)
    parts = [f"{count(waiting, 'rank')} waiting"] if waiting else []
    if finding.state is State.CRASHED:
        first = {m.name for m in finding.culprits if raised_by_itself(m) or not m.stance.overdue}
        dead = sum(states[rank.name] is State.CRASHED and rank.name not in first for rank in ranks)
        if dead and (named or finding.absent):
            parts.append(f"{count(dead, 'rank')} died after that")
    return parts


def _well(members: Sequence[Member], states: Mapping[str, State]) -> State:
    """The state of a group with no failure. A launcher speaks only when its workers have ended."""
    present = {states[member.name] for member in with_breaks(members) if not member.report.launcher}
    if present <= ENDED:
        present = set(states.values())
    state = next((state for state in _WELL if state in present), State.FINISHED)
    return State.HEALTHY if state is State.WAITING else state
