import json
import math

import pytest
from msgspec.structs import replace

from heartbeat.core.model.observation import (
    Activity,
    Checkpoint,
    Ending,
    Nonfinite,
    Observation,
    PhaseTotals,
    Position,
    Role,
)
from heartbeat.core.progress.judge import Judge, JudgeSettings, Plateau
from heartbeat.core.progress.pace import is_detour
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.table import StopOrder, WorkerTable

TICK = 0.25


class Bench:
    """One worker and its judge, on simulated time."""

    def __init__(self, learned=None, **settings):
        self.now = 1000.0
        self.pauses = Pauses(self.now, TICK)
        self.judge = Judge(JudgeSettings(**settings), learned)
        self.seen = Observation(incarnation="a", name="w", started_at=self.now)
        self.context = {}
        self.states = set()

    def set(self, **changes):
        self.seen = replace(self.seen, **changes)
        return self.look()

    def look(self):
        self.pauses.tick(self.now)
        report = self.judge.judge(self.seen, self.now, self.pauses, **self.context)
        self.states.add(report.state)
        return report

    def wait(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            report = self.look()
        return report

    def beat(self, steps=1, **changes):
        beats = self.seen.position.beats + steps
        return self.set(progress_at=self.now, step=beats, position=Position(beats), **changes)

    def loop(self, seconds, gap=TICK, steps=1):
        for _ in range(round(seconds / gap)):
            self.wait(gap)
            report = self.beat(steps)
        return report

    def enter(self, phase, **more):
        return self.set(progress_at=self.now, activities=(Activity(phase, self.now, **more),))


def test_a_fast_loop_stalls_after_ten_seconds_and_recovers():
    bench = Bench()
    assert bench.look().state == "starting"
    assert bench.loop(1, steps=5).steps_per_second == pytest.approx(20)
    assert bench.wait(10).state == "healthy"
    report = bench.wait(2)
    assert (report.state, report.reason) == ("stalled", "no progress for 12 s (deadline 10 s)")
    assert (report.steps_per_second, report.actionable, report.declared) == (0.0, False, False)
    assert bench.loop(1).state == "healthy"
    assert bench.look().steps_per_second == pytest.approx(4)


def test_a_phase_too_short_to_be_sampled_has_its_history_in_the_totals():
    bench = Bench()
    bench.beat(50, phases={"data": PhaseTotals(50, 0.001)})
    bench.enter("data", thread=7)
    assert bench.wait(12).reason == "no progress in phase data for 12 s (deadline 10 s)"
    assert bench.judge.stuck_thread == 7


@pytest.mark.parametrize(("batches", "deadline"), [(1, 100), (3, 100), (4, 10)])
def test_a_loop_without_steps_has_the_startup_timeout_for_its_first_batches(batches, deadline):
    bench = Bench(startup_timeout=100)
    bench.set(progress_at=bench.now, phases={"data": PhaseTotals(batches, 0.001)})
    assert bench.wait(deadline - 1).state == "healthy"
    assert bench.wait(2).state == "stalled"


def test_a_phase_around_the_loop_has_its_history_in_its_advances():
    bench = Bench()
    bench.beat(50)
    bench.enter("train", advances=50)
    assert not is_detour("train", bench.seen)
    assert bench.wait(11).state == "stalled"


def test_a_new_phase_has_the_startup_timeout_unless_it_declares_one():
    bench = Bench(startup_timeout=100)
    bench.loop(5)
    bench.enter("eval")
    assert is_detour("eval", bench.seen)
    assert bench.wait(99).state == "healthy"
    assert bench.wait(2).actionable
    bench.enter("save", timeout=3)
    report = bench.wait(3.25)
    assert (report.state, report.declared, report.actionable) == ("stalled", True, True)


def test_the_phase_timeout_beats_the_stall_timeout_which_spares_the_start():
    bench = Bench(stall_timeout=2, startup_timeout=30)
    assert bench.wait(10).state == "starting"
    bench.set(activities=(Activity("load", bench.now),))
    assert bench.wait(10).state == "starting"
    bench.enter("save", timeout=20)
    assert bench.wait(19).state == "healthy"
    bench.beat(activities=())
    assert bench.wait(2.25).actionable


def test_no_progress_at_all_ends_at_the_startup_timeout():
    report = Bench(startup_timeout=30).wait(31)
    assert (report.state, report.actionable) == ("stalled", True)
    assert "start-up timeout 30 s" in report.reason


def test_a_learned_deadline_only_reports_until_the_startup_timeout():
    bench = Bench(startup_timeout=60)
    bench.loop(2)
    assert not bench.wait(59).actionable
    assert bench.wait(2).actionable


def test_a_slow_loop_gets_five_times_its_gap():
    bench = Bench()
    assert bench.loop(300, gap=30).deadline == pytest.approx(150)
    assert bench.states == {"starting", "healthy"}


def test_an_hourly_gap_is_remembered_and_a_single_one_is_forgotten():
    bench = Bench()
    bench.loop(5)
    assert bench.wait(40).state == "stalled"
    bench.beat()
    bench.now += 3600
    assert bench.loop(10).deadline == pytest.approx(80)
    restored = Bench(learned=json.loads(json.dumps(bench.judge.learned())))
    restored.loop(5)
    assert restored.wait(45).state == "healthy"
    assert restored.loop(10).deadline == pytest.approx(225, abs=2)  # It came again, so it is a habit.
    bench.now += 2.1 * 3600
    assert bench.loop(1).deadline == 10


@pytest.mark.parametrize(
    "learned", [3, {"version": 2}, {"version": 1}, {"version": 1, "gaps": {"": [[math.inf, 0, 0], "x"]}}]
)
def test_unreadable_memory_is_learned_again(learned):
    assert Bench(learned=learned).loop(2).deadline == 10


def test_an_agent_that_comes_late_goes_by_the_mean_gap():
    bench = Bench()
    bench.seen = replace(bench.seen, started_at=bench.now - 6000)
    bench.beat(100)
    assert bench.wait(70).state == "healthy"


def test_a_source_that_buffers_lengthens_the_learned_deadline():
    bench = Bench()
    bench.set(least_deadline=300)
    assert bench.loop(2).deadline == 300


def test_one_stuck_thread_shows_while_another_goes_on():
    bench = Bench()
    stuck = Activity("upload", bench.now, timeout=5, thread=2)
    for _ in range(6):
        bench.wait(1)
        report = bench.beat(activities=(Activity("work", bench.now, thread=1), stuck))
    assert (report.state, report.phase, bench.judge.stuck_thread) == ("stalled", "upload", 2)


def test_idle_is_no_stall_unless_work_is_waiting():
    bench = Bench()
    bench.enter("idle", idle=True)
    report = bench.wait(700)
    assert report.state == "idle"
    assert report.idle_share > 0.9
    bench.set(backlog=12, backlog_since=bench.now)
    assert bench.wait(9).state == "idle"
    assert bench.wait(2).reason == "idle for 11 s with a backlog of 12 (deadline 10 s)"


def test_frozen_time_is_neither_counted_nor_learned():
    bench = Bench()
    bench.loop(2)
    assert bench.set(stopped=True).state == "frozen"
    assert not bench.wait(60).actionable
    assert bench.set(stopped=False).state == "healthy"
    report = bench.loop(2)
    assert (report.deadline, report.steps_per_second) == (10, pytest.approx(4))
    assert "stalled" not in bench.states


def test_the_agents_own_pause_counts_against_nobody():
    bench = Bench()
    bench.loop(2)
    bench.now += 3600
    assert bench.look().state == "healthy"
    assert bench.loop(1).deadline == 10


def test_a_hold_bars_action_and_teaches_nothing():
    bench = Bench(startup_timeout=20)
    bench.loop(2)
    bench.context = {"held": True}
    report = bench.wait(100)
    assert (report.flags, report.actionable) == (("held",), False)
    bench.context = {}
    assert bench.loop(1).deadline == 10


def test_draining_has_time_for_a_checkpoint_and_ends_as_finished():
    bench = Bench(stall_timeout=2)
    bench.loop(2)
    bench.context = {"draining": "preempted"}
    assert bench.wait(30).state == "draining"
    assert bench.set(ending=Ending(bench.now, False, "killed by SIGTERM", 15)).state == "finished"


def test_an_ending_stands_until_a_new_incarnation():
    table, seen = WorkerTable(JudgeSettings(), 3600, 0), Observation(incarnation="a", name="w", started_at=0)

    def report_at(now, **changes):
        table.step([replace(seen, **changes)], now)
        return table.reports[0]

    assert report_at(1, failure="disk full").state == "unhealthy"
    killed = Ending(1.875, False, "killed by SIGKILL", 9)
    report = report_at(2, failure="disk full", ending=killed)
    assert (report.state, report.signal, report.state_age) == ("crashed", 9, 0.125)
    table.blanket = StopOrder("too late")
    assert report_at(3, ending=killed).state == "crashed"
    table.blanket = None
    assert report_at(4, incarnation="b", started_at=4).state == "starting"


@pytest.mark.parametrize(("phase", "state"), [("", "finished"), ("task", "crashed")])
def test_a_child_is_idle_outside_a_phase_and_may_end_there(phase, state):
    bench = Bench(stall_timeout=2)
    bench.beat(role=Role.CHILD, rank=1, lockstep=True)
    report = bench.wait(30)
    assert (report.state, report.lockstep, report.rank) == ("idle", False, None)
    if phase:
        bench.enter(phase)
        assert bench.wait(3).state == "stalled"
    assert bench.set(ending=Ending(bench.now, False, "killed by SIGTERM", 15)).state == state


@pytest.mark.parametrize(
    ("error", "signal", "state"), [("ValueError: bad", 0, "crashed"), ("KeyboardInterrupt", 2, "finished")]
)
def test_a_child_that_an_exception_took_out_of_its_phase_has_crashed(error, signal, state):
    bench = Bench()
    bench.beat(role=Role.CHILD)
    assert bench.set(ending=Ending(bench.now, False, error, signal, raised=True)).state == state


@pytest.mark.parametrize("kind", [{"role": Role.LAUNCHER}, {"expects_progress": False}])
def test_some_are_judged_on_life_alone(kind):
    bench = Bench(startup_timeout=5, stall_timeout=1)
    bench.set(**kind)
    assert bench.wait(10).state == "healthy"


@pytest.mark.parametrize("maximize", [False, True])
def test_plateau(maximize):
    bench, sign = Bench(plateau=Plateau("score", 10, maximize)), 1 if maximize else -1
    for step in range(20):
        assert bench.beat(numbers={"score": sign * step}).flags == ()
    assert bench.beat(9, numbers={"score": 0.0}).flags == ()
    assert "score has not improved since step 20" in bench.beat(numbers={"score": math.nan}).reason
    assert bench.beat(numbers={"score": sign * 100}).flags == ()


def test_nonfinite_and_stale_checkpoint_are_flags_beside_health():
    bench = Bench(checkpoint_interval=10)
    assert bench.loop(9).flags == ()
    assert bench.loop(2).flags == ("checkpoint_stale",)
    report = bench.beat(checkpoint=Checkpoint(bench.now, 44), nonfinite=Nonfinite("loss", 3, math.inf))
    assert (report.state, report.flags, report.checkpoint_step) == ("healthy", ("nonfinite",), 44)
    assert "loss became inf at step 3" in report.reason


def test_one_long_step_does_not_move_the_compute_time():
    bench, compute = Bench(), 0.0
    for step in range(12):
        compute += 8.0 if step == 9 else 0.75
        bench.wait(1)
        report = bench.beat(compute_seconds=compute, wait_seconds=0.25 * step)
    assert (report.compute_seconds, report.wait_seconds) == (0.75, 0.25)


def test_no_silence_counts_while_progress_cannot_be_seen():
    bench = Bench(stall_timeout=5, startup_timeout=8)
    bench.loop(2)
    bench.set(blind="its output is skipped")
    report = bench.wait(60)
    assert (bench.states, report.actionable) == ({"starting", "healthy"}, False)
    assert report.reason == "alive, but its progress cannot be seen: its output is skipped"
    bench.set(blind="")
    assert bench.wait(4).state == "healthy"
    assert (bench.wait(2).state, bench.look().actionable) == ("stalled", True)
    report = bench.set(failure="its record is damaged", blind="its record is damaged")
    assert (report.state, report.actionable) == ("unhealthy", False)


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (Ending(1000, False, "killed by SIGSEGV", 11), "crashed"),
        (Ending(1000, False, "killed by SIGKILL", 9), "crashed"),
        (Ending(1000, False, "exit code 1"), "crashed"),
        (Ending(1000, False, "exit code 143"), "finished"),
        (Ending(1000, False, "died without a word", unknown=True), "finished"),
    ],
)
def test_how_a_child_may_end_between_phases(ending, state):
    assert Bench().set(role=Role.CHILD, ending=ending).state == state


