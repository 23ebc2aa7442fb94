"""A rule's firing belongs to an episode. These drive the rules from a monitor's real core, on simulated time."""

import pytest
from msgspec.structs import replace

from heartbeat.core.model.states import Flag
from heartbeat.core.model.tuning import MinUp, Tuning
from tests.core.test_policy import HOOK, rules
from tests.core.world import World, rank, report

WELL, STALLED = report(), report(state="stalled", actionable=True)
CRASHED = report(state="crashed", actionable=True)


class Ruled(World):
    def __init__(self, *bodies, **tuning):
        super().__init__(actions=rules(*bodies), tuning_of=lambda group: Tuning(**tuning))

    def run(self, seconds, *reports, agent="a:1"):
        """What the rules decide in the seconds after the agent has said this."""
        if reports:
            self.hear(agent, *reports)
        self.monitor.decisions = []
        for _ in range(seconds):
            self.wait(1)
            self.monitor.apply_rules(self.now)
        return [str(decision.verb) for decision in self.monitor.decisions]

    def told_of(self):
        return [[worker.name for worker in decision.workers] for decision in self.monitor.decisions]

    def restart_without_targets(self):
        """Its discovery has not named them yet."""
        self.monitor.restart(self.now, ())


def hang(behind=1):
    return [rank(number, "stalled", marks=9 if number == behind else 10) for number in range(4)]


def test_a_rule_waits_fires_once_for_a_job_and_resolves():
    world, moving = Ruled({"for": "1m", **HOOK}), [rank(number) for number in range(4)]
    assert world.run(59, *hang()) == []
    assert world.run(100) == ["fire"]
    assert world.run(3, *moving) + world.run(100, *hang()) == []
    assert world.run(100, rank(0, "crashed"), *hang()[1:]) == []
    again = [replace(one, incarnation=f"{one.name}.2", age=1.0) for one in moving]
    assert (world.run(4, *again), world.run(2)) == ([], ["resolve"])


def test_neither_a_recovery_nor_our_own_pause_nor_the_time_before_our_start_counts_as_lasting():
    world = Ruled({"for": 30, "shutdown": "culprit"})
    assert (
        world.run(20, replace(STALLED, state_age=600.0)) + world.run(1, WELL) + world.run(20, STALLED) == []
    )
    world.now += 3600
    assert world.run(5) == []
    world.restart()
    assert (world.run(29, STALLED), world.run(3)) == ([], ["fire"])


def test_lost_sight_counts_towards_an_alert_but_not_towards_a_shutdown():
    world = Ruled(
        {"when": "stalled", "for": 30, **HOOK}, {"when": "stalled", "for": 30, "shutdown": "culprit"}
    )
    world.run(10, STALLED)
    world.miss("a:1")
    assert world.run(30) == []
    assert (world.run(29, STALLED), world.monitor.decisions[0].rule.kind) == (["fire"], "webhook")
    assert (world.run(3), world.monitor.decisions[0].rule.kind) == (["fire"], "shutdown")


@pytest.mark.parametrize("rule", [{}, {"when": "stalled"}, {"confirmed": True}])
@pytest.mark.parametrize("mishap", ["restart", "restart_without_targets", "lost", "lost and restart"])
@pytest.mark.parametrize("job", [True, False])
def test_a_restart_or_lost_sight_neither_resolves_nor_repeats_an_alert(rule, mishap, job):
    world = Ruled(rule | HOOK, confirm_after=5.0)
    stuck, well = (hang(), [rank(number) for number in range(4)]) if job else ([STALLED], [WELL])
    assert world.run(20, *stuck) == ["fire"]
    if "lost" in mishap:
        world.miss("a:1")
    if "restart" in mishap:
        (world.restart_without_targets if "targets" in mishap else world.restart)()
    told = world.run(120) + world.run(60, *(replace(one, age=one.age + 140) for one in stuck))
    assert told == []
    assert world.run(10, *well) == ["resolve"]


def test_an_alert_whose_trouble_ended_during_a_restart_is_resolved_once_that_is_heard():
    world = Ruled(HOOK)
    world.run(1, STALLED)
    world.restart()
    assert (world.run(60), world.run(10, WELL)) == ([], ["resolve"])


def test_an_alert_whose_workers_never_come_back_is_resolved_in_the_end():
    world = Ruled(HOOK)
    world.run(1, STALLED)
    world.restart_without_targets()
    assert (world.run(590), world.run(20)) == ([], ["resolve"])


def test_an_alert_ends_when_its_trouble_is_seen_to_be_of_another_kind():
    world = Ruled({"when": "stalled", **HOOK})
    assert world.run(9, STALLED) == ["fire"]
    assert world.run(2, report(state="frozen")) + world.run(9, STALLED) == []
    assert world.run(9, CRASHED) == ["resolve"]


def crash_loop(world, lives, lockstep=False):
    told = []
    for life in range(lives):
        one = {"incarnation": str(life), "restarts": life, "lockstep": lockstep, "world_size": 1, "rank": 0}
        told.append(world.run(8, report(**one)) + world.run(2, report(state="crashed", age=8.0, **one)))
    return told


