"""A real service under `heartbeat run --auto`, in a folder and on ports of its own."""

import json
import socket
import subprocess
import traceback
from concurrent.futures import ThreadPoolExecutor

import heartbeat
from benchmarks.accuracy import service_setups
from tests.harness import free_port, need, until

QUIET = {"starting", "healthy", "idle", "draining", "finished"}


class RunningService:
    def __init__(self, lab, name, setup=None, size=2, env=None):
        self.lab, self.name, self.size = lab, name, size
        self.setup = setup or service_setups.SERVICES[name]
        self.folder = lab.folder / name
        self.folder.mkdir()
        self.port = free_port()
        self.env = service_setups.environment(self.port) | (env or {})
        if self.setup.needs_redis:
            redis = service_setups.redis(need("redis-server"), self.port)
            self.redis = lab.spawn(*redis, cwd=self.folder, stdout=subprocess.DEVNULL)
            until(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True, "Redis")
        self.start()

    def start(self):
        options = "--auto", "--name", "job", "--group", self.name, "--state-dir", self.folder / "state"
        command = self.setup.command(self.size, self.port)
        self.run = self.lab.daemon("run", *options, "--", *command, env=self.env, cwd=self.folder)

    def send(self, *kinds):
        """The process that sends them, and prints their ids."""
        options = {"env": self.env, "cwd": self.folder, "stdout": subprocess.PIPE, "text": True}
        return self.lab.spawn(*self.setup.sender(*kinds), **options)

    def complete(self, count):
        wanted = len(self.log("done", "ok")) + count
        self.send(*["ok"] * count)
        until(lambda: len(self.log("done", "ok")) >= wanted, self.run.describe, 90)

    def log(self, name, kind):
        return service_setups.logged(self.folder, name, kind)

    def strike(self, kind):
        """Send a task that goes wrong. The result is its id, and the line at which it did."""
        path = self.folder / "fault.json"
        path.unlink(missing_ok=True)
        (self.folder / "release").unlink(missing_ok=True)
        task = self.send(kind).stdout.readline().strip()
        return task, until(lambda: json.loads(path.read_text())["line"], self.run.describe)

    def worker(self, state):
        def found():
            return next((worker for worker in self.run.workers().values() if worker["state"] == state), None)

        return until(found, self.run.describe)

    def events(self):
        with heartbeat.Client(self.run.address) as client:
            return list(client.events(follow=False, after=0))

    def alarms(self):
        return [event for event in self.events() if event.state and event.state not in QUIET]


def side_by_side(scenario, names):
    """Most of a scenario is waiting, so the services share that. Each one's failure is reported."""

    def attempt(name):
        try:
            scenario(name)
        except Exception:
            return f"--- {name}\n{traceback.format_exc()}"
        return ""

    with ThreadPoolExecutor(len(names)) as pool:
        failures = "\n".join(filter(None, pool.map(attempt, names)))
    assert not failures, failures
