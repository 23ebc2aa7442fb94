"""A rule's shutdown: a last look at the workers, then the call to their agents."""

import asyncio
from typing import ClassVar, Literal

from heartbeat.core.errors import HeartbeatError, UsageError
from heartbeat.core.model.states import Flag
from heartbeat.core.model.view import Worker
from heartbeat.core.policy.engine import Decision
from heartbeat.core.policy.rules import BUDGET, Duration, seconds
from heartbeat.core.policy.safeguards import Trouble, matching, shutdown_targets
from heartbeat.core.text import fold
from heartbeat.monitor.actions.base import Intervention
from heartbeat.monitor.actions.delivery import pause
from heartbeat.monitor.monitor import Monitor
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.loop import paced

ATTEMPTS = 3
_INFERRED = frozenset({Flag.STRAGGLER, Flag.FLAPPING})


class ShutdownRule(Intervention, frozen=True, kw_only=True):
    kind: ClassVar[str] = "shutdown"
    at_once: ClassVar[int] = BUDGET

    shutdown: Literal["culprit", "group"]
    grace: Duration | None = None
    exit_code: int | None = None

    def __post_init__(self) -> None:
        Intervention.__post_init__(self)
        if inferred := self.flags & _INFERRED:
            raise UsageError(f"{min(inferred)} is inferred, and so only reports; use a command or an alert")
        if self.grace is not None:
            seconds(self.grace, "grace")
        if self.exit_code is not None and not 0 <= self.exit_code <= 255:
            raise UsageError("exit-code must be from 0 to 255")

    @property
    def ends(self) -> Literal["culprit", "group"]:
        return self.shutdown

    def intent(self, decision: Decision) -> str:
        if self.shutdown == "group":
            return f"shut down group {decision.group.name}"
        return f"shut down {fold(worker.name for worker in decision.workers) or 'the culprit'}"

    async def perform(self, decision: Decision, monitor: Monitor) -> str:
        return await _shut_down(self, monitor, decision)


async def troubles(snapshot: Snapshot) -> list[Trouble]:
    workers: dict[str, list[Worker]] = {}
    async for worker in paced(snapshot.troubled()):
        workers.setdefault(worker.group, []).append(worker)
    return [Trouble(g, workers.get(g.name, ())) for g in snapshot.groups if g.failing or g.name in workers]


async def _shut_down(rule: ShutdownRule, monitor: Monitor, decision: Decision) -> str:
    group = decision.group.name
    grace = None if rule.grace is None else seconds(rule.grace, "grace")
    failure = ""
    for attempt in range(ATTEMPTS):
        if attempt:
            await asyncio.sleep(pause(attempt))
        names = await _still_due(monitor.snapshot(), decision)
        if not names:
            return failure or "it was called off, since the trouble ended or changed meanwhile"
        try:
            _, errors = await monitor.shutdown(
                group, names if rule.shutdown == "culprit" else [], grace, rule.exit_code
            )
        except HeartbeatError as error:
            errors = [str(error)]
        if not errors:
            return ""
        failure = "; ".join(errors[:3])
    return failure


async def _still_due(snapshot: Snapshot, decision: Decision) -> list[str]:
    """Saving the evidence takes time, in which a worker may recover or someone may hold it."""
    decided = {(worker.name, worker.restarts) for worker in decision.workers}
    for trouble in await troubles(snapshot):
        if trouble.group.name == decision.group.name and not snapshot.fleet_event:
            due = [
                w for w in matching(decision.rule, trouble).values() if w and (w.name, w.restarts) in decided
            ]
            return [worker.name for worker in shutdown_targets(decision.rule, trouble, due)[0]]
    return []