@pytest.mark.parametrize("lockstep", [True, False])
def test_a_crash_loop_is_one_alert_once_it_flaps_and_reaches_a_rules_for(lockstep):
    world = Ruled(HOOK)
    assert not any(crash_loop(world, 40, lockstep)[5:])
    assert world.run(60, report(incarnation="last", lockstep=lockstep, world_size=1, rank=0)) == ["resolve"]
    told = crash_loop(Ruled({"when": "crashed", "for": "6m", **HOOK}), 50, lockstep)
    assert [(life, verbs) for life, verbs in enumerate(told) if verbs] == [(40, ["fire"])]


def test_a_command_runs_for_each_crash_of_a_loop_until_the_budget_is_spent():
    told = crash_loop(Ruled({"command": ["true"]}), 12)
    assert [verb for verbs in told for verb in verbs] == ["fire"] * 5 + ["hold back"]


def test_a_worker_that_fails_again_beside_a_lasting_crash_is_told_of_again():
    world, dead = Ruled(HOOK), report("dead", "crashed")

    def further():
        return list(world.monitor.policy.standing(world.monitor.policy.settings.rules[0])["default"].further)

    assert (world.run(60, dead, WELL) + world.run(60, dead, STALLED), further()) == (["fire"] * 2, ["w"])
    assert world.run(3, dead, WELL) + world.run(60, dead, STALLED) == []
    world.restart()
    assert (world.run(60) + world.run(60, dead, STALLED), further()) == ([], ["w"])
    assert (world.run(60, dead, WELL), further()) == ([], [])
    assert (world.run(60, dead, STALLED), world.told_of()) == (["fire"], [["w"]])


def test_a_flag_is_timed_for_each_worker_and_its_alert_outlasts_lost_sight():
    world, flagged = Ruled({"when": "plateau", "for": 30, **HOOK}), {"flags": (Flag.PLATEAU,)}
    assert world.run(20, report("a", **flagged), report("b")) == []
    assert (world.run(20, report("a", **flagged), report("b", **flagged)), world.told_of()) == (
        ["fire"],
        [["a"]],
    )
    assert (world.run(20), world.told_of()) == (["fire"], [["b"]])
    world.miss("a:1")
    assert world.run(60) == []
    world.restart_without_targets()
    assert (world.run(60), world.run(10, report("a"), report("b"))) == ([], ["resolve"])
    assert [incident.flag for incident in world.incidents] == [None], "a plateau is no incident"


def test_a_straggler_stays_one_across_a_restart():
    world = Ruled({"when": "straggler", **HOOK})

    def stepping(seconds, rate):
        decided = []
        for _ in range(seconds):
            rates = enumerate([rate, 10.0, 10.0, 10.0])
            pool = [report(f"w{n}", age=900.0, step=int(world.now), steps_per_second=one) for n, one in rates]
            decided += world.run(1, *pool)
        return decided

    assert stepping(60, 2.0) == ["fire"]
    world.restart()
    assert (stepping(60, 2.0), stepping(30, 10.0)) == ([], ["resolve"])


def test_the_for_of_a_confirmed_rule_counts_from_the_confirmation():
    world = Ruled({"confirmed": True, "for": 30, **HOOK}, confirm_after=60.0)
    assert (world.run(88, report(state="stalled")), world.run(5)) == ([], ["fire"])


def test_a_pool_that_is_short_of_workers_pages_across_a_restart_until_it_is_whole():
    world = Ruled({"confirmed": True, "for": 5, **HOOK}, min_up=MinUp(count=2), startup_timeout=30.0)
    assert world.run(60, WELL) == ["fire"]
    world.restart()
    assert world.run(60, WELL) == []
    assert world.run(10, WELL, report("second")) == ["resolve"]


def test_a_page_for_a_pool_ends_when_a_lost_worker_is_replaced():
    world = Ruled({"confirmed": True, **HOOK}, min_up=MinUp(count=1))
    world.run(1, WELL)
    world.miss("a:1")
    assert (world.run(10), world.run(10, report("new"), agent="b:1")) == (["fire"], ["resolve"])


def test_a_rule_that_is_added_later_takes_an_earlier_crash_for_old():
    world = Ruled(HOOK)
    world.run(60, replace(CRASHED, age=500.0), report("other", age=500.0))
    world.monitor.policy.configure(rules(HOOK, {"shutdown": "group"}))
    assert world.run(10) == ["hold back"]


def test_a_fleet_event_is_one_alert_and_brakes_the_rest_across_a_restart():
    world, jobs = Ruled(HOOK, {"when": "stalled", "shutdown": "culprit"}), range(10)

    def hear_all():
        for number in jobs:
            world.hear(f"n{number}:1", report(f"w{number}", group=f"job-{number}"))

    hear_all()
    world.run(1, WELL)
    for number in jobs:
        world.miss(f"n{number}:1")
        assert number != 1 or world.run(1) == []
    assert (world.run(60), world.monitor.decisions[0].group.name) == (["fire"], "")
    assert world.run(60, STALLED) == ["fire", "hold back"]
    world.restart()
    assert world.run(60, STALLED) == ["hold back"]
    hear_all()
    assert (world.run(8), world.run(4)) == (["resolve"], ["fire"])
