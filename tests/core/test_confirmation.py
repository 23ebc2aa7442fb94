"""When a group is worth waking someone for, on simulated time."""

import pytest
from msgspec.structs import replace

from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.model.view import Kind
from heartbeat.core.model.waits import Channel, Waits
from tests.core.world import World, rank, report, standing_rank


def tuned(**tuning):
    return World(tuning_of=lambda group: Tuning(**tuning))


def confirmed(world, group="default"):
    return world.verdicts.groups[group].confirmed


def pool(*states, **more):
    """SIGTERM ended those that are given as `terminated`."""
    return [
        report(f"w{n}", "crashed", signal=15, age=500.0)
        if state == "terminated"
        else report(f"w{n}", state, age=500.0, **more)
        for n, state in enumerate(states)
    ]


@pytest.mark.parametrize(
    "failure",
    [
        report(state="crashed", signal=9),
        report(state="frozen"),
        report(state="unhealthy"),
        report(state="stalled", declared=True, actionable=True),
        report(state="stalled", actionable=True),
    ],
)
def test_a_failure_that_leaves_no_doubt_is_confirmed_at_once(failure):
    world = World()
    world.hear("a:1", report())
    assert not confirmed(world)
    world.hear("a:1", failure)
    assert confirmed(world)
    assert len(world.events(Kind.GROUP)) == 1


def test_a_stall_on_a_learned_deadline_is_confirmed_once_it_has_lasted():
    world = World()
    world.hear("a:1", report(state="stalled"))
    world.wait(119)
    assert world.verdicts.groups["default"].failing
    assert not confirmed(world)
    world.wait(2)
    assert confirmed(world)
    assert world.events(Kind.GROUP)[-1].reason.startswith("confirmed: w on a stuck")
    world.hear("a:1", report())
    world.hear("a:1", report(state="stalled"))
    assert not confirmed(world)


def test_short_stalls_of_different_workers_do_not_add_up():
    world = World()
    for states in ("stalled", "healthy"), ("stalled", "stalled"), ("healthy", "stalled"):
        world.hear("a:1", *pool(*states))
        world.wait(50)
        assert not confirmed(world)


def test_an_old_crash_does_not_confirm_another_workers_stall():
    world = World()
    world.hear("a:1", *pool("crashed", "stalled"))
    assert world.roster.groups["default"].confirmation.workers == {"w0"}


def test_a_lost_agent_is_confirmed_at_once_and_one_that_never_answered_after_the_start_up_timeout():
    world = World()
    world.hear("a:1", report(group="known"))
    world.miss("a:1")
    world.miss("b:1")
    world.wait(599)
    assert (confirmed(world, "known"), confirmed(world)) == (True, False)
    world.wait(2)
    assert confirmed(world)


def test_sigterm_confirms_a_job_but_not_a_pool():
    world = World()
    world.hear("a:1", *pool("terminated", "healthy"))
    world.hear("b:1", replace(rank(0, "crashed", world=2), signal=15), rank(1, world=2))
    world.wait(90)
    assert world.verdicts.groups["default"].failing
    assert (confirmed(world), confirmed(world, "job")) == (False, True)


@pytest.mark.parametrize("marks", [(9, 11), (11, 11)], ids=["a culprit", "a tie"])
def test_a_job_that_stands_still_is_confirmed_whether_or_not_anyone_is_named(marks):
    world = tuned(confirm_after=30.0, min_up=MinUp(count=1))
    world.hear("a:1", *(rank(number, "stalled", mark, world=2) for number, mark in enumerate(marks)))
    world.wait(29)
    assert not confirmed(world, "job")
    world.wait(2)
    assert confirmed(world, "job")


def test_a_proven_deadlock_is_confirmed_at_once():
    world = World()
    sides = [Waits((Channel("0", "0-1", 41, 40, call),)) for call in ("barrier", "all_reduce")]
    world.hear("a:1", *(standing_rank(number, 2, waits=waits).report for number, waits in enumerate(sides)))
    assert confirmed(world)


@pytest.mark.parametrize("min_up", [MinUp(count=3), MinUp(percent=75)])
@pytest.mark.parametrize("gone", ["crashed", "terminated", "frozen"])
def test_a_pool_with_min_up_is_confirmed_only_when_fewer_are_up(min_up, gone):
    world = tuned(min_up=min_up)
    world.hear("a:1", *pool(*["healthy"] * 4))
    world.hear("a:1", *pool(gone, "healthy", "idle", "healthy"))
    world.wait(50)
    assert not confirmed(world)
    world.hear("a:1", *pool(gone, gone, "idle", "healthy"))
    assert confirmed(world)
    assert world.verdicts.groups["default"].summary.endswith("2 up, and min-up is 3")


def test_workers_that_may_only_be_slow_count_as_up():
    world = tuned(min_up=MinUp(count=2))
    world.hear("a:1", *pool("healthy", "healthy"))
    world.hear("a:1", *pool("stalled", "healthy"))
    world.wait(100)
    assert not confirmed(world)
    world.wait(21)
    assert confirmed(world)


def test_a_count_misses_workers_that_finished_or_never_came():
    world = tuned(min_up=MinUp(count=2))
    world.hear("a:1", *pool("healthy"))
    world.wait(599)
    assert not confirmed(world)
    world.wait(2)
    assert confirmed(world)
    world.hear("a:1", *pool("healthy", "healthy"))
    assert not confirmed(world)
    world.hear("a:1", *pool("healthy", "finished"))
    assert confirmed(world)
    assert [event.reason.partition(":")[0] for event in world.events(Kind.GROUP)] == [
        "confirmed",
        "no longer confirmed",
        "confirmed",
    ]


def test_a_share_does_not_count_the_dead_beside_their_replacements():
    world = tuned(min_up=MinUp(percent=75))
    world.hear("a:1", *pool("terminated", "terminated"))
    assert confirmed(world)
    world.wait(5)
    world.hear("b:1", report("new-0", age=1.0), report("new-1", age=1.0))
    assert not confirmed(world)
