"""The agent's pure parts, on simulated time."""

import math
import time

import pytest
from msgspec.structs import replace

from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.poller import Poller
from heartbeat.agent.saved_workers import SavedWorkers
from heartbeat.agent.sources.base import Source
from heartbeat.core.errors import UsageError
from heartbeat.core.model.observation import Ending, Nonfinite, Observation, Role
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Verdict
from heartbeat.core.policy.lease import LEASES, Leases
from heartbeat.core.policy.restarts import OnStall, Restart, Restarts
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.table import StopOrder, WorkerTable
from heartbeat.monitor.history import History
from heartbeat.system.saved_rows import SavedWorker


def seen(incarnation, name="w", started_at=0.0, **more):
    return Observation(
        incarnation=incarnation, name=name, started_at=started_at, **{"expects_progress": False} | more
    )


def killed(observation, at=1.0):
    return replace(observation, ending=Ending(at, False, "killed by SIGKILL", signal=9))


def table(**options):
    return WorkerTable(JudgeSettings(), **{"retention": 100.0, "now": 0.0} | options)


def listing(book, now, *observations, unseen=()):
    book.pauses = Pauses(0.0, math.inf)
    book.step(observations, now, unseen=unseen)
    return {r.name: (r.incarnation, str(r.state), r.restarts) for r in book.reports}


def test_a_name_that_comes_back_counts_a_restart():
    book, first = table(), seen("a")
    assert listing(book, 0, first) == {"w": ("a", "healthy", 0)}
    # Both in one poll, and the ending told again until it is forgotten.
    for now in (2, 3):
        assert listing(book, now, seen("b", started_at=1.5), killed(first)) == {"w": ("b", "healthy", 1)}
        assert book.settled == ["a"]


def test_the_later_of_two_living_keeps_its_suffix():
    book, first, second = table(), seen("a"), seen("b", started_at=0.5)
    assert listing(book, 1, second, first) == {"w": ("a", "healthy", 0), "w.2": ("b", "healthy", 0)}
    assert listing(book, 2, second, killed(first)) == {"w": ("a", "crashed", 0), "w.2": ("b", "healthy", 0)}


def test_a_late_name_leaves_no_trace_under_the_first():
    book = table()
    listing(book, 1, killed(seen("a")))
    assert listing(book, 2, seen("b")) == {"w": ("b", "healthy", 1)}
    assert listing(book, 3, seen("b", "real")) == {"w": ("a", "crashed", 0), "real": ("b", "healthy", 0)}


def test_an_ended_worker_stays_for_the_retention_and_ages():
    book = table()
    listing(book, 1, killed(seen("a")))
    assert listing(book, 50) == {"w": ("a", "crashed", 0)}
    assert book.reports[0].state_age == 49
    assert listing(book, 102) == {}


def test_the_limit_evicts_the_finished_first_and_never_the_living():
    book, done = table(most=3), replace(seen("f", "f"), ending=Ending(1.0, True, ""))
    listing(book, 1, killed(seen("c", "c"), 0.5), done, seen("a", "a"))
    living = [seen(name, name) for name in "abde"]
    assert set(listing(book, 2, *living[:2])) == {"a", "b", "c"}
    assert set(listing(book, 3, *living)) == {"a", "b", "d"}
    assert book.refused == 1


def test_only_more_than_a_counter_makes_a_revision():
    book = table()
    listing(book, 1, seen("a", step=1))
    revision = book.revision
    listing(book, 2, seen("a", step=2))
    assert book.revision == revision
    listing(book, 3, seen("a", step=2, stopped=True))
    assert book.revision == revision + 1


def test_ending_as_told_is_finished_and_an_excuse_runs_out():
    book = table()
    book.excuse("Ctrl-C", until=5)
    assert listing(book, 1, seen("a", "a"), seen("b", "b"))["a"][1] == "healthy"
    assert listing(book, 2, killed(seen("a", "a")), seen("b", "b"))["a"][1] == "finished"
    assert listing(book, 6, killed(seen("b", "b"), 6))["b"][1] == "crashed"
    book.blanket = StopOrder("preempted", spreads=True)
    assert listing(book, 7, seen("c", "c"))["c"][1] == "draining"
    assert book.reports[-1].drains_group


