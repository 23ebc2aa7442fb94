"""What the rules are shown of one group, and which part of it matches a rule."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.policy.rules import Rule

GROUP = ""  # In place of a worker's name, where the group as a whole matches.

# The flags of a worker in these states match no rule: they are out of date, or caused by a peer.
_FLAGS_IGNORED = ENDED | OUT_OF_TOUCH | {State.WAITING, State.DRAINING}


class Life(NamedTuple):
    """The present incarnation of a worker."""

    incarnation: str
    state: State
    age: float
    state_age: float
    agent: str = ""
    launcher: bool = False
    # Its age when its state began, on its agent's clock, and so the same for every monitor. None if the state
    # is the monitor's own finding.
    onset: float | None = None


class Trouble(NamedTuple):
    group: Group
    workers: Sequence[Worker]  # Those that are failing or flagged.
    lives: Callable[[], Mapping[str, Life]]  # Of all its workers, by name. Seldom needed, so made on demand.
    confirmed: Collection[str] = ()  # The failing workers for which the group is confirmed.
    explained: bool = True  # False for a moment after a failure, while the line where it hangs is looked up.
    link: Callable[[str], str] = lambda worker: ""  # To the incident of a worker, or with GROUP of the group.

    @property
    def has_hold(self) -> bool:
        return any(Flag.HELD in worker.flags for worker in self.workers)


def matching(rule: Rule, trouble: Trouble) -> dict[str, Worker | None]:
    """The workers that match the rule, by name.

    A group can fail while no listed worker does, as when a rank never joined, or be confirmed for having too few
    workers. It then matches under `GROUP`.
    """
    states, flags, group = rule.states, rule.flags, trouble.group
    culprits = set(group.culprits)

    def fails(worker: Worker) -> bool:
        if rule.confirmed and worker.name not in trouble.confirmed:
            return False
        # Between two failures a flapping worker counts as its group does, or `for` would never be reached.
        flaps = Flag.FLAPPING in worker.flags and not worker.failing and worker.name in culprits
        return (group.state if flaps else worker.state) in states

    found: dict[str, Worker | None] = {
        worker.name: worker
        for worker in trouble.workers
        if Flag.HELD not in worker.flags
        and (fails(worker) or (not flags.isdisjoint(worker.flags) and worker.state not in _FLAGS_IGNORED))
    }
    whole = group.state in states
    if rule.confirmed:
        whole = (
            group.confirmed and (whole or states == FAILING) and bool(group.missing or not trouble.confirmed)
        )
    if whole and (group.missing or not found) and not trouble.has_hold:
        found[GROUP] = None
    return found
