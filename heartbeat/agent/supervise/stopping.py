"""Stopping workers: tell them, wait out the grace, keep their stacks, then SIGTERM and SIGKILL.

Workers that cannot hear the request would take new work all through the grace, and lose it at the end. If they
have a handler for SIGTERM, they get that at once instead.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from heartbeat.agent.embedded_monitor import EmbeddedMonitor, Note
from heartbeat.agent.stacks.captures import StackCaptures
from heartbeat.agent.supervise.process_tree import ProcessTree, descendants
from heartbeat.agent.supervise.termination import LONGEST, Stage, Termination
from heartbeat.core.model.states import FAILING
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.table import LocalWorker, StopOrder, WorkerTable
from heartbeat.core.text import fold
from heartbeat.system.logs import Repeats
from heartbeat.system.tasks import spawn

EVIDENCE_WAIT = 20.0
UNHEARD = "nothing listens for a request to stop"
_LOOK_EVERY = 0.25
_LAUNCHER_FOLLOWS = 60.0  # torchrun takes up to 30 s to give up after it has lost a rank.


class Command(Protocol):
    """The process that `run` started. Its supervisor does the signalling."""

    @property
    def pid(self) -> int: ...
    def stop(self, grace: float, exit_code: int | None) -> None: ...
    def expect_end(self, seconds: float, exit_code: int | None) -> None: ...


class Stopper:
    def __init__(
        self,
        table: WorkerTable,
        evidence: StackCaptures,
        monitor: EmbeddedMonitor,
        note: Note,
        poll: Callable[[], None],
        request_stop: Callable[[Sequence[str]], bool],
    ) -> None:
        self.command: Command | None = None
        self._table, self._evidence, self._monitor = table, evidence, monitor
        self._note, self._poll, self._request_stop = note, poll, request_stop
        self._repeats = Repeats()
        self._tasks: set[asyncio.Task[None]] = set()

    def stop(self, entries: Sequence[LocalWorker], order: StopOrder, exit_code: int | None = None) -> None:
        """To stop the command is to stop all beneath it."""
        if self.command and any(e.report and e.report.pid == self.command.pid for e in entries):
            self.stop_all(order, exit_code)
            return
        entries = [e for e in entries if e.live and (e.order is None or order.deadline < e.order.deadline)]
        if not entries:
            return
        for entry in entries:
            entry.order = order
        self._announce(_told(order), entries)
        if self.command and (follows := self._command_follows(entries)):
            self.command.expect_end(order.deadline + follows - time.monotonic(), exit_code)
            self._table.excuse(order.reason, order.deadline + follows)
        spawn(self._stop_after_grace(entries, order), "the stop of workers", self._tasks)

    def stop_all(self, order: StopOrder, exit_code: int | None = None) -> None:
        if self.command is None:
            self.stop(self._table.live(), order)
            return
        self.drain_all(order)
        self.command.stop(order.deadline - time.monotonic(), exit_code)

    def drain_all(self, order: StopOrder) -> None:
        """Only tell them, those that have yet to appear included."""
        if self._table.blanket is None:
            self._table.blanket = order
            self._announce(_told(order), self._table.live())

    def note_force(self, stage: Stage, entries: Sequence[LocalWorker]) -> None:
        """The ending of these workers will say that they did not stop by themselves."""
        for entry in entries:
            entry.forced = "SIGKILL" if stage >= Stage.KILL else "SIGTERM"

    @property
    def idle(self) -> bool:
        """No stop of single workers is under way."""
        return not self._tasks

    async def save_evidence(self, entries: Sequence[LocalWorker]) -> None:
        """Call before any kill. It is bounded, and raises nothing: evidence must not keep a job from ending."""
        groups = {entry.key[0] for entry in entries if entry.report and entry.report.state in FAILING}
        work = [self._evidence.secure(entries), *map(self._monitor.evidence_saved, groups)]
        await asyncio.wait([spawn(part, "the saving of evidence") for part in work], timeout=EVIDENCE_WAIT)

    async def is_unheard(self, order: StopOrder | None = None) -> bool:
        """Whether none of the workers under this order, or none at all, hears that it should stop.

        A signal is then about to be sent, so the evidence about those in trouble is saved first.
        """
        self._poll()
        entries = [entry for entry in self._table.live() if order is None or entry.order is order]
        if self._request_stop([entry.incarnation for entry in entries]):
            return False
        if failing := [entry for entry in entries if entry.report and entry.report.state in FAILING]:
            await self.save_evidence(failing)
        return True

    def _command_follows(self, stopping: Sequence[LocalWorker]) -> float:
        """How soon after the grace the command may end for want of these workers. That is then no failure."""
        if any(entry.report and entry.report.lockstep for entry in stopping):
            return _LAUNCHER_FOLLOWS
        goes_on = any(e.report and not e.report.launcher and e.order is None for e in self._table.live())
        return 0.0 if goes_on else LONGEST + 5

    async def _stop_after_grace(self, entries: Sequence[LocalWorker], order: StopOrder) -> None:
        loop = asyncio.get_running_loop()

        def remaining() -> list[LocalWorker]:
            return [entry for entry in self._table.live() if entry.order is order]

        def announce(stage: Stage, text: str) -> None:
            self.note_force(stage, [e for e in remaining() if e.report and e.report.pid in members])
            self._announce(text, remaining() or entries)

        tree, members = await self._find_processes(entries, order)
        termination = Termination(tree, lambda stage, text: loop.call_soon_threadsafe(announce, stage, text))
        for entry in self._table.live():
            if entry.report and entry.report.pid in members and entry.order is None:
                entry.order = order  # It goes with its parent, so it gets the same warning.

        if time.monotonic() < order.deadline and await self.is_unheard(order):
            if handling := await asyncio.to_thread(tree.first_to_handle, signal.SIGTERM):
                self._announce(f"{UNHEARD}: sending SIGTERM", remaining() or entries)
                tree.send(handling, signal.SIGTERM)

        async def any_alive() -> bool:
            return bool(await asyncio.to_thread(termination.look)) or termination.unseen

        while await any_alive() or remaining():
            if time.monotonic() >= order.deadline:
                break
            await asyncio.sleep(_LOOK_EVERY)
        else:
            return
        if beyond := [e for e in remaining() if e.report and e.report.pid not in members]:
            self._announce("the grace is over, but this is no process that the agent may signal", beyond)
        await self.save_evidence(remaining())
        while termination.stage is not Stage.UNKILLABLE and await any_alive():
            if not termination.unseen:
                await asyncio.to_thread(termination.advance, time.monotonic(), "the grace is over")
            await asyncio.sleep(_LOOK_EVERY / 2)

    async def _find_processes(
        self, entries: Sequence[LocalWorker], order: StopOrder
    ) -> tuple[ProcessTree, set[int]]:
        """The workers' processes and their descendants. With no free descriptor, it waits for one."""
        while True:
            try:
                tree = ProcessTree(await self._own_pids(entries, order))
                return tree, await asyncio.to_thread(tree.living)
            except OSError as error:
                self._repeats.warn("find", f"cannot yet find the processes to stop: {error.strerror}")
                await asyncio.sleep(_LOOK_EVERY)

    async def _own_pids(self, entries: Sequence[LocalWorker], order: StopOrder) -> set[int]:
        ours = await asyncio.to_thread(descendants) if self.command else None
        self._poll()  # The sources check each pid against its namespace and start time.
        pids = {e.report.pid for e in entries if e.report and e.live and e.order is order} - {0}
        return pids if ours is None else pids & ours

    def _announce(self, text: str, entries: Sequence[LocalWorker]) -> None:
        """One event for each group."""
        for group in dict.fromkeys(entry.key[0] for entry in entries):
            names = [entry.key[1] for entry in entries if entry.key[0] == group]
            if len(names) == 1:
                self._note(text, group, names[0])
            else:
                self._note(f"{fold(names)}: {text}", group)


def _told(order: StopOrder) -> str:
    grace = order.deadline - time.monotonic()
    return f"told to stop ({order.reason})" + (
        f", with {spell(grace)} of grace" if grace < float("inf") else ""
    )
