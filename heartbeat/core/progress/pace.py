"""One incarnation's recent step rate, the split of a step into work and waiting, and its detours.

A detour is a phase that most steps do without, such as a checkpoint or an evaluation. It matters when ranks are
compared by the phases that they have entered and left: a rank that took one has passed more of them than its
peers, without being further into the step.
"""

from collections import deque
from typing import NamedTuple

from heartbeat.core.model.observation import Observation, PhaseTotals

_WINDOW = 10.0
_FEWEST_SAMPLES = 5
_IDLE_WINDOW = 20.0
_NEVER = PhaseTotals(0, 0.0)


class _Sample(NamedTuple):
    at: float
    step: int
    beats: int
    compute: float
    wait: float
    # For each step since the sample before, the seconds of computing and of waiting, if they are known.
    split: tuple[float, float] | None


class Pace:
    def __init__(self) -> None:
        self.compute_seconds = self.wait_seconds = self.idle_share = 0.0
        self.stepped_at: float | None = None
        self._samples: deque[_Sample] = deque()
        self._split_at = float("-inf")
        self._noted_at: float | None = None
        self._counts: tuple[int, int] | None = None
        self._detour_beats = -1

    def note_idleness(self, idle: bool, now: float) -> None:
        if self._noted_at is not None:
            self.idle_share += (idle - self.idle_share) * min((now - self._noted_at) / _IDLE_WINDOW, 1.0)
        self._noted_at = now

    def note(self, seen: Observation, last: Observation | None) -> None:
        beats = seen.position.beats
        if last and self._counts:  # Start-up is no detour.
            for phase, totals in seen.phases.items():
                if totals.completed != last.phases.get(phase, _NEVER).completed and is_detour(phase, seen):
                    self._detour_beats = beats
        if seen.progress_at is None or (seen.step is None and not beats):
            return
        step = beats if seen.step is None else seen.step
        samples = self._samples
        if (step, beats) == self._counts:
            return
        self._counts, self.stepped_at = (step, beats), seen.progress_at
        at, split = seen.progress_at, _split(samples[-1], seen) if samples else None
        if samples and step < samples[-1].step:
            samples.clear()
        samples.append(_Sample(at, step, beats, seen.compute_seconds, seen.wait_seconds, split))
        while len(samples) > _FEWEST_SAMPLES and samples[1].at < at - _WINDOW:
            samples.popleft()
        if split and at - self._split_at >= 1.0:
            # Beyond the fewest, the oldest sample is kept only to give the rate a start before the window.
            recent = list(samples)[1:] if len(samples) > _FEWEST_SAMPLES else samples
            if len(splits := [sample.split for sample in recent if sample.split]) >= _FEWEST_SAMPLES:
                # Medians, so that one checkpoint does not make its rank look slow.
                self._split_at = at
                self.compute_seconds = lower_median([compute for compute, _ in splits])
                self.wait_seconds = max(lower_median([wait for _, wait in splits]), 0.0)

    def interrupt(self) -> None:
        """The worker has stopped: its rate is measured afresh when it goes on."""
        self._samples.clear()

    def steps_per_second(self, now: float) -> float:
        if len(self._samples) < 2:
            return 0.0
        first, last = self._samples[0], self._samples[-1]
        span = last.at - first.at
        if span <= 0:
            return 0.0
        # The time since the last step counts once it is longer than usual: a steady rate reads steady.
        late = max(now - last.at - 1.5 * span / (len(self._samples) - 1), 0.0)
        return (last.step - first.step) / (span + late)

    def detoured(self, seen: Observation) -> bool:
        """Whether it may have been through a detour since its last step."""
        return self._detour_beats == seen.position.beats


def _split(before: _Sample, seen: Observation) -> tuple[float, float] | None:
    steps, compute = seen.position.beats - before.beats, seen.compute_seconds - before.compute
    return (compute / steps, (seen.wait_seconds - before.wait) / steps) if steps > 0 and compute > 0 else None


def lower_median(values: list[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def is_detour(phase: str, seen: Observation) -> bool:
    """Whether most steps so far have done without that phase."""
    totals, beats = seen.phases.get(phase, _NEVER), seen.position.beats
    if not phase or 2 * totals.completed >= beats:
        return False
    # A phase around the loop, or around each epoch, is seldom left but holds the steps.
    advances = max((activity.advances for activity in seen.activities if activity.phase == phase), default=0)
    life = (seen.progress_at or seen.started_at) - seen.started_at
    return not advances or (2 * advances < beats and 4 * totals.seconds < life)
