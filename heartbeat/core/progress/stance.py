"""Reduces all that an agent knows of one worker to its stance.

The suppliers can disagree. The stacks are newer than what an adapter says, since a held GIL stops the adapter but
not the reading of stacks, so the stacks win. They are used only once a rank has stood still for long enough to be
examined: a glimpse of a rank that runs says nothing.
"""

from msgspec.structs import replace

from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.observation import Activity, Observation
from heartbeat.core.model.stance import MOVING, Sighting, Stance
from heartbeat.core.model.waits import DEVICE, PEERS, STEPS, Channel, Waits
from heartbeat.core.progress.deadline import NOTABLE_GAP, SHORTEST_DEADLINE
from heartbeat.core.progress.pace import is_detour
from heartbeat.core.progress.silence import LEAD, Basis, Silence

STANDSTILL = NOTABLE_GAP  # A worker whose last progress is more recent is moving.
_NO_WAITS = Waits()


def stance_of(seen: Observation, silence: Silence, sighting: Sighting, detoured: bool, now: float) -> Stance:
    """`detoured`: it has been through a rare phase since its last step."""
    outside = silence.basis is Basis.OUTSIDE
    if now - silence.began < STANDSTILL and not (outside or silence.overdue or seen.stopped or seen.ending):
        return MOVING
    proven = sighting.standstill is Standstill.DEADLOCK
    stance = Stance(
        doing=silence.doing,
        since=max(silence.began - seen.started_at, 0.0),
        overdue=silence.overdue,
        standstill=sighting.standstill if proven else silence.standstill,
        sentence=sighting.what if proven else silence.why,
        holders=sighting.holders if outside or silence.overdue else (),
    )
    if seen.lockstep and (not outside or silence.overdue or 0 < sighting.patience < silence.seconds):
        stance = _of_rank(stance, seen, silence, sighting, detoured)
    told = silence.overdue or now - silence.activity.progress_at >= LEAD
    return _with_wait(stance, silence.activity) if told else stance


def oldest_wait(seen: Observation) -> Activity | None:
    """Of the activities that wait for another worker's result. A vital one comes first."""
    waits = (one for one in seen.activities if one.awaited)
    return min(waits, key=lambda one: (not _is_vital(one), one.progress_at), default=None)


def stance_of_waiting(seen: Observation, wait: Activity, now: float) -> Stance:
    """For a worker that owes no progress. While it gets other work done, it moves, unless the wait is vital.

    The wait is told before the worker that owes the result can be overdue. That one may be on another host, so
    core/diagnosis/awaiting.py does the rest.
    """
    began = wait.progress_at if _is_vital(wait) else max(wait.progress_at, seen.progress_at or 0.0)
    return _with_wait(Stance(since=began - seen.started_at), wait) if now - began >= LEAD else MOVING


def _is_vital(wait: Activity) -> bool:
    return wait.awaited is not None and wait.awaited.vital


def _with_wait(stance: Stance, activity: Activity) -> Stance:
    if (awaited := activity.awaited) is None:
        return stance
    return replace(
        stance,
        doing=Doing.WAITING,
        sentence=f"it waits for {awaited.name}",
        holders=awaited.holders,
        awaited=awaited.name,
        certain=awaited.certain,
    )


def _of_rank(
    stance: Stance, seen: Observation, silence: Silence, sighting: Sighting, detoured: bool
) -> Stance:
    waits = seen.waits or _NO_WAITS
    stance = replace(stance, channels=waits.channels, cut=waits.cut)
    if silence.basis is Basis.OUTSIDE:
        return replace(
            stance, examined=True, call=sighting.call, polls=sighting.polls, patience=sighting.patience
        )
    first_time = silence.basis is Basis.STARTUP and not (silence.work or silence.overdue)
    # Else it is still importing or loading.
    begun = seen.position.beats > 0 or seen.passes > 0 or seen.waits is not None
    # For how long it has been worth examining; negative if it is not.
    late = silence.seconds - (SHORTEST_DEADLINE if first_time and begun else silence.deadline)
    sighting = sighting if late > 0 else Sighting()
    call = _call(seen, sighting)
    doing = Doing.WAITING if call else Doing.STILL if seen.raised else sighting.doing
    rare = is_detour(silence.activity.phase, seen)
    return replace(
        stance,
        doing=Doing.WORKING if silence.work else doing,
        examined=late > 0,
        pending=sighting.pending and not call and late < LEAD,  # A verdict waits no longer for its stacks.
        call=call,
        holders=sighting.holders,
        polls=sighting.polls,
        marks=() if seen.waits else _marks(seen, silence.activity.phase if rare else "", detoured),
        exhausted=waits.exhausted if seen.waits and (waits.exhausted or "data" in seen.phases) else None,
        first_time=first_time,
        rare=rare,
        long=silence.activity.long,
    )


def _call(seen: Observation, sighting: Sighting) -> str:
    """The call in which the rank is blocked, if any."""
    if seen.lost_peer or (seen.ending and seen.ending.lost_peer):
        return PEERS
    if seen.raised:
        return ""  # Its teardown may wait for its peers, but it has left the job by its own fault.
    said = seen.waits.blocked if seen.waits else ""
    if sighting.doing is Doing.WAITING:
        # Its channels name the operation better. Keeping to the adapter's word spares monitors a change to read.
        return PEERS if said == PEERS and sighting.call != DEVICE else sighting.call
    return said if said == DEVICE or (said == PEERS and sighting.doing is Doing.UNKNOWN) else ""


def _marks(seen: Observation, rare_phase: str, detoured: bool) -> tuple[Channel, ...]:
    """How far the rank has come, as channels: one for each of its rare phases, and one for its steps.

    A step is an operation that all ranks enter, and the phases entered and left since the last one give the place
    in it. Only ranks with as many phases in a step can be compared, so that number is the operation's shape.

    A rank that has not begun, or is away in a rare phase such as a checkpoint, has entered no step. One that has
    been through such a phase has marks that its peers may lack, so its place is unknown.
    """
    counts = {name: totals.completed for name, totals in seen.phases.items() if is_detour(name, seen)}
    if rare_phase:
        counts.setdefault(rare_phase, 0)
    marks = [Channel(f"phase {name}", "", done + (name == rare_phase), done) for name, done in counts.items()]
    at = seen.position
    if seen.progress_at is None or rare_phase:
        return Channel(STEPS, "", 0, 0), *marks
    shape, place = f"{at.marks_per_step} marks", -1 if detoured else at.marks_in_step
    return Channel(STEPS, "", at.beats + 1, at.beats, shape=shape, place=place), *marks
