"""What an agent leaves undone when a large job hangs, because thousands of agents would all do it at once."""

from collections.abc import Sequence

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.waits import DEVICE, NO, PEERS, POINT_TO_POINT

LARGE_JOB = 512  # Ranks.


def plainly_waits(report: Report) -> bool:
    """Whether this stalled rank of a large job says itself in which call it waits, so that stacks add nothing.

    A rank gives the line of a call only once it has seen its counts stand still, so they are not left over from
    before a held GIL. A pipeline stage posts its receives ahead, so an open transfer alone is no sign of a wait.
    """
    waits = report.waits
    if (
        report.state is not State.STALLED
        or report.world_size <= LARGE_JOB
        or not waits
        or waits.blocked == NO
    ):
        return False
    return any(
        channel.completed < channel.entered
        and channel.location
        and (waits.blocked in (PEERS, DEVICE) or channel.operation not in POINT_TO_POINT)
        for channel in waits.channels
    )


def can_wait_for_a_ping(before: Sequence[Report], after: Sequence[Report]) -> bool:
    """Whether all that has changed is that ranks now wait. The push that names the culprit then comes through."""
    if len(before) != len(after) or not any(map(plainly_waits, after)):
        return False
    return all(
        old.essence() == new.essence() or (old.incarnation == new.incarnation and plainly_waits(new))
        for old, new in zip(before, after, strict=True)
    )
