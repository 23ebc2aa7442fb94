"""Keeps a group failing through a break in its trouble that is no recovery."""

from msgspec.structs import replace

from heartbeat.core.fleet.entries import WorkerGroup
from heartbeat.core.model.states import FAILING, TABLE, Flag, State
from heartbeat.core.model.verdict import Diagnosis
from heartbeat.core.text import fold, natural


def still_failing(group: WorkerGroup, diagnosis: Diagnosis, now: float) -> Diagnosis | None:
    """What to publish in place of a diagnosis that finds a failing group well, if anything.

    A flapping worker is only between two failures, and a culprit whose agent has missed a ping is not known to be
    any better.
    """
    before = group.diagnosis
    if before is None or before.state not in FAILING or diagnosis.state in FAILING:
        return None
    flapping = {
        name: state
        for name, entry in group.entries.items()
        if entry.damper
        and (state := entry.damper.expected_failure(now))
        and entry.shown
        and Flag.HELD not in entry.shown.flags
    }
    if flapping:
        state = max(flapping.values(), key=lambda state: TABLE[state].urgency)
        summary = f"{fold(flapping, 4)} flapping: {state} again and again, though not at this moment"
        return replace(diagnosis, state=state, culprits=tuple(sorted(flapping, key=natural)), summary=summary)
    culprits = (group.entries.get(name) for name in before.culprits)
    if unheard := [
        entry.name for entry in culprits if entry and entry.shown and entry.shown.state is State.SUSPECT
    ]:
        summary = f"{fold(unheard, 4)} {before.state} when last heard; its agent has missed a ping"
        return replace(
            diagnosis, state=before.state, culprits=before.culprits, summary=summary, unsettled=True
        )
    return None
