from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.simulated_cluster import Cluster, watch
from benchmarks.accuracy.simulated_job import SHARES, STYLES, Fault, Job, run_job
from heartbeat.core.diagnosis.group import diagnose
from heartbeat.core.model.observation import Activity, Ending, Observation, Position, Role
from heartbeat.core.model.states import ENDED, FAILING, State
from heartbeat.core.model.verdict import Member, Outage
from heartbeat.core.model.waits import Channel, Waits
from heartbeat.core.progress.judge import Judge, JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from tests.core.moves import may_move


def any_observation(random, name, incarnation, now):
    def rarely():
        return random.random() < 0.1

    def some_time():
        return now - random.choice([0, 1, 30, 30])

    position = Position(*(random.randrange(3) for _ in range(3)), random.randrange(-1, 2))
    entered, operation = random.randrange(3), random.choice(["", "barrier", "recv"])
    waits = Waits((Channel("0", "0-2", entered, random.randrange(entered + 1), operation),))
    phases = random.sample(["data", "save", "idle"], random.randrange(3))
    return Observation(
        incarnation=incarnation,
        name=name,
        role=random.choice(list(Role)) if rarely() else Role.WORKER,
        started_at=now - 40,
        rank=int(name[-1]),
        world_size=4 if rarely() else 3,
        lockstep=not rarely(),
        stopped=rarely(),
        ending=Ending(some_time(), rarely(), "", random.choice([0, 9, 15]), rarely()) if rarely() else None,
        failure="bad" if rarely() else "",
        progress_at=None if rarely() else some_time(),
        position=position,
        waits=random.choice([waits, None]),
        activities=tuple(Activity(p, some_time(), 5 if rarely() else None, p == "idle") for p in phases),
        backlog=random.randrange(2),
    )


@settings(max_examples=150)
@given(st.integers(), st.sampled_from([None, 1.0]))
def test_any_order_of_observations_gives_only_legal_moves(seed, stall_timeout):
    random, now = Random(seed), 0.0
    pauses = Pauses(-100.0, period=1000)
    judges = {f"rank-{n}": Judge(JudgeSettings(20, stall_timeout)) for n in range(3)}
    lives, members, shown = dict.fromkeys(judges, 0), {}, {}
    for _ in range(60):
        now += random.choice([0, 0.25, 3, 20])
        name = random.choice(list(judges))
        if random.random() < 0.3 or (name in members and members[name].report.state in ENDED):
            lives[name], judges[name] = lives[name] + 1, judges[name].successor()
        seen, held = any_observation(random, name, f"{name}.{lives[name]}", now), random.random() < 0.1
        report = judges[name].judge(seen, now, pauses, draining=random.choice(["", "", "told"]), held=held)
        outage = Outage(State.UNREACHABLE, "timed out", now) if random.random() < 0.1 else None
        members[name] = Member(name=name, host="h", report=report, seen_at=now, outage=outage, held=held)
        found = diagnose(list(members.values()), now, whole_fleet=random.random() < 0.8)
        assert not (held and report.actionable)
        assert found.summary
        for member in members.values():
            verdict = found.verdicts.get(member.name) or member.alone()
            assert may_move(shown.get(member.report.incarnation, verdict.state), verdict.state)
            shown[member.report.incarnation] = verdict.state
            if verdict.state is State.WAITING:
                assert member.report.lockstep
                assert verdict.waiting_for
                assert member.name not in (*verdict.waiting_for, *found.culprits)
            if verdict.state in FAILING:
                assert found.state in FAILING


@settings(max_examples=50)
@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=12), st.sampled_from([None, 0.5, 30.0]))
def test_a_worker_that_keeps_the_deadline_it_is_shown_is_never_accused(shares, stall_timeout):
    judge, now = Judge(JudgeSettings(60, stall_timeout)), 0.0
    pauses = Pauses(now, period=1e12)
    for beats, share in enumerate(shares, 1):
        seen = Observation(incarnation="a", name="w", started_at=0, progress_at=now, position=Position(beats))
        began = now
        while now - began <= 0.99 * share * (report := judge.judge(seen, now, pauses)).deadline:
            assert report.state is State.HEALTHY
            now += report.deadline / 20


@settings(max_examples=40)
@given(
    job=st.builds(
        Job,
        ranks=st.integers(2, 5),
        style=st.sampled_from(list(STYLES)),
        step=st.floats(0.2, 1),
        buffers=st.booleans(),
    ),
    hosts=st.integers(1, 2),
    fault=st.builds(
        Fault,
        kind=st.sampled_from(["hang", "freeze"]),
        rank=st.integers(0, 1),
        at=st.floats(8, 10),
        where=st.sampled_from(list(SHARES)),
        lasts=st.floats(1, 16),
    ),
    seed=st.integers(),
)
def test_a_rank_that_only_waits_is_never_a_culprit(job, hosts, fault, seed):
    job.faults, random = [fault], Random(seed)
    for look in watch(Cluster(hosts, latency=0.05), run_job(job, random, 32), job.ranks, random, 32):
        assert set(look.group.culprits) <= {f"rank-{fault.rank}"}
