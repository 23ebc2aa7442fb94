"""The one model of a synchronous training job on simulated time: what each rank's record would say at any moment.

A `Job` describes it, a `Run` takes its steps, and each `Rank` remembers all that it wrote. Every rank has a clock of
its own. A rank that hangs or dies takes an infinite time, and so does each rank that then waits for it.

The counts follow heartbeat/worker and the torch adapter: a mark for each phase entered or left, channels with the
operations entered and completed, and compute and wait time published for whole steps. simulated_cluster.py puts
agents and a monitor around the ranks.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from benchmarks.accuracy.simulated_mesh import Call, Group, Program
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import (
    Activity,
    Checkpoint,
    Ending,
    Nonfinite,
    Observation,
    PhaseTotals,
    Position,
)
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import DEVICE, Waits

# The phases that a job shows, by how it is instrumented.
STYLES = {
    "attach": {"data", "backward"},  # track() and attach(), which also counts the collectives.
    "phases": {"data", "forward", "backward"},  # By hand: the wait is hidden inside backward.
    "track": {"data"},
    "beat": set(),  # One beat() at the end of each step.
    "collectives": set(),  # That beat(), and counts of the collectives with no times, as NCCL gives them.
}
_COUNTING = ("attach", "collectives")
SHARES = {"data": 0.1, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}
_RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
_TIMED_OUT = "RuntimeError: Timed out waiting for recv operation to complete"


@dataclass
class Fault:
    """It strikes the first time that the rank is in `where` after `at`, or at `at` itself if it comes from outside."""

    # hang, freeze, kill, raise, exit, slow, nan, absent, or stray: it calls a barrier that no other rank calls.
    kind: str
    rank: int
    at: float = 0.0
    where: str | int = "data"  # A part of the step, or the number of the call that it is about to make.
    lasts: float = math.inf
    factor: float = 3.0
    struck_at: float | None = None


@dataclass
class Job:
    ranks: int = 4
    style: str = "attach"
    step: float = 0.2
    noise: float = 0.1  # The sigma of a log-normal factor on each part of a step.
    tail: float = 0.0  # The chance that a fetch takes a Pareto-distributed number of steps longer.
    buffers: bool = False  # DDP broadcasts buffers before each forward.
    lockstep: bool = True
    meets: bool = True  # False: a launcher made them ranks, but they run no collectives.
    tensor: int = 1  # How many ranks share each layer.
    stages: int = 1  # Of a pipeline. Stage s has s + 1 times the fetches, so stages count differently.
    ahead: int = 0  # How many calls a rank enqueues beyond an unfinished one, as on a GPU.
    latency: float = 0.002  # How long an operation takes once all its members have come.
    stagger: float = 0.5  # The ranks' processes appear within so many seconds.
    start_up: float = 0.0  # From then until the first step begins.
    from_step: int = 0  # The step that it has resumed from, if it numbers its steps on from there.
    saves_every: int = 0  # After so many steps, rank 0 reports a checkpoint, which takes no time.
    finishes_at: float = math.inf
    checkpoint_at: float = math.inf  # Rank 0 saves one then...
    checkpoint_every: float = math.inf
    checkpoint_lasts: float = 20.0
    checkpoint_timeout: float | None = 60.0
    launcher_kills: float = math.inf  # How long after a death it ends the other ranks.
    resets: bool = True  # A rank that waits for a dead peer dies too, as on gloo.
    gives_up: float = math.inf  # The collective timeout.
    exit_status: bool = True  # The agent can learn the signal that ended a process.
    faults: list[Fault] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.ranks % (self.tensor * self.stages):
            raise ValueError(f"{self.ranks} ranks do not fill {self.stages} stages of {self.tensor} shards")

    def program(self, rank: int) -> Program:
        return Program(rank, self.ranks, self.tensor, self.stages, self.buffers)


class _Record(Struct, gc=False):
    """What a rank had written at one moment."""

    progress_at: float | None
    phase: tuple[str, float, float | None] | None
    totals: dict[str, PhaseTotals]
    position: Position
    split: tuple[float, float]  # Seconds of computing, and of waiting.
    exchanged_at: float | None
    completed: int
    call: Call | None
    nonfinite: Nonfinite | None
    checkpoint: Checkpoint | None


class Rank:
    def __init__(self, job: Job, number: int, start: float) -> None:
        self.number, self.now, self.started_at = number, start, start
        self.program = job.program(number)
        self.frozen = (math.inf, math.inf)
        self.ending: Ending | None = None
        self.blocked_at: float | None = None  # When it entered a call that will never end.
        self.faults = [fault for fault in job.faults if fault.rank == number]
        self.nonfinite: Nonfinite | None = None
        self.beats = 0
        self.completed = 0  # Calls.
        self.longest_fetch = 0.0  # Of those that no fault made long.
        self._job = job
        self._identity = {
            "incarnation": f"{number}@{start}",
            "name": f"rank-{number}",
            "group": "train",
            "pid": 100 + number,
            "started_at": start,
            "rank": number,
            "world_size": job.ranks,
            "lockstep": job.lockstep,
        }
        self._phase: tuple[str, float, float | None] | None = None
        self._progress_at: float | None = None
        self._totals: dict[str, PhaseTotals] = {}
        self._marks = self._marks_at_step = 0
        self._marks_per_step = -1
        self._exchanged_at: float | None = None
        self._call: Call | None = None  # The one that it is in.
        self._checkpoint: Checkpoint | None = None
        self._waited = 0.0
        self._split = (0.0, 0.0)
        self._times: list[float] = []
        self._records: list[_Record] = []
        self._cached: tuple[int, Observation] | None = None
        self._write()
        for fault in self.faults:
            if fault.kind in ("freeze", "kill"):
                self.frozen, fault.struck_at = (fault.at, fault.at + fault.lasts), fault.at
            if fault.kind == "kill":
                self.die(fault.at, signal=9)
        self.spend(job.start_up)

    def finish(self, at: float) -> None:
        if not self.ending or self.ending.at > at:
            self.ending = Ending(at, True, "exit code 0")

    def die(self, at: float, signal: int = 0, error: str = "") -> None:
        if self.ending and self.ending.at <= at:
            return
        if error:
            self.ending = Ending(at, False, error, raised=True, lost_peer=error in (_RESET, _TIMED_OUT))
        elif self._job.exit_status:
            self.ending = Ending(at, False, f"killed by {'SIGKILL' if signal == 9 else 'SIGTERM'}", signal)
        else:
            self.ending = Ending(at, False, "died without a word")

    def spend(self, seconds: float) -> None:
        stopped, continued = self.frozen
        if self.now <= stopped < self.now + seconds:
            seconds += continued - stopped
        self.now += seconds

    def work(self, part: str | int, seconds: float) -> None:
        """Spend that time there, unless a fault strikes."""
        for fault in self.faults:
            if self.now < fault.at or self.now == math.inf:
                continue
            if fault.kind == "slow" and self.now < fault.at + fault.lasts:
                seconds *= fault.factor
                fault.struck_at = fault.at
            elif fault.struck_at is None and fault.where == part:
                fault.struck_at = self.now
                if fault.kind == "nan":
                    self.nonfinite = Nonfinite("loss", self.beats, math.nan)
                    continue
                if fault.kind == "raise":
                    self.die(self.now, error="ValueError: bad batch")
                elif fault.kind == "exit":
                    self.finish(self.now)
                elif fault.kind == "stray":
                    self.wait(self.program.barrier, math.inf)
                seconds += fault.lasts
        self.spend(seconds)

    def enter(self, phase: str, timeout: float | None = None) -> None:
        if phase in STYLES[self._job.style] or phase == "checkpoint":
            self._phase = (phase, self.now, timeout)
            self._mark(progress=self._progress_at is not None)

    def leave(self, phase: str) -> None:
        if self._phase and self._phase[0] == phase and self.now < math.inf:
            before = self._totals.get(phase) or PhaseTotals(0, 0.0)
            totals = PhaseTotals(before.completed + 1, before.seconds + self.now - self._phase[1])
            self._totals, self._phase = {**self._totals, phase: totals}, None
            self._mark(progress=True)

    def wait(self, call: Call, until: float) -> None:
        if self.now == math.inf:
            return
        self._call, self._exchanged_at = call, self.now
        self._write()
        self._waited += until - self.now
        if until == math.inf:
            self.blocked_at = self.now
        else:
            self._call, self.completed = None, self.completed + 1
        self.now = self._exchanged_at = until
        self._write()

    def beat(self) -> None:
        job = self._job
        if self.beats and self._marks:
            marks = self._marks - self._marks_at_step
            self._marks_per_step = marks if self._marks_per_step < 0 else min(marks, self._marks_per_step)
        if job.style == "attach":
            self._split = (self.now - self.started_at - job.start_up - self._waited, self._waited)
        self._marks_at_step = self._marks
        self.beats += 1
        if self.number == 0 and job.saves_every and (job.from_step + self.beats) % job.saves_every == 0:
            self._checkpoint = Checkpoint(self.now, job.from_step + self.beats)
        self._progress_at = self.now
        self._write()

    def skip(self, steps: int) -> None:
        """Take so many ordinary steps at one go. Only the end of the last is written."""
        if STYLES[self._job.style]:
            raise ValueError("only a job without phases can skip steps")
        self.now += steps * self._job.step
        self.beats += steps - 1
        self.completed += steps * len(self.program.calls)
        self.beat()

    def stacks(self, now: float) -> Sighting:
        """What they show of a rank that stands still."""
        call = self._records[self._index(now)].call
        return Sighting(doing=Doing.WAITING, call=call.operation) if call else Sighting(doing=Doing.STILL)

    def observe(self, now: float) -> Observation:
        ending = self.ending if self.ending and self.ending.at <= now else None
        index = self._index(ending.at if ending else now)
        if self._cached is None or self._cached[0] != index:
            self._cached = (index, self._read(self._records[index]))
        seen = self._cached[1]
        if ending and ending.raised:
            # The exception has closed every phase on its way out.
            return replace(seen, ending=ending, activities=(), progress_at=ending.at)
        if ending:
            return replace(seen, ending=ending)
        return replace(seen, stopped=True) if self.frozen[0] <= now < self.frozen[1] else seen

    def _index(self, now: float) -> int:
        return bisect_right(self._times, now) - 1

    def _read(self, record: _Record) -> Observation:
        job, phase, beats = self._job, record.phase, record.position.beats
        counts = job.style in _COUNTING and job.meets
        return Observation(
            **self._identity,
            progress_at=record.progress_at,
            step=job.from_step + beats if beats else None,
            position=record.position,
            activities=(Activity(*phase, long=phase[0] == "checkpoint"),) if phase else (),
            phases=record.totals,
            compute_seconds=record.split[0],
            wait_seconds=record.split[1],
            nonfinite=record.nonfinite,
            checkpoint=record.checkpoint,
            waits=self._waits(record) if counts and job.lockstep else None,
            exchanged_at=record.exchanged_at if counts and job.style == "attach" else None,
        )

    def _waits(self, record: _Record) -> Waits:
        unfinished = [record.call, *self._enqueued(record)] if record.call else []
        blocked = DEVICE if record.call and self._job.ahead else ""
        return Waits(self.program.channels(record.completed, unfinished), blocked)

    def _enqueued(self, record: _Record) -> list[Call]:
        """The calls that it has made beyond the one that it is in. It gets no further than to a hang of its own."""
        first, calls = record.completed + (record.call != self.program.barrier), []
        for number in range(first, first + self._job.ahead):
            kinds = {
                fault.kind for fault in self.faults if fault.where == number and number > record.completed
            }
            if "hang" in kinds:
                break
            if "stray" in kinds:
                calls.append(self.program.barrier)
            calls.append(self.program.call(number))
        return calls[: self._job.ahead]

    def _mark(self, progress: bool) -> None:
        self._marks += 1
        if progress:
            self._progress_at = self.now
        self._write()

    def _write(self) -> None:
        if self.now < math.inf:
            position = Position(
                self.beats, self._marks, self._marks - self._marks_at_step, self._marks_per_step
            )
            progress = (self._progress_at, self._phase, self._totals, position, self._split)
            calls = (self._exchanged_at, self.completed, self._call)
            self._times.append(self.now)
            self._records.append(_Record(*progress, *calls, self.nonfinite, self._checkpoint))


class Run:
    """One start of a job. Its ranks can be observed up to the time that their steps have reached."""

    def __init__(self, job: Job, random: Random, start: float = 0.0) -> None:
        self._job, self._random = job, random
        absent = {fault.rank for fault in job.faults if fault.kind == "absent"}
        self.ranks = [
            Rank(job, number, start + random.uniform(0, job.stagger))
            for number in range(job.ranks)
            if number not in absent
        ]

    def skip(self, steps: int) -> None:
        for rank in self.ranks:
            rank.skip(steps)

    def go_on(self, until: float) -> None:
        """Take steps until every rank has passed that time, and then settle how each one ends."""
        job, first, checkpoint_at = self._job, self.ranks[0], self._job.checkpoint_at
        if len(self.ranks) < job.ranks:
            return  # They wait to form the process group.
        while min(rank.now for rank in self.ranks) < until:
            self.step(job.step)
            if checkpoint_at <= first.now < math.inf:
                checkpoint_at += job.checkpoint_every
                first.enter("checkpoint", job.checkpoint_timeout)
                first.work("checkpoint", job.checkpoint_lasts)
                first.leave("checkpoint")
        if job.lockstep:
            self._spread_death()
        for rank in self.ranks if job.finishes_at < math.inf else ():
            rank.finish(job.finishes_at)

    def step(self, seconds: float) -> None:
        """One step, in which each rank has about so many seconds of work."""
        job, random, ranks = self._job, self._random, self.ranks

        def draw(part: str, share: float = 1.0) -> float:
            return seconds * SHARES[part] * share * random.lognormvariate(0, job.noise)

        for rank in ranks:
            for _ in range(fetches := rank.number * job.stages // job.ranks + 1):
                fetch = draw("data", 1 / fetches)
                if random.random() < job.tail:
                    fetch += seconds * random.paretovariate(1.5)
                    if rank.now < math.inf:
                        rank.longest_fetch = max(rank.longest_fetch, fetch)
                rank.enter("data")
                rank.work("data", fetch)
                rank.leave("data")
        self._take_turns(
            {rank: _compute(rank, {part: draw(part) for part in rank.program.phases}) for rank in ranks}
        )
        poisoned = job.lockstep and any(rank.nonfinite for rank in ranks)
        for rank in ranks:
            rank.work("optimizer", draw("optimizer"))
            rank.beat()
            if poisoned and not rank.nonfinite:
                rank.nonfinite = Nonfinite("loss", rank.beats, math.nan)

    def _take_turns(self, calls: dict[Rank, Iterator[Call]]) -> None:
        """Each rank goes on to its next call, and stays there until all members of that call's group have come."""
        ready, arrived = deque(calls), defaultdict[Group, dict[Rank, Call]](dict)
        while ready:
            rank = ready.popleft()
            if call := next(calls[rank], None):
                rank.work(rank.completed, 0.0)  # A fault may be waiting for this call.
                arrived[call.group][rank] = call
                if len(arrived[call.group]) == len(call.group[1]):
                    members = arrived.pop(call.group)
                    self._meet(members)
                    ready.extend(members)

    def _meet(self, members: dict[Rank, Call]) -> None:
        """An operation ends when all have come, and not while any of them is frozen."""
        job = self._job
        done = max(rank.now for rank in members) + job.latency
        for stopped, continued in sorted(rank.frozen for rank in members if rank.faults):
            if stopped <= done < continued:
                done = continued + job.latency
        for rank, call in members.items():
            rank.wait(call, done if job.lockstep and job.meets else rank.now)

    def _spread_death(self) -> None:
        job, ranks = self._job, self.ranks
        for rank in ranks:
            if rank.blocked_at is not None and job.gives_up < math.inf:
                rank.die(rank.blocked_at + job.gives_up, error=_TIMED_OUT)
        first = min(
            (rank.ending.at for rank in ranks if rank.ending and not rank.ending.clean), default=math.inf
        )
        if first == math.inf:
            return
        for rank in ranks:
            if job.resets and rank.blocked_at is not None and rank.frozen[0] > first:
                rank.die(max(rank.blocked_at, first) + self._random.uniform(0.001, 0.02), error=_RESET)
            if job.launcher_kills < math.inf:
                rank.die(first + job.launcher_kills + 0.0001 * rank.number, signal=15)


def _compute(rank: Rank, seconds: dict[str, float]) -> Iterator[Call]:
    """The forward and backward pass of one rank, which stops at each call to its peers."""
    for phase, (before, after) in rank.program.phases.items():
        rank.enter(phase)
        yield from before
        rank.work(phase, seconds[phase])
        yield from after
        rank.leave(phase)


def run_job(job: Job, random: Random, until: float, start: float = 0.0) -> list[Rank]:
    """Every rank's whole life."""
    run = Run(job, random, start)
    run.go_on(until)
    return run.ranks
