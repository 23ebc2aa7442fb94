"""What can go wrong with Heartbeat itself. Each fault lasts while its context is open, and hits every sidecar."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.chaos.armed_fleet import FIRST_PORT, JOBS, MONITOR_PORT, ArmedFleet
from benchmarks.chaos.network import sh

Fault = Callable[[ArmedFleet], contextlib.AbstractContextManager[None]]
FAULTS: dict[str, Fault] = {}


def _fault(body: Callable[[ArmedFleet], Iterator[None]]) -> None:
    FAULTS[body.__name__.replace("_", "-")] = contextlib.contextmanager(body)


def _send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _stopped(processes: Sequence[psutil.Process]) -> Iterator[None]:
    _send(processes, signal.SIGSTOP)
    yield
    _send(processes[::-1], signal.SIGCONT)


def _starved(processes: Sequence[psutil.Process]) -> Iterator[None]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    def limit(soft: int) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))

    limit(3)
    yield
    limit(hard)


def _repeated(action: Callable[[], object], every: float) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        action()
        while not over.wait(every):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    yield
    over.set()
    thread.join()


def _hung(folder: Path) -> Iterator[None]:
    """A FUSE mount whose server never answers, as that of a dead NFS server does not."""
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    subprocess.run(
        ["mount", "-i", "-t", "fuse", "-o", options, "hung", folder], pass_fds=[device], check=True
    )
    yield
    os.close(device)
    sh("umount", "--lazy", "--no-canonicalize", folder)


def _empty(folder: Path) -> None:
    if str(folder) in Path("/proc/self/mounts").read_text():
        return  # Another fault has mounted over it.
    for entry in folder.iterdir():
        shutil.rmtree(entry, ignore_errors=True)


@_fault
def stop_sidecar(fleet: ArmedFleet) -> Iterator[None]:
    """SIGSTOP of the sidecar"""
    return _stopped(fleet.sidecars())


@_fault
def suspend(fleet: ArmedFleet) -> Iterator[None]:
    """SIGSTOP of the sidecar and the job, as Slurm suspends them"""
    roots = [*fleet.sidecars(), *(job.process for job in fleet.jobs if job.process)]
    return _stopped([process for root in roots for process in (root, *root.children(recursive=True))])


@_fault
def slow_sidecar(fleet: ArmedFleet) -> Iterator[None]:
    """The sidecar runs for 50 ms in every 2 s"""

    def stutter() -> None:
        for _ in _stopped(fleet.sidecars()):
            time.sleep(2)

    return _repeated(stutter, 0.05)


@_fault
def kill_sidecar(fleet: ArmedFleet) -> Iterator[None]:
    """kill -9 of the sidecar; `agent` is started again"""
    # With --progress-regex, the death of `run` is known to reach the job.
    victims = [job for job in fleet.jobs if job.name != "output"]
    for job in victims:
        job.sidecar.kill()
        job.sidecar.wait()
    fleet.killed |= {job.name for job in victims if not job.process}
    yield
    for job in victims:
        if job.process:
            job.sidecar = fleet.start_agent(job.port)


@_fault
def kill_helpers(fleet: ArmedFleet) -> Iterator[None]:
    """kill -9 of the helper processes of `run`"""
    jobs = {job.progress()[0] for job in fleet.jobs}
    _send(
        [child for one in fleet.sidecars() for child in one.children() if child.pid not in jobs],
        signal.SIGKILL,
    )
    yield


@_fault
def stop_monitor(fleet: ArmedFleet) -> Iterator[None]:
    """SIGSTOP of the monitor"""
    return _stopped([fleet.monitor])


@_fault
def kill_monitor(fleet: ArmedFleet) -> Iterator[None]:
    """kill -9 of the monitor, which is started again"""
    _send([fleet.monitor], signal.SIGKILL)
    yield
    fleet.start_monitor()


@_fault
def end_monitor(fleet: ArmedFleet) -> Iterator[None]:
    """The monitor is stopped cleanly, for good"""
    _send([fleet.monitor], signal.SIGTERM)
    yield


@_fault
def partition(fleet: ArmedFleet) -> Iterator[None]:
    """No packet reaches the gRPC port of a sidecar or the monitor"""
    rule = f"tcp dport {MONITOR_PORT}-{FIRST_PORT + len(JOBS)} drop"
    sh(
        "nft",
        "-f",
        "-",
        feed=f"table ip cut {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}\n",
    )
    yield
    sh("nft", "delete", "table", "ip", "cut")


@_fault
def clean_runtime(fleet: ArmedFleet) -> Iterator[None]:
    """Records, sockets and tokens are removed every 3 s"""
    return _repeated(lambda: _empty(fleet.runtime), 3)


@_fault
def lock_runtime(fleet: ArmedFleet) -> Iterator[None]:
    """They are removed, and cannot be made again"""
    _empty(fleet.runtime)
    sh("mount", "-t", "tmpfs", "-o", "ro,mode=700", "none", fleet.runtime)
    yield
    sh("umount", "--lazy", fleet.runtime)


@_fault
def clean_state(fleet: ArmedFleet) -> Iterator[None]:
    """The state folder is removed"""
    _empty(fleet.state)
    yield


@_fault
def full_disk(fleet: ArmedFleet) -> Iterator[None]:
    """The disk of the runtime and state folders is full"""
    with (fleet.disk / "filler").open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))
    yield
    (fleet.disk / "filler").unlink()


@_fault
def hung_state(fleet: ArmedFleet) -> Iterator[None]:
    """The state folder's mount hangs"""
    return _hung(fleet.state)


@_fault
def hung_token(fleet: ArmedFleet) -> Iterator[None]:
    """The token file's mount hangs"""
    return _hung(fleet.secrets)


@_fault
def descriptors_sidecar(fleet: ArmedFleet) -> Iterator[None]:
    """The sidecar is out of descriptors"""
    return _starved(fleet.sidecars())


@_fault
def descriptors_monitor(fleet: ArmedFleet) -> Iterator[None]:
    """The monitor is out of descriptors"""
    return _starved([fleet.monitor])


@_fault
def skipped_output(fleet: ArmedFleet) -> Iterator[None]:
    """Progress is printed at the end of lines too long to match"""
    for job in fleet.jobs:
        job.order("long-lines", job.progress()[1] + 3)
    yield
