"""How work ends, and deaths that leave something alive."""

import time

import pytest

from heartbeat.core.progress.endings import is_normal
from tests.harness import until

RUN = """
    import queue

    class HTTPException(Exception):
        status_code = 404

    def run(name, error=None, *inner):
        try:
            with heartbeat.phase(name):
                for arguments in inner:
                    run(*arguments)
                if error:
                    raise error
        except BaseException:
            pass
"""


@pytest.mark.parametrize(
    ("turn", "completed", "failed", "in_a_row"),
    [
        ("run('handle', KeyError)", 0, 6, 6),
        ("run('handle', KeyError); heartbeat.beat()", 0, 6, 6),
        ("run('fetch'); run('handle', KeyError)", 6, 6, 6),
        ("run('handle', KeyError, ['query'], ['query'])", 0, 6, 6),
        ("run('handle'); run('handle', KeyError)", 6, 6, 1),
        ("run('mail'); run('mail'); run('sms', KeyError)", 12, 6, 1),
        ("heartbeat.beat(); heartbeat.beat(); run('upload', KeyError)", 0, 6, 1),
        ("run('handle', None, ['cache', KeyError])", 6, 0, 0),
        ("run('a', queue.Empty); run('a', asyncio.CancelledError); run('a', HTTPException)", 18, 0, 0),
    ],
)
def test_what_counts_as_failing_in_a_row(stage, turn, completed, failed, in_a_row):
    stage.puppet(RUN).run(f"for _ in range(6): {turn}")
    outcomes = stage.one().outcomes
    assert (outcomes.completed, outcomes.failed, outcomes.in_a_row) == (completed, failed, in_a_row)


def test_a_loop_inside_one_phase_can_fail_too_and_an_error_counts_once(stage):
    worker = stage.puppet(RUN)
    worker.run("""
        heartbeat.phase("consume").__enter__()
        for _ in range(3):
            try:
                with heartbeat.phase("handle"), heartbeat.phase("decode"):
                    __import__("json").loads("{")
            except ValueError:
                pass
    """)
    outcomes = stage.one().outcomes
    assert outcomes.in_a_row == 3 and outcomes.error.startswith("JSONDecodeError: Expecting")
    assert outcomes.error.endswith(" at <string>:6")


@pytest.mark.slow
def test_a_poison_message_makes_a_consumer_unhealthy(lab):
    job = lab.script("""
        import time, heartbeat
        for number in range(10**6):
            with heartbeat.idle():
                time.sleep(0.1)
            try:
                with heartbeat.phase("handle", timeout=10):
                    if number >= 3:
                        raise ValueError("cannot decode")
            except ValueError:
                continue
            heartbeat.beat()
    """)
    run = lab.daemon("run", "--name", "app", "--on-stall", "kill", "--", *job)
    reason = "its work only fails: ValueError: cannot decode at job.py:9"
    run.wait_for("app", "unhealthy", reason=reason, work_completed=3, actionable=False)
    assert 'heartbeat_worker_work_completed_total{group="default",worker="app"} 3' in run.get("/metrics")


@pytest.mark.parametrize(
    ("death", "normal"),
    [("os.kill(os.getpid(), 11)", False), ("sys.exit(1)", False), ("os.kill(os.getpid(), 15)", True)],
)
def test_a_child_that_dies_between_phases(stage, death, normal):
    worker = stage.puppet(f"""
        import multiprocessing, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        go = multiprocessing.Event()

        def engine():
            with heartbeat.phase("generate"):
                pass
            go.wait()
            {death}

        heartbeat.init("app")
        multiprocessing.get_context("fork").Process(target=engine).start()
    """)
    until(lambda: "app-child-1" in stage.all())
    worker.run("go.set()")
    ending, seen = stage.ending("app-child-1"), stage.all()
    assert is_normal(seen["app-child-1"], ending) == normal
    assert seen["app-child-1"].parent == seen["app"].incarnation


@pytest.mark.parametrize(
    "other",
    [
        "threading.Thread(target=wait).start()",
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(wait)",
    ],
)
def test_a_main_thread_that_dies_is_told_of_while_others_keep_the_process(stage, other):
    job = stage.lab.script(f"""
        import heartbeat; heartbeat.beat()
        import threading
        def wait():
            with heartbeat.idle():
                idle.set(); threading.Event().wait()
        idle = threading.Event(); {other}; idle.wait()
        raise MemoryError("wanted 2 GiB")
    """)
    stage.lab.spawn(*job)
    failure = until(
        lambda: [seen.failure for seen in stage.source.poll(time.monotonic() + 10) if seen.failure]
    )
    assert failure == ["its main thread died of MemoryError: wanted 2 GiB at job.py:8"]


@pytest.mark.parametrize(
    ("work", "told"),
    [
        ("heartbeat.beat()", True),
        ("with heartbeat.idle(): pass", True),
        ("with heartbeat.phase('one request'): pass", False),
        ("pass", False),
    ],
)
def test_a_thread_that_was_meant_to_go_on_dies(stage, work, told):
    worker = stage.puppet(f"""
        threading.excepthook = lambda arguments: print("the job's own hook")
        heartbeat.idle().__enter__()

        def start(function):
            thread = threading.Thread(target=function, name="consumer"); thread.start(); thread.join()

        def consume():
            {work}
            raise OSError("gone")

        start(consume)
    """)
    assert worker.output == "the job's own hook"
    assert stage.one().fault == "its thread consumer died of OSError: gone at <string>:10" * told
    worker.run("start(heartbeat.beat)")
    assert stage.one().fault == ""


def test_a_hung_await_is_located_inside_a_generator_and_behind_a_wrapper(stage):
    source = """
        import asyncio, heartbeat

        async def rows():
            await asyncio.Event().wait()
            yield

        async def query():
            async for _ in rows():
                pass

        class Compiled:
            def __await__(self):
                return query().__await__()

        async def main():
            with heartbeat.phase("request"):
                await Compiled()

        asyncio.run(main())
    """
    stage.lab.spawn(*stage.lab.script(source))
    located = until(lambda: [a.location for w in stage.all().values() for a in w.activities if a.location])
    assert located == ["job.py:5"]
