"""What is told of independent workers depends on neither the order of their agents nor a restart of the monitor."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.daemons import Agent, Monitor
from heartbeat.core.model.observation import Ending, Observation, Position
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.progress.judge import JudgeSettings

UNTIL = 230
# Troubles that begin about 15 s apart may or may not share an incident, so these are either closer or further.
FATES = st.tuples(
    st.sampled_from(
        ["well", "hangs", "fails", "is killed", "is terminated", "is replaced", "is lost", "finishes"]
    ),
    st.sampled_from([20, 21, 80]),
)
ENDINGS = {
    "is killed": (False, "killed by SIGKILL", 9),
    "is replaced": (False, "killed by SIGKILL", 9),
    "is terminated": (False, "killed by SIGTERM", 15),
    "finishes": (True, "exit code 0", 0),
}


def worker(name, began, moved, **more):
    beats = Position(4 * (moved - began))
    return Observation(
        incarnation=name, name=name, started_at=began, progress_at=moved, position=beats, **more
    )


def workers_of(host, fate, at, now):
    name = f"web-{'bcd'[host]}"
    if now < at or fate in ("well", "is lost"):
        return [worker(name, 0, now)]
    if fate == "fails":
        return [worker(name, 0, now, failure="its database is gone")]
    stopped = worker(name, 0, at, ending=Ending(at, *ENDINGS[fate]) if fate in ENDINGS else None)
    newcomer = worker(f"web-{'xzq'[host]}", at + 30, now)
    return [stopped, newcomer] if fate == "is replaced" and now >= at + 30 else [stopped]


def outcome(fates, min_up, down, random):
    monitor = Monitor(0.0, whole_fleet=True, tuning_of=lambda group: Tuning(min_up=min_up))
    agents = [Agent(f"host{host}:1", JudgeSettings(), 0.0) for host in range(len(fates))]
    for now in (half / 2 for half in range(1, 2 * UNTIL)):
        if down and now == down.stop:
            monitor.restart(now, [agent.name for agent in agents])
        for host in random.sample(range(len(fates)), len(fates)):
            agent, (fate, at) = agents[host], fates[host]
            agent.poll(workers_of(host, fate, at, int(now)), now)
            if int(now) in down:
                continue
            if fate == "is lost" and now >= at:
                monitor.miss(agent.name, State.UNREACHABLE, at, now)
            else:
                monitor.hear(agent.name, agent.reply(), now)
        if int(now) not in down:
            monitor.step(now)
    group = monitor.verdicts.groups["default"]
    incidents = sorted((sorted(one.culprits), one.ended is None) for one in monitor.incidents.values())
    return group.state, group.culprits, group.confirmed, sorted(monitor.verdicts.members), incidents


@settings(max_examples=40)
@given(
    st.lists(FATES, min_size=2, max_size=2),
    st.sampled_from([None, MinUp(count=2), MinUp(percent=80)]),
    st.integers(5, 200),
    st.integers(),
)
@pytest.mark.slow
def test_a_pools_trouble_is_told_alike_whatever_befalls_the_monitor(fates, min_up, at, seed):
    fates = [*fates, ("well", 0)]
    disturbed = outcome(fates, min_up, range(at, at + 2), Random(seed))
    assert disturbed == outcome(fates, min_up, range(0), Random(0))
