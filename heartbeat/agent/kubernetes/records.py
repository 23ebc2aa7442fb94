"""Reaches the folder in which a container's workers keep their records, through the root of its first process.

The path is the container's to choose, and one agent serves all pods of a node. So no symbolic link is followed, which
could lead to another pod's files, and no file system is entered whose server could hang.
"""

import os
import re
from pathlib import PurePosixPath

from heartbeat.agent import folders
from heartbeat.agent.outside.kernel import procfs

_LOCAL = frozenset({"tmpfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs"})
_MOST_BYTES = 2**20


def folder_of(pid: int) -> PurePosixPath | None:
    """By the rule of `worker/record/folder.py`. None if it is not safe to read. It may block."""
    env = procfs.environment(pid)
    user = re.search(rb"\nUid:\s+(\d+)", procfs.read(f"/proc/{pid}/status"))
    runtime = env.get("XDG_RUNTIME_DIR", "")
    default = f"{runtime}/heartbeat" if runtime else f"/tmp/heartbeat-{int(user[1]) if user else 0}"
    path = PurePosixPath(env.get("HEARTBEAT_RUN_DIR") or env.get("HEARTBEAT_DIR") or f"{default}/workers")
    if not path.is_absolute() or ".." in path.parts:
        return None
    for line in os.fsdecode(procfs.read(f"/proc/{pid}/mountinfo", _MOST_BYTES)).splitlines():
        mount, _, kind = (part.split() for part in line.partition(" - "))
        # The root may be of any kind, as where images are fetched lazily. A volume beneath it does not need it.
        if kind and kind[0] not in _LOCAL and mount[4] != "/" and path.is_relative_to(mount[4]):
            return None
    return path


def open_folder(pid: int, path: PurePosixPath) -> int | None:
    """A descriptor of it. None if it is not there yet, or if the pod has a sidecar of its own that reads it."""
    try:
        descriptor = os.open(f"/proc/{pid}/root", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        for name in path.parts[1:]:
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        if folders.LOCK not in os.listdir(descriptor):
            return descriptor
    except OSError:
        pass
    os.close(descriptor)
    return None
