"""What stacks and source lines say about a wait."""

import os
import textwrap
import time

import pytest

from heartbeat.agent.outside.python.places import place_of, roams, trace_of
from heartbeat.agent.outside.source.lines import Line, SourceLines, line_of
from heartbeat.core.model.stacks import Frame, Thread

FOLDERS = {"lib": "/usr/lib/python3.11/", "site": "/v/lib/python3.11/site-packages/", "job": "/job/"}


def frames(*calls):
    """Outermost first, each as `FOLDER:FILE:FUNCTION`, and then perhaps `:LINE`."""
    parts = [[*call.split(":"), "1"] for call in reversed(calls)]
    return tuple(Frame(p[2], f"{FOLDERS[p[0]]}{p[1]}.py", int(p[3])) for p in parts)


def place(*calls, text=""):
    return place_of(Thread(pid=1, id=1, frames=frames(*calls)), lambda frame, callee: Line(text))


MAIN, WAIT = "job:a:main", "lib:threading:Condition.wait"
THREAD = "lib:threading:Thread._bootstrap", "lib:threading:Thread.run"


@pytest.mark.parametrize(
    ("calls", "text", "spot"),
    [
        (["lib:queue:Queue.get", WAIT], "", "GET"),
        (["lib:queue:put", "lib:threading:wait"], "", "PUT"),
        (["lib:concurrent/futures/_base:Future.result", WAIT], "", "RESULT"),
        (["lib:threading:Event.wait", WAIT], "ready.wait()", "EVENT"),
        (["lib:threading:Event.wait", WAIT], "self._shutdown_event.wait()", "FOR_WORK"),
        (
            ["site:redis/commands/core:ListCommands.blpop", "site:redis/connection:read_response"],
            "",
            "FOR_WORK",
        ),
        (
            ["site:redis/commands/core:BasicKeyCommands.get", "site:redis/connection:read_response"],
            "",
            "REPLY",
        ),
        (["site:requests/api:get", "lib:http/client:HTTPResponse.begin", "lib:socket:readinto"], "", "REPLY"),
        (["site:filelock/_api:BaseFileLock.acquire"], "", "FILE_LOCK"),
        (["site:torch/utils/data/dataloader:_get_data", "lib:multiprocessing/queues:get"], "", "LOADER"),
        ([], "with self.lock:", "LOCK"),
        ([], "cursor.execute(query)", "REPLY"),
        (["lib:asyncio/locks:__aenter__", "lib:asyncio/locks:acquire"], "", "LOCK"),
        ([], "await gather(tick(), lock.acquire())", "OTHER"),
        ([], "time.sleep(5)", "OTHER"),
    ],
)
def test_the_kind_of_a_wait(calls, text, spot):
    assert place(MAIN, *calls, text=text).spot.name == spot


def test_a_pools_thread_is_a_chore_only_while_it_has_no_task():
    pool = *THREAD, "lib:concurrent/futures/thread:_worker"
    task = *pool, "lib:concurrent/futures/thread:_WorkItem.run"
    assert place(*pool).chore and place(*THREAD[:1], "site:tqdm/_monitor:run", WAIT).chore
    assert not place(*task).chore and not place(*THREAD, "site:acme/client:loop", WAIT).chore
    assert place(*task, MAIN).in_task and not place(*THREAD, MAIN).in_task


def test_a_forked_child_is_not_where_its_parent_started_it():
    idle = place(
        MAIN, "lib:multiprocessing/process:BaseProcess._bootstrap", "lib:multiprocessing/pool:worker"
    )
    assert (idle.location, idle.chore) == ("", True)


