"""Warns, once, when `--auto` has not reached the command's Python."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

import psutil

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.process_state import FLAGS, STATE, stat_of
from heartbeat.agent.supervise.auto.pythons import INTERPRETER
from heartbeat.agent.supervise.process_tree import descendants
from heartbeat.system.logs import log
from heartbeat.system.tasks import keep_thread
from heartbeat.worker.record import layout

_FIRST_LOOK, _LONGEST_REST = 1.0, 30.0
_PATIENCE = 60.0  # With a command that has started no Python at all.
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat.
_MEND = "install heartbeatd in the job's environment, or see 'Jobs in another environment' in the manual"


class ReachCheck:
    """Each Python that is reached leaves a file, named by its pid. The check ends once a worker reports."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._marks = folder, folder / "reached"
        self._reached_any = False
        self._unmarked: set[int] = set()
        self._over = threading.Event()
        self._marks.mkdir()
        keep_thread(self._run, "heartbeat-auto")

    def close(self) -> None:
        """The command has ended."""
        with contextlib.suppress(OSError):
            if not self._reached_any and not os.listdir(self._marks):
                self._finish(f"--auto has reached no Python; {_MEND}")
        self._over.set()

    def _run(self) -> None:
        began, rest = time.monotonic(), _FIRST_LOOK
        while not self._over.wait(rest):
            with contextlib.suppress(OSError):
                self._look(time.monotonic() - began)
            rest = _FIRST_LOOK if self._unmarked else min(2 * rest, _LONGEST_REST)

    def _look(self, age: float) -> None:
        if any(name.endswith(layout.SUFFIX) for name in os.listdir(self._folder)):
            self._finish()
            return
        marks, living = set(os.listdir(self._marks)), descendants()
        self._reached_any |= bool(marks)
        unmarked = {pid for pid in living if str(pid) not in marks and _is_started_python(pid)}
        # One that was only just starting at the last look has left its mark by now.
        if missed := unmarked & self._unmarked:
            self._finish(f"--auto has not reached the Python with pid {min(missed)}; {_MEND}")
        elif not self._reached_any and not unmarked and age > _PATIENCE:
            self._finish(f"--auto has reached no Python so far; {_MEND}")
        self._unmarked = unmarked
        for name in marks:
            if not name.isdecimal() or not psutil.pid_exists(int(name)):
                (self._marks / name).unlink(missing_ok=True)

    def _finish(self, warning: str = "") -> None:
        if warning and not self._over.is_set():
            log.warning("%s", warning)
        self._over.set()
        shutil.rmtree(self._marks, ignore_errors=True)


def _is_started_python(pid: int) -> bool:
    """A fork leaves no mark, and is reached if its parent was. One that reads a slow disk may still be starting."""
    stat, program = stat_of(pid), os.path.basename(procfs.link(f"/proc/{pid}/exe"))
    started = bool(stat) and stat[STATE] != b"D" and not int(stat[FLAGS]) & _FORKED_WITHOUT_EXEC
    return started and bool(INTERPRETER.fullmatch(program))
