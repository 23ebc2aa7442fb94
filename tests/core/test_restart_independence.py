"""What is told of a worker whose row began with another process does not depend on a restart of its agent."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.accuracy.daemons import Monitor, Reply
from heartbeat.agent.assembly.found import Found
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.poller import Poller
from heartbeat.agent.saved_workers import SavedWorkers
from heartbeat.agent.sources.base import Source
from heartbeat.core.model.observation import Activity, Ending, Observation, Outcomes, PhaseTotals, Role
from heartbeat.core.model.work import Work
from heartbeat.core.privacy import Ours
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable
from heartbeat.monitor.history import History

BEGIN, TROUBLE, UNTIL = 1000, 1020, 1075


class Folder(Source):
    """The records of a pool with one place. They outlast an agent, until one forgets them."""

    def __init__(self):
        self.records, self.made, self.child = {}, 0, ""
        self.start_master(BEGIN)

    def poll(self, now):
        return list(self.records.values())

    def forget(self, incarnation):
        del self.records[incarnation]

    def add(self, name, now, **more):
        self.made += 1
        process = f"p{self.made}"
        self.records[process] = Observation(incarnation=process, name=name, started_at=now, **more)
        return process

    def start_master(self, now):
        self.master = self.add("master", now)
        self.start_child(now)

    def start_child(self, now):
        self.child = self.add("child", now, role=Role.CHILD, parent=self.master, parent_lives=True)

    def change(self, **changes):
        self.records[self.child] = replace(self.records[self.child], **changes)

    def work(self, now, fails):
        """Do one task, and return how many this process has done."""
        before = self.records[self.child].outcomes or Outcomes()
        work = Work(before.completed + (not fails), before.failed + fails)
        done = work.completed + work.failed
        outcomes = Outcomes(work.completed, work.failed, "KeyError" * fails, "mail", {"mail": work})
        self.change(outcomes=outcomes, phases={"mail": PhaseTotals(done, done / 10)}, progress_at=now)
        return done

    def live(self, now, fate, tasks):
        """One second, in a pool that replaces its process after so many tasks."""
        if now >= TROUBLE and fate == "hangs":
            self.change(activities=(Activity("mail", TROUBLE),), progress_at=TROUBLE)
        elif now == TROUBLE and fate == "crashes":
            self.change(ending=Ending(now, False, Ours("killed by SIGSEGV"), 11))
            self.start_child(now + 0.1)
        elif self.work(now, fails=fate == "fails" and now >= TROUBLE) == tasks:
            self.change(ending=Ending(now, True, Ours("ended as its pool does")))
            self.start_child(now + 0.1)


class Sidecar:
    """An agent's assembly, table and saved rows. It is never closed, as one that is killed."""

    def __init__(self, source, history, now):
        self.name = f"agent at {now}"
        self.poller, self.table = Poller([source], Merger()), WorkerTable(JudgeSettings(), math.inf, now)
        self.saved = SavedWorkers(history, self.table, "", list_ended=True, poller=self.poller)
        self.saved.restore(now)

    def poll(self, now, found=Found()):  # noqa: B008
        self.table.step(self.poller.poll(now, found)[0], now)
        self.poller.forget(self.table.settled)
        self.saved.save(now)
        return {report.name: report for report in self.table.reports}


def told(fate, tasks, down):
    folder, history, monitor = Folder(), History(None), Monitor(BEGIN, whole_fleet=True)
    sidecar, failing = Sidecar(folder, history, BEGIN), []
    for second in range(BEGIN + 1, UNTIL):
        folder.live(second, fate, tasks)
        if down and second == down[0] + down[1]:
            sidecar = Sidecar(folder, history, second)
        for now in (second + 0.25, second + 0.75):
            if not (down and 0 <= second - down[0] < down[1]):
                sidecar.poll(now)
                monitor.hear("a:1", Reply(sidecar.name, sidecar.table.revision, sidecar.table.reports), now)
            monitor.step(now)
            if (group := monitor.verdicts.groups.get("default")) and failing[-1:] != [group.failing]:
                failing.append(group.failing)
    members = {key: (one.verdict.state, one.restarts) for key, one in monitor.verdicts.members.items()}
    incidents = [(sorted(one.culprits), one.ended is None) for one in monitor.incidents.values()]
    return members, failing, incidents


@settings(max_examples=60)
@given(
    st.sampled_from(["well", "fails", "hangs", "crashes"]),
    st.sampled_from([1, 3, 8, 15, 1000]),
    st.tuples(st.integers(BEGIN + 2, UNTIL - 20), st.integers(0, 4)),
)
@example("fails", 15, (1040, 2))
@example("fails", 1, (1040, 0))
@example("hangs", 1, (1040, 2))
@example("crashes", 8, (1021, 1))
@pytest.mark.slow
def test_a_pool_that_recycles_its_process_is_told_alike_whenever_its_agent_restarts(fate, tasks, down):
    members, failing, _ = plain = told(fate, tasks, None)
    state = {"fails": "unhealthy", "hangs": "stalled"}.get(fate, "healthy")
    assert members["default", "child"] == (state, fate == "crashes")
    assert any(failing) == (fate != "well")
    assert told(fate, tasks, down) == plain


def failing_pool():
    folder, history = Folder(), History(None)
    sidecar = Sidecar(folder, history, BEGIN)
    for now in range(BEGIN + 1, BEGIN + 50):
        folder.live(now, "fails", 15)
        before = sidecar.poll(now + 0.5)["child"]
    assert before.state == "unhealthy"
    return folder, history, sidecar, before


def test_the_row_of_a_recycled_process_keeps_its_failure_and_its_counts():
    folder, history, _, before = failing_pool()
    after = Sidecar(folder, history, BEGIN + 50).poll(BEGIN + 50)["child"]
    assert (after.incarnation, after.reason, after.work) == (before.incarnation, before.reason, before.work)
    assert after.age == before.age + 0.5


def test_the_child_of_a_new_master_does_not_take_up_the_row():
    folder, history, *_ = failing_pool()
    folder.records.clear()
    folder.start_master(BEGIN + 50)
    after = Sidecar(folder, history, BEGIN + 51).poll(BEGIN + 51)["child"]
    assert (after.incarnation, after.state) == (folder.child, "idle")


def test_a_row_that_has_gone_is_not_taken_up():
    folder, history, sidecar, _ = failing_pool()
    folder.change(ending=Ending(BEGIN + 50, True, Ours("exited")))
    for now in range(BEGIN + 50, BEGIN + 60):
        sidecar.poll(now)
    folder.start_child(BEGIN + 60)
    after = Sidecar(folder, history, BEGIN + 61).poll(BEGIN + 61)["child"]
    assert (after.incarnation, after.state) == (folder.child, "idle")


@pytest.mark.parametrize("found_again", [False, True])
def test_a_rank_that_was_found_before_it_reported_stays_the_same_worker(found_again):
    folder, history = Folder(), History(None)
    rank = Observation(incarnation="found", name="rank-0", started_at=BEGIN, pid=7, found=True)
    sidecar = Sidecar(folder, history, BEGIN)
    sidecar.poll(BEGIN, Found([rank]))
    folder.add("rank-0", BEGIN + 1, pid=7, step=3)
    sidecar.poll(BEGIN + 1, Found([rank]))
    sidecar.poll(BEGIN + 4)
    for now in (BEGIN + 5, BEGIN + 6):
        reports = Sidecar(folder, history, now).poll(now, Found([rank] * found_again))
        assert sorted(reports) == ["child", "master", "rank-0"]
        after = reports["rank-0"]
        assert (after.incarnation, after.step, after.restarts) == ("found", 3, 0)
