"""Decides what the monitor's rules do, and when.

A rule fires once for a group, however many ranks match. The firing belongs to the episodes of the workers that set
it off (core/fleet/episode.py), and is resolved when they are over. So the policy follows no trouble by itself: it
remembers only what it has done.

An action that can change the fleet must also pass the safeguards, the budget and the brake, which is on while many
agents are lost at once. Until it does it is held back, and tried again.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import msgspec

from heartbeat.core.fleet.incidents import FLEET_WAIT, TOGETHER
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.firing_id import firing_id
from heartbeat.core.policy.rules import ActionSettings, Rule, seconds
from heartbeat.core.policy.safeguards import Plan, plan
from heartbeat.core.policy.trouble import FLEET, GROUP, Matches, Trouble, age, goes_on, matching
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.text import fold

FURTHER = 32  # The most further firings that a group keeps open.
LONGEST_STEP = 2.0  # A longer gap between two looks is our own pause, and counts against nobody.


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
    id: str = ""  # Of the firing. A resolution has that of the group's first.
    workers: tuple[Worker, ...] = ()  # Those that set it off.
    targets: Mapping[str, str] = field(default_factory=dict)  # Whom a shutdown ends, with their incarnations.
    link: str = ""  # To the incident.
    further: tuple[str, ...] = ()  # In a resolution, the further firings that end with it.
    why: str = ""  # It is held back.


class Further(msgspec.Struct):
    """A firing for workers that failed while their group's stood, for reasons of their own."""

    at: float
    workers: list[str]  # Those that still match.
    hosts: str = ""
    link: str = ""


class Fired(msgspec.Struct):
    """What a rule has done about a group's trouble, which a restart must not repeat."""

    began: float
    at: float
    state: State
    summary: str
    workers: dict[str, int]  # With their restart counts: a new incarnation is a new failure.
    id: str = ""
    hosts: str = ""
    link: str = ""
    further: dict[str, Further] = msgspec.field(default_factory=dict)  # By the worker that stands for each.


class PolicyState(msgspec.Struct):
    spent: list[float] = msgspec.field(default_factory=list)
    fired: dict[str, dict[str, Fired]] = msgspec.field(default_factory=dict)  # By rule, then by group.


