"""The users of a service in `make accuracy`: `python -m benchmarks.accuracy.service_driver SERVICE FAULT`.

It runs in the trial's folder and network. A healthy service gets 200 tasks, a reload, 30 s of rest, and a drain in
the middle of a slow task.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.accuracy import service_setups
from benchmarks.accuracy.service_setups import SERVICES, Service, logged
from benchmarks.rig import HEARTBEAT, fetch, until

PORT = 8000
_GRPC, _HTTP = "127.0.0.1:9400", "127.0.0.1:9500"  # The trial's first daemon.
_REST = 30
_HERE = Path()


def _send(service: Service, *kinds: str) -> subprocess.Popen[bytes]:
    env = os.environ | service_setups.environment(PORT)
    return subprocess.Popen(service.sender(*kinds), env=env, stdout=subprocess.DEVNULL)


def _complete(service: Service, count: int) -> None:
    wanted = len(logged(_HERE, "done", "ok")) + count
    _send(service, *["ok"] * count).wait()
    until(lambda: len(logged(_HERE, "done", "ok")) >= wanted)


def _healthy(service: Service) -> None:
    _complete(service, 200)
    if service.reloads:
        before = set(logged(_HERE, "done", "ok"))
        workers = json.loads(fetch("/api/v1/status", _HTTP))["workers"]
        os.kill(next(worker["pid"] for worker in workers if worker["name"] == "job"), signal.SIGHUP)
        until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in before))
        _complete(service, 20)
    time.sleep(_REST)
    _send(service, "slow")
    until(lambda: logged(_HERE, "begun", "slow"))
    if service.client == "pool":  # It has no warm shutdown, and ends at an empty line.
        _send(service, "").wait()
    else:
        subprocess.run([HEARTBEAT, "shutdown", "--server", _GRPC, "--group=job", "--grace=2m"], check=True)


def _faulty(service: Service, fault: str) -> None:
    _complete(service, 20)
    if fault == "silence":
        os.kill(int(Path("redis.pid").read_text()), signal.SIGSTOP)
        Path("fault.new").write_text(json.dumps({"time": time.monotonic(), "line": ""}))
        os.replace("fault.new", "fault.json")
    elif fault == "fail":
        _send(service, *[fault] * 60).wait()
    else:
        _send(service, fault).wait()


def main(name: str, fault: str) -> None:
    service = SERVICES[name]
    if service.needs_redis:
        until(lambda: socket.create_connection(("127.0.0.1", PORT))).close()
    _healthy(service) if fault == "healthy" else _faulty(service, fault)


if __name__ == "__main__":
    main(*sys.argv[1:])
