"""What the sidecars of a job tell does not depend on a restart of the monitor that advises them."""

import math
from random import Random

import pytest

from benchmarks.accuracy.daemons import Agent, Monitor
from benchmarks.accuracy.simulated_job import Fault, Job, run_job
from heartbeat.core.fleet.advice import advice_for
from heartbeat.core.progress.judge import JudgeSettings

UNTIL, TICKS, ADVICE_HOLDS = 40, 4, 6.0


class Sidecar:
    def __init__(self, number, ranks):
        self.agent, self.own = Agent(f"node{number}:1", JudgeSettings(), 0.0), Monitor(0.0, whole_fleet=False)
        self.ranks, self.shown = ranks, []

    def poll(self, now):
        self.agent.poll([rank.observe(now) for rank in self.ranks], now)
        self.own.hear(self.agent.name, self.agent.reply(), now)
        self.own.step(now)
        self.shown.append(self.own.verdicts.groups["train"])

    def answer(self, monitor, now):
        monitor.hear(self.agent.name, self.agent.reply(), now)
        advice = advice_for(monitor.watched(self.agent.name), monitor.core.roster.groups)
        self.own.membership.advisers.take("monitor", advice, now + ADVICE_HOLDS)
        self.own.core.roster.reconsider()


@pytest.mark.parametrize("down", [range(8, 23), range(14, 16), range(14, 26), range(24, 32)], ids=str)
@pytest.mark.parametrize("kind", ["hang", "freeze", "kill"])
@pytest.mark.parametrize("faulty", [0, 3])
def test_a_trouble_is_one_incident_with_no_moment_of_all_well(down, kind, faulty):
    ranks = run_job(Job(step=0.5, resets=False, faults=[Fault(kind, faulty, at=9.0)]), Random(0), UNTIL)
    sidecars, monitor = [Sidecar(0, ranks[:2]), Sidecar(1, ranks[2:])], Monitor(0.0, whole_fleet=True)
    for tick in range(TICKS, UNTIL * TICKS):
        now = tick / TICKS
        if now == down.stop:
            monitor.restart(now, [sidecar.agent.name for sidecar in sidecars])
        for number, sidecar in enumerate(sidecars):
            if tick % TICKS == 2 * number and math.floor(now) not in down:
                sidecar.answer(monitor, now)
                monitor.step(now)
            sidecar.poll(now)
    for sidecar in sidecars:
        failing = [group.failing for group in sidecar.shown]
        assert failing == sorted(failing)
        assert {name for group in sidecar.shown for name in group.culprits} == {f"rank-{faulty}"}
        assert len(sidecar.own.incidents) == 1
