import os
import subprocess
import sys
import textwrap
import time

import pytest

from heartbeat.agent.sources.record.source import RecordSource
from tests.harness import until

_PUPPET = """
import asyncio, os, sys, threading, time
import heartbeat
for line in sys.stdin:
    exec(eval(line))
    print("done", flush=True)
"""


class Puppet:
    """A real process that runs the code it is sent."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def send(self, code):
        self.process.stdin.write(repr(textwrap.dedent(code)) + "\n")
        self.process.stdin.flush()

    def run(self, code):
        """What the code printed."""
        self.send(code)
        lines = []
        while (line := self.process.stdout.readline()) != "done\n":
            assert line, "".join(lines)
            lines.append(line)
        return "".join(lines).strip()


class Stage:
    """Workers, and a source that reads their folder."""

    def __init__(self, lab):
        self.lab, self.command = lab, None
        self.folder = lab.folder / "records"
        self.source = RecordSource(self.folder)
        launchers = ("SLURM_", "OMPI_", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
        lab.env = {key: value for key, value in lab.env.items() if not key.startswith(launchers)}
        lab.env["HEARTBEAT_DIR"] = str(self.folder)

    def puppet(self, code="", env=None, before=(), python=sys.executable):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = self.command = self.command or self.lab.script(_PUPPET, "puppet.py")
        puppet = Puppet(self.lab.spawn(*before, python, *command[1:], env=env, text=True, **pipes))
        puppet.output = puppet.run(code)
        return puppet

    def all(self):
        return {seen.name: seen for seen in self.source.poll(time.monotonic())}

    def one(self):
        (seen,) = self.source.poll(time.monotonic())
        return seen

    def phases(self):
        return sorted(activity.phase for activity in self.one().activities)

    def ending(self, name=None):
        return until(lambda: (self.all()[name] if name else self.one()).ending, "an ending")

    def unshare(self, *flags):
        """The command that makes these namespaces."""
        command = ["unshare", *([] if os.getuid() == 0 else ["--map-root-user"]), *flags]
        if sys.platform != "linux" or subprocess.run([*command, "true"], capture_output=True).returncode:
            pytest.skip("this user cannot make namespaces")
        return command


@pytest.fixture
def stage(lab):
    stage = Stage(lab)
    yield stage
    stage.source.close()
