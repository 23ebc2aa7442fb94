"""What all the sessions of one watchdog have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.target import Target
from heartbeat.core.progress.pauses import Pauses
from heartbeat.monitor.stats import Stats
from heartbeat.rpc.credentials import Access
from heartbeat.system.logs import Repeats

if TYPE_CHECKING:
    from heartbeat.monitor.links.session import Session


class Hooks:
    """Called on the watchdog's loop, so they must return at once."""

    def session_started(self, target: Target) -> None: ...
    def session_reset(self, target: Target, reason: str) -> None: ...
    def ping_started(self, target: Target) -> None: ...
    def ping_ended(self, target: Target, seconds: float, error: str | None) -> None: ...


@dataclass(kw_only=True)
class LinkContext:
    membership: Membership
    changed: Callable[[], None]  # Asks for a diagnosis.
    access: Access
    coordinator: str
    stats: Stats
    pauses: Pauses
    hooks: Hooks | None
    waiting: set["Session"] = field(default_factory=set)  # For an answer or a connection.
    unconnected: dict["Session", None] = field(default_factory=dict)  # In line for a new connection.
    repeats: Repeats = field(default_factory=Repeats)
