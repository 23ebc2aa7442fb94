"""Deaths are seen at once, and in their order, whether or not Python has `os.pidfd_open`."""

import os
import signal
import subprocess
import sysconfig

import pytest

from heartbeat.agent import process_state
from heartbeat.system.files import is_ready
from tests.harness import PATIENCE, ROOT, missing, need_python, until

# As torchrun does, it reaps a rank that dies and then ends the others. The test says when.
LAUNCHER = """
    import os, subprocess, sys, time

    work = "import time, heartbeat\\nwhile True: heartbeat.beat(); time.sleep(0.05)"
    ranks = [
        subprocess.Popen([sys.executable, "-c", work], env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "3"})
        for rank in range(3)
    ]
    os.wait()
    while not os.path.exists("seen"):
        time.sleep(0.01)
    for rank in ranks:
        rank.terminate()
        rank.wait()
    sys.exit(1)
"""


def test_a_python_without_pidfd_open_still_gets_a_pidfd(lab, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    process = lab.spawn("sleep", "300")
    pidfd = process_state.open_pidfd(process.pid)
    try:
        assert not os.get_inheritable(pidfd) and not is_ready(pidfd)
        process.kill()
        until(lambda: is_ready(pidfd))
        assert process_state.returncode_of(process.pid, pidfd) == -9
    finally:
        os.close(pidfd)
    assert process_state.open_pidfd(2**31 - 1) is None


def test_the_first_rank_to_die_is_named_although_its_launcher_reaps_it_at_once(lab):
    monitor = lab.daemon("monitor", "--accept")
    run = lab.daemon("run", "--group", "job", "--report-to", monitor.address, "--", *lab.script(LAUNCHER))
    pids = [monitor.wait_for(f"rank-{rank}", "healthy")["pid"] for rank in range(3)]
    os.kill(pids[2], signal.SIGKILL)
    run.wait_for("rank-2", "crashed")
    (lab.folder / "seen").touch()
    assert run.process.wait(PATIENCE) == 1
    until(lambda: {worker["state"] for worker in monitor.workers().values()} == {"crashed"}, monitor.describe)
    until(lambda: monitor.status()["groups"][0]["culprits"] == ["rank-2"], monitor.describe)


@pytest.mark.slow
def test_crashes_are_seen_on_a_real_python_that_lacks_it(lab):
    """conda-forge builds against an old C library. Our version of it can borrow the packages that we have."""
    python = need_python(sysconfig.get_python_version())
    if not subprocess.run([python, "-c", "from os import pidfd_open"], capture_output=True).returncode:
        missing(f"conda-forge's Python {sysconfig.get_python_version()}")
    subprocess.run([python, "-m", "venv", "--without-pip", home := lab.folder / "venv"], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    (home / "bin/heartbeat").write_text(f"#!{home}/bin/python\nfrom heartbeat.cli.main import main\nmain()\n")
    (home / "bin/heartbeat").chmod(0o755)
    tests = "tests/agent/test_pidfd.py", "tests/agent/test_process_source.py", "tests/worker/test_endings.py"
    options = "-q", "-m", "not slow", "-p", "no:cacheprovider", f"--basetemp={lab.folder}/t"
    line = home / "bin/python", "-m", "pytest", *options, *tests
    process = lab.spawn(*line, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    said = process.communicate()[0]
    assert process.returncode == 0, said
