"""Runs a rule's command: no shell, no input, and not for ever."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import ClassVar

from heartbeat.core.errors import UsageError
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.engine import Decision
from heartbeat.core.policy.rules import Duration, seconds
from heartbeat.monitor.actions.base import Intervention
from heartbeat.monitor.actions.details import environment
from heartbeat.monitor.monitor import Monitor

TIMEOUT = 60.0
_POLL = 0.05


class CommandRule(Intervention, frozen=True, kw_only=True):
    kind: ClassVar[str] = "command"

    command: tuple[str, ...]
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        Intervention.__post_init__(self)
        seconds(TIMEOUT if self.timeout is None else self.timeout, "timeout", allow_zero=False)
        if not any(self.command[:1]) or "\0" in "".join(self.command):
            raise UsageError("command must be a list of a program and its arguments, such as [scancel, '42']")

    def intent(self, decision: Decision) -> str:
        return f"run {self.command[0]}"

    async def perform(self, decision: Decision, monitor: Monitor) -> str:
        return await run_command(
            self.command, environment(decision), seconds(self.timeout or TIMEOUT, "timeout")
        )


async def run_command(arguments: Sequence[str], variables: Mapping[str, str], timeout: float) -> str:
    """What went wrong, or nothing. Arguments may hold secrets, so only the program is ever named."""

    def spawn() -> subprocess.Popen[bytes]:
        # Not the loop's own way to start a process, which forks a process that has live gRPC channels.
        return subprocess.Popen(
            arguments, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, start_new_session=True
        )

    try:
        process = await asyncio.to_thread(spawn)
    except OSError as error:
        return f"it cannot be started: {error.strerror}"
    try:
        async with asyncio.timeout(timeout):
            while (code := process.poll()) is None:
                await asyncio.sleep(_POLL)
    except TimeoutError:
        return f"it was killed after {spell(timeout)}"
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, 1.0)
    if code < 0:
        return f"signal {-code} ended it"
    return f"it exited with {code}" if code else ""
