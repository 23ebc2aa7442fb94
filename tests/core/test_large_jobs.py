"""A hang in a job too large to diagnose at one go, on simulated time."""

import pytest
from msgspec.structs import replace

from benchmarks.accuracy.simulated_standstill import one_hang
from heartbeat.core.fleet.core import at_once
from heartbeat.core.fleet.entries import Sample
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Kind
from heartbeat.core.model.waits import Channel
from heartbeat.core.progress.calm import is_urgent
from tests.core.world import World, rank, report

HOSTS, ON_HOST = 256, 8
RANKS = HOSTS * ON_HOST
HUNG = 1301


def host(number, state="healthy", hung=None):
    ranks = [rank(n, state, world=RANKS) for n in range(number * ON_HOST, (number + 1) * ON_HOST)]
    if hung is None:
        return ranks
    standings = [one_hang(r.rank, hung, RANKS, ON_HOST) for r in ranks]
    return [
        replace(r, silence=10.1, stance=replace(r.stance, marks=(), channels=channels, call=call))
        for r, (channels, call) in zip(ranks, standings, strict=True)
    ]


class Job(World):
    """Its passes are taken at once, unless `put_off` is a list to keep them in."""

    def __init__(self, hosts=HOSTS):
        super().__init__()
        self.reads, self.put_off = 0, []
        for number in range(hosts):
            self.reply(number, host(number), pushed=None)
        self.finish()
        self.wait(1)
        self.reads = 0

    def start(self, kind, workers, steps):
        if self.put_off is None:
            return at_once(kind, workers, steps)
        self.put_off.append(steps)
        return False

    def finish(self):
        passes, self.put_off = self.put_off, None
        for steps in passes:
            at_once(None, 0, steps)

    def reply(self, number, reports, *, pushed):
        def read(reports):
            self.reads += 1
            return {each.incarnation: each for each in reports}

        self.revision += 1
        agent = f"n{number}:1"
        sample = Sample(self.now, reports, read)
        self.membership.heard(self.watched(agent), f"{agent}/1", self.revision, sample, pushed=pushed)
        self.monitor.core.step(self.now, self.start)

    @property
    def group(self):
        return self.verdicts.groups["job"]


@pytest.fixture
def job():
    return Job()


def test_the_hung_rank_is_named_before_most_of_its_peers_are_read(job):
    job.put_off = []
    for number in set(range(HOSTS)) - {HUNG // ON_HOST}:
        job.reply(number, host(number, "stalled", HUNG), pushed=False)
    job.finish()
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    assert (job.group.state, job.group.culprits) == ("stalled", (f"rank-{HUNG}",))
    assert job.reads < 0.6 * HOSTS
    job.wait(1)
    assert job.group.counts == {State.WAITING: RANKS - 1, State.STALLED: 1}
    assert (job.group.culprits, len(job.events(Kind.GROUP)), len(job.incidents)) == ((f"rank-{HUNG}",), 1, 1)


def test_a_monitor_that_restarts_in_the_hang_keeps_its_one_incident(job):
    job.put_off = []
    for number in range(HOSTS):
        job.reply(number, host(number, "stalled", HUNG), pushed=False)
    job.finish()
    job.wait(1)
    job.restart()
    for first in range(0, HOSTS, HOSTS // 4):
        job.put_off = []
        for number in range(first, first + HOSTS // 4):
            job.reply(
                number, [replace(r, age=r.age + 6) for r in host(number, "stalled", HUNG)], pushed=False
            )
        job.finish()
        job.wait(1)
        assert (job.group.state, job.group.culprits) == ("stalled", (f"rank-{HUNG}",))
    assert [(one.culprits, one.ended) for one in job.incidents] == [((f"rank-{HUNG}",), None)]


def test_a_stalled_rank_that_no_peer_waits_for_is_not_named(job):
    ranks = host(HUNG // ON_HOST)
    ranks[HUNG % ON_HOST] = host(HUNG // ON_HOST, "stalled", HUNG)[HUNG % ON_HOST]
    job.reply(HUNG // ON_HOST, ranks, pushed=True)
    assert not job.group.failing


def test_nobody_is_named_while_a_host_has_never_been_heard():
    job = Job(hosts=HOSTS - 1)
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    assert job.group.culprits == ()


def test_a_crash_during_a_diagnosis_is_shown_at_once_and_not_overwritten_by_it(job):
    job.put_off = []
    job.reply(1, host(1, "idle"), pushed=True)
    (steps,) = job.put_off
    next(computation for computation in steps if computation)()
    job.reply(0, [rank(0, "crashed", world=RANKS), *host(0)[1:]], pushed=True)
    assert job.states()["rank-0"] == "crashed"
    job.finish()
    assert job.states()["rank-0"] == "crashed"
    job.wait(0.01)
    assert job.group.culprits == ("rank-0",)


@pytest.mark.parametrize("lost", [False, True])
def test_no_change_is_lost_among_pushes_that_are_put_aside(job, lost):
    job.put_off = []
    for number in range(HOSTS - 1):
        job.reply(number, host(number), pushed=True)
    last = HOSTS - 1
    job.reply(last, [*host(last), report("helper", "crashed")], pushed=True)
    assert "helper" not in job.states()
    if lost:
        job.miss(f"n{last}:1")
    else:
        job.reply(last, [*host(last), report("helper", incarnation="helper.2")], pushed=True)
        job.wait(1)
    told = [event.state for event in job.events(Kind.STATE) if event.worker == "helper"]
    assert told == (["crashed"] if lost else ["crashed", "healthy"])


def test_only_the_hung_ranks_host_pushes():
    hung = {number: host(number, "stalled", HUNG) for number in range(HOSTS)}
    assert [number for number in hung if is_urgent(host(number), hung[number])] == [HUNG // ON_HOST]
    assert is_urgent(hung[0], host(0))
    assert is_urgent(hung[0], [replace(hung[0][0], state=State.CRASHED), *hung[0][1:]])


def test_a_rank_that_is_seen_in_its_own_code_is_pushed_whatever_it_has_left_running():
    posted = Stance(doing=Doing.STILL, examined=True, channels=(Channel("0:1>0", "0,1", 5, 4, "recv"),))
    assert is_urgent([rank(0)], [replace(rank(0, "stalled"), stance=posted)])


def test_a_first_failure_does_not_queue_behind_a_diagnosis_under_way(job):
    job.put_off = []
    for number in set(range(HOSTS)) - {HUNG // ON_HOST}:
        job.reply(number, host(number, "stalled", HUNG), pushed=False)
    job.now += 1
    job.monitor.core.step(job.now, job.start)
    for steps in job.put_off:
        next((computation for computation in steps if computation), lambda: None)()
    assert job.group.culprits == () and job.monitor.core.roster.groups["job"].under_way
    job.reply(HUNG // ON_HOST, host(HUNG // ON_HOST, "stalled", HUNG), pushed=True)
    assert job.group.culprits == (f"rank-{HUNG}",)
    job.put_off.reverse()  # The diagnosis that was replaced goes on last, and must show nothing.
    job.finish()
    assert job.group.culprits == (f"rank-{HUNG}",)
    job.wait(1)
    assert job.group.counts == {State.WAITING: RANKS - 1, State.STALLED: 1}
