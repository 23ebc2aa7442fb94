"""What every way of finding targets offers."""

from typing import Protocol

from heartbeat.core.model.target import Target


class TargetSource(Protocol):
    kind: str  # The label of its metrics.
    name: str  # For the log. It holds no secret.
    period: float  # Seconds between calls of `fetch`.

    def fetch(self) -> list[Target] | None:
        """The whole list, or None if there is no news. Raises UsageError to keep the last good list.

        Each source is called from one thread of its own, so it may block.
        """
