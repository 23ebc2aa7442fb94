import asyncio
import os
import signal
import time

import pytest

from heartbeat.agent import process_state
from tests.harness import until

SILENT = "died without a word: killed by a signal, or os._exit"
SURVIVED = "import code; code.InteractiveInterpreter().runsource('1 / 0'); sys.exit()"

# The code, how the kernel's status tells it, and how the record alone does.
ENDINGS = [
    ("sys.exit()", "exit code 0", "exit code 0"),
    ("raise SystemExit(3)", "exit code 3", "exit code 3"),
    ("sys.exit('no input')", "exit code 1", "exit code 1"),
    ("raise ValueError('bad shape')", "ValueError: bad shape", "ValueError: bad shape"),
    (SURVIVED, "exit code 0", "exit code 0"),
    ("os._exit(0)", "exit code 0", SILENT),
    ("os._exit(4)", "exit code 4", SILENT),
    ("os.kill(os.getpid(), 9)", "killed by SIGKILL", SILENT),
]


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize(("code", "by_kernel", "by_record"), ENDINGS)
def test_how_it_ended(stage, watched, code, by_kernel, by_record):
    worker = stage.puppet("heartbeat.beat(step=5)")
    if watched:
        assert stage.one().ending is None
    worker.send(code)
    if not watched:
        worker.process.wait()
    ending, detail = stage.ending(), by_kernel if watched else by_record
    assert (ending.detail, ending.clean) == (detail, detail == "exit code 0")
    assert (ending.raised, ending.signal) == ("Error" in detail, 9 * ("SIGKILL" in detail))
    assert stage.one().step == 5
    stage.source.forget(stage.one().incarnation)
    assert (stage.all(), os.listdir(stage.folder)) == ({}, [])


def test_a_worker_that_hangs_on_its_way_out_tells_why_it_left(stage):
    worker = stage.puppet(
        "import atexit; atexit.register(lambda: print('done', flush=True) or time.sleep(600))"
    )
    worker.run("heartbeat.beat(); raise MemoryError")
    (seen,) = stage.source.poll(time.monotonic() + 10)
    assert (seen.stopping, seen.failure, seen.ending) == (
        True,
        "its main thread died of MemoryError at <string>:1",
        None,
    )


def test_a_status_that_the_sidecar_reaped_is_taken(stage):
    worker = stage.puppet("heartbeat.beat()")
    worker.process.terminate()
    stage.source.note_exit(worker.pid, worker.process.wait())
    assert stage.ending().detail == "killed by SIGTERM"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_of_multiprocessing_tell_their_endings(stage, method):
    command = stage.lab.script(f"""
        import multiprocessing, heartbeat

        def work(name, code):
            heartbeat.init(name)
            exec(code)

        if __name__ == "__main__":
            for job in (("fine", "pass"), ("three", "raise SystemExit(3)"), ("error", "1 / 0")):
                multiprocessing.get_context("{method}").Process(target=work, args=job).start()
    """)
    stage.lab.spawn(*command).wait()
    assert [stage.ending(name).clean for name in ("fine", "three", "error")] == [True, False, False]
    assert stage.ending("three").detail == "exit code 3"


def test_a_death_wakes_the_agent(stage):
    worker = stage.puppet("heartbeat.beat()")

    async def watch():
        woken = asyncio.Event()
        stage.source.start(woken.set)
        assert stage.one().ending is None
        worker.process.kill()
        await asyncio.wait_for(woken.wait(), 60)
        return stage.one().ending

    assert asyncio.run(watch()).signal == signal.SIGKILL


@pytest.mark.parametrize("pidfd", [True, False])
def test_stopped_continued_and_killed(stage, monkeypatch, pidfd):
    if not pidfd:
        monkeypatch.setattr(process_state, "open_pidfd", lambda pid: None)
    worker = stage.puppet("heartbeat.beat()")
    worker.process.send_signal(signal.SIGSTOP)
    until(lambda: stage.one().stopped)
    worker.process.send_signal(signal.SIGCONT)
    until(lambda: not stage.one().stopped)
    worker.process.kill()
    assert not stage.ending().clean


def test_losing_the_lock_is_no_death_but_exec_is_an_end(stage):
    worker = stage.puppet("heartbeat.beat()")
    stage.one()
    worker.run("for entry in os.scandir(os.environ['HEARTBEAT_DIR']): open(entry).close()")
    assert stage.one().ending is None
    other = stage.puppet("heartbeat.init('other')")
    stage.all()
    other.send("os.execvp('sleep', ['sleep', '600'])")
    assert stage.ending("other").detail == "replaced itself with another program"


def test_a_worker_in_a_pid_namespace_of_its_own_is_known_by_our_pid(stage):
    worker = stage.puppet("heartbeat.beat(); print(os.getpid())", before=stage.unshare("--pid", "--fork"))
    assert worker.output == "1"
    assert stage.one().pid > 1
    os.kill(stage.one().pid, signal.SIGKILL)
    assert not stage.ending().clean


def test_an_agent_that_cannot_see_the_pid_goes_by_the_lock(stage):
    worker = stage.puppet("heartbeat.beat()")
    reader = f"""
        from pathlib import Path
        from heartbeat.agent.sources.record.source import RecordSource
        source = RecordSource(Path({str(stage.folder)!r}))
        look = lambda: source.poll(time.monotonic())[0]
        print(look().pid, look().ending)
    """
    agent = stage.puppet(reader, before=stage.unshare("--pid", "--fork", "--mount-proc"))
    assert agent.output == "0 None"
    worker.send("sys.exit(3)")
    worker.process.wait()
    assert agent.run("print(look().ending.detail)") == "exit code 3"


def test_times_on_another_clock_become_ours(stage):
    before = time.monotonic()
    ahead = stage.unshare("--time", "--monotonic", "86400", "--fork")
    worker = stage.puppet("heartbeat.beat(); heartbeat.phase('x').__enter__()", before=ahead)
    after = time.monotonic()
    seen = stage.one()
    assert before - 0.5 < seen.started_at <= seen.activities[0].progress_at < after + 0.5

    # A clock that leaps gives no progress in the future, which would hide a hang, nor in the past.
    for leap in (3600, -3600):
        before = time.monotonic()
        worker.run(
            f"heartbeat.worker.reporter.monotonic = lambda: time.monotonic() + {leap}; heartbeat.beat()"
        )
        assert before <= stage.one().progress_at <= time.monotonic()
        assert stage.one().progress_at == stage.one().activities[0].progress_at
