"""Children and their parents, from observations to the table, on simulated time."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.poller import Poller
from heartbeat.agent.sources.base import Source
from heartbeat.core.model.observation import Activity, Ending, Observation, Outcomes, PhaseTotals, Role
from heartbeat.core.model.work import Work
from heartbeat.core.privacy import Ours
from heartbeat.core.progress.endings import EXEC
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable


class Pool(Source):
    """A source, with the poller and the table that an agent would give it."""

    def __init__(self):
        self.seen, self.asked, self.listings = {}, set(), []
        self.now = 1000.0
        self.poller = Poller([self], Merger())
        self.table = WorkerTable(JudgeSettings(startup_timeout=60), 3600, self.now)

    def poll(self, now):
        return list(self.seen.values())

    def forget(self, incarnation):
        del self.seen[incarnation]

    def request_stop(self, incarnation):
        self.asked.add(incarnation)

    def start_one(self, process, name="child-1", **more):
        more = {"role": Role.CHILD, "parent": "master"} | more
        self.seen[process] = Observation(incarnation=process, name=name, started_at=self.now, **more)
        self.now += 0.001

    def start_master(self, **more):
        self.start_one("master", "master", role=Role.WORKER, parent="", **more)

    def change(self, process, **changes):
        self.seen[process] = replace(self.seen[process], **changes)

    def end(self, process, signal=0):
        self.change(process, ending=Ending(self.now, not signal, Ours(f"signal {signal}"), signal))

    def wait(self, seconds=0.25):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.table.step(self.poller.poll(self.now)[0], self.now)
            self.poller.forget(self.table.settled)
            self.listings.append({r.name: (r.incarnation, r.state, r.restarts) for r in self.table.reports})
        return {report.name: report for report in self.table.reports}


def test_a_process_for_each_job_is_one_row_that_learns_and_then_goes():
    pool = Pool()
    for job in range(200):
        pool.start_one(f"p{job}", progress_at=pool.now, phases={"job": PhaseTotals(1, 0.1)})
        pool.end(f"p{job}")
        if job % 3 == 0:
            pool.wait()
    assert pool.wait()["child-1"].phase_seconds["job"] > 19.9
    assert all(listing == {"child-1": ("p0", "idle", 0)} for listing in pool.listings)
    assert (pool.wait(6), pool.seen) == ({}, {})
    pool.start_one("late", progress_at=pool.now, activities=(Activity("job", pool.now),))
    report = pool.wait(11)["child-1"]
    assert (report.state, report.restarts) == ("stalled", 0)


def test_the_row_of_a_worker_that_forks_for_each_job_stays_while_it_lives():
    pool = Pool()
    for job in ("first", "second"):
        pool.start_one(job, outcomes=Outcomes(1), parent_lives=True)
        pool.end(job)
    report = pool.wait(600)["child-1"]
    assert (report.state, report.work_completed) == ("idle", 2)
    pool.change("second", parent_lives=False)
    assert pool.wait() == {}


def test_a_reload_in_which_old_and_new_overlap_changes_nothing():
    pool = Pool()
    pool.start_one("old")
    pool.wait()
    pool.start_one("new")
    pool.wait(2)
    pool.end("old", signal=15)
    pool.wait(10)
    assert all(listing == {"child-1": ("old", "idle", 0)} for listing in pool.listings)
    pool.poller.request_stop(["old"])
    assert (pool.asked, list(pool.seen)) == ({"new"}, ["new"])
    pool.end("new")
    assert pool.wait()["child-1"].state == "finished"
    pool.wait(4)
    assert pool.seen == {}


def test_a_master_that_reloads_by_exec_keeps_its_childrens_rows():
    pool = Pool()
    pool.start_master()
    pool.start_one("old")
    pool.wait()
    pool.end("old")
    pool.change("master", ending=Ending(pool.now, True, Ours(EXEC)))
    pool.wait(2)
    pool.start_one("new")
    pool.wait(2)
    assert {listing["child-1"] for listing in pool.listings} == {("old", "idle", 0)}


def test_a_server_with_steady_short_requests_is_healthy_and_then_idle():
    pool = Pool()
    pool.start_one("server")
    for done in range(1, 20):
        pool.change("server", progress_at=pool.now, outcomes=Outcomes(done))
        assert pool.wait(0.5)["child-1"].state == "healthy"
    assert pool.wait(2)["child-1"].state == "idle"


def test_the_work_of_a_process_that_comes_and_goes_beside_the_rows_own_is_counted():
    pool = Pool()
    pool.start_one("lasting", outcomes=Outcomes(1))
    for job in range(3):
        pool.start_one(f"p{job}", outcomes=Outcomes(1))
        pool.end(f"p{job}")
        assert pool.wait()["child-1"].work_completed == 2 + job
    assert {listing["child-1"][0] for listing in pool.listings} == {"lasting"}


def test_a_long_overlap_shows_both_and_leaves_one():
    pool = Pool()
    pool.start_one("old")
    pool.start_one("new")
    assert sorted(pool.wait(6)) == ["child-1", "child-1.2"]
    pool.end("old")
    assert [(name, report.restarts) for name, report in pool.wait().items()] == [("child-1", 0)]


def test_an_old_process_that_is_killed_after_a_long_overlap_gives_up_its_row():
    pool = Pool()
    pool.start_one("old")
    pool.wait()
    pool.start_one("new")
    assert sorted(pool.wait(30)) == ["child-1", "child-1.2"]
    pool.end("old", signal=9)
    assert pool.wait()["child-1"].state == "crashed"
    assert [(name, r.state, r.restarts) for name, r in pool.wait(6).items()] == [("child-1", "idle", 1)]
    pool.poller.request_stop([pool.table.reports[0].incarnation])
    assert pool.asked == {"new"}


def test_a_crash_stays_until_a_successor_comes_and_counts_as_a_restart():
    pool = Pool()
    pool.start_one("first")
    pool.end("first")
    pool.start_one("second")
    pool.wait()
    pool.end("second", signal=9)
    assert (pool.wait(30)["child-1"].state, pool.seen) == ("crashed", {})
    pool.start_one("third")
    pool.wait()
    assert pool.listings[-1] == {"child-1": ("third", "idle", 1)}


def test_a_crash_is_shown_although_its_successor_comes_at_once():
    pool = Pool()
    pool.start_one("first")
    pool.wait()
    pool.end("first", signal=9)
    pool.start_one("second")
    pool.wait(6)
    assert [listing["child-1"] for listing in pool.listings[1:]] == (
        [("first", "crashed", 0)] * 20 + [("second", "idle", 1)] * 4
    )


def test_failures_are_counted_across_processes():
    pool = Pool()
    for job in range(6):
        pool.start_one(f"p{job}", outcomes=Outcomes(0, 1, "KeyError", "mail", {"mail": Work(0, 1, 0.5)}))
        pool.end(f"p{job}")
        report = pool.wait(2)["child-1"]
    assert (report.reason, report.work) == (
        "most of its work in mail fails: KeyError",
        {"mail": Work(0, 6, 3)},
    )
    pool.start_one("good", outcomes=Outcomes(1, by_name={"mail": Work(1)}))
    assert pool.wait(10)["child-1"].state == "idle"


def test_a_parent_that_only_supervises_is_judged_on_life_and_takes_its_children_along():
    pool = Pool()
    pool.start_master()
    pool.start_one("one")
    pool.start_one("two", "child-2")
    assert pool.wait(100)["master"].reason == "alive"
    pool.end("one")
    pool.wait()
    pool.end("master")
    pool.end("two", signal=9)
    assert {report.state for report in pool.wait().values()} == {"finished"}


def test_a_backlog_is_overdue_only_when_no_child_works_it_off():
    pool = Pool()
    pool.start_master(progress_at=pool.now, activities=(Activity("idle", pool.now, idle=True),), backlog=9)
    pool.start_one("one", progress_at=pool.now, activities=(Activity("task", pool.now, 60),))
    assert pool.wait(30)["master"].state == "idle"
    pool.change("one", progress_at=pool.now, activities=())
    assert (pool.wait(9)["master"].state, pool.wait(2)["master"].state) == ("idle", "stalled")


def test_a_parent_that_waits_for_a_killed_child_tells_of_that_death():
    pool = Pool()
    pool.start_master(progress_at=pool.now, activities=(Activity("data", pool.now, 10),))
    pool.start_one("one", activities=(Activity("resize", pool.now),))
    pool.end("one", signal=9)
    pool.wait()
    pool.start_one("replacement")
    master, death = pool.wait(11)["master"], "its child child-1 died in phase resize: signal 9"
    assert master.reason.endswith(f"11 s ago {death}")
    assert [cause.sentence for cause in master.causes] == [death]  # The group's sentence quotes that.


def test_after_sighup_an_exit_with_an_error_is_a_crash():
    pool = Pool()
    endings = {
        "reloaded": ("exit code 3", 0),
        "shell": ("exit code 129", 0),
        "plain": ("killed by SIGHUP", 1),
    }
    pool.table.excuse("SIGHUP", pool.now + 1, by_hangup=True)
    for name, (detail, signal) in endings.items():
        pool.start_one(name, name, role=Role.WORKER, ending=Ending(pool.now, False, Ours(detail), signal))
    assert [report.state for report in pool.wait().values()] == ["crashed", "finished", "finished"]


def test_a_subinterpreter_is_not_merged_into_the_command():
    command = Observation(incarnation="run", name="app", role=Role.COMMAND, started_at=0, pid=7)
    main = Observation(incarnation="7-a", name="app", started_at=1, pid=7, step=40)
    other = Observation(incarnation="7-b", name="app-interpreter-1", role=Role.CHILD, started_at=2, pid=7)
    merged = Merger().merge([command], [main, other], 3)
    assert [(seen.name, seen.step) for seen in merged] == [("app", 40), ("app-interpreter-1", None)]


@given(st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=8))
def test_no_work_is_lost_in_whatever_order_the_ends_of_one_job_processes_are_learned(looks):
    """Before each look some processes start, and the end of each is learned so many looks later."""
    pool, ends = Pool(), []
    for look, delays in enumerate([*looks, [], [], []]):
        for delay in delays:
            pool.start_one(f"p{len(ends)}", outcomes=Outcomes(1))
            ends.append(look + delay)
        for process in (process for process, end in enumerate(ends) if end == look):
            pool.end(f"p{process}")
        reports = pool.wait()
    assert sum(report.work_completed for report in reports.values()) == len(ends)
