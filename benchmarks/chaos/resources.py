"""Faults of a machine: processors, disk, descriptors and clock."""

import contextlib
import errno
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.chaos.lab import PATIENCE, RECOVERY, Lab, stopped
from benchmarks.chaos.network import sh
from benchmarks.rig import until

HOUR = 3600


def faketime_library() -> Path | None:
    places = ("lib/*/faketime", "lib*/faketime", "local/lib/faketime")
    return next((path for at in places for path in Path("/usr").glob(f"{at}/libfaketimeMT.so.1")), None)


def cpu(lab: Lab) -> None:
    """Every core saturated"""
    lab.start(a="run", c="agent", d="server")
    count = 8 * len(os.sched_getaffinity(0))
    burners = [lab.spawn("a", sys.executable, "-Sc", "while True: pass") for _ in range(count)]
    time.sleep(30)
    for burner in burners:
        burner.kill()
    lab.count_doubts(f"{count} busy loops for 30 s")


def full_disk(lab: Lab) -> None:
    """The disk of all records and history is full"""
    sh("mount", "-t", "tmpfs", "-o", "size=16m", "none", lab.disk)
    lab.start(a="run")
    filler = lab.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    lab.worker("b", name="late")
    lab.begin("a", "frozen")
    with lab.stopped_worker("a"):
        lab.require(not lab.verdict("a", "frozen").stored, "an event claims to be stored on a full disk")
        time.sleep(2)
    lab.wait("a", "healthy")
    # Daemons must also start on it.
    lab.begin("b", "unreachable")
    lab.begin("late", "unreachable")  # It is listed even with no record, and goes with its agent.
    lab.daemons["b"].kill()
    lab.wait("b", "unreachable")
    lab.agent("b")
    lab.wait("b", "healthy")
    lab.network.add("c")
    lab.boot("c", "run")
    lab.process_of("c")
    time.sleep(3)

    filler.unlink()
    freed = time.monotonic()
    until(lambda: any(worker.last_progress for worker in lab.client.workers("late")), PATIENCE)
    lab.row.to_recover.append(time.monotonic() - freed)

    def stores_again() -> bool:
        with lab.stopped_worker("a"):
            event = lab.wait("a", "frozen", 2 * PATIENCE)[1]
        lab.wait("a", "healthy", 2 * PATIENCE)
        return event.stored

    until(stores_again, PATIENCE, every=3)
    lab.row.notes.append("of a worker stopped meanwhile; recovery is of one that started meanwhile")


@contextlib.contextmanager
def _starved(process: psutil.Process) -> Iterator[None]:
    """It keeps the descriptors that it has, and gets no other, even after closing one."""
    before = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    yield
    process.rlimit(resource.RLIMIT_NOFILE, before)


def descriptors_monitor(lab: Lab) -> None:
    """The monitor is out of descriptors"""
    lab.start(a="agent")
    with _starved(lab.daemons["monitor"]):
        lab.begin("a", "unreachable")
        lab.daemons["a"].kill()
        lab.verdict("a", "suspect")
        lab.agent("a")
        lab.listening("a")
        with contextlib.suppress(OSError):  # A scrape, which it cannot accept.
            lab.get("monitor", "/metrics", timeout=1)
        time.sleep(10)
        lab.require(lab.state("a") == "suspect", f"an agent that it could not dial was {lab.state('a')}")
    lab.recovery("a", RECOVERY)
    until(lambda: lab.get("monitor", "/metrics"), PATIENCE)
    lab.row.notes.append("of an agent that restarted meanwhile")


def _descriptors_sidecar(lab: Lab, kind: str) -> None:
    lab.start(a=kind)
    with _starved(lab.daemons["a"]):
        time.sleep(12)  # Past the deadline for progress, which it must go on reading.
        lab.begin("a", "unreachable")
        lab.network.drop("monitor", "a")
        lab.verdict("a", "unreachable")
        lab.network.admit("a")
        time.sleep(6)
    lab.recovery("a", RECOVERY)
    lab.row.notes.append("only once the link is cut too, since it cannot accept a new session")


def descriptors_agent(lab: Lab) -> None:
    """`agent` is out of descriptors"""
    _descriptors_sidecar(lab, "agent")


def descriptors_run(lab: Lab) -> None:
    """`run` is out of descriptors"""
    _descriptors_sidecar(lab, "run")


def descriptors_worker(lab: Lab) -> None:
    """Workers are out of descriptors"""
    lab.start(a="agent")
    lab.worker("a", "starved", name="late")
    late = lab.process_of("late")
    with _starved(lab.process_of("a")):
        time.sleep(12)
    late.rlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    lab.recovery("late")
    lab.row.notes.append("recovery is of one that had none for its first call")


def _clock(lab: Lab, host: str) -> None:
    offset = lab.folder / "offset"
    offset.write_text("+0")
    lab.env[host] = {
        "LD_PRELOAD": str(faketime_library()),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    lab.start(a="agent")  # `run` calls time.sleep on a signal, which fails under libfaketime 0.9.10.
    for seconds in (HOUR, 0, -HOUR, 0):
        (lab.folder / "offset.new").write_text(f"{seconds:+}")
        (lab.folder / "offset.new").replace(offset)
        time.sleep(6)
        lab.require(abs(lab.clock_of(host) - time.time() - seconds) < 60, "the clock did not move")
        lab.begin("a", "unreachable")
        with stopped(lab.daemons["a"]):
            lab.verdict("a", "unreachable", 4)
        lab.recovery("a", RECOVERY)
    lab.row.notes.append("of an agent stopped after each of 4 moves")


def clock_monitor(lab: Lab) -> None:
    """The monitor's clock moves an hour each way"""
    _clock(lab, "monitor")


def clock_host(lab: Lab) -> None:
    """A host's clock moves an hour each way"""
    _clock(lab, "a")


FAULTS = (
    *(cpu, full_disk, descriptors_monitor, descriptors_agent, descriptors_run, descriptors_worker),
    *(clock_monitor, clock_host),
)
