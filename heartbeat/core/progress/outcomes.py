"""Work that only fails. Such a worker is busy and meets every deadline, yet gets nothing done."""

from heartbeat.core.model.observation import Outcomes

# Both are needed: a few failures in a row happen by chance, and a short outage fails many tasks at once.
_FAILURES = 5
_SECONDS = 10.0
# With no more work coming, nothing would ever show that it is well again.
_REMEMBERED_SECONDS, _REMEMBERED_GAPS = 60.0, 3


def only_fails(outcomes: Outcomes | None, now: float) -> str:
    """The reason for calling the worker unhealthy, if there is one."""
    if outcomes is None or outcomes.in_a_row < _FAILURES:
        return ""
    lasted = outcomes.last_at - outcomes.first_at
    remembered = max(_REMEMBERED_SECONDS, _REMEMBERED_GAPS * lasted / (outcomes.in_a_row - 1))
    if lasted < _SECONDS or now - outcomes.last_at > remembered:
        return ""
    # No count is given: a change in this reason is pushed to every monitor at once.
    return f"its work only fails: {outcomes.error}"
