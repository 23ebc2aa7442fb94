"""NCCL's RAS service as a supplier of channels, against a server of our own."""

import os
import shlex
import sys
import time

import msgspec
import pytest
from msgspec.structs import replace

from heartbeat.agent.nccl_ras import service, supplier
from heartbeat.agent.nccl_ras.channels import waits_in
from heartbeat.core.diagnosis.group import diagnose
from heartbeat.core.model.observation import Observation
from heartbeat.core.model.waits import Waits
from tests.agent import ras_server
from tests.agent.ras_server import Server, answer, rank
from tests.core import world
from tests.core.world import standing_rank
from tests.diagnose.hosts import Host, states
from tests.harness import free_port, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the service is found through /proc")
PID, ELSEWHERE = os.getpid(), "192.0.2.7"
BEHIND = answer(rank(PID, AllReduce=41), rank(PID, ELSEWHERE, AllReduce=40))


def verdict(*ranks):
    """Each rank has a host of its own, whose agent reads the same answer. All have the same pid, as in pods."""
    parsed = msgspec.json.decode(answer(*ranks), type=service._Answer).communicators
    members = []
    for number, one in enumerate(ranks):
        waits = waits_in(parsed, {7: "own"}, one["host"].__eq__).get("own")
        members.append(standing_rank(number, len(ranks), waits=waits))
    return diagnose(members, 0.0, whole_fleet=True)


def test_the_rank_that_has_launched_less_or_another_kind_is_named():
    def job(*counts, **status):
        return [rank(7, f"192.0.2.{n}", **launched, **status) for n, launched in enumerate(counts)]

    ahead, far_ahead, behind = {"AllReduce": 41}, {"AllReduce": 45, "Broadcast": 1}, {"AllReduce": 40}
    assert verdict(*job(ahead, behind, far_ahead)).culprits == ("rank-1",)
    found = verdict(*job(ahead, ahead, behind | {"AllGather": 1}))
    assert found.culprits == ("rank-2",) and "rank-2 called all_gather as operation 41" in found.summary
    assert verdict(*job(ahead, ahead, ahead)).culprits == ()
    assert verdict(*job(ahead, behind, ahead, init_state=7)).culprits == ()


@pytest.fixture
def serve(monkeypatch):
    servers = []

    def start(*replies, **options):
        replies = iter(replies)
        servers.append(Server(lambda: next(replies), **options))
        monkeypatch.setattr(service, "_DEFAULT_PORT", str(servers[-1].address[1]))
        return servers[-1]

    monkeypatch.setattr(supplier, "_BETWEEN_ANSWERS", 0)
    monkeypatch.setattr(service, "_VARIABLE", "NOT_SET")
    yield start
    for server in servers:
        server.close()


def test_two_answers_of_our_own_job_must_agree(serve, monkeypatch):
    monkeypatch.setattr(service, "is_local", "127.0.0.1".__eq__)
    another_job = answer(rank(PID + 1, AllReduce=5), rank(PID + 2))
    serve(BEHIND, another_job, BEHIND)
    (channel,) = supplier.agreed_waits({PID: "own"}, {PID})["own"].channels
    assert (channel.entered, channel.completed, channel.operation) == (41, 40, "all_reduce")
    serve(BEHIND, answer(rank(PID, AllReduce=42), rank(PID, ELSEWHERE, AllReduce=41)))
    assert supplier.agreed_waits({PID: "own"}, {PID}) == {}


@pytest.mark.parametrize(
    "reply", [None, b"", BEHIND[:-9], b"[1]", b"\xff", b'{"communicators": [{"hash": 1}]}']
)
def test_silence_and_nonsense_are_no_answer(serve, reply):
    assert service.ask(serve(reply).address, deadline=0.3) is None


def test_a_version_without_json_is_not_asked_for_its_status(serve):
    server = serve(knows_json=False)
    assert service.ask(server.address) is None and server.commands[-1] == "SET FORMAT json"


def test_a_port_that_a_process_which_we_do_not_watch_has_a_share_in_is_left_alone(serve, lab):
    server = serve()
    assert service.address_of(PID, {PID}) == server.address
    shares = (
        f"import socket, time; s = socket.create_server({server.address}, reuse_port=True); time.sleep(600)"
    )
    stranger = lab.spawn(sys.executable, "-c", shares)
    until(lambda: service.address_of(PID, {PID}) is None)
    assert service.address_of(PID, {PID, stranger.pid}) == server.address
    assert supplier.agreed_waits({PID: "own"}, {PID}) == {} and not server.commands


def test_it_is_asked_only_while_ranks_with_no_counts_all_stand_still(monkeypatch):
    ras, asked, told = supplier.RasSupplier(lambda: None), [], Waits(cut=True)

    def ask(standstill, ranks, watched):
        asked.append(ranks)
        standstill.waits = dict.fromkeys(ranks.values(), told)

    monkeypatch.setattr(ras, "_ask", ask)

    def poll(now, *states, waits=None, size=2):
        reports = [replace(world.rank(n, state, world=size), pid=n + 1) for n, state in enumerate(states)]
        seen = [
            Observation(incarnation=r.incarnation, name=r.name, started_at=0, waits=waits) for r in reports
        ]
        ras.add_to(seen)
        ras.review(reports, now)
        return len(asked), ras.add_to(seen)[0].waits

    assert poll(0, "stalled", "healthy") == (0, None)
    assert poll(1, "stalled", "stalled", waits=Waits()) == (0, Waits())
    assert poll(2, "stalled", "stalled", size=supplier.MOST_RANKS + 1) == (0, None)
    assert poll(3, "stalled", "stalled") == poll(50, "stalled", "stalled") == (1, told)
    assert poll(70, "stalled", "stalled") == (2, told)
    assert poll(71, "healthy", "stalled") == (2, None)


def ranks(port):
    variables = (
        f"WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 NCCL_RAS_ADDR=127.0.0.1:{port}"
    )
    program = shlex.join([sys.executable, "-P", ras_server.__file__])
    return [f"env RANK={n} LOCAL_RANK={n} {variables} {program}" for n in range(2)]


@pytest.mark.slow
def test_an_agent_names_the_rank_that_only_nccl_knows_to_be_behind(lab):
    run = lab.daemon(
        "run", "--stall-timeout", "3s", "--", "sh", "-c", " & ".join([*ranks(free_port()), "wait"])
    )
    until(lambda: run.workers().get("rank-0", {}).get("waiting_for") == ["rank-1"], run.describe)
    assert (lab.folder / "asked").exists()
    assert [group["culprits"] for group in run.status()["groups"] if group["culprits"]] == [["rank-1"]]


@pytest.mark.slow
def test_diagnose_does_too(lab):
    host = Host(lab)
    pids = [
        host.start(f"HEARTBEAT_GROUP=job HEARTBEAT_DIR={lab.folder}/records {one}") for one in ranks(28028)
    ]
    host.wait_for("step-9-0", "step-9-1")
    until(lambda: time.time() - max(path.stat().st_mtime for path in lab.folder.glob("step-9-*")) > 8)
    code, found = host.diagnose(pids[0])
    assert (code, states(found)) == (1, {"rank-1": "stalled", "rank-0": "waiting"})
