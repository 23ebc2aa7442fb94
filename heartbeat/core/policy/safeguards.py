"""Whom an action that can change the fleet may touch, and what that costs of the budget."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, State
from heartbeat.core.model.view import Worker
from heartbeat.core.policy.rules import Rule
from heartbeat.core.policy.trouble import Trouble

# A crash that a rule first saw this long after it happened is old: someone may have dealt with it since.
OLD = 5.0
_SKEW = 0.1  # Between ages that came from different agents.
_STOPPED = FAILING | {State.WAITING}


class Plan(NamedTuple):
    workers: Sequence[Worker] = ()  # Those whose trouble justifies the action.
    targets: Sequence[str] = ()  # Those that a shutdown tells to stop.
    cost: int = 1
    obstacle: str = ""  # Why nothing may be done.


def plan(rule: Rule, trouble: Trouble, due: Sequence[Worker], lasted: Mapping[str, float], room: int) -> Plan:
    """`lasted` is how long the rule has seen each worker match, and `room` is what is left of the budget.

    A job in lockstep costs 1, since it stops as a whole whichever rank is ended. Independent workers cost 1 each:
    when many fail at once the cause is shared, and ending them all would mend nothing.
    """
    if rule.ends is None:
        return _plan_command(trouble, due, lasted, room)
    sure, obstacle = justifying(rule, trouble, due)
    if obstacle:
        return Plan(obstacle=obstacle)
    if rule.ends == "group":
        return _plan_group(rule, trouble, sure, lasted)
    if trouble.group.lockstep:
        return Plan(sure, [worker.name for worker in sure])
    sure = _longest_first(sure)[: max(room, 1)]
    return Plan(sure, [worker.name for worker in sure], len(sure))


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
    lives = trouble.lives()
    # When a flag was raised is not reported, so it counts from when the rule first saw it.
    ago = min(lives[w.name].state_age if w.state in rule.states else lasted[w.name] for w in sure)
    old = all(_is_old(worker, trouble, lasted) for worker in sure)
    failed = dict.fromkeys(worker.name for worker in sure)
    living = {name: life for name, life in lives.items() if life.state not in ENDED}
    spared = {
        name
        for name, life in living.items()
        if name not in failed and (life.age < ago - _SKEW or (old and life.state not in _STOPPED))
    }
    agents = {living[name].agent for name in spared}
    ending = [
        n for n, life in living.items() if n not in spared and not (life.launcher and life.agent in agents)
    ]
    if spared and not ending:
        return Plan(
            obstacle="the workers that are left began after the failure, or have long worked on without it"
        )
    cost = 1 if trouble.group.lockstep else sum(not living[name].launcher for name in ending)
    # A crashed command may be waiting for its restart, which a shutdown cancels.
    crashed = [name for name in failed if name not in living and lives[name].agent not in agents]
    return Plan(sure, [*ending, *crashed], max(cost, 1))


def _plan_command(trouble: Trouble, due: Sequence[Worker], lasted: Mapping[str, float], room: int) -> Plan:
    """A command may end the workers that it is given, or the job, so it gets neither too many nor old ones."""
    present = [worker for worker in due if not _is_old(worker, trouble, lasted)]
    if len(present) < len(due):
        lives = trouble.lives()
        youngest = min((life.age for life in lives.values() if life.state not in ENDED), default=float("inf"))
        fresh = {worker.name for worker in present}
        present = [w for w in due if w.name in fresh or lives[w.name].state_age < youngest]
        if not present:
            return Plan(obstacle="the crash is old, and other workers have begun since")
    if trouble.group.lockstep:
        return Plan(present)
    gone = [worker for worker in present if worker.state in ENDED | OUT_OF_TOUCH]
    alive = _longest_first([w for w in present if w.state not in ENDED | OUT_OF_TOUCH])[: max(room, 1)]
    return Plan([*alive, *gone], cost=max(len(alive), 1))


def _is_old(worker: Worker, trouble: Trouble, lasted: Mapping[str, float]) -> bool:
    return worker.state in ENDED and trouble.lives()[worker.name].state_age - lasted[worker.name] > OLD


def _longest_first(workers: Sequence[Worker]) -> list[Worker]:
    """An order on which two monitors agree, so that both spend their budgets on the same workers."""
    return sorted(workers, key=lambda worker: (round(worker.since, 3), worker.name))
