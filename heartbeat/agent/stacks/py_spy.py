"""Reads the stacks of a worker and its children from outside, with py-spy.

Nothing is paused, unless someone asks for the frames of C code.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.system_calls import kernel_function
from heartbeat.agent.outside.python import coroutines
from heartbeat.agent.outside.source.lines import source_line
from heartbeat.agent.stacks.lent_reads import run_with_reads_of
from heartbeat.agent.stacks.location import locate, locate_in_job
from heartbeat.agent.stacks.peer_waits import peer_wait
from heartbeat.agent.stacks.thread_ids import system_ids
from heartbeat.core.model.stacks import Frame, Process, Stacks, Thread
from heartbeat.core.text import printable, quote
from heartbeat.system.tasks import in_thread
from heartbeat.worker.identity import command_rank

AT_ONCE = 4
PROCESSES = 32
THREADS = 256
FRAMES = 100  # For each thread.
ALL_FRAMES = 4000
DENIED = "ptrace is denied"
_SECONDS = 10.0
_ATTEMPTS = 4
_TEXT = 300


# The frames of one thread, innermost first, each with a short text for the value of each of its local variables.
Variables = Sequence[tuple[Frame, Mapping[str, str]]]


class _SpyVariable(msgspec.Struct):
    name: str
    repr: str | None = None


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_SpyVariable] | None = None


class _SpyThread(msgspec.Struct):
    frames: list[_SpyFrame]
    thread_id: int = 0  # The C library's, which is the address of its record of the thread.
    os_thread_id: int | None = None
    thread_name: str | None = None
    owns_gil: bool = False


class Unreadable(Exception):
    """Why a process has no stacks, and how to get them."""


class NotPython(Unreadable):
    pass


class NoInterpreter(Unreadable):
    """It is a Python that has not begun or has ended, or one that py-spy cannot make sense of."""


class StackTaker:
    def __init__(self, seconds: float = _SECONDS, *, native: bool = False) -> None:
        """With `native`, the stacks have C frames too, and each process is paused while it is read."""
        self._seconds, self._native = seconds, native
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def take(
        self, worker: str, group: str, pid: int, thread: int = 0, *, rank: int | None = None
    ) -> Stacks:
        """`thread` is the system's id of the one that is stuck. A failure is told in `Stacks.error`.

        `rank` is the worker's, if it is one. Else it may be a launcher, with ranks among its children.
        """

        def work() -> Stacks:
            deadline = time.monotonic() + self._seconds
            stacks = _capture(worker, group, pid, thread, deadline, rank)
            return _with_tasks(_with_c_frames(stacks, deadline) if self._native else stacks, deadline)

        async with self._turns:
            try:
                return await asyncio.wait_for(in_thread(work, "heartbeat-stacks"), self._seconds + 2)
            except TimeoutError:
                error = f"reading process {pid} timed out; it may be stuck in the kernel"
            except OSError as problem:
                error = f"the agent cannot read process {pid}: {problem.strerror}"
            return Stacks(worker=worker, group=group, time=time.time(), error=error)


def _capture(worker: str, group: str, pid: int, stuck: int, deadline: float, rank: int | None) -> Stacks:
    taken = time.time()
    if pid <= 0:
        error = "no process of it is visible to the agent; in a pod, set shareProcessNamespace: true"
        return Stacks(worker=worker, group=group, time=taken, error=error)
    try:
        family = _family_of(psutil.Process(pid))
    except psutil.Error:
        return Stacks(worker=worker, group=group, time=taken, error=f"process {pid} has ended")

    described = list(filter(None, map(_describe, family)))
    processes = [process for process, _ in described]
    threads: list[Thread] = []
    problems: list[Unreadable] = []
    # One call for each process: with --json, py-spy's own --subprocesses leaves the children out.
    for index, process in enumerate(processes):
        try:
            if own := dump(process, deadline):
                threads += own
                processes[index] = replace(process, peer_wait=peer_wait(own, stuck, source_line))
        except Unreadable as problem:
            problems.append(problem)
            if process.pid == pid and not isinstance(problem, NotPython):
                break
    # A shell around Python, or a helper program beneath it, is nothing to remark on.
    problems.sort(key=lambda problem: isinstance(problem, NotPython))
    error = "" if threads else str(problems[0]) if problems else f"process {pid} runs no Python code just now"
    threads.sort(key=lambda thread: (thread.id != stuck, thread.id != thread.pid))
    kept = sorted(_within_limits(threads), key=lambda thread: (thread.pid != pid, thread.pid))
    if rank is None and processes:
        location = locate_in_job(threads, processes, {p.pid: parent for p, parent in described}, stuck)
    else:
        # Under Lightning's launcher the other ranks are children of rank 0, whose own variables give no rank.
        processes = [replace(p, rank=rank) if p.pid == pid else p for p in processes]
        others = {process.pid for process in processes if process.rank not in (None, rank)}
        location = locate([thread for thread in threads if thread.pid not in others], pid, stuck)
    return Stacks(
        worker=worker,
        group=group,
        time=taken,
        threads=tuple(kept),
        processes=tuple(processes),
        location=location,
        error=error,
    )


def _family_of(root: psutil.Process) -> list[psutil.Process]:
    """Itself first. psutil would read every process of the host to find the children, which Linux can list."""
    if not os.path.exists("/proc/thread-self/children"):
        return [root, *root.children(recursive=True)][:PROCESSES]
    family = [root]
    for parent in family:
        for thread in procfs.numbers_in(f"/proc/{parent.pid}/task", procfs.MOST_THREADS):
            for child in procfs.children(f"/proc/{parent.pid}/task/{thread}")[: PROCESSES - len(family)]:
                with contextlib.suppress(psutil.Error):
                    family.append(psutil.Process(child))
    return family


def _with_c_frames(stacks: Stacks, deadline: float) -> Stacks:
    """A second reading. The user's line is found in the first, where no C library can be taken for their code."""
    threads: list[Thread] = []
    error = stacks.error
    for process in stacks.processes:
        own = [thread for thread in stacks.threads if thread.pid == process.pid]
        try:
            if own and process.status not in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING):
                raise Unreadable(f"process {process.pid} is {process.status}, and cannot be paused")
            order = {thread.id: place for place, thread in enumerate(own)}
            again = dump(process, deadline, native=True) if own else []
            own = sorted(again, key=lambda thread: order.get(thread.id, len(order))) or own
        except Unreadable as problem:
            error = f"no C frames: {problem}"
        threads += own
    return replace(stacks, threads=tuple(_within_limits(threads)), error=error)


