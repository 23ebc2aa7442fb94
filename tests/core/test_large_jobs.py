"""A hang in a job too large to diagnose at one go, on simulated time."""

import pytest
from msgspec.structs import replace

from benchmarks.mesh import waits_of
from heartbeat.core.fleet.entries import Sample
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Kind
from heartbeat.core.model.waits import NO, Channel, Waits
from heartbeat.core.progress.large_jobs import LARGE_JOB, can_wait_for_a_ping, plainly_waits
from tests.core.world import World, rank, report

HOSTS, ON_HOST = 64, 8
RANKS = HOSTS * ON_HOST
HUNG = 301


def host(number, state="healthy", hung=None):
    ranks = [rank(n, state, world=RANKS) for n in range(number * ON_HOST, (number + 1) * ON_HOST)]
    if hung is None:
        return ranks
    return [replace(r, silence=10.1, waits=waits_of(r.rank, hung, RANKS, ON_HOST)) for r in ranks]


class Job(World):
    def __init__(self, hosts=HOSTS):
        super().__init__()
        for number in range(hosts):
            self.hear(f"n{number}:1", *host(number))
        self.wait(1)
        self.reads = 0

    def reply(self, number, reports, *, pushed):
        def read(reports):
            self.reads += 1
            return {each.incarnation: each for each in reports}

        self.revision += 1
        agent = f"n{number}:1"
        sample = Sample(self.now, reports, read)
        self.membership.heard(self.watched(agent), f"{agent}/1", self.revision, sample, pushed=pushed)
        self.scheduler.settle(self.now)

    def catch_up(self):
        for watched in self.membership.unread.targets():
            self.membership.catch_up(watched, lambda: self.scheduler.settle(self.now))
        self.wait(1)

    @property
    def group(self):
        return self.verdicts.groups["job"]


@pytest.fixture
def job():
    return Job()


def test_the_hung_rank_is_named_from_its_own_push_and_the_full_diagnosis_agrees(job):
    others = [number for number in range(HOSTS) if number != HUNG // ON_HOST]
    for number in others:
        job.reply(number, host(number, "stalled", HUNG), pushed=False)
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    assert (job.group.state, job.group.culprits) == ("stalled", (f"rank-{HUNG}",))
    assert job.reads < HOSTS / 2
    job.catch_up()
    assert job.group.counts == {State.WAITING: RANKS - 1, State.STALLED: 1}
    assert job.group.culprits == (f"rank-{HUNG}",)
    assert len(job.events(Kind.GROUP)) == 1


def test_a_stalled_rank_that_no_peer_waits_for_is_not_named_early(job):
    ranks = host(HUNG // ON_HOST)
    ranks[HUNG % ON_HOST] = host(HUNG // ON_HOST, "stalled", HUNG)[HUNG % ON_HOST]
    job.reply(HUNG // ON_HOST, ranks, pushed=True)
    assert not job.group.failing


@pytest.mark.parametrize(("heard", "culprits"), [(HOSTS, (f"rank-{HUNG}",)), (HOSTS - 1, ())])
def test_early_naming_needs_the_whole_job_but_no_diagnosis_of_it(heard, culprits):
    job = Job(hosts=HOSTS // 2)
    for number in range(HOSTS // 2, heard):
        job.reply(number, host(number), pushed=False)
    assert job.group.missing
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    assert job.group.culprits == culprits


def test_a_diagnosis_from_before_the_hang_does_not_undo_the_naming(job):
    scheduler = job.scheduler
    turn = scheduler.begin(scheduler.groups["job"], job.now)
    for entry in turn.group.entries.values():
        turn.add(entry)
    job.now += 0.1
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    list(scheduler.publish(turn, scheduler.conclude(turn, job.now), job.now))
    scheduler.end(turn, job.now)
    assert job.group.culprits == (f"rank-{HUNG}",)
    assert scheduler.due(job.now + 1) == [turn.group]


def test_a_crash_during_a_diagnosis_is_not_overwritten_by_it(job):
    scheduler = job.scheduler
    turn = scheduler.begin(scheduler.groups["job"], job.now)
    for entry in turn.group.entries.values():
        turn.add(entry)
    job.reply(0, [rank(0, "crashed", world=RANKS), *host(0)[1:]], pushed=True)
    list(scheduler.publish(turn, scheduler.conclude(turn, job.now), job.now))
    scheduler.end(turn, job.now)
    assert job.states()["rank-0"] == "crashed"
    job.wait(1)
    assert job.group.culprits == ("rank-0",)


@pytest.mark.parametrize("lost", [False, True])
def test_no_change_is_lost_among_pushes_that_are_put_aside(job, lost):
    for number in range(HOSTS - 1):
        job.reply(number, host(number), pushed=True)
    last = HOSTS - 1
    job.reply(last, [*host(last), report("helper", "crashed")], pushed=True)
    assert "helper" not in job.states()
    if lost:
        job.miss(f"n{last}:1")
    else:
        job.reply(last, [*host(last), report("helper", incarnation="helper.2")], pushed=True)
        job.catch_up()
    told = [event.state for event in job.events(Kind.STATE) if event.worker == "helper"]
    assert told == (["crashed"] if lost else ["crashed", "healthy"])


def test_only_the_hung_ranks_host_pushes_and_has_stacks_read():
    def stalled(number, world):
        ranks = [rank(n, "stalled", world=world) for n in range(number * ON_HOST, (number + 1) * ON_HOST)]
        return [replace(r, waits=waits_of(r.rank, HUNG, world, ON_HOST)) for r in ranks]

    world = 2 * LARGE_JOB
    hosts = {number: stalled(number, world) for number in range(world // ON_HOST)}
    healthy = {n: [replace(r, state=State.HEALTHY, waits=None) for r in ranks] for n, ranks in hosts.items()}
    assert [r.rank for ranks in hosts.values() for r in ranks if not plainly_waits(r)] == [HUNG]
    assert [n for n in hosts if not can_wait_for_a_ping(healthy[n], hosts[n])] == [HUNG // ON_HOST]
    assert not can_wait_for_a_ping(hosts[0], healthy[0])
    assert not can_wait_for_a_ping(hosts[0], [replace(hosts[0][0], state=State.CRASHED), *hosts[0][1:]])
    assert not any(map(plainly_waits, stalled(0, LARGE_JOB)))


@pytest.mark.parametrize(
    "waits",
    [
        Waits((Channel("0", "0-1023", 5, 4),)),  # Counts alone, which a held GIL leaves out of date.
        Waits((Channel("0:1>0", "0,1", 5, 4, "recv", "", "train.py:9"),)),  # It may have been posted ahead.
        Waits((Channel("0", "0-1023", 5, 4, "all_reduce", "", "train.py:9"),), NO),
    ],
)
def test_a_rank_that_may_be_in_its_own_code_has_its_stacks_read(waits):
    assert not plainly_waits(replace(rank(0, "stalled", world=1024), waits=waits))
