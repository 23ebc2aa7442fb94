"""How often a healthy job pages, and how soon a hung one does, over thousands of simulated job-hours.

    python -m benchmarks.accuracy.paging --hours 10000

Each job is two ranks of simulated_job.py. It runs for hours with slow fetches, saves, evaluations and restarts, and
then one rank hangs. The real cores of an agent and a monitor follow it. Nothing between two pauses can change a
verdict, so those steps are skipped, and the agent looks only when it could see something new. Polling four times a
second, as in simulated_cluster.py, would take days.
"""

import argparse
import heapq
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from benchmarks.accuracy.daemons import Agent, Monitor
from benchmarks.accuracy.simulated_job import Job, Run
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.progress.deadline import NOTABLE_GAP, SHORTEST_DEADLINE
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.silence import LEAD

HOUR = 3600.0
TAILS = (0.0, 0.01, 0.03)  # The share of fetches that are slow, as in simulated.py.
CONFIRM_AFTER = (120.0, 180.0, 300.0)
_LONGEST_HANG = 2 * HOUR

_WRITING, _COMPUTING = "it writes 50.0 MB/s", "it computes, and its stack changes"


class Pause(NamedTuple):
    at: float  # In seconds of steps since the job began; pauses add to that.
    kind: str
    seconds: float
    sign: str = ""  # The sign of work that the agent can see in it.


@dataclass
class Outcome:
    tail: float
    hours: float = 0.0  # Before the hang.
    stalls: int = 0
    # These two are by `confirm_after`.
    false_pages: dict[float, list[Pause]] = field(default_factory=dict)
    seconds_to_page: dict[float, float] = field(default_factory=dict)


def pauses_of(random: Random, step: float, tail: float) -> Iterator[Pause]:
    def log_uniform(least: float, most: float) -> float:
        return least * (most / least) ** random.random()

    def periodic(kind: str, period: float, seconds: float, sign: str) -> Iterator[Pause]:
        # In a quarter of jobs the work cannot be seen: it is a remote call, or stacks cannot be read.
        sign, at = sign if random.random() < 0.75 else "", 0.0
        while True:
            yield Pause(at := at + period, kind, seconds * random.lognormvariate(0, 0.25), sign)

    def fetches() -> Iterator[Pause]:
        at = 0.0
        while tail:
            at += step * (1 + random.expovariate(tail))
            if (seconds := step * (1 + random.paretovariate(1.5))) > NOTABLE_GAP:
                yield Pause(at, "fetch", seconds)

    def restarts() -> Iterator[Pause]:
        at = 0.0
        while True:
            yield Pause(at := at + random.expovariate(1 / (12 * HOUR)), "restart", log_uniform(20, 300))

    return heapq.merge(
        periodic("save", log_uniform(HOUR / 4, 4 * HOUR), log_uniform(3, 120), _WRITING),
        periodic("evaluation", log_uniform(HOUR, 24 * HOUR), log_uniform(10, 240), _COMPUTING),
        fetches(),
        restarts(),
    )


class _Skipping(Pauses):
    """Keeps a skipped stretch of ordinary steps from being learned as one long gap."""

    def __init__(self) -> None:
        super().__init__(0.0, period=math.inf)
        self.resumed_at = 0.0

    def watched(self, since: float, now: float) -> float:
        return now - max(since, self.resumed_at)


class PagingJob:
    """One job with its agent, and a monitor for each setting of `confirm_after`."""

    def __init__(self, random: Random, step: float) -> None:
        self.now = 0.0
        self._random, self._step = random, step
        self._pauses = _Skipping()
        self._monitors = {after: _monitor(after) for after in CONFIRM_AFTER}
        self._signs: dict[int, str] = {}
        self._agent = Agent("agent:1", JudgeSettings(), 0.0, self._pauses)
        self._start(60.0)

    def run(self, seconds: float) -> None:
        self._run.skip(max(round(seconds / self._step), 1))
        self.now = self._run.ranks[0].now
        self._pauses.resumed_at = self.now - self._step
        self._look()

    def restart(self, seconds: float) -> None:
        """The ranks stop as they were told. Half of the time the sidecar goes too, with all that it has learned."""
        for rank in self._run.ranks:
            rank.finish(self.now)
        self._look()
        self.now += 1
        if self._random.random() < 0.5:
            self._agent.restart(self.now)
        self._start(seconds)

    def pause(self, pause: Pause, *, until_paged: bool = False) -> tuple[bool, dict[float, float]]:
        """One rank pauses and the other waits. Returns whether the job stalled, and when each monitor paged."""
        began, stalled, paged = self.now, False, dict[float, float]()
        slow, end = self._random.randrange(2), began + pause.seconds
        self._run.ranks[slow].spend(pause.seconds)
        self._run.step(0.0)  # The length of a pause includes the step's own work.
        while (wait := self._until_next_look(slow)) + self.now < end:
            self.now += wait
            self._look(slow)
            self._read_signs(slow, pause.sign)
            for after, monitor in self._monitors.items():
                group = monitor.verdicts.groups["train"]
                stalled = stalled or group.failing
                if group.confirmed:
                    paged.setdefault(after, self.now - began)
            if until_paged and len(paged) == len(self._monitors):
                break
        self.now = end
        self._look()
        return stalled, paged

    def _until_next_look(self, slow: int) -> float:
        if self._agent.table.entries["train", f"rank-{slow}"].judge.doubts:
            return 1.0
        silence = self._agent.table.reports[slow].silence
        return max(0.5, SHORTEST_DEADLINE - LEAD - silence, silence / 10)

    def _start(self, seconds: float) -> None:
        job = Job(ranks=2, style="collectives", step=self._step, latency=0.0, stagger=0.0, start_up=seconds)
        self._run = Run(job, Random(0), self.now)  # Nothing in this job is left to chance.
        self._look()
        self.run(5 * self._step)

    def _look(self, slow: int | None = None) -> None:
        seen = [rank.observe(self.now) for rank in self._run.ranks]
        sightings = {} if slow is None else {seen[slow].incarnation: Sighting(work=self._signs)}
        self._agent.poll(seen, self.now, sightings)
        for monitor in self._monitors.values():
            monitor.hear(self._agent.name, self._agent.reply(), self.now)
            monitor.step(self.now)
            monitor.events.clear()

    def _read_signs(self, slow: int, sign: str) -> None:
        doubts = self._agent.table.entries["train", f"rank-{slow}"].judge.doubts
        self._signs = {thread: sign for thread in doubts if sign}


