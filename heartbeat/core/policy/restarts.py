"""Whether a command that has ended is started again, how soon, and what to exit with if it is not."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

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


class Reach(NamedTuple):
    """How far one start of the command came."""

    step: int | None = None  # None if it took none.
    # Its numbers go on from an earlier start. Otherwise each start may count from zero.
    resumed: bool = False
    checkpoint: int | None = None  # The step of its last checkpoint, if it wrote one.
    whole_job: bool = False  # It is a job of ranks, all of which are on this host.


@dataclass
class Restarts:
    restart: Restart = Restart.NEVER
    on_stall: OnStall = OnStall.REPORT
    most: int = 3
    most_in_vain: int = 2  # Restarts in a row that bring no further step. 0 allows any number.
    stall_code: int | None = None
    in_vain_code: int | None = None
    used: int = 0
    _in_vain: int = 0
    _last: Reach | None = None
    _furthest: int | None = None
    _furthest_checkpoint: int = -1
    _delay: float = 0.0

    @property
    def possible(self) -> bool:
        return self.used < self.most and self.wanted(failed=True, stalled=True)

    def wanted(self, *, failed: bool, stalled: bool) -> bool:
        """Being killed for a stall is a failure, whatever the exit code."""
        if stalled and self.on_stall is OnStall.RESTART:
            return True
        return (failed or stalled) and self.restart is Restart.ON_FAILURE

    @property
    def hopeless(self) -> bool:
        return 0 < self.most_in_vain <= self._in_vain

    def exit_code(self, *, stalled: bool) -> int | None:
        """The one that the user chose for this ending, if any."""
        if self.hopeless and self.in_vain_code is not None:
            return self.in_vain_code
        return self.stall_code if stalled else None

    def note(self, reach: Reach | None, *, stalled: bool) -> None:
        """A start has failed. `reach` is None if we could not see how far it came."""
        self._in_vain = self._in_vain + 1 if reach and self._was_in_vain(reach, stalled) else 0
        self._last = reach
        if reach and reach.step is not None:
            self._furthest = max(reach.step, self._furthest or 0)
        if reach and reach.checkpoint is not None:
            self._furthest_checkpoint = max(reach.checkpoint, self._furthest_checkpoint)

    def _was_in_vain(self, reach: Reach, stalled: bool) -> bool:
        """In doubt it was not, since giving up on a job that gets on costs more than one restart too many."""
        if self._furthest is None or self._last is None:
            return False  # It may be a program that reports no steps.
        if reach.step is None:
            return stalled  # A crash at start-up is often an outage elsewhere, which the growing delay waits out.
        if reach.resumed:
            return reach.step <= self._furthest and (reach.checkpoint or -1) <= self._furthest_checkpoint
        # A count from zero says nothing by being lower. Only the very same count shows that the same work was done
        # again, and not even that in a worker that dies after each few tasks.
        return reach.step == self._last.step and reach.checkpoint is None and (stalled or reach.whole_job)

    def spend(self, ran: float) -> float | None:
        """The wait before the next start, or None if no restart is left."""
        if self.used >= self.most:
            return None
        self.used += 1
        doubled = min(max(2 * self._delay, FIRST_DELAY), LONGEST_DELAY)
        self._delay = FIRST_DELAY if ran >= STEADY_AFTER else doubled
        return self._delay
