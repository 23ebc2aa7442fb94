"""What is told of independent workers depends on neither the order of their agents nor a restart of the monitor."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.accuracy.daemons import Agent, Monitor
from heartbeat.core.fleet.episode import RELAPSE
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.observation import Ending, Observation, Position
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.progress.judge import JudgeSettings
from tests.core.test_policy import HOOK, rules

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


def recurring(kind, period, until, now):
    """A worker that fails for 2 s of each period, from the 20th second on."""
    turn, into = divmod(min(now, until) - 20, period)
    fails = turn >= 0 and into < 2 and now < until
    if kind == "flaps":
        return [worker("web", 0, now, failure="its database is gone" * fails)]
    life = max(turn + (not fails), 0)
    began, died = life and 22 + (life - 1) * period, 20 + life * period
    ending = Ending(died, *ENDINGS["is killed"]) if fails else None
    seen = worker("web", began, min(now, died) if fails else now, ending=ending, coverage=Coverage.ADAPTER)
    return [replace(seen, incarnation=f"web.{life}")]


def told_of(kind, period, until, down):
    """When the trouble is confirmed, the number of its incidents, and its alerts."""
    agent, monitor = Agent("a:1", JudgeSettings(), 0.0), Monitor(0.0, rules(HOOK), whole_fleet=True)
    confirmed = set()
    for now in (half / 2 for half in range(1, 2 * 400)):
        agent.poll(recurring(kind, period, until, int(now)), now)
        if down and now == down.stop:
            monitor.restart(now, [agent.name])
            monitor.apply_rules(now)
        if int(now) not in down:
            monitor.hear(agent.name, agent.reply(), now)
            monitor.step(now)
            monitor.apply_rules(now)
            confirmed |= {now} if monitor.verdicts.groups["default"].confirmed else set()
    return confirmed, len(monitor.incidents), [decision.verb for decision in monitor.decisions]


@settings(max_examples=40)
@given(
    st.sampled_from([("flaps", 8), ("flaps", 20), ("dies", 8), ("dies", 30), ("dies", 50)]),
    st.sampled_from([160, 1000]),
    st.integers(130, 250),
    st.integers(1, 120),
)
@pytest.mark.slow
def test_a_recurring_trouble_neither_ends_nor_begins_again_because_the_monitor_was_down(
    trouble, until, at, seconds
):
    down = range(at, at + seconds)
    confirmed, *told = told_of(*trouble, until, down)
    plainly_confirmed, *plainly_told = told_of(*trouble, until, range(0))
    assert told == plainly_told
    assert confirmed >= {now for now in plainly_confirmed if int(now) not in down}
    assert max(confirmed) <= max(plainly_confirmed) + RELAPSE
