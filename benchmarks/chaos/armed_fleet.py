"""Healthy jobs, one for each way to report, under sidecars and a monitor with every destructive option on."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

import heartbeat
from benchmarks.chaos.network import sh
from benchmarks.rig import HEARTBEAT, HERE, Rig, fetch, until

PACE = 0.2
STALL_TIMEOUT = 5
LEASE = 20
LEASE_EXIT_CODE = 75
PATIENCE = 120.0
MONITOR_PORT, FIRST_PORT = 7411, 7412
_MONITOR_HTTP = "127.0.0.1:7511"

# Name: the job's channel, and the options of `run`. The job named `agent` runs beside `heartbeat agent`.
JOBS = {
    "library": ("library", []),
    "notify": ("notify", []),
    "url": ("url", []),
    "output": ("output", ["--progress-regex", r"step (\d+)"]),
    "file": ("file", ["--watch-file", "file/checkpoints"]),
    "agent": ("library", []),
    "pool": ("pool", ["--auto"]),
    "joined": ("library", ["--report-to", f"127.0.0.1:{MONITOR_PORT}"]),
}


class Outcome(NamedTuple):
    code: int | None
    out: bytes
    err: bytes  # Without Heartbeat's own lines.


@dataclass
class Job:
    name: str
    folder: Path
    port: int
    sidecar: psutil.Popen
    process: psutil.Popen | None = None  # Only if it is not the sidecar's child.

    def progress(self) -> tuple[int, int]:
        """Its pid and step."""
        pid, step = (self.folder / "step").read_text().split()
        return int(pid), int(step)

    def order(self, name: str, text: object = "") -> None:
        (self.folder / "order").write_text(str(text))
        (self.folder / "order").replace(self.folder / name)


class ArmedFleet:
    """For the first process of new namespaces: it mounts, and inherits the jobs whose sidecars are killed."""

    def __init__(self, folder: Path, *, auto: bool, token_file: bool) -> None:
        if os.getpid() != 1:
            raise RuntimeError("this changes mounts and links, so it runs only in namespaces from matrix.py")
        self.folder, self.jobs = folder, list[Job]()
        self.disk = folder / "disk"  # All that Heartbeat writes.
        self.runtime, self.state, self.secrets = (
            self.disk / "runtime",
            self.disk / "state",
            folder / "secrets",
        )
        self.killed: set[str] = set()  # The jobs whose `run` was killed.
        self._auto = auto
        self._rig = Rig(folder)
        self._rig.env |= {"XDG_RUNTIME_DIR": str(self.runtime), "XDG_STATE_HOME": str(self.state)}
        sh("ip", "link", "set", "lo", "up")
        self.disk.mkdir()
        sh("mount", "-t", "tmpfs", "-o", "size=64m", "none", self.disk)
        for path in self.runtime, self.state, self.secrets:
            path.mkdir(0o700)
        self._token = secrets.token_hex(16)
        if token_file:
            (self.secrets / "token").write_text(self._token)
            self._rig.env["HEARTBEAT_TOKEN_FILE"] = str(self.secrets / "token")

    def start(self) -> None:
        for port, name in enumerate(JOBS, FIRST_PORT):
            self.jobs.append(self._start_job(name, port))
        until(lambda: all(job.progress()[1] > 5 for job in self.jobs), PATIENCE)
        rules = [
            {"name": "end", "when": ["failing", "nonfinite"], "shutdown": "group", "grace": "0s"},
            {
                "name": "requeue",
                "when": ["stalled", "frozen", "unhealthy", "crashed"],
                "command": ["sh", "-c", "echo $HEARTBEAT_ACTION_REASON >> requeued"],
            },
        ]
        config = {
            "targets": [f"127.0.0.1:{job.port}" for job in self.jobs if job.name != "joined"],
            "accept": True,
            "shutdown-timeout": f"{LEASE}s",
            "exit-code": LEASE_EXIT_CODE,
            "actions": {"budget": 100, "rules": rules},
        }
        (self.folder / "monitor.json").write_text(json.dumps(config))
        self.start_monitor()
        until(lambda: all(map(self._is_armed, self.jobs)), PATIENCE, every=0.5)

    def start_monitor(self) -> None:
        self.monitor = self._rig.spawn(HEARTBEAT, "monitor", "--config", "monitor.json")

    def start_agent(self, port: int) -> psutil.Popen:
        return self._rig.spawn(HEARTBEAT, "agent", *self._sidecar_options(port))

    def sidecars(self) -> list[psutil.Popen]:
        return [job.sidecar for job in self.jobs if job.sidecar.poll() is None]

    def outcome(self, job: Job) -> Outcome:
        """Waits for the job's end. The code is None if that does not come."""
        code = None
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            orphan = psutil.Process(job.progress()[0]) if job.name in self.killed else None
            code = (job.process or orphan or job.sidecar).wait(PATIENCE / 2)
        lines = (job.folder / "err").read_bytes().splitlines(keepends=True)
        err = b"".join(line for line in lines if b"heartbeat: " not in line)
        return Outcome(code, (job.folder / "out").read_bytes(), err)

    def outcome_without_heartbeat(self, job: Job) -> Outcome:
        """Of the same steps, taken at full speed with no sidecar."""
        env = self._rig.env | {"HEARTBEAT_DIR": str(job.folder / "unwatched")}
        done = subprocess.run(
            _command(job.name, job.folder, 0), capture_output=True, env=env, timeout=PATIENCE
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    def _start_job(self, name: str, port: int) -> Job:
        folder = self.folder / name
        (folder / "checkpoints").mkdir(parents=True)
        command, env = _command(name, folder, PACE), self._rig.env | {"HEARTBEAT_GROUP": name}
        with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
            if name == "agent":
                process = self._rig.spawn(*command, stdout=out, stderr=err, env=env)
                return Job(name, folder, port, self.start_agent(port), process)
            options = [
                *self._sidecar_options(port),
                "--on-stall",
                "kill",
                *JOBS[name][1],
                *["--auto"] * self._auto,
            ]
            line = [HEARTBEAT, "run", *options, "--", *command]
            return Job(name, folder, port, self._rig.spawn(*line, stdout=out, stderr=err, env=env))

    def _sidecar_options(self, port: int) -> list[str]:
        addresses = ["--listen", f"127.0.0.1:{port}", "--http", f"127.0.0.1:{port + 100}"]
        return [*addresses, "--stall-timeout", f"{STALL_TIMEOUT}s", "--grace", "1s"]

    def _is_armed(self, job: Job) -> bool:
        token = self._token if "HEARTBEAT_TOKEN_FILE" in self._rig.env else None
        fetch("/healthz", _MONITOR_HTTP)
        with heartbeat.Client(f"127.0.0.1:{job.port}", token=token) as client:
            return any("has armed" in event.reason for event in client.events(follow=False, after=0))


def _command(name: str, folder: Path, pace: float) -> list[str]:
    return [sys.executable, str(HERE / "chaos/healthy_job.py"), JOBS[name][0], str(folder), str(pace)]
