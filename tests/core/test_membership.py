"""The membership and the published verdicts, on simulated time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heartbeat.core import limits
from heartbeat.core.fleet import scheduler
from heartbeat.core.fleet.advice import advice_for
from heartbeat.core.fleet.entries import Sample
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Outage
from heartbeat.core.model.view import Kind
from tests.core.moves import may_move
from tests.core.world import RETENTION, World, rank, report


@pytest.fixture
def world():
    return World()


def test_a_reply_with_only_new_counters_is_not_read(world):
    world.hear("a:1", report())
    unread = Sample(world.now + 1, None, lambda _: pytest.fail("the reply was read"))
    assert not world.membership.heard(world.watched("a:1"), "a:1/1", world.revision, unread)
    world.wait(1)
    assert world.watched("a:1").sample is unread


def test_a_target_that_never_answered_is_listed_under_its_address_until_it_does(world):
    world.miss("a:1", "suspect")
    assert world.states() == {"a:1": "suspect"}
    world.miss("a:1")
    world.miss("a:1", "suspect")
    assert world.states() == {"a:1": "unreachable"}
    world.hear("a:1", report())
    assert world.states() == {"w": "healthy"}


def test_the_summary_of_a_crash_outlasts_the_sidecar(world):
    world.hear("a:1", report(state="crashed", reason="exit code 3"), closing=True)
    world.miss("a:1")
    world.wait(5)
    assert world.verdicts.groups["default"].summary.endswith("crashed (exit code 3)")


def test_a_job_that_ended_does_not_turn_unreachable(world):
    world.hear("a:1", report("good", "finished"), report("bad", "crashed"), closing=True)
    world.miss("a:1")
    assert world.states() == {"good": "finished", "bad": "crashed"}
    world.wait(RETENTION)
    world.membership.missed(
        world.watched("a:1"), Outage(State.UNREACHABLE, "timed out", world.now), world.now
    )
    world.wait(1)
    assert world.states() == {}
    assert world.verdicts.groups == {}


def test_an_ending_that_the_agent_still_reports_goes_after_the_retention(world):
    world.hear("a:1", report(state="crashed", state_age=RETENTION - 5))
    world.wait(6)
    world.hear("a:1", report(state="crashed", state_age=RETENTION + 1))
    assert world.states() == {}


def test_a_name_that_comes_back_counts_one_restart_wherever_it_does(world):
    world.hear("a:1", report())
    world.hear("a:1", report(incarnation="w.2", restarts=1))
    old = report(state="crashed", incarnation="w.2", restarts=1, age=50)
    world.hear("a:1", old)
    world.hear("b:1", report(incarnation="w.3"))
    world.hear("a:1", old, report("other"))
    member = world.verdicts.members["default", "w"]
    assert (member.restarts, member.agent, member.verdict.state) == (2, "b:1", "healthy")


def test_the_later_of_two_live_namesakes_keeps_its_suffix(world):
    world.hear("a:1", report())
    world.hear("b:1", report(incarnation="b.1"))
    world.hear("a:1", report(state="finished"))
    world.hear("b:1", report(incarnation="b.2"))
    world.hear("b:1", report(incarnation="b.2", state="idle"))
    assert world.states() == {"w": "finished", "w@b:1": "idle"}
    assert world.verdicts.members["default", "w@b:1"].restarts == 1


def test_one_agent_under_two_addresses_is_listed_once(world):
    for address in ("a:1", "alias:1"):
        world.membership.heard(world.watched(address), "same", 1, Sample(world.now, {"w.1": report()}))
    world.wait(1)
    assert world.states() == {"w": "healthy"}
    assert world.watched("alias:1").is_twin
    world.miss("a:1")
    world.membership.heard(world.watched("alias:1"), "same", 1, Sample(world.now, {"w.1": report()}))
    world.wait(1)
    assert world.states() == {"w": "healthy"}
    assert world.verdicts.members["default", "w"].restarts == 0


def test_a_restarted_agent_gets_time_to_find_its_workers(world):
    world.hear("a:1", report("found"), report("lost"))
    world.hear("a:1", boot=2)
    world.wait(5)
    world.hear("a:1", report("found"), boot=2)
    assert world.states() == {"found": "healthy", "lost": "healthy"}
    world.miss("a:1", "suspect")
    world.hear("a:1", report("found"), boot=2)
    world.wait(16)
    assert world.states() == {"found": "healthy", "lost": "crashed"}
    assert world.verdicts.members["default", "found"].restarts == 0


def test_a_group_does_not_recover_just_because_another_agent_took_the_port(world):
    world.hear("a:1", report("lost"))
    world.miss("a:1")
    world.hear("a:1", report("new"), boot=2)
    world.wait(5)
    world.wait(11)
    assert [event.state for event in world.events(Kind.GROUP)] == ["unreachable", "crashed"]


def test_scaling_down_is_not_failing(world):
    world.hear("a:1", report("well"), report("done", "finished"), report("stuck", "stalled"))
    world.miss("never:1")
    for agent in ("a:1", "never:1"):
        world.membership.unwatch(world.watched(agent), world.now)
    world.wait(RETENTION - 1)
    assert world.states() == {"stuck": "stalled"}
    world.wait(2)
    assert (world.states(), world.roster.targets) == ({}, {})
    assert world.events(Kind.GROUP)[-1].state is None


def test_a_hold_suspends_the_verdict_and_expires(world):
    world.hear("a:1", report(state="frozen"))
    world.roster.hold([world.roster.find("default", "w")], world.now + 60)
    world.wait(59)
    assert world.states() == {"w": "healthy"}
    assert world.verdicts.members["default", "w"].verdict.flags == (Flag.HELD,)
    world.wait(2)
    assert world.states() == {"w": "frozen"}


def test_many_agents_lost_at_once_are_one_event(world):
    agents = [f"n{number}:1" for number in range(10)]
    for agent in agents:
        world.hear(agent, report(agent))
    for agent in agents[:6]:
        world.miss(agent)
    assert world.roster.mass_loss.summary == "6 of 10 agents were lost at once: n[0-5]"
    for agent in agents[:6]:
        world.hear(agent, report(agent))
    assert [event.state for event in world.events(Kind.FLEET)] == ["unreachable", "healthy"]


def test_agents_lost_one_by_one_are_no_fleet_event(world):
    for number in range(6):
        world.hear(f"n{number}:1", report(f"w{number}"))
    for number in range(6):
        world.miss(f"n{number}:1")
        world.wait(30)
    assert world.events(Kind.FLEET) == []


def test_a_crash_in_a_large_group_does_not_wait_for_its_diagnosis(world):
    ranks = [rank(number, world=200) for number in range(200)]
    world.hear("a:1", *ranks)
    world.wait(1)
    world.hear("a:1", rank(0, "crashed", world=200), *ranks[1:])
    assert world.states()["rank-0"] == "crashed"
    assert world.verdicts.groups["job"].counts[State.CRASHED] == 1
    world.wait(1)
    world.wait(1)
    assert world.verdicts.groups["job"].culprits == ("rank-0",)


def test_nor_does_the_return_of_its_agent(world):
    ranks = [rank(number, world=200) for number in range(200)]
    world.hear("a:1", *ranks)
    world.miss("a:1")
    world.hear("a:1", *ranks)
    assert set(world.states().values()) == {"healthy"}


def test_an_agent_that_invents_workers_fills_only_its_share(world, monkeypatch):
    monkeypatch.setattr(limits, "WORKERS_PER_AGENT", 5)
    for number in range(50):
        world.hear("a:1", report(f"w{number}", "crashed"))
    assert len(world.states()) == 10


def test_a_sidecar_waits_for_the_monitor_and_then_agrees_with_it(world):
    sidecar = World(whole_fleet=False)
    sidecar.membership.advisers.take("monitor", [], sidecar.now + 6)
    sidecar.hear("b:1", rank(2), rank(3))
    victims = rank(2, "stalled", 11), rank(3, "stalled", 11)
    sidecar.hear("b:1", *victims)
    sidecar.wait(2)
    assert set(sidecar.states().values()) == {"healthy"}

    world.hear("a:1", rank(0), rank(1))
    world.hear("b:1", rank(2), rank(3))
    world.hear("a:1", rank(0, "stalled", 11), rank(1, "stalled", 9, quiet=12.5))
    world.hear("b:1", *victims)
    world.wait(2)
    assert world.verdicts.groups["job"].culprits == ("rank-1",)

    sidecar.membership.advisers.take(
        "monitor", advice_for(world.watched("b:1"), world.roster.groups), sidecar.now + 6
    )
    sidecar.roster.reconsider()
    sidecar.wait(0.1)
    assert set(sidecar.states().values()) == {"waiting"}
    assert sidecar.verdicts.groups["job"].summary == world.verdicts.groups["job"].summary

    assert sidecar.membership.advisers.expire(sidecar.now + 6)
    sidecar.wait(6)
    assert set(sidecar.states().values()) == {"waiting"}, "the monitor's silence ends no trouble"
    assert sidecar.verdicts.groups["job"].culprits == ("rank-1",)
    sidecar.now += 1
    sidecar.hear("b:1", rank(2), rank(3))
    assert not sidecar.verdicts.groups["job"].failing


def test_a_drain_spreads_to_those_who_were_there_and_only_while_it_is_news(world):
    def draining(world):
        return {name for name, entry in world.roster.groups["default"].entries.items() if entry.drain}

    world.hear("b:1", report("peer", age=50), report("late", age=1))
    world.hear("a:1", report("told", "draining", drains_group=True, state_age=5, age=50))
    assert draining(world) == {"told", "peer"}
    assert [advice.draining for advice in advice_for(world.watched("b:1"), world.roster.groups)] == [
        ("peer.1",)
    ]

    world.restart()
    for monitor in world, World():
        monitor.hear("b:1", report("late", age=100))
        for _ in range(2):
            monitor.hear("a:1", report("told", "finished", drains_group=True, state_age=60, age=150))
        assert "late" not in draining(monitor)


def test_agents_lost_one_by_one_are_no_fleet_event_after_a_restart_either(world):
    agents = [f"n{number}:1" for number in range(4)]
    for agent in agents:
        world.hear(agent, report(agent))
    for agent in agents:
        world.miss(agent)
        world.wait(15)
    world.restart()
    for agent in agents:
        world.miss(agent)
    assert world.events(Kind.FLEET) == []


def test_a_fleet_event_outlasts_a_restart_of_the_monitor_but_not_an_hour(world):
    agents = [f"n{number}:1" for number in range(6)]
    for agent in agents:
        world.hear(agent, report(agent))
    for agent in agents[:2]:
        world.miss(agent)
    world.restart()
    for agent in agents[:5]:
        world.miss(agent)
    assert world.roster.mass_loss.summary.startswith("5 of 6")
    world.roster.hold([world.roster.find("default", "n0:1")], world.now + 60)
    world.wait(1)
    assert world.states()["n0:1"] == "healthy"
    world.wait(3600)
    world.miss("n0:1")
    assert not world.roster.mass_loss.summary


@pytest.mark.parametrize("order", [1, -1])
def test_a_namesake_on_another_agent_hides_no_crash(world, order):
    news = [("a:1", report(age=50)), ("b:1", report(state="crashed", incarnation="b", age=30, state_age=5))]
    for agent, said in news[::order]:
        world.hear(agent, said)
    assert sorted(world.states().values()) == ["crashed", "healthy"]
    assert not any(member.restarts for member in world.verdicts.members.values())


def test_a_hold_that_is_released_at_the_agent_ends_here_too(world):
    world.hear("a:1", report(state="frozen", flags=(Flag.HELD,)))
    world.roster.hold([world.roster.find("default", "w")], world.now + 3600)
    world.hear("a:1", report(state="frozen"))
    assert world.states() == {"w": "frozen"}


def test_a_removed_target_keeps_no_worker_that_was_only_held(world):
    world.hear("a:1", report(state="stalled", flags=(Flag.HELD,)))
    world.membership.unwatch(world.watched("a:1"), world.now)
    assert world.states() == {}


AGENTS = st.sampled_from(["a:1", "b:1", "c:1"])
LIVING = st.sampled_from(["starting", "healthy", "idle", "stalled", "frozen", "unhealthy", "draining"])
STEPS = st.one_of(
    st.tuples(st.just("state"), AGENTS, st.integers(0, 2), LIVING | st.sampled_from(["crashed", "finished"])),
    st.tuples(st.just("reboot"), AGENTS),
    st.tuples(st.just("miss"), AGENTS, st.sampled_from(["suspect", "unreachable"])),
    st.tuples(st.just("drop"), AGENTS),
    st.tuples(st.just("wait"), st.sampled_from([1, 20, 200])),
)


@settings(max_examples=300)
@given(st.lists(STEPS, max_size=30), st.booleans())
def test_any_order_of_news_gives_legal_moves_and_sums_that_agree(steps, lockstep):
    world, hosts, boots, shown = World(), {}, {}, {}
    for serial, (what, *details) in enumerate(steps):
        agent = details[0]
        if what in ("state", "miss") and not world.watched(agent).wanted:
            world.membership.watch(Target(agent, agent))
        if what == "state":
            own, name = hosts.setdefault(agent, {}), f"w{details[1]}"
            lives = name in own and own[name].state not in ("crashed", "finished")
            incarnation = own[name].incarnation if lives else str(serial)
            own[name] = report(
                name, details[2], incarnation, lockstep=lockstep, rank=details[1], world_size=3
            )
            world.hear(agent, *own.values(), boot=boots.get(agent, 0))
        elif what == "reboot":
            hosts[agent], boots[agent] = {}, serial + 1
        elif what == "miss":
            world.miss(*details)
        elif what == "drop":
            world.membership.unwatch(world.watched(agent), world.now)
        world.wait(details[0] if what == "wait" else 0.01)

        members = world.verdicts.members
        now = {(key, member.report.incarnation): member.verdict.state for key, member in members.items()}
        assert all(may_move(shown[key], state) for key, state in now.items() if key in shown)
        assert lockstep or State.WAITING not in now.values()
        assert sum(sum(group.counts.values()) for group in world.verdicts.groups.values()) == len(members)
        assert sum(len(watched.entries) for watched in world.roster.targets.values()) == len(members)
        shown = now


def test_a_fault_in_one_diagnosis_costs_no_group_its_verdict(monkeypatch):
    faults = []
    world = World(on_fault=lambda group, error: faults.append(group))
    groups = "before", "faulty", "after"
    world.hear("a:1", *(report(group, group=group) for group in groups))
    real = scheduler.diagnose
    monkeypatch.setattr(
        scheduler,
        "diagnose",
        lambda them, *a, **k: 1 / 0 if them[0].name == "faulty" else real(them, *a, **k),
    )
    world.hear("a:1", *(report(group, "crashed", group=group) for group in groups))
    shown = world.verdicts.groups
    assert set(world.states().values()) == {group.state for group in shown.values()} == {"crashed"}
    assert [shown[group].culprits for group in groups] == [("before",), (), ("after",)]
    assert "a fault in Heartbeat's diagnosis (ZeroDivisionError)" in shown["faulty"].summary
    assert faults == ["faulty"]
    monkeypatch.undo()
    world.wait(1)
    assert shown["faulty"].culprits == ("faulty",)


def test_a_fault_in_the_diagnosis_does_not_turn_a_waiting_rank_into_a_failing_one(monkeypatch):
    world = World(on_fault=lambda group, error: None)
    world.hear("a:1", *(rank(number, "stalled", 9 if number == 1 else 11) for number in range(4)))
    world.wait(2)
    before = world.states()
    assert [before[name] for name in sorted(before)] == ["waiting", "stalled", "waiting", "waiting"]
    monkeypatch.setattr(scheduler, "diagnose", lambda *_, **__: 1 / 0)
    world.wait(2)
    assert world.states() == before
    assert world.verdicts.groups["job"].summary.startswith("1 stalled, 3 waiting; a fault")
