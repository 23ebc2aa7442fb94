"""Simulated jobs that have come to a standstill, for the tests and the timings of the wait graph.

python -m benchmarks.accuracy.simulated_standstill    times the diagnosis of such jobs, at growing sizes
"""

import math
import time
from functools import lru_cache
from random import Random
from typing import NamedTuple

from benchmarks.accuracy.daemons import Agent
from benchmarks.accuracy.simulated_job import Fault, Job, Rank, Run, run_job
from heartbeat.core.diagnosis.group import diagnose
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import Channel
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses

_WARM_UP = 20  # Steps, after which the agents have learned a deadline.
_QUIET = 12.0  # It is past that deadline.
_ON_HOST = 8
_MOST_STAGES = 4
_EARLIER = 1000  # Operations on each channel, so that its counts take as many bytes as a real job's.


def mesh(data: int, tensor: int, stages: int, ahead: int = 0) -> Job:
    return Job(data * tensor * stages, "collectives", step=0.01, tensor=tensor, stages=stages, ahead=ahead)


def before_call(kind: str, job: Job, rank: int, call: int) -> Fault:
    """A fault before one of the rank's calls, which are counted from the end of the warm-up."""
    return Fault(kind, rank, where=_WARM_UP * len(job.program(rank).calls) + call)


def standstill(job: Job) -> list[Member]:
    """The ranks as their agents report them, with their stacks read, once the job's faults have stopped them all."""
    run = Run(job, Random(0))
    run.skip(_WARM_UP)
    run.go_on(math.inf)
    now = _QUIET + max(rank.blocked_at or 0.0 for rank in run.ranks)
    members = []
    for first in range(0, job.ranks, _ON_HOST):
        ranks = run.ranks[first : first + _ON_HOST]
        agent = Agent(f"node{first // _ON_HOST + 1}", JudgeSettings(), 0.0, Pauses(0.0, period=math.inf))
        seen = [rank.observe(now) for rank in ranks]
        agent.poll(seen, now, {one.incarnation: ranks[one.rank - first].stacks(now) for one in seen})
        reports = sorted(agent.reply().reports, key=lambda report: report.rank)
        members += [Member(name=one.name, host=agent.name, report=one, seen_at=0.0) for one in reports]
    return members


class Standing(NamedTuple):
    channels: tuple[Channel, ...]
    call: str  # The one that it waits in. Empty if it stands in its own code.


def one_hang(rank: int, hung: int, size: int, on_host: int) -> Standing:
    """Where `rank` stands when `hung` hangs as a step begins, in a job that is tensor parallel on each host.

    The speed benchmarks ask this of 100,000 ranks, which are too many to run. But the model's replicas meet only at the
    end of a step. So the one with the hung rank is run alone, and all the others wait in their last call.
    """
    hosts = size // on_host
    stages = next(count for count in range(_MOST_STAGES, 0, -1) if hosts % count == 0)
    replicas = hosts // stages

    def place(number: int) -> tuple[int, int]:
        """Its replica, and its rank within that."""
        stage, replica = divmod(number // on_host, replicas)
        return replica, stage * on_host + number % on_host

    program = mesh(replicas, on_host, stages).program(rank)
    (replica, within), (hung_replica, hung_within) = place(rank), place(hung)
    completed = len(program.calls) - 1
    if replica == hung_replica:
        completed = _hung_replica(hung_within, on_host, stages)[within].completed
    if rank == hung:
        return Standing(program.channels(completed, [], _EARLIER), "")
    call = program.call(completed)
    return Standing(program.channels(completed, [call], _EARLIER), call.operation)


@lru_cache(maxsize=1)
def _hung_replica(hung: int, tensor: int, stages: int) -> list[Rank]:
    job = mesh(1, tensor, stages)
    job.faults = [Fault("hang", hung, where="data")]
    return run_job(job, Random(0), math.inf)


def main() -> None:
    print("| Ranks | A hang | A stray barrier |\n|---|---|---|")
    for data in (32, 128, 512):
        cells = []
        for kind in ("hang", "stray"):
            job = mesh(data, 8, 4)
            job.faults = [before_call(kind, job, 77, 5)]
            members = standstill(job)
            began = time.process_time()
            assert diagnose(members, 0.0, whole_fleet=True).culprits == ("rank-77",)
            cells.append(f"{(time.process_time() - began) * 1e6 / len(members):.0f} µs of CPU a rank")
        print(f"| {len(members):,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
