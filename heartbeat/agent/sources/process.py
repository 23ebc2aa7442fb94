"""A process that is already running, of which this source sees life and exit."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Sequence

import psutil

from heartbeat.agent import process_state
from heartbeat.agent.sources.base import Source
from heartbeat.core.errors import UsageError
from heartbeat.core.model.observation import Ending, Observation
from heartbeat.core.privacy import Ours
from heartbeat.system.files import is_ready
from heartbeat.system.resources import out_of_descriptors
from heartbeat.worker.identity import default_name

_LARGEST_PID = 2**31 - 1


class ProcessSource(Source):
    WATCHES_PID = True

    def __init__(self, pid: int, *, presume_clean: bool = False) -> None:
        """An end of unknown status is a crash by default: death is all that this source alone can report."""
        if not 0 < pid <= _LARGEST_PID:
            raise UsageError(f"--pid {pid} is not a process id; find one with ps or pgrep")
        try:
            self._process = psutil.Process(pid)
            age = max(time.time() - self._process.create_time(), 0.0)
            self._name = default_name(self._command())
        except psutil.Error:
            raise UsageError(
                f"--pid {pid}: no such process is visible here; in a container, share the process namespace"
            ) from None
        self._pid = pid
        self._presume_clean = presume_clean
        self._started_at = time.monotonic() - age
        # Ticks since boot, unlike the time of day, read the same after the clock was set.
        self._birth = process_state.stat_of(pid)[process_state.STARTED : process_state.STARTED + 1]
        birth = int(self._birth[0]) if self._birth else int(self._process.create_time())
        self._incarnation = f"pid-{pid}-{birth}"
        self._pidfd = process_state.open_pidfd(pid)
        self._ending: Ending | None = None
        self._forgotten = False
        self._closing: int | None = None

    def start(self, wake: Callable[[], None]) -> None:
        """It waits in a thread and not on the loop, since the outside view starts such sources from its own thread."""
        if self._pidfd is not None:
            closed, self._closing = os.pipe()
            arguments = (os.dup(self._pidfd), closed, wake)
            threading.Thread(target=_await_end, args=arguments, name="heartbeat-pid", daemon=True).start()

    def poll(self, now: float) -> Sequence[Observation]:
        if self._forgotten:
            return ()
        if self._ending is None and self._has_ended():
            self._ending = self._how_it_ended(now)
        return [
            Observation(
                incarnation=self._incarnation,
                name=self._name,
                started_at=self._started_at,
                pid=self._pid,
                stopped=self._ending is None and process_state.is_stopped(self._pid),
                ending=self._ending,
                expects_progress=False,
            )
        ]

    def forget(self, incarnation: str) -> None:
        if incarnation == self._incarnation:
            self._forgotten = True
            self.close()

    def close(self) -> None:
        for descriptor in (self._pidfd, self._closing):
            if descriptor is not None:
                os.close(descriptor)
        self._pidfd = self._closing = None

    def _command(self) -> list[str]:
        with contextlib.suppress(psutil.AccessDenied, psutil.ZombieProcess):
            if command := self._process.cmdline():
                return command
        return [self._process.name()]

    def _own_stat(self) -> list[bytes]:
        """Empty once the pid is free or belongs to another process."""
        stat = process_state.stat_of(self._pid)
        return stat if stat[process_state.STARTED : process_state.STARTED + 1] == self._birth else []

    def _has_ended(self) -> bool:
        if self._pidfd is not None:
            return is_ready(self._pidfd)
        if self._birth:
            stat = self._own_stat()
            if not stat and out_of_descriptors():
                return not psutil.pid_exists(self._pid)
            # A main thread that left before the others shows as a zombie too.
            return not stat or (stat[process_state.STATE] in b"ZX" and int(stat[process_state.THREADS]) <= 1)
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _how_it_ended(self, now: float) -> Ending:
        reused = process_state.stat_of(self._pid) and not self._own_stat()
        code = None if reused and self._pidfd is None else process_state.returncode_of(self._pid, self._pidfd)
        if code is None:
            detail = Ours("ended with an exit status that the system told only to its parent")
            return Ending(now, self._presume_clean, detail)
        return process_state.ending_of(code, now)


def _await_end(pidfd: int, closed: int, wake: Callable[[], None]) -> None:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    poller.register(closed, select.POLLIN)
    try:
        if pidfd in dict(poller.poll()):
            wake()
    finally:
        os.close(pidfd)
        os.close(closed)
