"""What the tasks of an event loop wait for, on made-up snapshots."""

from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import (
    Call,
    End,
    Rounds,
    Spot,
    Task,
    Thing,
    Wait,
)
from tests.outside.snapshots import (
    CONSUMES,
    NOW,
    THEN,
    at,
    parked,
    process,
    see,
)


def loop(*places, timer=None, ends=()):
    wait = Wait(Call.EVENTS, ends=ends, timeout=timer)
    tasks = tuple(Task(place, THEN) for place in places)
    thread = parked(1, wait, at(1, Spot.LOOP), tasks=tasks)
    return see(process(replace(thread, ran_at=NOW - 1) if timer else thread))


TICKS, ASKED = at(2, Spot.TIMER, paces_loop=True), End(Thing.SOCKET, "the peer", asked=True, answered=True)


def test_tasks_that_wait_for_each_other_are_stuck_though_their_loop_ticks():
    seen = loop(at(3), TICKS, at(7, Spot.LOCK), timer=1.0)
    assert (seen.doing, seen.location, seen.since) == ("still", "job.py:7", THEN)
    for other in replace(TICKS, has_lock=True), at(5, Spot.TIMER), at(5, Spot.REPLY), at(5, has_lock=True):
        assert loop(other, at(7, Spot.LOCK), timer=1.0).doing == "resting"
    assert loop(replace(TICKS, rounds=Rounds.CHECKS), CONSUMES, at(7, Spot.RESULT), timer=1.0).since == THEN
    for place in at(7, Spot.EVENT), at(7, Spot.PUT), at(7, Spot.RESULT), CONSUMES:
        assert loop(TICKS, place, timer=1.0).doing == "resting"


def test_a_task_awaits_an_answer_unless_it_is_a_consumer_or_has_a_timeout():
    assert loop(at(3), at(7, Spot.REPLY), ends=(ASKED,)).location == "job.py:7"
    assert loop(at(7, Spot.REPLY), ends=(ASKED,), timer=300.0).doing == "resting"
    assert loop(at(7, Spot.FOR_WORK), ends=(ASKED,)).doing == "resting"
    assert loop(ends=(ASKED,)).doing == "resting"
    assert loop(ends=(replace(ASKED, answered=False, silent_for=80.0),)).since == NOW - 80


def test_the_timer_of_another_task_does_not_bring_an_answer():
    silent = (replace(ASKED, silent_for=80.0),)
    seen = loop(TICKS, at(7, Spot.REPLY), ends=silent, timer=1.0)
    assert (seen.doing, seen.location, seen.since, seen.standstill) == ("still", "job.py:7", NOW - 80, "task")
    assert loop(TICKS, at(7, Spot.REPLY, timed=True), ends=silent, timer=1.0).doing == "resting"
    assert loop(at(3, timed=True), at(7, Spot.REPLY), ends=silent, timer=1.0).doing == "resting"
