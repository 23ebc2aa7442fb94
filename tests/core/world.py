"""A monitor's core on simulated time, and reports to give it."""

from benchmarks.accuracy.daemons import Monitor, Reply
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Position
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import MOVING, Stance
from heartbeat.core.model.states import State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.waits import STEPS, Channel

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
