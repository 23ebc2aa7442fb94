"""A verdict, its incident and its alert depend on neither the order in which agents are heard nor a restart."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.simulated_cluster import Cluster, watch
from benchmarks.accuracy.simulated_job import SHARES, Fault, Job, run_job
from tests.core.test_policy import HOOK, rules

UNTIL = 50.0
JOBS = st.builds(
    Job,
    ranks=st.sampled_from([3, 4, 6]),
    style=st.sampled_from(["attach", "phases", "beat"]),
    step=st.floats(0.3, 1),
    buffers=st.booleans(),
    launcher_kills=st.sampled_from([0.05, 2.0, float("inf")]),
    gives_up=st.sampled_from([15.0, float("inf"), float("inf")]),
    lockstep=st.sampled_from([True, True, True, False]),
)
FAULTS = st.builds(
    Fault,
    kind=st.sampled_from(["hang", "hang", "freeze", "kill", "raise", "exit", "nan"]),
    rank=st.integers(0, 2),
    at=st.floats(8, 10),
    where=st.sampled_from(list(SHARES)),
)


def outcome(looks):
    last = looks[-1]
    states = {name: verdict.state for name, verdict in last.verdicts.items()}
    incidents = [(set(one.culprits), one.ended) for one in last.incidents]
    return last.group.state, last.group.culprits, last.group.confirmed, states, incidents


@settings(max_examples=120)
@given(JOBS, FAULTS, st.integers(2, 3), st.sampled_from(["order", "monitor", "agent", "both"]), st.integers())
@pytest.mark.slow
def test_a_trouble_is_told_alike_whatever_befalls_the_daemons(job, fault, hosts, mishap, seed):
    job.faults, random = [fault], Random(seed)
    if mishap in ("agent", "both"):
        # What stands still and dies while no agent has watched it for long is not known.
        job.gives_up = float("inf")
    ranks = run_job(job, random, UNTIL)
    plain = list(watch(Cluster(hosts), ranks, job.ranks, Random(0), UNTIL))
    # Another seed moves the polls and pings against each other, and slow links reorder the agents' replies.
    cluster, at = Cluster(hosts, latency=0.2, actions=rules(HOOK)), random.uniform(2, 30)
    if mishap in ("monitor", "both"):
        cluster.down = [(at, at + random.uniform(0, 5))]
    if mishap in ("agent", "both"):
        at += random.uniform(-1, 1)
        cluster.silent, cluster.restarts = {random.randrange(hosts): (at, at + random.uniform(0, 2))}, True
    disturbed = list(watch(cluster, ranks, job.ranks, random, UNTIL))

    assert outcome(disturbed) == outcome(plain)
    failing = [look.group.failing for look in disturbed]
    assert failing == sorted(failing), "there is no moment of 'all well'"
    assert failing[-1] == (fault.kind != "nan" and (job.lockstep or fault.kind != "exit"))
    assert all(set(look.group.culprits) <= {f"rank-{fault.rank}"} for look in disturbed)
    assert [decision.verb for decision in disturbed[-1].decisions] == ["fire"] * failing[-1]