class Policy:
    """Its times are Unix times, since what it remembers outlasts the monitor."""

    def __init__(self, settings: ActionSettings, now: float, memory: PolicyState | None = None) -> None:
        memory = memory or PolicyState()
        self.settings = settings
        self.revision = 0  # Grows whenever `memory` has news.
        # A time in the future comes from a clock that was set back since.
        self._spent = [min(time, now) for time in memory.spent]
        self._fired = {rule.name: dict(memory.fired.get(rule.name, {})) for rule in settings.rules}
        self._obstacles: dict[str, dict[str, str]] = {}  # As last told, by rule and then by group.
        # When each `Rule.selection` has been looked for.
        self._watches: dict[tuple[object, ...], Pauses] = {}

    def memory(self) -> PolicyState:
        return PolicyState(list(self._spent), self._fired)

    def configure(self, settings: ActionSettings) -> list[Decision]:
        """A rule that keeps its name and kind keeps its firings. Those of the others are resolved."""
        kept = {(rule.name, rule.kind) for rule in settings.rules}
        decisions = []
        for rule in self.settings.rules:
            if (rule.name, rule.kind) not in kept:
                self._obstacles.pop(rule.name, None)
                for group, fired in self._fired.pop(rule.name, {}).items():
                    self.revision += 1
                    decisions += _resolution(rule, group, fired)
        selections = {rule.selection for rule in settings.rules}
        self._watches = {key: watch for key, watch in self._watches.items() if key in selections}
        self.settings = settings
        return decisions

    def decide(self, rule: Rule, troubles: Mapping[str, Trouble], now: float) -> list[Decision]:
        """Call it for each rule about once a second, with every group that has a failure, a flag or an episode."""
        watch = self._watches.setdefault(rule.selection, Pauses(now, LONGEST_STEP))
        watch.tick(now)
        braked = FLEET in troubles
        matches = dict(_matches(rule, troubles))
        decisions = list(self._resolve(rule, troubles, matches))
        told = self._obstacles.get(rule.name, {})
        self._obstacles[rule.name] = {group: why for group, why in told.items() if group in matches}
        for name, found in matches.items():
            trouble = troubles[name]
            if fired := self._fired.get(rule.name, {}).get(name):
                fired.state, fired.summary = trouble.group.state, trouble.group.summary
                if not rule.intervenes and (joined := _of_same_incident(trouble, fired, found)):
                    fired.workers |= joined
                    self.revision += 1
                found = {worker.name: worker for worker in _new_failures(rule, trouble, fired, found, now)}
            lasted = {key: watch.watched(now - age(rule, trouble, one), now) for key, one in found.items()}
            if due := _due(rule, trouble, found, lasted, braked):
                decisions += self._act(
                    rule, trouble, trouble.in_order(filter(None, due)), lasted, braked, now
                )
        return decisions

    def standing(self, rule: Rule) -> Mapping[str, Fired]:
        """The firings of this rule that are not resolved, by group."""
        return dict(self._fired.get(rule.name, {}))

    def _resolve(
        self, rule: Rule, troubles: Mapping[str, Trouble], matches: Mapping[str, Matches]
    ) -> Iterator[Decision]:
        """End the firings whose episodes are over.

        One worker's crash can keep its group's firing up for long. Another that recovers meanwhile is taken out of
        it, so that its next failure is news.
        """
        for name, fired in self.standing(rule).items():
            trouble, found = troubles.get(name), matches.get(name, {})
            lasting = {
                key
                for key in (GROUP, *fired.workers)
                if key in found or (trouble and goes_on(rule, trouble, key))
            }
            if not lasting and not found:
                del self._fired[rule.name][name]
                self.revision += 1
                yield from _resolution(rule, name, fired)
            elif not lasting.issuperset(fired.workers):
                fired.workers = {key: restarts for key, restarts in fired.workers.items() if key in lasting}
                for further in fired.further.values():
                    further.workers = [key for key in further.workers if key in lasting]
                fired.further = {key: further for key, further in fired.further.items() if further.workers}
                self.revision += 1

    def _act(
        self,
        rule: Rule,
        trouble: Trouble,
        due: list[Worker],
        lasted: Mapping[str, float],
        braked: bool,
        now: float,
    ) -> list[Decision]:
        group, obstacles = trouble.group, self._obstacles[rule.name]
        fired = self._fired.setdefault(rule.name, {}).get(group.name)
        chosen = self._permitted(rule, trouble, due, lasted, braked, now) if rule.intervenes else Plan(due)
        began = min(fired.began, now) if fired else now - max(lasted.values())
        decision = Decision(verb=Verb.HOLD_BACK, rule=rule, group=group, began=began)
        told = obstacles.pop(group.name, "")
        if why := chosen.obstacle:
            obstacles[group.name] = why
            return [] if why == told else [replace(decision, workers=tuple(due), why=why)]
        workers = tuple(chosen.workers)
        seen_at = now - max(lasted[worker.name] for worker in workers) if workers else began
        id = firing_id(rule, trouble, workers[0] if workers else None, seen_at)
        first = workers[0].name if workers else GROUP
        hosts, link = fold(worker.host for worker in workers if worker.host), trouble.link(first)
        if fired is None:
            fired = Fired(began, now, group.state, group.summary, {}, id, hosts, link)
            self._fired[rule.name][group.name] = fired
        elif not rule.intervenes:
            fired.further[first] = Further(now, [w.name for w in workers], hosts, link)
            fired.further = dict(list(fired.further.items())[-FURTHER:])
        fired.workers |= {worker.name: worker.restarts for worker in workers}
        fired.at = now
        if rule.intervenes:
            self._spent += [now] * chosen.cost
        self.revision += 1
        targets = {name: trouble.members()[name].report.incarnation for name in chosen.targets}
        return [replace(decision, verb=Verb.FIRE, id=id, workers=workers, targets=targets, link=link)]

    def _permitted(
        self,
        rule: Rule,
        trouble: Trouble,
        due: list[Worker],
        lasted: Mapping[str, float],
        braked: bool,
        now: float,
    ) -> Plan:
        """What the safeguards, the brake and the budget allow."""
        budget, window = self.settings.budget, seconds(self.settings.budget_window, "budget-window")
        self._spent = [time for time in self._spent if now - time < window]
        room = budget - len(self._spent)
        chosen = plan(rule, trouble, due, lasted, room)
        if chosen.obstacle:
            return chosen
        if braked:
            return Plan(
                obstacle="many agents were lost at once, so the fault may be the monitor's or the network's"
            )
        if room <= 0:
            return Plan(obstacle=f"the budget of {budget} in {spell(window)} is spent")
        if chosen.cost > room:
            left = f"the budget of {budget} in {spell(window)} has room for {room}"
            return Plan(obstacle=f"that would end {chosen.cost} independent workers, and {left}")
        return chosen


