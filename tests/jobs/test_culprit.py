"""Real DDP jobs at the default settings: each fault names its rank and no other.

Importing torch is costly and a stall takes ten seconds, so three jobs go through all the faults side by side.
"""

import contextlib
import fcntl
import json
import os
import signal
import time
from pathlib import Path

import pytest

from heartbeat.core.model.states import FAILING
from tests.harness import HEARTBEAT, free_port, until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("faulty_ddp.py")
PATIENCE = 150
HANGS = [
    ("loader", "data", "a hang"),
    ("deadlock", "", "a deadlock"),
    ("gil", "", "a held GIL"),
    ("backward", "backward", "a hang"),
]


class Job:
    def __init__(self, lab, torchrun, group, ranks, nodes):
        self.lab, self.group, self.size = lab, group, ranks * nodes
        self.folder = lab.folder / group
        self.folder.mkdir()
        self.set_fault("")
        port = free_port()
        self.agents = []
        for node in range(nodes):
            command = torchrun(ranks, SCRIPT, nodes=nodes, node=node, port=port)
            self.agents.append(lab.daemon("run", "--group", group, "--", *command, cwd=self.folder))
        addresses = [agent.address for agent in self.agents]
        self.daemon = lab.daemon("monitor", *addresses) if nodes > 1 else self.agents[0]
        self.names = [f"rank-{rank}" for rank in range(self.size)]
        self._heard = dict.fromkeys((*self.agents, self.daemon), 0)

    def set_fault(self, text):
        (self.folder / "fault.new").write_text(text)
        (self.folder / "fault.new").replace(self.folder / "fault")

    @contextlib.contextmanager
    def fault(self, kind, rank):
        with (self.folder / "gate").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            self.set_fault(f"{kind} {rank % self.size}")
            yield
            self.set_fault("")

    def name(self, rank):
        return self.names[rank % self.size]

    def wait(self, what, condition):
        """`condition` gets the ranks by name, and the group."""

        def holds():
            status = self.daemon.status()
            ranks = {w["name"]: w for w in status["workers"] if w["name"] in self.names}
            group = next((group for group in status["groups"] if group["name"] == self.group), None)
            return len(ranks) == self.size and condition(ranks, group) and (ranks, group)

        def patiently():
            return holds() or time.sleep(0.2)

        return until(patiently, lambda: f"{self.group}: {what}\n{self.daemon.describe()}", PATIENCE)

    def wait_until_well(self, steps=5):
        def well(ranks, group, least=1):
            sound = all(w["state"] == "healthy" and (w["step"] or 0) >= least for w in ranks.values())
            return sound and group["state"] == "healthy"

        ranks, _ = self.wait("health", well)
        self.wait("steps", lambda later, group: well(later, group, ranks["rank-0"]["step"] + steps))

    def wait_until_blamed(self, culprit, state, quoting=""):
        def blamed(ranks, group):
            peers = [(w["state"], w["waiting_for"]) for name, w in ranks.items() if name != culprit]
            named = ranks[culprit]["state"] == state and group["culprits"] == [culprit]
            return named and peers == [("waiting", [culprit])] * len(peers) and quoting in group["summary"]

        ranks, _ = self.wait(f"{culprit} to be {state} {quoting}", blamed)
        return ranks[culprit]

    def events(self):
        """What the job's daemons have published since the last call."""
        news = []
        for daemon, heard in self._heard.items():
            if daemon.process.poll() is None:
                for _ in range(5):
                    answer = self.lab.cli("events", "--server", daemon.address, "--json", "--since", "1h")
                    if answer.returncode != 3:  # On a starved machine the call can time out.
                        break
                assert answer.returncode == 0 and answer.stdout, (answer, daemon.describe())
                events = [json.loads(line) for line in answer.stdout.splitlines()]
                news += [event for event in events if event["sequence"] > heard]
                self._heard[daemon] = events[-1]["sequence"]
        return news

    def follow(self):
        """A function that gives the events from now on, and outlives the daemon."""
        self.events()
        heard, path = self._heard[self.daemon], self.folder / "events"
        with path.open("w") as out:
            command = ["events", "--server", self.daemon.address, "--json", "--follow", "--since", "1h"]
            self.lab.spawn(HEARTBEAT, *command, stdout=out)
        until(path.read_text, "the follower")

        def events():
            whole = map(json.loads, path.read_text().split("\n")[:-1])
            return [event for event in whole if event["sequence"] > heard]

        return events

    def assert_accused(self, *expected):
        events = self.events()
        accused = {(e["worker"], e["state"]) for e in events if e["worker"] and e["state"] in FAILING}
        assert accused == set(expected), "\n".join(map(str, events))


