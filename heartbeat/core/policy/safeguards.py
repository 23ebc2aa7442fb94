"""Whom an action that can change the fleet may touch, and what that costs of the budget."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, State
from heartbeat.core.model.view import Worker
from heartbeat.core.policy.rules import Rule
from heartbeat.core.policy.trouble import Trouble

# A crash that a rule first saw this long after it happened is old: someone may have dealt with it since.
OLD = 5.0
_SKEW = 0.1  # Between ages that came from different agents.
_GONE = ENDED | OUT_OF_TOUCH
_STOPPED = FAILING | {State.WAITING}


class Plan(NamedTuple):
    workers: Sequence[Worker] = ()  # Those whose trouble justifies the action.
    targets: Sequence[str] = ()  # Those that a shutdown tells to stop.
    cost: int = 1
    obstacle: str = ""  # Why nothing may be done.


def plan(rule: Rule, trouble: Trouble, due: Sequence[Worker], lasted: Mapping[str, float], room: int) -> Plan:
    """`due` is in order, `lasted` is how long the rule has seen each match, and `room` is what is left of the budget.

    A job in lockstep costs 1, since it stops as a whole whichever rank is ended. Independent workers cost 1 each:
    when many fail at once the cause is shared, and ending them all would mend nothing.
    """
    workers, obstacle = justifying(rule, trouble, due) if rule.ends else _not_old(trouble, due, lasted)
    if obstacle:
        return Plan(obstacle=obstacle)
    if rule.ends == "group":
        return _plan_group(rule, trouble, workers, lasted)
    cost = 1
    if not trouble.group.lockstep:
        alive = [worker for worker in workers if worker.state not in _GONE][: max(room, 1)]
        workers, cost = [*alive, *(worker for worker in workers if worker.state in _GONE)], max(len(alive), 1)
    return Plan(workers, [worker.name for worker in workers] if rule.ends else (), cost)


def justifying(rule: Rule, trouble: Trouble, due: Sequence[Worker]) -> tuple[list[Worker], str]:
    """The workers that justify a shutdown, or why none does."""
    group, flags = trouble.group, rule.flags
    heard = [worker for worker in due if worker.state not in OUT_OF_TOUCH]
    if not heard:
        return [], "a worker that is not heard may be well"
    # The flags that a shutdown accepts are facts, or rest on a limit that the user set.
    sure = [worker for worker in heard if worker.actionable or not flags.isdisjoint(worker.flags)]
    if not sure:
        if all(worker.state in ENDED for worker in heard):
            return [], "it did not fail by itself, or how it ended is unknown"
        return [], "the failure is not sure enough to end a worker; a learned deadline only reports"
    if rule.ends == "group":
        return ([], "a worker of the group is held") if trouble.has_hold else (sure, "")
    culprits = set(group.culprits)
    # An independent worker's flag is its own doing, though it makes no culprit.
    blamed = [w for w in sure if w.name in culprits or not (group.lockstep or w.failing)]
    if not blamed:
        return [], "the evidence does not single it out"
    alive = [worker for worker in blamed if worker.state not in ENDED]
    return alive, "" if alive else "the culprit has already ended"


def _plan_group(rule: Rule, trouble: Trouble, sure: Sequence[Worker], lasted: Mapping[str, float]) -> Plan:
    """A failure is a reason to end only the workers that were there when it began.

    One that began later is a replacement, or the next job under the same name. After an old crash, a worker that
    has gone on working shows that it does not need the dead one. A launcher takes all beneath it along, so it is
    spared if another worker of its agent is.
    """
    members = trouble.members()
    # When a flag was raised is not reported, so it counts from when the rule first saw it.
    began = max(
        members[w.name].since if w.state in rule.states else trouble.now - lasted[w.name] for w in sure
    )
    old = all(_is_old(worker, trouble, lasted) for worker in sure)
    failed = dict.fromkeys(worker.name for worker in sure)
    living = {name: member for name, member in members.items() if member.verdict.state not in ENDED}
    spared = {
        name
        for name, one in living.items()
        if name not in failed
        and (one.began_at() > began + _SKEW or (old and one.verdict.state not in _STOPPED))
    }
    agents = {living[name].agent for name in spared}
    ending = [
        n
        for n, one in living.items()
        if n not in spared and not (one.report.launcher and one.agent in agents)
    ]
    if spared and not ending:
        return Plan(
            obstacle="the workers that are left began after the failure, or have long worked on without it"
        )
    cost = 1 if trouble.group.lockstep else sum(not living[name].report.launcher for name in ending)
    # A crashed command may be waiting for its restart, which a shutdown cancels.
    crashed = [name for name in failed if name not in living and members[name].agent not in agents]
    return Plan(sure, [*ending, *crashed], max(cost, 1))


def _not_old(
    trouble: Trouble, due: Sequence[Worker], lasted: Mapping[str, float]
) -> tuple[list[Worker], str]:
    """A command may end the whole job, so it is not run for an old crash after which other workers have begun."""
    if old := {worker.name for worker in due if _is_old(worker, trouble, lasted)}:
        members = trouble.members()
        latest = max(
            (m.began_at() for m in members.values() if m.verdict.state not in ENDED), default=-math.inf
        )
        old = {name for name in old if members[name].since <= latest}
    present = [worker for worker in due if worker.name not in old]
    return present, "the crash is old, and other workers have begun since" if old and not present else ""


def _is_old(worker: Worker, trouble: Trouble, lasted: Mapping[str, float]) -> bool:
    seen_at = trouble.now - lasted[worker.name]
    return worker.state in ENDED and seen_at - trouble.members()[worker.name].since > OLD
