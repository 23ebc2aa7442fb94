"""The wiring of an agent to its embedded monitor."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from heartbeat.agent.agent import Agent, Draining
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.coordination import Coordination
from heartbeat.agent.outside.view import OutsideView
from heartbeat.agent.poller import Poller
from heartbeat.agent.probes.base import Probe
from heartbeat.agent.saved_workers import SavedWorkers
from heartbeat.agent.service import PingService
from heartbeat.agent.sources.base import Source
from heartbeat.agent.sources.registry import Chosen
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable
from heartbeat.daemon.daemon import Daemon, DaemonOptions
from heartbeat.daemon.hearing import Hearing
from heartbeat.monitor.api.health import has_confirmed_trouble
from heartbeat.system.logs import log
from heartbeat.system.loop import LoopThread
from heartbeat.system.resources import raise_open_file_limit

_START_WITHIN = 60.0
_STOP_WITHIN = 15.0
_DELIVER_WITHIN = 2.0
_FOUND_WITHIN = 2.0  # A monitor finds a new agent within two intervals.


@dataclass(frozen=True, kw_only=True)
class SidecarOptions:
    """What both `run` and `agent` are told."""

    daemon: DaemonOptions
    sources: Chosen
    judging: JudgeSettings
    draining: Draining
    drain_on: frozenset[int]  # The signals that begin a drain.
    expect_every: float | None = None  # The command is a recurring job.


class Sidecar:
    """A daemon with an agent in it. Its methods are for the main thread."""

    agent: Agent

    def __init__(self, daemon: Daemon, options: SidecarOptions) -> None:
        raise_open_file_limit()
        self.thread = LoopThread("heartbeat-agent")
        self._daemon, self._draining = daemon, options.draining
        self._table = WorkerTable(
            replace(options.judging, expect_every=options.expect_every),
            options.daemon.retention or Tuning().retention,
            time.monotonic(),
        )
        self._service: PingService | None = None
        self._opened_at = 0.0

    def serve(
        self,
        sources: Sequence[Source],
        merger: Merger,
        subject: Sequence[str],
        *,
        list_ended: bool,
        view: OutsideView | None = None,
        probes: Sequence[Probe] = (),
    ) -> None:
        """Open the ports. Pings are answered once the agent has been started."""
        poller = Poller(sources, merger)

        async def serve() -> None:
            daemon, monitor = self._daemon, self._daemon.monitor
            memory = SavedWorkers(
                monitor.history,
                self._table,
                repr(list(subject)),
                list_ended=list_ended,
                poller=poller if list_ended else None,
            )
            memory.restore(time.monotonic())
            self.agent = Agent(
                poller,
                self._table,
                self._draining,
                lambda control: monitor.attach(daemon.address, daemon.host, control, memory),
                monitor.note,
                view=view,
                probes=probes,
            )
            self.agent.listeners.append(lambda: memory.save(time.monotonic()))
            self._service = PingService(
                Coordination(self.agent, lambda: has_confirmed_trouble(monitor.snapshot())),
                daemon.host,
                token_missing_at=lambda: daemon.guard.token_missing_at,
            )
            self.agent.listeners.append(self._service.publish)
            monitor.events.listen(self._service.log)
            await daemon.start(self._service)
            self.agent.ping_obstacle = Hearing(daemon.address, daemon.guard).obstacle
            self._opened_at = time.monotonic()

        self.thread.run(serve(), _START_WITHIN)

    def close(self, linger: float = 0.0, *, known_address: bool = False) -> None:
        """Deliver the last states, for which living workers get `linger` to end. Bounded; never raises.

        `known_address`: a monitor may be trying this address, and would miss a job that ended at once.
        """

        async def close() -> None:
            try:
                if self._service:
                    deadline = time.monotonic() + linger
                    self.agent.poll()
                    while (
                        self._table.live() or not self.agent.probes.caught_up
                    ) and time.monotonic() < deadline:
                        await asyncio.sleep(0.02)
                    if known_address and self._table.reports and not self._table.blanket:
                        while (
                            not self._service.watched and time.monotonic() < self._opened_at + _FOUND_WITHIN
                        ):
                            await asyncio.sleep(0.02)
                    self.agent.close()
                    await self._service.close(_DELIVER_WITHIN)
            finally:
                await self._daemon.stop()

        try:
            self.thread.run(close(), _STOP_WITHIN)
        except Exception as error:
            log.warning("the sidecar did not stop cleanly: %r", error)
        self.thread.stop()
