"""Each framework, unmodified, through a working day: load, recycling, a reload, rest, a hang, a death and a drain."""

import os
import signal
import time

import pytest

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
    assert not any(key.startswith("adapter off") for w in workers.values() for key in w["attributes"])


def a_hang_gives_the_task_and_its_line(service):
    service.complete(20)  # A deadline is learned from the first few.
    task = service.send("hang").stdout.readline().strip()
    line = service.fault_line()
    stalled = service.worker("stalled")
    assert (stalled["phase"], stalled["attributes"].get("task", "")) == (service.setup.phase, task)
    service.run.wait_for(stalled["name"], "stalled", location=line)
    (service.folder / "release").touch()
    at_rest(service)


def a_killed_child_is_told(service):
    service.send("die")
    until(lambda: any("SIGKILL" in event.reason for event in service.events()), service.run.describe)


def a_drain_loses_no_task(service):
    service.send("slow")
    until(lambda: service.log("begun", "slow"), service.run.describe)
    done = service.lab.cli(
        "shutdown", "--server", service.run.address, "--group", service.name, "--grace", "150s"
    )
    assert done.returncode == 0, done.stderr
    assert service.run.process.wait(90) == 0, service.run.log.read_text()
    assert len(service.log("done", "slow")) == 1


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
        ordinary_work_raises_nothing(service)
        a_hang_gives_the_task_and_its_line(service)
        if service.setup.client != "pool":  # A pool has no warm shutdown to ask for.
            a_drain_loses_no_task(service)
        if service.setup.has_children or name == "rq":
            if service.setup.client != "pool":
                service.start()
                service.complete(4)
            a_killed_child_is_told(service)

    side_by_side(day, os.environ.get("ONLY", names).split())