def test_a_failing_source_harms_no_other_and_accuses_nobody():
    class Scripted(Source):
        def __init__(self, name):
            self.name, self.broken = name, False

        def poll(self, now):
            if self.broken:
                raise OSError("broken")
            return [seen(self.name, self.name, expects_progress=True, progress_at=now, step=int(now))]

    bad, good = Scripted("bad"), Scripted("good")
    poller, book = Poller([bad, good], Merger()), WorkerTable(JudgeSettings(stall_timeout=5), 100, 0.0)
    for now in (1, 50):
        observations, unseen = poller.poll(now)
        listing(book, now, *observations, unseen=unseen)
        bad.broken = True
    assert [(r.name, r.state, r.step) for r in book.reports] == [
        ("bad", "healthy", 1),
        ("good", "healthy", 50),
    ]


COMMAND = seen("run", "job", role=Role.COMMAND, pid=10)


def test_the_command_its_record_and_its_output_are_one_worker():
    record = seen("10-x", "own", pid=10, expects_progress=True, progress_at=1.0, step=7)
    output = seen("out", of_command=True, expects_progress=True, progress_at=2.0, step=99, status="warm")
    merger = Merger("job")
    (worker,) = merger.merge([COMMAND], [record, output], 3)
    assert (worker.incarnation, worker.name, worker.step, worker.progress_at) == ("run", "own", 7, 2.0)
    assert (worker.status, merger.went_into("10-x")) == ("warm", "run")

    raised = replace(record, pid=0, ending=Ending(3.0, False, "ValueError: shape", raised=True))
    exited = replace(COMMAND, ending=Ending(3.1, False, "exit code 1"))
    (worker,) = Merger("job").merge([exited], [raised], 4)
    assert worker.ending.detail == "ValueError: shape"


def test_a_command_that_registers_late_has_its_whole_start_up_timeout():
    merger, book = Merger("job"), table()
    record = seen("10-x", "job", started_at=900.0, pid=10, expects_progress=True)
    for now, state in [(901, "starting"), (1499, "starting"), (1501, "stalled")]:
        assert listing(book, now, *merger.merge([COMMAND], [record], now))["job"][1] == state


def test_a_restarted_command_that_reported_before_is_expected_to_again():
    merger, book = Merger("job"), table()
    merger.merge([COMMAND], [seen("10-x", "job", started_at=900.0, pid=10, expects_progress=True)], 901)
    again = replace(COMMAND, incarnation="run-2", pid=12, started_at=1000.0)
    for now, state in [(1001, "starting"), (2499, "starting"), (2501, "stalled")]:
        assert listing(book, now, *merger.merge([again], [], now))["job"][1] == state


def test_after_an_exec_the_command_is_judged_on_life_alone():
    record = seen(
        "10-x", pid=10, expects_progress=True, progress_at=1.0, ending=Ending(1.0, True, "replaced")
    )
    (worker,) = Merger("job").merge([COMMAND], [record], 60)
    assert not worker.expects_progress and worker.ending is None


@pytest.mark.parametrize(("keep_group", "group"), [(False, "ranks"), (True, "default")])
def test_a_launcher_joins_its_ranks_and_stays_there_after_a_restart(keep_group, group):
    merger, rank = Merger("job", keep_group), seen("11-x", "rank-0", group="ranks", pid=11)
    launcher, _ = merger.merge([replace(COMMAND, name="rank-0")], [rank], 1)
    assert (launcher.name, launcher.group, launcher.role) == ("job", group, Role.LAUNCHER)
    (again,) = merger.merge([replace(COMMAND, incarnation="run-2", pid=12)], [], 9)
    assert (again.name, again.group) == ("job", group)


