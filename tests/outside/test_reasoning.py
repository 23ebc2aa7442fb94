"""From a snapshot to a sighting, on snapshots that are made up."""

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.reasoning import sightings
from heartbeat.agent.outside.snapshot import (
    Backlog,
    Call,
    End,
    Place,
    Process,
    Rounds,
    Snapshot,
    Spot,
    Task,
    Thing,
    Thread,
    Usage,
    Wait,
)
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.outside.worker import SHORT, Patience
from heartbeat.core.text import public, revealed

NOW, THEN = 1000.0, 900.0
BUSY, WRITING = Usage(user=1.0), Usage(system=0.1, written=5e6, writes=5)
FUTEX = Wait(Call.FUTEX, address=1)
LISTENS = Wait(Call.IO, "accepting on", (End(Thing.LISTENER, "port 80"),))


def at(line, spot=Spot.OTHER, **more):
    return Place(spot=spot, location=f"job.py:{line}", **more)


def parked(id, wait, place=None, **more):
    return Thread(id=id, ran_at=THEN, parked=True, wait=wait, place=place, **more)


def awake(id, place=None, usage=Usage(), **more):  # noqa: B008
    return Thread(id=id, ran_at=NOW, place=place, usage=usage, **more)


def sleep(seconds):
    return Wait(Call.SLEEP, timeout=seconds)


def pipe(*holders, writing=False):
    end = End(Thing.PIPE, "a pipe", writing, holders)
    return Wait(Call.IO, "writing to" if writing else "reading", (end,))


def connection(*holders, timeout=None, **end):
    return Wait(Call.IO, "reading", (End(Thing.SOCKET, "the peer db:5432", False, holders, **end),), timeout)


def child(pid):
    return Wait(Call.CHILD, holders=(pid,))


def process(*threads, worker="w", **more):
    python = any(thread.place for thread in threads)
    holders = tuple(thread.id for thread in threads if thread.place and thread.place.has_lock)
    usage = Usage(*map(sum, zip(*(thread.usage for thread in threads), strict=True)))
    more = {"active": True, "python": python, "usage": usage, "lock_holders": holders} | more
    return Process(pid=threads[0].id, name="job", worker=worker, threads=threads, **more)


def see_all(*processes, patience=None, **subject):
    """The first process of each worker is its own, and the parent of its others."""
    families = {}
    for one in processes:
        families.setdefault(one.worker, []).append(one.pid)
    whole = {}
    for one in processes:
        family = tuple(families[one.worker])
        children = one.children or (family[1:] if one.pid == family[0] else ())
        whole[one.pid] = replace(one, family=family, children=children)
    subjects = [Subject(worker, pids[0], **subject) for worker, pids in families.items() if worker]
    return sightings(Snapshot(NOW, whole), subjects, patience or Patience())


def see(*processes, **subject):
    return see_all(*processes, **subject)["w"]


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


CONSUMES, EXITS = at(9, Spot.GET, heads_loop=True), Place(spot=Spot.HELPERS, exiting=True)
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


def test_a_wait_for_a_pool_counts_from_the_pools_last_task():
    waits = awake(1, at(4, Spot.RESULT), wait=replace(FUTEX, timeout=15.0), there_since=THEN)
    idle = parked(2, FUTEX, Place(spot=Spot.GET, chore=True, pooled=True))
    assert see(process(waits, idle)).since == THEN
    assert see(process(waits, replace(idle, ran_at=NOW - 3))).since == NOW - 3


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


IN_BARRIER = at(4, Spot.PEERS, call="barrier")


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


HELPERS, LOADER = at(4, Spot.HELPERS), at(4, Spot.LOADER)
NATIVE = {"stacks_read": 3, "in_native_code": True}
SENDING = Wait(Call.IO, "writing to", (End(Thing.SOCKET, writing=True),))
SIGNS = {
    "it writes 5.0 MB/s": [process(awake(1, usage=WRITING))],
    "it reads 0.2 MB/s": [process(awake(1, usage=Usage(fetched=2e5, read=2e5, reads=20)))],
    "it sends 3.0 MB/s": [process(awake(1, usage=Usage(sent=3e6)))],
    "it sends over a socket": [process(awake(1, wait=SENDING, habitual=True))],
    "it computes, and its stack changes": [process(awake(1, at(4), Usage(user=0.1, queued=0.9), roams=True))],
    "it writes 9.0 MB/s": [process(awake(1, IN_BARRIER, Usage(written=9e6), roams=True))],
    "it computes in one long call": [process(awake(1, at(4), BUSY, **NATIVE))],
    "it waits for a thread or child that writes 5.0 MB/s": [
        process(parked(1, child(2))),
        process(awake(2, usage=WRITING)),
    ],
    "it waits for a thread or child that computes": [
        process(parked(1, FUTEX, HELPERS)),
        process(awake(2, at(9), BUSY)),
    ],
}
NO_SIGNS = {
    "sleeps between checks": [process(awake(1, at(4), roams=True))],
    "spins in a few lines": [process(awake(1, at(4), BUSY))],
    "spins in system calls": [process(awake(1, at(4), Usage(user=0.6, system=0.4), roams=True))],
    "spins in a collective": [process(awake(1, IN_BARRIER, Usage(user=1, sent=1e6), **NATIVE))],
    "spins for its GPU": [process(awake(1, at(4), BUSY, **NATIVE), has_gpu=True)],
    "rereads a small file": [process(awake(1, at(4), Usage(user=1, read=9e6, reads=2e5)))],
    "prints retries": [process(awake(1, usage=Usage(written=2e5, writes=5e3)))],
    "another thread logs": [process(parked(1, FUTEX, at(4, Spot.EVENT)), awake(2, usage=WRITING))],
    "its loader spins": [process(parked(1, pipe(2), LOADER)), process(awake(2, at(9), BUSY))],
    "it spins beneath a script": [process(parked(1, child(2))), process(awake(2, at(9), BUSY))],
}


@pytest.mark.parametrize("words", SIGNS)
def test_signs_of_work(words):
    assert see(*SIGNS[words], counted=True, threads=(1,)).work == {1: words}


@pytest.mark.parametrize("processes", NO_SIGNS.values(), ids=NO_SIGNS)
def test_waiting_in_any_manner_is_no_sign_of_work(processes):
    assert see(*processes, counted=True, threads=(1,)).work == {}
