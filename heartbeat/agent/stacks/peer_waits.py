"""Tells from a process's stacks whether it is in a call that waits for other ranks, or for its device."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.system_calls import kernel_function
from heartbeat.agent.stacks.location import is_ours, is_users, own_threads
from heartbeat.core.model.stacks import Frame, Thread
from heartbeat.core.model.waits import DEVICE, EXIT, POINT_TO_POINT

_C10D = "/torch/distributed/distributed_c10d.py"
_ADAPTERS_THREAD = "/heartbeat/instrument/timer.py"  # It calls into torch, but does none of the job's work.
# By the file of the innermost frame; the first that fits. A name stands for all the calls in that file.
_FILES = [
    (re.compile(pattern), name)
    for pattern, name in [
        (r"/torch/distributed/(checkpoint|elastic|launcher|run\.py)", ""),
        (r"/torch/distributed/rendezvous\.py", "init_process_group"),
        (r"/torch/distributed/pipelining/", "recv"),
        (r"/torch/distributed/", "a collective"),
        (r"/torch/nn/parallel/distributed\.py", "DistributedDataParallel"),
        (r"/torch/autograd/(graph|__init__)\.py", "backward"),
        (r"/torch/(cuda|accelerator)/(__init__|streams)\.py|/torch/_tensor_str\.py", DEVICE),
        (r"/jax/_src/distributed\.py", "initialize"),
        # JAX runs ahead of its devices, and a process blocks wherever it next needs a result.
        (r"/jax/_src/(array|api|dispatch|pjit|interpreters/pxla)\.py", DEVICE),
    ]
]
_PASSES_ON = re.compile(r"/torch/(_ops|_tensor|_compile|_dynamo/eval_frame|utils/_python_dispatch)\.py")
_BLOCKS_ON_A_THREAD = re.compile(r"/(threading|queue|concurrent/futures/_base)\.py$")
# A call into C leaves no frame of its own, so these are looked for in the text of the innermost line.
# mpi4py's calls are known by a communicator's usual names, by a name that only MPI uses, or by an argument's name.
_MPI_ALONE = r"barrier|bcast|allreduce|allgatherv?|alltoall[vw]?|sendrecv(?:_replace)?"
_MPI_CALLS = rf"{_MPI_ALONE}|reduce(?:_scatter\w*)?|gatherv?|scatterv?|(?:ex)?scan|[sb]?send|recv|m?probe"
_MPI = re.compile(
    rf"(?i:(?:comm|world|cart)\w*\.({_MPI_CALLS})\(|\.({_MPI_ALONE})\()"
    rf"|\.(?=[A-Z]|\w+\(.*\b(?:root|dest|source)=)((?i:{_MPI_CALLS}))\("
    r"|\.(Split|Dup|Create_cart|Fence|(?:Read|Write)(?:_at)?_all)\(|\bMPI\.(Finalize|File\.Open)\("
)
_HANDLE = re.compile(r"\.(wait|Wait|[Ww]ait(all|any|some))\(")
_SYNCHRONIZES = re.compile(r"\.(item|tolist|cpu|numpy|synchronize|cuda|to|block_until_ready)\(")
_TAKES_A_LOCK = re.compile(r"^\s*with |\.(acquire|get|put)\(")
_MOST_MAPS = 4 * 2**20


def peer_wait(threads: Sequence[Thread], stuck: int, source: Callable[[int, Frame], str]) -> str:
    """The name of the call, or DEVICE, or nothing. `threads` are those of one process."""
    first, *others = own_threads(threads, threads[0].pid, stuck)
    others = [t for t in others if t.frames and not t.frames[-1].file.endswith(_ADAPTERS_THREAD)]
    call = _call(first, source)
    if call == "backward":
        # On a GPU, autograd's own threads run the hooks while the caller waits. Python did not start them.
        hooks = [t for t in others if not t.frames[-1].file.endswith("/threading.py")]
        return _call(hooks[0], source) if hooks else call
    inside = list(takewhile(lambda frame: not is_users(frame), first.frames))
    if not call and inside and all(_BLOCKS_ON_A_THREAD.search(frame.file) for frame in inside):
        # It waits for a thread, which may run the collectives. One that only listens for messages does not count.
        calls = (_call(thread, source) for thread in others)
        return next((call for call in calls if call and call not in POINT_TO_POINT), "")
    return call


def _call(thread: Thread, source: Callable[[int, Frame], str]) -> str:
    frames = [frame for frame in thread.frames if not is_ours(frame) and not _PASSES_ON.search(frame.file)]
    if not frames:
        return ""
    inside = list(takewhile(lambda frame: not is_users(frame), frames))
    if any(frame.file.startswith("<frozen importlib") for frame in inside):
        return ""  # It only imports that library.
    if any(frame.file.endswith("/torch/distributed/algorithms/join.py") for frame in inside):
        return "join"
    if frames[0].file.endswith(_C10D):
        called = [frame.function for frame in inside if frame.file.endswith(_C10D)][-1]
        return "recv" if "recv" in called else "send" if "send" in called else called
    for pattern, name in _FILES:
        if pattern.search(frames[0].file):
            return name
    line = source(thread.pid, frames[0])
    if mpi := _MPI.search(line):
        name = next(filter(None, mpi.groups())).lower()
        if name == "finalize":
            return EXIT
        return "recv" if "recv" in name or "probe" in name else "send" if "send" in name else name
    if "_c10d_functional." in line:
        return "a collective"  # In code that the compiler wrote.
    if _HANDLE.search(line) and is_users(frames[0]):
        return "wait"  # On an asynchronous operation: the waits of Python's own library have frames.
    compiled = is_users(frames[0]) and "(" in line and not _TAKES_A_LOCK.search(line)
    return DEVICE if _SYNCHRONIZES.search(line) or (compiled and _sleeps_in_jax(thread)) else ""


def _sleeps_in_jax(thread: Thread) -> bool:
    """A jitted function has no frame and any name. It waits for its devices on a futex, as sleeps and reads do not."""
    folder = f"/proc/{thread.pid}"
    in_futex = "futex" in kernel_function(f"{folder}/task/{thread.id}")
    return in_futex and b"/jaxlib/" in procfs.read(f"{folder}/maps", _MOST_MAPS)