def test_what_is_remembered_applies_only_to_the_same_subject(tmp_path):
    def recalled(subject, list_ended):
        book, history = table(), History(tmp_path)
        SavedWorkers(history, book, subject, list_ended=list_ended).restore(now)
        history.close()
        return book

    now, book, history = time.monotonic(), table(), History(tmp_path)
    odd = seen("a", numbers={"loss": math.nan}, nonfinite=Nonfinite("loss", 3, -math.inf))
    listing(book, now, killed(odd, now))
    SavedWorkers(history, book, "one", list_ended=True).save(now)
    history.close()

    book = recalled("one", list_ended=True)
    assert listing(book, now + 1) == {"w": ("a", "crashed", 0)}
    assert book.reports[0].nonfinite.value == -math.inf and math.isnan(book.reports[0].numbers["loss"])
    book = recalled("one", list_ended=False)
    assert listing(book, now + 1) == {}
    assert listing(book, now + 2, seen("b")) == {"w": ("b", "healthy", 1)}
    assert listing(recalled("other", list_ended=True), now + 1, seen("b")) == {"w": ("b", "healthy", 0)}


def test_a_sidecar_has_one_row_for_a_worker_whose_verdict_goes_with_its_incarnation():
    def stored():
        rows = SavedWorkers(history, table(), "one", list_ended=True)
        rows.restore(now)
        return rows.load()[key]

    now, book, history = time.monotonic(), table(), History(None)
    rows = SavedWorkers(history, book, "one", list_ended=True)
    listing(book, now, seen("a"))
    rows.save(now)
    (key,) = book.entries
    rows.put(key, SavedWorker(report=book.reports[0], verdict=Verdict(State.STALLED), restarts=2))
    listing(book, now + 1, killed(seen("a"), now + 1))
    rows.save(now + 1)
    assert (stored().report.state, stored().verdict.state, stored().replacements) == ("crashed", "stalled", 2)
    listing(book, now + 2, seen("b"))
    rows.save(now + 2)
    assert (stored().incarnation, stored().restarts, stored().verdict) == ("b", 1, None)
    assert len(history.recall_all("agent/")) == 1


def test_the_timer_fires_once_when_all_leases_have_run_out():
    leases = Leases()
    assert leases.take("a", 10, 0) and leases.take("b", 30, 0) and not leases.take("b", 30, 1)
    leases.feed("passer-by", 25)
    assert not leases.release("passer-by")
    assert leases.expire(20) == {}
    assert leases.expire(32) == {"b": 30}
    assert leases.expire(33) == {}


def test_a_clean_stop_does_not_fire_a_lease_that_lapsed_long_ago():
    leases = Leases()
    leases.take("killed", 10, 0)
    leases.take("alive", 10, 0)
    leases.feed("alive", 15)
    assert leases.expire(16) == {}
    assert leases.release("alive") and leases.expire(17) == {}


def test_leases_are_limited():
    leases = Leases()
    for number in range(LEASES):
        leases.take(str(number), 1, 0)
    with pytest.raises(UsageError, match="limit"):
        leases.take("one more", 1, 0)


def test_backoff_doubles_up_to_a_minute_and_a_steady_run_resets_it():
    restarts = Restarts(Restart.ON_FAILURE, most=9)
    assert [restarts.spend(ran=1) for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert [restarts.spend(ran=3600), restarts.spend(ran=3600)] == [1, None]


def test_what_calls_for_a_restart():
    def wanted(*policy):
        cases = [(False, False), (True, False), (False, True)]
        return [Restarts(*policy).wanted(failed=failed, stalled=stalled) for failed, stalled in cases]

    assert wanted(Restart.NEVER, OnStall.KILL) == [False, False, False]
    assert wanted(Restart.NEVER, OnStall.RESTART) == [False, False, True]
    assert wanted(Restart.ON_FAILURE, OnStall.KILL) == [False, True, True]
