"""What a monitor may ask of an agent, whether that is in the same process or across the network.

In return, the monitor in its own process tells an agent the `Standing` of its workers.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from heartbeat.core.model.stacks import Stacks


class Standing(NamedTuple):
    """Where a worker stands once its group has been diagnosed."""

    actionable: bool  # Never while it waits, is held, or the fleet monitor has yet to speak.
    drain: bool  # Its group should stop.
    given_up: bool = False  # The sidecar of another host has ended its job as hung.
    checkpointed: bool = False  # A rank of its failing job, on any host, has written a checkpoint.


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
