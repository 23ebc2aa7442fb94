"""An agent's verdict on one worker, with the evidence. It holds ages, so that no two clocks are compared."""

from collections.abc import Mapping
from operator import attrgetter

from msgspec import field

from heartbeat.core.model.cause import Cause
from heartbeat.core.model.doing import TASKS, Doing
from heartbeat.core.model.observation import Nonfinite, Profile
from heartbeat.core.model.stance import MOVING, Stance
from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.model.view import Worker
from heartbeat.core.model.work import Work


class Report(Profile, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    state: State  # Never waiting, suspect or unreachable: those take a wider view.
    reason: str = ""
    state_age: float = 0.0
    flags: tuple[Flag, ...] = ()
    restarts: int = 0
    age: float = 0.0  # Since this incarnation began.
    launcher: bool = False
    command: bool = False  # It is the command of `run`, so its agent goes when it ends.

    stance: Stance = MOVING
    phase: str = ""
    location: str = ""  # The user's own line at which it is stuck, or that raised what ended it.
    progress_age: float | None = None  # None before the first progress.
    step_age: float | None = None  # Of a rank's last step.
    resumed_age: float | None = None  # Since a rank went on after a standstill, if that was just now.
    deadline: float = 0.0  # The one in force; 0 if there is none.
    silence: float = 0.0  # Counted against that deadline: the agent's pauses and frozen time are left out.
    declared: bool = False  # The user set that deadline.
    actionable: bool = False  # Its failure is sure enough to end or restart it.
    # Of a service: its age when most of its work began to fail, or work began to wait with none completed.
    onset: float | None = None
    inferred: bool = False  # Whatever is held against it was only read from outside.
    causes: tuple[Cause, ...] = ()

    signal: int = 0  # That ended it.
    raised: bool = False  # An uncaught exception ended it.
    lost_peer: bool = False  # That exception was raised inside a call to peers.
    drains_group: bool = False  # It was told to stop, and its whole group should.
    # Its age when its sidecar ended its command as hung; 0 if that has not happened.
    given_up_at_age: float = 0.0
    expect_every: float = 0.0  # Seconds between the starts of a recurring job; 0 if it is none.

    steps_per_second: float = 0.0
    idle_share: float = 0.0  # Of the recent past.
    compute_seconds: float = 0.0  # For each step, over a recent window; 0 if unknown.
    wait_seconds: float = 0.0
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    nonfinite: Nonfinite | None = None
    checkpoint_step: int | None = None
    checkpoint_age: float | None = None
    work_completed: int | None = None
    work_failed: int | None = None
    work: Mapping[str, Work] = field(default_factory=dict)  # By route or task.
    memory_bytes: int | None = None  # Of all its processes. None where they cannot be read.
    open_files: int | None = None

    def essence(self) -> tuple[object, ...]:
        """All that is more than a counter. A change in it begins a new revision, which monitors read."""
        stance = self.stance
        return (
            _MORE_THAN_COUNTERS(self),
            stance if stance.examined or stance.awaited or (stance.overdue and stance.sentence) else None,
            stance.overdue and stance.standstill,
            [cause.kind for cause in self.causes] if self.causes and self.state in FAILING else None,
            self.reason if self.state in (State.UNHEALTHY, State.CRASHED, State.FINISHED) else "",
        )

    def only_waits(self) -> bool:
        """Whether this rank stands in an operation with its peers, and nothing suggests that it is to blame."""
        stance = self.stance
        inside = stance.examined and any(channel.is_open for channel in stance.channels)
        well = self.state is State.STALLED or self.state not in FAILING
        return inside and well and stance.doing in (Doing.WAITING, Doing.UNKNOWN)

    def has_trouble_with_tasks(self) -> bool:
        """Whether its tasks hang, wait or fail, as opposed to a loop that stops or a process that dies."""
        return self.onset is not None or self.stance.standstill in TASKS

    def as_worker(self, agent: str, host: str, now: float) -> Worker:
        """The agent's own verdict, with its ages turned into times before `now`."""
        return Worker(
            **dict(zip(_SHOWN, _shown(self), strict=True)),
            agent=agent,
            host=host,
            pid=self.pid or None,
            since=now - self.state_age,
            last_progress=None if self.progress_age is None else now - self.progress_age,
            nonfinite_step=self.nonfinite.step if self.nonfinite else None,
            checkpoint_time=None if self.checkpoint_age is None else now - self.checkpoint_age,
        )


_MORE_THAN_COUNTERS = attrgetter(
    *("name", "group", "incarnation", "rank", "world_size", "lockstep", "launcher", "coverage"),
    *(
        "state",
        "flags",
        "restarts",
        "actionable",
        "onset",
        "inferred",
        "location",
        "drains_group",
        "given_up_at_age",
    ),
)
_SHOWN = [name for name in Report.__struct_fields__ if name in Worker.__slots__ and name != "pid"]
_shown = attrgetter(*_SHOWN)
