"""What an agent needs of the monitor in its own process. The commands wire the two together."""

from collections.abc import Sequence
from typing import Protocol

from heartbeat.core.model.report import Report
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.rpc.control import Standing


class EmbeddedMonitor(Protocol):
    """Diagnoses the agent's workers, and knows what a fleet monitor says of them."""

    def report(self, reports: Sequence[Report], revision: int) -> None: ...
    def advise(self, coordinator: str, groups: Sequence[GroupAdvice], valid_seconds: float) -> None: ...
    def standing(self, incarnation: str) -> Standing: ...
    async def evidence_saved(self, group: str) -> None: ...


class Note(Protocol):
    """Publishes an action as an event."""

    def __call__(self, reason: str, group: str = "", worker: str = "") -> None: ...
