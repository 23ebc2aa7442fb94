"""The agent: polls its sources, judges its workers, and acts on what it is told. All of it runs on one loop."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from heartbeat.agent.embedded_monitor import EmbeddedMonitor, Note
from heartbeat.agent.nccl_ras.supplier import RasSupplier
from heartbeat.agent.outside.subjects import subjects_of
from heartbeat.agent.outside.view import OutsideView
from heartbeat.agent.poller import Poller
from heartbeat.agent.probes import PROBES
from heartbeat.agent.probes.base import Probe, Probed
from heartbeat.agent.probes.runner import ProbeRunner
from heartbeat.agent.recorder import Recorder
from heartbeat.agent.stacks.captures import StackCaptures
from heartbeat.agent.supervise.stopping import Stopper
from heartbeat.core import limits
from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.lease import Leases
from heartbeat.core.progress.calm import POLL_EVERY, time_to_next_poll
from heartbeat.core.progress.table import LocalWorker, StopOrder, WorkerTable
from heartbeat.core.text import count, fold, quote
from heartbeat.rpc.control import AgentControl
from heartbeat.system.logs import Repeats, log

DEFAULT_GRACE = 30.0
_LEAST_GAP = 0.005  # Between polls, however often the sources wake us.
# A poll judges every worker, so one for each newcomer would be quadratic. Each is followed by a rest that is so
# many times as long as it took, which holds on a slow or loaded host too.
_REST_FACTOR, _LONGEST_REST = 3, 1.0
_FRESH_FOR = 0.05


@dataclass(frozen=True, kw_only=True)
class Draining:
    grace: float = DEFAULT_GRACE
    whole_group: bool = False
    stop_signal: int = 0  # For the command of `run`, as a drain begins.


class Agent:
    """`attach` joins it to its embedded monitor. `listeners` are called after each poll."""

    def __init__(
        self,
        poller: Poller,
        table: WorkerTable,
        draining: Draining,
        attach: Callable[[AgentControl], EmbeddedMonitor],
        note: Note,
        *,
        view: OutsideView | None = None,
        probes: Sequence[Probe] = (),
    ) -> None:
        self.poller, self.table, self.draining, self.note = poller, table, draining, note
        self.listeners: list[Callable[[], None]] = []
        self.leases = Leases()
        self.ping_obstacle: Callable[[], str] = str  # Why pings may not be reaching us, if so.
        self._obstacle = ""
        self.exit_code: int | None = None  # The one that a coordinator asked for.
        self.exiting = False  # It was told to end all workers, and then itself.
        self.monitor = attach(self)
        self._evidence = StackCaptures(table, self.wake)
        self.view = view or OutsideView()
        self.nccl = RasSupplier(self.wake)
        self.stopper = Stopper(table, self._evidence, self.monitor, note, self.poll, poller.request_stop)
        self.probes = ProbeRunner([*probes, *(probe() for probe in PROBES)], self.wake)
        self._recorder = Recorder.from_environment(table.settings)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None  # None before the start and after the end.
        self._polled_at = self._rests_until = -math.inf
        self._woken = False
        self._repeats = Repeats()

    def start(self) -> None:
        self.poller.start(self.wake)
        self.probes.start()
        self.view.start(self.wake)
        self._timer = self._loop.call_later(POLL_EVERY, self.poll)
        self.poll()

    def close(self) -> None:
        self.poll()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.poller.close()
        self.probes.close()
        self.view.close()

    def awake(self) -> float:
        """The clock of the leases."""
        return self.table.pauses.awake(time.monotonic())

    def wake(self) -> None:
        """From any thread: poll at once."""
        if not self._woken and not self._loop.is_closed():
            self._woken = True
            self._loop.call_soon_threadsafe(self._poll_soon)

    def refresh(self) -> None:
        """Before a reply, whose ages should count from now."""
        if time.monotonic() - self._polled_at > _FRESH_FOR:
            self.poll()

    def poll(self) -> None:
        if self._timer is None:
            return
        self._woken = False
        now = self._polled_at = time.monotonic()
        steps: list[Callable[[], None]] = [lambda: self._judge(now), *self.listeners, lambda: self._act(now)]
        for number, step in enumerate(steps):
            try:
                step()
            except Exception:
                self._repeats.warn(number, "a fault in the agent; it goes on", trace=True)
        if self._timer is not None:
            self._timer.cancel()
            gap = time_to_next_poll(self.table.reports, now - self.table.changed_at)
            ended = time.monotonic()
            self._rests_until = ended + min(max(_REST_FACTOR * (ended - now), _LEAST_GAP), _LONGEST_REST)
            self._timer = self._loop.call_later(max(now + gap, self._rests_until) - ended, self.poll)

    def order(self, reason: str, grace: float | None = None, *, by_signal: bool = False) -> StopOrder:
        deadline = time.monotonic() + (self.draining.grace if grace is None else grace)
        return StopOrder(reason, deadline, by_signal, self.draining.whole_group)

    def exit(self, order: StopOrder) -> None:
        """End all workers. The sidecar then exits."""
        self.stopper.stop_all(order, self.exit_code)
        self.exiting = True
        self.wake()

    async def stacks(self, group: str, workers: Sequence[str], captured: bool) -> list[Stacks]:
        return await self._evidence.stacks(self._select(group, workers), captured)

    async def shutdown(
        self, group: str, workers: Sequence[str], grace: float | None, exit_code: int | None, rule: str = ""
    ) -> None:
        entries = self._select(group, workers)
        for entry in entries:
            if rule and entry.live and entry.report:
                entry.judge.note_rule(rule, entry.report)
        self.stopper.stop(entries, self.order("a shutdown call", grace), exit_code)
        self.poll()

    async def hold(self, group: str, workers: Sequence[str], seconds: float) -> None:
        entries = self._select(group, workers)
        if any(entry.report and entry.report.launcher for entry in entries):
            # It has no verdicts to suspend, and under a wrapper script it has the name that the user chose.
            entries = [*entries, *self.table.live()]
        for entry in entries:
            entry.held_until = time.monotonic() + seconds if seconds > 0 else -math.inf
        self.poll()

    async def forget(self, group: str, workers: Sequence[str]) -> None:
        self.table.forget(self._select(group, workers))
        self.poll()

    def _select(self, group: str, workers: Sequence[str]) -> list[LocalWorker]:
        self.refresh()
        if entries := self.table.select(group, set(workers)):
            return entries
        raise NotFoundError(f"the agent has no worker {fold(workers) or 'at all'} in group {quote(group)}")

    def _poll_soon(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = self._loop.call_later(max(self._rests_until - time.monotonic(), 0), self.poll)

    def _judge(self, now: float) -> None:
        observations, unseen = self.poller.poll(now, self.view.descendants.poll(now))
        observations = self.nccl.add_to(observations)
        sightings = self.view.update(now, self._evidence.lines)
        if self._recorder:
            self._recorder.note(observations, sightings, now)
        self.table.step(observations, now, sightings, self.probes.causes(now), unseen)
        listed = zip(self.table.reports, self.table.select("", ()), strict=True)
        self.probes.show([Probed(report, worker.judge.stuck_thread) for report, worker in listed])
        self.poller.forget(self.table.settled)
        for incarnation in (*self.table.settled, *self.poller.joiner.superseded):
            self.view.descendants.forget(incarnation)
        if self.table.refused:
            beyond = f"{count(self.table.refused, 'worker')} beyond the limit of {limits.WORKERS_PER_AGENT}"
            self._repeats.warn("limit", f"not watching {beyond}; spread them over more agents")
        self._evidence.review()
        self.nccl.review(self.table.reports, now)
        self.view.show(subjects_of(self.table), frozenset(report.pid for report in self.table.reports))

    def _hold_leases_while_deaf(self) -> None:
        obstacle = self.ping_obstacle() if self.leases else ""
        if obstacle:
            self.leases.feed_all(self.awake())
        if obstacle and obstacle != self._obstacle:
            self.note(f"the dead-man timer is held, since {obstacle}")
        self._obstacle = obstacle

    def _act(self, now: float) -> None:
        self._hold_leases_while_deaf()
        if self.leases and (lapsed := self.leases.expire(self.awake())):
            names = fold(name or "the coordinator" for name in lapsed)
            reason = f"no ping from {names} for {spell(max(lapsed.values()))}"
            self.note(f"the dead-man timer has fired: {reason}")
            log.warning("ending the workers: %s", reason)  # Under `run`, events do not reach standard error.
            # The peers may still hear the coordinator, so this order does not spread.
            self.exit(StopOrder(reason, now + self.draining.grace))
        self.monitor.report(self.table.reports, self.table.revision)
        live = self.table.live()
        if following := [e for e in live if e.order is None and self.monitor.standing(e.incarnation).drain]:
            self.stopper.stop(following, StopOrder("its group is draining", now + self.draining.grace))
            self.wake()
        # On every poll, since a worker may register after the order.
        self.poller.request_stop([entry.incarnation for entry in live if entry.order])
