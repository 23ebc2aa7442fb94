"""The hosts and the network around a simulated job: when each agent polls, is pinged, falls silent or restarts."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random

from benchmarks.accuracy.daemons import Agent, Monitor, Reply
from benchmarks.accuracy.simulated_job import Rank
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Verdict
from heartbeat.core.model.view import Group
from heartbeat.core.policy.engine import Decision
from heartbeat.core.policy.rules import ActionSettings
from heartbeat.core.progress.calm import POLL_EVERY, POLL_WHEN_CALM
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses

_INTERVAL = 1.0
_SUSPECT, _UNREACHABLE = 0.5, 2.5  # How late a reply is by then.
_NEVER = (math.inf, math.inf)


@dataclass
class Cluster:
    hosts: int = 1
    watched: int | None = None  # How many of the hosts the monitor knows; None: all.
    sidecar: bool = False  # The monitor is the one inside the first host's agent.
    latency: float = 0.005  # The most that a report takes to arrive.
    tick: float = (
        POLL_EVERY  # Between two polls. A longer one makes a long day cheap, and spaces the pings too.
    )
    settings: JudgeSettings = field(default_factory=JudgeSettings)
    silent: dict[int, tuple[float, float]] = field(default_factory=dict)  # When a host's agent does not run.
    restarts: bool = False  # An agent that was silent comes back as a new one.
    cut: dict[int, tuple[float, float]] = field(default_factory=dict)  # When it runs, but cannot be reached.
    down: list[tuple[float, float]] = field(default_factory=list)  # When the monitor does not run.
    holds: dict[str, tuple[float, float]] = field(default_factory=dict)
    actions: ActionSettings | None = None  # The monitor's rules.


@dataclass
class Look:
    """What the monitor shows from `at` on."""

    at: float
    group: Group
    verdicts: dict[str, Verdict]
    incidents: list[Incident]
    decisions: list[Decision]  # Of the rules. It goes on growing until the watch ends.


class _Host:
    def __init__(self, number: int, ranks: list[Rank], cluster: Cluster) -> None:
        self.target, self.ranks = f"node{number + 1}:7411", ranks
        self.silent, self.cut = cluster.silent.get(number, _NEVER), cluster.cut.get(number, _NEVER)
        pauses = Pauses(0.0, cluster.tick) if cluster.tick > POLL_WHEN_CALM else None
        self.agent = Agent(self.target, cluster.settings, 0.0, pauses)
        self.heard_at = 0.0
        self.reply_arrives_at = 0.0  # The latest that it has sent.
        self._holds = cluster.holds

    def poll(self, now: float) -> bool:
        for (_, name), worker in self.agent.table.entries.items():
            start, end = self._holds.get(name, _NEVER)
            worker.held_until = end if start <= now else -math.inf
        latest = {rank.number: rank for rank in self.ranks if rank.started_at <= now}
        return self.agent.poll([rank.observe(now) for rank in latest.values()], now)


class Watch:
    """Agents and a monitor that follow a job of `size` ranks. `ranks` are those of all its runs, the earliest first."""

    def __init__(self, cluster: Cluster, ranks: list[Rank], size: int, random: Random) -> None:
        self.monitor = Monitor(0.0, cluster.actions, whole_fleet=not cluster.sidecar)
        self._cluster, self._random, self._interval = cluster, random, max(_INTERVAL, cluster.tick)
        self._hosts = [
            _Host(host, [rank for rank in ranks if rank.number * cluster.hosts // size == host], cluster)
            for host in range(1 if cluster.sidecar else cluster.watched or cluster.hosts)
        ]
        self._order, self._queue = count(), []
        self._shown: Group | None = None
        for host in self._hosts:
            self._plan(random.uniform(0, cluster.tick), self._poll, host, every=cluster.tick)
            self._plan(random.uniform(cluster.tick, self._interval), self._send, host, every=self._interval)
            if cluster.restarts:
                self._plan(host.silent[1], self._restart_agent, host)
            for rank in host.ranks:
                if rank.ending:  # The end of a process wakes its agent.
                    self._plan(rank.ending.at + 0.001, self._poll, host)
        self._plan(random.uniform(0, cluster.tick), self._upkeep, every=cluster.tick)
        for _, back in cluster.down:
            self._plan(back, self._restart_monitor)

    def looks(self, until: float) -> Iterator[Look]:
        """Each change in turn, from where the last call stopped."""
        monitor = self.monitor
        while self._queue[0][0] <= until:
            now, _, action, arguments, every = heapq.heappop(self._queue)
            if every:
                self._plan(now + every, action, *arguments, every=every)
            action(now, *arguments)
            if (group := monitor.verdicts.groups.get("train")) and group is not self._shown:
                self._shown, members = group, monitor.verdicts.members
                verdicts = {name: member.verdict for (of, name), member in members.items() if of == "train"}
                yield Look(now, group, verdicts, list(monitor.incidents.values()), monitor.decisions)

    def _plan(self, at: float, action: Callable[..., None], *arguments: object, every: float = 0.0) -> None:
        heapq.heappush(self._queue, (at, next(self._order), action, arguments, every))

    def _poll(self, now: float, host: _Host) -> None:
        if not _during(now, host.silent) and host.poll(now):
            self._send(now, host)

    def _send(self, now: float, host: _Host) -> None:
        """A push, or the answer to a ping. It carries the reports of the last poll, so they are out of date."""
        if not _during(now, host.silent, host.cut):
            arrives_at = now + self._random.uniform(0, self._cluster.latency)
            host.reply_arrives_at = max(host.reply_arrives_at, arrives_at)  # They arrive in order.
            self._plan(host.reply_arrives_at, self._hear, host, host.agent.reply())

    def _restart_agent(self, now: float, host: _Host) -> None:
        host.agent.restart(now)
        host.poll(now)

    def _hear(self, now: float, host: _Host, reply: Reply) -> None:
        if not _during(now, *self._cluster.down):
            host.heard_at = now
            self.monitor.hear(host.target, reply, now)

    def _upkeep(self, now: float) -> None:
        if _during(now, *self._cluster.down):
            return
        for host in self._hosts:
            if (late := now - host.heard_at - self._interval) > _SUSPECT:
                state = State.UNREACHABLE if late > _UNREACHABLE else State.SUSPECT
                self.monitor.miss(host.target, state, host.heard_at, now)
        self.monitor.step(now)
        if self._cluster.actions:
            self.monitor.apply_rules(now)

    def _restart_monitor(self, now: float) -> None:
        self.monitor.restart(now, [host.target for host in self._hosts])
        for host in self._hosts:
            host.heard_at = now


def _during(now: float, *spans: tuple[float, float]) -> bool:
    return any(start <= now < end for start, end in spans)


def watch(cluster: Cluster, ranks: list[Rank], size: int, random: Random, until: float) -> Iterator[Look]:
    return Watch(cluster, ranks, size, random).looks(until)
