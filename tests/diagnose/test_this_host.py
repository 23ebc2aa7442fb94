"""Real jobs that hung before `diagnose` was started."""

import importlib.util
import json
import re
import shlex
import socket
import subprocess
import sys
import time

import pytest

from tests.diagnose.hosts import Host, states
from tests.harness import HEARTBEAT, PATIENCE, ROOT, missing, need, need_module, until

DEADLOCK = """
    import pathlib, subprocess, sys
    child = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)
    pathlib.Path("hung").touch()
    child.wait()
"""
CALLS = """
    import os, pathlib, time, heartbeat
    rank = os.environ.get("RANK", "1")
    for step in range(99):
        with heartbeat.phase("data"):
            if step == 9 and rank == "1":
                pathlib.Path("hung").touch()
                time.sleep(999)
        with heartbeat.phase("sync"):
            time.sleep(999 if step == 9 else 0.01)
        heartbeat.beat(step=step)
"""
WITHOUT_PTRACE = "--bounding-set=-all --inh-caps=-all"


def script(lab, source, name):
    return shlex.join(lab.script(source, name))


def test_a_process_that_rests_is_well_and_one_that_is_gone_cannot_be_told(lab):
    host = Host(lab)
    pid = host.start("sleep 999")
    code, out = host.run(f"{HEARTBEAT} diagnose --for 1s {pid}")
    assert (code, out.splitlines()[0]) == (0, "WELL  1 worker on node1: all moves or rests")
    code, out = host.run(f"{HEARTBEAT} diagnose 99999")
    assert (code, out.splitlines()[0]) == (3, "CANNOT TELL  node1: there is no process 99999")


