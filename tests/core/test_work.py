"""Signs of work and recurring pauses, on simulated time."""

import json

import pytest

from heartbeat.core.model.observation import Activity, PhaseTotals
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import Channel, Waits
from tests.core.test_judge import TICK, Bench

PID = 7
WRITING, COMPUTING = "it writes 5.0 MB/s", "it computes, and its stack changes"


class Watched(Bench):
    """A worker with a learned deadline of 10 s, and an agent that looks for signs of work when it is asked to."""

    def __init__(self, warm=True, **settings):
        super().__init__(**settings)
        self.readings = 0
        self.set(pid=PID)
        if warm:
            self.loop(5)
        self.states.clear()

    def pause(self, seconds, sign=""):
        for _ in range(round(seconds / TICK)):
            asked = self.judge.doubts
            self.readings += len(asked)
            self.context["sighting"] = Sighting(work={PID: sign} if PID in asked else {})
            report = self.wait(TICK)
        return report


def test_a_working_thread_stays_healthy_and_stalls_when_it_stops():
    bench = Watched()
    report = bench.pause(200, WRITING)
    assert bench.states == {"healthy"}
    assert f"but working: {WRITING}" in report.reason
    assert bench.pause(1).state == "stalled"


def test_work_that_can_be_seen_lengthens_the_deadline_only_if_it_comes_every_few_steps():
    bench = Watched()
    for _ in range(2):
        bench.pause(60, WRITING)
        assert bench.loop(10).deadline == 10
    for _ in range(2):
        bench.pause(60, WRITING)
        report = bench.beat()
    assert report.deadline == pytest.approx(120, abs=1)


def test_rare_work_within_a_learned_deadline_does_not_raise_it_further():
    bench = Watched()
    bench.loop(600)
    bench.pause(8)
    deadline = bench.loop(60).deadline
    bench.pause(deadline - 10, WRITING)
    assert bench.loop(10).deadline == deadline > 30


@pytest.mark.parametrize("warm", [True, False], ids=["in its loop", "at its start"])
def test_no_timeout_of_ours_condemns_a_worker_that_is_plainly_working(warm):
    bench = Watched(warm, startup_timeout=60.0)
    assert "but working" in bench.pause(300, WRITING).reason
    assert "stalled" not in bench.states
    assert not bench.pause(50).actionable, "the timeout counts from its last sign of work"
    assert bench.pause(20).actionable


def test_work_excuses_no_declared_deadline():
    declared = Watched(stall_timeout=12.0)
    assert (declared.pause(13, WRITING).state, declared.readings) == ("stalled", 0)


def test_a_rank_in_a_collective_is_not_even_read():
    unfinished = (Channel("0", "0-3", 8, 7),)
    for waiting in {"waits": Waits(blocked="peers")}, {"waits": Waits(unfinished)}:
        bench = Watched()
        bench.set(lockstep=True, **waiting)
        assert (bench.pause(11, COMPUTING).state, bench.readings) == ("stalled", 0)


def test_nothing_is_read_far_from_the_deadline():
    bench = Watched()
    bench.pause(4.5, COMPUTING)
    assert bench.readings == 0
    bench.pause(60)
    assert bench.readings > 0


@pytest.mark.parametrize("hung_on", [PID, PID + 1], ids=["the same event loop", "another thread"])
def test_one_task_that_works_hides_no_other_that_hangs(hung_on):
    bench = Watched()
    tasks = Activity("a", bench.now, thread=PID), Activity("b", bench.now + 1, thread=hung_on)
    bench.set(activities=tasks, phases=dict.fromkeys("ab", PhaseTotals(50, 5.0)))
    assert bench.pause(12, WRITING).state == "stalled"


@pytest.mark.parametrize("hours", [6, 24, 7 * 24])
def test_a_pause_that_recurs_is_remembered_for_as_long_as_its_period_needs(hours):
    def evaluate(bench):
        bench.loop(10)
        bench.now += hours * 3600
        bench.loop(10)
        state = bench.wait(60).state
        bench.beat()
        return state

    bench = Bench()
    assert [evaluate(bench) for _ in range(4)] == ["stalled", "stalled", "healthy", "healthy"]
    assert evaluate(Bench(learned=json.loads(json.dumps(bench.judge.learned())))) == "healthy"
    bench.now += 3 * hours * 3600
    assert bench.loop(10).deadline == 10
