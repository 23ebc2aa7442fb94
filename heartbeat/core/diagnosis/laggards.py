"""Which of several stopped ranks the others are waiting for, by how far each has come."""

from collections import Counter
from collections.abc import Sequence

from heartbeat.core.model.verdict import Member

_OWN_WORK = frozenset({"data", "forward", "backward"})  # Phases that `track` and `attach` open.


def quiet(member: Member) -> float:
    """How long it had been without progress when it was last reported."""
    report = member.report
    return max(report.silence, report.age if report.progress_age is None else report.progress_age)


def stopped_at(member: Member) -> float:
    return member.seen_at - quiet(member)


def laggards(ranks: Sequence[Member]) -> list[Member]:
    """The ranks that are behind; none if the evidence ties or their counts cannot be compared.

    Each test narrows the field, from the surest evidence to the weakest.
    """
    if len(ranks) < 2:
        return []
    behind: Sequence[Member] = [rank for rank in ranks if rank.report.progress_age is None] or ranks
    if len(behind) == len(ranks):
        if _unlike(ranks):
            # Stages of a pipeline: their counts say nothing, but a rank that does something rare stands out.
            behind = _by_detour(ranks) or ranks
        else:
            behind = _by_collectives(ranks)
            behind = [rank for rank in behind if not rank.report.position.in_collective] or behind
            on_detour = _by_detour(behind)
            behind = _by_marks(behind, ranks) if on_detour is None else on_detour or behind
            if len(behind) < len(ranks) - 1:
                behind = [*behind, *_strays(ranks, behind)]
    return list(behind) if len(behind) < len(ranks) else []


def _unlike(ranks: Sequence[Member]) -> bool:
    return len({rank.report.position.collectives_per_step for rank in ranks} - {-1}) > 1


def _by_collectives(ranks: Sequence[Member]) -> Sequence[Member]:
    counts = [rank.report.position.collectives for rank in ranks]
    least, per_step = min(counts), max(rank.report.position.collectives_per_step for rank in ranks)
    # Ranks that take part in the same collectives cannot drift apart.
    if least < 0 or (per_step > 0 and max(counts) - least > 2 * per_step + 2):
        return ranks
    behind = [rank for rank, count in zip(ranks, counts, strict=True) if count == least]
    # One that waits in a collective may have read its count just before it began the last one.
    if all(rank.report.position.in_collective for rank in behind):
        return [rank for rank in ranks if not rank.report.position.in_collective] or behind
    return behind


def _by_detour(ranks: Sequence[Member]) -> Sequence[Member] | None:
    """Those in a rare phase, if the rest are past it or skip it. None leaves it to the marks; empty is a tie.

    A rank that saves a checkpoint alone has more marks than the peers that wait for it.
    """
    away = [rank for rank in ranks if rank.report.detour]
    if not away or len(away) == len(ranks):
        return None
    rest = [rank for rank in ranks if not rank.report.detour]
    if len(away) < len(rest) or all(rank.report.detoured for rank in rest):
        return away
    phase = away[0].report.phase
    if all(phase in rank.report.phase_seconds for rank in rest):
        return None  # All take this detour, and the rest have not reached it.
    return away if len(away) == len(rest) else []


def _by_marks(field: Sequence[Member], ranks: Sequence[Member]) -> Sequence[Member]:
    if len(field) < 2:
        return field
    positions = [rank.report.position for rank in field]
    beats = [position.beats for position in positions]
    rhythms = {position.marks_per_step for position in positions}
    if len(rhythms - {-1}) > 1 or not _in_step(beats):
        return field
    places = [(position.beats, position.marks_in_step) for position in positions]
    if rhythms == {-1} and min(beats) == max(beats):
        return _in_first_step(field, places)
    sure = [place for rank, place in zip(field, places, strict=True) if not rank.report.detoured]
    if sure and min(beats) == max(beats):
        # Extra marks from a rare phase make a rank look further on than it is.
        front = max(sure)
        places = [front if rank.report.detoured else place for rank, place in zip(field, places, strict=True)]
    last = min(places)
    behind = [rank for rank, place in zip(field, places, strict=True) if place == last]
    # It is more likely that a few ran ahead than that the many failed at once.
    return field if len(behind) > max(len(ranks) / 2, 2) else behind


def _strays(ranks: Sequence[Member], behind: Sequence[Member]) -> list[Member]:
    """Further culprits: ranks that wait bunch up, so one that is alone has a trouble of its own.

    The exception is rank 0, the usual root of a gather, which can wait where no other rank does.
    """
    positions = [rank.report.position for rank in ranks]
    if len({position.marks_per_step for position in positions}) > 1 or positions[0].marks_per_step < 0:
        return []
    places = [(position.beats, position.marks_in_step) for position in positions]
    crowd, front, known = Counter(places), max(places), {rank.name for rank in behind}
    if (
        2 * crowd[front] < len(ranks)
        or front[0] - min(places)[0] > 1
        or any(r.report.detoured for r in ranks)
    ):
        return []
    return [
        rank
        for rank, place in zip(ranks, places, strict=True)
        if crowd[place] == 1
        and rank.name not in known
        and not rank.report.position.in_collective
        and (rank.report.rank != 0 or rank.report.phase in _OWN_WORK)
    ]


def _in_step(beats: Sequence[int]) -> bool:
    """Whether these can be counts of the same steps. Ranks that accumulate gradients meet only now and then."""
    most = max(beats)
    lag = most - min(beats)
    return lag <= 1 or (10 * lag <= most and 2 * beats.count(most) > len(beats))


def _in_first_step(field: Sequence[Member], places: Sequence[tuple[int, int]]) -> Sequence[Member]:
    """With no whole step to go by, a rank is behind only in a phase that the leader has left."""
    last, leader = min(places), field[places.index(max(places))].report
    behind = [rank for rank, place in zip(field, places, strict=True) if place == last]
    passed = all(r.report.phase != leader.phase and r.report.phase in leader.phase_seconds for r in behind)
    near = max(places)[1] - last[1] <= 2 * len(leader.phase_seconds) + 2
    return behind if passed and near else field
