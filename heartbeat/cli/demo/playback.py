"""Plays the faults one after another, and tells what the monitor makes of each."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.live import Live
from rich.text import Text

from heartbeat.cli.demo.faults import Fault, is_well
from heartbeat.cli.demo.fleet import JOB, DemoFleet
from heartbeat.cli.output import is_terminal
from heartbeat.cli.render.status import worker_table
from heartbeat.cli.render.terminal import Terminal, badge, plain
from heartbeat.client.client import Client
from heartbeat.client.server import Status
from heartbeat.core.errors import HeartbeatError

PATIENCE = 120.0
_LINE_PATIENCE = 10.0
_OPENING = 4.0  # The longest wait before the first fault.
_POLL = 0.2
_INDENT = "  "


class MissedVerdict(Exception):
    """The demo did not go as it should."""


class Playback:
    def __init__(self, stage: DemoFleet, client: Client, pause: float) -> None:
        self._stage, self._client, self._pause = stage, client, pause
        self._rest = min(pause, _OPENING)
        self._terminal = Terminal()
        self._live: Live | None = None
        self._status = Status()
        self._problem = ""

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """In a terminal, the table of workers stays live beneath the story."""
        if is_terminal():
            self._live = Live(console=self._terminal.console, auto_refresh=False, transient=True)
        with self._live or contextlib.nullcontext():
            yield
        self._live = None

    def say(self, text: str = "", style: str = "", head: Text | str = "") -> None:
        lines = self._terminal.hang(head, plain(text, style))
        if self._live:
            self._live.console.print(Group(*lines))
        else:
            self._terminal.show(lines)

    def open(self) -> None:
        self._stage.start()
        self._await_agents()
        self._stage.start_monitor()
        self._expect(is_well, "the fleet to start")

    def play(self, title: str, fault: Fault) -> None:
        self._wait(lambda status: False, self._rest)
        self._rest = self._pause
        self.say()
        self.say(fault.what, head=plain(f"{title}  ", "bold"))
        fault.inject(self._stage)
        took = self._expect(fault.seen, f"the verdict on: {fault.what}")
        no_line = self._await_line(fault) if fault.script else ""
        self._tell_verdict(fault.group, took)
        if no_line:
            self.say(f"No line is quoted: {no_line}", "dim", _INDENT)
        self._wait(lambda status: False, self._pause)

        self.say(fault.mend, head=_INDENT)
        fault.undo(self._stage)
        took = self._expect(is_well, f"the recovery after: {fault.mend}")
        self.say(f"after {took:.1f} s", "dim", Text.assemble(_INDENT, badge("recovered", "green"), " "))

    def _await_agents(self) -> None:
        """A monitor that came before its agents would record their absence as an incident."""
        deadline = time.monotonic() + PATIENCE
        while not self._stage.agents_answer():
            if accident := self._stage.processes.accident():
                raise MissedVerdict(accident)
            if time.monotonic() >= deadline:
                raise MissedVerdict(f"waited {PATIENCE:.0f} s for the agents to start")
            time.sleep(_POLL)

    def _await_line(self, fault: Fault) -> str:
        """Why the verdict cannot quote a line, if this machine does not let us read stacks."""

        def quoted(status: Status) -> bool:
            return any(f"{fault.script}:" in group.summary for group in status.groups)

        if not self._wait(quoted, _LINE_PATIENCE):
            if errors := [stacks.error for stacks in self._client.stacks(group=fault.group) if stacks.error]:
                return errors[0]
            self._expect(quoted, f"the line at which {fault.script} is stuck")
        return ""

    def _tell_verdict(self, name: str, took: float) -> None:
        job = next(group for group in self._status.groups if group.name == name)
        label = badge(job.state) if job.failing else badge("flagged", "yellow")
        self.say(job.summary, "bold", Text.assemble(_INDENT, label, plain(f" after {took:.1f} s: ", "dim")))

    def _expect(self, condition: Callable[[Status], bool], what: str) -> float:
        began = time.monotonic()
        if not self._wait(condition, PATIENCE):
            seen = "; ".join(f"{group.name}: {group.summary}" for group in self._status.groups)
            raise MissedVerdict(
                f"waited {PATIENCE:.0f} s for {what.rstrip('.')}; saw {self._problem or seen}"
            )
        return time.monotonic() - began

    def _wait(self, condition: Callable[[Status], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            if accident := self._stage.processes.accident():
                raise MissedVerdict(accident)
            try:
                self._status, self._problem = self._client.status(), ""
            except HeartbeatError as error:
                self._problem = str(error)
            else:
                self._draw()
                if condition(self._status):
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL)

    def _draw(self) -> None:
        if self._live and self._status.workers:
            workers = sorted(
                self._status.workers, key=lambda worker: (worker.group != JOB, worker.group, worker.name)
            )
            self._live.update(
                Group(Text(), *worker_table(self._terminal, workers, time.time())), refresh=True
            )
