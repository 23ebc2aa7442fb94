"""What stacks say of a rank: whether it waits for its peers, and whose line is shown for a whole job."""

import asyncio

import pytest

from heartbeat.agent.stacks.location import locate, locate_in_job
from heartbeat.agent.stacks.peer_waits import peer_wait
from heartbeat.agent.stacks.py_spy import StackTaker
from heartbeat.core.diagnosis.folding import fold_stacks
from heartbeat.core.model.stacks import Frame, Process, Thread
from heartbeat.instrument import timer
from tests.harness import PATIENCE, until

LIB = "/usr/lib/python3.11"
TORCH = f"{LIB}/site-packages/torch"
C10D = f"{TORCH}/distributed/distributed_c10d.py"
USER = "/job/train.py"
HOOK = "/opt/heartbeat/instrument/adapter.py"
BACKWARD = [f"{TORCH}/autograd/graph.py", f"{TORCH}/_tensor.py", USER]
STARTED = f"{LIB}/threading.py"
SAMPLER = timer.__file__


def thread(*frames, pid=1, id=1):
    """A frame is a file, or a function and a file."""
    pairs = (frame if isinstance(frame, tuple) else ("f", frame) for frame in frames)
    return Thread(pid=pid, id=id, frames=tuple(Frame(*pair, line) for line, pair in enumerate(pairs, 1)))


@pytest.mark.parametrize(
    ("threads", "expected"),
    [
        ([thread(HOOK, ("all_gather", C10D), ("all_gather_object", C10D), USER)], "all_gather_object"),
        ([thread(("irecv", C10D), USER)], "recv"),
        (
            [thread(f"{TORCH}/_ops.py", f"{TORCH}/distributed/_functional_collectives.py", USER)],
            "a collective",
        ),
        ([thread(("all_reduce", C10D), f"{TORCH}/distributed/algorithms/join.py", USER)], "join"),
        ([thread(f"{TORCH}/cuda/__init__.py", USER)], "device"),
        ([thread(*BACKWARD)], "backward"),
        ([thread(*BACKWARD), thread(STARTED, id=2)], "backward"),
        ([thread(*BACKWARD), thread(USER, id=2)], ""),  # A hook hangs on autograd's thread.
        ([thread(*BACKWARD), thread(SAMPLER, id=2)], "backward"),
        ([thread(STARTED, USER), thread(("get_rank", C10D), SAMPLER, id=2)], ""),
        ([thread(USER, *BACKWARD)], ""),
        ([thread(f"{TORCH}/nn/linear.py", f"{TORCH}/distributed/pipelining/stage.py", USER)], ""),
        ([thread(f"{TORCH}/distributed/checkpoint/filesystem.py", USER)], ""),
        ([thread(STARTED, USER), thread(("barrier", C10D), USER, STARTED, id=2)], "barrier"),
        ([thread(STARTED, USER), thread(("recv", C10D), USER, STARTED, id=2)], ""),
        ([thread(STARTED, f"{TORCH}/utils/data/dataloader.py", USER), thread(("barrier", C10D), id=2)], ""),
    ],
)
def test_calls_that_have_frames(threads, expected):
    assert peer_wait(threads, 0, lambda pid, frame: "") == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("comm.Allreduce(a, b)", "allreduce"),
        ("row.Gatherv(part, whole)", "gatherv"),
        ("parent.send(result, dest=0)", "send"),
        ("half = comm.Split(rank % 2)", "split"),
        ("file.Write_at_all(offset, data)", "write_at_all"),
        ("MPI.Finalize()", "exit"),
        ("data = connection.recv(4096)", ""),
        ("x = MPI.COMM_WORLD.recv(source=0)", "recv"),
        ("c.Barrier()", "barrier"),
        ("handle.wait()", "wait"),
        ("print(loss.item())", "device"),
        ("data = sock.recv(1)", ""),
        ("y = x.gather(0, index)", ""),
        ("time.sleep(999)", ""),
    ],
)
def test_calls_into_c_are_told_by_their_line(line, expected):
    assert peer_wait([thread(USER)], 0, lambda pid, frame: line) == expected


