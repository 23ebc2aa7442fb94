"""What the rules are shown of one group, which part of it matches a rule, and for how long its episodes say it has."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from heartbeat.core.fleet.episode import SETTLED, Episode
from heartbeat.core.fleet.episodes import Subject
from heartbeat.core.model.states import ENDED, FAILING, OUT_OF_TOUCH, Flag, State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.policy.rules import Rule
from heartbeat.core.text import natural

GROUP = ""  # In place of a worker's name, where the group as a whole matches.
FLEET = ""  # In place of a group's name, for many agents lost at once.

Matches = Mapping[str, Worker | None]  # By name, or None under GROUP.

# The flags of a worker in these states match no rule: they are out of date, or caused by a peer.
_FLAGS_IGNORED = ENDED | OUT_OF_TOUCH | {State.WAITING, State.DRAINING}


class Trouble(NamedTuple):
    group: Group
    workers: Sequence[Worker]  # Those that are failing or flagged.
    members: Callable[[], Mapping[str, Member]]  # All its workers, by name. Seldom needed, so made on demand.
    now: float  # On the clock of the episodes and the members.
    found: Callable[[str], float]  # When this monitor first showed one of `workers` in its present state.
    episodes: Mapping[Subject, Episode]  # Those that last.
    confirmed: Collection[str] = ()  # The failing workers for which the group is confirmed.
    explained: bool = True  # False for a moment after a failure, while the line where it hangs is looked up.
    link: Callable[[str], str] = lambda worker: ""  # To the incident of a worker, or with GROUP of the group.

    @property
    def has_hold(self) -> bool:
        return any(Flag.HELD in worker.flags for worker in self.workers)

    def in_order(self, workers: Iterable[Worker]) -> list[Worker]:
        """The first to fail comes first, in an order on which two monitors agree.

        Ranks fail together, so among them the time decides nothing. When an outage began depends on when each monitor
        happened to ping.
        """
        if self.group.lockstep:
            culprits = set(self.group.culprits)
            return sorted(workers, key=lambda worker: (worker.name not in culprits, natural(worker.name)))
        return sorted(
            workers, key=lambda w: (math.inf if w.state in OUT_OF_TOUCH else round(w.since, 3), w.name)
        )

    def episode(self, worker: str) -> Episode | None:
        """That of a worker's failure. A rank has none of its own, and shares its job's."""
        name = self.group.name
        return self.episodes.get(Subject(name, worker)) or self.episodes.get(Subject(name))

    def flagged(self, flags: Iterable[Flag]) -> list[Episode]:
        return [one for flag in flags if (one := self.episodes.get(Subject(self.group.name, flag=flag)))]

    @property
    def shortage(self) -> Episode | None:
        return self.episodes.get(Subject(self.group.name, shortage=True))


def matching(rule: Rule, trouble: Trouble) -> Matches:
    """The workers that match the rule, by name.

    A group can fail while no listed worker does, as when a rank never joined, or be confirmed for having too few
    workers. It then matches under `GROUP`.
    """
    states, flags, group = rule.states, rule.flags, trouble.group
    found: dict[str, Worker | None] = {
        worker.name: worker
        for worker in trouble.workers
        if Flag.HELD not in worker.flags
        and (
            _fails(rule, trouble, worker)
            or (not flags.isdisjoint(worker.flags) and worker.state not in _FLAGS_IGNORED)
        )
    }
    whole = group.state in states
    if rule.confirmed:
        whole = (
            group.confirmed and (whole or states == FAILING) and bool(group.missing or not trouble.confirmed)
        )
    if whole and (group.missing or not found) and not trouble.has_hold:
        found[GROUP] = None
    return found


def age(rule: Rule, trouble: Trouble, worker: Worker | None) -> float:
    """For how long this match of the rule has lasted without a break."""
    name = worker.name if worker else GROUP
    flagged = trouble.flagged(rule.flags.intersection(worker.flags)) if worker else []
    began = [(episode.carriers or {}).get(name, trouble.now) for episode in flagged]
    if worker is None or _fails(rule, trouble, worker):
        began.append(_failing_since(rule, trouble, worker))
    return trouble.now - min(began, default=trouble.now)


def goes_on(rule: Rule, trouble: Trouble, name: str) -> bool:
    """Whether the rule's firing for a worker, or for GROUP, stands though it does not match at this moment.

    It stands as long as its episode: through a restart of ours, lost sight and the lulls of flapping. It ends sooner
    only when we see that the trouble has become one that the rule does not ask for, as when a stall ends in a crash.
    """
    if any(one.carriers is None or name in one.carriers for one in trouble.flagged(rule.flags)):
        return True
    short = rule.confirmed and trouble.shortage is not None
    if (episode := trouble.episode(name)) is None or not rule.states:
        return short and name == GROUP
    if trouble.group.name == FLEET or not trouble.members():
        return True
    member = trouble.members().get(name)
    settled = member and member.verdict.state not in OUT_OF_TOUCH and trouble.now - member.since >= SETTLED
    unsure = name != GROUP and not settled
    confirmed = not rule.confirmed or short or episode.confirmed_by is not None
    return confirmed and (unsure or episode.state in rule.states)


def _fails(rule: Rule, trouble: Trouble, worker: Worker) -> bool:
    """In a lull of its episode a culprit counts as failing, or a crash loop would never reach a rule's `for`."""
    if rule.confirmed and worker.name not in trouble.confirmed:
        return False
    episode = None if worker.failing else trouble.episode(worker.name)
    if episode and _flaps(worker, episode) and episode.is_open(trouble.now):
        return episode.state in rule.states
    return worker.state in rule.states


def _flaps(worker: Worker, episode: Episode) -> bool:
    return Flag.FLAPPING in worker.flags and worker.name in episode.culprits


def _failing_since(rule: Rule, trouble: Trouble, worker: Worker | None) -> float:
    """An alert counts from the start of the episode, whichever rank was to blame and whether or not we saw it all.

    An action that can change the fleet counts only the time in which this very worker was seen in this state.
    """
    began = trouble.found(worker.name) if worker else trouble.now
    if episode := trouble.episode(worker.name if worker else GROUP):
        whole = worker is None or not rule.intervenes or _flaps(worker, episode)
        if whole and episode.spells[-1].state in rule.states:
            began = min(began, episode.unbroken_since)
        elif worker is None:
            began = max(episode.unbroken_since, episode.changed_at)
    if not rule.confirmed or trouble.group.name == FLEET:
        return began
    if shortage := trouble.shortage:
        return max(began, shortage.unbroken_since) if worker else shortage.unbroken_since
    return max(began, episode.confirmed_at) if episode else began
