"""Which circles of waits are proof of a deadlock, on made-up snapshots."""

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import (
    Call,
    Place,
    Spot,
    Wait,
)
from tests.outside.snapshots import (
    BUSY,
    FUTEX,
    THEN,
    at,
    awake,
    child,
    parked,
    pipe,
    process,
    see,
)


def locks(first, second):
    return [
        parked(2, Wait(Call.FUTEX, address=first), at(5, Spot.LOCK, has_lock=True)),
        parked(3, Wait(Call.FUTEX, address=second), at(9, Spot.LOCK, has_lock=True)),
    ]


DEADLOCKS = {
    "a parent waits for a child that writes to it": [
        process(parked(1, child(2), at(4, Spot.HELPERS))),
        process(parked(2, pipe(1, writing=True))),
    ],
    "each reads from the other": [process(parked(1, pipe(2), at(4))), process(parked(2, pipe(1)))],
    "two locks beside a thread that works": [process(awake(1, usage=BUSY), *locks(7, 8))],
    "two mutexes of C": [
        process(parked(1, Wait(Call.FUTEX, owner=2), None), parked(2, Wait(Call.FUTEX, owner=1), None))
    ],
    "a lock that nobody is left to release": [
        process(
            parked(1, FUTEX, at(4, Spot.LOCK)), awake(2, Place(chore=True)), parked(3, None, foreign=True)
        )
    ],
}


@pytest.mark.parametrize("processes", DEADLOCKS.values(), ids=DEADLOCKS)
def test_a_circle_that_nothing_can_open_is_a_proven_deadlock(processes):
    seen = see(*processes)
    assert (seen.doing, seen.standstill, seen.since, seen.deadline) == ("still", "deadlock", THEN, 3)


NO_PROOF = {
    "the parent's wait has a timeout": [
        process(parked(1, replace(child(2), timeout=3600))),
        process(parked(2, pipe(1, writing=True))),
    ],
    "another thread may yet read the pipe": [
        process(parked(1, child(2), at(4, Spot.HELPERS)), awake(3)),
        process(parked(2, pipe(1, writing=True))),
    ],
    "a process out of view has the pipe too": [
        process(parked(1, child(2))),
        process(parked(2, pipe(1, 99, writing=True))),
    ],
    "the child waits for a signal through its own pipe": [
        process(parked(1, child(2))),
        process(parked(2, pipe(2))),
    ],
    "a signal may set the event": [process(parked(1, pipe(2))), process(parked(2, FUTEX, at(4, Spot.EVENT)))],
    "both wait for one lock, which a third may have": [process(awake(1), *locks(7, 7))],
    "we may not trace it": [
        process(parked(1, replace(child(2), vague=True))),
        process(parked(2, pipe(1, writing=True))),
    ],
}


@pytest.mark.parametrize("processes", NO_PROOF.values(), ids=NO_PROOF)
def test_a_circle_with_a_way_out_proves_nothing(processes):
    assert see(*processes).standstill != "deadlock"
