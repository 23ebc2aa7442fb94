"""A monitor's core on simulated time, and reports to give it."""

import math

from benchmarks.accuracy.daemons import Agent, Monitor, Reply
from heartbeat.agent.sources.phase_names import is_long
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Activity, Observation, Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import MOVING, Sighting, Stance
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import STEPS, Channel
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.pauses import Pauses

RETENTION = 100


def report(name="w", state="healthy", incarnation=None, **more):
    return Report(name=name, incarnation=incarnation or f"{name}.1", state=State(state), **more)


def rank(number, state="healthy", marks=10, world=4, quiet=12.0):
    """One of a job that has phases and no counts. The stalled rank with the fewest `marks` is the one behind."""
    steps = Channel(STEPS, "", 6, 5, place=marks)
    stance = Stance(doing=Doing.UNKNOWN, since=500.0 - quiet, overdue=True, examined=True, marks=(steps,))
    return report(
        f"rank-{number}",
        state,
        group="job",
        rank=number,
        world_size=world,
        lockstep=True,
        step=5,
        phase="data",
        position=Position(beats=5),
        stance=stance if state == "stalled" else MOVING,
        progress_age=quiet if state == "stalled" else 0.1,
        deadline=10.0,
        age=500.0,
    )


def standing_rank(number, size, sighting=None, *, quiet=12.0, phase="", **facts):
    """A rank that has taken 20 quick steps and then stood still for `quiet` seconds, as its agent judges it.

    A `phase` that is not among its `phases` is one that it is in for the first time.
    """
    name, now = f"rank-{number}", 1000.0
    usual = {"progress_at": now - quiet, "position": Position(20), "started_at": now - quiet - 1}
    if phase:
        usual["activities"] = (Activity(phase, now - quiet, long=is_long(phase)),)
    seen = Observation(
        incarnation=name, name=name, rank=number, world_size=size, lockstep=True, **usual | facts
    )
    agent = Agent(name, JudgeSettings(), 0.0, Pauses(0.0, period=math.inf))
    agent.poll([seen], now, {name: sighting or Sighting()})
    (report,) = agent.reply().reports
    return Member(name=name, host=f"node{number // 8 + 1}", report=report, seen_at=0.0)


class World:
    def __init__(self, whole_fleet=True, **options):
        self.now, self.revision = 1000.0, 0
        options.setdefault("tuning_of", lambda group: Tuning(retention=RETENTION))
        self.monitor = Monitor(self.now, whole_fleet=whole_fleet, **options)
        self.watched = self.monitor.watched

    roster = property(lambda self: self.monitor.core.roster)
    membership = property(lambda self: self.monitor.membership)
    verdicts = property(lambda self: self.monitor.verdicts)
    incidents = property(lambda self: list(self.monitor.incidents.values()))

    def hear(self, agent, *reports, boot=1, closing=False):
        self.revision += 1
        self.now += 0.001
        self.monitor.hear(agent, Reply(f"{agent}/{boot}", self.revision, reports, closing), self.now)

    def miss(self, agent, state="unreachable"):
        self.monitor.miss(agent, State(state), self.now, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.monitor.step(self.now)

    def restart(self, after=5):
        """The monitor is killed, and comes back with what it had stored."""
        self.wait(0)
        self.now += after
        self.monitor.restart(self.now, list(self.roster.targets))
        self.wait(0.1)

    def states(self):
        return {name: member.verdict.state for (_, name), member in self.verdicts.members.items()}

    def events(self, kind):
        return [event for event in (*self.monitor.events, *self.verdicts.events) if event.kind is kind]
