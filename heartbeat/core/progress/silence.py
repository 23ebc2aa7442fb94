"""A silence is the time for which one thread has made no progress, together with the deadline for that.

Every standstill is put into this one form, whether the worker's own reports time it (timing.py) or the outside view
does (standing.py). So the verdict and the stance need not know which of them spoke.
"""

from enum import Enum, auto
from typing import NamedTuple

from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.observation import Activity
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE

# What a verdict needs, such as stacks and signs of work, is read this long before a deadline.
LEAD = SHORTEST_DEADLINE / 2


class Basis(Enum):
    """Where a deadline comes from."""

    DECLARED = auto()
    LEARNED = auto()
    STARTUP = auto()  # The start-up timeout, for want of anything better.
    OUTSIDE = auto()  # The outside view, which is never a reason to end a worker.


class Silence(NamedTuple):
    activity: Activity
    began: float  # When its thread last moved.
    seconds: float  # Since then, less the time in which it could not run or we did not watch.
    deadline: float  # 0 if it may stand so for any time, as in a long sleep.
    basis: Basis
    standstill: Standstill = Standstill.LOOP  # Once it is past its deadline.
    doing: Doing = Doing.UNKNOWN
    doubted: bool = False  # The agent should look for signs of work in its thread.
    work: str = ""  # The sign that the thread shows.
    worked: float = 0.0  # How many of its seconds had passed when it last showed one.
    slow: bool = False  # It is a late task, and other work goes on: see workload.py.

    @property
    def name(self) -> str:
        return self.activity.unit or self.activity.phase

    @property
    def overdue(self) -> bool:
        return self.seconds > self.deadline > 0 and not self.slow

    @property
    def why(self) -> str:
        """What holds it up, or why that matters."""
        jammed = self.standstill is Standstill.BACKLOG
        return self.activity.why or ("more work waits, and none of it is completed" if jammed else "")

    def sure_after(self, startup_timeout: float) -> float:
        """How long it must last to be a reason to end the worker. A learned deadline is only a guess."""
        if self.basis is not Basis.LEARNED:
            return self.deadline
        return self.worked + startup_timeout + (self.deadline if self.deadline >= startup_timeout else 0.0)

    def is_sure(self, startup_timeout: float) -> bool:
        ours_to_end = self.basis is not Basis.OUTSIDE and self.standstill is not Standstill.LIMITED
        return ours_to_end and self.seconds > self.sure_after(startup_timeout)

    def gravity(self) -> tuple[bool, bool, int, float]:
        """The gravest is shown. It goes by when each began, so that an agent that has restarted picks the same one."""
        doubtful = {Standstill.LIMITED: 2, Standstill.TASK: 1}.get(self.standstill, 0)
        return self.overdue, self.slow, -doubtful, -self.began - self.deadline
