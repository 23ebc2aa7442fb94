"""Whether a process that need not be our child is stopped, and when and how it ended."""

import contextlib
import fcntl
import os
import struct
import sys

import psutil

from heartbeat.agent.supervise.signals import name_of
from heartbeat.core.model.observation import Ending
from heartbeat.core.privacy import Ours

# Places in /proc/PID/stat, counted from the field after the command's name.
STATE, FLAGS, THREADS, STARTED, _WCHAN, _EXIT_CODE = 0, 6, 17, 19, 32, 49

_PIDFD_OPEN = 434  # The system call's number, on all but three old architectures.
# struct pidfd_info of linux/pidfd.h: a mask first and the wait status last.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3


def stat_of(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return []


def is_stopped(pid: int) -> bool:
    """Stopped by a signal. A tracer's stops do not count, since strace makes thousands a second."""
    if sys.platform == "linux":
        return stat_of(pid)[:1] == [b"T"]
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _pidfd_by_system_call(pid)
    except OSError:  # An old kernel, or a seccomp filter.
        return None


def _pidfd_by_system_call(pid: int) -> int | None:
    """For a Python that was built against old kernel headers, as conda-forge's is."""
    if sys.platform != "linux" or os.uname().machine.startswith(("alpha", "ia64", "mips")):
        return None
    import ctypes

    descriptor: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))
    return descriptor if descriptor >= 0 else None


def returncode_of(pid: int, pidfd: int | None) -> int | None:
    """As `subprocess` gives it. Linux tells it while the process is a zombie, and since 6.15 for good."""
    stat = stat_of(pid)
    with contextlib.suppress(ValueError, IndexError):
        # A reader without the right to know gets zero in both of these fields.
        if stat[STATE] == b"Z" and (int(stat[_EXIT_CODE]) or int(stat[_WCHAN])):
            return os.waitstatus_to_exitcode(int(stat[_EXIT_CODE]))
    if pidfd is not None:
        with contextlib.suppress(OSError, ValueError):
            asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, asked))
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None


def ending_of(returncode: int, at: float) -> Ending:
    if returncode >= 0:
        return Ending(at, returncode == 0, Ours(f"exit code {returncode}"))
    return Ending(at, False, Ours(f"killed by {name_of(-returncode)}"), signal=-returncode)
