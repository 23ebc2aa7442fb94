"""The account of lost time, on simulated time. What each fault costs is known from the script."""

import math
from itertools import pairwise

import pytest
from msgspec.structs import replace
from pytest import approx

from benchmarks.accuracy.simulated_job import Fault
from heartbeat.core.model.lost_time import CAUSES, cost
from heartbeat.core.model.observation import Position
from heartbeat.monitor.history.stretches import RUNNING, Stretch, Tally
from tests.core.world import RETENTION, World, report
from tests.monitor.scripted_day import day, life

HOUR = 3600.0


def losses(row):
    return {cause: seconds for cause, seconds in row.lost_seconds.items() if seconds}


def step_at(ranks, now):
    return max(rank.observe(now).step for rank in ranks)


def run(until, *lives, **options):
    monitor, _ = day(until, *lives, **options)
    return monitor.lost_time(0.0, until)["train"], monitor


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_scripted_day_is_right_within_2_percent_across_restarts_of_the_monitor():
    first = life(
        0.0,
        9 * HOUR,
        [
            Fault("hang", 2, at=1 * HOUR, lasts=600),
            Fault("slow", 3, at=3 * HOUR, lasts=2 * HOUR, factor=2),
            Fault("hang", 0, at=4 * HOUR, lasts=300),  # Within the straggler's time.
            Fault("freeze", 3, at=7 * HOUR, lasts=900),
            Fault("kill", 2, at=8 * HOUR),
        ],
        saves_every=500,
    )
    reached = step_at(first, 8 * HOUR)
    # It hangs until it is killed, and then the next start counts its steps from 0 again.
    faults = [Fault("hang", 1, at=15 * HOUR), Fault("kill", 1, at=15.5 * HOUR)]
    second = life(8 * HOUR + 600, 16 * HOUR, faults, 240, reached - reached % 500, saves_every=500)
    reached_again = step_at(second, 15.5 * HOUR)
    third = life(15.5 * HOUR + 120, 24 * HOUR, [Fault("hang", 3, at=20 * HOUR, lasts=1200)], 180)
    down = [
        (1 * HOUR + 200, 1 * HOUR + 400),  # Within a hang, which is known to have gone on.
        (3.5 * HOUR, 3.5 * HOUR + 30),
        (6 * HOUR, 6 * HOUR + 900),
        (8 * HOUR + 300, 8 * HOUR + 700),  # The job is started again meanwhile.
        (15.5 * HOUR + 400, 15.5 * HOUR + 430),  # While steps are taken again.
    ]
    cut = {0: (22 * HOUR, 22 * HOUR + 600), 1: (22 * HOUR, 23 * HOUR)}
    monitor, counters = day(24 * HOUR, first, second, third, down=down, cut=cut, tick=2.5)

    row = monitor.lost_time(0.0, 24 * HOUR)["train"]
    redone, redone_again = 5.0 * (reached % 500), 5.0 * (reached_again % 500)
    straggler = (2 * HOUR - 300 - 30) / 2
    expected = {
        "hang": 600 + 300 + 900 + 1800 + 1200,
        "crash": 600 + 240 + 120 + 180,
        "redone": redone + redone_again - 30,
        "straggler": straggler,
        "unseen": 30 + 900 + 30 + 600,
    }
    assert min(redone, redone_again) > 300
    assert losses(row) == approx(expected, rel=0.02)
    assert row.productive_seconds == approx(24 * HOUR - 60 - sum(expected.values()), rel=0.002)
    assert [(host.host, cost(host.lost_seconds), host.failures) for host in row.hosts] == [
        ("node2", approx(600 + straggler + 900 + 840 + redone + 1200, rel=0.02), 5),
        ("node1", approx(300 + 1800 + 300 + redone_again - 30, rel=0.02), 2),
    ]
    assert counters[-1] == approx(row.lost_seconds, rel=0.01)
    assert all(after[cause] >= before[cause] for before, after in pairwise(counters) for cause in CAUSES)
    evening = monitor.lost_time(20 * HOUR + 600, 21 * HOUR)["train"]
    assert losses(evening) == {"hang": approx(600, rel=0.02)}


