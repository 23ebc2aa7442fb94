"""Single readings of /proc. A process may end at any moment or belong to another user, so none of them raises.

No file that a process has open is touched: it may be on a server that never answers.
"""

import contextlib
import errno
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from heartbeat.agent.outside.snapshot import Usage

T = TypeVar("T")
Memory = Callable[[int, int], bytes]  # Reads so many bytes at an address, or fewer if it fails.

MOST_THREADS = 4096
MOST_DESCRIPTORS = 8192
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_BRING_WORK = sum(
    1 << n - 1 for n in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGIO)
)
_IO = (b"rchar:", b"syscr:", b"read_bytes:", b"wchar:", b"syscw:")


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    group: int
    session: int
    threads: int
    born: int  # In ticks since boot. With the pid, it tells one process from any other.
    memory: int
    processor: int
    own: Usage
    reaped: Usage  # Of the children that have ended.
    handles_signals: (
        bool  # It has a handler for a signal that can bring work, and does not just ask it to stop.
    )
    ignores_hangup: bool  # As under `nohup`.

    @property
    def age(self) -> float:
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - self.born / _TICKS, 0.0)

    @property
    def ended(self) -> bool:
        """A main thread that left before the others shows as a zombie too."""
        return self.state in "ZX" and self.threads <= 1


def read(path: str, most: int = 4096) -> bytes:
    """Empty if it cannot be read. Having no descriptor left raises, since it says nothing about the process."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        try:
            data = os.read(descriptor, most)
            # Long files of /proc come a page at a time.
            while most > 4096 and len(data) < most and (more := os.read(descriptor, most - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return b""


def environment(pid: int) -> dict[str, str]:
    """Its variables as they were at its start."""
    words = os.fsdecode(read(f"/proc/{pid}/environ", 2**20)).split("\0")
    return dict(word.partition("=")[::2] for word in words)


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def numbers_in(folder: str, most: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder)[:most] if name.isdecimal()]
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return []


def stat(folder: str) -> Stat | None:
    name, _, rest = read(f"{folder}/stat").partition(b"(")[2].rpartition(b")")
    words = rest.split()
    if len(words) < 37:
        return None
    return Stat(
        name=name.decode(errors="replace"),
        state=words[0].decode(),
        parent=int(words[1]),
        group=int(words[2]),
        session=int(words[3]),
        threads=int(words[17]),
        born=int(words[19]),
        memory=int(words[21]) * _PAGE,
        processor=int(words[36]),
        own=Usage(int(words[11]) / _TICKS, int(words[12]) / _TICKS, faults=int(words[7])),
        reaped=Usage(int(words[13]) / _TICKS, int(words[14]) / _TICKS, faults=int(words[8])),
        handles_signals=bool(int(words[31]) & _BRING_WORK),
        ignores_hangup=bool(int(words[30]) >> signal.SIGHUP - 1 & 1),
    )


def with_io(usage: Usage, folder: str) -> Usage:
    words = read(f"{folder}/io").split()
    counts = dict(zip(words[::2], words[1::2], strict=False))
    read_, reads, fetched, written, writes = (int(counts.get(name, 0)) for name in _IO)
    return usage._replace(read=read_, reads=reads, fetched=fetched, written=written, writes=writes)


def cpu_clock(pid: int) -> int | None:
    """The nanoseconds that all its threads have run. While this stands, no thread needs a look."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) gives.
    except OSError:
        return None


def schedule(folder: str) -> tuple[int, int, int] | None:
    """Of a thread: the nanoseconds that it has run and has waited for a core, and how often it was scheduled."""
    words = read(f"{folder}/schedstat").split()
    return (int(words[0]), int(words[1]), int(words[2])) if len(words) == 3 else None


def children(folder: str) -> list[int]:
    return [int(word) for word in read(f"{folder}/children", 65536).split()]


def descriptors(pid: int) -> dict[int, str]:
    """What each leads to, such as `pipe:[4711]` or a path."""
    folder = f"/proc/{pid}/fd"
    return {number: link(f"{folder}/{number}") for number in numbers_in(folder, MOST_DESCRIPTORS)}


def has_sigkill_pending(pid: int) -> bool:
    masks = re.findall(rb"Pnd:\s+(\w+)", read(f"/proc/{pid}/status"))
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)


def count_descriptors(pid: int) -> int:
    with contextlib.suppress(OSError):
        # Since Linux 6.2 the size of this folder is the count.
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
    return 0


def access(pid: int, number: int) -> tuple[bool, bool]:
    """Whether a descriptor is open for reading, and for writing. The mode of its link tells."""
    try:
        mode = os.lstat(f"/proc/{pid}/fd/{number}").st_mode
    except OSError:
        return False, False
    return bool(mode & 0o400), bool(mode & 0o200)


def position(pid: int, number: int) -> int:
    """Where in its file a descriptor will next read or write."""
    return int(b"".join(read(f"/proc/{pid}/fdinfo/{number}").split()[1:2]) or 0)


@contextlib.contextmanager
def memory_of(pid: int) -> Iterator[Memory]:
    """For many readings in a row. The process goes on meanwhile, so they need not agree with each other."""
    try:
        descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        yield lambda address, size: b""
        return

    def read(address: int, size: int) -> bytes:
        try:
            return os.pread(descriptor, size, address)
        except (OSError, OverflowError):
            return b""

    try:
        yield read
    finally:
        os.close(descriptor)


def memory(pid: int, address: int, size: int) -> bytes:
    with memory_of(pid) as read:
        return read(address, size)


class SchedulerClocks:
    """Tells when a thread last ran, which is needed for one that was already parked at our first look.

    The scheduler stamps a thread with the clock of the processor that it ran on. Those clocks fall behind the
    monotonic one by the time that each spends in interrupts, so the calling thread visits that processor and
    compares its own stamp.
    """

    def __init__(self) -> None:
        self._behind: dict[int, float | None] = {}

    def last_ran(self, folder: str) -> float | None:
        """On the monotonic clock. None if the kernel does not tell."""
        found, stamp = stat(folder), _stamp(folder)
        if found is None or not stamp:
            return None
        if found.processor not in self._behind:
            self._behind[found.processor] = _clock_lag(found.processor)
        behind = self._behind[found.processor]
        return None if behind is None else stamp + behind


def _clock_lag(processor: int) -> float | None:
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {processor})
        os.sched_yield()  # This renews our stamp.
        stamp = _stamp("/proc/thread-self")
        return time.monotonic() - stamp
    except OSError:
        return None
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed)


def _stamp(folder: str) -> float:
    words = read(f"{folder}/sched").rpartition(b"se.exec_start")[2].split()
    try:
        return float(words[1]) / 1000
    except (IndexError, ValueError):
        return 0.0


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """For a reading that hangs if the process does, as one of its memory can. None if it takes too long or fails."""
    return next(iter(sooner_or_later(seconds, call)), None)


def sooner_or_later(seconds: float, call: Callable[[], T]) -> list[T]:
    """The same for a reading that is made only once. The list is empty until the result comes, however late.

    So a slow reading is not taken for a failed one, and one that hangs keeps just one thread.
    """
    results: list[T] = []

    def run() -> None:
        with contextlib.suppress(OSError):
            results.append(call())

    thread = threading.Thread(target=run, name="heartbeat-outside-reading", daemon=True)
    thread.start()
    thread.join(seconds)
    return results
