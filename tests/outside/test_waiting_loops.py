"""Which loops only poll, retry or spin, and when one of them is seen to get nowhere."""

import textwrap

import pytest

from heartbeat.agent.outside.python.circling import Circlings
from heartbeat.agent.outside.python.places import place_of
from heartbeat.agent.outside.snapshot import Circling, Loop, Place
from heartbeat.agent.outside.source.lines import line_of
from heartbeat.core.model.stacks import Frame, Thread
from tests.outside.snapshots import BUSY, LISTENS, THEN, at, awake, parked, process, see, sleep


def loop_in(source):
    """The loop around the last line."""
    source = "import os, time\n" + textwrap.dedent(source).strip()
    return line_of(source.encode(), len(source.splitlines())).loop


@pytest.mark.parametrize(
    "head",
    [
        "while not os.path.exists(path):\n  print('not yet')",
        "while os.path.exists(lock):",
        "while subprocess.run(['pg_isready']).returncode != 0:",
        "while True:\n  answer = requests.get(url)\n  if answer.ok: return handle(answer)",
        "while job.state != 'done':\n  job.reload()",
        "while True:\n  try:\n    return connect()\n  except OSError as error:\n    tries += 1; log.warning(error)",
        "while link is None:\n  try:\n    link = dial()\n  except OSError:\n    pass",
    ],
)
def test_a_loop_that_only_asks_or_retries_is_a_wait(head):
    loop = loop_in(f"{head}\n  time.sleep(1)")
    assert loop.only_waits and loop.in_pause and not (loop.need or loop.carried)


@pytest.mark.parametrize(
    "head",
    [
        "while True:\n  if os.path.exists(path): handle(path)",
        "while True:\n  try:\n    handle(fetch())\n  except KeyboardInterrupt:\n    break",
        "while True:\n  job = fetch()\n  if job == 'quit': break\n  handle(job)",
        "while True:\n  try:\n    return jobs.get_nowait()\n  except queue.Empty:\n    pass",
        "for _ in range(99):\n  if os.path.exists(path): break",
        "while not os.path.exists(path):\n  if time.time() > end: raise TimeoutError",
        "while delete_batch():",
        "while True:\n  rows = fetch_rows()\n  if not rows: break",
        "while True:\n  data = link.read(99)\n  if data: pass\n  else: break",
        "while os.getppid() == parent:",
        "while os.path.exists('app.pid'):",
        "while True:\n  try:\n    fcntl.flock(file, fcntl.LOCK_NB); break\n  except OSError:\n    pass",
        "while not simulation.step():",
        "while read_temperature() < 80:",
        "while True:\n  is_cool = read_temperature() < 80\n  if is_cool: break",
        "def get_gpu():\n  return 0 if read_used() < 100 else None\nwhile (gpu := get_gpu()) is None:",
        "while stream.is_active():",
        "while not ros.is_shutdown():",
    ],
)
def test_a_loop_that_serves_works_or_has_a_limit_is_none(head):
    assert loop_in(f"{head}\n  time.sleep(1)") is None


def test_a_count_of_tries_matters_only_if_it_is_tested():
    source = "while True:\n  try:\n    return connect()\n  except OSError:\n    tries += 1\n    {}\n  time.sleep(1)"
    assert loop_in(source.format("print(tries)")).counters == {"tries"}
    assert loop_in(source.format("if tries == 5: raise")).carried == {"tries"}


@pytest.mark.parametrize(
    ("source", "carried"),
    [
        ("while low < high:\n  middle = (low + high) // 2\n  low = middle", {"low", "middle"}),
        ("while len(record) < 9:\n  record += link.recv(9)", {"record"}),
        ("while not os.path.exists(path):\n  pass", set()),
        ("while error > 0.1:\n  error = solver.step()", None),
        ("while stack:\n  node = stack.pop()", None),
        ("while total < goal:\n  total += sum(n for n in range(10**9))", None),
    ],
)
def test_a_loop_with_no_pause_is_followed_only_if_its_variables_are_all_that_it_depends_on(source, carried):
    loop = loop_in(source)
    assert (loop and loop.carried) == carried


POLLS, SPINS = Loop(3, in_pause=True), Loop(3, spins=True, carried=frozenset({"n"}))


def follow(loop, values, caller=lambda number: "1", bytes_taken=lambda number: 0):
    """Since when the loop has got nowhere, after one stack every 15 s with each of these values of `n`."""
    circlings = Circlings()
    for number, value in enumerate(values):
        frames = [
            (Frame("wait", "/job.py", 4), {"n": value}),
            (Frame("main", "/job.py", 9), {"job": caller(number)}),
        ]
        circlings.note(1, at(4, loop=loop), frames, bytes_taken(number), 15.0 * number)
    found = circlings.of(1, 15.0 * number)
    return found and found.since