@pytest.mark.slow
def test_with_no_pid_it_finds_the_hung_job_and_leaves_nothing_behind(lab):
    host = Host(lab)
    pid = host.start(script(lab, DEADLOCK, "batch.py"))
    host.start("sleep 999")
    host.wait_for("hung")
    (home := lab.folder / "home").mkdir()
    places = " ".join(f"{name}={home}" for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"))
    host.start("(for _ in $(seq 99); do ss -Hlntux; sleep 0.3; done >ports)")
    code, out = host.run(f"{places} {HEARTBEAT} diagnose --json | cat | cat")
    found = json.loads(out)
    assert {"batch-node1": "stalled", "sleep-node1": "healthy"}.items() <= states(found).items()
    assert not [name for name in states(found) if name.startswith(("cat", "heartbeat"))]
    assert (found["verdict"], found["workers"][0]["location"]) == ("trouble", "batch.py:5")
    assert found["stacks"][0]["processes"][0]["pid"] == pid
    assert (list(home.iterdir()), (lab.folder / "ports").read_text()) == ([], "")

    code, out = host.run(f"{HEARTBEAT} diagnose --native {pid}")
    assert code == 1 and "pauses each process" in out and "Causes" in out
    assert "wait4" in out and "> <module> " in out
    assert "S (sleeping)" in host.run(f"cat /proc/{pid}/status")[1]


@pytest.mark.slow
def test_ranks_that_make_calls_are_judged_by_their_records_which_stay_as_they_were(lab):
    host = Host(lab)
    variables = f"WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 HEARTBEAT_GROUP=job HEARTBEAT_DIR={lab.folder}/records"
    pids = [host.start(f"RANK={rank} {variables} {script(lab, CALLS, 'train.py')}") for rank in range(3)]
    host.wait_for("hung")
    until(lambda: time.time() - (lab.folder / "hung").stat().st_mtime > 8)
    before = {path: path.read_bytes() for path in (lab.folder / "records").iterdir()}
    code, found = host.diagnose(pids[2])
    assert (code, states(found)) == (1, {"rank-1": "stalled", "rank-0": "waiting", "rank-2": "waiting"})
    assert [found["workers"][0][key] for key in ("phase", "step", "location")] == ["data", 8, "train.py:8"]
    assert {path: path.read_bytes() for path in (lab.folder / "records").iterdir()} == before


@pytest.mark.slow
def test_what_a_sidecar_knows_is_used_and_the_json_is_that_of_status(lab):
    host = Host(lab)
    pid = host.start(
        f"{HEARTBEAT} run --progress-regex go --stall-timeout 1s -- sh -c 'echo go; exec sleep 999'"
    )
    until(lambda: host.run(f"{HEARTBEAT} status")[0] == 1, host.log.read_text)
    status = json.loads(host.run(f"{HEARTBEAT} status --json")[1])
    for chosen in "", pid, status["workers"][0]["pid"]:
        code, found = host.diagnose(f"--for 1s {chosen}", before="XDG_RUNTIME_DIR=/nowhere")
        assert (code, states(found)) == (1, states(status))
    assert status.keys() <= found.keys()
    assert [found[part][0].keys() for part in ("workers", "groups")] == [
        status[part][0].keys() for part in ("workers", "groups")
    ]


@pytest.mark.slow
def test_without_the_right_to_trace_it_says_so_and_tells_what_it_can(lab):
    host, weak = Host(lab), f"{need('setpriv')} {WITHOUT_PTRACE}"
    pid = host.start(script(lab, DEADLOCK, "batch.py"))
    host.wait_for("hung")
    code, out = host.run(f"{weak} {HEARTBEAT} diagnose --for 2s {pid}")
    assert code == 3 and out.startswith("CANNOT TELL  batch-node1 on node1: not allowed to read")
    assert "run this with sudo" in out and "agent" not in out.replace(sys.prefix, "")
    host.run(f"kill -STOP {pid}")
    code, found = host.diagnose(f"--for 1s {pid}", before=weak)
    assert (code, states(found)) == (1, {"batch-node1": "frozen"})


@pytest.mark.slow
def test_native_frames_leave_a_stopped_process_stopped(lab):
    host = Host(lab)
    pid = host.start(script(lab, DEADLOCK, "batch.py"))
    host.wait_for("hung")
    host.run(f"kill -STOP {pid}")
    code, out = host.run(f"{HEARTBEAT} diagnose --for 1s --native {pid}")
    assert code == 1 and "is stopped, and cannot be paused" in out and "batch.py:5" in out
    assert "T (stopped)" in host.run(f"cat /proc/{pid}/status")[1]


@pytest.mark.slow
def test_the_readme_has_its_real_answer_for_the_example_job(lab):
    if importlib.util.find_spec("torch") is None:
        missing("the Python package torch")
    host = Host(lab)
    # The example itself shows no sign of having begun.
    source = (ROOT / "examples/unmodified/train.py").read_text()
    lab.script(source.replace("optimizer.step()", "optimizer.step(); open('began', 'w')"), "train.py")
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node=4 --local-addr=127.0.0.1"
    host.start(f"OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo {torchrun} train.py")
    host.wait_for("began")
    assert host.diagnose()[0] == 0
    (lab.folder / "hang").touch()
    code, out = host.run(f"{HEARTBEAT} diagnose")
    shown = re.search(r"^\$ heartbeat diagnose\n(.*?)^\.\.\.", (ROOT / "README.md").read_text(), re.M | re.S)[
        1
    ]
    assert code == 1 and re.match(
        re.sub(r"train\\-\w+|(at\\ least\\ )?\d\\\.\d", ".+", re.escape(shown)), out
    ), out


@pytest.mark.slow
def test_with_no_length_given_it_watches_until_a_doubt_is_decided(lab):
    with socket.create_server(("127.0.0.1", 0)) as server:
        asks = f"urllib.request.urlopen('http://127.0.0.1:{server.getsockname()[1]}')"
        job = lab.spawn(*lab.script(f"import time, urllib.request\n{asks}\ntime.sleep(999)"))
        with server.accept()[0] as caller:
            caller.recv(4096)
            asked = lab.spawn(HEARTBEAT, "diagnose", job.pid, stderr=subprocess.PIPE, text=True)
            assert "watching for up to 65 s more" in asked.stderr.readline()
            caller.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            assert asked.wait(PATIENCE) == 0


SPAWNED = """
import os, time, torch.distributed as dist, torch.multiprocessing as mp

def train(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
    dist.barrier()
    open(f"joined{rank}", "w").close()
    while rank == 1 and not os.path.exists("shard"):
        time.sleep(0.2)
    dist.barrier()

mp.start_processes(train, nprocs=3, start_method="fork")
"""


@pytest.mark.slow
def test_ranks_that_have_no_variables_are_numbered_as_they_were_started(lab):
    need_module("torch")
    host = Host(lab)
    pid = host.start(f"GLOO_SOCKET_IFNAME=lo {' '.join(map(str, lab.script(SPAWNED, 'train.py')))}")
    host.wait_for("joined0", "joined1", "joined2")
    code, found = host.diagnose(pid)
    assert (code, found["groups"][0]["culprits"]) == (1, ["rank-1"])
    assert re.search(r"train.py:(8|9|10)\b", found["groups"][0]["summary"])
