"""An agent's verdict on one worker, with the evidence. It holds ages, so that no two clocks are compared."""

from collections.abc import Mapping

from msgspec import Struct, field

from heartbeat.core.model.cause import Cause
from heartbeat.core.model.observation import Nonfinite, Position
from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.model.view import Worker
from heartbeat.core.model.waits import Waits


class Report(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    name: str
    group: str = "default"
    incarnation: str
    state: State  # Never waiting, suspect or unreachable: those take a wider view.
    reason: str = ""
    state_age: float = 0.0
    flags: tuple[Flag, ...] = ()
    pid: int = 0
    restarts: int = 0
    age: float = 0.0  # Since this incarnation began.

    rank: int | None = None
    world_size: int = 0
    local_world_size: int = 0
    lockstep: bool = False
    launcher: bool = False

    step: int | None = None
    steps_per_second: float = 0.0
    phase: str = ""
    progress_age: float | None = None  # None before the first progress.
    deadline: float = 0.0  # The one in force; 0 if there is none.
    silence: float = 0.0  # Counted against that deadline: the agent's pauses and frozen time are left out.
    declared: bool = False  # The user set that deadline.
    actionable: bool = False  # Its failure is sure enough to end or restart it.
    position: Position = Position()
    waits: Waits | None = None  # Only while it stands still, and once it has ended.
    stack_wait: str = ""  # What its stacks say of it; see waits.py.
    # It has the start-up timeout only because it is starting, or because nothing is learned of its phase yet.
    first_time: bool = False
    detour: bool = False  # It is in a phase that most steps do without, such as a checkpoint.
    # It has been through such a phase since its last step. That added marks which its peers may lack, so its
    # count of marks does not show how far into the step it is.
    detoured: bool = False
    idle_share: float = 0.0  # Of the recent past.
    compute_seconds: float = 0.0  # For each step, over a recent window; 0 if unknown.
    wait_seconds: float = 0.0
    location: str = ""  # The user's own line at which it is stuck.
    signal: int = 0  # That ended it.
    raised: bool = False  # An uncaught exception ended it.
    drains_group: bool = False  # It was told to stop, and its whole group should.
    expect_every: float = 0.0  # Seconds between the starts of a recurring job; 0 if it is none.

    numbers: Mapping[str, float] = field(default_factory=dict)
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    nonfinite: Nonfinite | None = None
    checkpoint_step: int | None = None
    checkpoint_age: float | None = None
    work_completed: int | None = None
    work_failed: int | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    causes: tuple[Cause, ...] = ()

    def essence(self) -> tuple[object, ...]:
        """All that is more than a counter. A change in it is pushed at once, under a new revision."""
        return (
            self.name,
            self.group,
            self.incarnation,
            self.state,
            self.flags,
            self.restarts,
            self.rank,
            self.world_size,
            self.lockstep,
            self.launcher,
            self.actionable,
            self.location,
            self.stack_wait,
            self.drains_group,
            [cause.kind for cause in self.causes] if self.causes and self.state in FAILING else None,
            self.reason if self.state in (State.UNHEALTHY, State.CRASHED, State.FINISHED) else "",
        )

    def as_worker(self, agent: str, host: str, now: float) -> Worker:
        """The agent's own verdict, with its ages turned into times before `now`."""
        return Worker(
            name=self.name,
            group=self.group,
            agent=agent,
            host=host,
            pid=self.pid or None,
            state=self.state,
            reason=self.reason,
            since=now - self.state_age,
            step=self.step,
            phase=self.phase,
            steps_per_second=self.steps_per_second,
            restarts=self.restarts,
            flags=self.flags,
            rank=self.rank,
            last_progress=None if self.progress_age is None else now - self.progress_age,
            location=self.location,
            actionable=self.actionable,
            compute_seconds=self.compute_seconds,
            wait_seconds=self.wait_seconds,
            nonfinite_step=self.nonfinite.step if self.nonfinite else None,
            work_completed=self.work_completed,
            work_failed=self.work_failed,
            checkpoint_step=self.checkpoint_step,
            checkpoint_time=None if self.checkpoint_age is None else now - self.checkpoint_age,
            numbers=self.numbers,
            phase_seconds=self.phase_seconds,
            attributes=self.attributes,
            causes=self.causes,
        )
