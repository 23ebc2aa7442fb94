"""Whether most of one kind of work fails, such as the requests to one route.

Each name is judged apart, so a probe that answers every few seconds hides no outage. Its window holds the last few
seconds, or the last few runs if those took longer, so one rule serves a busy route and an hourly task.
"""

from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from heartbeat.core.limits import LONGEST_DURATION
from heartbeat.core.model.observation import Outcomes
from heartbeat.core.model.work import Work

_WINDOW_SECONDS, _WINDOW_RUNS = 20.0, 10
# The failures must outnumber the successes by so many, over so long. Both are needed: a few failures come together by
# chance, and a hiccup of a database fails many tasks at once.
_LEAD, _SECONDS = 5, 10.0
# It is over when failures have stopped for so many of their usual gaps. With no success to show that, we wait longer.
_GAPS, _UNPROVEN_SECONDS = 3, 60.0


class _Sample(NamedTuple):
    at: float
    completed: int
    failed: int


def _gaps(samples: Iterable[_Sample]) -> list[float]:
    return [after.at - before.at for before, after in pairwise(samples)]


def _lasts(samples: Iterable[_Sample]) -> bool:
    """One long lull is left out, or a hiccup and one failure on the next day would be an outage of a day."""
    gaps = _gaps(samples)
    longest = max(gaps, default=0.0)
    return sum(gaps) - (longest if longest > _WINDOW_SECONDS else 0.0) >= _SECONDS


def _is_burst_of_failures(samples: Sequence[_Sample]) -> bool:
    return sum(one.failed - one.completed for one in samples) > 0 and not _lasts(samples)


@dataclass(slots=True)
class _Window:
    samples: deque[_Sample] = field(default_factory=deque)
    runs: int = 0
    since: float | None = None  # When most of them began to fail, if they do.
    error: str = ""  # The latest that was seen.

    def add(self, sample: _Sample) -> None:
        self.samples.append(sample)
        self.runs += sample.completed + sample.failed
        # Drop the samples that are too old, but keep enough runs for a rare task to be judged.
        while (oldest := self.samples[0]).at < sample.at - _WINDOW_SECONDS:
            if self.runs - oldest.completed - oldest.failed < _WINDOW_RUNS:
                break
            # Work that comes in batches has enough runs in a moment, which could never show that its failures last.
            if oldest.failed > oldest.completed and _is_burst_of_failures(list(self.samples)[1:]):
                break
            self.runs -= oldest.completed + oldest.failed
            self.samples.popleft()
        if sample.failed and self.since is None:
            # Look back as far as gives the failures their greatest lead over the successes.
            leads = list(accumulate(one.failed - one.completed for one in reversed(self.samples)))
            stretch = list(self.samples)[-1 - leads.index(max(leads)) :]
            if max(leads) >= _LEAD and _lasts(stretch):
                self.samples, self.since = deque(stretch), stretch[0].at
                self.runs = sum(one.completed + one.failed for one in stretch)

    def usual_gap(self) -> float:
        """Between its failures, or between its batches of them."""
        bad = [sample for sample in self.samples if sample.failed]
        lulls = [gap for gap in _gaps(bad) if gap > _SECONDS]
        return sum(lulls) / len(lulls) if lulls else sum(_gaps(bad)) / max(sum(s.failed for s in bad) - 1, 1)

    def is_over(self, now: float) -> bool:
        """It begins above a half and ends at a quarter, so that a share near either does not come and go."""
        failed = sum(sample.failed for sample in self.samples)
        if 4 * failed <= self.runs:
            return True
        usual, last = self.usual_gap(), max(sample.at for sample in self.samples if sample.failed)
        after = [sample for sample in self.samples if sample.at > last]
        if usual > _UNPROVEN_SECONDS and after and self.runs == failed + sum(one.completed for one in after):
            # Rare work that always failed has now succeeded. More proof could take days, so we only let a batch end.
            return now - after[0].at > _SECONDS
        return now - last > max(_SECONDS if after else _UNPROVEN_SECONDS, _GAPS * usual)


class Failures:
    """Those of one worker, or of a whole pool. `learned` is what was kept of them across a restart of the agent."""

    def __init__(self, learned: object = None) -> None:
        self._windows: dict[str, _Window] = {}
        self._failing: dict[str, _Window] = {}
        self._with_pool: dict[str, _Window] = {}  # Those, and the pool's with which this worker agrees.
        stored = learned.get("failing") if isinstance(learned, dict) else None
        self._known = dict(stored) if isinstance(stored, dict) else {}

    @property
    def since(self) -> float | None:
        """When most of some work began to fail in this worker, if it does."""
        return min(window.since or 0.0 for window in self._with_pool.values()) if self._with_pool else None

    def errors(self) -> dict[str, str]:
        """For each name that fails, its latest error if one was seen."""
        return {name: self._windows[name].error for name in self._with_pool}

    def learned(self) -> dict[str, object]:
        """The usual gap is kept, or a rare task would seem to have recovered before it has run again."""
        gaps = {name: round(window.usual_gap()) for name, window in self._with_pool.items()}
        return {"failing": gaps} if gaps else {}

    def note(
        self, ended: Mapping[str, Work], outcomes: Outcomes | None, pool: "Failures", now: float
    ) -> None:
        """Take the work that has ended in this worker since the last look."""
        while self._known:
            name, gap = self._known.popitem()
            for failures in (self, pool) if isinstance(gap, int) and 0 <= gap <= LONGEST_DURATION else ():
                window = _Window(deque([_Sample(now - gap, 0, 1), _Sample(now, 0, 1)]), 2, now)
                failures._windows[name] = failures._failing[name] = window
        pool._add(ended, (), now)
        self._add(ended, pool._failing, now)
        if outcomes and outcomes.name in self._windows:
            self._windows[outcomes.name].error = outcomes.error
        # Of a rare task a worker sees too few runs, so it takes its pool's word if its own runs agree.
        self._with_pool = dict(self._failing)
        for name, window in pool._failing.items():
            own = self._windows[name].samples if name in self._windows else ()
            if sum(one.failed - one.completed for one in own if one.at >= (window.since or 0.0)) > 0:
                self._with_pool[name] = window

    def _add(self, ended: Mapping[str, Work], kept: Container[str], now: float) -> None:
        """The runs of a name are forgotten when its failure is over, unless it is one of the `kept`."""
        for name, work in ended.items():
            window = self._windows.setdefault(name, _Window())
            window.add(_Sample(now, work.completed, work.failed))
            if window.since is not None:
                self._failing[name] = window
        for name in [name for name, window in self._failing.items() if window.is_over(now)]:
            self._failing.pop(name).since = None
            if name not in kept:
                del self._windows[name]