def line_of(comment):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(f"{SCRIPT.name}:{number}" for number, line in lines if f"The line of {comment}" in line)


def flagged(ranks, flag):
    return [name for name, worker in ranks.items() if flag in worker["flags"]]


@contextlib.contextmanager
def fault(jobs, kind, rank):
    with contextlib.ExitStack() as stack:
        for job in jobs:
            stack.enter_context(job.fault(kind, rank))
        yield


def recover(jobs, rank=0, state=None):
    for job in jobs:
        job.wait_until_well()
    for job in jobs:
        job.assert_accused(*([(job.name(rank), state)] if state else []))


@pytest.mark.timeout(900)
def test_each_fault_names_its_rank_and_no_other(lab, torchrun):
    layouts = {"four": (4, 1), "two": (2, 1), "split": (2, 2)}
    jobs = [Job(lab, torchrun, group, *layout) for group, layout in layouts.items()]
    for job in jobs:
        job.wait_until_well(steps=50)
        job.wait("no flags", lambda ranks, _: not any(worker["flags"] for worker in ranks.values()))
    recover(jobs)

    with fault(jobs, "slow", 3):
        for job in jobs:
            ranks, _ = job.wait("a straggler", lambda ranks, _: flagged(ranks, "straggler"))
            assert flagged(ranks, "straggler") == [job.name(3)]
    recover(jobs)

    for rank, (kind, phase, comment) in enumerate(HANGS):
        with fault(jobs, kind, rank):
            for job in jobs:
                assert job.wait_until_blamed(job.name(rank), "stalled", line_of(comment))["phase"] == phase
        recover(jobs, rank, "stalled")

    pids = [job.daemon.workers()[job.name(2)]["pid"] for job in jobs]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for job, pid in zip(jobs, pids, strict=True):
        job.wait_until_blamed(job.name(2), "frozen")
        os.kill(pid, signal.SIGCONT)
    recover(jobs, 2, "frozen")

    with fault(jobs, "checkpoint", 0):
        for job in jobs:
            job.wait("a checkpoint", lambda ranks, _: ranks["rank-0"]["phase"] == "checkpoint")
        time.sleep(20)  # Twice the deadline that the peers have learned.
    recover(jobs)

    with fault(jobs, "nan", 1):
        for job in jobs:
            _, group = job.wait(
                "NaN in all",
                lambda ranks, group: group["culprits"] and len(flagged(ranks, "nonfinite")) == len(ranks),
            )
            assert group["culprits"] == ["rank-1"] and "first in rank-1" in group["summary"]
    recover(jobs)

    # The peers die of a closed connection or by torchrun's hand, and then the sidecars end.
    followers = [job.follow() for job in jobs]
    for job in jobs:
        os.kill(job.daemon.workers()[job.name(2)]["pid"], signal.SIGKILL)
    for job, events in zip(jobs, followers, strict=True):
        assert all(agent.process.wait(PATIENCE) != 0 for agent in job.agents)
        until(lambda: {e["worker"] for e in events() if e["state"] == "crashed"} >= set(job.names), events)  # noqa: B023
        verdicts = [e["reason"] for e in events() if not e["worker"] and e["state"] in FAILING]
        assert "SIGKILL" in verdicts[-1]
        assert all(verdict.startswith(f"{job.name(2)} on ") for verdict in verdicts), verdicts
    jobs[-1].wait("the last word", lambda _, group: group["culprits"] == ["rank-2"])
