"""An agent and a monitor with no process, socket or clock: the real cores, behind the entries that the daemons use.

Recordings, simulated jobs and the tests of the core all run on these two.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import Sample, WatchedTarget
from heartbeat.core.model.incident import Incident, merged
from heartbeat.core.model.lost_time import LostTime
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Outage
from heartbeat.core.model.view import Event
from heartbeat.core.policy.engine import Decision, Policy, PolicyState
from heartbeat.core.policy.rules import ActionSettings
from heartbeat.core.progress.calm import is_urgent
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.table import WorkerTable
from heartbeat.monitor.actions.runner import MEMORY
from heartbeat.monitor.actions.troubles import by_group
from heartbeat.monitor.history.lost_time import tally_groups
from heartbeat.monitor.history.stretches import Stretch
from heartbeat.monitor.incidents.from_episodes import adopt, incidents_of
from heartbeat.monitor.ledger.ledger import Ledger
from heartbeat.monitor.saved_fleet import SavedFleet
from heartbeat.monitor.snapshot import Snapshot


class Reply(NamedTuple):
    incarnation: str
    revision: int
    reports: Sequence[Report]
    closing: bool = False


class Agent:
    """A simulation that skips time gives it `pauses`, or it would take each skip for a pause of its own."""

    def __init__(self, name: str, settings: JudgeSettings, now: float, pauses: Pauses | None = None) -> None:
        self.name, self._settings, self._pauses, self._starts = name, settings, pauses, 0
        self.restart(now)

    def restart(self, now: float) -> None:
        """It loses all that it has learned, as an agent without its state folder does."""
        self.table, self._starts = WorkerTable(self._settings, Tuning().retention, now), self._starts + 1
        self.table.pauses = self._pauses or self.table.pauses

    def poll(
        self, seen: Sequence[Observation], now: float, sightings: Mapping[str, Sighting] | None = None
    ) -> bool:
        """Whether it has news to push."""
        revision, before = self.table.revision, self.table.reports
        self.table.step(seen, now, sightings or {})
        return self.table.revision != revision and is_urgent(before, self.table.reports)

    def reply(self) -> Reply:
        return Reply(f"{self.name}/{self._starts}", self.table.revision, self.table.reports)


class _Facts(dict[str, bytes]):
    """A history's facts and stretches. They go through JSON, as they do on their way to the disk."""

    def __init__(self) -> None:
        self.stretches: list[Stretch] = []

    def add_stretches(self, stretches: Sequence[Stretch]) -> None:
        self.stretches += msgspec.json.decode(msgspec.json.encode(stretches), type=list[Stretch])

    def recall_all(self, prefix: str) -> dict[str, Any]:
        return {key: json.loads(text) for key, text in self.items() if key.startswith(prefix)}

    def remember(self, key: str, value: Any) -> None:
        if value is None:
            self.pop(key, None)
        else:
            self[key] = msgspec.json.encode(value)


def _raise(group: str, error: Exception) -> None:
    raise error


class Monitor:
    """`options` are those of `MonitorCore`. Its events, incidents and stored facts outlast a restart."""

    def __init__(self, now: float, actions: ActionSettings | None = None, **options: Any) -> None:
        self.decisions: list[Decision] = []  # Of the rules in `actions`. None is carried out.
        self.events: list[Event] = []
        self.incidents: dict[str, Incident] = {}
        self.facts = _Facts()
        self._options, self._actions = options, actions or ActionSettings()
        self._stepped_at = now
        self.restart(now, ())

    def restart(self, now: float, targets: Sequence[str]) -> None:
        self.core = MonitorCore(**self._options)
        self.membership, self.verdicts = self.core.membership, self.core.verdicts
        self._saved = SavedFleet(self.facts, self.core, now, self._stepped_at)
        tuning_of = self._options.get("tuning_of", lambda group: Tuning())
        self.ledger = Ledger(
            self.core, self.facts, lambda group: tuning_of(group).retention, now, self._stepped_at, _raise
        )
        memory = msgspec.json.decode(self.facts.get(MEMORY, b"{}"), type=PolicyState)
        self.policy = Policy(self._actions, now, memory)
        adopt(self.verdicts.episodes, [one for one in self.incidents.values() if one.ended is None])
        for target in targets:
            self._saved.restore(self.watched(target), now)

    def watched(self, target: str) -> WatchedTarget:
        return self.membership.roster.targets.get(target) or self.membership.watch(Target(target, target))

    def hear(self, target: str, reply: Reply, now: float) -> None:
        sample = Sample(now, {report.incarnation: report for report in reply.reports})
        watched = self.watched(target)
        if self.membership.heard(watched, reply.incarnation, reply.revision, sample, closing=reply.closing):
            self.step(now)

    def miss(self, target: str, state: State, since: float, now: float) -> None:
        if self.membership.missed(self.watched(target), Outage(state, "timed out", since), now):
            self.step(now)

    def step(self, now: float) -> None:
        verdicts, episodes = self.verdicts, self.verdicts.episodes
        self._saved.expire(now)
        self.core.step(now)
        self.ledger.step(episodes.changed, now)
        self._stepped_at = now
        self._saved.save(verdicts.changed, episodes.changed)
        if verdicts.changed or verdicts.events or episodes.changed:
            self.events += verdicts.events
            for latest in map(self.ledger.with_sight, incidents_of(episodes, episodes.changed)):
                self.incidents[latest.id] = merged(self.incidents.get(latest.id, latest), latest)
            verdicts.events, verdicts.changed, episodes.changed = [], {}, {}

    def lost_time(self, since: float, now: float) -> dict[str, LostTime]:
        tallies = tally_groups([*self.ledger.unstored(), *self.facts.stretches], since, now)
        return {group: tally.result(group) for group, tally in tallies.items()}

    def apply_rules(self, now: float) -> None:
        """One look of the rules, which the daemon takes about once a second."""
        snapshot = Snapshot(self.core.roster, len(self.events))
        troubles = by_group(snapshot, snapshot.troubled(), self.verdicts.episodes, now)
        for rule in self.policy.settings.rules:
            self.decisions += self.policy.decide(rule, troubles, now)
        self.facts.remember(MEMORY, self.policy.memory())
