"""Runs a rule's command: no shell, no input, and not for ever."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from heartbeat.core.parsing.durations import spell

TIMEOUT = 60.0
_POLL = 0.05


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
