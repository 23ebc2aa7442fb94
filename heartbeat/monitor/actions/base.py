"""What an action offers. Each kind is a subclass of `Rule`, whose extra fields are its keys in the config."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol

from heartbeat.core.policy.engine import Decision, Fired
from heartbeat.core.policy.rules import Rule
from heartbeat.monitor.monitor import Monitor

Done = Callable[[Decision, str], None]  # Hears how a decision fared: the failure in words, or nothing.


class Action(Rule, frozen=True, kw_only=True):
    """Subclass `Intervention` or `Notification`, and set `kind` to the key that chooses the action."""

    def intent(self, decision: Decision) -> str:
        """What it does, for events and logs, such as `run scancel`. It must hold no secret."""
        raise NotImplementedError


class Intervention(Action, frozen=True, kw_only=True):
    """It can change the fleet, so the budget and the brake apply, and the incident is saved first."""

    intervenes: ClassVar[bool] = True
    at_once: ClassVar[int] = 8  # How many of this kind may be under way.

    async def perform(self, decision: Decision, monitor: Monitor) -> str:
        """What went wrong, or nothing."""
        raise NotImplementedError


class Outbox(Protocol):
    """What one rule has yet to send."""

    @property
    def busy(self) -> bool:
        """Whether `drain` has work to do."""

    @property
    def delivered(self) -> bool:
        """Whether the monitor may stop with no news lost."""

    def add(self, decision: Decision, now: float) -> None: ...

    def show(self, rule: Rule, firing: Mapping[str, Fired]) -> None:
        """The rule as last loaded, and all that it has fired and not resolved."""

    async def drain(self) -> None: ...


class Notification(Action, frozen=True, kw_only=True):
    """It only tells someone: when the trouble begins, and when it is over."""

    @property
    def destination(self) -> str:
        """Tells apart the rules that `split` gives."""
        return ""

    def split(self) -> Sequence["Notification"]:
        """The rule once for each of its destinations. Each gets an outbox, so that none waits for another."""
        return [self]

    def outbox(self, done: Done) -> Outbox:
        raise NotImplementedError