def _with_tasks(stacks: Stacks, deadline: float) -> Stacks:
    """Adds the suspended tasks of asyncio, which are in no thread's stack."""
    threads = list(stacks.threads)
    for process in stacks.processes:
        if time.monotonic() + coroutines.SECONDS <= deadline:
            threads += coroutines.suspended_tasks(
                process.pid, (t for t in stacks.threads if t.pid == process.pid)
            )
    return replace(stacks, threads=tuple(_within_limits(threads)))


def _within_limits(threads: list[Thread]) -> list[Thread]:
    kept, room = [], ALL_FRAMES
    for thread in threads[:THREADS]:
        room -= len(thread.frames)
        if room < 0:
            break
        kept.append(thread)
    return kept


def _describe(process: psutil.Process) -> tuple[Process, int] | None:
    """With the pid of its parent."""
    try:
        known = process.as_dict(["cmdline", "name", "status", "cpu_times", "memory_info", "ppid", "environ"])
    except psutil.Error:
        return None
    described = Process(
        pid=process.pid,
        command=printable(" ".join(known["cmdline"] or [known["name"] or ""]), _TEXT),
        status=known["status"] or "",
        waits_in=kernel_function(f"/proc/{process.pid}"),
        cpu_seconds=sum(known["cpu_times"][:2]) if known["cpu_times"] else 0.0,
        memory_bytes=known["memory_info"].rss if known["memory_info"] else 0,
        rank=command_rank(known["environ"] or {}, known["cmdline"] or [""]),
    )
    return described, known["ppid"] or 0


def dump(process: Process, deadline: float, *, native: bool = False) -> list[Thread]:
    return [thread for thread, _ in _dump(process, deadline, "--native" if native else "--nonblocking")]


def dump_with_variables(process: Process, deadline: float) -> list[tuple[Thread, Variables]]:
    """The values are the job's own data. They are for comparing, and must never be shown or stored."""
    return _dump(process, deadline, "--nonblocking", "--locals")


