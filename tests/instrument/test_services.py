"""Each framework, unmodified, through a working day: load, recycling, a reload, rest, a hang, a death and a drain."""

import os
import signal
import time

import pytest

import heartbeat
from tests.harness import need_module, until
from tests.instrument.services import RunningService, side_by_side

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]

REST = 30


def at_rest(service):
    """The rows that it should have, each idle or else a master."""
    expected = ["job", "job-child-1", "job-child-2"] if service.setup.has_children else ["job"]

    def settled():
        workers = service.run.workers()
        working = expected[1:] or expected
        return (
            sorted(workers) == expected
            and all(workers[name]["state"] == "idle" for name in working)
            and workers
        )

    return until(settled, service.run.describe, 90)


def series(service):
    return sum(line.startswith("heartbeat_worker_") for line in service.run.get("/metrics").splitlines())


def ordinary_work_raises_nothing(service):
    service.complete(40)
    workers = at_rest(service)
    assert service.setup.adapter in workers["job"]["attributes"]["adapters"]
    early = series(service)
    service.complete(160)
    if service.setup.reloads:
        at_rest(service)
        before = set(service.log("done", "ok"))
        os.kill(workers["job"]["pid"], signal.SIGHUP)
        until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in before), service.run.describe, 90)
    service.complete(20)
    time.sleep(REST)  # That nothing happens in this time is the point.
    workers = at_rest(service)
    assert service.alarms() == []
    assert [(w["restarts"], w["flags"]) for w in workers.values()] == [(0, [])] * len(workers)
    assert series(service) <= 2 * early
    assert [item for w in workers.values() for item in w["attributes"].items() if "off" in item[0]] == []


def a_hang_gives_the_task_and_its_line(service):
    service.complete(20)  # A deadline is learned from the first few.
    task, line = service.strike("hang")
    stalled = service.worker("stalled")
    assert (stalled["phase"], stalled["attributes"].get("task", "")) == (service.setup.phase, task)
    service.run.wait_for(stalled["name"], "stalled", location=line)
    (service.folder / "release").touch()
    at_rest(service)
    assert {event.worker for event in service.alarms() if event.worker} == {stalled["name"]}


def a_blocked_event_loop_is_seen(service):
    _, line = service.strike("block")
    stalled = service.run.wait_for(service.worker("stalled")["name"], "stalled", location=line)
    assert stalled["phase"] in (service.setup.phase, "event loop")
    (service.folder / "release").touch()
    at_rest(service)


def a_silent_broker_is_not_rest(service):
    service.redis.send_signal(signal.SIGSTOP)
    service.run.wait_for("job", "stalled", phase="broker connection")
    service.redis.send_signal(signal.SIGCONT)
    service.run.wait_for("job", "idle")


def a_killed_child_is_told(service):
    service.strike("die")
    if service.name == "dramatiq":  # Its master then exits, and the sidecar with it.
        assert service.run.process.wait(90)
        service.start()
    until(lambda: any("killed by SIGKILL" in e.reason for e in service.alarms()), service.run.describe)
    if service.name == "multiprocessing":
        reason = service.run.wait_for("job", "unhealthy")["reason"]
        assert reason == "it waits for a task of a pool process that was killed by SIGKILL"


def a_drain_loses_no_task(service):
    """The task in hand is finished. Those that a queue's worker has fetched ahead go to the next worker."""
    queued = [f"queued-{number}" for number in range(12 * service.setup.needs_redis)]
    service.send("slow", *queued)
    until(lambda: service.log("begun", "slow"), service.run.describe)
    with heartbeat.Client(service.run.address) as client:
        client.shutdown(group=service.name, grace=150)
    assert service.run.process.wait(90) == 0, service.run.log.read_text()
    assert len(service.log("done", "slow")) == 1
    if queued:
        service.start()
        # A queue delivers at least once, so a task that was in hand at the shutdown may be done again.
        until(lambda: all(service.log("done", kind) for kind in queued), service.run.describe, 90)


@pytest.mark.parametrize(
    ("modules", "names"),
    [
        ("celery rq dramatiq", "celery-prefork celery-threads celery-solo rq dramatiq"),
        ("gunicorn flask uvicorn fastapi", "gunicorn-sync gunicorn-gthread uvicorn uvicorn-workers"),
        ("", "grpc-sync grpc-aio multiprocessing process-executor thread-executor"),
    ],
    ids=["queues", "http", "grpc and pools"],
)
def test_a_working_day(lab, modules, names):
    for module in modules.split():
        need_module(module)

    def day(name):
        service = RunningService(lab, name)
        setup = service.setup
        ordinary_work_raises_nothing(service)
        a_hang_gives_the_task_and_its_line(service)
        if name in ("uvicorn", "grpc-aio"):
            a_blocked_event_loop_is_seen(service)
        if name == "celery-threads":
            a_silent_broker_is_not_rest(service)
        if setup.needs_redis:
            a_drain_loses_no_task(service)
        if setup.has_children or name == "rq":
            a_killed_child_is_told(service)
        if setup.client in ("http", "grpc"):  # A pool has no warm shutdown to ask for.
            at_rest(service)
            a_drain_loses_no_task(service)

    side_by_side(day, names.split())