def test_our_hooks_and_compiled_code_are_not_the_users_line():
    assert locate([thread(HOOK, "/tmp/torchinductor_me/ab/cab.py", USER)], 1, 0) == "train.py:3"


LAUNCHER = [f"{TORCH}/distributed/elastic/agent/server/api.py", "/venv/bin/torchrun"]
SPAWNER = [f"{TORCH}/multiprocessing/spawn.py", USER]
WAITS, HANGS = [C10D, USER], [USER]
FETCHES = [f"{TORCH}/utils/data/dataloader.py", USER]


@pytest.mark.parametrize(
    (
        "family",
        "expected",
    ),  # For each process: the place of its parent in the list, from 1; its rank; its stack.
    [
        ([(0, None, LAUNCHER), (1, 0, WAITS), (1, 1, HANGS)], "train.py:1 in rank 1"),
        ([(0, None, LAUNCHER), (1, 0, WAITS), (1, 1, WAITS)], ""),
        ([(0, None, LAUNCHER), (1, 0, WAITS), (2, 0, HANGS)], ""),
        (
            [(0, None, LAUNCHER), (1, 0, WAITS), (1, 1, FETCHES), (3, 1, ["/job/data.py"])],
            "data.py:1 in rank 1",
        ),
        ([(0, None, SPAWNER), (1, None, WAITS), (1, None, HANGS)], "train.py:1"),
        ([(0, None, WAITS), (1, 1, HANGS)], "train.py:1 in rank 1"),  # Lightning's rank 0 starts the others.
        ([(0, None, FETCHES), (1, 1, WAITS)], "train.py:2"),
    ],
)
def test_the_line_of_a_job_is_never_a_waiting_ranks(family, expected):
    numbered = list(enumerate(family, 1))
    threads = [thread(*stack, pid=pid, id=pid) for pid, (_, _, stack) in numbered]
    processes = [
        Process(pid=pid, rank=rank, peer_wait="barrier" * (s == WAITS)) for pid, (_, rank, s) in numbered
    ]
    assert locate_in_job(threads, processes, {pid: parent for pid, (parent, _, _) in numbered}, 0) == expected


# As with mpi4py, the call that waits leaves no frame.
RANK = """\
import ctypes, functools, os, time, types
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
comm = types.SimpleNamespace(Barrier=functools.partial(time.sleep, 600))
{report}
if os.environ["PMI_RANK"] == "1":
    time.sleep(600)
comm.Barrier()
"""


def three_ranks(lab, report=""):
    starts = 'for n in 0 1 2; do PMI_RANK=$n PMI_SIZE=3 MPI_LOCALNRANKS=3 "$@" & done; wait'
    return ["sh", "-c", starts, "sh", *lab.script(RANK.format(report=report))]


def test_the_stacks_of_a_command_are_labelled_with_their_ranks(lab):
    job = lab.spawn(*three_ranks(lab))

    def labelled():
        taken = asyncio.run(StackTaker(PATIENCE).take("w", "g", job.pid))
        labels = {(process.rank, process.peer_wait) for process in taken.processes}
        return labels == {(None, ""), (0, "barrier"), (1, ""), (2, "barrier")} and taken.location

    until(lambda: labelled() == "job.py:6 in rank 1", labelled)
    folds = fold_stacks([asyncio.run(StackTaker(PATIENCE).take("w", "g", job.pid))])
    assert [fold.workers for fold in folds] == [("w rank-1",), ("w rank-0", "w rank-2")]


def test_stacks_name_the_rank_when_beats_tie(lab):
    job = three_ranks(lab, "import heartbeat; heartbeat.beat()")
    daemon = lab.daemon("run", "--group=job", "--stall-timeout=3s", "--", *job)
    daemon.wait_for("rank-0", "waiting", waiting_for=["rank-1"])
    until(lambda: "at job.py:6; 2 ranks waiting" in daemon.status()["groups"][0]["summary"], daemon.describe)


def test_a_thread_that_waits_for_its_broker_is_not_located_at_another_threads_line():
    packages = f"{LIB}/site-packages"
    loop = thread(f"{packages}/redis/connection.py", f"{packages}/celery/worker/loops.py")
    assert locate([loop, thread(USER, STARTED, id=2)], 1, 1) == "loops.py:2"
