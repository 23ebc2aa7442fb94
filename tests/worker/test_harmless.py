"""The library inside a job that has troubles and signal handlers of its own."""

import fcntl
import os
import socket
import sys

import pytest

from heartbeat.core.model.observation import Role
from tests.harness import PATIENCE, ROOT, need_python, until

COMPLAINS = "import heartbeat; heartbeat.beat(loss='high')"


def exit_code(stage, code, **options):
    return stage.lab.spawn(sys.executable, "-c", code, env={"PYTHONUNBUFFERED": ""}, **options).wait(PATIENCE)


def test_a_warning_on_a_full_disk_leaves_the_exit_code_alone(stage):
    with open("/dev/full", "w") as full:
        assert exit_code(stage, COMPLAINS, stderr=full) == 0


@pytest.mark.parametrize("handling", ["SIG_DFL", "SIG_IGN", "lambda *_: os._exit(7)"])
def test_a_warning_into_a_closed_pipe_sends_no_signal(stage, handling):
    read, write = os.pipe()
    os.close(read)
    code = f"import os; from signal import *; signal(SIGPIPE, {handling}); {COMPLAINS}"
    assert exit_code(stage, code + "; assert not pthread_sigmask(SIG_BLOCK, [])", stderr=write) == 0
    os.close(write)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_warning_does_not_wait_for_a_reader(stage, kind):
    read, write = os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())
    os.set_blocking(write, False)
    with pytest.raises(BlockingIOError):
        for _ in range(10_000):
            os.write(write, bytes(4096))
    os.set_blocking(write, True)
    assert exit_code(stage, COMPLAINS, stderr=write) == 0
    assert not fcntl.fcntl(write, fcntl.F_GETFL) & os.O_NONBLOCK
    os.close(read), os.close(write)


def test_with_no_standard_error_its_descriptor_stays_the_jobs(stage):
    code = (
        "import heartbeat; heartbeat.beat(); data = open('data', 'w'); assert data.fileno() == 2; "
        + COMPLAINS
    )
    assert stage.lab.spawn("sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-c", code).wait() == 0
    assert (stage.lab.folder / "data").read_text() == ""


def test_what_a_signal_handler_raises_is_never_dropped(stage):
    worker = stage.puppet("""
        import signal

        def ring(*_):
            raise TimeoutError

        class Slow:
            def __float__(self):
                signal.raise_signal(signal.SIGALRM)
            __int__ = __str__ = __float__

        class Odd(Exception):
            __str__ = Slow.__float__

        signal.signal(signal.SIGALRM, ring)
        calls = ["beat(loss=Slow())", "beat(step=Slow())", "backlog(Slow())", "phase('x', Slow())", "fail(Odd())"]
        for call in calls:
            try:
                eval("heartbeat." + call)
                print("dropped by", call)
            except TimeoutError:
                pass
    """)
    assert worker.output == ""


INTERRUPTED = """
    import random, signal
    from heartbeat.worker import reporter, work

    class Late(Exception):
        pass

    def ring(*_):
        raise Late

    shared = heartbeat.phase("shared")

    @heartbeat.phase("decorated")
    def decorated():
        heartbeat.beat(step=1, loss=1)

    def turn():
        with heartbeat.phase("task"), shared:
            decorated()
        finish = work.begin("request", "id")
        finish()
        for _ in heartbeat.track([1]):
            pass

    signal.signal(signal.SIGALRM, ring)
    heartbeat.idle().__enter__()
    for _ in range(3000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
            for _ in range(20_000):
                turn()
            print("an alarm was lost")
        except Late:
            pass
    print(len(reporter.active._free_slots), sys.version_info[:2] == VERSION)
"""


def test_an_exception_at_any_moment_leaves_no_phase_open(stage):
    worker = stage.puppet(f"VERSION = {sys.version_info[:2]}")
    assert (worker.run(INTERRUPTED), stage.phases()) == ("1023 True", ["idle"])


def test_the_same_holds_on_python_3_10(stage):
    worker = stage.puppet("VERSION = 3, 10", {"PYTHONPATH": str(ROOT)}, python=need_python("3.10"))
    assert (worker.run(INTERRUPTED), stage.phases()) == ("1023 True", ["idle"])
    worker.send("raise ValueError('bad')")
    assert stage.ending().detail == "ValueError: bad"


def test_a_phase_is_still_a_context_manager_of_every_kind(stage):
    worker = stage.puppet("""
        import contextlib

        async def main():
            async with heartbeat.phase("a"), contextlib.AsyncExitStack() as stack:
                await stack.enter_async_context(heartbeat.phase("b"))
                stack.enter_context(heartbeat.phase("c"))
                await asyncio.sleep(0)
                print(heartbeat.worker.reporter.active.open_frame().depth)

        asyncio.run(main())
    """)
    assert (worker.output, sorted(stage.one().phases), stage.phases()) == ("2", ["a", "b", "c"], [])


def test_a_subinterpreter_neither_stalls_nor_stands_for_its_process(stage):
    module = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    worker = stage.puppet(f"""
        import {module} as interpreters
        heartbeat.init("main")
        other = interpreters.create()
        interpreters.run_string(other, "import heartbeat; heartbeat.beat()")
    """)
    (name,) = stage.all().keys() - {"main"}
    assert name.endswith("-interpreter-1") and stage.all()[name].role is Role.CHILD
    worker.run("interpreters.destroy(other)")
    assert until(lambda: stage.all()[name].ending).clean
    assert (stage.all()["main"].ending, stage.all()["main"].pid) == (None, worker.pid)
    worker.send("sys.exit(3)")
    assert worker.process.wait() == 3
