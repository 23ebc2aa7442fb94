"""Real ranks under `--auto` that work and take no steps: inference, an evaluation, and collectives alone."""

import fcntl
import json
import socket
import time

import pytest

from heartbeat.core.model.states import FAILING
from tests.harness import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PATIENCE = 150

# A rank with a loader is healthy from its first batch, but has the start-up timeout until it has learned a deadline.
# So the gate stops rank 1 only after a few batches, however early it is locked.
INFERENCE = """
import fcntl, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model, batch, mode = torch.nn.Linear(4, 2).eval(), torch.ones(4), sys.argv[1]
numbers = range(1, 10**6)
for number in torch.utils.data.DataLoader(numbers) if mode == "loader" else numbers:
    if dist.get_rank() == 1 and number > 10:
        with open("gate") as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
    if mode != "collectives":
        with torch.no_grad():
            model(batch)
    time.sleep(0.02)
    if mode != "passes" or not number % 200:
        dist.all_reduce(torch.ones(1))
"""

EVALUATION = """
import time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for step in range(40):
    if step == 30 and dist.get_rank() == 0:
        ends = time.monotonic() + 12
        while time.monotonic() < ends:
            with torch.no_grad():
                model(torch.ones(4))
            time.sleep(0.02)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
dist.destroy_process_group()
"""

# Reinforcement learning: quick updates teach a short deadline, and the second rollout takes longer than that.
ROLLOUTS = """
import time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
policy = torch.nn.Linear(4, 2)
learner, optimizer = torch.nn.parallel.DistributedDataParallel(policy), torch.optim.SGD(policy.parameters(), lr=0.0)
for seconds in 0, 13 + dist.get_rank():
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        with torch.no_grad():
            policy(torch.ones(4))
        time.sleep(0.02)
    for _ in range(30):
        learner(torch.ones(4)).sum().backward()
        optimizer.step()
dist.destroy_process_group()
"""

SERVER = """
import socket, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model, batch = torch.nn.Linear(4, 2).eval(), torch.ones(4)
if dist.get_rank() == 0:
    door = socket.create_server("door", family=socket.AF_UNIX)
while True:
    if dist.get_rank() == 0:
        batch[0] = int(door.accept()[0].recv(1))
    dist.broadcast(batch, 0)
    if batch[0] and dist.get_rank() == 1:
        time.sleep(9999)
    for rows in torch.utils.data.DataLoader([batch]):
        dist.all_reduce(model(rows).detach())
"""


@pytest.mark.parametrize("mode", ["passes", "both", "loader", "collectives"])
def test_inference_is_healthy_and_its_hang_is_named(lab, torchrun, mode):
    (lab.folder / "gate").touch()
    daemon = lab.daemon("run", "--auto", "--", *torchrun(2, lab.script(INFERENCE)[1], mode))
    for rank in ("rank-0", "rank-1"):
        daemon.wait_for(rank, "healthy", PATIENCE, step=None, reason="making progress")

    with (lab.folder / "gate").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        daemon.wait_for("rank-1", "stalled", location="job.py:11")
        daemon.wait_for("rank-0", "waiting", waiting_for=["rank-1"])
    daemon.wait_for("rank-1", "healthy")


@pytest.mark.parametrize(
    ("job", "declared"),
    [(EVALUATION, ["--stall-timeout", "6s"]), (ROLLOUTS, [])],
    ids=["an evaluation on one rank", "a first long rollout"],
)
def test_forward_passes_outlast_the_deadline_of_a_step(lab, torchrun, job, declared):
    command = torchrun(2, lab.script(job)[1])
    options = ["--auto", *declared, "--on-stall", "kill"]
    daemon = lab.daemon("run", *options, "--", "sh", "-c", '"$@" && touch done && sleep 600', "-", *command)
    until(lambda: (lab.folder / "done").exists() or daemon.process.poll(), daemon.describe, PATIENCE)
    assert daemon.process.poll() is None, daemon.describe()
    answer = lab.cli("events", "--server", daemon.address, "--json", "--since", "1h")
    events = [json.loads(line) for line in answer.stdout.splitlines()]
    assert events and not [event for event in events if event["state"] in FAILING]


def test_ranks_that_serve_are_idle_between_requests_and_their_hang_is_named(lab, torchrun):
    options = ["--auto", "--stall-timeout", "6s", "--on-stall", "kill"]
    daemon = lab.daemon("run", *options, "--", *torchrun(2, lab.script(SERVER)[1]))

    def request(body):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(lab.folder / "door"))
            client.send(body)

    def both(state):
        workers = daemon.workers()
        return all(workers.get(rank, {}).get("state") == state for rank in ("rank-0", "rank-1"))

    until(lambda: both("idle"), daemon.describe, PATIENCE)  # Before any request.
    until(lambda: request(b"0") or both("healthy"), daemon.describe, PATIENCE)
    past_the_deadline = time.monotonic() + 10
    until(lambda: time.monotonic() > past_the_deadline and both("idle"), daemon.describe, PATIENCE)
    answer = lab.cli("events", "--server", daemon.address, "--json", "--since", "1h")
    assert not [line for line in answer.stdout.splitlines() if json.loads(line)["state"] in FAILING]

    request(b"1")

    def named():
        return [g for g in daemon.status()["groups"] if g["culprits"] and " at job.py:" in g["summary"]]

    group = until(named, daemon.describe, PATIENCE)[0]
    assert group["culprits"] == ["rank-1"] and " at job.py:14" in group["summary"]


def test_ranks_that_serve_with_no_process_group_are_idle_too(lab, torchrun):
    server = """
        import os, time, torch

        model = torch.nn.Linear(4, 2)
        while True:
            if not os.path.exists("quiet"):
                model(torch.ones(4))
            time.sleep(0.02)
    """
    daemon = lab.daemon("run", "--auto", "--", *torchrun(2, lab.script(server)[1]))
    daemon.wait_for("rank-1", "healthy", PATIENCE, reason="making progress")
    (lab.folder / "quiet").touch()
    daemon.wait_for("rank-1", "idle")
    (lab.folder / "quiet").unlink()
    daemon.wait_for("rank-1", "healthy")
