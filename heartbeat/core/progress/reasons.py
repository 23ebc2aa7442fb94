"""The words for a verdict on one worker. judge.py reaches the verdict, and nothing is decided here."""

from collections.abc import Mapping

from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.cause import BLOCKED, CHILD, EXCEPTION, UNKILLABLE, Cause
from heartbeat.core.model.doing import Standstill
from heartbeat.core.model.observation import Activity, Observation
from heartbeat.core.model.stance import Sighting, Stance
from heartbeat.core.model.states import State
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.look import is_starting
from heartbeat.core.progress.silence import Basis, Silence
from heartbeat.core.text import fold, printable


def stalled(seen: Observation, silence: Silence, now: float) -> str:
    activity, lasted, deadline = silence.activity, spell(silence.seconds), spell(silence.deadline)
    if silence.standstill is Standstill.DEADLOCK:
        return f"{silence.why}; for {lasted}"
    if silence.basis is Basis.OUTSIDE:
        return f"{silence.why}, for {lasted} (deadline {deadline})"
    if is_starting(seen):
        reason = f"no progress in the {lasted} since it started (start-up timeout {deadline})"
    elif activity.idle:
        reason = f"idle for {lasted} with a backlog of {seen.backlog} (deadline {deadline})"
    else:
        where = f" in phase {activity.phase}" if activity.phase else ""
        why = f": {silence.why}" if silence.why else ""
        reason = f"no progress{where} for {lasted} (deadline {deadline}){why}"
    if seen.raised:
        return f"{reason}; it raised {seen.raised}"
    if seen.lost_child:
        # A pool replaces a process that was killed, and waits for ever for the result of its task.
        return f"{reason}; {spell(now - seen.lost_child[0])} ago its child {seen.lost_child[1]}"
    if silence.standstill is Standstill.LIMITED:
        return f"{reason}; its time limit ends it in {spell(max(activity.limit_at - now, 0))}"
    return reason


def slow(silence: Silence, line: str) -> str:
    task = f" (task {silence.activity.task})" if silence.activity.task else ""
    where = f" at {line}" if line else ""
    return (
        f"{silence.name}{task} is overdue: no progress for {spell(silence.seconds)}{where}"
        f" (deadline {spell(silence.deadline)})"
    )


def failing(errors: Mapping[str, str]) -> str:
    """It gives no count, since every change in this reason is pushed to the monitors at once."""
    where = f" in {fold(errors, 3)}" if any(errors) else ""
    error = next(filter(None, map(errors.get, sorted(errors))), "")
    return f"most of its work{where} fails" + (error and f": {error}")


def alive(sighting: Sighting) -> str:
    if sighting.blind:
        return f"alive; {sighting.blind}"
    return f"alive; {sighting.what}" if sighting.what and sighting.since is None else "alive"


def starting(silence: Silence) -> str:
    return "no progress yet" + (silence.work and f", but working: {silence.work}")


def healthy(silence: Silence) -> str:
    if silence.work:
        return f"no progress for {spell(silence.seconds)}, but working: {silence.work}"
    return "making progress"


def location(shown: Activity | None, sighting: Sighting, stance: Stance) -> str:
    """The line that the worker gives itself, else that of its stacks, else that of the operation that it waits in."""
    called = (side.location for side in stance.channels if side.is_open and stance.call)
    return (shown and shown.location) or sighting.location or next(called, "")


def own_causes(seen: Observation) -> list[Cause]:
    """Those that the worker's own evidence gives for its standstill. Probes add theirs."""
    raised = [Cause(EXCEPTION, f"it raised {seen.raised}")] if seen.raised else []
    return [*raised, Cause(CHILD, f"its child {seen.lost_child[1]}")] if seen.lost_child else raised


def kernels_causes(sighting: Sighting, state: State) -> list[Cause]:
    """Threads are blocked all the time, and for no fault, unless the worker is stalled or no signal can wake them."""
    if state not in (State.STALLED, State.UNHEALTHY, State.DRAINING):
        return []
    killed = (
        [Cause(UNKILLABLE, "unkillable: it has SIGKILL pending, and does not end")] if sighting.killed else []
    )
    telling = sighting.cause and (state is State.STALLED or sighting.uninterruptible)
    return [*killed, Cause(BLOCKED, sighting.cause)] if telling else killed


def attributes(seen: Observation, shown: Activity | None) -> Mapping[str, str]:
    """The worker's own, with the id of the task whose phase is shown and the path of the last checkpoint."""
    found = seen.attributes
    if shown and shown.task:
        found = {**found, "task": shown.task}
    if seen.checkpoint and seen.checkpoint.path:
        found = {**found, "checkpoint": printable(seen.checkpoint.path, REASON_LENGTH)}
    return found
