"""Whether a command that has ended is started again, and how soon."""

from dataclasses import dataclass
from enum import StrEnum

FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0
STEADY_AFTER = 600.0  # A command that ran this long is in no crash loop.


class Restart(StrEnum):
    NEVER = "never"
    ON_FAILURE = "on-failure"


class OnStall(StrEnum):
    REPORT = "report"
    RESTART = "restart"
    KILL = "kill"


@dataclass
class Restarts:
    restart: Restart = Restart.NEVER
    on_stall: OnStall = OnStall.REPORT
    most: int = 3
    used: int = 0
    _delay: float = 0.0

    @property
    def possible(self) -> bool:
        return self.used < self.most and self.wanted(failed=True, stalled=True)

    def wanted(self, *, failed: bool, stalled: bool) -> bool:
        """Being killed for a stall is a failure, whatever the exit code."""
        if stalled and self.on_stall is OnStall.RESTART:
            return True
        return (failed or stalled) and self.restart is Restart.ON_FAILURE

    def spend(self, ran: float) -> float | None:
        """The wait before the next start, or None if no restart is left."""
        if self.used >= self.most:
            return None
        self.used += 1
        doubled = min(max(2 * self._delay, FIRST_DELAY), LONGEST_DELAY)
        self._delay = FIRST_DELAY if ran >= STEADY_AFTER else doubled
        return self._delay
