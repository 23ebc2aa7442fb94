"""`heartbeat run` changes nothing for the command, nor for whoever started it."""

import contextlib
import os
import pty
import select
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.agent.jobs import ANY_PORTS, piped, run_line, written
from tests.harness import HEARTBEAT, PATIENCE, Daemon, free_port, missing, need, until

# Writes down each signal that it gets. Blocked signals are taken one by one, so none is lost in a handler.
COUNTER = """
    import os, signal
    taken = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH, signal.SIGRTMIN}
    signal.pthread_sigmask(signal.SIG_BLOCK, taken)
    with open("signals", "w", buffering=1) as log:
        print(os.getpid(), file=log)
        while True:
            print(signal.Signals(signal.sigwait(taken)).name, file=log)
"""


def logged(lab):
    return written(lab.folder / "signals").split()


def settle(lab, sidecar):
    """The signals so far, once a last one has shown that none is still on its way."""
    before = logged(lab).count("SIGRTMIN")
    os.kill(sidecar, signal.SIGRTMIN)
    until(lambda: logged(lab).count("SIGRTMIN") > before, "the marker")
    return [name for name in logged(lab)[1:] if name != "SIGRTMIN"]


def test_the_command_inherits_what_it_would_without_us(lab):
    probe = 'cat; grep -E "^Sig(Blk|Ign)" /proc/self/status; ulimit -Sn; ls /proc/self/fd; env; echo far >&7; exit 42'
    (lab.folder / "probe").write_text(probe)  # With no #! line.
    (lab.folder / "probe").chmod(0o755)
    setup = "trap '' HUP; ulimit -Sn 333; exec 7>>far; exec env -u LANG -u LC_ALL -u LC_CTYPE \"$@\""

    def outcome(*wrapper, **env):
        process = piped(lab, need("bash"), "-c", setup, "-", *wrapper, "./probe", env=env)
        out, err = process.communicate("typed\n", PATIENCE)
        lines = {line for line in out.splitlines() if not line.startswith(("_=", "SHLVL="))}
        # glibc's posix_spawn leaves its own two signals, above 31, ignored.
        return (
            process.returncode,
            err,
            {line[:7] + line[-7:] if line[:3] == "Sig" else line for line in lines},
        )

    *plain, expected = outcome()
    *wrapped, lines = outcome(*run_line("--"), HEARTBEAT_LISTEN="127.0.0.1:0")
    assert plain == wrapped == [42, ""]
    assert {"typed", "333", "7"} <= expected <= lines
    added = dict(line.partition("=")[::2] for line in lines - expected)
    assert set(added) == {"HEARTBEAT_DIR", "HEARTBEAT_URL", "NOTIFY_SOCKET", "WATCHDOG_USEC"}
    assert not Path(added["HEARTBEAT_DIR"]).exists()
    assert (lab.folder / "far").read_text() == "far\nfar\n"


def test_each_signal_arrives_once_and_death_by_signal_passes_through(lab):
    sidecar = piped(lab, *run_line("--", *lab.script(COUNTER)))
    command = int(until(lambda: logged(lab))[0])
    sent = []
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGWINCH, signal.SIGTERM):
        for send in (os.kill, os.killpg):
            send(sidecar.pid, number)
            sent.append(number.name)
            assert settle(lab, sidecar.pid) == sent
    os.kill(command, signal.SIGUSR2)
    assert sidecar.communicate(timeout=PATIENCE) == ("", "")
    assert sidecar.returncode == -signal.SIGUSR2


def test_a_terminal_interrupts_once_suspends_and_resumes(lab):
    master, slave = pty.openpty()
    shell = [need("setsid"), "--ctty", need("bash"), "--norc", "--noediting", "-i"]
    lab.spawn(*shell, stdin=slave, stdout=slave, stderr=slave, start_new_session=False, env={"HISTFILE": ""})
    os.close(slave)
    screen = bytearray()

    def shows(text):
        while select.select([master], [], [], 0)[0]:
            screen.extend(os.read(master, 4096))
        return text in screen

    with contextlib.closing(open(master, "wb", buffering=0)) as keyboard:
        reader = 'print("read", input().upper(), flush=True)\n    taken ='
        keyboard.write(shlex.join(run_line("--", *lab.script(COUNTER.replace("taken =", reader)))).encode())
        keyboard.write(b"\nhello\n")
        until(lambda: shows(b"read HELLO"), lambda: screen)
        command = psutil.Process(int(until(lambda: logged(lab))[0]))
        sidecar = command.parent()
        keyboard.write(b"\x03")
        until(lambda: "SIGINT" in logged(lab))
        assert settle(lab, sidecar.pid) == ["SIGINT"]

        keyboard.write(b"\x1a")
        until(lambda: shows(b"Stopped"), lambda: screen)
        assert command.status() == sidecar.status() == psutil.STATUS_STOPPED
        keyboard.write(b"fg; echo code-$?\n")
        until(lambda: command.status() != psutil.STATUS_STOPPED)
        assert settle(lab, sidecar.pid) == ["SIGINT"]
        command.kill()
        until(lambda: shows(b"code-137"), lambda: screen)


