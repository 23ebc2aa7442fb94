"""The bridge between the supervisor, in the main thread, and the agent, on its loop."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol, runtime_checkable

from heartbeat.agent.agent import Agent
from heartbeat.agent.sources.command import CommandSource
from heartbeat.agent.supervise.supervisor import Supervisor
from heartbeat.agent.supervise.termination import Stage
from heartbeat.agent.supervise.watcher import Outcome, Watcher
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, STUCK, Flag
from heartbeat.core.policy.restarts import OnStall, Reach
from heartbeat.system.logs import log
from heartbeat.system.loop import LoopThread

_START_SLACK = 0.5  # The kernel gives a process's start time only roughly.


@runtime_checkable
class Relay(Protocol):
    """The source through which the command's output goes, if there is one. The main thread calls these."""

    def descriptors(self) -> Sequence[int]: ...
    def spawned(self) -> None: ...
    def drain(self, timeout: float, give_up: Callable[[], bool]) -> None: ...


class CommandWatcher(Watcher):
    """The supervisor's calls only queue work for the loop, so a fault there never reaches the command."""

    def __init__(
        self,
        agent: Agent,
        thread: LoopThread,
        supervisor: Supervisor,
        on_stall: OnStall,
        command: CommandSource,
        relay: Relay | None,
    ) -> None:
        self._agent, self._thread, self._supervisor = agent, thread, supervisor
        self._command, self._relay = command, relay
        self._pid = 0  # As the loop knows it.
        self._began = 0.0
        self._acting = False
        self._saved_elsewhere = False  # The monitor says that a rank of this start has written a checkpoint.
        agent.stopper.command = supervisor
        if on_stall is not OnStall.REPORT:
            agent.listeners.append(self._check_stall)

    def outputs(self) -> Sequence[int]:
        try:
            return self._relay.descriptors() if self._relay else ()
        except (OSError, RuntimeError) as error:
            log.warning("cannot read the command's output: %s", error)
            return ()

    def started(self, pid: int) -> None:
        at = time.monotonic()
        if self._relay:
            self._relay.spawned()

        def begin() -> None:
            first, self._pid, self._acting = not self._pid, pid, False
            self._began, self._saved_elsewhere = at, False
            self._command.begin(pid, at)
            if first:
                self._agent.start()
            else:
                self._agent.poller.tell_all(lambda source: source.reset())

        self._post(begin)

    def ended(self, returncode: int, stall: str) -> None:
        at = time.monotonic()

        def end() -> None:
            ending = self._command.end(returncode, stall, at)
            self._agent.poller.tell_all(lambda source: source.command_ended(ending))

        self._post(end)

    def reaped(self, pid: int, returncode: int) -> None:
        self._post(lambda: self._agent.poller.tell_all(lambda source: source.note_exit(pid, returncode)))

    def note(self, action: str) -> None:
        log.warning("%s", action)
        self._post(lambda: self._note(action))

    def forcing(self, stage: Stage) -> None:
        self._post(lambda: self._agent.stopper.note_force(stage, self._agent.table.live()))

    def unkillable(self, survivors: str) -> None:
        self._post(lambda: self._command.note_leftover(survivors))

    def signalled(self, reason: str, grace: float) -> None:
        order = self._agent.order(reason, grace, by_signal=True)
        self._post(lambda: self._agent.stopper.drain_all(order))

    def interrupted(self, reason: str, seconds: float, number: int) -> None:
        until = time.monotonic() + seconds
        self._post(lambda: self._agent.table.excuse(reason, until, by_hangup=number == signal.SIGHUP))

    def busy(self) -> bool:
        return any(report.state not in ENDED for report in self._agent.table.reports)

    def is_unheard(self) -> Future[bool]:
        return self._thread.submit(self._agent.stopper.is_unheard())

    def save_evidence(self) -> Future[None]:
        async def save() -> None:
            self._agent.poll()
            await self._agent.stopper.save_evidence(self._agent.table.select("", ()))

        return self._thread.submit(save())

    def outcome(self) -> Future[Outcome]:
        async def look() -> Outcome:
            self._agent.poll()
            reports = self._of_this_start()
            ranks = [report for report in reports if report.lockstep]
            whole = bool(ranks) and len(ranks) >= max(rank.world_size for rank in ranks)
            held_up = not whole and any(rank.lost_peer or rank.stance.overdue for rank in ranks)
            return Outcome(self._reach(reports, whole), held_up)

        return self._thread.submit(look())

    def _reach(self, reports: Sequence[Report], whole: bool) -> Reach:
        stepped = [
            (r.step, r.position.beats) for r in reports if r.step is not None and (r.step or r.position.beats)
        ]
        if not stepped:
            return Reach()
        step, taken = max(stepped)
        resumed = step > taken + 1
        saved = [report.checkpoint_step or 0 for report in reports if report.checkpoint_age is not None]
        if self._saved_elsewhere and not resumed:
            saved.append(0)
        return Reach(step, resumed, max(saved, default=None), whole)

    def _of_this_start(self) -> list[Report]:
        """Workers of an earlier start stay listed until others take their names."""
        oldest = time.monotonic() - self._began + _START_SLACK
        return [report for report in self._agent.table.reports if report.age <= oldest]

    def _post(self, work: Callable[[], None]) -> None:
        def run() -> None:
            work()
            self._agent.wake()

        with contextlib.suppress(RuntimeError):  # The loop has died. The command goes on unwatched.
            self._thread.loop.call_soon_threadsafe(run)

    def _note(self, action: str) -> None:
        own = [report for report in self._agent.table.reports if report.pid == self._pid]
        self._agent.note(action, *((own[0].group, own[0].name) if own else ()))

    def _check_stall(self) -> None:
        """Acts on the whole command, never on one rank, and not while someone debugs any part of it."""
        table = self._agent.table
        if self._acting or table.blanket:
            return
        live = [report for report in table.reports if report.state not in ENDED]
        if any(Flag.HELD in report.flags for report in live):
            return
        monitor = self._agent.monitor
        for report in live:
            if report.state in STUCK and (standing := monitor.standing(report.incarnation)).actionable:
                self._acting, self._saved_elsewhere = True, standing.checkpointed
                table.give_up()
                self._agent.wake()
                self._supervisor.abort(self._pid, f"{report.name} was {report.state}: {report.reason}")
                return
        for report in self._of_this_start():
            stands = report.lockstep and (report.state in ENDED or report.stance.doing is not Doing.MOVING)
            if stands and (standing := monitor.standing(report.incarnation)).given_up:
                self._acting, self._saved_elsewhere = True, standing.checkpointed
                self.note("the sidecar of another host has ended the job as hung, so it ends here too")
                self._supervisor.follow(self._pid, "the job was hung on another host")
                return
