"""Short names for a simulated job that crashes and starts again, on two hosts with two ranks each."""

import math
from random import Random

from benchmarks.accuracy.simulated_cluster import Cluster, Watch
from benchmarks.accuracy.simulated_job import Job, run_job
from heartbeat.core.progress.judge import JudgeSettings

RANKS = 4


def life(start, until, faults=(), start_up=60.0, from_step=0, *, finishes=False, step=5.0, saves_every=0):
    """The ranks of one start of the job, simulated up to `until`."""
    job = Job(
        ranks=RANKS,
        step=step,
        noise=0.005,
        launcher_kills=1.0,
        stagger=0.0,
        start_up=start_up,
        from_step=from_step,
        saves_every=saves_every,
        finishes_at=until if finishes else math.inf,
        faults=list(faults),
    )
    return run_job(job, Random(start), until, start)


def day(until, *lives, tick=1.0, stall_timeout=None, **cluster):
    """Returns the monitor that has watched them, and its counter of lost time as it was each minute."""
    settings = JudgeSettings(stall_timeout=stall_timeout)
    ranks = [rank for ranks in lives for rank in ranks]
    watch, counters = Watch(Cluster(2, tick=tick, settings=settings, **cluster), ranks, RANKS, Random(0)), []
    for now in (*range(60, int(until), 60), until):
        list(watch.looks(now))
        if not any(start <= now <= end for start, end in cluster.get("down", ())):
            counters += [dict(causes) for _, causes in watch.monitor.ledger.totals(now)]
    return watch.monitor, counters
