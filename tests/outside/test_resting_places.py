"""Whether a parked thread is stuck or at rest, on made-up snapshots."""

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import (
    Call,
    End,
    Place,
    Spot,
    Thing,
    Wait,
)
from tests.outside.snapshots import (
    BUSY,
    CONSUMES,
    FUTEX,
    LISTENS,
    NOW,
    THEN,
    at,
    awake,
    child,
    connection,
    parked,
    pipe,
    process,
    see,
    sleep,
)

STUCK = {
    "an event, with nobody to set it": ([process(parked(1, FUTEX, at(4, Spot.EVENT)))], 4, "loop"),
    "an event, beside an idle pool": (
        [process(parked(1, FUTEX, at(4, Spot.EVENT)), parked(2, FUTEX, Place(spot=Spot.GET, chore=True)))],
        4,
        "loop",
    ),
    "a reply": ([process(parked(1, connection(), at(4, Spot.REPLY)), active=False)], 4, "task"),
    "a reply from a server that idles": (
        [process(parked(1, connection(7), at(4, Spot.REPLY))), process(awake(7), worker="")],
        4,
        "task",
    ),
    "a reply from a server whose other callers come and go": (
        [
            process(parked(1, connection(7), at(4, Spot.REPLY))),
            process(replace(parked(7, sleep(9999)), ran_at=NOW - 1), worker=""),
        ],
        4,
        "task",
    ),
    "a task's sleep, while its scheduler goes on": (
        [process(awake(1), parked(2, sleep(9999), at(7, in_task=True)))],
        7,
        "task",
    ),
    "a reader that sleeps while its pipe is full": (
        [process(parked(1, pipe(2, writing=True), at(4))), process(parked(2, sleep(9999), at(8)))],
        8,
        "loop",
    ),
    "a regular expression": ([process(awake(1, at(4, Spot.PATTERN), BUSY, there_since=THEN))], 4, "loop"),
    "the same, with no core": ([process(parked(1, None, at(4, Spot.PATTERN), there_since=THEN))], 4, "loop"),
    "tasks that all wait for subtasks": (
        [process(parked(1, LISTENS), awake(2, at(7, Spot.SUBTASKS, in_task=True), there_since=THEN))],
        7,
        "task",
    ),
    "a dead file server": ([process(awake(1), parked(2, None, uninterruptible="nfs_wait"))], None, "loop"),
    "a child that was stopped": (
        [process(parked(1, child(2), at(4))), process(parked(2, None), stopped=True)],
        4,
        "loop",
    ),
    "a result, while every consumer idles": (
        [process(parked(1, FUTEX, at(4, Spot.GET)), parked(2, FUTEX, at(9, Spot.GET, heads_loop=True)))],
        4,
        "loop",
    ),
}


@pytest.mark.parametrize(("processes", "line", "standstill"), STUCK.values(), ids=STUCK)
def test_a_thread_at_no_resting_place_has_a_minute(processes, line, standstill):
    seen = see(*processes)
    assert (seen.doing, seen.since, seen.deadline, seen.standstill) == ("still", THEN, 60, standstill)
    assert seen.location == (f"job.py:{line}" if line else "")


