"""The interface between the agent and each way to observe workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from heartbeat.core.model.observation import Observation


class Source(ABC):
    """Every method runs on the agent's loop and must not block: slow input belongs in the source's own thread.

    An exception is logged and harms no other source.
    """

    def start(self, wake: Callable[[], None]) -> None:  # noqa: B027
        """Begin. `wake`, which any thread may call, asks for a poll at once."""

    @abstractmethod
    def poll(self, now: float) -> Sequence[Observation]:
        """Every worker that the source knows, an ended one until it is forgotten."""

    def forget(self, incarnation: str) -> None:  # noqa: B027
        """The agent has taken note of this ending: let go of whatever was kept for it."""

    def request_stop(self, incarnation: str) -> None:  # noqa: B027
        """Let the worker know that it should stop, if there is a way to tell it."""

    def reset(self) -> None:  # noqa: B027
        """The sidecar's command starts again: drop the evidence about its last incarnation."""

    def close(self) -> None:  # noqa: B027
        """Release every thread and descriptor."""
