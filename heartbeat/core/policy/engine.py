"""Decides what the monitor's rules do, and when.

An episode is the time in which anything in one group matches one rule. It fires once, however many ranks match,
and is resolved when it ends. An action that can change the fleet must also pass the safeguards, the budget and
the brake, which is on while many agents are lost at once. Until it does it is held back, and tried again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import msgspec

from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.firing_id import firing_id, leading
from heartbeat.core.policy.rules import ActionSettings, Rule, seconds
from heartbeat.core.policy.safeguards import Plan, plan
from heartbeat.core.policy.timing import FLEET_WAIT, SETTLE, TOGETHER
from heartbeat.core.policy.trouble import GROUP, Trouble, matching
from heartbeat.core.text import fold

LINGER = 5.0  # A shorter recovery does not end an episode.
DIAGNOSIS_WAIT = 3.0  # In a large group a worker's verdict comes before the group's.
BRAKE_RELEASE = 10.0  # Verdicts need a moment after a fleet event.
FURTHER = 32  # The most further firings that an episode keeps open.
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
    id: str = ""  # Of the firing. A resolution has that of the episode's first.
    workers: tuple[Worker, ...] = ()  # Those that set it off.
    targets: Mapping[str, str] = field(default_factory=dict)  # Whom a shutdown ends, with their incarnations.
    link: str = ""  # To the incident.
    further: tuple[str, ...] = ()  # In a resolution, the further firings that end with it.
    why: str = ""  # It is held back.


class Further(msgspec.Struct):
    """A firing for workers that failed later in an episode, for reasons of their own."""

    at: float
    workers: list[str]  # Those that still match.
    hosts: str = ""
    link: str = ""


class Fired(msgspec.Struct):
    """What an episode has done, which a restart must not repeat."""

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


@dataclass(slots=True)
class _Episode:
    began: float
    ends: float
    lasted: dict[str, float] = field(default_factory=dict)  # For how long each worker, or GROUP, has matched.
    absent: dict[str, float] = field(
        default_factory=dict
    )  # When to forget those that fired and match no more.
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
        self._settled_at = now + SETTLE if memory.fired else now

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

    def decide(
        self, rule: Rule, troubles: Sequence[Trouble], fleet_event: str, now: float, fleet_link: str = ""
    ) -> list[Decision]:
        """Call it for each rule about once a second, with every group that has a failure or a flag."""
        step = min(now - self._looked.get(rule.name, now), LONGEST_STEP)
        self._looked[rule.name] = now
        if fleet_event:
            self._braked_until = now + BRAKE_RELEASE
        episodes = self._episodes.setdefault(rule.name, {})
        wait = seconds(rule.for_, "for")
        decisions: list[Decision] = []
        ongoing = set()
        for trouble, matches in _matches(rule, troubles, fleet_event, fleet_link):
            name = trouble.group.name
            ongoing.add(name)
            episode = episodes.setdefault(name, _Episode(now, now))
            episode.ends = max(episode.ends, now + LINGER)
            episode.lasted = {key: episode.lasted.get(key, -step) + step for key in matches}
            self._forget_recovered(trouble, episode, now)
            due = {
                key: worker
                for key, worker in matches.items()
                if episode.lasted[key] >= wait
                and (episode.lasted[key] >= FLEET_WAIT or not _lost(worker or trouble.group) or name == FLEET)
            }
            # The fleet's own episode speaks for what the fleet event did.
            if not rule.intervenes and name != FLEET and now < self._braked_until:
                due = {key: worker for key, worker in due.items() if not _lost(worker or trouble.group)}
            if due and (rule.ends or _has_its_sentence(trouble, due, episode)):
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

    def _forget_recovered(self, trouble: Trouble, episode: _Episode, now: float) -> None:
        """One worker's crash can keep an episode open for long. Another's second failure in it is news."""
        fired = episode.fired
        if fired is None or (trouble.group.lockstep and not fired.further):
            return
        # After a restart the workers that are not yet heard must not be taken for recovered.
        patience = max(now + LINGER, self._settled_at)
        episode.absent = {
            n: episode.absent.get(n, patience) for n in fired.workers if n not in episode.lasted
        }
        if recovered := {name for name, until in episode.absent.items() if now >= until}:
            fired.workers = {name: n for name, n in fired.workers.items() if name not in recovered}
            for further in fired.further.values():
                further.workers = [name for name in further.workers if name not in recovered]
            fired.further = {name: further for name, further in fired.further.items() if further.workers}
            self.revision += 1

    def _act(
        self, rule: Rule, trouble: Trouble, episode: _Episode, due: list[Worker], now: float
    ) -> list[Decision]:
        group = trouble.group
        if fired := episode.fired:
            fired.state, fired.summary = group.state, group.summary
            if not (due := _new_failures(rule, trouble, fired, due, now)):
                return []
        chosen = self._permitted(rule, trouble, due, episode, now) if rule.intervenes else Plan(due)
        decision = Decision(verb=Verb.HOLD_BACK, rule=rule, group=group, began=episode.began)
        if chosen.obstacle:
            told, episode.obstacle = episode.obstacle, chosen.obstacle
            return (
                []
                if told == chosen.obstacle
                else [replace(decision, workers=tuple(due), why=chosen.obstacle)]
            )
        workers = tuple(chosen.workers)
        seen_at = now - max(episode.lasted[w.name] for w in workers) if workers else episode.began
        id = firing_id(rule, trouble, workers, seen_at)
        first = leading(trouble, workers).name if workers else GROUP
        hosts, link = fold(worker.host for worker in workers if worker.host), trouble.link(first)
        if fired is None:
            fired = episode.fired = Fired(episode.began, now, group.state, group.summary, {}, id, hosts, link)
        elif not rule.intervenes:
            fired.further[first] = Further(now, [w.name for w in workers], hosts, link)
            fired.further = dict(list(fired.further.items())[-FURTHER:])
        present = {worker.name for worker in trouble.workers}
        fired.workers = {
            n: restarts for n, restarts in fired.workers.items() if n in present or not group.lockstep
        }
        fired.workers |= {worker.name: worker.restarts for worker in workers}
        fired.at, episode.obstacle = now, ""
        if rule.intervenes:
            self._spent += [now] * chosen.cost
        self.revision += 1
        targets = {name: trouble.lives()[name].incarnation for name in chosen.targets}
        return [replace(decision, verb=Verb.FIRE, id=id, workers=workers, targets=targets, link=link)]

    def _permitted(
        self, rule: Rule, trouble: Trouble, due: list[Worker], episode: _Episode, now: float
    ) -> Plan:
        """What the safeguards, the brake and the budget allow."""
        budget, window = self.settings.budget, seconds(self.settings.budget_window, "budget-window")
        self._spent = [time for time in self._spent if now - time < window]
        room = budget - len(self._spent)
        chosen = plan(rule, trouble, due, episode.lasted, room)
        if chosen.obstacle:
            return chosen
        if now < self._braked_until:
            return Plan(
                obstacle="many agents were lost at once, so the fault may be the monitor's or the network's"
            )
        if room <= 0:
            return Plan(obstacle=f"the budget of {budget} in {spell(window)} is spent")
        if chosen.cost > room:
            left = f"the budget of {budget} in {spell(window)} has room for {room}"
            return Plan(obstacle=f"that would end {chosen.cost} independent workers, and {left}")
        return chosen


def _matches(
    rule: Rule, troubles: Sequence[Trouble], fleet_event: str, fleet_link: str
) -> Iterator[tuple[Trouble, Mapping[str, Worker | None]]]:
    touched = False
    for trouble in troubles:
        if rule.covers(trouble.group.name) and (matches := matching(rule, trouble)):
            touched = touched or any(_lost(worker or trouble.group) for worker in matches.values())
            yield trouble, matches
    if fleet_event and touched and not rule.intervenes:
        yield (
            Trouble(
                Group(name=FLEET, state=State.UNREACHABLE, summary=fleet_event),
                (),
                dict,
                link=lambda _: fleet_link,
            ),
            {GROUP: None},
        )


def _lost(subject: Worker | Group) -> bool:
    return subject.state is State.UNREACHABLE


def _has_its_sentence(trouble: Trouble, due: Mapping[str, Worker | None], episode: _Episode) -> bool:
    """Whether the group's summary and link tell of this trouble yet. Each is waited for only a moment."""
    failed_for = [episode.lasted[name] for name, worker in due.items() if worker and worker.failing]
    undiagnosed = not trouble.group.failing and max(failed_for, default=DIAGNOSIS_WAIT) < DIAGNOSIS_WAIT
    return trouble.explained and not undiagnosed


