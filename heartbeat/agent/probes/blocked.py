"""What a stuck worker waits for in the kernel, and whether even SIGKILL fails to end it."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

from heartbeat.agent.probes.base import Probe, Probed
from heartbeat.agent.probes.kernel_files import text_of
from heartbeat.agent.probes.system_calls import KernelWait, wait_of
from heartbeat.agent.process_state import STATE, stat_of
from heartbeat.core.model.cause import BLOCKED, UNKILLABLE, Cause
from heartbeat.core.model.states import State

_MOST_WORKERS = 64
_MOST_CHILDREN = 32
_MOST_THREADS = 512
_LOOK_AGAIN_AFTER = 0.1
_DIES_WITHIN = 3.0  # Giving back much memory takes a killed process a moment.
_OF_INTEREST = frozenset({State.STALLED, State.UNHEALTHY, State.DRAINING})


class BlockedProbe(Probe):
    def __init__(self) -> None:
        self._killed_at: dict[str, float] = {}

    def applies(self) -> bool:
        return sys.platform == "linux"

    def look(self, workers: Sequence[Probed], now: float) -> Iterator[tuple[str, Cause]]:
        stuck = [w for w in workers if w.report.state in _OF_INTEREST and w.report.pid][:_MOST_WORKERS]
        self._killed_at = {
            report.incarnation: self._killed_at.get(report.incarnation, now)
            for report, _ in stuck
            if _has_sigkill_pending(report.pid)
        }
        for incarnation, since in self._killed_at.items():
            if now - since >= _DIES_WITHIN:
                yield incarnation, Cause(UNKILLABLE, "unkillable: it has SIGKILL pending, and does not end")
        # One look could catch a busy thread in a call that it is only passing through.
        first = [_waits(worker) for worker in stuck]
        if any(first):
            time.sleep(_LOOK_AGAIN_AFTER)
        for worker, waits in zip(stuck, first, strict=True):
            still = _waits(worker) if waits else []
            if sentence := next((sentence for sentence in waits if sentence in still), ""):
                yield worker.report.incarnation, Cause(BLOCKED, sentence)


def _waits(worker: Probed) -> list[str]:
    """The most telling first. Background threads and idle children wait all the time, and for no fault."""
    pid, stuck = worker.report.pid, worker.thread or worker.report.pid
    children = _children(pid)
    waits = [
        _sentence(wait, "" if process == pid else f"its process {process} is ")
        for process in (pid, *children)
        for thread in _uninterruptible(process)
        if (wait := wait_of(process, thread, uninterruptible=True))
    ]
    if worker.report.state is not State.STALLED:
        return waits
    own = wait_of(pid, stuck)
    if own is None or own.on_a_process:
        # A loader's or a pool's process may have the wait that matters.
        theirs = ((child, wait_of(child, child)) for child in children)
        waits += [_sentence(w, f"its process {child} is ") for child, w in theirs if w and not w.on_a_process]
    return [*waits, _sentence(own, "")] if own else waits


def _sentence(wait: KernelWait, who: str) -> str:
    return f"{who}blocked {wait.what}"


def _children(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)[:_MOST_CHILDREN]]
    except psutil.Error:
        return []


def _uninterruptible(pid: int) -> list[int]:
    """The threads in state D, as on a dead network file system or in a hung driver."""
    with contextlib.suppress(OSError):
        threads = map(int, os.listdir(f"/proc/{pid}/task")[:_MOST_THREADS])
        return [thread for thread in threads if stat_of(thread)[STATE : STATE + 1] == [b"D"]]
    return []


def _has_sigkill_pending(pid: int) -> bool:
    masks = (line.split()[1] for line in text_of(f"/proc/{pid}/status").splitlines() if "Pnd:" in line)
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)
