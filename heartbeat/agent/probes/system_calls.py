"""Puts the system call in which a thread sleeps into words: which file, lock, pipe, peer or child it waits on.

/proc/PID/syscall gives the call's number and arguments to whoever may trace the process. To anyone else only
the name of the kernel function is left. Nothing here touches the file that is waited on, which may hang.
"""

import contextlib
import fcntl
import os
import platform
import struct
from typing import NamedTuple

import psutil

from heartbeat.agent.probes.kernel_files import text_of

# What a call does, with its numbers on x86-64 and on Arm64. Sleeps and futexes are absent: the stack says more.
_CALLS = {
    "reading": ((0, 17, 19, 45, 47, 217, 295), (61, 63, 65, 67, 69, 207, 212)),
    "writing to": ((1, 18, 20, 40, 44, 46, 296), (64, 66, 68, 70, 71, 206, 211)),
    "flushing": ((3, 74, 75), (57, 82, 83)),
    "connecting to": ((42,), (203,)),
    "in a driver call on": ((16,), (29,)),
    "flock": ((73,), (32,)),
    "fcntl": ((72,), (25,)),
    "poll": ((7, 271), (73,)),
    "wait4": ((61,), (260,)),
    "path": ((2, 4, 6, 21, 82, 83, 87, 89, 137), (43,)),
    "path at": (
        (257, 258, 262, 263, 264, 267, 269, 316, 332, 437, 439),
        (34, 35, 38, 48, 56, 78, 79, 291, 437),
    ),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_BY_NUMBER = (
    {} if _COLUMN is None else {n: call for call, numbers in _CALLS.items() for n in numbers[_COLUMN]}
)
_WAITING_LOCKS = (fcntl.F_SETLKW, 38)  # The second is F_OFD_SETLKW.
_LONGEST_PATH = 200


class KernelWait(NamedTuple):
    what: str  # Follows "blocked": "reading /data/shard-7".
    on_a_process: bool = False  # A pipe, a local socket or a child: how processes wait for each other.


def wait_of(pid: int, thread: int, *, uninterruptible: bool = False) -> KernelWait | None:
    """None if the thread runs, sleeps, or waits for something without a name."""
    wait = None
    words = text_of(f"/proc/{pid}/task/{thread}/syscall").split()
    if len(words) > 3 and (call := _BY_NUMBER.get(int(words[0]))):
        with contextlib.suppress(OSError, OverflowError, struct.error, psutil.Error):
            wait = _describe(pid, call, int(words[1], 16), int(words[2], 16))
    if not uninterruptible:
        return wait
    function = text_of(f"/proc/{pid}/task/{thread}/wchan").strip("0\n")
    state = f"uninterruptible, in {function}" if function else "uninterruptible"
    return KernelWait(f"{wait.what if wait else 'in the kernel'} ({state})")


def _describe(pid: int, call: str, first: int, second: int) -> KernelWait | None:
    if call == "wait4":
        child = first if 0 < first < 2**22 else 0
        return KernelWait(
            f"waiting for its child {_process(child)}" if child else "waiting for a child", True
        )
    if call in ("path", "path at"):
        path = os.fsdecode(
            _memory(pid, first if call == "path" else second, _LONGEST_PATH).partition(b"\0")[0]
        )
        return KernelWait(f"accessing {path or _descriptor(pid, first)[0]}")
    if call == "flock" or (call == "fcntl" and second in _WAITING_LOCKS):
        return KernelWait(f"on a lock of {_descriptor(pid, first)[0]}{_lock_holder(pid, first)}")
    if call == "poll" and second == 1:  # How Python waits on a socket that has a timeout.
        call, (first,) = "waiting on", struct.unpack("i", _memory(pid, first, 4))
    elif call in ("poll", "fcntl"):
        return None
    name, local = _descriptor(pid, first)
    return KernelWait(f"{call} {name}", local)


def _descriptor(pid: int, number: int) -> tuple[str, bool]:
    """Its name, and whether it leads to another process of this host."""
    target = os.readlink(f"/proc/{pid}/fd/{number}")
    if target.startswith("pipe:"):
        other = _other_end(pid, target)
        return (f"a pipe shared with {_process(other)}" if other else "a pipe"), True
    if not target.startswith("socket:"):
        return target, False
    process = psutil.Process(pid)
    connections = getattr(process, "net_connections", None) or process.connections  # Renamed in psutil 6.
    for connection in connections("inet"):
        if connection.fd == number and connection.raddr:
            host, port = connection.raddr
            return (f"the peer [{host}]:{port}" if ":" in host else f"the peer {host}:{port}"), False
    return "a socket", True


def _other_end(pid: int, pipe: str) -> int:
    """It is sought among the children and the parent, where it nearly always is."""
    process = psutil.Process(pid)
    for other in [*(child.pid for child in process.children(recursive=True)[:32]), process.ppid()]:
        with contextlib.suppress(OSError):
            if any(os.readlink(f"/proc/{other}/fd/{n}") == pipe for n in os.listdir(f"/proc/{other}/fd")):
                return other
    return 0


def _lock_holder(pid: int, number: int) -> str:
    """/proc/locks lists each lock as `1: FLOCK ADVISORY WRITE PID ...`, and its waiters under the same number."""
    rows = [line.split() for line in text_of("/proc/locks").splitlines()]
    inode = text_of(f"/proc/{pid}/fdinfo/{number}").partition("ino:")[2].split()[:1]
    awaited = {
        row[0]
        for row in rows
        if row[1] == "->" and row[5] == str(pid) and inode in ([], row[6].split(":")[2:])
    }
    holders = (int(row[4]) for row in rows if row[1] != "->" and row[0] in awaited and row[4].isdecimal())
    return next((f", which {_process(holder)} holds" for holder in holders if holder), "")


def _process(pid: int) -> str:
    name = text_of(f"/proc/{pid}/comm").strip()
    return f"process {pid} ({name})" if name else f"process {pid}"


def _memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
