"""What a coordinator's pings mean to the agent: TensorFlow's shutdown modes, leases and advice."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from heartbeat.agent.agent import Agent
from heartbeat.agent.sources.command import is_command
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import FAILING
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.lease import LONG_PAUSE
from heartbeat.core.progress.table import StopOrder
from heartbeat.core.text import printable
from heartbeat.rpc.codec import decode
from heartbeat.system.logs import log
from heartbeat.v1 import heartbeat_pb2 as pb


class Coordination:
    """The agent as the subject of the ping service. `is_confirmed` tells whether any trouble of its workers is."""

    def __init__(self, agent: Agent, is_confirmed: Callable[[], bool]) -> None:
        self._agent, self._is_confirmed = agent, is_confirmed
        self._paused_for = time.monotonic() - agent.awake()  # In all, so far.
        agent.listeners.append(self._review_leases)

    def hear(self, request: pb.PingRequest, authorized: bool) -> None:
        if authorized:
            self._review_leases()
            self._obey(request)
        self._agent.refresh()

    def hang_up(self, coordinator: str) -> None:
        self._review_leases()
        self._agent.leases.hang_up(printable(coordinator, NAME_LENGTH))

    def view(self) -> tuple[Sequence[Report], int, pb.HealthStatus.ValueType]:
        reports = self._agent.table.reports
        # Only for monitors: the sidecar is gone when the next run is due.
        if every := self._agent.table.settings.expect_every:
            reports = [replace(r, expect_every=every) if is_command(r.incarnation) else r for r in reports]
        return reports, self._agent.table.revision, self._health()

    def _review_leases(self) -> None:
        """Call it before anything else touches the leases, since a pause may have just ended."""
        agent, awake = self._agent, self._agent.awake()
        before, self._paused_for = self._paused_for, time.monotonic() - awake
        if self._paused_for - before >= LONG_PAUSE:
            agent.leases.doubt(awake)
        for name in agent.leases.drop_doubted(awake):
            message = (
                f"dropped the dead-man timer of {name or 'a coordinator'}: it fell silent while this sidecar"
                " was suspended, and may have stopped cleanly"
            )
            agent.note(message)
            log.warning("%s", message)

    def _obey(self, request: pb.PingRequest) -> None:
        agent, mode = self._agent, request.shutdown_mode
        sender = printable(request.coordinator, NAME_LENGTH)
        who = sender or "a coordinator"
        timeout = request.watchdog_config.timeout_ms / 1000 if request.HasField("watchdog_config") else None
        agent.leases.feed(sender, agent.awake())
        if request.HasField("advice"):
            groups = [decode(group, GroupAdvice) for group in request.advice.groups]
            agent.monitor.advise(sender, groups, request.advice.valid_seconds)
        if mode == pb.SHUTDOWN_MODE_UNSPECIFIED:
            return
        if request.HasField("exit_code"):
            agent.exit_code = request.exit_code.exit_code

        if mode == pb.SHUTDOWN_MODE_SHUTDOWN_AFTER_TIMEOUT:
            grace = agent.draining.grace if timeout is None or timeout < 0 else timeout
            agent.exit(StopOrder(f"a shutdown call from {who}", time.monotonic() + grace))
            agent.poll()
        elif mode == pb.SHUTDOWN_MODE_NOT_CONFIGURED or (timeout is not None and timeout < 0):
            if agent.leases.release(sender):
                agent.note(f"{who} has disarmed its dead-man timer")
            if not agent.leases and not agent.exiting:
                agent.exit_code = None
        elif timeout and agent.leases.take(sender, timeout, agent.awake()):
            agent.note(f"{who} has armed a dead-man timer of {spell(timeout)}")

    def _health(self) -> pb.HealthStatus.ValueType:
        table = self._agent.table
        orders = [entry.order for entry in table.live()]
        if self._agent.exiting:
            return pb.HEALTH_STATUS_SHUTTING_DOWN
        if any(order and order.by_signal for order in (table.blanket, *orders)):
            return pb.HEALTH_STATUS_RECEIVED_SHUTDOWN_SIGNAL
        if table.blanket or (orders and all(orders)):
            return pb.HEALTH_STATUS_SHUTTING_DOWN
        if any(report.state in FAILING for report in table.reports) and self._is_confirmed():
            return pb.HEALTH_STATUS_INTERNAL_ERROR
        return pb.HEALTH_STATUS_OK
