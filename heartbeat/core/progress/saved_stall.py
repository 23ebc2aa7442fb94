"""A stall that goes on across a restart of the agent.

An agent counts only the silence that it has watched. So a new one would call a hung worker healthy for a whole
deadline, and then report the same hang as a new one. It takes up the stall that its last run saved instead, for as
long as the worker shows no progress since.
"""

from typing import Self

import msgspec

from heartbeat.core.progress.silence import Silence


class SavedStall(msgspec.Struct, frozen=True):
    """Times are on the host's monotonic clock, which cannot have started anew while the process lives."""

    incarnation: str
    progress_at: float
    since: float
    seconds: float  # Of silence, when this was saved.
    deadline: float

    @classmethod
    def read(cls, learned: object) -> Self | None:
        try:
            return msgspec.convert(learned.get("stall"), cls) if isinstance(learned, dict) else None
        except msgspec.ValidationError:
            return None

    def is_behind(self, silence: Silence) -> bool:
        """Whether it is worth saving again. Each time costs a write, so a long stall is saved less often."""
        return silence.seconds > self.seconds + max(2.0, self.seconds / 10)

    def continued(self, incarnation: str, silence: Silence | None, last: Silence | None) -> Silence | None:
        """The silence plus what was saved, or None if it is another one. `last` is from the poll before."""
        if silence is None or incarnation != self.incarnation:
            return None
        seconds = self.seconds + silence.seconds
        # Operations with its peers are progress too, and show only as a silence that begins again.
        if abs(silence.activity.progress_at - self.progress_at) > 1e-3 or (last and seconds < last.seconds):
            return None
        # A deadline that the user sets may have been changed with the restart.
        return silence._replace(
            seconds=seconds, deadline=silence.deadline if silence.declared else self.deadline
        )
