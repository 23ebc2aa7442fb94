"""How a container's end is judged, whatever the order and the delay of the news. On simulated time."""

import asyncio

import pytest
from msgspec.structs import replace

from heartbeat.agent import process_state
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.kubernetes import sources
from heartbeat.agent.kubernetes.api import ApiError
from heartbeat.agent.kubernetes.events import Events, Trouble
from heartbeat.agent.poller import Poller
from heartbeat.agent.probes.base import Probed
from heartbeat.core.model.observation import Ending, Observation
from heartbeat.core.model.origin import Origin
from heartbeat.core.model.verdict import Member, Verdict
from heartbeat.core.model.view import Group
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.table import WorkerTable
from heartbeat.core.text import private
from tests.core.world import rank, report
from tests.kubernetes.objects import backing_off, ended, pod, running, terminated

DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


class World:
    """One pod whose container "a" runs. Its process is not found, so the test says how that dies."""

    def __init__(self, **spec):
        self.now, self.spec, self.hearing, self.shown = 1000.0, spec, True, []
        self.containers = sources.Containers(lambda incarnation: None)
        self.containers.hearing = lambda: self.hearing
        self.poller = Poller([self.containers], Merger())
        self.table = WorkerTable(JudgeSettings(), 3600, self.now)
        self.tell(running("a"))
        self.wait(20)
        self.fate = self.containers.by_id["a"].fate

    def tell(self, status, **metadata):
        self.containers.take(pod(status=status, spec=self.spec, **metadata), self.now)

    def die(self, code):
        unknown = Ending(self.now, False, "unknown", unknown=True)
        self.fate.died = unknown if code is None else process_state.ending_of(code, self.now)

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.table.step(self.poller.poll(self.now)[0], self.now)
            states = " ".join(f"{one.name}={one.state}" for one in self.table.reports).replace("web-1=", "")
            self.shown += [states] if states and [states] != self.shown[-1:] else []

    def causes(self):
        found = sources.KubeletProbe(self.containers).look(list(map(Probed, self.table.reports)), self.now)
        return [(cause.kind, cause.sentence) for _, cause in found]

    @property
    def reason(self):
        return self.table.reports[0].reason


def test_a_container_whose_process_is_not_found_says_so():
    assert "it needs hostPID" in World().reason


@pytest.mark.parametrize("delay", [0, 0.5, 8])
def test_a_deletion_that_is_heard_after_the_death_still_excuses_it(delay):
    world = World()
    world.die(1)
    world.wait(delay)
    world.tell(running("a"), **DELETED)
    world.wait(1)
    assert "crashed" not in world.shown and world.reason == "ended as told (exit code 1; its pod was deleted)"


def test_a_pod_that_is_deleted_because_it_has_failed_has_still_failed():
    world = World(restartPolicy="Never")
    world.die(3)
    world.tell(terminated("a", 3))
    world.tell(terminated("a", 3), **DELETED)
    world.wait(5)
    assert (world.shown[-1], world.reason) == ("crashed", "exit code 3")


def test_an_eviction_is_told_after_the_death():
    world = World()
    world.die(-9)
    world.tell(terminated("a", 137))
    world.wait(2)
    world.tell(terminated("a", 137) | {"phase": "Failed", "reason": "Evicted", "message": "Low on memory. "})
    world.wait(5)
    assert world.shown == ["healthy", "draining", "finished"]
    assert world.reason.endswith("its pod was evicted: Low on memory)")


@pytest.mark.parametrize(
    ("code", "reason", "more", "state", "causes"),
    [
        (0, "Completed", {}, "finished", []),
        (2, "Error", {}, "crashed", []),
        (137, "OOMKilled", {}, "crashed", [("memory", "killed for memory: the kubelet says OOMKilled")]),
        (128, "StartError", {}, "crashed", [("kubelet", "the kubelet says StartError")]),
        (
            137,
            "Error",
            {"reason": "DeadlineExceeded"},
            "crashed",
            [("kubelet", "the kubelet says DeadlineExceeded")],
        ),
    ],
)
def test_the_kubelet_gives_the_status_that_an_old_kernel_does_not_and_the_cause(
    code, reason, more, state, causes
):
    world = World(restartPolicy="Never")
    world.die(None)
    world.wait(2)
    world.tell(terminated("a", code, reason) | more)
    world.wait(5)
    assert (world.shown, world.causes()) == (["healthy", "draining", state], causes)
    told = "" if reason in ("Error", "Completed") else f": {reason}"
    assert world.reason == ("killed by SIGKILL" if code == 137 else f"exit code {code}") + told


@pytest.mark.parametrize(
    ("policy", "code", "torn_down", "state"),
    [
        ("Always", -9, False, "crashed"),
        ("Always", 1, True, "finished"),
        ("Never", 1, True, "crashed"),
        ("Never", -9, True, "draining"),
        ("Never", 0, True, "finished"),
    ],
)
def test_with_no_api_server_the_pods_cgroup_is_the_evidence(policy, code, torn_down, state):
    world = World(restartPolicy=policy)
    world.hearing, world.fate.torn_down = False, torn_down
    world.die(code)
    world.wait(120)
    assert world.shown[-1] == state


