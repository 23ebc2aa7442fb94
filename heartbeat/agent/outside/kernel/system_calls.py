"""The system call in which a thread sleeps, with its descriptors and its timeout.

/proc/PID/syscall gives the call's number and arguments to whoever may trace the process, and some arguments
point into its memory. To anyone else only the name of the kernel function is left, which gives the kind of call.
"""

import os
import platform
import re
import select
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.procfs import Memory
from heartbeat.agent.outside.snapshot import Call

# The calls that sleep, with their numbers on x86-64 and on Arm64.
_CALLS = {
    "read": ((0, 17, 19, 45, 47, 217, 295, 299), (61, 63, 65, 67, 69, 207, 212, 243)),
    "write": ((1, 18, 20, 40, 44, 46, 296, 307), (64, 66, 68, 70, 71, 206, 211, 269)),
    "flush": ((3, 74, 75), (57, 82, 83)),
    "accept": ((43, 288), (202, 242)),
    "connect": ((42,), (203,)),
    "ioctl": ((16,), (29,)),
    "flock": ((73,), (32,)),
    "fcntl": ((72,), (25,)),
    "poll": ((7,), ()),
    "ppoll": ((271,), (73,)),
    "select": ((23,), ()),
    "pselect": ((270,), (72,)),
    "epoll": ((232, 281), (22,)),
    "epoll2": ((441,), (441,)),
    "futex": ((202,), (98,)),
    "nanosleep": ((35,), (101,)),
    "clock_nanosleep": ((230,), (115,)),
    "wait4": ((61,), (260,)),
    "waitid": ((247,), (95,)),
    "signal": ((34, 128, 130), (133, 137)),
    "open": ((2,), ()),
    "openat": ((257,), (56,)),
    "path": ((4, 6, 21, 82, 83, 87, 89, 137), (43,)),
    "path at": ((258, 262, 263, 264, 267, 269, 316, 332, 437, 439), (34, 35, 38, 48, 78, 79, 291, 437)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_BY_NUMBER = {} if _COLUMN is None else {n: name for name, both in _CALLS.items() for n in both[_COLUMN]}
_ON_ONE_DESCRIPTOR = {
    "read": ("reading", False),
    "accept": ("accepting on", False),
    "ioctl": ("in a driver call on", False),
    "write": ("writing to", True),
    "flush": ("flushing", True),
    "connect": ("connecting to", True),
}
# Without the right to trace, the kind of call is told by the name of the kernel function in which the thread sleeps.
_FUNCTIONS = [
    (re.compile(pattern), call, verb)
    for pattern, call, verb in [
        ("futex", Call.FUTEX, ""),
        ("nanosleep", Call.SLEEP, ""),
        ("^do_wait", Call.CHILD, ""),
        ("ep_poll|epoll|poll_schedule|do_select|do_sys_poll|csk_accept|tty_read|wait_woken", Call.EVENTS, ""),
        ("pipe_write", Call.IO, "writing to"),
        ("pipe_read", Call.IO, "reading"),
        ("lock_inode_wait|fcntl_setlk|flock", Call.FILE_LOCK, ""),
        ("sigsuspend|sigtimedwait|pause", Call.SIGNAL, ""),
    ]
]
_WAITING_LOCKS = (7, 38)  # F_SETLKW and F_OFD_SETLKW.
_FUTEX_WAIT, _FUTEX_PRIVATE, _FUTEX_REALTIME = 0, 128, 256
_CONTENDED = 2  # The value of a locked mutex of glibc that has waiters. Its owner is two words further on.
_MOST_WATCHED = 64
_LONGEST_PATH = 200
_LARGEST_PID = 2**22


class SystemCall(NamedTuple):
    call: Call
    verb: str = ""
    descriptors: tuple[tuple[int, bool], ...] = ()  # Each with whether it waits to write.
    timeout: float | None = None
    child: int = 0  # 0 for any.
    path: str = ""
    writing: bool = False  # It opens that path for writing.
    address: int = 0
    shared: bool = False
    owner: int = 0
    vague: bool = False


def system_call(pid: int, thread: int, memory: Memory, waited: float) -> SystemCall | None:
    """None if the thread runs. `waited` is how long it is known to have slept, to tell a timeout's whole length."""
    folder = f"/proc/{pid}/task/{thread}"
    words = procfs.read(f"{folder}/syscall").split()
    if words[:1] == [b"running"]:
        return None
    if len(words) > 6 and (name := _BY_NUMBER.get(int(words[0]))):
        try:
            return _decode(pid, name, [int(word, 16) for word in words[1:7]], memory, waited)
        except struct.error:  # Its memory could not be read.
            pass
    function = kernel_function(folder)
    vague = (SystemCall(call, verb, vague=True) for found, call, verb in _FUNCTIONS if found.search(function))
    return next(vague, SystemCall(Call.OTHER, vague=True) if function or words else None)


def kernel_function(folder: str) -> str:
    return procfs.read(f"{folder}/wchan").decode(errors="replace").strip("0\n")


def may_trace(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC))
    except PermissionError:
        return False
    except OSError:
        pass
    return True


def _decode(pid: int, name: str, arguments: Sequence[int], memory: Memory, waited: float) -> SystemCall:
    first, second, third, fourth, fifth, _ = arguments

    def span(address: int, unit: float = 1e-9) -> float | None:
        if not address:
            return None
        seconds, fraction = struct.unpack("qq", memory(address, 16))
        return float(seconds + fraction * unit)

    def until(address: int, realtime: bool) -> float | None:
        end = span(address)
        return None if end is None else max(end - (time.time() if realtime else time.monotonic()), 0) + waited

    if name in _ON_ONE_DESCRIPTOR:
        verb, writing = _ON_ONE_DESCRIPTOR[name]
        return SystemCall(Call.IO, verb, ((first, writing),))
    if name == "flock" or (name == "fcntl" and second in _WAITING_LOCKS):
        return SystemCall(Call.FILE_LOCK, "on a lock of", ((first, False),))
    if name in ("poll", "ppoll"):
        polled = struct.iter_unpack("ihh", memory(first, 8 * min(second, _MOST_WATCHED)))
        watched = [(number, bool(events & select.POLLOUT)) for number, events, _ in polled if number >= 0]
        return _polls(watched, _milliseconds(third) if name == "poll" else span(third))
    if name in ("select", "pselect"):
        size = 8 * -(-min(first & 0xFFFFFFFF, 1024) // 64)
        sets = [int.from_bytes(memory(at, size), "little") if at else 0 for at in (second, third)]
        watched = [(n, bool(side)) for side in (0, 1) for n in range(8 * size) if sets[side] >> n & 1]
        return _polls(watched[:_MOST_WATCHED], span(fifth, 1e-6 if name == "select" else 1e-9))
    if name in ("epoll", "epoll2"):
        timeout = _milliseconds(fourth) if name == "epoll" else span(fourth)
        return SystemCall(
            Call.EVENTS, "waiting on", tuple((n, False) for n in registered(pid, first)), timeout
        )
    if name == "futex":
        operation = second & 0x7F
        timeout = span(fourth) if operation == _FUTEX_WAIT else until(fourth, bool(second & _FUTEX_REALTIME))
        mutex = operation == _FUTEX_WAIT and third == _CONTENDED
        owner = struct.unpack("8xi", memory(first, 12))[0] if mutex else 0
        shared = not second & _FUTEX_PRIVATE
        return SystemCall(Call.FUTEX, timeout=timeout, address=first, shared=shared, owner=owner)
    if name == "nanosleep":
        return SystemCall(Call.SLEEP, timeout=span(first))
    if name == "clock_nanosleep":
        return SystemCall(Call.SLEEP, timeout=until(third, first == 0) if second & 1 else span(third))
    if name in ("wait4", "waitid"):
        child = first if name == "wait4" else second if first == os.P_PID else 0
        return SystemCall(Call.CHILD, child=child if child < _LARGEST_PID else 0)
    if name in ("open", "openat", "path", "path at"):
        address, flags = (first, second) if name in ("open", "path") else (second, third)
        path = os.fsdecode(memory(address, _LONGEST_PATH).partition(b"\0")[0])
        writing = name.startswith("open") and flags & os.O_ACCMODE == os.O_WRONLY
        own = () if path or name in ("open", "path") else ((first, False),)
        return SystemCall(Call.PATH, "accessing", own, path=path, writing=writing)
    return SystemCall(Call.SIGNAL if name == "signal" else Call.OTHER)


def registered(pid: int, epoll: int) -> list[int]:
    """The descriptors that an event loop watches, or the first of many."""
    return [int(n) for n in re.findall(rb"tfd: +(\d+) ", procfs.read(f"/proc/{pid}/fdinfo/{epoll}"))]


def _polls(watched: Sequence[tuple[int, bool]], timeout: float | None) -> SystemCall:
    if not watched:  # How older programs sleep, and how pause() is done on Arm.
        return SystemCall(Call.SIGNAL) if timeout is None else SystemCall(Call.SLEEP, timeout=timeout)
    return SystemCall(Call.IO, "waiting on", tuple(watched), timeout)


def _milliseconds(argument: int) -> float | None:
    return None if argument & 0x80000000 else (argument & 0xFFFFFFFF) / 1000