def _dump(process: Process, deadline: float, *options: str) -> list[tuple[Thread, Variables]]:
    if process.status == psutil.STATUS_ZOMBIE:
        raise NotPython(f"process {process.pid} has ended")
    command = [_py_spy(), "dump", *options, "--json", "--full-filenames", "--pid", str(process.pid)]
    complaint = ""
    # A process that is not paused can change a stack under the reader, so a failure is worth another try.
    for _ in range(_ATTEMPTS):
        try:
            done = _run(command, process.pid, deadline)
            threads = msgspec.json.decode(done.stdout, type=list[_SpyThread])
            ids = system_ids(process.pid, [(thread.os_thread_id, thread.thread_id) for thread in threads])
            return [_thread(process.pid, id, thread) for id, thread in zip(ids, threads, strict=True)]
        except subprocess.TimeoutExpired:
            raise Unreadable(f"py-spy timed out on process {process.pid}") from None
        except OSError as error:
            raise Unreadable(f"cannot run {command[0]}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            complaint = done.stderr.decode(errors="replace").partition("Stack backtrace")[0].strip()
        lowered = complaint.lower()
        if any(words in lowered for words in ("permission denied", "not permitted", "requires root")):
            raise Unreadable(denied(process.pid))
        # py-spy says this of other programs, but also of a Python that is newer than itself.
        if "failed to find python version" in lowered or "unsupported version of python" in lowered:
            if _runs_python(process.pid):
                raise Unreadable(
                    f"py-spy cannot read the Python of process {process.pid}; if that is a recent release,"
                    " run `pip install --upgrade py-spy` where the agent runs"
                )
            raise NotPython(
                f"process {process.pid} ({quote(process.command)}) is not Python, so only its state is shown"
            )
    kind = NoInterpreter if "failed to find a python interpreter" in complaint.lower() else Unreadable
    raise kind(f"py-spy failed on process {process.pid}: {printable(complaint, _TEXT) or 'no output'}")


def _run(command: list[str], pid: int, deadline: float) -> subprocess.CompletedProcess[bytes]:
    """The exit status is of no use: under `run`, the supervisor may reap it first."""

    def start() -> subprocess.CompletedProcess[bytes]:
        timeout = max(deadline - time.monotonic(), 0)
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, start_new_session=True
        )

    if _yama_scope() == 1:
        with contextlib.suppress(OSError):  # It is no descendant of ours, and py-spy will say so.
            return run_with_reads_of(pid, start)
    return start()


def _yama_scope() -> int:
    return int(procfs.read("/proc/sys/kernel/yama/ptrace_scope") or 0)


def _runs_python(pid: int) -> bool:
    try:
        return Path(psutil.Process(pid).exe()).name.lower().startswith("python")
    except psutil.Error:
        return False


def _thread(pid: int, id: int, found: _SpyThread) -> tuple[Thread, Variables]:
    frames = [
        Frame(printable(frame.name, _TEXT), printable(frame.filename, _TEXT), max(frame.line, 0))
        for frame in found.frames[:FRAMES]
    ]
    variables = ({one.name: one.repr or "" for one in frame.locals or ()} for frame in found.frames)
    thread = Thread(
        pid=pid,
        id=id,
        name=printable(found.thread_name or "", _TEXT),
        holds_gil=found.owns_gil,
        frames=tuple(frames),
    )
    return thread, list(zip(frames, variables, strict=False))


def _py_spy() -> str:
    # The one installed with us comes first: a service's PATH seldom has the environment's folder.
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0])]
    if found := shutil.which("py-spy", path=os.pathsep.join(filter(None, folders))) or shutil.which("py-spy"):
        return found
    raise Unreadable("py-spy is not installed; run `pip install py-spy` where the agent runs")


def denied(pid: int) -> str:
    return f"not allowed to read process {pid} ({DENIED}); {_remedy()}"


def _remedy() -> str:
    if sys.platform == "darwin":
        return "run the agent as root"
    yama = " with `sysctl kernel.yama.ptrace_scope=0`" if _yama_scope() else ""
    beneath = "start it beneath `heartbeat run`, or " if _yama_scope() == 1 else ""
    return (
        f"{beneath}run the agent as the worker's user{yama}, or give it CAP_SYS_PTRACE "
        "(Docker: --cap-add SYS_PTRACE; Kubernetes: securityContext.capabilities.add)"
    )
