"""Two ways in which an agent saves work: it polls calm workers less often, and pushes only urgent changes.

Polling its workers is most of what an agent costs, and on most days nothing happens. A change that is not pushed still
reaches the monitor, with the answer to its next ping.
"""

from collections.abc import Sequence

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, State
from heartbeat.core.progress.silence import LEAD

POLL_EVERY = 0.25
POLL_WHEN_CALM = 0.5

_AT_EASE = ENDED | {State.HEALTHY, State.IDLE}


def time_to_next_poll(reports: Sequence[Report], unchanged_for: float) -> float:
    """`unchanged_for` is the time since the last change in more than a counter.

    Polls quicken before any deadline, so a stall is not told later for the calm before it. A death wakes the
    agent by itself.
    """
    calm = unchanged_for >= LEAD and all(map(_is_at_ease, reports))
    return POLL_WHEN_CALM if calm else POLL_EVERY


def is_urgent(before: Sequence[Report], after: Sequence[Report]) -> bool:
    """Whether a new revision is worth a push. That ranks now wait for a peer can go with the answer to the next ping.

    When a large job hangs, thousands of agents have that same news, and the one push that names the culprit must
    come through.
    """
    if len(before) != len(after):
        return True
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old.essence() != new.essence()]
    # The revision has changed, so if no report shows why, push it to be safe.
    return not changed or any(
        old.incarnation != new.incarnation or not new.only_waits() for old, new in changed
    )


def _is_at_ease(report: Report) -> bool:
    near = report.deadline and report.silence > min(report.deadline - 2 * POLL_WHEN_CALM, LEAD)
    return report.state in _AT_EASE and not near