def test_as_pid_1_it_reaps_orphans_and_passes_signals_on(lab):
    unshare = [
        need("unshare"),
        "--user",
        "--map-root-user",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        missing("the right to make a pid namespace")
    job = """
        (sh -c 'echo $$ > orphan' &)
        until [ -s orphan ] && [ ! -e /proc/$(cat orphan) ]; do sleep 0.05; done
        echo reaped by $PPID; exec sleep 600
    """
    outer = piped(lab, *unshare, *run_line("--", "sh", "-c", job))
    assert outer.stdout.readline() == "reaped by 1\n"
    psutil.Process(outer.pid).children()[0].terminate()
    assert outer.wait(PATIENCE) == 128 + signal.SIGTERM


def test_killing_the_sidecar_leaves_the_command_and_nothing_else(lab):
    sidecar = piped(lab, *run_line("--", "sh", "-c", "echo $$; read line; echo $line"))
    command = int(sidecar.stdout.readline())
    helpers = until(lambda: [p for p in psutil.Process(sidecar.pid).children() if p.pid != command])
    sidecar.kill()
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in helpers))
    assert sidecar.communicate("still here\n", PATIENCE)[0] == "still here\n"


@pytest.mark.parametrize(
    "fault",
    [
        "heartbeat.daemon.daemon.Daemon.start = fail",
        "heartbeat.core.progress.table.WorkerTable.update = heartbeat.agent.folders.make_private = full",
    ],
)
def test_a_fault_in_monitoring_never_stops_the_command(lab, fault):
    broken = f"""
        import heartbeat.daemon.daemon, heartbeat.core.progress.table, heartbeat.agent.folders, heartbeat.cli.main
        def fail(*_): raise RuntimeError("injected")
        def full(*_): raise OSError(28, "injected")
        {fault}
        heartbeat.cli.main.main()
    """
    job = ["sh", "-c", "echo ran; exit 5"]
    sidecar = piped(lab, *lab.script(broken), *run_line("--state-dir", "/proc/none", "--", *job)[1:])
    out, err = sidecar.communicate(timeout=PATIENCE)
    assert (sidecar.returncode, out) == (5, "ran\n")
    assert "injected" in err


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-program"], 127, "not found"),
        (["--", "./job.py"], 126, "not executable"),
        (["--plateau", "loss", "--", "touch", "ran"], 2, "loss:500"),
        (["--preempt-signal", "KILL", "--", "touch", "ran"], 2, "--preempt-signal"),
        (["--listen", "TAKEN", "--", "touch", "ran"], 2, "--listen"),
    ],
)
def test_bad_input_is_one_line_before_anything_starts(lab, arguments, code, words):
    lab.script("")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = lab.cli("run", *ANY_PORTS, *(address if word == "TAKEN" else word for word in arguments))
    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert words in result.stderr and not (lab.folder / "ran").exists()


def test_around_each_rank_it_takes_that_ranks_ports_and_name(lab):
    port, http, log = free_port(), free_port(), lab.folder / "log"
    log.touch()
    ports = ["--listen", f"127.0.0.1:{port - 3}", "--http", f"127.0.0.1:{http - 3}"]
    job = [sys.executable, "-c", "import time; print('step 12'); time.sleep(600)"]
    env = {"SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_JOB_ID": "77"}
    sidecar = piped(lab, HEARTBEAT, "run", *ports, "--progress-regex", r"step (\d+)", "--", *job, env=env)
    daemon = Daemon(sidecar, f"127.0.0.1:{port}", f"127.0.0.1:{http}", log, None)
    daemon.wait_for("rank-11", "healthy", group="slurm-77", agent=daemon.address, step=12)
    assert sidecar.stdout.readline() == "step 12\n"
