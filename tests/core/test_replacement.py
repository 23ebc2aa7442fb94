"""Replicas that come and go, on simulated time."""

from itertools import groupby

import pytest

from heartbeat.core.fleet.replacement import kind_of
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.target import JOINED
from heartbeat.core.model.view import Kind
from tests.core.world import RETENTION, World, report


class Fleet(World):
    """Each replica has a sidecar of its own, which has joined the monitor."""

    prefix = JOINED

    def __init__(self, *names, children=0):
        super().__init__()
        self.began = {}
        for name in names:
            self.start(name, children)
            self.wait(1)
        self.wait(600)
        for name in names:
            self.tell(name, children=children)

    group = property(lambda self: self.verdicts.groups["default"])

    def start(self, name, children=0, state="healthy"):
        self.began[name] = self.now
        self.tell(name, state, children)

    def tell(self, name, state="healthy", children=0, **more):
        age = self.now - self.began[name]
        pool = [report(f"{name}-child-{n + 1}", "idle", age=age) for n in range(children)]
        self.hear(self.prefix + name, report(name, state, age=age, command=True, **more), *pool)

    def lose(self, *names):
        for name in names:
            self.miss(self.prefix + name)
        self.wait(20)


def test_a_killed_replica_pages_until_it_is_replaced_and_takes_its_children_along():
    fleet = Fleet("pod-a", "pod-b", children=3)
    fleet.lose("pod-a")
    fleet.start("pod-c", state="starting")
    fleet.wait(5)
    assert fleet.group.confirmed
    fleet.tell("pod-c", "idle", children=1)
    assert (fleet.group.failing, fleet.group.confirmed) == (False, False)
    assert {event.reason for event in fleet.events(Kind.GONE)} == {"replaced by pod-c"}
    assert [name for name in fleet.states() if "pod-a" in name] == []
    assert [incident.ended is not None for incident in fleet.incidents] == [True]


@pytest.mark.parametrize("restart", [False, True], ids=["", "across a restart of the monitor"])
def test_one_newcomer_replaces_only_one(restart):
    fleet = Fleet("web-a", "web-b", "web-c", "web-d", "web-e")
    fleet.lose("web-a", "web-b")
    fleet.start("web-f")
    if restart:
        fleet.restart()
        fleet.lose("web-b")
    fleet.tell("web-f")
    fleet.wait(5)
    assert fleet.group.culprits == ("web-b",)
    fleet.start("web-g")
    assert not fleet.group.failing


@pytest.mark.parametrize("restart_after", ["the death", "the newcomer's start", "the replacement"])
def test_a_replaced_worker_stays_off_the_list_though_its_agent_goes_on_reporting_it(restart_after):
    world, began = World(), World().now

    def hear(newcomer=None):
        since = world.now - began
        workers = [report("web-b", "crashed", signal=9, age=500 + since, state_age=since)]
        workers += [report("web-c", newcomer, age=since - 5)] if newcomer else []
        world.hear("a:1", *workers)
        world.wait(6)

    for event, newcomer in (
        ("the death", None),
        ("the newcomer's start", "starting"),
        ("the replacement", "idle"),
    ):
        hear(newcomer)
        if event == restart_after:
            world.restart()
    hear("idle")
    assert world.states() == {"web-c": "idle"}
    assert [incident.ended is not None for incident in world.incidents] == [True]
    world.wait(RETENTION)
    assert not world.monitor.facts.recall_all("forgotten/")


def test_a_replica_that_is_killed_at_the_end_of_its_grace_never_pages():
    fleet = Fleet("web-a", "web-b")
    fleet.start("web-c")
    fleet.wait(20)
    for name in "web-a", "web-b":
        fleet.tell(name, "draining")
    fleet.wait(90)
    for name in "web-a", "web-b":
        fleet.tell(name, "draining", state_age=90)
    fleet.lose("web-a", "web-b")
    assert (fleet.group.culprits, fleet.group.confirmed) == (("web-b",), False)


def test_a_sibling_is_no_replacement_even_when_it_restarts():
    fleet = Fleet()
    for name in "web-a", "web-b":
        fleet.start(name)
        fleet.wait(2)
    fleet.wait(20)
    fleet.tell("web-a", "crashed", signal=9)
    fleet.wait(5)
    fleet.hear(JOINED + "web-b", report("web-b", incarnation="again", restarts=1))
    assert fleet.group.culprits == ("web-a",)


