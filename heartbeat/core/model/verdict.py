"""What goes into the diagnosis of a group, and what comes out."""

from collections.abc import Mapping

from msgspec import Struct, field

from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import ENDED, FAILING, TABLE, Flag, State


class Outage(Struct, frozen=True, gc=False):
    """Why an agent is not heard."""

    state: State  # Suspect or unreachable.
    reason: str
    since: float


class Verdict(Struct, frozen=True, gc=False):
    state: State
    reason: str = ""  # Empty: the reason in the agent's latest report stands.
    waiting_for: tuple[str, ...] = ()
    flags: tuple[Flag, ...] = ()

    def allows_action(self, report: Report) -> bool:
        """Whether the worker may be ended or restarted: `actionable`, for every reader and every action.

        Its agent must be sure of the failure, and the wider view must agree. So a rank that its agent calls
        stalled is safe while it is found to wait for a peer, and so is a worker that is held or out of touch.
        """
        agrees = self.state in FAILING and self.state is report.state
        return agrees and report.actionable and Flag.HELD not in self.flags


NOT_JUDGED = Verdict(State.HEALTHY)
_PLAIN = {state: Verdict(state) for state in State}  # Most workers have one of these, and can share it.


class Slowdown(Struct, frozen=True, gc=False):
    """How a straggler differs from its peers."""

    factor: float
    where: str = ""  # Such as "in data", if known.

    def __str__(self) -> str:
        return f"{self.factor:.1f}x slower {self.where}".rstrip()


class Member(Struct, frozen=True, kw_only=True, gc=False):
    """One worker of a group at one moment. The diagnosis reads these, and they are what is published."""

    name: str  # Unique in the group.
    agent: str = ""  # The key of the target that reports it.
    host: str
    report: Report
    seen_at: float  # When the report came, on the monitor's clock.
    outage: Outage | None = None
    # Its report may be out of date: its agent has not been heard since either of us restarted, does not answer, or
    # has sent news that we have yet to read.
    unheard: bool = False
    held: bool = False
    restarts: int = 0
    verdict: Verdict = NOT_JUDGED  # The one last published for this incarnation.
    # The rest is set when it is published.
    since: float = 0.0
    found: float = 0.0  # When this monitor first showed it in this state, which can be long after `since`.
    slowdown: Slowdown | None = None

    @property
    def stance(self) -> Stance:
        return self.report.stance

    def began_at(self) -> float:
        return self.seen_at - self.report.age

    def state_began_at(self) -> float:
        """By its agent's account. For a worker that has ended, that is when it did."""
        return self.seen_at - self.report.state_age

    def quiet(self) -> float:
        """How long it had been without progress when it was last reported."""
        report = self.report
        if report.stance.since is not None:
            return max(report.silence, report.age - report.stance.since)
        if report.progress_age is None:
            return report.silence or report.age
        return max(report.silence, report.progress_age)

    def stopped_at(self) -> float:
        return self.seen_at - self.quiet()

    def is_down(self) -> bool:
        """Whether it is in trouble, short of having ended, whatever its peers do."""
        lost = self.outage is not None and self.outage.state is State.UNREACHABLE
        return lost or self.report.state in (State.FROZEN, State.UNHEALTHY)

    def alone(self) -> Verdict:
        """The verdict that needs no look at the peers."""
        report = self.report
        if not (report.flags or self.held or self.outage):
            return _PLAIN[report.state]
        if report.state in ENDED:
            return Verdict(report.state, flags=tuple(flag for flag in report.flags if flag is not Flag.HELD))
        flags = report.flags
        if self.held and Flag.HELD not in flags:
            flags = (*flags, Flag.HELD)
        state, reason = (self.outage.state, self.outage.reason) if self.outage else (report.state, "")
        if self.held and state in _SUSPENDED:
            return Verdict(State.HEALTHY, f"held; it would be {state} otherwise", flags=flags)
        return Verdict(state, reason, flags=flags)


# A debugger can cause any of these, the last one by stopping a server that is its own agent.
_SUSPENDED = frozenset({State.STALLED, State.FROZEN, State.UNHEALTHY, State.SUSPECT, State.UNREACHABLE})


class Finding(Struct, frozen=True, kw_only=True):
    """What the graph says of the ranks of a job. With no `state`, nothing is wrong yet, even if some are overdue."""

    state: State | None = None  # Stalled while all live, and crashed once one has died.
    sentence: str = ""  # About the trouble. With no `state`, about the one from which the job has come back.
    culprits: tuple[Member, ...] = ()
    absent: tuple[str, ...] = ()  # Culprits that are not listed here, such as ranks that never joined.
    awaited: tuple[Member, ...] = ()  # Others that the stopped ranks wait for.
    unseen: tuple[str, ...] = ()  # Ranks out of view that they may wait for.
    edges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Whom a rank waits for directly.
    reprieve: str = ""  # Why the stalled count as healthy, and not as waiting.
    deadlock: bool = False  # The ranks' own counts prove that they wait for each other.
    partial: bool = False  # Some of the evidence is out of view, or gone.

    def worst_state(self) -> State:
        """The state of the job, if it is in trouble: the most urgent among its culprits."""
        states = [state for rank in self.culprits if (state := rank.alone().state) in FAILING]
        if self.state is State.CRASHED or not states:
            states.append(self.state or State.STALLED)
        return max(states, key=lambda state: TABLE[state].urgency)


class Diagnosis(Struct, frozen=True, kw_only=True):
    state: State
    summary: str
    culprits: tuple[str, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # Where they differ from `Member.alone`.
    missing: tuple[str, ...] = ()  # Ranks that no watched agent has seen.
    unsettled: bool = False  # Time alone can change it: diagnose again soon.
    finding: Finding = Finding()  # About its ranks.
    # Where a NaN began, once that is decided; it may be nowhere in particular.
    nonfinite: tuple[str, ...] | None = None


class Confirmation(Struct, frozen=True):
    """Whether a group's trouble is sure enough to wake someone."""

    confirmed: bool = False
    workers: frozenset[str] = frozenset()  # The failing workers for which it is.
    remark: str = ""  # For the group's summary.


class GroupAdvice(Struct, frozen=True, kw_only=True):
    """A fleet monitor's diagnosis, as it sends it back to one agent."""

    group: str
    size: int  # Workers of the group that the monitor sees.
    state: State
    summary: str
    culprits: tuple[str, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # By incarnation; this agent's only.
    draining: tuple[str, ...] = ()  # The incarnations that should stop, because a peer was told to.
    # The incarnations whose job the sidecar of another host has ended as hung.
    given_up: tuple[str, ...] = ()
    checkpointed: bool = False  # The group is failing, and one of its workers has written a checkpoint.
