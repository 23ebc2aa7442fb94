"""From when a standstill counts, and whom it names, on made-up snapshots."""

from msgspec.structs import replace

from heartbeat.agent.outside.snapshot import (
    Backlog,
    Call,
    End,
    Place,
    Spot,
    Thing,
    Wait,
)
from heartbeat.core.text import public, revealed
from tests.outside.snapshots import (
    BUSY,
    FUTEX,
    LISTENS,
    NOW,
    THEN,
    WRITING,
    at,
    awake,
    connection,
    parked,
    process,
    see,
    see_all,
    sleep,
)


def test_a_wait_for_a_pool_counts_from_the_pools_last_task():
    waits = awake(1, at(4, Spot.RESULT), wait=replace(FUTEX, timeout=15.0), there_since=THEN)
    idle = parked(2, FUTEX, Place(spot=Spot.GET, chore=True, pooled=True))
    assert see(process(waits, idle)).since == THEN
    assert see(process(waits, replace(idle, ran_at=NOW - 3))).since == NOW - 3


def test_a_pools_supervisor_does_no_work_even_while_it_spins():
    """As it does once the pool's thread for results has died."""
    waits = parked(1, FUTEX, at(4, Spot.RESULT))
    assert see(process(waits, awake(2, usage=BUSY, last_place=Place(supervises=True)))).since == THEN
    assert see(process(waits, awake(2, usage=BUSY, last_place=Place(chore=True)))).since is None


def test_a_client_that_waits_in_short_turns_is_timed_by_its_connection():
    def client(timeout, *server):
        wait = connection(*(one.pid for one in server), timeout=timeout, silent_for=70.0)
        return see(process(awake(1, at(4, Spot.REPLY), wait=wait, there_since=NOW - 2)), *server)

    assert (client(0.1).doing, client(0.1).since, client(0.1).standstill) == ("still", NOW - 70, "task")
    assert client(120).since is None
    assert client(0.1, process(awake(7, usage=BUSY), worker="")).since is None


def test_a_lock_that_a_library_retries_fares_as_its_holder_does():
    tries = Wait(Call.SLEEP, ends=(End(Thing.FILE, "/shop.db"),), timeout=0.1, holders=(7,))
    writer = process(awake(1, at(4, Spot.REPLY), wait=tries, there_since=THEN))
    seen = see(writer, process(parked(7, LISTENS), worker=""))
    assert (seen.doing, seen.since) == ("still", THEN) and "/shop.db, which process 7" in revealed(seen.what)
    assert see(writer, process(awake(7), worker="")).since is None


def test_a_write_to_another_program_is_timed_from_when_that_last_read():
    def writer(untaken_for):
        end = End(Thing.SOCKET, "the peer", True, (7,), silent_for=100.0, untaken_for=untaken_for)
        return process(parked(1, Wait(Call.IO, "writing to", (end,)), at(4)))

    assert see(writer(70.0), process(awake(7), worker="")).since == NOW - 70
    assert see(writer(2.0), process(awake(7), worker="")).since == NOW - 2
    assert see(writer(70.0), process(awake(7, usage=BUSY), worker="")).since is None


def test_a_blocked_write_is_in_doubt_while_its_reader_may_yet_wake():
    writer = parked(1, Wait(Call.IO, "writing to", (End(Thing.SOCKET, "the peer", True, (7,)),)), at(4))
    reader = process(parked(7, LISTENS), parked(8, sleep(400)), worker="")
    seen = see(process(writer), reader)
    assert (seen.doing, seen.deadline) == ("unknown", 0) and "blocked writing" in seen.what
    seen = see(process(replace(writer, ran_at=NOW - 5)), reader)
    assert seen.doing == "resting" and "blocked writing" in seen.what


def test_a_pipe_that_only_a_daemon_keeps_open_is_no_rest_unless_it_is_followed_on_purpose():
    def doing(place, daemon=None, **more):
        reads = Wait(Call.IO, "reading", (End(Thing.PIPE, "a pipe", holders=(7,), left_behind=True),))
        return see(process(parked(1, reads, place), **more), process(daemon or awake(7), worker="")).doing

    follows = at(4, heads_loop=True)
    assert (doing(None), doing(follows), doing(follows, has_zombie=True)) == ("still", "resting", "still")
    assert doing(None, awake(7, usage=BUSY)) == "working"


def test_a_wait_that_has_ended_well_before_earns_a_longer_deadline():
    assert see(process(parked(1, connection(), at(4, Spot.REPLY), came_back_after=40.0))).deadline == 200


def test_a_standstill_counts_from_the_last_byte_on_a_slow_link():
    assert see(process(parked(1, connection(silent_for=8.0), at(4, Spot.REPLY)))).since == NOW - 8


def test_work_that_waits_is_a_standstill_unless_the_server_plainly_works():
    backlog = Backlog("2 connections to port 80 not accepted", NOW - 5)
    spins = see(process(awake(1, usage=BUSY), backlog=backlog))
    assert (spins.doing, spins.standstill, spins.since, spins.deadline) == ("still", "backlog", NOW - 5, 15)
    for thread in awake(1, usage=WRITING), awake(1, at(4), BUSY, roams=True), parked(1, sleep(30), at(4)):
        assert see(process(thread, backlog=backlog)).doing == "working"


def test_a_passing_backlog_hides_no_stuck_thread():
    stuck = parked(2, connection(), at(4, Spot.REPLY, in_task=True))
    for loop in awake(1), awake(1, usage=WRITING):
        seen = see(process(loop, stuck, backlog=Backlog("700 bytes not read", NOW - 1)))
        assert (seen.doing, seen.location, seen.since) == ("still", "job.py:4", THEN)


def test_paths_and_addresses_are_private_and_lines_are_not():
    seen = see(process(parked(1, connection(), at(4, Spot.REPLY))))
    assert revealed(seen.what) == "it is blocked reading the peer db:5432 at job.py:4"
    assert "db:5432" not in public(seen.what + seen.cause) and "job.py:4" in public(seen.what)


def test_a_worker_that_waits_for_a_lock_names_the_one_that_sleeps_with_it():
    waiter = process(parked(1, Wait(Call.FILE_LOCK, holders=(2,)), at(4)), worker="a")
    seen = see_all(waiter, process(parked(2, sleep(9999), at(8)), worker="b"))
    assert (seen["a"].doing, seen["a"].holders) == ("waiting", ("b",))
    assert (seen["b"].doing, seen["b"].location, seen["b"].deadline) == ("still", "job.py:8", 60)
    seen = see_all(waiter, process(awake(2, usage=BUSY), worker="b"))
    assert (seen["a"].deadline, seen["b"].doing) == (0, "working")


def test_a_lock_that_is_tried_again_and_again_has_a_holder_only_if_one_lock_is_in_view():
    tries = process(awake(1, at(4, Spot.FILE_LOCK), there_since=THEN))
    holder = process(parked(2, sleep(9999), at(8)), worker="b", file_locks=("/cache.lock",))
    assert see(tries, holder, lockstep=True, counted=True).holders == ("b",)
    other = process(awake(3), worker="c", file_locks=("/other.lock",))
    assert see(tries, holder, other, lockstep=True, counted=True).holders == ()
