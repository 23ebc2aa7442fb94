"""The wiring of an agent to its embedded monitor."""

import asyncio
import socket
import time
from collections.abc import Sequence

from heartbeat.agent.agent import Agent, Draining
from heartbeat.agent.coordination import Coordination
from heartbeat.agent.poller import Poller
from heartbeat.agent.saved_workers import SavedWorkers
from heartbeat.agent.service import PingService
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable
from heartbeat.daemon.daemon import Daemon
from heartbeat.system.logs import log
from heartbeat.system.loop import LoopThread

_START_WITHIN = 60.0
_STOP_WITHIN = 15.0
_DELIVER_WITHIN = 2.0
_FOUND_WITHIN = 2.0  # A monitor finds a new agent within two intervals.


class Sidecar:
    """A daemon with an agent in it. Its methods are for the main thread."""

    agent: Agent

    def __init__(self, daemon: Daemon, settings: JudgeSettings, retention: float | None) -> None:
        self.thread = LoopThread("heartbeat-agent")
        self._daemon = daemon
        self._table = WorkerTable(settings, retention or Tuning().retention)
        self._service: PingService | None = None
        self._opened_at = 0.0

    def serve(self, poller: Poller, draining: Draining, subject: Sequence[str], *, list_ended: bool) -> None:
        """Open the ports. Pings are answered once the agent has been started."""

        async def serve() -> None:
            daemon, monitor = self._daemon, self._daemon.monitor
            memory = SavedWorkers(monitor.history, self._table, repr(list(subject)), list_ended=list_ended)
            memory.restore(time.monotonic())
            self.agent = Agent(
                poller,
                self._table,
                memory,
                draining,
                lambda control: monitor.attach(daemon.address, socket.gethostname(), control),
                monitor.note,
            )
            self._service = PingService(Coordination(self.agent), daemon.guard.authorized)
            self.agent.listeners.append(self._service.publish)
            monitor.events.listen(self._service.log)
            await daemon.start(self._service)
            self._opened_at = time.monotonic()

        self.thread.run(serve(), _START_WITHIN)

    def close(self, linger: float = 0.0, *, sought: bool = False) -> None:
        """Deliver the last states, for which living workers get `linger` to end. Bounded; never raises.

        `sought`: a monitor may be looking for this address, and would miss a job that ended at once.
        """

        async def close() -> None:
            try:
                if self._service:
                    deadline = time.monotonic() + linger
                    self.agent.poll()
                    while self._table.live() and time.monotonic() < deadline:
                        await asyncio.sleep(0.02)
                    if sought and self._table.reports and not self._table.blanket:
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
