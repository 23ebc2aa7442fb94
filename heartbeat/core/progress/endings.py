"""Which endings are failures."""

from signal import SIGHUP, SIGINT, SIGTERM
from typing import NamedTuple

from heartbeat.core.model.observation import Ending, Observation, Role

EXEC = "replaced itself with another program"  # The record has ended, and its process goes on.

REQUESTS_TO_END = (SIGHUP, SIGINT, SIGTERM)  # What launchers and pools send.


def is_normal(seen: Observation, ending: Ending) -> bool:
    """Whether an ending that the agent did not ask for is no failure.

    A pool ends its idle processes by signal or lets them call `os._exit`, and may reap one before the agent
    learns how it ended. So a child with no work in hand is given the benefit of the doubt, unless the status is
    known and says otherwise: a SIGSEGV, a SIGKILL or a non-zero exit is a failure at any time.
    """
    if ending.clean:
        return True
    at_rest = seen.role is Role.CHILD and all(activity.idle for activity in seen.activities)
    return at_rest and (ending.unknown or _by_request(ending))


class ExpectedEnd(NamedTuple):
    """Something has happened that may end the workers, though none of them is draining."""

    reason: str
    until: float
    by_hangup: bool = False

    def covers(self, seen: Observation, now: float) -> bool:
        """Whether the worker has ended, and as a result of that."""
        ending = seen.ending
        if ending is None or now >= self.until:
            return False
        if not self.by_hangup or ending.clean or ending.unknown or seen.role is Role.LAUNCHER:
            return True
        # To a server SIGHUP means reload, so one that then exits with an error has failed to reload.
        return _by_request(ending)


def _by_request(ending: Ending) -> bool:
    """A shell, and many a handler, turn a signal into an exit code of 128 more."""
    return any(ending.signal == one or ending.detail == f"exit code {128 + one}" for one in REQUESTS_TO_END)
