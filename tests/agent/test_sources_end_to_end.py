"""Each way to watch an unchanged program, through the real commands."""

import itertools
import math
import signal
import socket
import subprocess

from tests.agent.event_files import append, scalar, session
from tests.harness import HEARTBEAT, PATIENCE, need, until


def tell(daemon, line):
    daemon.process.stdin.write(f"{line}\n".encode())
    daemon.process.stdin.flush()


def keep_doing(action, daemon, name, state):
    """With a short deadline, one beat could be over before anyone has looked."""

    def reached():
        action()
        worker = daemon.workers().get(name, {})
        return worker.get("state") == state and worker

    return until(reached, daemon.describe)


def test_a_log_folder(lab):
    logs = lab.folder / "logs"
    first, second = (logs / f"a/train/events.out.tfevents.{number}.node" for number in (1, 2))
    append(logs / "old/events.out.tfevents.1.node", scalar(500, math.nan, ago=90_000))
    agent = lab.daemon("agent", "--logdir", "logs", "--stall-timeout", "2s")
    agent.wait_for("old", "finished", step=500, flags=[])
    assert lab.cli("status", "--server", agent.address).returncode == 0

    steps = itertools.count(100)
    keep_doing(lambda: append(first, scalar(next(steps))), agent, "a/train", "healthy")
    until(lambda: append(first, scalar(next(steps))) or agent.workers()["a/train"]["steps_per_second"] > 0)
    append(first, scalar(last := next(steps), math.nan))
    agent.wait_for("a/train", "stalled", step=last, flags=["nonfinite"])

    append(second, scalar(50), session("CHECKPOINT", 50))
    until(lambda: agent.workers()["a/train"]["step"] == 50, agent.describe)
    append(second, session("STOP"))
    agent.wait_for("a/train", "finished", restarts=1, step=50, checkpoint_step=50)
    assert set(agent.workers()) == {"old", "a/train"}


def test_a_running_process_and_its_file(lab):
    job = lab.spawn("sleep", "600")
    agent = lab.daemon("agent", "--pid", job.pid, "--watch-file", "checkpoints", "--stall-timeout", "1s")
    [name] = until(agent.workers)
    agent.wait_for(name, "starting", pid=job.pid)
    numbers = itertools.count()
    keep_doing(lambda: append(lab.folder / f"checkpoints/{next(numbers)}"), agent, name, "healthy")
    agent.wait_for(name, "stalled")
    assert "is not Python" in lab.cli("stacks", name, "--server", agent.address).stdout
    job.send_signal(signal.SIGSTOP)
    agent.wait_for(name, "frozen")
    job.kill()
    agent.wait_for(name, "crashed", reason="killed by SIGKILL")


def test_notify_messages_and_beat_beneath_a_service_manager(lab):
    notify, path = need("systemd-notify") + " --no-block", lab.env["XDG_RUNTIME_DIR"] + "/manager"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path)
        manager.settimeout(PATIENCE)
        env = {"NOTIFY_SOCKET": path, "WATCHDOG_PID": "1"}
        run = lab.daemon(
            "run", "--name", "job", "--stall-timeout", "1s", "sh", stdin=subprocess.PIPE, env=env
        )

        def send(*assignments):
            tell(run, " ".join([notify, *assignments]))
            while assignments[-1].encode() not in manager.recv(4096):
                pass

        tell(run, 'test -z "$WATCHDOG_PID" -a "$WATCHDOG_USEC" = 1000000 || exit 9')
        send("READY=1", "STATUS=warm")
        run.wait_for("job", "healthy", saying="; warm")
        tell(run, f"{HEARTBEAT} beat --step 41")
        run.wait_for("job", "stalled", step=41)
        send("EXTEND_TIMEOUT_USEC=600000000")
        run.wait_for("job", "healthy", phase="extended")
        send("WATCHDOG=trigger")
        run.wait_for("job", "unhealthy")
        send("WATCHDOG=1", "STOPPING=1")
        run.wait_for("job", "draining")
    tell(run, "exit 0")
    assert run.process.wait(PATIENCE) == 0


def test_output(lab):
    script = lab.script(r"""
        import sys
        for step, _ in enumerate(sys.stdin, 1):
            print(f"\r{step}/100 [", end="")
        sys.stdout.buffer.write(bytes(range(256)) * 1000)
        sys.exit(3)
        """)
    options = "--name", "job", "--progress-regex", r"(\d+)/100", "--stall-timeout", "1s"
    run = lab.daemon("run", *options, *script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    run.wait_for("job", "starting")
    lines = []
    keep_doing(lambda: lines.append(tell(run, "")), run, "job", "healthy")
    run.wait_for("job", "stalled", step=len(lines))
    out, _ = run.process.communicate(timeout=PATIENCE)
    bars = "".join(f"\r{step + 1}/100 [" for step in range(len(lines)))
    assert out == bars.encode() + bytes(range(256)) * 1000
    assert run.process.returncode == 3