def _monitor(confirm_after: float) -> Monitor:
    return Monitor(0.0, whole_fleet=True, tuning_of=lambda group: Tuning(confirm_after=confirm_after))


def simulate(seed: int) -> Outcome:
    random = Random(seed)
    step, length = 0.1 * 20 ** random.random(), random.uniform(1, 48) * HOUR
    outcome = Outcome(TAILS[seed % len(TAILS)], false_pages={after: [] for after in CONFIRM_AFTER})
    job, done = PagingJob(random, step), 0.0
    for pause in pauses_of(random, step, outcome.tail):
        job.run(min(pause.at, length) - done)
        if (done := pause.at) >= length:
            break
        if pause.kind == "restart":
            job.restart(pause.seconds)
            continue
        stalled, paged = job.pause(pause)
        outcome.stalls += stalled
        for after in paged:
            outcome.false_pages[after].append(pause)
    outcome.hours = job.now / HOUR
    paged = job.pause(Pause(done, "hang", _LONGEST_HANG), until_paged=True)[1]
    outcome.seconds_to_page = {after: paged.get(after, math.inf) for after in CONFIRM_AFTER}
    return outcome


def _row(label: str, outcomes: Sequence[Outcome], after: float) -> str:
    hours = sum(outcome.hours for outcome in outcomes)
    false = [pause for outcome in outcomes for pause in outcome.false_pages[after]]
    times = sorted(outcome.seconds_to_page[after] for outcome in outcomes)
    cells = (
        f"{after / 60:g} min",
        label,
        f"{hours:,.0f}",
        f"{1000 * sum(outcome.stalls for outcome in outcomes) / hours:.0f}",
        f"{1000 * len(false) / hours:.1f} ({len(false)})",
        f"{statistics.median(times):.0f} s / {times[len(times) * 95 // 100]:.0f} s",
        f"{sum(time <= 180 for time in times) / len(times):.0%}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hours", type=float, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    outcomes: list[Outcome] = []
    while len(outcomes) < len(TAILS) or sum(outcome.hours for outcome in outcomes) < options.hours:
        outcomes.append(simulate(options.first_seed + len(outcomes)))
    print(
        "| `--confirm-after` | Slow fetches | Job-hours | Stalls in 1,000 h | False pages in 1,000 h (in all)"
        " | Hang to page, median / p95 | Within 3 min |\n|---|---|---|---|---|---|---|"
    )
    for after in CONFIRM_AFTER:
        for tail in TAILS:
            print(_row(f"{tail:.0%}", [outcome for outcome in outcomes if outcome.tail == tail], after))
        print(_row("**all**", outcomes, after))
    false = [pause for outcome in outcomes for pause in outcome.false_pages[CONFIRM_AFTER[0]]]
    missed = sum(math.inf in outcome.seconds_to_page.values() for outcome in outcomes)
    print(f"\n{len(outcomes)} jobs; {missed} hangs never paged. False pages at the first setting:")
    for kind in sorted({pause.kind for pause in false}):
        lengths = [pause.seconds for pause in false if pause.kind == kind]
        working = sum(bool(pause.sign) for pause in false if pause.kind == kind)
        print(
            f"  {kind}: {len(lengths)}, of {min(lengths):.0f} to {max(lengths):.0f} s; {working} with work to see"
        )


if __name__ == "__main__":
    main()
