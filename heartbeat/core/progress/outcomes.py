"""What a worker's finished tasks say of it: that they keep coming, or that they only fail."""

from heartbeat.core.model.observation import Observation, Outcomes, Role

_BETWEEN_TASKS = 2.0

# Both are needed: a few failures in a row happen by chance, and a short outage fails many tasks at once.
_FAILURES = 5
_SECONDS = 10.0
# With no more work coming, nothing would ever show that it is well again.
_REMEMBERED_SECONDS, _REMEMBERED_GAPS = 60.0, 3


def between_tasks(seen: Observation, now: float) -> bool:
    """A busy server is mostly seen between two requests. To call that idle would make an event of every look."""
    handed_out = seen.outcomes is not None and (seen.rests or seen.role is Role.CHILD) and not seen.activities
    return handed_out and seen.progress_at is not None and now - seen.progress_at < _BETWEEN_TASKS


def only_fails(outcomes: Outcomes | None, now: float) -> str:
    """The reason for calling it unhealthy, if it is busy and meets every deadline, yet gets nothing done."""
    if outcomes is None or outcomes.in_a_row < _FAILURES:
        return ""
    lasted = outcomes.last_at - outcomes.first_at
    remembered = max(_REMEMBERED_SECONDS, _REMEMBERED_GAPS * lasted / (outcomes.in_a_row - 1))
    if lasted < _SECONDS or now - outcomes.last_at > remembered:
        return ""
    # No count is given: a change in this reason is pushed to every monitor at once.
    return f"its work only fails: {outcomes.error}"