@pytest.mark.parametrize(
    ("from_step", "saves_every", "again"),
    [(50, 50, 30), (0, 50, 30), (25, 50, 55), (0, 0, 80), (80, 0, 0)],
    ids=["resumes", "resumes and counts anew", "from an older checkpoint", "starts over", "loses no step"],
)
def test_a_crash_costs_the_restart_and_the_steps_since_the_checkpoint(from_step, saves_every, again):
    first = life(0.0, 100, [Fault("kill", 3, at=86)], 5, saves_every=saves_every, step=1.0)
    row, _ = run(220, first, life(106, 220, [], 20, from_step, step=1.0), tick=1.0)
    assert (row.lost_seconds["crash"], row.lost_seconds["redone"]) == approx((40, again), abs=2)
    assert [(host.host, host.failures) for host in row.hosts] == [("node2", 1)]


def test_two_blocks_are_one_incident_as_long_as_both():
    blocks = [Fault("hang", 1, at=40, lasts=10), Fault("hang", 1, at=95, lasts=10)]
    row, monitor = run(140, life(0.0, 140, blocks, 5, step=0.2), tick=0.5, stall_timeout=5)
    (incident,) = monitor.incidents.values()
    assert (incident.spells, incident.last_seen) == (2, None)
    assert (incident.lasted(140), row.lost_seconds["hang"]) == approx((20, 20), abs=1.5)


def test_a_hang_that_ends_while_the_monitor_is_down_counts_for_as_long_as_it_was_seen():
    ranks = life(0.0, 200, [Fault("hang", 1, at=40, lasts=60)], 5, step=0.5)
    row, monitor = run(200, ranks, down=[(70, 170)])
    assert losses(row) == approx({"hang": 30, "unseen": 100}, abs=2)
    (incident,) = monitor.incidents.values()
    assert (incident.last_seen, incident.lasted(200)) == approx((70, 30), abs=2)


def test_a_job_that_worked_between_two_hangs_while_the_monitor_was_down_is_not_charged_for_that():
    hangs = [Fault("hang", 1, at=40, lasts=50), Fault("hang", 1, at=150, lasts=60)]
    row, _ = run(230, life(0.0, 230, hangs, 5, step=0.5), down=[(70, 180)], stall_timeout=5)
    assert losses(row) == approx({"hang": 30 + 60, "unseen": 80}, abs=2)


def test_a_rank_with_long_steps_is_no_straggler_after_a_hang_in_its_loader():
    row, monitor = run(500, life(0.0, 500, [Fault("hang", 2, at=200, lasts=200)], 5), tick=2.5)
    assert (list(losses(row)), len(monitor.incidents)) == (["hang"], 1)


def test_two_stragglers_are_two_incidents_and_each_costs_its_own_host():
    slow = [Fault("slow", 0, at=30, lasts=100), Fault("slow", 3, at=280, lasts=100, factor=2)]
    row, monitor = run(420, life(0.0, 420, slow, 5, step=0.5))
    assert [(one.culprits, one.ended is None) for one in monitor.incidents.values()] == [
        (("rank-0",), False),
        (("rank-3",), False),
    ]
    costs = [(host.host, host.lost_seconds["straggler"]) for host in row.hosts]
    assert costs == [("node1", approx(100 * 2 / 3, rel=0.06)), ("node2", approx(100 / 2, rel=0.06))]


def test_a_lost_agent_costs_nothing_while_the_job_goes_on_and_a_lost_host_is_a_crash():
    row, _ = run(100, life(0.0, 100, [], 5, step=0.5), cut={1: (30, 80)})
    assert (losses(row), row.productive_share) == ({}, 1.0)

    first = life(0.0, 100, [Fault("freeze", 2, at=30), Fault("freeze", 3, at=30)], 5, step=0.5)
    # The host is heard again once its agent has seen the new start.
    row, _ = run(120, first, life(80, 120, [], 10, from_step=50, step=0.5), cut={1: (30, 81)})
    assert losses(row) == approx({"crash": 60}, abs=2)
    assert [(host.host, host.failures) for host in row.hosts] == [("node2", 1)]

    ranks = life(0.0, 100, [Fault("kill", 0, at=70)], 5, step=0.5)
    row, _ = run(100, ranks, cut={1: (30, 100)})
    assert losses(row) == approx({"crash": 30}, abs=3)