@pytest.mark.parametrize(
    ("source", "true"),
    [
        ("while True:\n  message = link.recv()  # here\n  handle(message)", "heads_loop paces_loop in_loop"),
        (
            "while up:\n  print(1)\n  try:\n    link.recv()  # here\n  finally: pass",
            "heads_loop paces_loop in_loop",
        ),
        ("for line in link:  # here\n  handle(line)", "heads_loop paces_loop in_loop"),
        ("while True:\n  link.send(b'x')\n  link.recv()  # here", "paces_loop in_loop"),
        ("for job in jobs:\n  results.get()  # here", "in_loop"),
        ("while True:\n  if due:\n    job()  # here\n  time.sleep(1)", "in_loop loop_pauses_elsewhere"),
        ("while True:\n  def take():\n    return link.recv()  # here", "heads_function"),
        ("with first:\n  with second:  # here\n    pass", "has_lock"),
        ("with open(name):\n  with second:  # here\n    pass", ""),
        ("first.acquire()\nsecond.acquire()  # here", "has_lock"),
        (
            "while piece := link.recv(9):  # here\n  pieces.append(piece)",
            "heads_loop paces_loop in_loop gathers",
        ),
        (
            "while piece := link.recv(9):  # here\n  seen.append(parse(piece))",
            "heads_loop paces_loop in_loop",
        ),
        ("for job in jobs:\n  size = link.readline()\n  link.read(size)  # here", "in_loop reads_on"),
        ("for job in jobs:\n  size = file.readline()\n  link.read(size)  # here", "in_loop"),
        ("this is no Python  # here", ""),
    ],
)
def test_what_the_source_says_of_a_line(source, true):
    lines = textwrap.dedent(source).splitlines()
    number = next(n for n, line in enumerate(lines, 1) if line.endswith("# here"))
    found = line_of(source.encode(), number)
    assert {name for name, value in found._asdict().items() if value is True} - {
        "can_end",
        "work_follows",
    } == set(true.split())
    assert found.text == lines[number - 1].removesuffix("# here")


@pytest.mark.parametrize(
    ("head", "body", "rounds"),
    [
        ("while child.poll() is None", "pass", "WATCHES"),
        ("while not all(one.done() for one in futures)", "pass", "WATCHES"),
        ("while not exists(path)", "print('not yet')", "CHECKS"),
        ("while True", "pass", "CHECKS"),
        ("for page in pages", "fetch(page)", "WORKS"),
        ("while pages", "fetch(pages.pop())", "WORKS"),
        ("while True", "page = fetch()\n  if not page: break\n  store(page)", "WORKS"),
        ("while True", "answer = fetch()\n  if answer.ok: break", "UNKNOWN"),
        ("while not job.finished", "job.reload()", "UNKNOWN"),
        ("for _ in range(99)", "try:\n    connect()\n    break\n  except OSError: pass", "UNKNOWN"),
        ("for _ in range(99)", "if ready(): break", "UNKNOWN"),
        ("while True", "report()", "UNKNOWN"),
    ],
)
def test_what_a_loop_does_between_its_pauses(head, body, rounds):
    source = f"{head}:\n  {body}\n  time.sleep(1)"
    assert line_of(source.encode(), len(source.splitlines())).rounds.name == rounds


def test_no_stall_is_inferred_from_a_file_that_was_changed_after_its_process_started(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("while not os.path.exists('flag'):\n  time.sleep(1)")
    for changed_at, is_trusted in (0, True), (time.time() + 60, False):
        os.utime(script, (changed_at, changed_at))
        line = SourceLines().line(os.getpid(), "worker", Frame("<module>", str(script), 2))
        assert line.in_loop and (bool(line.loop), bool(line.ahead)) == (is_trusted, is_trusted)


def test_a_loop_over_items_with_no_pause_is_no_spin():
    assert line_of(b"for n in range(10**9):\n  total += n", 2).rounds.name == "COUNTS"
    assert line_of(b"for _ in count():\n  if ready(): break", 2).rounds.name == "UNKNOWN"


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([[MAIN, "job:a:attend"], [MAIN, "job:a:project"]], True),
        ([[f"{MAIN}:{line}"] for line in range(4)], True),
        ([[MAIN]] * 4, False),
        ([[MAIN], [MAIN, "job:a:ready:7"], [MAIN, "job:a:ready:8"]], False),
        ([[MAIN, f"lib:genericpath:exists:{line}"] for line in range(5)], False),
        ([[MAIN, "job:a:Client.poll", call] for call in ("job:a:one", "job:a:other")], False),
    ],
)
def test_a_stack_roams_only_beyond_the_few_lines_of_a_polling_loop(stacks, expected):
    assert roams([trace_of(frames(*calls)) for calls in stacks]) == expected
