"""The folder of records: where it is, whose writers live, and what can go."""

from __future__ import annotations

import stat
import struct
import sys
from binascii import crc32

from heartbeat.worker.record import layout
from heartbeat.worker.safety import reraise_if_from_handler
from heartbeat.worker.unpatched import fcntl, os, time

KEPT_SECONDS = 3600.0  # How long a dead worker's record waits for an agent.
_KEPT_DEAD = 128
_SWEPT_AT_ONCE = 512
_MOST_IN_POOL = 2048

# struct flock
_LINUX = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x" if _LINUX else "qqihh")
_WHO_HOLDS_BYTE_0 = _FLOCK.pack(*((fcntl.F_WRLCK, 0, 0, 1, 0) if _LINUX else (0, 1, 0, fcntl.F_WRLCK, 0)))


def given() -> str:
    """The folder that the environment names. The first name is for where a job may have its own HEARTBEAT_DIR."""
    return os.environ.get("HEARTBEAT_RUN_DIR") or os.environ.get("HEARTBEAT_DIR", "")


def prepare() -> str:
    """HEARTBEAT_DIR, or the default by the rule of `system.paths`, which this package must not import."""
    folder = given()
    if not folder:
        base = os.environ.get("XDG_RUNTIME_DIR", "")
        if os.path.isabs(base) and os.path.isdir(base) and os.access(base, os.W_OK):
            runtime = os.path.join(base, "heartbeat")
        else:
            runtime = f"/tmp/heartbeat-{os.getuid()}"
        os.makedirs(runtime, 0o700, exist_ok=True)
        info = os.lstat(runtime)
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid():
            raise PermissionError(f"{runtime} is not a folder of this user's")
        folder = os.path.join(runtime, "workers")
    os.makedirs(folder, 0o700, exist_ok=True)
    return os.path.abspath(folder)


def open_record(path: str) -> int:
    """Not for the caller's own record: closing any descriptor of a file drops one's locks on it."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        return os.open(path, os.O_RDWR | flags)
    except OSError as error:
        reraise_if_from_handler(error)
        return os.open(path, os.O_RDONLY | flags)


def writer_of(descriptor: int) -> int | None:
    """The writer's pid in the caller's namespace, 0 if it has none there, or None if the writer is gone."""
    fields = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, _WHO_HOLDS_BYTE_0))
    kind, pid = (fields[0], fields[4]) if _LINUX else (fields[3], fields[2])
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def quiet_for(descriptor: int) -> float:
    """Seconds since the last sign of a writer that is gone."""
    # Stores into a mapping need not touch the file's time, and the times inside may be on another clock.
    ages = [time.time() - os.fstat(descriptor).st_mtime]
    head = os.pread(descriptor, 8 * layout.NUMBERS, 0)
    if len(head) == 8 * layout.NUMBERS:
        floats = memoryview(head).cast("d")
        times = (floats[word] for word in (layout.STARTED_AT, layout.PROGRESS_AT, layout.LEFT_AT))
        ages += [time.monotonic() - at for at in times if 0 < at <= time.monotonic()]
    return min(ages)


def sweep() -> None:
    """Remove what no agent has come for."""
    try:
        folder = prepare()
        names = os.listdir(folder)
    except OSError as error:
        reraise_if_from_handler(error)
        return
    # Another interpreter in this process may have a record, whose lock would go with our descriptor of it.
    paths = [os.path.join(folder, name) for name in names if not name.startswith(f"{os.getpid()}-")]
    paths = [path for path in paths if path.removesuffix(".new").endswith((layout.SUFFIX, layout.UNABLE))]
    dead = [(age, path) for path in paths[:_SWEPT_AT_ONCE] if (age := _dead_for(path)) is not None]
    for place, (age, path) in enumerate(sorted(dead)):
        # A running agent needs a moment to see even a surplus one.
        if age > (KEPT_SECONDS if place < _KEPT_DEAD else 5.0):
            remove(path)


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError as error:
        reraise_if_from_handler(error)


def take_number(pool: str) -> int:
    """The lowest that no living process of this pool has, so that names do not pile up as they are replaced.

    A number is a locked byte of one empty file, in which each pool has a range by the checksum of its name.
    """
    start = crc32(pool.encode()) * _MOST_IN_POOL
    try:
        where = prepare()
        with LowDescriptorsHeld():
            descriptor = os.open(
                os.path.join(where, ".numbers"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600
            )
    except OSError as error:
        reraise_if_from_handler(error)
        return os.getpid()
    for number in range(1, _MOST_IN_POOL):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + number)
        except OSError as error:
            reraise_if_from_handler(error)
        else:
            return number  # The descriptor stays open, and the number taken, for life.
    os.close(descriptor)
    return os.getpid()


class LowDescriptorsHeld:
    """Keeps what is opened meanwhile off descriptors 0 to 2, if those are closed. The job may yet write there."""

    def __enter__(self) -> None:
        self._held = [os.open(os.devnull, os.O_RDONLY) for low in range(3) if _is_closed(low)]

    def __exit__(self, *error: object) -> None:
        for descriptor in self._held:
            os.close(descriptor)


def _is_closed(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError as error:
        reraise_if_from_handler(error)
        return True
    return False


def _dead_for(path: str) -> float | None:
    """None if its writer lives, or it is none of ours."""
    try:
        if path.endswith(layout.UNABLE):
            return time.time() - os.lstat(path).st_mtime
        descriptor = open_record(path)
        try:
            ours = os.pread(descriptor, 8, 0) in (b"", layout.MAGIC_VALUE.to_bytes(8, sys.byteorder))
            return quiet_for(descriptor) if ours and writer_of(descriptor) is None else None
        finally:
            os.close(descriptor)
    except OSError as error:
        reraise_if_from_handler(error)
        return None