def test_the_time_between_two_runs_is_not_counted():
    row, _ = run(160, life(0.0, 45, [], 5, finishes=True, step=0.5), life(100, 160, [], 10, step=0.5))
    assert (losses(row), row.productive_seconds) == ({}, approx(40 + 50, abs=3))


def test_a_hung_job_that_is_cancelled_and_submitted_again_pays_for_the_restart():
    first = life(0.0, 100, [Fault("hang", 1, at=45)], 5, finishes=True, step=0.5)
    row, _ = run(200, first, life(130, 200, [], 10, from_step=60, step=0.5))
    assert losses(row) == approx({"hang": 55, "crash": 40, "redone": 10}, abs=2)
    row, _ = run(200, first, life(130, 200, [], 10, step=0.5))
    assert losses(row) == approx({"hang": 55}, abs=2)


def spend(world, seconds):
    for _ in range(seconds):
        world.wait(1)


def lost_by(world):
    return losses(world.monitor.lost_time(0.0, world.now)["default"])


def test_a_worker_of_a_pool_costs_its_share_until_another_takes_its_place():
    world, well = World(), [report(f"w{n}") for n in range(3)]
    world.hear("a:1", *well, report("w3"))
    spend(world, 5)
    world.hear("a:1", *well, report("w3", "unhealthy"))
    spend(world, 20)
    world.hear("a:1", *well, report("w3", "crashed"))
    spend(world, 40)
    world.hear("a:1", *well, report("w3", "crashed", state_age=40.0), report("w4"))
    spend(world, 50)
    assert lost_by(world) == approx({"unhealthy": 20 / 4, "crash": 40 / 4}, abs=0.5)


@pytest.mark.parametrize(("step", "counted"), [(2, False), (92, True)])
def test_a_job_that_comes_back_after_it_left_the_list_is_known_by_its_steps(step, counted):
    world = World()
    world.hear("a:1", report(step=100, position=Position(100), age=100.0))
    spend(world, 5)
    world.hear("a:1", report("w", "crashed", step=100, position=Position(100), age=100.0))
    spend(world, 4 * RETENTION)
    again = report("w", incarnation="2", step=step, position=Position(2), steps_per_second=1.0, age=2.0)
    world.hear("a:1", again)
    spend(world, 5)
    world.hear("a:1", replace(again, step=step + 10, position=Position(12), age=12.0))
    spend(world, 6)
    assert lost_by(world)["crash"] == approx(4 * RETENTION if counted else RETENTION, abs=3)
    assert ("redone" in lost_by(world)) == counted
    (incident,) = world.incidents
    assert incident.last_seen == incident.ended


def test_a_pause_of_the_monitor_is_unseen_and_in_no_share():
    world = World()
    world.hear("a:1", report(age=1.0))
    spend(world, 10)
    world.wait(500)
    spend(world, 10)
    row = world.monitor.lost_time(0.0, world.now)["default"]
    assert (losses(row), row.productive_share) == (approx({"unseen": 500}, abs=1), 1.0)


def test_the_counter_stays_right_through_more_failures_than_it_keeps_in_hand():
    world = World()
    for state in ("healthy", "unhealthy") * 100:
        world.hear("a:1", report("w", state))
        spend(world, 3)
    ((_, counter),) = world.monitor.ledger.totals(world.now)
    assert (counter["unhealthy"], lost_by(world)["unhealthy"]) == approx((300, 300), abs=1)


def test_no_moment_is_counted_twice():
    stretches = [
        Stretch("g", "", RUNNING, 0),
        Stretch("g", "", "straggler", 10, 50, 0.5, ("a",)),
        Stretch("g", "", "hang", 20, 30, 1.0, ("b", "c")),
        Stretch("g", "", "redone", 40, 60, 1.0, ()),
    ]
    tally = Tally(stretches, -math.inf, 100)
    row = tally.result("g")
    assert (losses(row), row.productive_seconds) == ({"hang": 10, "straggler": 15, "redone": 15}, 60)
    assert [(one.host, cost(one.lost_seconds)) for one in row.hosts] == [
        ("", 15),
        ("a", 15),
        ("b", 5),
        ("c", 5),
    ]
    assert tally.timeline(0, 100, 4)[0] == {RUNNING: 15, "straggler": 5, "hang": 5}