def test_a_worker_that_rests_is_idle_outside_phases_unless_work_waits():
    bench = Bench(startup_timeout=5)
    bench.set(rests=True)
    assert bench.wait(30).state == "idle"
    bench.set(backlog=3, backlog_since=bench.now)
    assert bench.wait(11).reason == "idle for 11 s with a backlog of 3 (deadline 10 s)"


def test_a_patient_phase_always_has_the_start_up_timeout():
    bench = Bench(startup_timeout=60, stall_timeout=5)
    bench.beat(phases={"compile": PhaseTotals(50, 1.0)})
    bench.enter("compile", patient=True)
    assert (bench.wait(59).state, bench.wait(2).state) == ("healthy", "stalled")


def test_a_gradient_that_overflows_is_flagged_only_if_it_stays_so():
    bench = Bench()
    assert (
        bench.beat(numbers={"grad_norm": math.inf}, nonfinite=Nonfinite("grad_norm", 1, math.inf)).flags == ()
    )
    assert bench.beat(numbers={"grad_norm": 2.0}).flags == ()
    assert bench.beat(98, numbers={"grad_norm": math.nan}).flags == ()
    assert "grad_norm became NaN at step 100" in bench.beat(25).reason


def test_a_loss_that_recovers_loses_its_flag_and_can_get_it_again():
    bench = Bench()
    assert bench.beat(numbers={"loss": 1.0}, nonfinite=Nonfinite("loss", 1, math.inf)).flags == ("nonfinite",)
    assert bench.beat(99).flags == ("nonfinite",)
    assert (bench.beat().flags, bench.look().nonfinite) == ((), None)
    assert "loss became NaN at step 102" in bench.beat(numbers={"loss": math.nan}).reason
    assert "loss became NaN at step 102" in bench.beat(1000).reason
