from msgspec.structs import replace

from heartbeat.core.diagnosis.stragglers import Stragglers
from heartbeat.core.model.observation import Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member


def member(name, **more):
    report = Report(name=name, incarnation=name, state=State.HEALTHY, **{"group": "job", **more})
    return Member(name=name, host="node1", report=report, seen_at=0.0)


def rank(number, compute, wait, collectives=2):
    position = Position(collectives_per_step=collectives)
    return member(
        f"rank-{number}", lockstep=True, compute_seconds=compute, wait_seconds=wait, position=position
    )


def reviews(*rounds, steps=20):
    def after(member, beats):
        return replace(
            member, report=replace(member.report, position=replace(member.report.position, beats=beats))
        )

    stragglers = Stragglers()
    return [
        stragglers.review([after(m, n * steps) for m in members], 5.0 * n, 1.5)
        for n, members in enumerate(rounds)
    ]


def test_of_two_ranks_the_one_that_waits_least_is_flagged_once_it_lasts():
    slow, even = [rank(0, 0.08, 0.16), rank(1, 0.24, 0.0)], [rank(0, 0.08, 0.0), rank(1, 0.08, 0.0)]
    flagged = {"rank-1": 3.0}
    assert reviews(slow, slow, slow, even, even) == [{}, {}, flagged, flagged, {}]
    assert not any(reviews(*[slow, slow, even] * 4))
    assert not any(reviews(*[slow] * 10, steps=0))


def test_no_flag_for_jitter_other_stages_or_slowness_that_nobody_waits_for():
    for ranks in (
        [rank(0, 0.002, 0.004), rank(1, 0.006, 0.0)],
        [rank(0, 0.1, 0.2), rank(1, 0.3, 0.0, collectives=4)],
        [rank(0, 0.1, 0.05), rank(1, 0.3, 0.05)],
    ):
        assert not any(reviews(*[ranks] * 10))


def test_independent_workers_are_compared_by_rate():
    pool = [member(f"w{n}", steps_per_second=rate) for n, rate in enumerate([10, 9, 10, 2.5])]
    assert reviews(*[pool] * 5)[-1] == {"w3": 4.0}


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