def _matches(rule: Rule, troubles: Mapping[str, Trouble]) -> Iterator[tuple[str, Matches]]:
    """By group. A fleet event matches an alert if it has made something unreachable that does."""
    touched = False
    for name, trouble in troubles.items():
        if name != FLEET and rule.covers(name) and (found := matching(rule, trouble)):
            touched = touched or any(_lost(worker or trouble.group) for worker in found.values())
            yield name, found
    if touched and not rule.intervenes and FLEET in troubles and troubles[FLEET].group.failing:
        yield FLEET, {GROUP: None}


def _due(
    rule: Rule, trouble: Trouble, found: Matches, lasted: Mapping[str, float], braked: bool
) -> list[Worker | None]:
    """Those of the matches that have lasted long enough, once there is a sentence to tell of them."""
    wait, group = seconds(rule.for_, "for"), trouble.group
    # A lost agent may be the first of many, and then the fleet's own alert speaks for it.
    wait_if_lost = math.inf if braked and not rule.intervenes else max(wait, FLEET_WAIT)
    due = [
        worker
        for key, worker in found.items()
        if lasted[key] >= (wait_if_lost if _lost(worker or group) and group.name != FLEET else wait)
    ]
    # In a large group a worker's verdict comes before the group's.
    undiagnosed = not group.failing and any(worker and worker.failing for worker in due)
    return due if rule.ends or (trouble.explained and not undiagnosed) else []


def _lost(subject: Worker | Group) -> bool:
    return subject.state is State.UNREACHABLE


def _of_same_incident(trouble: Trouble, fired: Fired, found: Matches) -> dict[str, int]:
    """The workers that have since joined an incident of which the rule has told, with their restart counts."""
    told = {episode.incident for name in fired.workers if (episode := trouble.episode(name))} - {""}
    return {
        name: worker.restarts
        for name, worker in found.items()
        if worker
        and name not in fired.workers
        and (episode := trouble.episode(name))
        and episode.incident in told
    }


def _new_failures(rule: Rule, trouble: Trouble, fired: Fired, found: Matches, now: float) -> list[Worker]:
    """The workers for which a rule may fire again while its firing stands.

    An alert tells of each worker's episode once, however often it restarts. An action is for one incarnation.
    """
    new = [
        worker
        for worker in filter(None, found.values())
        if worker.name not in fired.workers
        or (rule.intervenes and fired.workers[worker.name] != worker.restarts)
    ]
    if not new or rule.ends == "culprit":
        return new
    if rule.ends is None and 0 <= now - fired.at < TOGETHER:
        return []
    if rule.ends is None and not trouble.group.lockstep:
        return new
    # Ranks fail one after the other from one cause, as do the workers of a group that was shut down. Only one that
    # has begun since then has a failure of its own.
    fired_at = trouble.now - (now - fired.at)
    return [w for w in new if w.name in fired.workers or trouble.members()[w.name].began_at() > fired_at]


def _resolution(rule: Rule, name: str, fired: Fired) -> list[Decision]:
    if rule.intervenes:
        return []
    return [
        Decision(
            verb=Verb.RESOLVE,
            rule=rule,
            group=Group(name=name, state=fired.state, summary=fired.summary),
            began=fired.began,
            id=fired.id,
            link=fired.link,
            further=tuple(fired.further),
        )
    ]
