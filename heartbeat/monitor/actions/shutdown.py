"""A rule's shutdown: a last look at the workers, then the call to their agents."""

import asyncio
from typing import ClassVar, Literal

from heartbeat.core.errors import HeartbeatError, UsageError
from heartbeat.core.model.states import Flag
from heartbeat.core.policy.engine import Decision
from heartbeat.core.policy.rules import BUDGET, Duration, seconds
from heartbeat.core.policy.safeguards import justifying
from heartbeat.core.policy.trouble import FLEET, matching
from heartbeat.core.text import fold
from heartbeat.monitor.actions.base import Intervention
from heartbeat.monitor.actions.delivery import pause
from heartbeat.monitor.actions.troubles import troubles
from heartbeat.monitor.monitor import Monitor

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


async def _shut_down(rule: ShutdownRule, monitor: Monitor, decision: Decision) -> str:
    group = decision.group.name
    grace = None if rule.grace is None else seconds(rule.grace, "grace")
    failed, others = await _still_due(monitor, decision)
    if not failed and not others:
        return "it was called off, since the trouble ended or changed meanwhile"
    errors: list[str] = []
    for attempt in range(ATTEMPTS):
        if attempt:
            await asyncio.sleep(pause(attempt))
            # Those that were reached are draining now, which is no sign that the trouble has ended.
            listed = {(m.name, m.report.incarnation) for m in monitor.snapshot().members(group) if not m.held}
            failed, others = (
                [n for n in some if (n, decision.targets[n]) in listed] for some in (failed, others)
            )
        errors = []
        # The failed workers go first and under the rule's name, so that their agents keep them listed as failures.
        for names, by_rule in ((failed, rule.name), (others, "")):
            try:
                errors += (
                    (await monitor.shutdown(group, names, grace, rule.exit_code, by_rule))[1] if names else []
                )
            except HeartbeatError as error:
                errors.append(str(error))
        if not errors:
            break
    return "; ".join(errors[:3])


async def _still_due(monitor: Monitor, decision: Decision) -> tuple[list[str], list[str]]:
    """The targets that have failed, and the others.

    Saving the evidence takes time, in which a worker may recover, be held or be replaced.
    """
    rule, decided = decision.rule, {(worker.name, worker.restarts) for worker in decision.workers}
    found = await troubles(monitor, monitor.snapshot())
    if FLEET in found or (trouble := found.get(decision.group.name)) is None:
        return [], []
    due = [w for w in matching(rule, trouble).values() if w and (w.name, w.restarts) in decided]
    if not (sure := {worker.name for worker in justifying(rule, trouble, due)[0]}):
        return [], []
    same = [
        n for n, member in trouble.members().items() if decision.targets.get(n) == member.report.incarnation
    ]
    return [n for n in same if n in sure], [n for n in same if n not in sure and rule.ends == "group"]
