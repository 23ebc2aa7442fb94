"""A service pages when its users suffer, and only then. On simulated time."""

import json
from random import Random

import pytest

from heartbeat.core.model.work import Work, bounded
from heartbeat.core.progress.judge import Judge, JudgeSettings
from heartbeat.core.progress.settings import matches
from heartbeat.core.progress.table import LocalWorker
from tests.core.service import FOR_EVER, Service
from tests.core.test_policy import rules

ERROR = "TimeoutError at app.py:6"


def warm(children=0, **settings):
    service = Service(children, **settings)
    service.run(10, export=1, healthz=2)
    return service


def hangs():
    return {"seconds": FOR_EVER}


def failing(share, seed=0):
    random = Random(seed)
    return lambda: {"error": ERROR * (random.random() < share)}


@pytest.mark.parametrize(("children", "name"), [(0, "app"), (3, "child-1")])
def test_a_slow_task_is_flagged_with_its_line_while_other_work_goes_on(children, name):
    service = warm(children)
    service.start("export", 170, on=children and 1, task="id-7", location="app.py:4")
    service.run(30, healthz=5)
    report = service.report(name)
    assert (report.state, report.flags, report.location) == ("healthy", ("overdue",), "app.py:4")
    assert "export (task id-7) is overdue: no progress for 30 s at app.py:4 (deadline 10 s)" in report.reason
    assert service.group.summary.startswith(f"{name} overdue in export at app.py:4; ")
    service.run(141, healthz=5)
    assert (service.report(name).flags, "stalled" in service.states) == ((), False)


def test_a_task_that_never_ends_is_stalled_after_the_startup_timeout():
    service = warm(startup_timeout=200)
    service.start("export", FOR_EVER)
    assert service.seconds_to_page(300, healthz=5) == pytest.approx(200, abs=1)


def test_with_no_other_work_a_slow_task_is_a_stall_that_wakes_nobody():
    service = warm(1)
    service.start("export", 170)
    service.run(169)
    assert (service.report("child-1").state, service.paged_at) == ("stalled", None)


@pytest.mark.parametrize("children", [0, 4])
def test_a_route_that_hangs_pages_although_the_probe_answers(children):
    service = warm(children)
    for _ in range(3):
        service.run(1, export=(1, hangs), healthz=5)
    assert service.seconds_to_page(180, healthz=5) == pytest.approx(130, abs=2)
    assert "stuck in export for 2 min" in service.group.summary
    assert ": more work waits, and none of it is completed" in service.group.summary


def test_several_slow_runs_of_a_route_that_also_completes_are_no_jam():
    service = warm()
    for _ in range(3):
        service.start("export", 150)
    service.run(151, export=3)
    assert "stalled" not in service.states


def test_a_pool_that_is_full_of_different_hung_tasks_pages():
    service = warm(2)
    service.start("export", FOR_EVER)
    service.run(20, healthz=2)
    service.start("healthz", FOR_EVER)
    assert service.seconds_to_page(180) == pytest.approx(130, abs=2)
    assert service.group.culprits == ("child-1", "child-2")


def test_one_hung_task_pages_once_other_work_has_waited_for_it():
    service = warm(1)
    service.start("export", FOR_EVER)
    service.run(150)
    service.app.facts |= {"backlog": 4, "backlog_since": service.now}
    assert service.seconds_to_page(180) == pytest.approx(120, abs=1)
    assert service.group.culprits == ("child-1",)


@pytest.mark.parametrize("name", ["export", "never seen before"])
def test_nothing_is_confirmed_or_ended_within_a_frameworks_time_limit(name):
    service = warm(2, startup_timeout=60)
    for _ in range(2):
        service.start(name, FOR_EVER, limit=300)
    service.run(200)
    report = service.report("child-1")
    assert (report.state, report.actionable, service.paged_at) == ("stalled", False, None)
    assert report.reason.endswith("its time limit ends it in 100 s")
    assert service.seconds_to_page(200) == pytest.approx(102, abs=1), "the framework did not end it after all"


def test_a_pool_learns_a_deadline_together():
    service = Service(3)
    service.run(5, export=(1, lambda: {"on": 1}))
    service.start("export", 20, on=1)
    service.run(21)
    assert "stalled" in service.states
    service.states.clear()
    for _ in range(3):
        service.start("export", 20)
    service.run(15)
    assert service.report("child-3").deadline == pytest.approx(40, abs=1)
    assert "stalled" not in service.states


