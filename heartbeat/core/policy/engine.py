"""Decides what the monitor's rules do, and when.

An episode is the time in which anything in one group matches one rule. It fires once, however many ranks match,
and is resolved when it ends. An action that can change the fleet must also pass the safeguards, the budget and
the brake, which is on while many agents are lost at once. Until it does it is held back, and tried again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import msgspec

from heartbeat.core.model.states import State
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.rules import ActionSettings, Rule, seconds
from heartbeat.core.policy.safeguards import Trouble, matching, shutdown_targets

LINGER = 5.0  # A shorter recovery does not end an episode.
SETTLE = 15.0  # After a restart, how long the fleet gets to show that an episode goes on.
FLEET_WAIT = 3.0  # A lost agent may be the first of many.
BRAKE_RELEASE = 10.0  # Verdicts need a moment after a fleet event.
TOGETHER = 60.0  # Independent workers that fail within this long of the first are one incident.
LONGEST_STEP = 2.0  # A longer gap between two looks is our own pause, and counts against nobody.

FLEET = ""  # The name under which a fleet event is an episode.


class Verb(StrEnum):
    FIRE = "fire"
    HOLD_BACK = "hold back"
    RESOLVE = "resolve"


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    verb: Verb
    rule: Rule
    group: Group
    began: float
    workers: tuple[Worker, ...] = ()  # Those that set it off. For a shutdown of culprits, its targets.
    why: str = ""  # It is held back.


class Fired(msgspec.Struct):
    """What an episode has done, which a restart must not repeat."""

    began: float
    at: float
    state: State
    summary: str
    workers: dict[str, int]  # With their restart counts: a new incarnation is a new failure.


class PolicyState(msgspec.Struct):
    spent: list[float] = msgspec.field(default_factory=list)
    fired: dict[str, dict[str, Fired]] = msgspec.field(default_factory=dict)  # By rule, then by group.


@dataclass(slots=True)
class _Episode:
    began: float
    ends: float
    lasted: dict[str, float] = field(default_factory=dict)  # By worker; the group itself is under "".
    fired: Fired | None = None
    obstacle: str = ""


class Policy:
    def __init__(self, settings: ActionSettings, now: float, memory: PolicyState | None = None) -> None:
        memory = memory or PolicyState()
        self.settings = settings
        self.revision = 0  # Grows whenever `memory` has news.
        # A time in the future comes from a clock that was set back since.
        self._spent = [min(time, now) for time in memory.spent]
        self._episodes = {
            rule.name: {
                group: _Episode(min(fired.began, now), now + SETTLE, fired=fired)
                for group, fired in memory.fired.get(rule.name, {}).items()
            }
            for rule in settings.rules
        }
        self._looked: dict[str, float] = {}
        self._braked_until = now

    def memory(self) -> PolicyState:
        fired = {
            rule: {group: episode.fired for group, episode in episodes.items() if episode.fired}
            for rule, episodes in self._episodes.items()
        }
        return PolicyState(list(self._spent), fired)

    def configure(self, settings: ActionSettings) -> list[Decision]:
        """A rule that keeps its name and kind keeps its episodes. Those of the others are resolved."""
        kept = {(rule.name, rule.kind) for rule in settings.rules}
        decisions = []
        for rule in self.settings.rules:
            if (rule.name, rule.kind) not in kept:
                self._looked.pop(rule.name, None)
                for group, episode in self._episodes.pop(rule.name, {}).items():
                    decisions += _resolution(rule, group, episode)
        self.settings = settings
        self.revision += bool(decisions)
        return decisions

    def decide(self, rule: Rule, troubles: Sequence[Trouble], fleet_event: str, now: float) -> list[Decision]:
        """Call it for each rule about once a second, with every group that has a failure or a flag."""
        step = min(now - self._looked.get(rule.name, now), LONGEST_STEP)
        self._looked[rule.name] = now
        if fleet_event:
            self._braked_until = now + BRAKE_RELEASE
        episodes = self._episodes.setdefault(rule.name, {})
        wait = seconds(rule.for_, "for")
        decisions: list[Decision] = []
        ongoing = set()
        for trouble, matches in _matches(rule, troubles, fleet_event):
            name = trouble.group.name
            ongoing.add(name)
            episode = episodes.setdefault(name, _Episode(now, now))
            episode.ends = max(episode.ends, now + LINGER)
            episode.lasted = {key: episode.lasted.get(key, -step) + step for key in matches}
            due = {
                key: worker
                for key, worker in matches.items()
                if episode.lasted[key] >= wait
                and (episode.lasted[key] >= FLEET_WAIT or not _lost(worker or trouble.group) or name == FLEET)
            }
            # The fleet's own episode speaks for what the fleet event did.
            if not rule.intervenes and name != FLEET and now < self._braked_until:
                due = {key: worker for key, worker in due.items() if not _lost(worker or trouble.group)}
            if due:
                decisions += self._act(rule, trouble, episode, [w for w in due.values() if w], now)
        for name in [name for name in episodes if name not in ongoing]:
            episodes[name].lasted = {}
            if now >= episodes[name].ends:
                self.revision += episodes[name].fired is not None
                decisions += _resolution(rule, name, episodes.pop(name))
        return decisions

    def standing(self, rule: Rule) -> Mapping[str, Fired]:
        """The episodes of this rule that have fired and are not resolved, by group."""
        return {group: e.fired for group, e in self._episodes.get(rule.name, {}).items() if e.fired}

    def _act(
        self, rule: Rule, trouble: Trouble, episode: _Episode, due: list[Worker], now: float
    ) -> list[Decision]:
        group, fired = trouble.group, episode.fired
        if fired:
            fired.state, fired.summary = group.state, group.summary
            due = _further(rule, group, fired, due, now)
            if not due:
                return []
        workers, obstacle = shutdown_targets(rule, trouble, due) if rule.ends else (due, "")
        if rule.intervenes:
            obstacle = obstacle or self._brake_or_budget(now)
        if obstacle:
            if obstacle == episode.obstacle:
                return []
            episode.obstacle = obstacle
            verb, workers = Verb.HOLD_BACK, due
        else:
            if rule.intervenes:
                self._spent.append(now)
            present = {worker.name for worker in trouble.workers}
            done = {name: n for name, n in fired.workers.items() if name in present} if fired else {}
            done |= {worker.name: worker.restarts for worker in workers}
            episode.fired, episode.obstacle = Fired(episode.began, now, group.state, group.summary, done), ""
            self.revision += 1
            verb = Verb.FIRE
        return [
            Decision(
                verb=verb, rule=rule, group=group, began=episode.began, workers=tuple(workers), why=obstacle
            )
        ]

    def _brake_or_budget(self, now: float) -> str:
        if now < self._braked_until:
            return "many agents were lost at once, so the fault may be the monitor's or the network's"
        window = seconds(self.settings.budget_window, "budget-window")
        self._spent = [time for time in self._spent if now - time < window]
        if len(self._spent) >= self.settings.budget:
            return f"the budget of {self.settings.budget} in {spell(window)} is spent"
        return ""


def _matches(
    rule: Rule, troubles: Sequence[Trouble], fleet_event: str
) -> Iterator[tuple[Trouble, Mapping[str, Worker | None]]]:
    touched = False
    for trouble in troubles:
        if rule.covers(trouble.group.name) and (matches := matching(rule, trouble)):
            touched = touched or any(_lost(worker or trouble.group) for worker in matches.values())
            yield trouble, matches
    if fleet_event and touched and not rule.intervenes:
        yield Trouble(Group(name=FLEET, state=State.UNREACHABLE, summary=fleet_event), ()), {"": None}


def _lost(subject: Worker | Group) -> bool:
    return subject.state is State.UNREACHABLE


def _further(rule: Rule, group: Group, fired: Fired, due: list[Worker], now: float) -> list[Worker]:
    """The workers for which an episode that has fired may fire again."""
    new = [worker for worker in due if fired.workers.get(worker.name) != worker.restarts]
    if rule.ends == "culprit":
        return new
    if rule.ends == "group":
        return [worker for worker in new if worker.name in fired.workers]
    if not rule.fires_again or group.lockstep or 0 <= now - fired.at < TOGETHER:
        return []
    return new


def _resolution(rule: Rule, name: str, episode: _Episode) -> list[Decision]:
    if episode.fired is None or rule.intervenes:
        return []
    group = Group(name=name, state=episode.fired.state, summary=episode.fired.summary)
    return [Decision(verb=Verb.RESOLVE, rule=rule, group=group, began=episode.began)]
