"""Processes for a benchmark: started on loopback in a scratch folder, measured, and always ended."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
HEARTBEAT = str(Path(sys.executable).with_name("heartbeat"))
FIRST_PORT = 10_000  # Below the ports that the system hands out.
GRPC, HTTP = "127.0.0.1:9411", "127.0.0.1:9511"

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(*names: str) -> str:
    path = os.pathsep.join([str(HERE.parent / ".tools/conda/bin"), os.environ["PATH"]])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or sys.exit(f"{names[0]} is not installed; docs/performance.md says where to get it")


def fetch(path: str, address: str = HTTP) -> bytes:
    with _direct.open(f"http://{address}{path}", timeout=60) as response:
        body: bytes = response.read()
        return body


def total(metrics: bytes, name: str) -> float:
    """The sum of the series that begin so."""
    prefix = name.encode()
    return sum(float(line.rpartition(b" ")[2]) for line in metrics.splitlines() if line.startswith(prefix))


def until(condition: Callable[[], T], timeout: float = 120, every: float = 0.2) -> T:
    end = time.monotonic() + timeout
    while time.monotonic() < end:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        time.sleep(every)
    raise TimeoutError(f"still not so after {timeout} s")


def cpu(*processes: psutil.Process) -> float:
    """Seconds of user and system time, of all threads."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def megabytes(process: psutil.Process) -> float:
    return float(process.memory_info().rss / 1e6)


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HEARTBEAT_")}
        self.env |= {"XDG_RUNTIME_DIR": str(folder), "XDG_STATE_HOME": str(folder), "no_proxy": "*"}
        self.processes: list[psutil.Popen] = []

    def spawn(self, *command: object, **options: Any) -> psutil.Popen:
        with (self.folder / f"{len(self.processes)}.log").open("w") as log:
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, "env": self.env} | options
            process = psutil.Popen([str(part) for part in command], cwd=self.folder, **options)
        self.processes.append(process)
        return process

    def fleet(self, agents: int, workers: int, *more: object, first_port: int = FIRST_PORT) -> psutil.Popen:
        size = "--agents", agents, "--workers", workers, "--first-port", first_port
        process = self.spawn(sys.executable, HERE / "fleet.py", *size, *more, stdout=subprocess.PIPE)
        if process.stdout.readline() != b"ready\n":
            sys.exit((self.folder / f"{len(self.processes) - 1}.log").read_text())
        return process

    def monitor(self, agents: int, workers: int, *more: object) -> psutil.Popen:
        """A monitor of the simulated fleet, once it has seen every worker."""
        targets = f"127.0.0.1:[{FIRST_PORT}-{FIRST_PORT + agents - 1}]"
        process = self.spawn(HEARTBEAT, "monitor", targets, "--listen", GRPC, "--http", HTTP, *more)
        until(
            lambda: total(fetch("/metrics"), "heartbeat_worker_up{") >= 0.98 * agents * max(workers, 1),
            every=2,
        )
        return process

    def end(self, process: psutil.Popen) -> None:
        with contextlib.suppress(psutil.Error):
            for member in [*process.children(recursive=True), process]:
                member.kill()
            process.wait()


def tally(*fleets: psutil.Popen) -> dict[str, float]:
    """What the simulated agents have seen since they were last asked."""
    for fleet in fleets:
        fleet.send_signal(signal.SIGUSR2)
    parts = [json.loads(fleet.stdout.readline()) for fleet in fleets]
    return {name: (max if name.endswith("_gap") else sum)(part[name] for part in parts) for name in parts[0]}


@contextlib.contextmanager
def rig() -> Iterator[Rig]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="hb", ignore_cleanup_errors=True) as folder:
        made = Rig(Path(folder))
        try:
            yield made
        except TimeoutError:
            for log in sorted(made.folder.glob("*.log")):
                print(log.read_text(errors="replace")[-1000:], file=sys.stderr)
            raise
        finally:
            for process in reversed(made.processes):
                made.end(process)