def test_threads_of_the_jobs_own_are_tasks_only_if_another_has_done_the_same_since():
    for other, state in ("export", "healthy"), ("healthz", "stalled"):
        service = warm()
        service.start("export", FOR_EVER, unit="")
        service.run(15, **{other: (1, lambda: {"unit": ""})})
        assert service.report().state == state


def test_a_declared_deadline_holds_from_the_first_run_and_inside_the_task():
    service = warm(deadlines=(("/orders/*", 5.0), ("*", 100.0)))
    service.start("query", FOR_EVER, unit="/orders/{id}", limit=300)
    assert service.seconds_to_page(20, healthz=1) == 5.5
    assert service.report().actionable
    service = warm(deadlines=(("exp*", 100.0),))
    service.start("export", 99)
    service.run(98)
    assert (service.report().flags, "stalled" in service.states) == ((), False)


@pytest.mark.parametrize(
    ("pattern", "name", "result"),
    [
        ("/a/[0-9]?", "/a/[0-9]?", True),
        ("/a", "/ab", False),
        ("tasks.*", "tasks.mail", True),
        ("*.mail", "tasks.mail2", False),
        ("/*/x/*", "/a/x/", True),
        ("a*a", "a", False),
        ("a**b*c", "abc", True),
        ("*b*b", "ab", False),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, name, result):
    assert matches(pattern, name) is result


@pytest.mark.parametrize(("period", "share"), [(0.05, 1), (0.5, 0.9), (0.1, 0.65), (10, 1)])
def test_a_route_that_mostly_fails_pages_beside_a_busier_one_that_does_not(period, share):
    service = Service()
    service.run(40, orders=(period, failing(0.02)), healthz=0.25)
    assert 100 <= service.seconds_to_page(180, orders=(period, failing(share)), healthz=0.25) <= 135
    report = service.report()
    assert (report.reason, report.actionable) == (f"most of its work in orders fails: {ERROR}", False)
    service.run(max(20, 4 * period), orders=period)
    assert not service.group.failing


@pytest.mark.parametrize(("period", "share"), [(0.1, 0.3), (5, 0.1)])
def test_a_smaller_share_of_failures_is_no_trouble(period, share):
    service = Service()
    service.run(400, orders=(period, failing(share)))
    assert "unhealthy" not in service.states


@pytest.mark.parametrize(("seconds", "shown"), [(5, False), (60, True)])
def test_an_outage_that_is_soon_over_pages_nobody(seconds, shown):
    service = Service()
    service.run(30, orders=0.2)
    service.run(seconds, orders=(0.2, failing(1)))
    service.run(120, orders=0.2)
    assert ("unhealthy" in service.states, service.paged_at) == (shown, None)


def test_failures_are_forgotten_when_no_more_work_comes():
    service = Service()
    service.run(20, orders=(1, failing(1)))
    service.run(55)
    assert service.report().state == "unhealthy"
    service.run(10)
    assert (service.report().state, service.paged_at) == ("idle", None)


def test_a_rare_task_is_judged_by_the_whole_pool():
    service = Service(6)
    assert service.seconds_to_page(180, mail=(20, failing(1)), ping=1.5) <= 145


def test_one_broken_child_is_named_alone():
    service = Service(2)
    service.run(30, mail=(0.5, lambda: {"on": 1, "error": ERROR}))
    for turn in range(10):
        service.start("mail", on=2, error=ERROR * (turn == 5))
        service.run(1, mail=(0.5, lambda: {"on": 1, "error": ERROR}))
    assert service.group.culprits == ("child-1",)


def restart_agent(service):
    before = service.agent.table.entries
    service.agent.restart(service.now)
    for key, entry in before.items():
        judge = Judge(JudgeSettings(), json.loads(json.dumps(entry.judge.learned())))
        service.agent.table.restore(LocalWorker(key, judge, entry.incarnation, entry.wanted))


def test_an_outage_stays_confirmed_when_the_agent_restarts():
    service = Service()
    assert service.seconds_to_page(180, orders=(1, failing(1)))
    restart_agent(service)
    service.states.clear()
    service.run(30, orders=(1, failing(1)))
    assert (service.states, service.group.confirmed) == ({"unhealthy"}, True)


@pytest.mark.parametrize("children", [0, 4])
@pytest.mark.parametrize("into_the_lull", [1, 75])
def test_the_page_for_a_rare_task_outlasts_a_restart_of_the_agent(children, into_the_lull):
    service, reports = Service(children), (90, failing(1))
    assert service.seconds_to_page(600, report=reports)
    service.run(into_the_lull, report=reports)
    restart_agent(service)
    for _ in range(100):
        service.run(5, report=reports)
        assert service.group.confirmed
    service.run(300, report=90)
    assert not service.group.failing


def test_the_counts_of_names_beyond_the_limit_are_summed():
    by_name = {"a": Work(1), "other": Work(2), "b": Work(3, 1), "c": Work(4, 0, 1.5)}
    assert bounded(by_name, 3) == {"a": Work(1), "b": Work(3, 1), "other": Work(6, 0, 1.5)}


def test_an_outage_that_reaches_the_workers_one_by_one_is_one_incident_and_one_alert():
    service = warm(6)
    service.monitor.policy.configure(rules({"confirmed": True, "webhook": {"url": "http://127.0.0.1/"}}))
    for child in range(1, 6):
        service.start("export", FOR_EVER, on=child)
        for _ in range(100):
            service.run(1, healthz=5)
            service.monitor.apply_rules(service.now)
    (incident,) = service.monitor.incidents.values()
    assert sorted(incident.culprits) == [f"child-{child}" for child in range(1, 6)]
    assert [decision.verb for decision in service.monitor.decisions] == ["fire"]


def test_an_outage_that_is_over_does_not_blind_us_to_the_next():
    service = warm()
    released_at = service.now + 100
    service.run(100, export=(3, lambda: {"seconds": released_at - service.now}))
    service.run(5, export=1)
    assert service.seconds_to_page(180, export=(1, hangs)) <= 135


def test_tasks_that_overran_side_by_side_are_one_overrun():
    service = warm(3)
    for _ in range(3):
        service.start("export", 60)
    service.run(61)
    service.start("export", 5, on=1)
    service.run(1)
    assert service.report("child-1").deadline == pytest.approx(120, abs=2)


def test_long_polls_that_are_quick_at_first_stall_only_once():
    service = warm()
    service.run(300, export=(5, lambda: {"seconds": 25}), healthz=5)
    assert (len(service.monitor.incidents), service.paged_at) == (1, None)


def test_hung_tasks_that_are_given_up_neither_end_the_page_nor_teach_a_deadline():
    service, abandoned = warm(), (10, lambda: {"seconds": 150, "error": ERROR})
    assert service.seconds_to_page(180, export=abandoned, healthz=5)
    for _ in range(20):
        service.run(10, export=abandoned, healthz=5)
        assert (service.group.confirmed, service.report().deadline) == (True, 10)


def test_two_different_slow_tasks_are_no_jam_while_the_pool_has_room():
    service = warm(4)
    service.run(5)
    service.start("export", 200)
    service.start("healthz", 200)
    assert service.seconds_to_page(199) is None
    assert "more work waits" not in service.group.summary


@pytest.mark.parametrize(("children", "traffic"), [(4, {}), (4, {"healthz": 5}), (0, {"healthz": 5})])
def test_two_slow_runs_of_one_task_are_no_jam_while_there_is_room(children, traffic):
    service = warm(children)
    for _ in range(2):
        service.start("export", 300)
        service.run(3)
    assert service.seconds_to_page(320, **traffic) is None


def test_two_hung_runs_of_one_task_page_if_they_fill_the_pool():
    service = warm(2)
    service.run(2, export=(1, hangs))
    assert service.seconds_to_page(180, healthz=5) == pytest.approx(130, abs=2)


def test_a_hiccup_and_one_failure_long_after_it_are_no_outage():
    service = warm()
    service.run(3, export=(0.5, failing(1)))
    service.run(300, healthz=5)
    service.start("export", error=ERROR)
    service.run(20, healthz=5)
    assert ("unhealthy" in service.states, service.paged_at) == (False, None)


def test_batches_that_each_fail_at_once_page_until_they_work_again():
    service = warm()

    def batch(error):
        for _ in range(20):
            service.start("export", error=error)
        service.run(90, healthz=5)
        return service.group.confirmed

    assert [batch(ERROR) for _ in range(5)] == [False, False, True, True, True]
    assert [batch("") for _ in range(3)][-1] is False


@pytest.mark.parametrize(("before", "ends"), [("xxxxxx", True), ("xxx.xxxx", False)])
def test_one_success_ends_the_failure_of_a_rare_route_that_had_always_failed(before, ends):
    service = Service()
    for run in before:
        service.start("report", error=ERROR * (run == "x"))
        service.run(70)
    assert service.group.confirmed
    service.start("report")
    service.run(15)
    assert service.group.confirmed is not ends
