"""How a drain reaches a command that does not read `should_stop()`, and what happens when it does not end."""

import os
import signal

import pytest

from heartbeat.agent.supervise.termination import STEP, Stage, Termination
from tests.agent.jobs import actions, alive, piped, run_line, written
from tests.harness import PATIENCE, until

# As Celery and gunicorn do, it answers a signal by letting its child finish. The child dies of any signal.
MASTER = """
    import os, pathlib, signal, time

    def note(number, _):
        print(signal.Signals(number).name, file=open("got", "a"), flush=True)
        pathlib.Path("finish").touch()

    if not os.fork():
        pathlib.Path("child").touch()
        while not os.path.exists("finish"):
            time.sleep(0.02)
        time.sleep(0.5)
        pathlib.Path("task").write_text("done")
        os._exit(0)
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, note)
    pathlib.Path("ready").touch()
    os.wait()
"""


class Tree:
    """Processes by their parents. None ends unless the test removes it."""

    def __init__(self, parents):
        self.parents, self.sent = parents, []

    def living(self, spared):
        return set(self.parents)

    def topmost(self):
        return {pid for pid, parent in self.parents.items() if parent not in self.parents}

    def send(self, pids, number):
        if number != signal.SIGCONT:
            self.sent += [(pid, number) for pid in sorted(pids)]

    def describe(self, pids):
        return str(sorted(pids))


def test_parents_are_signalled_before_their_children_and_each_only_once():
    tree, said = Tree({1: 0, 2: 1, 3: 2}), []
    termination = Termination(tree, lambda stage, text: said.append(text))

    def sent_at(now):
        tree.sent = []
        termination.look()
        termination.advance(now, "late")
        return tree.sent

    assert sent_at(0) == [(1, signal.SIGTERM)]
    assert sent_at(1) == []
    del tree.parents[1]
    assert sent_at(2) == [(2, signal.SIGTERM)]
    assert sent_at(STEP) == [(3, signal.SIGTERM)]
    assert sent_at(2 * STEP - 0.1) == []
    assert sent_at(2 * STEP) == [(2, signal.SIGKILL), (3, signal.SIGKILL)]
    del tree.parents[2]
    sent_at(3 * STEP)
    assert termination.stage is Stage.UNKILLABLE
    assert said[-2:] == ["still running after 10 s: sending SIGKILL", "SIGKILL has not ended [3]"]


@pytest.mark.parametrize(
    ("options", "wrapper", "to_group", "got"),
    [
        (["--grace", "5m", "--stop-signal", "QUIT"], [], False, "SIGQUIT\n"),
        (["--grace", "5m", "--stop-signal", "TERM"], ["sh", "-c", '"$@"; true', "-"], False, "SIGTERM\n"),
        (["--grace", "100ms"], [], False, "SIGTERM\n"),
        (["--grace", "5m", "--stop-signal", "TERM"], [], True, "SIGTERM\n"),
    ],
    ids=["stop signal", "beneath a wrapper", "after the grace", "already sent to the group"],
)
def test_a_master_is_signalled_once_and_its_child_finishes_its_task(lab, options, wrapper, to_group, got):
    source = MASTER.replace('pathlib.Path("child")', 'os.setsid(); pathlib.Path("child")')
    sidecar = piped(lab, *run_line(*options, "--", *wrapper, *lab.script(source)))
    until(lambda: all((lab.folder / name).exists() for name in ("ready", "child")))
    (os.killpg if to_group else os.kill)(sidecar.pid, signal.SIGTERM)
    assert sidecar.wait(PATIENCE) == (-signal.SIGTERM if wrapper else 0)
    assert (written(lab.folder / "got"), written(lab.folder / "task")) == (got, "done")


def test_a_drain_that_had_to_use_force_says_so(lab):
    sidecar = lab.daemon("run", "--name", "job", "--grace", "100ms", "--", "sleep", "600")
    monitor = lab.daemon("monitor", sidecar.address)
    monitor.wait_for("job", "healthy")
    sidecar.process.terminate()
    assert (
        "did not stop within the grace, and was sent SIGTERM" in monitor.wait_for("job", "finished")["reason"]
    )
    assert "the grace is over" in sidecar.log.read_text()


def test_no_restart_while_a_process_of_the_last_start_cannot_be_killed(lab):
    deaf_to_signals = """
        import psutil, heartbeat.cli.main
        from heartbeat.agent.supervise import supervisor, termination

        psutil.Process.send_signal = lambda *_: None
        supervisor.STEP = termination.STEP = 0.2
        heartbeat.cli.main.main()
    """
    job = "echo >> starts; [ -e left ] && exec sleep 600; sleep 600 & echo $! > left; exit 3"
    options = ["--name", "job", "--restart", "on-failure", "--", "sh", "-c", job]
    sidecar = lab.daemon("run", *options, program=lab.script(deaf_to_signals))
    reason = sidecar.wait_for("job.leftover", "unhealthy")["reason"]
    left = int(written(lab.folder / "left"))
    assert reason == f"the restart waits: SIGKILL has not ended pid {left} (sleep, sleeping)"
    assert reason in actions(sidecar) and written(lab.folder / "starts") == "\n"

    os.kill(left, signal.SIGKILL)
    sidecar.wait_for("job", "healthy", restarts=1)
    assert not alive(left)
