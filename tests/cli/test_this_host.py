"""The client commands with no `--server`. Each test has a network namespace, in which the default ports are free."""

import json
import re
import subprocess

import pytest

from tests.agent.jobs import ANY_PORTS, written
from tests.client.jobs import OBEDIENT
from tests.harness import HEARTBEAT, PATIENCE, missing, need, until


class Host:
    def __init__(self, lab):
        if subprocess.run([need("unshare"), "--net", "true"], capture_output=True).returncode:
            missing("the right to make namespaces")
        self.lab, self.job = lab, lab.script(OBEDIENT)
        boot = f"{need('ip')} link set lo up && echo up && exec sleep 600"
        holder = lab.spawn("unshare", "--net", "sh", "-c", boot, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        self._heartbeat = "nsenter", f"--target={holder.pid}", "--net", HEARTBEAT

    def start(self, name, *arguments):
        with (self.lab.folder / f"{name}.log").open("w") as log:
            return self.lab.spawn(*self._heartbeat, *arguments, stdout=log, stderr=log)

    def run(self, name, *options):
        return self.start(name, "run", "--name", name, *options, "--", *self.job)

    def cli(self, *arguments, **more):
        process = self.lab.spawn(*self._heartbeat, *arguments, stdout=subprocess.PIPE, text=True, **more)
        return process.communicate(timeout=2 * PATIENCE)[0], process.returncode

    def wait(self, *arguments):
        assert self.cli("wait", *arguments, f"--timeout={PATIENCE}")[1] == 0

    def status(self):
        out, code = self.cli("status", "--json")
        return {worker["name"]: worker["state"] for worker in json.loads(out)["workers"]}, code


@pytest.fixture
def host(lab):
    return Host(lab)


@pytest.mark.slow
def test_every_sidecar_of_the_user_is_seen_and_can_be_acted_on(lab, host):
    first = host.run("first")
    host.wait("first")
    second, third = host.run("second"), host.run("third", *ANY_PORTS)
    lab.daemon("run", "--name", "in-another-network", "--", "sleep", "600")
    host.wait("--count", 3)
    ports = re.findall(r"--(?:listen|http) is 127.0.0.1:(\d+)", written(lab.folder / "third.log"))
    assert len(ports) == 2 and "0" not in ports
    typed = {"_HEARTBEAT_COMPLETE": "bash_complete", "COMP_WORDS": "heartbeat stacks th", "COMP_CWORD": "2"}
    until(lambda: host.cli(env=typed)[0].split() == ["plain,third"], "the shell to be offered its name")

    (lab.folder / "hang-third").touch()
    host.wait("third", "--state=stalled")
    assert host.status() == ({"first": "healthy", "second": "healthy", "third": "stalled"}, 1)
    assert "stuck_here" in host.cli("stacks", "third")[0]
    assert all(name in host.cli("events")[0] for name in ("second", "third"))

    # Neither a sidecar that was killed nor a free default port makes the answer partial.
    third.kill()
    assert host.cli("shutdown", "first")[1] == 0
    assert first.wait(PATIENCE) == 0 and second.poll() is None
    assert host.status() == ({"second": "healthy"}, 0)


def test_a_monitor_on_the_default_port_is_asked_alone(lab, host):
    host.start("monitor", "monitor", "--accept")
    until(lambda: "gRPC on" in written(lab.folder / "monitor.log"))
    host.run("apart")
    host.run("joined", "--report-to", "127.0.0.1")
    host.wait("joined")
    until(lambda: "is taken" in written(lab.folder / "apart.log"))
    assert host.status() == ({"joined": "healthy"}, 0)
