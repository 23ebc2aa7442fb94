"""What an agent saves of a worker whose row began with another process, since no source can tell that again."""

from collections.abc import Mapping

from msgspec import Struct

from heartbeat.core.model.observation import Outcomes, PhaseTotals


class Origin(Struct, frozen=True, omit_defaults=True):
    process: str  # The incarnation under which its source knows it now.
    # The rest is for a place in a pool.
    place: tuple[str, str] | None = None  # The group and name that its source gives.
    parent: str = ""
    # When the row began. It is stored on the monotonic clock, as the times in a record are.
    started_at: float = 0.0
    phases: Mapping[str, PhaseTotals] = {}  # These two count the work of the processes before this one.
    outcomes: Outcomes | None = None