def test_a_restart_at_once_does_not_hide_the_crash_or_take_another_name():
    world = World()
    world.die(1)
    world.tell(running("b", ended("a", 1)))
    world.wait(60)
    assert world.shown == ["healthy", "draining", "crashed", "healthy"]
    assert (world.table.reports[0].restarts, list(world.containers.by_id)) == (1, ["b"])


def test_a_crash_loop_too_quick_to_be_seen_stays_crashed_and_each_start_counts_once():
    world = World()
    world.die(1)
    for id in "abbcc":
        world.tell(backing_off(id, 1))
        world.wait(40)
    assert world.shown == ["healthy", "draining", "crashed"] and world.table.reports[0].restarts == 2


@pytest.mark.parametrize(("policy", "state"), [("Always", "finished"), ("OnFailure", "crashed")])
@pytest.mark.parametrize("after", [0, 300])
def test_deleting_a_servers_pod_ends_its_crash_and_deleting_a_jobs_does_not(policy, state, after):
    world = World(restartPolicy=policy)
    world.die(1)
    world.tell(backing_off("a", 1))
    world.wait(after)
    world.containers.take(replace(pod(status=backing_off("a", 1), spec=world.spec), gone=True), world.now)
    world.wait(200)
    assert "crashed" in world.shown and world.shown[-1] == state and world.table.reports[0].restarts <= 1


def test_a_start_whose_end_was_missed_gives_way_to_the_next():
    world = World()
    world.tell(running("c", ended("b", 1)))
    world.wait(60)
    assert (world.shown[-2:], list(world.containers.by_id)) == (["crashed", "healthy"], ["c"])


def test_a_job_that_failed_long_before_we_came_is_not_listed():
    world = World()
    world.containers.take(pod("old", status=terminated("z", 1, ago=3600)), world.now)
    assert list(world.containers.by_id) == ["a"]


class Inside(sources.Records):
    def poll(self, now):
        return self.workers


@pytest.mark.parametrize(("code", "lockstep", "state"), [(0, False, "finished"), (1, True, "crashed")])
def test_a_worker_inside_goes_with_its_container_and_a_rank_does_not_wait_for_the_kubelet(
    code, lockstep, state
):
    world = World()
    inside = Inside(world.containers)
    world.poller = Poller([inside, world.containers], Merger())
    worker = Observation(incarnation="container-a/7", name="w", started_at=world.now, lockstep=lockstep)
    inside.workers = [worker]
    world.wait(1)
    world.die(code)
    inside.workers = [replace(worker, ending=process_state.ending_of(-9, world.now))]
    world.wait(1.5)
    assert world.shown[-1].endswith(f"web-1.w={state}")


def test_a_rank_that_an_earlier_agent_had_found_from_outside_is_still_of_its_container():
    world = World()
    inside = Inside(world.containers)
    world.poller = Poller([inside, world.containers], Merger())
    world.poller.resume("found", Origin("container-a/7"), ended=False)
    inside.workers = [Observation(incarnation="container-a/7", name="w", group="container-a", started_at=0)]
    world.wait(1)
    assert {one.name: one.incarnation for one in world.table.reports}["web-1.w"] == "found"


def trouble(report, **group):
    member = Member(name=report.name, host="node1", report=report, seen_at=0.0, verdict=Verdict(report.state))
    return Trouble(member, Group(name="job", state=report.state, summary="the job's sentence", **group))


@pytest.fixture
def events():
    container = World().containers.by_id["a"]
    return Events("node1", lambda incarnation: container)


def test_a_trouble_is_told_once_and_again_before_the_server_forgets_it(events):
    for now in range(0, 3000, 2):
        events.review([trouble(rank(1, "stalled"))], now)
    assert [(one["reason"], one["message"]) for one in events.unsent] == [
        ("Stalled", "the job's sentence")
    ] * 2
    assert events.unsent[0]["metadata"]["name"] != events.unsent[1]["metadata"]["name"]


def test_a_brief_crash_is_told_without_its_message_and_a_doubtful_culprit_is_not(events):
    crash = trouble(report("web-1", "crashed", reason=f"ValueError: {private('hunter2')}"))
    events.review([crash, trouble(rank(0, "crashed"))], 0)
    for now in range(1, 10):
        events.review([trouble(rank(1, "crashed"), missing=("rank-2",))], now)
    assert [one["message"] for one in events.unsent] == ["web-1 on node1 crashed (ValueError: [private])"]


def test_an_event_outlasts_a_lost_server_but_not_one_that_keeps_refusing(events, monkeypatch):
    monkeypatch.setattr(ApiError, "rest", lambda self, failures: 0)
    answers, written = {"lost": [0] * 20 + [429, 403], "refused": [403] * 50, "there": [409], "last": []}, []

    async def write(event):
        if answers[event]:
            raise ApiError(answers[event].pop(0), "no")
        written.append(event)

    events.unsent += answers
    asyncio.run(events.send(write))
    assert (written, events.unsent) == (["lost", "last"], [])
