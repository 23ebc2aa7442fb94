"""Times a standstill that the worker's own progress reports do not reveal.

Either the outside view has seen the worker stand still, or it is a recurring job that has run for several periods.
Such a standstill makes the worker `stalled`, but is never a reason to end it. While the worker reports progress and
has a deadline for that (its "counts"), those are the better evidence, and only a proven deadlock overrules them.
"""

from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.observation import Activity, Observation, Role
from heartbeat.core.model.stance import Sighting
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.look import Look, busy, is_starting
from heartbeat.core.progress.silence import Basis, Silence

_PERIODS = 3  # A run that is a little long only makes the next one be skipped.


def counts_know_better(seen: Observation, counted: Silence | None) -> bool:
    """Whether the worker's own reports should time its standstill, in place of the outside view.

    They should once they have a learned or declared deadline. The start-up timeout is only a fallback for want of one.
    """
    if counted is None:  # A program that says that it is idle is believed. An adapter only guesses that.
        if activities := busy(seen):
            return any(activity.awaited for activity in activities)  # We know whom it waits for.
        return bool(seen.activities) and seen.coverage is Coverage.CALLS
    if counted.overdue or counted.basis is not Basis.STARTUP or counted.activity.awaited:
        return True
    # A rank that has begun is held to the deadline of its peers, and some phases are long by nature.
    return not is_starting(seen) and (seen.lockstep or counted.activity.patient or counted.activity.long)


def standing(look: Look, counted: Silence | None, period: float | None) -> Silence | None:
    """The silence by which the worker is judged in place of the `counted` one, if any.

    `period` is the time between the runs of a recurring job.
    """
    if look.draining or (counted and counted.overdue):
        return None
    seen, found = look.seen, _from_outside(look.seen, counted, look.sighting)
    ran, is_command = look.now - seen.started_at, seen.role in (Role.COMMAND, Role.LAUNCHER)
    if period and is_command and ran > _PERIODS * period and not (found and found.overdue):
        why = f"it is expected every {spell(period)}, and this run has not ended"
        activity = Activity("", seen.started_at, why=why)
        return Silence(activity, seen.started_at, ran, _PERIODS * period, Basis.OUTSIDE, doing=Doing.STILL)
    return found


def _from_outside(seen: Observation, counted: Silence | None, sighting: Sighting) -> Silence | None:
    since, kind = sighting.since, sighting.standstill
    if since is None or seen.stopped or seen.blind:
        return None
    if kind is not Standstill.DEADLOCK and counts_know_better(seen, counted):
        return None
    activity, stood = Activity("", since, why=sighting.what), seconds_stood(sighting)
    return Silence(activity, since, stood, sighting.deadline, Basis.OUTSIDE, kind, sighting.doing)


def seconds_stood(sighting: Sighting) -> float:
    """Up to the last look, and not up to now: it may have gone on since."""
    return 0.0 if sighting.since is None else max(sighting.seen_at - sighting.since, 0.0)
