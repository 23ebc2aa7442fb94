"""A monitor's membership and verdicts on simulated time, and reports to give it."""

from heartbeat.core.fleet.entries import Sample
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.fleet.scheduler import Scheduler
from heartbeat.core.model.observation import Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Outage

RETENTION = 100


def report(name="w", state="healthy", incarnation=None, **more):
    return Report(name=name, incarnation=incarnation or f"{name}.1", state=State(state), **more)


def rank(number, state="healthy", marks=10, world=4, quiet=12.0):
    position = Position(beats=5, marks=marks, marks_in_step=marks - 8, marks_per_step=4)
    return report(
        f"rank-{number}",
        state,
        group="job",
        rank=number,
        world_size=world,
        lockstep=True,
        step=5,
        phase="data",
        position=position,
        progress_age=quiet if state == "stalled" else 0.1,
        deadline=10.0,
        age=500.0,
    )


class World:
    def __init__(self, whole_fleet=True, **options):
        self.scheduler = Scheduler(whole_fleet=whole_fleet, **options)
        self.verdicts = self.scheduler.verdicts
        self.membership = Membership(self.scheduler, lambda group: RETENTION)
        self.now = 1000.0
        self.revision = 0

    def watched(self, agent):
        return self.membership.targets.get(agent) or self.membership.watch(Target(agent, agent))

    def hear(self, agent, *reports, boot=1, closing=False):
        self.revision += 1
        self.now += 0.001
        sample = Sample(self.now, {each.incarnation: each for each in reports})
        self.membership.heard(self.watched(agent), f"{agent}/{boot}", self.revision, sample, closing=closing)
        self.scheduler.settle(self.now)

    def miss(self, agent, state="unreachable"):
        self.membership.missed(self.watched(agent), Outage(State(state), "refused", self.now), self.now)
        self.scheduler.settle(self.now)

    def wait(self, seconds):
        self.now += seconds
        self.membership.expire(self.now)
        self.scheduler.settle(self.now)
        for group in self.scheduler.due(self.now):
            self.scheduler.diagnose(group, self.now)

    def states(self):
        return {name: member.verdict.state for (_, name), member in self.verdicts.members.items()}

    def events(self, kind):
        return [event for event in self.verdicts.events if event.kind is kind]
