"""The evidence kept about one failure."""

import hashlib
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.view import Event, Worker

MOST_WORKERS = 256  # That an incident names or keeps.
EVIDENCE = "workers", "stacks", "events", "waits"  # The fields that a listing leaves empty.


def incident_id(when: float, group: str, subject: str) -> str:
    """Sorts by time, hints at the group, and is safe as a file name whatever the group is called."""
    hint = re.sub(r"[^A-Za-z0-9_]+", "-", group)[:40].strip("-") or ("group" if group else "fleet")
    unique = hashlib.sha256(ascii((when, group, subject)).encode()).hexdigest()[:8]
    return f"{datetime.fromtimestamp(when, UTC):%Y%m%dT%H%M%SZ}-{hint}-{unique}"


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitBox:
    """Workers that stand in one place, and are equally far from those who hold them up."""

    column: int  # Those of column 0 are waited for by column 1, and so on.
    circle: bool = False  # They wait for each other instead.
    state: State | None  # None if no agent has seen them.
    location: str  # Such as "in all_reduce at train.py:13".
    count: int
    name: str  # All of them, folded: "rank-[0-1,3]".
    workers: tuple[str, ...]  # The first few.


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """In a listing, `workers`, `stacks`, `events` and `waits` are empty."""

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
    # How often the trouble began. 0 if an earlier release stored it, and kept none of these three.
    spells: int = 0
    lull_seconds: float = 0.0  # Between those spells.
    last_seen: float | None = None  # If nobody saw it end: when it was last seen to go on.
    hosts: tuple[str, ...] = ()  # Those that the culprits were on.
    waits: tuple[WaitBox, ...] = ()  # Who waited for whom, among all the workers of the group.

    def lasted(self, now: float) -> float:
        """For how long it was seen to go on, without its lulls."""
        return max((self.last_seen or self.ended or now) - (self.began or self.time) - self.lull_seconds, 0.0)


def merged(known: Incident, latest: Incident) -> Incident:
    """Later culprits are added, and the first verdict that named one stays. A fleet event's summary grows with it."""
    verdict = latest if not known.group or (latest.culprits and not known.culprits) else known
    if known.ended is None:
        known = replace(known, last_seen=latest.last_seen)
    elif latest.ended is None:
        # It has begun again. That is `latest.began`, since the episodes tell only of their present spells.
        lull = max(latest.began - (known.last_seen or known.ended), 0.0)
        spells = known.spells and known.spells + 1
        known = replace(known, spells=spells, lull_seconds=known.lull_seconds + lull, last_seen=None)
    return replace(
        known,
        state=verdict.state,
        summary=verdict.summary,
        culprits=tuple(dict.fromkeys(known.culprits + latest.culprits))[:MOST_WORKERS],
        # Of an incident that was stored without its beginning, the end is not known either.
        ended=latest.ended if known.began or latest.ended is None else known.time,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Availability:
    """How one worker fared over a span of time. Time when it was not watched, or had finished, is in neither."""

    worker: str
    group: str
    up_seconds: float
    failing_seconds: float
    failures: int
    waiting_seconds: float = 0.0  # The part of `up_seconds` in which it only waited for a peer.
