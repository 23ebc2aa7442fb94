"""The evidence kept about one failure."""

from dataclasses import dataclass

from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.view import Event, Worker


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """In a listing, `workers`, `stacks` and `events` are empty."""

    id: str
    time: float
    group: str
    state: State
    summary: str
    culprits: tuple[str, ...] = ()
    folder: str = ""
    workers: tuple[Worker, ...] = ()
    stacks: tuple[Stacks, ...] = ()
    events: tuple[Event, ...] = ()
    began: float = 0.0  # When the trouble began, which for a stall is the last progress. 0 if unknown.
    ended: float | None = None  # None while it goes on.
    flag: Flag | None = None  # If it is about a NaN or a straggler. `state` is then the group's.


@dataclass(frozen=True, slots=True, kw_only=True)
class Availability:
    """How one worker fared over a span of time. Time when it was not watched, or had finished, is in neither."""

    worker: str
    group: str
    up_seconds: float
    failing_seconds: float
    failures: int
