"""Named processes in a folder of their own. Neither outlives the demo."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from heartbeat.cli.demo import cleanup
from heartbeat.core.errors import UsageError

_GRACE = 5.0
# Settings meant for the user's own daemons and jobs.
_NOT_INHERITED = ("HEARTBEAT_", "SLURM_", "OMPI_", "TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_")


class Processes:
    def __init__(self) -> None:
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="heartbeat-demo-"))
        except OSError as error:
            raise UsageError(f"the demo needs a temporary folder ({error}); set TMPDIR") from None
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        # They run in another folder, and must import the same package as we did.
        self._env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", cleanup.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(self, name: str, arguments: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Run Python with these arguments."""
        with (self.folder / f"{name}.log").open("wb") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env={**self._env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._keeper.pid,
            )

    def send(self, name: str, number: int) -> None:
        self._running[name].send_signal(number)

    def end(self, names: Iterable[str], number: int = signal.SIGTERM) -> None:
        ending = [self._running[name] for name in names if name in self._running]
        for process in ending:
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _GRACE
        for process in ending:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()
        self._running = {name: process for name, process in self._running.items() if process not in ending}

    def accident(self) -> str:
        """Which process has ended though nobody ended it, with its last words."""
        for name, process in self._running.items():
            if process.poll() is not None:
                last = (self.folder / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
                return f"{name} ended with status {process.returncode}" + (f": {last}" if last else "")
        return ""

    def close(self) -> None:
        """If this is interrupted, the keeper finishes it."""
        self.end(list(self._running))
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.communicate()
