"""Stacks, taken unasked when a worker gets stuck and before it is killed, since they go with the process."""

import asyncio
import time
from collections.abc import Callable, Iterable

from heartbeat.agent.stacks.py_spy import StackTaker
from heartbeat.core.model.doing import TASKS
from heartbeat.core.model.report import Report
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import STUCK, Flag, State
from heartbeat.core.progress.table import LocalWorker, WorkerTable
from heartbeat.system.tasks import spawn


class StackCaptures:
    def __init__(self, table: WorkerTable, wake: Callable[[], None]) -> None:
        self._table, self._wake = table, wake
        self._taker = StackTaker()
        # By incarnation: the trouble in which it was taken, and the capture.
        self._captures: dict[str, tuple[object, asyncio.Task[Stacks]]] = {}
        self.lines: dict[str, str] = {}  # By incarnation: the user's line in its capture.

    def review(self) -> None:
        """Capture the newly stuck. Drop the stacks of whoever has recovered: they would mislead."""
        before, self._captures = self._captures, {}
        for entry in self._table.entries.values():
            if (report := entry.report) is None:
                continue
            capture = before.get(entry.incarnation)
            if capture and (capture[0] == _trouble(report) or not entry.live or entry.order):
                self._captures[entry.incarnation] = capture
            elif report.state in STUCK or Flag.OVERDUE in report.flags:
                self._capture(entry, _trouble(report))
        self.lines = {
            incarnation: line for incarnation, line in self.lines.items() if incarnation in self._captures
        }

    async def secure(self, entries: Iterable[LocalWorker]) -> None:
        """Returns once the stacks of these workers are in hand."""
        entries = [entry for entry in entries if entry.live]
        for entry in entries:
            if entry.report and entry.incarnation not in self._captures:
                self._capture(entry, _trouble(entry.report))
        await self.stacks(entries, captured=True)

    async def stacks(self, entries: Iterable[LocalWorker], captured: bool) -> list[Stacks]:
        async def one(entry: LocalWorker) -> Stacks:
            kept = self._captures.get(entry.incarnation)
            if kept and (captured or not entry.live):
                return await asyncio.shield(kept[1])
            return await self._take(entry)

        return await asyncio.gather(*map(one, entries))

    def _capture(self, entry: LocalWorker, trouble: object) -> None:
        incarnation = entry.incarnation
        self.lines.pop(incarnation, None)

        async def capture() -> Stacks:
            stacks = await self._take(entry)
            if stacks.location:
                self.lines[incarnation] = stacks.location
                self._wake()
            return stacks

        self._captures[incarnation] = trouble, spawn(capture(), "a capture of stacks")

    async def _take(self, entry: LocalWorker) -> Stacks:
        group, name = entry.key
        if entry.live and entry.report:
            pid, thread, rank = entry.report.pid, entry.judge.stuck_thread, entry.report.rank
            return await self._taker.take(name, group, pid, thread, rank=rank)
        error = "it has ended, and no stacks were captured before"
        return Stacks(worker=name, group=group, time=time.time(), error=error)


def _trouble(report: Report) -> object:
    """A late task keeps its stacks when it goes from flagged to stalled. The next one stands at another line."""
    of_task = report.stance.standstill in TASKS and not report.inferred and report.state is not State.FROZEN
    return report.stance.since if of_task else report.state
