"""What a rank that reports nothing is doing, on made-up snapshots."""

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import (
    Rounds,
    Spot,
    Usage,
)
from heartbeat.agent.outside.worker import SHORT
from tests.outside.snapshots import (
    BUSY,
    FUTEX,
    IN_BARRIER,
    LISTENS,
    THEN,
    at,
    awake,
    parked,
    pipe,
    process,
    see,
    sleep,
)


@pytest.mark.parametrize(
    ("thread", "doing", "patience"),
    [
        (parked(1, FUTEX, IN_BARRIER), "waiting", 20),
        (awake(1, IN_BARRIER, BUSY, there_since=THEN), "waiting", 20),
        (awake(1, IN_BARRIER, BUSY), "working", 0),
        (parked(1, sleep(9999), at(4)), "still", 20),
        (parked(1, sleep(30), at(4)), "resting", 0),
        (parked(1, LISTENS, at(4)), "resting", 0),
        (awake(1, at(4), wait=sleep(0.1), there_since=THEN), "still", 60),
        (awake(1, at(4, holds_gil=True), BUSY, there_since=THEN), "still", 60),
        (awake(1, at(4, holds_gil=True, rounds=Rounds.COUNTS), BUSY, there_since=THEN), "working", 0),
        (awake(1, at(4), Usage(user=0.01, queued=0.9), there_since=THEN), "working", 0),
        (awake(1, at(4), BUSY, there_since=THEN, stacks_read=3, in_native_code=True), "working", 0),
    ],
)
def test_a_rank_with_no_counts(thread, doing, patience):
    seen = see(process(thread), lockstep=True)
    assert (seen.doing, seen.patience) == (doing, patience)


@pytest.mark.parametrize("pause", [sleep(0.5), replace(FUTEX, timeout=2.0)])
@pytest.mark.parametrize("seen_as", [awake, parked])
def test_a_rank_that_wakes_between_pauses_may_be_at_work(seen_as, pause):
    def rank(place):
        thread = seen_as(1, wait=pause, place=place, there_since=THEN)
        return see(process(thread), lockstep=True, patience=SHORT)

    assert rank(at(4)).patience == 60
    assert rank(at(4, rounds=Rounds.CHECKS)).patience == 3
    assert rank(at(4, rounds=Rounds.WORKS)).since is None


def test_ranks_that_no_variable_tells_of_wait_no_longer_than_others():
    ranks = process(parked(2, FUTEX, IN_BARRIER)), process(parked(3, sleep(9999), at(8)))
    seen = see(process(parked(1, pipe(2, 3), at(1, Spot.HELPERS))), *ranks)
    assert (seen.location, seen.deadline) == ("job.py:8", 20)


def test_a_rank_that_lingers_in_its_exit_is_still_only_to_peers_that_wait():
    seen = see(process(awake(1, usage=BUSY), left_python_at=THEN), lockstep=True)
    assert (seen.doing, seen.since, seen.patience, seen.deadline) == ("still", THEN, 20, 0)


def test_a_rank_is_not_waiting_while_its_library_computes_for_it():
    rank = process(parked(1, FUTEX, IN_BARRIER), awake(2, usage=BUSY, foreign=True))
    assert see(rank, lockstep=True).doing == "working"
    assert see(replace(rank, has_gpu=True), lockstep=True).doing == "waiting"
