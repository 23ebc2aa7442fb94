"""Agents and a monitor around a simulated job. The judges, the diagnoser and the straggler review are the real ones."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random

from benchmarks.accuracy.simulated_job import Rank
from heartbeat.core.diagnosis.group import Diagnoser
from heartbeat.core.diagnosis.stragglers import Stragglers
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.model.verdict import Diagnosis, Member, Outage, Verdict
from heartbeat.core.progress.judge import Judge, JudgeSettings
from heartbeat.core.progress.pauses import Pauses

_TICK, _INTERVAL, _REVIEW = 0.25, 1.0, 5.0
_SUSPECT, _UNREACHABLE = 1.5, 3.5
_NEVER = (math.inf, math.inf)


@dataclass
class Cluster:
    hosts: int = 1
    watched: int | None = None  # How many of the hosts the monitor knows; None: all.
    sidecar: bool = False  # The monitor is the one inside the first host's agent.
    latency: float = 0.005  # The most that a report takes to arrive.
    settings: JudgeSettings = field(default_factory=JudgeSettings)
    silent: dict[int, tuple[float, float]] = field(default_factory=dict)  # When a host's agent does not run.
    holds: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass
class Look:
    """What the monitor shows from `at` on."""

    at: float
    group: Diagnosis
    verdicts: dict[str, Verdict]
    reports: dict[str, Report]


class _Agent:
    def __init__(self, number: int, ranks: list[Rank], cluster: Cluster) -> None:
        self.host, self.ranks = f"node{number + 1}", ranks
        self.silent = cluster.silent.get(number, _NEVER)
        self.reports: list[Report] = []
        self.heard: tuple[list[Report], float] = ([], 0.0)
        self.outage: Outage | None = None
        self._cluster = cluster
        self._judges = {rank.number: Judge(cluster.settings) for rank in ranks}
        self._pauses = Pauses(0.0, _TICK)
        self._essence: list[object] = []

    def tick(self, now: float) -> bool:
        """Judge, and say whether there is news to push."""
        self._pauses.tick(now)
        latest = {rank.number: rank for rank in self.ranks if rank.started_at <= now}
        self.reports = [
            self._judges[number].judge(
                rank.observe(now), now, self._pauses, held=_held(self._cluster, f"rank-{number}", now)
            )
            for number, rank in latest.items()
        ]
        before, self._essence = self._essence, [report.essence() for report in self.reports]
        return before != self._essence


def watch(cluster: Cluster, ranks: list[Rank], size: int, random: Random, until: float) -> Iterator[Look]:
    """Each diagnosis in turn. A ping carries the reports of the agent's last tick, so they are out of date."""
    watched = 1 if cluster.sidecar else cluster.watched or cluster.hosts
    agents = [
        _Agent(host, [rank for rank in ranks if rank.number * cluster.hosts // size == host], cluster)
        for host in range(watched)
    ]
    order, queue = count(), []

    def plan(at: float, what: str, agent: _Agent | None = None, reports: object = None) -> None:
        heapq.heappush(queue, (at, next(order), what, agent, reports))

    for agent in agents:
        plan(random.uniform(0, _TICK), "tick", agent)
        plan(random.uniform(0, _INTERVAL), "ping", agent)
        for rank in agent.ranks:
            if rank.ending:
                plan(rank.ending.at + 0.001, "wake", agent)
    plan(random.uniform(0, _INTERVAL), "second")
    plan(_REVIEW, "review")
    diagnoser, stragglers, slow, held = Diagnoser(), Stragglers(), {}, set()
    last: Diagnosis | None = None

    while queue[0][0] <= until:
        now, _, what, agent, reports = heapq.heappop(queue)
        changed = False
        if what in ("tick", "wake", "ping"):
            if what != "wake":
                plan(now + (_TICK if what == "tick" else _INTERVAL), what, agent)
            if not agent.silent[0] <= now < agent.silent[1] and (what == "ping" or agent.tick(now)):
                plan(now + random.uniform(0, cluster.latency), "reply", agent, agent.reports)
        elif what == "reply":
            changed = bool(agent.outage) or [r.essence() for r in reports] != [
                r.essence() for r in agent.heard[0]
            ]
            agent.heard, agent.outage = (reports, now), None
        elif what == "second":
            plan(now + 1.0, what)
            before, held = held, {name for name in cluster.holds if _held(cluster, name, now)}
            lost = [_notice_outage(agent, now) for agent in agents]
            changed = any(lost) or held != before or bool(last and (last.unsettled or last.state in FAILING))
        else:
            plan(now + _REVIEW, what)
            before, slow = slow, stragglers.review(_members(agents, held), now, 1.5)
            changed = slow != before
        if changed and (members := _members(agents, held)):
            last = diagnoser.diagnose(members, now, whole_fleet=not cluster.sidecar, stragglers=slow)
            verdicts = {m.name: last.verdicts.get(m.name) or m.alone() for m in members}
            yield Look(now, last, verdicts, {member.name: member.report for member in members})


def _held(cluster: Cluster, name: str, now: float) -> bool:
    start, end = cluster.holds.get(name, _NEVER)
    return start <= now < end


def _notice_outage(agent: _Agent, now: float) -> bool:
    unheard = now - agent.heard[1]
    state = State.UNREACHABLE if unheard > _UNREACHABLE else State.SUSPECT if unheard > _SUSPECT else None
    if state is None or (agent.outage and agent.outage.state is state):
        return False
    agent.outage = Outage(state, "timed out", agent.heard[1])
    return True


def _members(agents: list[_Agent], held: set[str]) -> list[Member]:
    return [
        Member(name=r.name, host=a.host, report=r, seen_at=a.heard[1], outage=a.outage, held=r.name in held)
        for a in agents
        for r in a.heard[0]
    ]
