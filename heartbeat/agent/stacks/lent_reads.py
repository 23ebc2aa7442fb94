"""Runs py-spy where the agent may read a process's memory but py-spy may not.

Under Yama's `ptrace_scope=1`, Ubuntu's default, a process may read only its descendants. Beneath `run` every
worker is the sidecar's descendant, but only a sibling or cousin of the py-spy that the sidecar starts. The
usual way out, PR_SET_PTRACER, would have to be called in each worker, and would replace the one grant that
MPI libraries make there for their own copies between ranks.

So the job is left alone, and the agent does the reading: a seccomp filter stops py-spy at each
`process_vm_readv`, and the agent copies the bytes from the worker into py-spy. Nobody gains a right. The filter
is put on a thread that does nothing but start py-spy, since a filter binds only its thread and what that starts.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# The numbers of the system calls `seccomp` and `process_vm_readv`.
_CALLS = {"x86_64": (317, 310), "aarch64": (277, 270)}
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER = 38, 1, 8
_LOAD_CALL, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ASK_LISTENER, _ALLOW = 0x7FC00000, 0x7FFF0000
# From linux/seccomp.h. A request is an id, a pid and the call's six arguments; a reply is the id and a result.
_RECEIVE, _REQUEST = 0xC0502100, struct.Struct("=QI20x6Q")
_SEND, _REPLY = 0xC0182101, struct.Struct("=QqiI")
_IOVEC = struct.Struct("=QQ")
_LARGEST_READ = 256 * 2**20


def run_with_reads_of(pid: int, start: Callable[[], T]) -> T:
    """Call `start`, and serve the reads that its child processes make of that process.

    Raises OSError if we may not read it either, or if the kernel lacks seccomp notifications (before 5.0).
    """
    listening: Future[int] = Future()
    result: Future[T] = Future()

    def filtered() -> None:
        try:
            listening.set_result(_filter_this_thread())
            result.set_result(start())
        except Exception as error:
            (result if listening.done() else listening).set_exception(error)

    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        threading.Thread(target=filtered, name="heartbeat-py-spy", daemon=True).start()
        listener = listening.result()
        try:
            waiting = select.poll()
            waiting.register(listener, select.POLLIN)
            while not result.done():
                if any(event & select.POLLIN for _, event in waiting.poll(20)):
                    with contextlib.suppress(OSError):  # The caller was killed meanwhile.
                        _serve(listener, pid, memory.fileno())
        finally:
            os.close(listener)
    return result.result()


def _filter_this_thread() -> int:
    if platform.machine() not in _CALLS:
        raise OSError(errno.ENOSYS, "no seccomp filter for this processor")
    seccomp, read = _CALLS[platform.machine()]
    steps = [
        (_LOAD_CALL, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, read),
        (_RETURN, 0, 0, _ASK_LISTENER),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _NEW_LISTENER)), program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
    return listener


def _serve(listener: int, pid: int, memory: int) -> None:
    request, caller, target, *vectors, _ = _REQUEST.unpack(
        fcntl.ioctl(listener, _RECEIVE, bytes(_REQUEST.size))
    )
    local, locals_, remote, remotes = vectors
    copied, error = 0, errno.EPERM
    if target == pid and locals_ == remotes == 1:  # py-spy reads one range at a time.
        try:
            with open(f"/proc/{caller}/mem", "r+b", buffering=0) as file:
                into, room = _IOVEC.unpack(os.pread(file.fileno(), _IOVEC.size, local))
                address, size = _IOVEC.unpack(os.pread(file.fileno(), _IOVEC.size, remote))
                data = os.pread(memory, min(size, room, _LARGEST_READ), address)
                copied, error = os.pwrite(file.fileno(), data, into), 0
        except (OSError, OverflowError, struct.error):
            error = errno.EFAULT  # A stale pointer: the worker is not paused.
    fcntl.ioctl(listener, _SEND, _REPLY.pack(request, copied, -error, 0))
