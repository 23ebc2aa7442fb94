"""What the supervisor tells the monitoring about the command's life, and what it asks in return."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from heartbeat.agent.supervise.termination import Stage
from heartbeat.core.policy.restarts import Reach


class Outcome(NamedTuple):
    """What the workers showed of a start that has ended."""

    reach: Reach
    held_up_by_peers: bool  # Its ranks were waiting for other hosts, or lost their connections to them.


class Watcher:
    """Is told of the command's life. This one does nothing, for when the monitoring could not start."""

    def outputs(self) -> Sequence[int]:
        """Descriptors to replace the next start's stdout and stderr."""
        return ()

    def started(self, pid: int) -> None: ...
    def ended(self, returncode: int, stall: str) -> None: ...
    def reaped(self, pid: int, returncode: int) -> None: ...
    def note(self, action: str) -> None: ...

    def forcing(self, stage: Stage) -> None:
        """The processes that are left are about to be signalled."""

    def unkillable(self, survivors: str) -> None:
        """Processes of the last start hold up the next one. Empty once they are gone."""

    def signalled(self, reason: str, grace: float) -> None:
        """A signal says that all should stop. The grace is infinite if we only passed the signal on."""

    def interrupted(self, reason: str, seconds: float, number: int) -> None:
        """A signal may end them within that time, or may not."""

    def busy(self) -> bool:
        """Whether any worker is still alive."""
        return False

    def is_unheard(self) -> Future[bool] | None:
        """Whether no worker hears that it should stop."""
        return None

    def save_evidence(self) -> Future[None] | None:
        return None

    def outcome(self) -> Future[Outcome] | None:
        return None