def _new_failures(rule: Rule, trouble: Trouble, fired: Fired, due: list[Worker], now: float) -> list[Worker]:
    """The workers for which an episode that has fired may fire again."""
    new = [worker for worker in due if fired.workers.get(worker.name) != worker.restarts]
    if not rule.intervenes:
        # A crash loop is one trouble, though each turn of it is a new incarnation.
        new = [w for w in new if w.name not in fired.workers or Flag.FLAPPING not in w.flags]
    if not new or rule.ends == "culprit":
        return new
    if rule.ends is None and 0 <= now - fired.at < TOGETHER:
        return []
    if rule.ends is None and not trouble.group.lockstep:
        return new
    # Ranks fail one after the other from one cause, as do the workers of a group that was shut down. Only one that
    # has begun since then has a failure of its own.
    return [w for w in new if w.name in fired.workers or trouble.lives()[w.name].age < now - fired.at]


def _resolution(rule: Rule, name: str, episode: _Episode) -> list[Decision]:
    if episode.fired is None or rule.intervenes:
        return []
    group = Group(name=name, state=episode.fired.state, summary=episode.fired.summary)
    return [
        Decision(
            verb=Verb.RESOLVE,
            rule=rule,
            group=group,
            began=episode.began,
            id=episode.fired.id,
            link=episode.fired.link,
            further=tuple(episode.fired.further),
        )
    ]