@pytest.mark.parametrize(
    ("ending", "newcomer", "replaced"),
    [
        ({"signal": 9}, "shard-b", True),
        ({"signal": 9}, "report", False),
        ({"signal": 9, "expect_every": 60}, "shard-b", False),
        ({"raised": True}, "shard-b", False),
    ],
)
def test_another_job_does_not_hide_a_crash(ending, newcomer, replaced):
    fleet = Fleet("shard-a")
    fleet.tell("shard-a", "crashed", **ending)
    fleet.wait(5)
    fleet.start(newcomer)
    assert fleet.group.failing is not replaced


@pytest.mark.parametrize("lead", [30, -30], ids=["before the death", "after it"])
@pytest.mark.parametrize(
    ("lost", "newcomer", "replaced"),
    [
        ("shard-1", "shard-2", False),
        ("shard1", "shard12", False),
        ("db0", "db1", False),
        ("shard.2", "shard.3", False),
        ("serve-db-0", "serve-db-1", False),
        ("job-3-x2k4q", "job-4-b7wzq", False),
        ("job-1203-x2k4q", "job-1204-b7wzq", False),
        ("shard-1-child-1", "shard-2-child-1", False),
        ("job-3-x2k4q", "job-3-bcd24", True),
        ("web-7d9f-x2k4q", "web-5c6bd8f-24567", True),
        ("web-7d9f-x2k4q-child-3", "web-5c6b-b7wzq-child-1", True),
        ("worker-31337", "worker-8042", True),
        ("worker-70", "worker-71", True),
        ("celery@ip-10-0-1-5", "celery@ip-10-0-2-77", True),
        ("web-3f9a1c0d-1234-4567-8901-e07b55a1c9d3", "web-0c1d2e3f-77aa-4001-9d2c-0123456789ab", True),
        ("web", "web.2", True),
    ],
)
def test_the_members_of_a_numbered_set_do_not_replace_each_other(lost, newcomer, replaced, lead):
    fleet = Fleet(lost)
    steps = [
        lambda: fleet.hear(JOINED + "new", report(newcomer, pid=71)),
        lambda: fleet.tell(lost, "crashed", signal=9, pid=70),
    ]
    for step in steps if lead > 0 else reversed(steps):
        step()
        fleet.wait(abs(lead))
    assert (fleet.group.failing, fleet.group.confirmed) == (not replaced, not replaced)


def test_a_target_that_is_still_on_the_list_is_not_replaced():
    fleet = Fleet()
    fleet.prefix = ""
    fleet.start("node-a")
    fleet.lose("node-a")
    fleet.start("node-b")
    assert fleet.group.failing
    fleet.membership.unwatch(fleet.watched("node-a"), fleet.now)
    fleet.wait(2)
    assert not fleet.group.failing


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("web-7d9f8c6b5-xkzpq", "web-5c6bd-2x4vw", True),
        ("celery@ip-10-0-1-5", "celery@ip-10-0-2-77", True),
        ("worker1", "Worker12", True),
        ("3f9a1c0de2b4", "e07b55a1c9d3", True),
        ("backup1", "report2", False),
        ("web-1", "web-1-child-1", False),
        ("备份-1", "报告-2", False),
    ],
)
def test_which_names_are_of_one_kind(one, other, alike):
    assert (kind_of(one) == kind_of(other)) is alike


def test_lulls_in_the_traffic_are_shown_and_are_no_events():
    world = World()
    for state in "starting", "healthy", "idle", "healthy", "idle":
        world.hear("a:1", report(state=state))
        assert world.states() == {"w": state}
    world.hear("a:1", report(state="stalled"))
    changes = [(event.previous, event.state) for event in world.events(Kind.STATE)]
    assert changes == [(None, "starting"), ("starting", "healthy"), ("idle", "stalled")]


def test_a_worker_that_its_framework_ends_again_and_again_pages_once_until_that_stops():
    world, confirmed = World(), []

    def stay(state, seconds, life):
        world.hear("a:1", report("child", state, f"life-{life}", coverage=Coverage.ADAPTER))
        for _ in range(seconds):
            world.wait(1)
            confirmed.append(world.verdicts.groups["default"].confirmed)

    for life, lull in enumerate([1, 10, 10, 10, 45, 30]):
        for state, seconds in ("healthy", lull), ("stalled", 20), ("crashed", 5):
            stay(state, seconds, life)
    stay("healthy", 70, "last")
    assert [len(list(run)) for yes, run in groupby(confirmed) if yes] == [5, 5, pytest.approx(225, abs=2)]
    assert (len(world.incidents), confirmed[-1]) == (1, False)


