"""The view inside a real sidecar: what reaches the status, the metrics and the actions."""

import os
import signal
import socket
import sys

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.harness import need, need_module, until
from tests.outside.programs import HANGS
from tests.outside.watch import script

# The same sidecar, with its minutes cut to seconds.
HASTY = """
    import heartbeat.cli.main
    from heartbeat.agent.outside import descendants, view
    from heartbeat.agent.outside.python import schedule

    view.Patience = lambda: view.SHORT._replace(alone=4.0, in_view=4.0, awaited=2.0, deadlock=1.0)
    view._CALM_EVERY, view._SETTLE, schedule._SAMPLES, schedule._SHARE = 0.4, 0.8, 0.8, 0.05
    descendants._LONG_LIVED, descendants._SUCCESSOR_WITHIN, descendants._STARTS_FOR = 1.0, 1.0, 0.0
    heartbeat.cli.main.main()
"""
# Starts a script as each rank of a job, as any launcher does, and ends the rest when one fails.
LAUNCHER = """
    import os, subprocess, sys
    size, job = int(sys.argv[1]), {"MASTER_ADDR": "head", "MASTER_PORT": "1"}
    job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    ranks = [subprocess.Popen(sys.argv[2:], env=os.environ | job | {"RANK": str(n)}) for n in range(size)]
    sys.exit(max(abs(rank.wait()) for rank in ranks))
"""


def run(lab, *arguments, **options):
    return lab.daemon("run", *arguments, program=lab.script(HASTY, "hasty.py"), **options)


def launch(lab, size, command):
    return [*lab.script(LAUNCHER, "launch.py"), str(size), *command]


def wait_until_seen(sidecar, name):
    """In whatever state, since a hasty sidecar soon calls a program stalled that polls for the test's cue."""
    until(lambda: sidecar.workers()[name]["coverage"] == "outside", sidecar.describe)


def group(sidecar, saying="", **fields):
    def match():
        groups = [one for one in sidecar.status()["groups"] if saying in one["summary"]]
        return next((one for one in groups if all(one[name] == fields[name] for name in fields)), None)

    return until(match, sidecar.describe)


def test_a_deadlock_is_confirmed_at_once_and_is_no_ground_to_end_the_job(lab):
    command, line = script(lab, HANGS["join before read"].source)
    sidecar = run(lab, "--name", "job", "--on-stall", "kill", "--", *command)
    worker = sidecar.wait_for("job", "stalled", location=line, coverage="outside", actionable=False)
    assert "deadlock: " in group(sidecar, confirmed=True)["summary"]
    assert worker["memory_bytes"] > 10**7 and worker["open_files"] > 6
    metrics = sidecar.get("/metrics")
    assert 'heartbeat_worker_coverage{group="default",worker="job",coverage="outside"} 1' in metrics
    assert "heartbeat_worker_memory_bytes{" in metrics and "heartbeat_worker_open_files{" in metrics
    assert sidecar.process.poll() is None
    # A probe that fails would have the job restarted.
    assert lab.cli("ping", sidecar.address).returncode == 0
    with grpc.insecure_channel(sidecar.address, [("grpc.enable_http_proxy", 0)]) as channel:
        checks = [
            HealthStub(channel).Check(HealthCheckRequest(service=s), timeout=30) for s in ("workers", "job")
        ]
    assert [check.status for check in checks] == [HealthCheckResponse.SERVING] * 2


@pytest.mark.slow
def test_a_server_of_another_language_that_takes_no_work_is_stalled_until_it_does(lab):
    source = """
        const fs = require("fs"), server = require("http").createServer((request, response) => {
            fs.writeFileSync("taken", "");
            while (!fs.existsSync("go")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
            response.end();
        }).listen(0, "127.0.0.1", () => fs.writeFileSync("port", `${server.address().port}`));
    """
    sidecar = run(lab, "--name", "api", "--", need("node"), "-e", source)
    port = until(lambda: (lab.folder / "port").read_text())
    until(lambda: "it waits for work" in sidecar.wait_for("api", "healthy")["reason"], sidecar.describe)
    with socket.create_connection(("127.0.0.1", int(port))) as first:
        first.sendall(b"GET / HTTP/1.0\r\n\r\n")
        until((lab.folder / "taken").exists)
    socket.create_connection(("127.0.0.1", int(port))).close()
    sidecar.wait_for("api", "stalled", saying=f"1 connection to port {port} not accepted")
    (lab.folder / "go").touch()
    sidecar.wait_for("api", "healthy")


