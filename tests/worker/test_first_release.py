"""Workers and agents of the first release, taken from the repository's history, beside today's."""

import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.agent.jobs import actions
from tests.client.jobs import OBEDIENT
from tests.harness import PATIENCE, ROOT, until

FIRST_RELEASE = "3ddbe2b"
CALLS = """
    heartbeat.init("app"); heartbeat.beat(step=3, loss=0.5); heartbeat.checkpoint("3.pt")
    heartbeat.phase("save", timeout=60).__enter__()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python imports the first release."""
    try:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "heartbeat"], cwd=ROOT)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this copy lacks the repository's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar.extractfile(member).read())
    return {"PYTHONPATH": str(folder)}


def test_we_read_its_record(stage, released):
    worker = stage.puppet(CALLS, released)
    assert [path.stat().st_size for path in stage.folder.iterdir()] == [73728]
    seen = stage.one()
    assert (seen.step, seen.failure, seen.checkpoint.path, seen.attributes) == (3, "", "3.pt", {})
    assert [(a.phase, a.timeout, a.task) for a in seen.activities] == [("save", 60, "")]
    worker.send("sys.exit(3)")
    worker.process.wait()
    assert stage.ending().detail == "exit code 3"


def test_it_reads_our_record(stage, released):
    worker = stage.puppet(CALLS)
    worker.run("""
        reporter = heartbeat.worker.reporter.current()
        reporter.record.set_attribute("device", "cpu"); reporter.record.set_section(b"x" * 16000)
        reporter.enter("upload", None, "id-1")
    """)
    agent = stage.puppet(env=released)
    said = agent.run("""
        from pathlib import Path
        from heartbeat.agent.sources.record import RecordSource
        source = RecordSource(Path(os.environ["HEARTBEAT_DIR"]))
        (seen,) = source.poll(time.monotonic())
        print(seen.name, seen.step, seen.numbers, repr(seen.failure), [(a.phase, a.timeout) for a in seen.activities])
    """)
    assert said == "app 3 {'loss': 0.5} '' [('upload', 60.0)]"
    worker.send("sys.exit(3)")
    worker.process.wait()
    assert agent.run("print(source.poll(time.monotonic())[0].ending.detail)") == "exit code 3"


def test_it_sees_no_failure_when_our_record_is_removed_and_made_again(stage, released):
    worker = stage.puppet("heartbeat.worker.record.writer._RETRY_SECONDS = 0; heartbeat.beat()")
    agent = stage.puppet(env=released)
    agent.run("""
        from pathlib import Path
        from heartbeat.agent.sources.record import RecordSource
        source = RecordSource(Path(os.environ["HEARTBEAT_DIR"]))
        look = lambda: print([(seen.step, seen.ending and seen.ending.clean) for seen in source.poll(time.monotonic())])
        look()
    """)
    shutil.rmtree(stage.folder)
    worker.run("heartbeat.beat(); heartbeat.beat()")
    assert agent.run("look()") == "[(2, True), (3, None)]"


@pytest.mark.slow
@pytest.mark.parametrize("old", ["agent", "monitor"])
def test_its_daemons_workers_and_commands_work_with_ours(lab, released, old):
    def daemon(role, *arguments):
        env = released if role == old else {}
        return lab.daemon(role, *arguments, program=[sys.executable, "-m", "heartbeat"], env=env)

    def ask(*arguments):
        """As a user of the release that the monitor is not."""
        line = sys.executable, "-m", "heartbeat", *arguments, "--server", monitor.address
        process = lab.spawn(
            *line, env={} if old == "monitor" else released, stdout=subprocess.PIPE, text=True
        )
        return process.communicate(timeout=PATIENCE)[0], process.returncode

    agent = daemon("agent")
    monitor = daemon("monitor", agent.address, "--interval", "200ms", "--shutdown-timeout", "10m")
    job, names = lab.script(OBEDIENT), {"theirs": released, "ours": {}}
    workers = [lab.spawn(*job, env={"HEARTBEAT_NAME": name} | env) for name, env in names.items()]
    for name in names:
        monitor.wait_for(name, "healthy")
        (lab.folder / f"hang-{name}").touch()
        monitor.wait_for(name, "stalled", phase="load")
        out, code = ask("status")
        assert code == 1 and "STALLED" in out
        assert "stuck_here" in ask("stacks", name)[0]
        assert ask("hold", name)[1] == 0 and "held" in agent.wait_for(name, "healthy")["flags"]
        (lab.folder / f"hang-{name}").unlink()
    assert ask("shutdown", "--group", "default", "--wait")[1] == 0
    assert [worker.wait(PATIENCE) for worker in workers] == [0, 0]
    assert all(
        monitor.wait_for(name, "finished") and (lab.folder / f"saved-{name}").exists() for name in names
    )
    monitor.process.terminate()
    until(lambda: any("has disarmed" in action for action in actions(agent)), agent.describe)
    assert "Traceback" not in agent.log.read_text() + monitor.log.read_text()
