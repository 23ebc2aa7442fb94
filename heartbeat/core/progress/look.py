"""What an agent knows of one worker at one moment."""

from typing import NamedTuple

from heartbeat.core.model.observation import Activity, Observation, Role
from heartbeat.core.model.stance import Sighting
from heartbeat.core.progress.pauses import Pauses


class Look(NamedTuple):
    seen: Observation
    last: Observation | None  # The one before, unless this is the first.
    sighting: Sighting
    now: float
    pauses: Pauses
    draining: str  # Why it is stopping, if it is.
    held: bool


def rests(seen: Observation) -> bool:
    """Whether the worker waits for work whenever it has no phase open."""
    return seen.rests or seen.role is Role.CHILD


def is_starting(seen: Observation) -> bool:
    return seen.progress_at is None and not seen.activities and not rests(seen)


def busy(seen: Observation) -> list[Activity]:
    return [activity for activity in seen.activities if not activity.idle]
