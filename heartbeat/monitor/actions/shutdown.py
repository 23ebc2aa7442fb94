"""A rule's shutdown: evidence first, then a last look, then the call."""

import asyncio
from typing import TYPE_CHECKING

from heartbeat.core.errors import HeartbeatError
from heartbeat.core.model.view import Worker
from heartbeat.core.policy.engine import Decision
from heartbeat.core.policy.rules import seconds
from heartbeat.core.policy.safeguards import Trouble, matching, shutdown_targets
from heartbeat.monitor.actions.delivery import pause
from heartbeat.system.loop import paced

if TYPE_CHECKING:
    from heartbeat.monitor.monitor import Monitor
    from heartbeat.monitor.snapshot import Snapshot

ATTEMPTS = 3


async def troubles(snapshot: "Snapshot") -> list[Trouble]:
    workers: dict[str, list[Worker]] = {}
    async for worker in paced(snapshot.troubled()):
        workers.setdefault(worker.group, []).append(worker)
    return [Trouble(g, workers.get(g.name, ())) for g in snapshot.groups if g.failing or g.name in workers]


async def shut_down(monitor: "Monitor", decision: Decision) -> str:
    """What went wrong, or nothing."""
    rule, group = decision.rule, decision.group.name
    grace = None if rule.grace is None else seconds(rule.grace, "grace")
    await monitor.incidents.saved(group)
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


async def _still_due(snapshot: "Snapshot", decision: Decision) -> list[str]:
    """Saving the evidence takes time, in which a worker may recover or someone may hold it."""
    decided = {(worker.name, worker.restarts) for worker in decision.workers}
    for trouble in await troubles(snapshot):
        if trouble.group.name == decision.group.name and not snapshot.fleet_event:
            due = [
                w for w in matching(decision.rule, trouble).values() if w and (w.name, w.restarts) in decided
            ]
            return [worker.name for worker in shutdown_targets(decision.rule, trouble, due)[0]]
    return []
