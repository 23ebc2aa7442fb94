"""What goes into the diagnosis of a group, and what comes out."""

from collections.abc import Mapping

from msgspec import Struct, field

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, FAILING, Flag, State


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
    held: bool = False
    restarts: int = 0
    verdict: Verdict = NOT_JUDGED  # The one last published for this incarnation.
    # These two are set when it is published.
    since: float = 0.0
    slowdown: Slowdown | None = None

    def quiet(self) -> float:
        """How long it had been without progress when it was last reported."""
        report = self.report
        if report.progress_age is None:
            return report.silence or report.age
        return max(report.silence, report.progress_age)

    def stopped_at(self) -> float:
        return self.seen_at - self.quiet()

    def alone(self) -> Verdict:
        """The verdict that needs no look at the peers."""
        report = self.report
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


class Diagnosis(Struct, frozen=True, kw_only=True):
    state: State
    summary: str
    culprits: tuple[str, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # Where they differ from `Member.alone`.
    missing: tuple[str, ...] = ()  # Ranks that no watched agent has seen.
    unsettled: bool = False  # Time alone can change it: diagnose again soon.
    deadlock: bool = False  # The ranks provably wait for each other, so waiting longer cannot help.


class GroupAdvice(Struct, frozen=True, kw_only=True):
    """A fleet monitor's diagnosis, as it sends it back to one agent."""

    group: str
    size: int  # Workers of the group that the monitor sees.
    state: State
    summary: str
    culprits: tuple[str, ...] = ()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # By incarnation; this agent's only.
    draining: tuple[str, ...] = ()  # The incarnations that should stop, because a peer was told to.