WELL = {
    "a sleep": ([process(parked(1, sleep(9999), at(4)))], "resting"),
    "a sleep that paces a task's own loop": (
        [process(parked(1, sleep(9999), at(4, in_task=True, paces_loop=True)))],
        "resting",
    ),
    "an event from the start": ([process(parked(1, FUTEX, at(4, Spot.EVENT)), active=False)], "resting"),
    "an event beside a server": (
        [process(parked(1, FUTEX, at(4, Spot.EVENT)), parked(2, LISTENS, Place(spot=Spot.FOR_WORK)))],
        "resting",
    ),
    "an event that has been seen to come": (
        [process(parked(1, FUTEX, at(4, Spot.EVENT), came_back_after=6.0))],
        "resting",
    ),
    "a broker": ([process(parked(1, connection(asked=True), at(4, Spot.FOR_WORK)))], "resting"),
    "a connection on which it always waits": (
        [process(parked(1, connection(asked=True), at(4), habitual=True))],
        "resting",
    ),
    "a caller's next request": ([process(parked(1, connection(accepted=True), at(4)))], "resting"),
    "input from elsewhere": ([process(parked(1, pipe(), at(4)))], "resting"),
    "a reply with a timeout": ([process(parked(1, connection(timeout=300), at(4, Spot.REPLY)))], "resting"),
    "a reply from a server that computes": (
        [process(parked(1, connection(7), at(4, Spot.REPLY))), process(awake(7, usage=BUSY), worker="")],
        "working",
    ),
    "a standby": (
        [
            process(parked(1, Wait(Call.FILE_LOCK, holders=(7,)), at(4))),
            process(parked(7, LISTENS), worker=""),
        ],
        "resting",
    ),
    "an event beside a native server": (
        [process(parked(1, FUTEX, at(4, Spot.EVENT)), serves_natively=True)],
        "resting",
    ),
    "a task that waits for subtasks while another runs": (
        [process(awake(1, at(7, Spot.SUBTASKS, in_task=True), there_since=THEN), runs_tasks=True)],
        "working",
    ),
    "a child that is a worker, and moves": ([process(parked(1, child(50), at(4, Spot.HELPERS)))], "resting"),
    "input from the process that waits for it": (
        [process(parked(1, pipe(7), at(4))), process(parked(7, child(1)), worker="", children=(1,))],
        "resting",
    ),
    "a query that native threads compute": (
        [process(parked(1, FUTEX, at(4, Spot.REPLY)), awake(2, usage=BUSY, foreign=True))],
        "working",
    ),
    "a build": ([process(parked(1, child(2))), process(awake(2, usage=BUSY))], "working"),
    "a pager": (
        [
            process(parked(1, pipe(7, writing=True), at(4))),
            process(parked(7, Wait(Call.IO, "reading", (End(Thing.TERMINAL),))), worker=""),
        ],
        "resting",
    ),
    "a library's thread that waits for a reply": (
        [process(parked(1, LISTENS, at(4)), parked(2, connection(), Place(spot=Spot.REPLY)))],
        "resting",
    ),
    "a program in another language, in a futex": ([process(parked(1, FUTEX))], "unknown"),
    "the same, with an event loop that nothing can wake": (
        [process(parked(1, FUTEX), parked(2, Wait(Call.EVENTS)), parked(3, replace(FUTEX, timeout=60)))],
        "unknown",
    ),
    "a stack that is yet to be read": ([process(parked(1, FUTEX), python=True)], "unknown"),
    "a server with requests that it may be holding on purpose": (
        [process(parked(1, LISTENS), unanswered=(THEN, THEN))],
        "unknown",
    ),
}


@pytest.mark.parametrize(("processes", "doing"), WELL.values(), ids=WELL)
def test_whatever_may_be_well_is_held_to_no_deadline(processes, doing):
    seen = see(*processes)
    assert (seen.doing, seen.deadline, seen.since) == (doing, 0, None)


EXITS = Place(spot=Spot.HELPERS, exiting=True)
STARVED = {
    "its own pipe": ([parked(1, pipe(1), CONSUMES)], 9),
    "its own two-way pipe": ([parked(1, connection(1), CONSUMES)], 9),
    "a queue, after the main thread's end": ([parked(1, FUTEX, EXITS), parked(2, FUTEX, CONSUMES)], 9),
    "a queue, while it is joined": ([parked(1, FUTEX, at(4, Spot.HELPERS)), parked(2, FUTEX, CONSUMES)], 9),
    "a queue that is waited for": ([parked(1, FUTEX, at(4, Spot.RESULT)), parked(2, FUTEX, CONSUMES)], 4),
    "the end of the work": ([parked(1, FUTEX, replace(CONSUMES, can_end=True))], 9),
}


@pytest.mark.parametrize(("threads", "line"), STARVED.values(), ids=STARVED)
def test_a_consumer_is_stuck_only_if_nothing_is_left_that_could_feed_it(threads, line):
    seen = see(process(*threads, self_contained=True))
    assert (seen.doing, seen.location, seen.since, seen.deadline) == ("still", f"job.py:{line}", THEN, 60)
    assert see(process(*threads)).doing == "resting"  # A signal's handler or a native thread may.
    assert see(process(*threads, self_contained=True, listens=True)).doing == "resting"
    for feeder in parked(3, LISTENS, at(2)), parked(3, sleep(9999), at(2)), parked(3, pipe(), at(2)):
        assert see(process(*threads, feeder, self_contained=True)).doing == "resting"


def test_a_main_thread_that_means_to_wait_for_ever_starves_nobody():
    consumer = parked(2, FUTEX, CONSUMES)
    for place in CONSUMES, at(4, Spot.EVENT):
        assert see(process(parked(1, FUTEX, place), consumer, self_contained=True)).doing == "resting"


def test_consumers_that_poll_starve_only_one_who_waits_for_their_result():
    polls = awake(2, CONSUMES, wait=replace(FUTEX, timeout=1.0), there_since=THEN)
    for spot, since in (Spot.RESULT, THEN), (Spot.HELPERS, None):
        assert see(process(parked(1, FUTEX, at(4, spot)), polls, self_contained=True)).since == since
