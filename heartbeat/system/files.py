"""Atomic writes, locks that end with their process, and what kind of file or disk a path is."""

import contextlib
import errno
import fcntl
import io
import json
import os
import select
import stat
from pathlib import Path

from heartbeat.core.errors import UsageError

DOCUMENT_BYTES = 16 * 1024 * 1024

_NETWORK = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs", "9p", "virtiofs", "vboxsf", "ceph"}
    | {"lustre", "gpfs", "beegfs", "panfs", "wekafs", "pvfs2", "ocfs2", "gfs2", "glusterfs"}
)


def decode(data: bytes, origin: str) -> str:
    """The text of a file that a user wrote, in any Unicode encoding, with every kind of line end as a newline."""
    if len(data) > DOCUMENT_BYTES:
        raise UsageError(f"{origin} is over {DOCUMENT_BYTES >> 20} MiB; split it, or use host lists")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{origin}:{line}: this is not {error.encoding.upper()}; save the file as UTF-8"
        ) from None


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def open_regular(path: str, flags: int) -> int:
    """An opener for `open` that refuses a pipe or a device, which could block for good."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Is a directory" if stat.S_ISDIR(mode) else "Not a regular file")
    return descriptor


def is_ready(descriptor: int, event: int = select.POLLIN, milliseconds: int | None = 0) -> bool:
    """Unlike `select.select`, it takes a descriptor of any number. With no `milliseconds` it waits for good."""
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(milliseconds))


def is_on_network(path: Path) -> bool:
    """Whether the path is on a file system that other hosts may share. Any FUSE mount counts as one."""
    import psutil  # Clients, which load this module too, start faster without it.

    real = Path(os.path.realpath(path))
    # Of two mounts on one folder, the later hides the earlier.
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[folder] for folder in (real, *real.parents) if folder in mounts), "")
    return kind in _NETWORK or "fuse" in kind


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor
