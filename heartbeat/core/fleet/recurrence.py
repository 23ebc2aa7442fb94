"""`run --expect-every`: when a recurring job is late, and how that is reported."""

import math

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.parsing.durations import spell

# A job that starts on time still needs a moment to be seen.
_SLACK_SHARE, _LEAST_SLACK, _MOST_SLACK = 0.1, 3.0, 900.0


def late_at(report: Report, seen_at: float) -> float:
    """When the next run of an ended job is late. Infinite after a failed run, which stays listed as it is.

    Starts are a whole number of periods apart: one that fell within this run is taken to have been skipped.
    """
    if report.state is not State.FINISHED:
        return math.inf
    period, ran = report.expect_every, report.age - report.state_age
    slack = min(max(_SLACK_SHARE * period, _LEAST_SLACK), _MOST_SLACK)
    return seen_at - report.age + period * max(1, math.ceil(ran / period)) + slack


def missed_run(last: Report, seen_at: float, now: float) -> Report:
    """The run that did not come, as one that failed at its start. The next real run takes its place."""
    ago = spell(now - seen_at + last.age)
    return Report(
        name=last.name,
        group=last.group,
        incarnation=f"{last.incarnation}:missed",
        state=State.CRASHED,
        reason=f"did not come: it is expected every {spell(last.expect_every)}, and was last seen to start {ago} ago",
        restarts=last.restarts,
        expect_every=last.expect_every,
    )
