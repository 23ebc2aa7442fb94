"""A record that is removed or cannot be made is our blindness, and not the worker's silence."""

import asyncio
import shutil
import threading
import time

import pytest

from heartbeat.agent.sources.record.source import RecordSource
from tests.harness import PATIENCE, free_port, until

HASTY = "heartbeat.worker.record.writer._RETRY_SECONDS = 0; heartbeat.init('app')"


def test_a_removed_record_is_made_again_and_is_the_same_worker(stage):
    worker = stage.puppet(HASTY + "; heartbeat.phase('open').__enter__(); heartbeat.beat(step=1)")
    first = stage.one()
    for step in (2, 3):
        shutil.rmtree(stage.folder)
        worker.run(f"heartbeat.beat(); heartbeat.beat(step={step})")
        seen = stage.one()
        assert (seen.incarnation, seen.step, seen.ending, seen.blind) == (first.incarnation, step, None, "")
    stage.source.request_stop(first.incarnation)
    assert (worker.run("print(heartbeat.should_stop())"), stage.phases()) == ("True", ["open"])
    stage.source.close()
    stage.source = RecordSource(stage.folder)
    assert stage.one().incarnation == first.incarnation
    worker.send("sys.exit(3)")
    assert stage.ending().detail == "exit code 3"


def test_while_the_copy_is_gone_too_the_agent_says_that_it_cannot_see(stage):
    worker = stage.puppet(HASTY)
    stage.one()
    shutil.rmtree(stage.folder)
    worker.run("heartbeat.beat()")
    shutil.rmtree(stage.folder)
    assert "record was removed" in stage.one().blind and stage.one().ending is None
    worker.run("heartbeat.beat()")
    assert (stage.one().blind, stage.one().step) == ("", 2)


def test_moving_closes_no_file_of_a_job_that_has_reused_our_descriptors(stage):
    worker = stage.puppet(HASTY + "; os.closerange(3, 64); files = [open(f'f{n}', 'w') for n in range(4)]")
    shutil.rmtree(stage.folder)
    assert worker.run("heartbeat.beat(); [(file.write('x'), file.close()) for file in files]") == ""
    assert stage.one().step == 1


def test_a_new_agent_finds_the_removed_record_of_a_worker_that_makes_no_call(stage):
    worker = stage.puppet("heartbeat.init('app'); heartbeat.idle().__enter__()")
    shutil.rmtree(stage.folder)
    stage.source = RecordSource(stage.folder, older=True)

    async def look():
        woken = threading.Event()
        stage.source.start(woken.set)
        assert woken.wait(PATIENCE)
        return stage.one()

    seen = asyncio.run(look())
    assert (seen.name, seen.pid, seen.ending) == ("app", worker.pid, None)


def test_an_agent_takes_its_cleaned_folder_again_and_so_does_the_next(stage):
    lab, address = stage.lab, f"127.0.0.1:{free_port()}"
    agent = lab.daemon("agent", address=address)
    stage.puppet("heartbeat.init('app'); heartbeat.idle().__enter__()")
    agent.wait_for("app", "idle")
    shutil.rmtree(stage.folder)
    until((stage.folder / ".agent.lock").exists)
    agent.process.terminate()
    agent.process.wait()
    lab.daemon("agent", address=address).wait_for("app", "idle")


@pytest.mark.slow
def test_a_restarted_command_that_cannot_make_its_record_is_not_ended(lab):
    job = lab.script("""
        import os, resource, sys, time, heartbeat
        if not os.path.exists("started"):
            open("started", "w").close(); heartbeat.beat(); time.sleep(1); sys.exit(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        while True:
            heartbeat.beat(); time.sleep(0.1)
    """)
    options = "--name", "app", "--restart", "on-failure", "--on-stall", "kill", "--startup-timeout", "4s"
    run = lab.daemon("run", *options, "--", *job)
    worker = until(
        lambda: "cannot be seen" in (w := run.workers().get("app", {})).get("reason", "") and w, run.describe
    )
    assert (worker["state"], worker["restarts"]) == ("healthy", 1) and "File too large" in worker["reason"]
    time.sleep(5)  # Past the start-up timeout, at which nothing is to happen.
    assert run.workers()["app"]["pid"] == worker["pid"] and run.process.poll() is None


def test_a_folder_in_which_no_record_can_be_made_is_told_of(stage):
    stage.folder.mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o size=8k none "$HEARTBEAT_DIR" && exec "$@"', "sh"]
    code = """
        from pathlib import Path
        from heartbeat.agent.sources.record.source import RecordSource
        (seen,) = RecordSource(Path(os.environ["HEARTBEAT_DIR"]), owned=True).poll(0)
        print(seen.of_command, seen.blind)
    """
    agent = stage.puppet(code, before=[*stage.unshare("--mount"), *mount])
    assert agent.output.endswith(f"True no record can be made in {stage.folder}: its disk is full")
