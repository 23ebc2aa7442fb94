import pytest
from msgspec.structs import replace

from benchmarks.accuracy.daemons import Agent, Monitor
from heartbeat.core.diagnosis.stragglers import Stragglers
from heartbeat.core.model.observation import Observation, Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.progress.judge import JudgeSettings


def member(name, **more):
    report = Report(name=name, incarnation=name, state=State.HEALTHY, **{"group": "job", **more})
    return Member(name=name, host="node1", report=report, seen_at=0.0)


def rank(number, compute, wait, marks=2):
    position = Position(marks_per_step=marks)
    return member(
        f"rank-{number}", lockstep=True, compute_seconds=compute, wait_seconds=wait, position=position
    )


def reviews(*rounds, steps=20):
    def after(member, beats):
        return replace(
            member, report=replace(member.report, position=replace(member.report.position, beats=beats))
        )

    stragglers = Stragglers()
    found = [
        stragglers.review([after(m, n * steps) for m in members], 5.0 * n, 1.5)
        for n, members in enumerate(rounds)
    ]
    return [{name: slowdown.factor for name, slowdown in slow.items()} for slow in found]


def slowdowns(*ranks):
    """After six reviews of a job with 0.5 s steps. Each rank is its compute, its wait and its phases, for a step."""
    stragglers = Stragglers()
    for n in range(6):
        members = []
        for number, (compute, wait, phases) in enumerate(ranks):
            one = rank(number, compute, wait)
            totals = {phase: 10 * n * seconds for phase, seconds in phases.items()}
            report = replace(one.report, position=Position(10 * n), phase_seconds=totals, progress_age=0.0)
            members.append(replace(one, report=report, seen_at=5.0 * n))
        found = stragglers.review(members, 5.0 * n, 1.5)
    return {name: str(slowdown) for name, slowdown in found.items()}


def test_the_slow_phase_is_told_even_if_the_peers_wait_in_the_same_one():
    peer = (0.1, 0.4, {"data": 0.02, "forward": 0.44, "backward": 0.04})
    assert slowdowns(peer, (0.5, 0.0, peer[2]), peer) == {"rank-1": "5.0x slower in forward"}
    slow_loader = (0.5, 0.0, {"data": 0.42, "forward": 0.04, "backward": 0.04})
    assert slowdowns(peer, slow_loader) == {"rank-1": "5.0x slower in data"}
    waits_in_backward, slow = (
        (0.1, 0.4, {"data": 0.02, "backward": 0.44}),
        (0.5, 0.0, {"data": 0.02, "backward": 0.04}),
    )
    assert slowdowns(waits_in_backward, slow) == {"rank-1": "5.0x slower outside backward and data"}


def test_where_the_host_sees_no_waits_a_loader_that_fills_the_step_is_flagged():
    def with_loader(seconds):
        return (0.5, 0.0, {"data": seconds})

    assert slowdowns(with_loader(0.05), with_loader(0.45)) == {"rank-1": "5.0x slower in data"}
    assert slowdowns(with_loader(0.05), with_loader(0.3)) == {}, "the device may be what takes the time"
    assert slowdowns(with_loader(0.45), with_loader(0.45)) == {}


def test_of_two_ranks_the_one_that_waits_least_is_flagged_once_it_lasts():
    slow, even = [rank(0, 0.08, 0.16), rank(1, 0.24, 0.0)], [rank(0, 0.08, 0.0), rank(1, 0.08, 0.0)]
    flagged = {"rank-1": 3.0}
    assert reviews(slow, slow, slow, even, even) == [{}, {}, flagged, flagged, {}]
    assert not any(reviews(*[slow, slow, even] * 4))
    assert not any(reviews(*[slow] * 10, steps=0))


def test_no_flag_for_jitter_other_stages_or_slowness_that_nobody_waits_for():
    for ranks in (
        [rank(0, 0.002, 0.004), rank(1, 0.006, 0.0)],
        [rank(0, 0.1, 0.2), rank(1, 0.3, 0.0, marks=4)],
        [rank(0, 0.02, 0.48), rank(1, 0.06, 0.44)],
        [rank(0, 0.1, 0.05), rank(1, 0.3, 0.05)],
    ):
        assert not any(reviews(*[ranks] * 10))


def test_independent_workers_are_compared_by_rate():
    pool = [member(f"w{n}", steps_per_second=rate) for n, rate in enumerate([10, 9, 10, 2.5])]
    assert reviews(*[pool] * 6)[-1] == {"w3": 4.0}


def test_no_flag_for_idle_unlike_or_thinly_measured_workers():
    fast = [member(f"w{n}", steps_per_second=10) for n in range(3)]
    strangers = [member(name, group="default", steps_per_second=10) for name in ("web-1", "web-2")]
    for workers in (
        [*fast, member("w3", steps_per_second=1, idle_share=0.9)],
        [*fast, member("w3", steps_per_second=1, phase_seconds={"eval": 1.0})],
        [*strangers, member("backup", group="default", steps_per_second=1)],
        [member(f"w{n}", steps_per_second=rate) for n, rate in enumerate([0.2, 0.2, 0.1])],
    ):
        assert not any(reviews(*[workers] * 10))


def flagged_in_a_pool(step, own_clock):
    """Four workers step for 5 minutes. The last has worked for `own_clock(now)` of those seconds."""
    agent, monitor = Agent("a:1", JudgeSettings(stall_timeout=600), 0.0), Monitor(0.0, whole_fleet=True)
    progress, flagged = {}, set()
    for now in (half / 2 for half in range(1, 600)):
        seen = []
        for name, worked in ("w0", now), ("w1", now), ("w2", now), ("w3", own_clock(now)):
            beats = Position(int(worked / step))
            at = progress.setdefault((name, beats), now)
            seen.append(
                Observation(incarnation=name, name=name, started_at=0, progress_at=at, position=beats)
            )
        agent.poll(seen, now)
        monitor.hear(agent.name, agent.reply(), now)
        monitor.step(now)
        flagged |= set(monitor.core.roster.groups["default"].troubled)
    return flagged


@pytest.mark.parametrize("step", [0.5, 2, 5])
def test_one_long_pause_makes_no_straggler_of_an_independent_worker_but_slow_steps_do(step):
    assert flagged_in_a_pool(step, lambda now: min(now, max(42, now - 180))) == set()
    assert flagged_in_a_pool(step, lambda now: now / 4) == {"w3"}
