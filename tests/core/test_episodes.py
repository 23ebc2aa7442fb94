"""One trouble is one episode: through flapping, lost sight, and restarts of either daemon."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from heartbeat.core.model.doing import Doing
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import FAILING, Flag, State
from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.model.view import Kind
from tests.core.moves import may_move
from tests.core.world import World, rank, report


@pytest.fixture
def world():
    return World()


def shown(world, name="w"):
    verdict = world.verdicts.members["default", name].verdict
    return verdict.state, verdict.flags


def flap(world, times, period, failure="stalled"):
    """What is shown at each recovery."""
    recoveries = []
    for _ in range(times):
        world.hear("a:1", report(state=failure))
        assert shown(world)[0] == failure
        world.wait(1)
        world.hear("a:1", report())
        recoveries.append(shown(world))
        world.wait(period - 1)
    return recoveries


def test_the_fifth_failure_in_two_minutes_flags_and_delays_the_recovery(world):
    assert flap(world, 5, 5) == [("healthy", ())] * 4 + [("stalled", ("flapping",))]
    world.wait(7)
    assert shown(world) == ("healthy", ("flapping",))
    world.wait(60)
    assert (shown(world), len(world.incidents)) == (("healthy", ()), 1)


def test_rare_failures_are_no_flapping(world):
    assert flap(world, 20, 40) == [("healthy", ())] * 20


def test_a_crash_loop_is_flagged_but_each_start_is_shown(world):
    for life in range(5):
        world.hear("a:1", report(state="crashed", incarnation=str(life), age=0.5))
        world.wait(1)
    world.hear("a:1", report(incarnation="5"))
    assert shown(world) == ("healthy", ("flapping",))


@pytest.mark.parametrize("last", [report(state="finished"), report(flags=(Flag.HELD,))])
def test_an_ending_or_a_hold_is_never_delayed(world, last):
    flap(world, 5, 2)
    world.hear("a:1", last)
    assert (shown(world)[0], world.verdicts.groups["default"].failing) == (last.state, False)


def test_a_flapper_keeps_its_group_failing_until_it_outlasts_its_usual_lull(world):
    flap(world, 4, 25)
    assert not world.verdicts.groups["default"].failing
    flap(world, 1, 25)
    assert world.verdicts.groups["default"].summary.startswith("w flapping: stalled again and again")
    world.wait(13)
    assert not world.verdicts.groups["default"].failing


@given(st.lists(st.tuples(st.sampled_from(sorted(set(State) - {"waiting"})), st.floats(0, 15)), min_size=20))
def test_damping_keeps_moves_legal_and_never_hides_a_failure(steps):
    world, life, last = World(), 0, State.HEALTHY
    world.hear("a:1", report(incarnation="0"))
    for state, elapsed in steps:
        world.wait(elapsed / 10)
        if state in ("suspect", "unreachable"):
            world.miss("a:1", state)
        else:
            if last in ("crashed", "finished"):
                life, last = life + 1, state
            world.hear("a:1", report(state=state, incarnation=str(life)))
            assert shown(world)[0] is state or state not in FAILING
        assert may_move(last, shown(world)[0])
        last = shown(world)[0]


def hung(state, silence):
    stance = Stance(doing=Doing.UNKNOWN, since=50.0)
    return report(state=state, age=200.0, silence=silence, deadline=10.0, stance=stance)


def test_a_stall_outlasts_a_restart_of_its_agent_and_ends_when_the_worker_moves(world):
    world.hear("a:1", hung("stalled", 150.0))
    world.miss("a:1")
    assert world.verdicts.groups["default"].confirmed
    world.hear("a:1", hung("healthy", 0.0), boot=2)
    assert (shown(world)[0], world.verdicts.groups["default"].confirmed) == ("stalled", False)
    world.hear("a:1", report(), boot=2)
    (incident,) = world.incidents
    assert (shown(world)[0], incident.state, incident.ended) == ("healthy", "stalled", world.now)


def test_a_stall_ends_when_its_deadline_is_raised(world):
    world.hear("a:1", hung("stalled", 150.0))
    world.hear("a:1", replace(hung("healthy", 0.0), declared=True, deadline=3600.0), boot=2)
    assert shown(world)[0] == "healthy"


@pytest.mark.parametrize("order", [1, -1])
def test_a_monitor_that_restarts_in_a_hang_never_says_that_all_is_well(world, order):
    hosts = {
        "a:1": [rank(0, "stalled", 9), rank(1, "stalled")],
        "b:1": [rank(2, "stalled"), rank(3, "stalled")],
    }
    for agent, ranks in hosts.items():
        world.hear(agent, *(rank(one.rank) for one in ranks))
    for agent, ranks in hosts.items():
        world.hear(agent, *ranks)
    world.wait(121)
    told = len(world.events(Kind.GROUP))
    world.restart()
    for agent, ranks in [(None, ()), *list(hosts.items())[::order]]:
        if agent:
            world.hear(agent, *(replace(one, age=one.age + 126) for one in ranks))
        group = world.verdicts.groups["job"]
        assert (group.state, group.culprits, group.confirmed) == ("stalled", ("rank-0",), True)
    assert [(one.culprits, one.ended) for one in world.incidents] == [(("rank-0",), None)]
    assert (len(world.events(Kind.GROUP)), list(world.states().values()).count("waiting")) == (told, 3)


@pytest.mark.parametrize(("command", "pages"), [(True, False), (False, True)], ids=["run", "agent"])
def test_a_sidecar_that_went_with_its_job_while_the_monitor_was_down_pages_nobody(world, command, pages):
    for number in range(3):
        world.hear(f"n{number}:1", report(f"w{number}", command=command))
    for _ in range(2):
        world.restart()
        for number in range(3):
            world.miss(f"n{number}:1")
        world.wait(20)
        assert set(world.states().values()) == {"unreachable"}
        assert (world.verdicts.groups["default"].confirmed, bool(world.events(Kind.FLEET))) == (pages, pages)


def test_a_sidecar_that_was_seen_being_lost_goes_on_paging_after_a_restart(world):
    world.hear("a:1", report(command=True))
    world.miss("a:1")
    world.wait(5)
    world.restart()
    world.miss("a:1")
    assert (world.verdicts.groups["default"].confirmed, len(world.incidents)) == (True, 1)


def test_a_recurring_job_that_went_while_the_monitor_was_down_pages_once_its_next_run_is_due(world):
    world.hear("a:1", report(command=True, expect_every=60.0))
    world.restart()
    world.miss("a:1")
    for seconds, pages in (59, False), (2, True):
        world.wait(seconds)
        assert world.verdicts.groups["default"].confirmed == pages


def test_a_fleet_event_is_one_incident_and_what_it_leaves_behind_gets_its_own(world):
    agents = [f"n{number}:1" for number in range(8)]
    for agent in agents:
        world.hear(agent, report(group=agent))
    for agent in agents:
        world.miss(agent)
    world.wait(20)
    assert [one.summary for one in world.incidents] == ["8 of 8 agents were lost at once: n[0-7]"]
    for agent in agents[1:]:
        world.hear(agent, report(group=agent))
    world.wait(20)
    assert [(one.group, one.ended is None) for one in world.incidents] == [("", False), ("n0:1", True)]


def test_a_launcher_shares_the_incident_of_its_ranks_and_is_no_culprit(world):
    launcher = report("torchrun", "crashed", group="job", launcher=True)
    world.hear("a:1", replace(rank(0, "crashed", world=1), signal=9), launcher)
    assert [one.culprits for one in world.incidents] == [("rank-0",)]


@pytest.mark.parametrize("fails_still", [True, False])
def test_an_incident_that_was_stored_without_an_episode_goes_on_or_ends(world, fails_still):
    stored = Incident(
        id="old", time=900.0, began=890.0, group="default", state=State.FROZEN, summary="", culprits=("w",)
    )
    world.hear("a:1", report())
    world.monitor.incidents["old"] = stored
    world.restart()
    world.hear("a:1", report(state="frozen" if fails_still else "healthy"))
    assert [(one.id, one.ended is None) for one in world.incidents] == [("old", fails_still)]


def dead(number, signal, world=2, **more):
    return replace(rank(number, world=world), state=State.CRASHED, signal=signal, reason=str(signal), **more)


def anew(number, state="healthy", world=2, **more):
    return replace(
        rank(number, state, world=world, **more), incarnation=f"new-{number}", age=13.0, restarts=1
    )


@pytest.mark.parametrize("loss", ["dies", "is unreachable", "is removed"])
def test_a_job_that_starts_again_with_fewer_ranks_is_done_with_the_others(world, loss):
    world.hear("a:1", rank(0, world=3), rank(1, world=3))
    world.hear("b:1", dead(2, 9, 3) if loss == "dies" else rank(2, "frozen", world=3))
    if loss == "is unreachable":
        world.miss("b:1")
    elif loss == "is removed":
        world.membership.unwatch(world.watched("b:1"), world.now)
    world.wait(20)
    world.hear("a:1", anew(0), anew(1))
    assert (world.states(), world.verdicts.groups["job"].state) == (
        dict.fromkeys(["rank-0", "rank-1"], "healthy"),
        "healthy",
    )
    assert [one.ended for one in world.incidents] == [world.now]


def test_a_victim_is_not_named_once_the_culprit_is_no_longer_listed(world):
    world.hear("a:1", rank(0, world=2), dead(1, 9))
    world.wait(3)
    world.hear("a:1", dead(0, 15), dead(1, 9, state_age=3.0, age=503.0))
    world.roster.forget([world.roster.find("job", "rank-1")], "forgotten", world.now)
    world.wait(1)
    assert (world.verdicts.groups["job"].culprits, world.incidents[0].culprits) == (("rank-1",),) * 2


def test_a_workers_own_episode_ends_when_it_joins_its_peers(world):
    world.hear("a:1", replace(dead(0, 9, 1), lockstep=False))
    world.wait(20)
    world.hear("a:1", anew(0, world=1))
    assert (world.verdicts.groups["job"].failing, world.incidents[0].ended) == (False, world.now)


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize("blindness", ["a restart", "a removed target"])
def test_a_stall_that_we_no_longer_see_is_not_confirmed_by_time(lockstep, blindness):
    world = World(tuning_of=lambda group: Tuning(confirm_after=30.0))
    world.hear("a:1", *(replace(rank(n, "stalled", 9 + n, world=2), lockstep=lockstep) for n in range(2)))
    if blindness == "a restart":
        world.restart(after=180)
    else:
        world.membership.unwatch(world.watched("a:1"), world.now)
        world.wait(60)
    assert (world.verdicts.groups["job"].failing, world.verdicts.groups["job"].confirmed) == (True, False)


def test_a_job_that_started_again_while_the_monitor_was_down_has_a_new_trouble(world):
    world.hear("a:1", rank(0, world=2), dead(1, 9))
    world.restart(after=60)
    world.hear("a:1", anew(0, "stalled", marks=9), anew(1, "stalled"))
    assert [(one.culprits, one.ended is None) for one in world.incidents] == [
        (("rank-1",), False),
        (("rank-0",), True),
    ]
    assert not world.verdicts.groups["job"].confirmed


def test_an_incident_ends_when_the_successor_is_first_seen_failing_in_another_way(world):
    world.hear("a:1", report(state="stalled", age=100.0))
    world.hear("a:1", report(state="crashed", incarnation="w.2", age=0.2))
    assert [(one.state, one.ended is None) for one in world.incidents] == [
        ("stalled", False),
        ("crashed", True),
    ]


def test_a_restart_of_the_monitor_is_not_taken_for_one_of_the_agent(world):
    world.hear("a:1", report("stays"), report("leaves"))
    world.restart()
    world.hear("a:1", report("stays"))
    world.wait(20)
    assert world.states() == {"stays": "healthy"}


def test_a_jobs_episode_takes_its_state_from_its_ranks_alone(world):
    beside = report("evaluation", "crashed", group="job", signal=15)
    world.hear("a:1", rank(0, world=2), rank(1, world=2), beside)
    world.wait(20)
    world.hear("a:1", rank(0, "stalled", 9, world=2), rank(1, "stalled", world=2), beside)
    assert [(one.state, one.culprits) for one in world.incidents][1:] == [("stalled", ("rank-0",))]


@pytest.mark.parametrize("state", ["stalled", "unhealthy"], ids=["in its teardown", "in its exit handlers"])
def test_a_rank_that_raised_and_was_slow_to_exit_is_told_of_as_crashed_once_it_has(world, state):
    peer, slow = rank(0, "stalled", world=2), rank(1, "stalled", marks=3, world=2)
    world.hear("a:1", peer, replace(slow, state=State(state), reason="it is on its way out"))
    world.wait(5)
    assert world.verdicts.groups["job"].culprits == ("rank-1",)
    later = {"age": 505.0, "progress_age": 17.0}
    dead = replace(slow, state=State.CRASHED, reason="ValueError: bad", raised=True, **later)
    world.hear("a:1", replace(peer, **later), dead)
    world.wait(1)
    assert world.verdicts.groups["job"].summary == "rank-1 on a crashed (ValueError: bad); 1 rank waiting"


def test_the_last_rank_to_finish_is_not_said_to_have_finished_first(world):
    done, slow = rank(0, "finished", world=2), rank(1, "stalled", marks=3, world=2)
    world.hear("a:1", done, slow)
    assert world.verdicts.groups["job"].culprits == ("rank-1",)
    world.hear("a:1", done, replace(slow, state=State.FINISHED))
    assert world.verdicts.groups["job"].summary == "2 ranks finished"


def test_a_pool_that_a_flapper_keeps_short_stays_confirmed_between_its_failures():
    world = World(tuning_of=lambda group: Tuning(min_up=MinUp(count=1)))
    flap(world, 5, 20, "unhealthy")
    group = world.verdicts.groups["default"]
    assert (shown(world)[0], group.confirmed) == ("healthy", True)
    world.wait(60)
    assert not world.verdicts.groups["default"].confirmed
