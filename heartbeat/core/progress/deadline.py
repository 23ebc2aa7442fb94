"""Deadlines learned from the gaps between one progress and the next.

A gap earns a wide margin while it is recent, and for as long as it keeps coming back. One that happened once,
long ago, or that overran its deadline and so may have been a real stall, earns a narrow one: enough to cover
the next hourly checkpoint without making us blind. In the end it no longer counts.

It is still recognised for some days after that. If a gap like it comes again, the time between the two is taken
for its period, and from then on it counts for as long as it takes to come round.
"""

import math
from dataclasses import dataclass

from heartbeat.core.limits import LONGEST_DURATION, WORK_NAMES

SHORTEST_DEADLINE = 10.0
WIDE = 5.0
_NARROW = 2.0
NOTABLE_GAP = SHORTEST_DEADLINE / WIDE  # A shorter one can change no deadline.
RARE = 20  # What comes once in so many gaps is rare, and so is a pause that is as long as so many.

# A gap ages by the clock, by its own length and by how often its phase has run since: all three must pass.
_RECENT_SECONDS = 300.0
_KEPT_SECONDS, _KEPT_LENGTHS = 3 * 3600.0, 100
_PERIODS = 2.5  # A gap that recurs counts for so many of its periods, so it may be skipped once.
_LONGEST_PERIOD = 8 * 86400.0

_VERSION = 2
_HOUR = 3600.0
_MOST_PHASES = WORK_NAMES + 8


@dataclass(slots=True)
class _Gap:
    seconds: float
    at: float | None  # None: from an earlier life of the agent, and not yet placed on this one's clock.
    history: int
    surprising: bool
    recurring: bool
    period: float = 0.0  # Between gaps like it; 0 if it has come only once.
    lapsed: bool = False  # It no longer counts, and is kept only to tell its period if it comes again.


class Gaps:
    """The long gaps of one worker or pool: for each phase, the longest of each power of two."""

    def __init__(self, learned: object = None) -> None:
        self._phases: dict[str, dict[int, _Gap]] = {}
        try:
            self._restore(learned)
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
            self._phases = {}  # It can all be learned again.

    def add(self, phase: str, seconds: float, now: float, history: int) -> None:
        """Note a gap that ended well. `history` is how many gaps the phase has had."""
        if seconds <= NOTABLE_GAP:
            return
        # A phase's first gap holds its warm-up, which may come again but is no habit.
        surprising = history <= 1 or seconds > self.deadline(phase, now, history)
        # Tasks that were slow side by side met one event, and are no sign that it comes back.
        began = now - seconds + NOTABLE_GAP
        surprising |= any(
            gap.surprising and (gap.at or 0.0) > began for gap in self._phases.get(phase, {}).values()
        )
        if phase not in self._phases and len(self._phases) >= _MOST_PHASES:
            del self._phases[next(iter(self._phases))]
        gaps = self._phases.setdefault(phase, {})
        size = _size(seconds)
        alike = [gap for gap in gaps.values() if 0.5 <= gap.seconds / seconds <= 2]
        period = 0.0
        if last := max(alike, key=lambda gap: gap.at or 0.0, default=None):
            # One that comes early, such as the evaluation after a restart, does not undo a long period at once.
            period = max(now - (last.at or now), last.period / 2)
        recurring = not surprising and bool(alike) and period <= _KEPT_SECONDS
        if (earlier := gaps.get(size)) and not earlier.lapsed:
            seconds = max(seconds, earlier.seconds)
        gaps[size] = _Gap(seconds, now, history, surprising, recurring, period)

    def deadline(self, phase: str, now: float, history: int) -> float:
        deadline = SHORTEST_DEADLINE
        gaps = self._phases.get(phase)
        if not gaps:
            return deadline
        for size, gap in list(gaps.items()):
            if gap.at is None:
                gap.at, gap.history = now, history
            gap.history = min(gap.history, history)  # A new incarnation counts from zero.
            age = now - gap.at if history - gap.history >= RARE else 0.0
            kept = max(_KEPT_SECONDS, _KEPT_LENGTHS * gap.seconds, _PERIODS * gap.period)
            if gap.lapsed or age > kept:
                gap.lapsed = True
                if age > _LONGEST_PERIOD:
                    del gaps[size]
                continue
            recent = not gap.surprising and age <= max(_RECENT_SECONDS, RARE * gap.seconds)
            deadline = max(deadline, gap.seconds * (WIDE if recent or gap.recurring else _NARROW))
        return deadline

    def learned(self) -> dict[str, object]:
        """What is worth keeping across a restart of the agent. Rounded, so that it seldom changes."""
        gaps = {
            phase: [
                [round(gap.seconds, 1), gap.surprising, gap.recurring, round(gap.period / _HOUR)]
                for _, gap in sorted(gaps.items())
                if not gap.lapsed
            ]
            for phase, gaps in self._phases.items()
        }
        return {"version": _VERSION, "gaps": {phase: rows for phase, rows in gaps.items() if rows}}

    def _restore(self, learned: object) -> None:
        if not isinstance(learned, dict) or learned.get("version") not in (1, _VERSION):
            return
        for phase, rows in list(learned["gaps"].items())[:_MOST_PHASES]:
            if learned["version"] == 1:  # It kept the periods, if any, in lists of their own.
                periods = learned.get("periods", {}).get(phase, [0] * len(rows))
                rows = [[*row, hours] for row, hours in zip(rows, periods, strict=True)]
            self._phases[str(phase)] = {
                _size(seconds): _Gap(
                    float(seconds), None, 0, bool(surprising), bool(recurring), _HOUR * hours
                )
                for seconds, surprising, recurring, hours in rows
                if NOTABLE_GAP < seconds <= LONGEST_DURATION and 0 <= _HOUR * hours <= LONGEST_DURATION
            }


def _size(seconds: float) -> int:
    return math.frexp(seconds)[1]
