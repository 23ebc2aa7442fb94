"""Which workers a rule applies to, and which of them may be ended."""

from collections.abc import Sequence
from typing import NamedTuple

from heartbeat.core.model.states import ENDED, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.policy.rules import Rule

# The flags of a worker in these states match no rule: they are out of date, or caused by a peer.
_FLAGS_IGNORED = ENDED | OUT_OF_TOUCH | {State.WAITING, State.DRAINING}


class Trouble(NamedTuple):
    group: Group
    workers: Sequence[Worker]  # Those that are failing or flagged.


def matching(rule: Rule, trouble: Trouble) -> dict[str, Worker | None]:
    """The workers that match the rule, by name.

    A group can fail while no listed worker does, as when a rank never joined. It then matches under "".
    """
    states, flags, group = rule.states, rule.flags, trouble.group
    found: dict[str, Worker | None] = {
        worker.name: worker
        for worker in trouble.workers
        if Flag.HELD not in worker.flags
        and (
            worker.state in states
            or (not flags.isdisjoint(worker.flags) and worker.state not in _FLAGS_IGNORED)
        )
    }
    if group.state in states and (group.missing or not found) and not _has_hold(trouble):
        found[""] = None
    return found


def shutdown_targets(rule: Rule, trouble: Trouble, due: Sequence[Worker]) -> tuple[list[Worker], str]:
    """The workers that justify a shutdown, or why none does."""
    group, flags = trouble.group, rule.flags
    heard = [worker for worker in due if worker.state not in OUT_OF_TOUCH]
    if not heard:
        return [], "a worker that is not heard may be well"
    # The flags that a shutdown accepts are facts, or rest on a limit that the user set.
    sure = [worker for worker in heard if worker.actionable or not flags.isdisjoint(worker.flags)]
    if not sure:
        return [], "the failure is not sure enough to end a worker; a learned deadline only reports"
    if rule.ends == "group":
        return ([], "a worker of the group is held") if _has_hold(trouble) else (sure, "")
    culprits = set(group.culprits)
    # An independent worker's flag is its own doing, though it makes no culprit.
    blamed = [w for w in sure if w.name in culprits or not (group.lockstep or w.failing)]
    if not blamed:
        return [], "the evidence does not single it out"
    alive = [worker for worker in blamed if worker.state not in ENDED]
    return alive, "" if alive else "the culprit has already ended"


def _has_hold(trouble: Trouble) -> bool:
    return any(Flag.HELD in worker.flags for worker in trouble.workers)
