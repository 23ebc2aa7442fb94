"""What all the sessions of one watchdog have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from heartbeat.core.fleet.membership import Membership
from heartbeat.core.progress.pauses import Pauses
from heartbeat.monitor.stats import Stats
from heartbeat.rpc.credentials import Access
from heartbeat.system.logs import Repeats


class Hooks(NamedTuple):
    """Each gets the target's name first. They are called on the watchdog's loop, so they must return at once."""

    session_started: Callable[[str], None]
    session_reset: Callable[[str, str], None]  # With the reason.
    ping_started: Callable[[str], None]
    ping_ended: Callable[[str, float, str | None], None]  # With its seconds, and its error if it failed.


@dataclass(kw_only=True)
class LinkContext:
    membership: Membership
    changed: Callable[[], None]  # Asks for a diagnosis.
    access: Access
    coordinator: str
    stats: Stats
    pauses: Pauses
    hooks: Hooks | None
    repeats: Repeats = field(default_factory=Repeats)
