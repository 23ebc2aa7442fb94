"""What a source saw of one worker. Every time is on the agent's monotonic clock."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct, field

from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.waits import Waits
from heartbeat.core.model.work import Work


class Role(Enum):
    WORKER = auto()
    COMMAND = auto()  # The process that `run` started.
    LAUNCHER = auto()  # A command that reports nothing itself while its descendants do.
    CHILD = auto()  # A process that works for another: a pool's, a loader's or a forking server's.


class Ending(Struct, frozen=True):
    at: float
    clean: bool
    detail: str  # For a person: "killed by SIGKILL", "exit code 3", "ValueError: bad shape".
    signal: int = 0
    raised: bool = False  # An uncaught exception ended it.
    unknown: bool = False  # Only its parent has learned the exit status.
    lost_peer: bool = False  # That exception, or one that led to it, was raised inside a call to peers.
    location: str = ""  # The user's line that raised it.


class Awaited(Struct, frozen=True):
    """The results that an activity waits for, which other workers owe it."""

    holders: tuple[str, ...]  # Keys, which those workers have in `Profile.answers_to`.
    name: str  # In words: "Rollout.generate".
    certain: bool = False  # It can do no other work until it has them all, and will not give up.
    timed: bool = False  # The activity keeps its deadline, since those workers may not be watched.
    vital: bool = False  # The worker waits, whatever else it gets done meanwhile.


class Activity(Struct, frozen=True):
    """The innermost open phase of one thread or task."""

    phase: str
    progress_at: float  # When it was entered, or last made progress inside.
    timeout: float | None = None
    idle: bool = False
    thread: int = 0  # The system's id of the thread, to pick its stack.
    advances: int = 0  # Beats and inner phases completed since it was entered.
    task: str = ""  # The id of the task or request that it works on.
    patient: bool = False  # Known to be rare and long, as compiling is: no deadline is learned for it.
    location: str = ""  # The user's line, where the worker knows it better than a stack would.
    long: bool = False  # Long by nature, as saving or evaluating is, so its peers may have to wait for it.
    why: str = ""  # What holds it up, where its adapter can tell.
    awaited: Awaited | None = None
    # It may be a loop that is meant never to return. It has no deadline until it has been seen to end or to advance.
    open_ended: bool = False
    unit: str = ""  # The name of the framework's task or request that it is, or is part of.
    limit_at: float = 0.0  # When that framework will end it for taking too long; 0 if it will not.


class PhaseTotals(Struct, frozen=True):
    completed: int
    seconds: float


class Position(Struct, frozen=True, gc=False):
    """How far a rank has come, for comparison with its peers. A count of -1 is unknown."""

    beats: int = 0  # Steps that this incarnation has taken, whatever numbers the user gave them.
    marks: int = 0  # Entering a phase is one mark, and leaving it is another.
    marks_in_step: int = 0  # Of those, since the last step.
    marks_per_step: int = -1  # The fewest in a recent whole step.


class Nonfinite(Struct, frozen=True, gc=False):
    """The first NaN or infinity of an incarnation."""

    name: str
    step: int
    value: float


class Checkpoint(Struct, frozen=True):
    at: float
    step: int | None = None
    path: str = ""


class Outcomes(Struct, frozen=True):
    """How its units of work, such as tasks or requests, have ended."""

    completed: int = 0
    failed: int = 0
    error: str = ""  # The latest, with its line,
    name: str = ""  # and the name of the work that it ended.
    by_name: Mapping[str, Work] = field(default_factory=dict)  # Empty if its source knows only the totals.


class Profile(Struct, frozen=True, kw_only=True):
    """Who a worker is and how far it has come.

    These facts are defined here alone. They pass by name from an observation into a report, over the wire, and
    into the `Worker` that readers are shown, wherever that has a field of the same name.
    """

    incarnation: str  # Unique to one start of one worker, and the same after the agent restarts.
    name: str
    group: str = "default"
    pid: int = 0  # In the agent's namespace and checked against its start time; else 0.
    rank: int | None = None
    world_size: int = 0
    local_world_size: int = 0
    lockstep: bool = False
    coverage: Coverage = Coverage.CALLS  # A source says only what counts its progress, if anything does.
    answers_to: tuple[str, ...] = ()  # The keys by which other workers say that they wait for it.

    step: int | None = None
    position: Position = Position()
    numbers: Mapping[str, float] = field(default_factory=dict)
    # Text for people, such as the device. It reaches every reader as it is, and nothing is decided by it.
    attributes: Mapping[str, str] = field(default_factory=dict)


class Observation(Profile, frozen=True, kw_only=True):
    role: Role = Role.WORKER
    started_at: float
    of_command: bool = False  # No worker of its own: evidence about the sidecar's command, if there is one.
    found: bool = False  # No source knows it: it was found from outside, beneath its `parent`.
    parent: str = ""  # Of a child: the incarnation of the worker that it works for, if that reports.
    parent_lives: bool = False  # Of a child that has ended: the process that started it is known to go on.
    lost_child: tuple[float, str] | None = None  # When a child last died in its work, and how.

    stopped: bool = False  # By the operating system.
    ending: Ending | None = None
    # The exception that sent it into teardown, where it still lives. It is worded as `Ending.detail` is.
    raised: str = ""
    lost_peer: bool = False  # That exception is only the echo of a peer's failure: see `Ending.lost_peer`.
    failure: str = ""  # It says that it is unhealthy, or its record is damaged.
    fault: str = ""  # It is unhealthy by our inference and not by its own word, so it is not ended for this.
    # Why its progress may be going unseen, if it may. No silence is held against it meanwhile.
    blind: str = ""
    stopping: bool = False  # It says that it is shutting down.
    dismissed: str = ""  # Why its scheduler is ending it, if it is. However it then ends, that is no failure.
    status: str = ""  # Its own words about what it does.

    expects_progress: bool = True  # False: judged on life and exit alone.
    rests: bool = False  # It is idle whenever no phase is open, as a child always is.
    expected_since: float | None = None  # When its start-up timeout begins, if later than its start.
    progress_at: float | None = None  # The last progress of any thread; None before the first.
    # Seconds of the present silence that its source can prove, though nobody watched.
    silent_before: float = 0.0
    timeout: float | None = None  # A deadline that the worker declared for all its progress.
    least_deadline: float = 0.0  # A learned deadline is never shorter: the source may buffer this long.
    passes: int = 0  # Rounds of work that are progress and no steps, such as a model's forward passes.
    activities: tuple[Activity, ...] = ()
    phases: Mapping[str, PhaseTotals] = field(default_factory=dict)
    outcomes: Outcomes | None = None
    backlog: int = 0
    backlog_since: float = 0.0  # When the backlog last rose from zero.
    compute_seconds: float = 0.0  # In all, outside collectives; 0 if unknown.
    wait_seconds: float = 0.0  # In all, waiting for collectives.
    waits: Waits | None = None
    exchanged_at: float | None = None  # When it last entered or completed an operation with its peers.

    nonfinite: Nonfinite | None = None
    checkpoint: Checkpoint | None = None