def test_ranks_are_found_by_their_variables_and_the_holder_of_a_lock_is_the_culprit(lab):
    source = """
        if os.environ["RANK"] != "1":
            while not os.path.exists("taken"):
                time.sleep(0.05)
        lock = open("cache.lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        open("taken", "w").close()
        time.sleep(9999)  # here
    """
    command, line = script(lab, source)
    sidecar = run(lab, "--", *launch(lab, 3, command))
    group(sidecar, line, name="torch-head-1", culprits=["rank-1"])
    for name in "rank-0", "rank-2":
        sidecar.wait_for(name, "waiting", waiting_for=["rank-1"], coverage="outside")
    assert len(sidecar.workers()) == 4 and not sidecar.workers()["rank-1"]["actionable"]


def test_a_rank_that_begins_to_report_stays_the_same_worker(lab):
    source = """
        while not os.path.exists("go"):
            time.sleep(0.05)
        import heartbeat
        for _ in heartbeat.track(range(10**6)):
            time.sleep(0.05)
    """
    wrapped = ["sh", "-c", '"$@"; exit $?', "-", *script(lab, source)[0]]
    sidecar = run(lab, "--", *launch(lab, 2, wrapped))
    sidecar.wait_for("rank-1", "healthy", coverage="outside", rank=1)
    (lab.folder / "go").touch()
    for name in "rank-0", "rank-1":
        sidecar.wait_for(name, "healthy", coverage="calls", restarts=0)
    assert len(sidecar.workers()) == 3
    os.kill(sidecar.workers()["rank-1"]["pid"], signal.SIGKILL)
    sidecar.wait_for("rank-1", "crashed", restarts=0)


def test_a_command_whose_output_is_counted_answers_for_its_ranks(lab):
    command, _ = script(
        lab, "while not os.path.exists('hang'): print('step', flush=True); time.sleep(0.1)\ntime.sleep(999)"
    )
    options = "--name", "job", "--progress-regex", "step", "--stall-timeout", "2s"
    sidecar = run(lab, *options, "--", *launch(lab, 2, command))
    sidecar.wait_for("job", "healthy")
    (lab.folder / "hang").touch()
    sidecar.wait_for("job", "stalled", actionable=True)
    assert list(sidecar.workers()) == ["job"]


def test_a_long_lived_child_that_dies_has_a_row_until_the_next_takes_it(lab):
    source = """
        engine = subprocess.Popen(["sleep", "999"])
        while not os.path.exists("seen"):
            time.sleep(0.05)
        failing = ["sh", "-c", "sleep 2; kill -9 $$"]
        subprocess.run(failing)  # Its parent has seen this one end.
        open("engine", "w").write(str(engine.pid))
        while not os.path.exists("restart"):
            time.sleep(0.05)
        subprocess.run(["sleep", "999"])
    """
    sidecar = run(lab, "--name", "api", "--", *script(lab, source)[0])
    wait_until_seen(sidecar, "api")
    (lab.folder / "seen").touch()
    os.kill(int(until(lambda: (lab.folder / "engine").read_text())), signal.SIGKILL)
    assert "killed by SIGKILL" in sidecar.wait_for("api.sleep", "crashed", actionable=False)["reason"]
    assert sorted(sidecar.workers()) == ["api", "api.sleep"]
    (lab.folder / "restart").touch()
    sidecar.wait_for("api.sleep", "healthy", restarts=1)