def test_a_poll_gets_nowhere_while_no_variable_changes():
    assert follow(POLLS, ["7"] * 5) == 0
    assert follow(POLLS, [f"<Response at 0x{n}a>" for n in range(5)]) == 0
    assert follow(POLLS._replace(counters=frozenset({"n"})), "12345") == 0
    assert follow(POLLS, "12222") == 15
    assert follow(POLLS, "12345") is None
    assert follow(POLLS, ["7"] * 5, caller=str) is None


def test_a_poll_that_has_been_seen_to_end_is_rest():
    assert follow(POLLS, ["7"] * 9, caller=lambda number: str(number > 0)) == 15
    assert follow(POLLS, ["7"] * 9, caller=lambda number: str(number > 2)) is None


@pytest.mark.parametrize(("before", "rests"), [("print('next')", True), ("submit()", False)])
def test_a_retry_with_which_an_endless_loop_begins_is_rest(before, rests):
    retry = "while True:\n    try: return open(path)\n    except OSError: time.sleep(1)"
    inline = f"while True:\n  {before}\n  {retry}", [5]
    called = f"def take():\n  {retry}\nwhile True:\n  {before}\n  take()", [4, 7]
    for source, numbers in inline, called:
        stack = Thread(pid=1, id=1, frames=tuple(Frame("run", "/job.py", number) for number in numbers))
        place = place_of(stack, lambda frame, _, source=source: line_of(source.encode(), frame.line))
        assert (place.loop is None) == rests


def test_a_job_that_is_said_to_be_under_way_may_take_any_time():
    asks = POLLS._replace(asks_for_status=True)
    assert follow(asks, ['{"state": "RUNNING", "error": None}'] * 5) is None
    assert follow(asks, ['"RUNNING"'] * 50) is None
    assert follow(asks, ['"FAILED"'] * 5) == 0


def test_a_spin_gets_nowhere_once_a_state_comes_back():
    assert follow(SPINS, "12341") == 0
    assert follow(SPINS, "12345") is None
    assert follow(SPINS, "11234") is None  # It got no CPU between two stacks.
    assert follow(SPINS._replace(in_a_loop=True), "12341") is None
    assert follow(SPINS, ["[1, 2, ...]"] * 5) is None
    assert follow(SPINS, ["<bytes at 0x1>"] * 5) == 0
    assert follow(SPINS._replace(gathers=True), ["<bytes at 0x1>"] * 5, bytes_taken=int) is None


def test_a_loop_is_timed_anew_when_a_thread_leaves_that_may_have_ended_its_wait():
    circlings = Circlings()
    for now, company in (0.0, {"worker", "curl 1"}), (15.0, {"worker", "curl 2"}), (30.0, {"worker"}):
        circlings.note(1, at(4, loop=POLLS), [(Frame("wait", "/job.py", 4), {})], 0, now)
        circlings.note_company(company, read=True, now=now)
    assert circlings.of(1, 30.0).since == 0
    circlings.note_company(set(), read=False, now=32.0)
    assert circlings.of(1, 32.0).since == 32
    for now in 40.0, 41.0:
        circlings.note(1, Place(), (), 0, now)
    assert circlings.of(1, 41.0) is None


def test_a_poll_in_a_task_stays_in_view_between_its_stacks():
    circling = Circling(POLLS, "job.py:4", THEN)
    polls = awake(2, wait=sleep(1), last_place=at(4, in_task=True), circling=circling)
    assert see(process(parked(1, LISTENS, at(1)), polls)).since == THEN


def test_a_poll_is_a_stall_that_is_never_confirmed_and_none_if_something_works_for_it():
    def polls(id):
        return awake(id, at(4), wait=sleep(1), circling=Circling(POLLS, "job.py:4", THEN))

    seen = see(process(polls(1)))
    assert (seen.doing, seen.location, seen.since, seen.standstill) == ("still", "job.py:4", THEN, "limited")
    assert see(process(polls(1)), process(awake(2, usage=BUSY))).since is None
    assert see(process(polls(1), awake(2, at(9), wait=sleep(1)))).since is None
    assert see(process(awake(1, at(9), BUSY), polls(2))).since is None
    assert see(process(polls(1), parked(2, LISTENS, at(9)))).since is None
