"""Agents and ranks that a scheduler moves, replaces and renames, on simulated time."""

import pytest
from msgspec.structs import replace

from heartbeat.core.fleet.advice import advice_for
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import State
from heartbeat.core.model.target import JOINED, Target
from heartbeat.core.model.verdict import GroupAdvice, Verdict
from tests.core.world import World, rank, report

NODE = f"{JOINED}node"


@pytest.fixture
def world():
    world = World()
    world.membership.watch(Target("node:7411", NODE, ephemeral=True))
    return world


def test_an_ephemeral_agent_with_no_workers_is_not_missed(world):
    world.hear(NODE, report(state="finished"))
    world.miss(NODE, "suspect")
    world.miss(NODE)
    assert world.states() == {"w": "finished"}


def test_one_that_vanishes_leaves_unreachable_only_those_that_were_meant_to_stay(world):
    world.hear(NODE, report("stays"), report("goes", "draining"))
    world.miss(NODE, "suspect")
    assert world.states() == {"stays": "suspect", "goes": "suspect"}
    world.miss(NODE)
    assert world.states() == {"stays": "unreachable"}


def test_one_that_says_goodbye_closes_no_trouble_and_opens_none(world):
    workers = report("well"), report("hung", "stalled")
    world.hear(NODE, *workers)
    world.hear(NODE, *workers, closing=True)
    world.miss(NODE)
    assert world.states() == {"hung": "unreachable"}


def named(pod, number, state, age, state_age=0.0):
    name = f"{pod}.rank{number}"
    return replace(rank(number, state, world=2), name=name, incarnation=name, age=age, state_age=state_age)


def test_a_job_that_starts_again_under_other_names_is_well_again(world):
    launcher = report("old", "crashed", group="job", launcher=True, age=500.0)
    world.hear("a:1", launcher, named("old", 0, "crashed", 500), named("old", 1, "crashed", 500))
    world.wait(30)
    assert world.verdicts.groups["job"].confirmed
    world.hear("b:1", named("new", 0, "healthy", 2), named("new", 1, "healthy", 2))
    world.wait(10)
    assert world.states() == {"new.rank0": "healthy", "new.rank1": "healthy"}
    assert (world.verdicts.groups["job"].state, world.verdicts.groups["job"].confirmed) == ("healthy", False)


def test_a_rank_that_ran_beside_the_dead_one_does_not_replace_it(world):
    world.hear("a:1", named("one", 0, "crashed", 500))
    world.hear("b:1", named("other", 0, "healthy", 100))
    world.wait(10)
    assert world.states() == {"one.rank0": "crashed", "other.rank0": "healthy"}


def test_the_agent_of_a_rank_that_is_well_by_itself_learns_that_it_is_the_culprit():
    world = World(whole_fleet=False)
    stance = Stance(doing=Doing.STILL, since=470.0, examined=True, patience=20.0)
    own = replace(rank(1, world=2), stance=stance, deadline=0.0, silence=30.0)
    world.hear("local", own)
    verdicts = {own.incarnation: Verdict(State.STALLED, "stands still while its peers wait for it")}
    advice = GroupAdvice(
        group="job", size=2, state=State.STALLED, summary="", culprits=("rank-1",), verdicts=verdicts
    )
    world.membership.advisers.take("fleet", [advice], world.now + 1000)
    world.roster.touch(world.roster.find("job", "rank-1"))
    for _ in range(13):
        world.wait(10)
    assert world.states() == {"rank-1": "stalled"} and world.verdicts.groups["job"].confirmed


def test_an_ephemeral_agent_is_advised_about_its_dead_ranks(world):
    world.hear(NODE, named("a", 0, "crashed", 500))
    world.hear("b:1", named("b", 1, "healthy", 500))
    world.wait(5)
    (advice,) = advice_for(world.watched(NODE), world.roster.groups)
    assert advice.culprits == ("a.rank0",)


def launcher_of(pod, age):
    return report(pod, group=pod.partition("-")[0], launcher=True, command=True, age=age)


@pytest.mark.parametrize(
    ("lost", "new", "left"),
    [(("web-a", "web-b"), ("web-c",), 1), (("web-a", "mail-a"), ("web-b", "mail-b"), 0)],
)
def test_a_new_pod_replaces_one_pod_and_speaks_for_no_other_on_either_node(world, lost, new, left):
    world.membership.watch(Target("other:7411", f"{JOINED}other", ephemeral=True))
    world.hear(NODE, *(launcher_of(pod, 500.0) for pod in lost))
    world.miss(NODE)
    world.wait(20)
    world.hear(f"{JOINED}other", *(launcher_of(pod, 1.0) for pod in new))
    world.wait(5)
    assert list(world.states().values()).count("unreachable") == left