@pytest.mark.slow
def test_a_parent_that_stands_still_after_its_childs_death_waits_for_that_child(lab):
    source = """
        items = multiprocessing.Queue()
        producer = multiprocessing.Process(target=time.sleep, args=(999,))
        producer.start()
        busy()
        while not os.path.exists("seen"):
            time.sleep(0.05)
        busy(2)
        os.kill(producer.pid, 9)
        while True:
            items.get()
    """
    sidecar = run(lab, "--name", "api", "--", *script(lab, source)[0])
    wait_until_seen(sidecar, "api")
    (lab.folder / "seen").touch()
    (child,) = sidecar.wait_for("api", "waiting")["waiting_for"]
    sidecar.wait_for(child, "crashed")


def test_an_orphan_of_the_command_is_watched_and_the_sidecars_own_helpers_are_not(lab):
    command, line = script(lab, HANGS["one lock twice"].source)
    sidecar = run(
        lab, "--name", "job", "--", "sh", "-c", 'sleep 0.1; ("$@" &); exec sleep 999', "-", *command
    )
    sidecar.wait_for("job", "stalled", location=line, open_files=6)


def test_a_recurring_job_that_outlasts_its_period_is_stalled(lab):
    sidecar = lab.daemon("run", "--name", "backup", "--expect-every", "1s", "--", "sleep", "999")
    assert "expected every 1 s" in sidecar.wait_for("backup", "stalled", actionable=False)["reason"]


TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    def fetch():
        if os.path.exists("hang") and dist.get_rank() == 1:
            time.sleep(9999)  # here
        return torch.randn(8, 8)
    for step in range(10**6):
        net(fetch()).sum().backward()
        time.sleep(0.02)
        if step == 200:
            open("steady", "w").close()
"""


@pytest.mark.slow
def test_torchrun_with_no_adapter(lab):
    need_module("torch")
    command, line = script(lab, TRAINING)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    sidecar = run(lab, "--", *torchrun, "--nproc-per-node", "2", command[1])
    until(lambda: (lab.folder / "steady").exists(), sidecar.describe, 120)
    assert "stalled" not in lab.cli("events", "--server", sidecar.address).stdout
    (lab.folder / "hang").touch()
    group(sidecar, line, culprits=["rank-1"])
    sidecar.wait_for("rank-0", "waiting", waiting_for=["rank-1"])


@pytest.mark.slow
def test_ranks_that_poll_for_a_file_wait_for_the_one_that_fetches_it(lab):
    source = """
        import heartbeat
        for step in heartbeat.track(range(100)):
            if step == 20 and os.environ["RANK"] == "0":
                time.sleep(9999)  # here
            while step == 20:
                time.sleep(0.05)
            time.sleep(0.02)
    """
    command, line = script(lab, source)
    sidecar = lab.daemon("run", "--", *launch(lab, 3, command))
    group(sidecar, line, culprits=["rank-0"])


@pytest.mark.slow
def test_a_hang_between_two_epochs_is_not_taken_for_the_end_of_the_training(lab):
    need_module("torch")
    source = """
        import torch
        net = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for epoch in range(9):
            for batch in torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=8):
                net(batch).sum().backward()
                optimizer.step()
        threading.Event().wait()  # here
    """
    command, line = script(lab, source)
    sidecar = run(lab, "--auto", "--name", "job", "--", *command)
    sidecar.wait_for("job", "stalled", 120, location=line, coverage="adapter", actionable=False)


@pytest.mark.slow
def test_a_worker_that_says_that_it_is_idle_is_believed(lab):
    source = "import heartbeat\nbusy()\nwith heartbeat.idle():\n    threading.Event().wait()"
    agent = lab.daemon("agent", program=lab.script(HASTY, "hasty.py"))
    lab.spawn(*script(lab, source)[0], env={"HEARTBEAT_NAME": "idle"})
    lab.spawn(
        *script(lab, source.replace("with heartbeat.idle():", "if heartbeat.init() or 1:"), "other")[0],
        env={"HEARTBEAT_NAME": "silent"},
    )
    agent.wait_for("silent", "stalled", actionable=False)
    assert agent.workers()["idle"]["state"] == "idle"
