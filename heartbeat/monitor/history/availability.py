"""Adds up how long each worker was up or failing, counting only the time when someone was watching."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from heartbeat.core.model.incident import Availability
from heartbeat.core.model.states import FAILING, UP, State
from heartbeat.core.text import natural


class Watch(NamedTuple):
    """A stretch of time in which the daemon ran without a break."""

    began: float
    ended: float
    resumed: bool  # It carried on with the workers of the watch before it.


class Change(NamedTuple):
    group: str
    worker: str
    time: float
    state: State | None  # None: no longer listed.


class _Watched:
    """A clock that runs only during watches."""

    def __init__(self, watches: Iterable[Watch]) -> None:
        self._starts: list[float] = []
        self._spans: list[tuple[float, float]] = []  # Length, and the total before it.
        self._fresh: list[float] = []
        total, self.end = 0.0, 0.0
        for began, ended, resumed in sorted(watches):
            if not resumed:
                self._fresh.append(began)
            began = max(began, self.end)  # Watches overlap if the clock was set back.
            self.end = max(began, ended)
            self._starts.append(began)
            self._spans.append((self.end - began, total))
            total += self.end - began

    def at(self, time: float) -> float:
        index = bisect_right(self._starts, time) - 1
        if index < 0:
            return 0.0
        length, before = self._spans[index]
        return before + min(length, time - self._starts[index])

    def forgotten(self, time: float) -> float:
        """When what the daemon knew at `time` was lost to a fresh start."""
        index = bisect_right(self._fresh, time)
        return self._fresh[index] if index < len(self._fresh) else self.end


@dataclass(slots=True)
class _Sums:
    state: State | None = None
    time: float = 0.0
    up: float = 0.0
    failing: float = 0.0
    failures: int = 0


def tally(
    changes: Iterable[Change], watches: Iterable[Watch], since: float, horizon: float
) -> list[Availability]:
    """`changes` come in the order in which they happened. Nothing is known of the time up to `horizon`."""
    watched = _Watched(watches)
    workers: dict[tuple[str, str], _Sums] = {}

    def advance(sums: _Sums, time: float) -> None:
        forgotten = watched.forgotten(sums.time)
        seconds = max(0.0, watched.at(min(time, forgotten)) - watched.at(max(sums.time, since, horizon)))
        if sums.state in UP:
            sums.up += seconds
        elif sums.state in FAILING:
            sums.failing += seconds
        if forgotten < time:
            sums.state = None
        sums.time = time

    for group, worker, time, state in changes:
        sums = workers.setdefault((group, worker), _Sums())
        advance(sums, time)
        sums.failures += state in FAILING and sums.state not in FAILING and time >= since and time > horizon
        sums.state = state
    for sums in workers.values():
        advance(sums, watched.end)
    found = [
        Availability(
            worker=name, group=group, up_seconds=s.up, failing_seconds=s.failing, failures=s.failures
        )
        for (group, name), s in workers.items()
        if s.up or s.failing or s.failures
    ]
    return sorted(found, key=lambda row: (natural(row.group), natural(row.worker)))