@pytest.mark.parametrize("before", ["healthy", "stalled"])
def test_workers_that_die_in_turn_are_one_incident_and_the_lulls_say_how(before):
    world = World()

    def child(name, second):
        life, age = divmod(second, 50)
        state = "crashed" if age >= 45 else before if age >= 25 else "healthy"
        return report(
            name,
            state,
            f"{name}.{life}",
            reason="its timeout",
            age=age,
            restarts=life,
            coverage=Coverage.ADAPTER,
        )

    for second in range(200):
        world.hear("a:1", child("child-1", second + 72), child("child-2", second + 50))
        world.wait(1)
    world.hear("a:1", child("child-1", 500), child("child-2", 500))
    group = world.verdicts.groups["default"]
    assert (group.confirmed, len(world.incidents)) == (True, 1)
    assert group.summary.endswith("not at this moment (its timeout)")


def test_hangs_between_the_deaths_and_a_stalled_master_are_part_of_a_crash_loop():
    """As under gunicorn on gevent, whose worker may look well between the signal of a timeout and its death."""
    world, told = World(), []
    for second in range(200):
        life, age = divmod(second, 40)
        state = "crashed" if age >= 35 else "stalled" if 15 <= age < 25 else "healthy"
        reason = "its timeout" if state == "crashed" else ""
        child = report("child", state, f"child.{life}", reason=reason, age=age, coverage=Coverage.ADAPTER)
        master = report("master", "stalled" if second > 55 and age < 30 else "healthy", command=True)
        world.hear("a:1", master, child)
        world.wait(1)
        group = world.verdicts.groups["default"]
        told.append(group.confirmed and "its timeout" in group.summary)
    assert all(told[116:])  # From its third death.
    troubles = world.verdicts.episodes.of("default")
    assert len({episode.incident for subject, episode in troubles.items() if subject.worker}) == 1


@pytest.mark.parametrize(
    ("deaths", "pages_at"),
    [
        ([(65, 106), (69, 106)], 106),
        ([(65, 106), (85, 126), ()], 126),
        ([(65, 106, 146)], 146),
        ([(65, 106)], None),
        ([(65, 106), ()], None),
        ([(65,), (106,)], None),
        ([(65, 106), (69,)], None),
        ([(65, 72), (65, 72)], None),
        ([(5, 46), (130, 170)], None),
        ([(65, 106), (69, 106), (), (), ()], None),
    ],
)
def test_a_second_death_is_a_crash_loop_only_if_most_of_the_pool_has_had_one(deaths, pages_at):
    world, confirmed = World(), ""

    def child(number, second):
        life = sum(at + 5 <= second for at in deaths[number])
        state = "crashed" if any(at <= second < at + 5 for at in deaths[number]) else "healthy"
        return report(
            f"child-{number}", state, f"{number}.{life}", age=500 + second, coverage=Coverage.ADAPTER
        )

    for second in range(230):
        world.hear("a:1", *(child(number, second) for number in range(len(deaths))))
        world.wait(1)
        confirmed += "y" if world.verdicts.groups["default"].confirmed else "n"
    assert confirmed.find("y" * 15) == (pages_at or -1)  # The shipped alert waits for so long.
    assert confirmed.endswith("n")


@pytest.mark.parametrize(
    ("lines", "told"),
    [
        (["app.py:7", "app.py:7", ""], "app.py:7"),
        (["app.py:7", "", ""], "app.py:7"),
        (["app.py:9", "app.py:7", "app.py:7", ""], "app.py:7"),
        (["app.py:9", "app.py:7", ""], ""),
        (["", "", ""], ""),
    ],
)
def test_a_pool_is_given_the_line_of_most_that_have_one(lines, told):
    world = World()
    world.hear("a:1", *(report(f"w{n}", "stalled", location=line) for n, line in enumerate(lines)))
    assert world.verdicts.groups["default"].summary.partition(" at app.py:")[2] == told[7:]
