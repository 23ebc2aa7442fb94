"""When a Go program is stuck, on goroutines that are made up, and what is read of real programs."""

import contextlib
import platform
import re
import struct
import time

import pytest

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages.executables import Executable
from heartbeat.agent.outside.languages.go_rules import Goroutine, GoWait, stuck_goroutines
from heartbeat.agent.outside.languages.goroutines import Goroutines
from tests.harness import free_port, need, until
from tests.outside.watch import Watch

JOBS, RESULTS, GROUP, MUTEX = 0x1000, 0x2000, 0x3000, 0x4000


def at(line, wait, awaited=0, *knows, function="", **more):
    functions = (function or f"main.f{line}",)
    return Goroutine(
        wait, awaited, knows=frozenset(knows), location=f"job.go:{line}", functions=functions, **more
    )


def main(wait, awaited=0, **more):
    return at(1, wait, awaited, is_main=True, **more)


TICKER, SERVER = at(9, GoWait.TIMER), Goroutine(GoWait.CALLER, in_library=True)
# Each has the line that is blamed, the goroutines, and those that make a healthy program of them.
TWINS = {
    "nobody reads the channel": (
        1,
        [main(GoWait.SEND, JOBS), TICKER, SERVER],
        [at(2, GoWait.TIMER, 0, JOBS)],
    ),
    "results are read only after the wait for their senders": (
        2,
        [main(GoWait.GROUP, GROUP), at(2, GoWait.SEND, RESULTS, GROUP), TICKER],
        [at(3, GoWait.TIMER, 0, RESULTS)],
    ),
    "the goroutine that would say it is done is blocked": (
        2,
        [main(GoWait.ANYTHING, GROUP), at(2, GoWait.SEND, RESULTS, GROUP), TICKER],
        [at(3, GoWait.TIMER, 0, RESULTS)],
    ),
    "a lock is never released": (
        2,
        [main(GoWait.CALLER), at(2, GoWait.LOCK, MUTEX), TICKER],
        [at(3, GoWait.TIMER, function="main.f2")],
    ),
    "a global lock is never released": (
        2,
        [main(GoWait.SIGNAL), SERVER, at(2, GoWait.LOCK, MUTEX, is_global=True)],
        [at(3, GoWait.TIMER)],
    ),
    "a handler's consumer has ended": (
        2,
        [main(GoWait.CALLER), at(2, GoWait.SEND, JOBS, handles_request=True)],
        [at(3, GoWait.RUNNING, 0, JOBS)],
    ),
}


@pytest.mark.parametrize(("line", "goroutines", "suppliers"), TWINS.values(), ids=TWINS)
def test_a_goroutine_is_stuck_unless_another_could_release_it(line, goroutines, suppliers):
    assert [one.cause.location for one in stuck_goroutines(goroutines, True)] == [f"job.go:{line}"]
    assert stuck_goroutines(goroutines + suppliers, True) == []


WELL = {
    "a leak": [main(GoWait.TIMER), at(2, GoWait.SEND, RESULTS)],
    "a long poll": [main(GoWait.CALLER), at(2, GoWait.RECEIVE, JOBS, handles_request=True)],
    "main only stays alive": [main(GoWait.ANYTHING), TICKER],
    "a method may know the channel": [
        main(GoWait.SEND, JOBS),
        at(2, GoWait.TIMER, function="main.(*Pool).run"),
    ],
    "a global channel": [main(GoWait.SEND, JOBS, is_global=True), TICKER],
    "a timer will call a function": [main(GoWait.RECEIVE, RESULTS)],
    "main stays alive on a channel beside a ticker": [main(GoWait.RECEIVE, RESULTS), TICKER],
    "main stays alive on a group beside a ticker": [main(GoWait.GROUP, GROUP), TICKER],
    "a pool waits for work beside a ticker": [
        main(GoWait.GROUP, GROUP),
        at(2, GoWait.RECEIVE, JOBS, GROUP),
        TICKER,
    ],
    "a query has a timeout": [main(GoWait.REPLY)],
}


@pytest.mark.parametrize("goroutines", WELL.values(), ids=WELL)
def test_waits_that_healthy_programs_have_are_not_stuck(goroutines):
    assert stuck_goroutines(goroutines, True) == []


def test_a_wait_for_news_is_stuck_if_nothing_at_all_can_wake_the_program():
    pool = [main(GoWait.GROUP, GROUP), at(2, GoWait.RECEIVE, JOBS, GROUP)]
    assert [one.cause.location for one in stuck_goroutines(pool, False)] == ["job.go:2"]
    assert stuck_goroutines([*pool, SERVER], False) == []
    assert stuck_goroutines([*pool, Goroutine(GoWait.SIGNAL)], False) == []


def test_a_request_with_no_timeout_may_be_a_long_poll_but_a_query_may_not():
    assert stuck_goroutines([main(GoWait.REQUEST)], False) == []
    assert stuck_goroutines([main(GoWait.REPLY)], False)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="goroutines are read only on x86-64")
def test_the_goroutines_of_a_real_server_are_read_from_its_memory(lab):
    pid = lab.spawn(need("kubectl"), "proxy", "--port=0", f"--server=http://127.0.0.1:{free_port()}").pid

    def main_goroutine():
        process = FollowedProcess(pid, procfs.stat(f"/proc/{pid}"), 0.0)
        with contextlib.suppress(LookupError, ValueError, struct.error):  # Until its runtime has started.
            found = Goroutines(process, Executable(pid)).read()
            return next((one for one in found if one.is_main and one.wait is GoWait.CALLER), None)

    assert re.fullmatch(r"\w+\.go:[1-9][0-9]*", until(main_goroutine).location)
    began = time.monotonic()
    with Watch({"proxy": pid}) as watch:
        # The view reads no goroutines of a process that has only just started.
        watch.until(lambda _, seen: time.monotonic() - began > 2 and seen.doing == "resting")
