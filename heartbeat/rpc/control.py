"""What a monitor may ask of an agent, whether that is in the same process or across the network."""

from collections.abc import Sequence
from typing import Protocol

from heartbeat.core.model.stacks import Stacks


class AgentControl(Protocol):
    """Workers go by the agent's own names for them."""

    async def stacks(self, group: str, workers: Sequence[str], captured: bool) -> list[Stacks]: ...

    async def shutdown(
        self, group: str, workers: Sequence[str], grace: float | None, exit_code: int | None, rule: str = ""
    ) -> None:
        """`rule` names the rule that ends them for a failure, if one does."""

    async def hold(self, group: str, workers: Sequence[str], seconds: float) -> None:
        """Zero seconds release the hold."""

    async def forget(self, group: str, workers: Sequence[str]) -> None:
        """Stop reporting those of these workers that have ended."""
