"""Which failures of independent workers share an incident does not depend on whose agent is heard first."""

from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.daemons import Agent, Monitor
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.observation import Ending, Observation, Position
from heartbeat.core.progress.judge import JudgeSettings

CALLS, ADAPTER = Coverage.CALLS, Coverage.ADAPTER
# No two of these are about 15 s or a minute apart, where either answer is right.
TIMES = [20, 29, 47, 71, 120]
FATES = st.tuples(
    st.sampled_from(["dies", "fails", "fails for good"]),
    st.sampled_from([CALLS, ADAPTER]),
    st.lists(st.sampled_from(TIMES), min_size=1, max_size=3, unique=True).map(sorted),
)


def observe(name, kind, coverage, times, now):
    """A worker that dies is back after 2 s, and one that fails is well again after 5 s."""
    past = [time for time in times if time <= now]
    is_dead = kind == "dies" and bool(past) and now < past[-1] + 2
    fails = kind != "dies" and bool(past) and (kind == "fails for good" or now < past[-1] + 5)
    life = len(past) - is_dead if kind == "dies" else 0
    began, moved = past[life - 1] + 2 if life else 0, past[-1] if is_dead else now
    return Observation(
        incarnation=f"{name}.{life}",
        name=name,
        coverage=coverage,
        started_at=began,
        progress_at=moved,
        position=Position(4 * (moved - began)),
        ending=Ending(moved, False, "killed by SIGKILL", 9) if is_dead else None,
        failure="its database is gone" * fails,
    )


def incidents(fates, order, restart_at=None):
    """The culprits of each. `order` arranges the hosts for each round of pings, and the monitor steps after each."""
    monitor = Monitor(0.0, whole_fleet=True)
    agents = [Agent(f"host{host}:1", JudgeSettings(), 0.0) for host in range(len(fates))]
    for now in (half / 2 for half in range(1, 2 * (max(TIMES) + 10))):
        if now == restart_at:
            monitor.restart(now, [agent.name for agent in agents])
        for turn, host in enumerate(order(list(range(len(fates))))):
            agents[host].poll([observe("abcd"[host], *fates[host], int(now))], now)
            monitor.hear(agents[host].name, agents[host].reply(), now + 0.06 * turn)
            monitor.step(now + 0.06 * turn)
        monitor.step(now + 0.4)
    return sorted("".join(sorted(incident.culprits)) for incident in monitor.incidents.values())


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("fates", "expected"),
    [
        ([("dies", CALLS, [20]), ("dies", CALLS, [29])], ["ab"]),
        ([("dies", CALLS, [20, 29]), ("dies", CALLS, [29])], ["ab"]),
        ([("dies", CALLS, [20, 47]), ("dies", CALLS, [47])], ["a", "b"]),
        ([("fails", ADAPTER, [20, 71]), ("dies", ADAPTER, [71])], ["ab"]),
        ([("fails", ADAPTER, [20]), ("dies", ADAPTER, [120])], ["a", "b"]),
        ([("dies", ADAPTER, [20]), ("dies", ADAPTER, [47]), ("dies", CALLS, [47])], ["ab", "c"]),
    ],
)
def test_an_incident_that_has_just_ended_is_shared_as_an_open_one_is(fates, expected, order):
    assert incidents(fates, order) == expected


@settings(max_examples=40)
@given(st.lists(FATES, min_size=2, max_size=4), st.integers(), st.integers(5, 125))
@example([("fails", ADAPTER, [20]), ("fails", ADAPTER, [71])], 0, 50)
@pytest.mark.slow
def test_neither_the_order_of_the_agents_nor_a_restart_changes_who_shares_an_incident(fates, seed, at):
    random = Random(seed)
    assert incidents(fates, lambda hosts: random.sample(hosts, len(hosts)), at) == incidents(fates, list)
