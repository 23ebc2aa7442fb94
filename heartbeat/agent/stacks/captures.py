"""Stacks, taken unasked when a worker gets stuck and before it is killed, since they go with the process."""

import asyncio
import time
from collections.abc import Callable, Iterable

from heartbeat.agent.stacks.py_spy import StackTaker
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import STUCK, State
from heartbeat.core.model.waits import MOVING, NONE, PENDING
from heartbeat.core.progress.large_jobs import plainly_waits
from heartbeat.core.progress.table import LocalWorker, WorkerTable, needs_stacks
from heartbeat.system.tasks import spawn

_SECOND_READING = 0.4
_FIRST_REST, _LONGEST_REST = 10.0, 60.0


class StackCaptures:
    def __init__(self, table: WorkerTable, wake: Callable[[], None]) -> None:
        self._table, self._wake = table, wake
        self._taker = StackTaker()
        # By incarnation: the state in which it was taken, and the capture.
        self._captures: dict[str, tuple[State, asyncio.Task[Stacks]]] = {}
        self._following: dict[str, asyncio.Task[None]] = {}  # By incarnation: the ranks that stand still.

    def review(self) -> None:
        """Capture the newly stuck. Drop the stacks of whoever has recovered: they would mislead."""
        before, self._captures = self._captures, {}
        for entry in self._table.entries.values():
            if entry.report is None:
                continue
            state, capture = entry.report.state, before.get(entry.incarnation)
            if capture and (capture[0] is state or not entry.live or entry.order):
                self._captures[entry.incarnation] = capture
            elif state in STUCK and not plainly_waits(entry.report):
                self._capture(entry, state)
            elif not needs_stacks(entry.report):
                entry.location = ""
        self._review_ranks()

    async def secure(self, entries: Iterable[LocalWorker]) -> None:
        """Returns once the stacks of these workers are in hand."""
        entries = [entry for entry in entries if entry.live]
        for entry in entries:
            if entry.report and entry.incarnation not in self._captures:
                self._capture(entry, entry.report.state)
        await self.stacks(entries, captured=True)

    async def stacks(self, entries: Iterable[LocalWorker], captured: bool) -> list[Stacks]:
        async def one(entry: LocalWorker) -> Stacks:
            kept = self._captures.get(entry.incarnation)
            if kept and (captured or not entry.live):
                return await asyncio.shield(kept[1])
            return await self._take(entry)

        return await asyncio.gather(*map(one, entries))

    def _review_ranks(self) -> None:
        before, self._following = self._following, {}
        for entry in self._table.entries.values():
            if entry.report and needs_stacks(entry.report) and not plainly_waits(entry.report):
                task = before.pop(entry.incarnation, None) or spawn(
                    self._follow(entry), "the reading of a rank's stacks"
                )
                self._following[entry.incarnation] = task
            else:
                entry.stack_wait = PENDING  # So the very first report of its next standstill says.
        for task in before.values():
            task.cancel()

    async def _follow(self, entry: LocalWorker) -> None:
        """Keep `stack_wait` up to date for as long as the rank stands still.

        One reading cannot tell a rank that hangs from one that works without reporting and is only caught outside
        a collective. So it takes two that agree, unless the rank's own counts show that it stands still.
        """
        captured = self._captures.get(entry.incarnation)
        stacks = await (asyncio.shield(captured[1]) if captured else self._take(entry))
        alone = bool(
            stacks.threads and stacks.threads[0].pid == stacks.processes[0].pid
        )  # No shell around it.
        rest = _FIRST_REST
        while True:
            wait = _stack_wait(stacks)
            if wait and not (entry.report and entry.report.waits):
                await asyncio.sleep(_SECOND_READING)
                again = await self._take(entry, children=not alone)
                if _stack_wait(again) not in (wait, "") or (
                    wait != NONE and again.location != stacks.location
                ):
                    wait = MOVING
            if wait != entry.stack_wait:
                entry.stack_wait, entry.location = wait, stacks.location or entry.location
                self._wake()
            await asyncio.sleep(rest)
            rest = min(2 * rest, _LONGEST_REST)
            stacks = await self._take(entry, children=not alone)

    def _capture(self, entry: LocalWorker, state: State) -> None:
        incarnation = entry.incarnation

        async def capture() -> Stacks:
            stacks = await self._take(entry)
            if entry.incarnation == incarnation and stacks.location:
                entry.location = stacks.location
                self._wake()
            return stacks

        self._captures[incarnation] = state, spawn(capture(), "a capture of stacks")

    async def _take(self, entry: LocalWorker, *, children: bool = True) -> Stacks:
        group, name = entry.key
        if entry.live and entry.report:
            pid, thread, rank = entry.report.pid, entry.judge.stuck_thread, entry.report.rank
            return await self._taker.take(name, group, pid, thread, rank=rank, children=children)
        error = "it has ended, and no stacks were captured before"
        return Stacks(worker=name, group=group, time=time.time(), error=error)


def _stack_wait(stacks: Stacks) -> str:
    """For `Report.stack_wait`: that of the first Python process."""
    first = (
        process for process in stacks.processes if stacks.threads and process.pid == stacks.threads[0].pid
    )
    return next((process.peer_wait or NONE for process in first), "")
