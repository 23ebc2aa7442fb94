"""Workers and agents of the first release, taken from the repository's history, beside today's."""

import io
import shutil
import subprocess
import tarfile

import pytest

from tests.harness import ROOT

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
