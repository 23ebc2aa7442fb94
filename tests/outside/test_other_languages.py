"""The rules for programs that are not in Python, on snapshots that are made up."""

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import Call, End, Insight, Thing, Wait
from tests.outside.snapshots import (
    FUTEX,
    NOW,
    THEN,
    awake,
    child,
    connection,
    parked,
    pipe,
    process,
    see,
    sleep,
)


def loop(*ends, timeout=None):
    return Wait(Call.EVENTS, "waiting on", ends, timeout)


def test_a_worker_whose_processes_only_wait_for_each_other_is_stuck():
    output, filter = (
        End(Thing.SOCKET, "a socket", holders=(2,)),
        process(parked(2, connection(1)), self_contained=True),
    )

    def doing(wait, other=filter, **more):
        return see(process(parked(1, wait), **{"self_contained": True} | more), other).doing

    assert doing(loop(output)) == "still"
    assert doing(loop(output, timeout=3600)) == "resting"
    assert doing(loop(output, End(Thing.PIPE, "a pipe"))) == "resting"
    assert doing(loop(output), self_contained=False) == "resting"
    assert doing(loop(output), process(parked(2, sleep(999)))) == "resting"


@pytest.mark.parametrize(
    ("end", "doing"),
    [
        ({}, "still"),
        ({"answered": True}, "resting"),
        ({"asked": False}, "resting"),
        ({"accepted": True}, "resting"),
    ],
)
def test_a_loop_with_timers_is_stuck_at_a_peer_that_has_never_answered(end, doing):
    request = replace(End(Thing.SOCKET, "the peer a:80", asked=True, silent_for=70.0), **end)
    assert see(process(awake(1, wait=loop(request, timeout=1)))).doing == doing


def test_the_spare_threads_of_go_are_at_rest_once_its_goroutines_have_been_read():
    assert see(process(parked(1, FUTEX))).doing == "unknown"
    assert see(process(parked(1, FUTEX), insight=Insight())).doing == "resting"


def test_any_thread_of_go_may_be_the_one_that_is_blocked():
    go = process(parked(1, FUTEX), parked(2, pipe(3, writing=True)), insight=Insight(wakes=True))
    assert "blocked writing" in see(go, process(parked(3, sleep(999)))).what


def test_a_script_may_wait_for_as_long_as_a_job_of_its_own_goes_on():
    retrying = Insight("retrying", THEN, "job.sh:3", may_be_meant=True, helpers=(2,))
    shell = process(awake(1, wait=child(3)), insight=retrying)
    seen = see(shell, process(parked(2, sleep(999))))
    assert (seen.standstill, seen.since, seen.location) == ("limited", THEN, "job.sh:3")
    assert see(shell, process(awake(2))).since is None


def test_a_stuck_command_is_shown_with_the_line_of_its_script():
    shell = process(parked(1, child(2)), insight=Insight(location="job.sh:7"))
    seen = see(shell, replace(process(parked(2, connection(silent_for=70.0))), name="curl"))
    assert (seen.location, seen.since) == ("job.sh:7", NOW - 70)


def test_a_step_of_a_script_needs_its_answer_while_the_last_command_may_wait_for_work():
    def doing(**insight):
        asker = process(parked(2, connection(asked=True, silent_for=70.0)))
        return see(process(parked(1, child(2)), insight=Insight(**insight)), asker).doing

    assert (doing(in_step=True), doing()) == ("still", "unknown")
