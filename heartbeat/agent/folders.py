"""The folder in which workers keep their records. One sidecar at a time owns it."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from heartbeat.core.errors import UsageError
from heartbeat.system.files import try_lock
from heartbeat.system.paths import runtime_dir
from heartbeat.worker.record import layout
from heartbeat.worker.record.folder import open_record, writer_of

LOCK = ".agent.lock"
_PRIVATE = "run-"
_NEW_FOR = 60.0
_OF_THE_WHOLE_HOST = tuple(map(Path, ("/tmp", "/var/tmp", "/dev/shm", "/run/lock")))


def claim(folder: Path) -> None:
    """Lock the folder until this process ends."""
    try:
        _make(folder)
        lock = try_lock(folder / LOCK)
    except OSError as error:
        why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot use {folder}: {why}; give --dir a writable folder") from None
    if lock is None:
        raise UsageError(f"another agent watches {folder}; stop it, or give this one its own --dir")


def _make(folder: Path) -> None:
    """A folder of root's would shut out the workers of a pod, so in a shared volume it is as open as the volume."""
    if folder.is_dir():
        return
    folder.mkdir(0o700, parents=True, exist_ok=True)
    around = folder.resolve().parent
    volume = around.stat()
    if os.geteuid() == 0 and volume.st_mode & 0o022 and around not in _OF_THE_WHOLE_HOST:
        with contextlib.suppress(PermissionError):  # Without CAP_CHOWN.
            os.chown(folder, -1, volume.st_gid)
        folder.chmod(volume.st_mode & 0o7777)


def make_private() -> Path:
    """A new folder for one `run`, which removes it."""
    try:
        base = runtime_dir()
        _sweep(base)
        folder = Path(tempfile.mkdtemp(prefix=_PRIVATE, dir=base))
    except (OSError, UsageError):
        folder = Path(tempfile.mkdtemp(prefix=f"heartbeat-{_PRIVATE}"))
    with contextlib.suppress(UsageError):  # Nobody else knows of it, so it can do without.
        claim(folder)
    return folder


def _sweep(base: Path) -> None:
    """Remove the folders of sidecars that were killed, once their workers are gone too."""
    for folder in base.glob(f"{_PRIVATE}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if time.time() - folder.stat().st_mtime < _NEW_FOR or (lock := try_lock(folder / LOCK)) is None:
                continue
            opened.callback(os.close, lock)
            if not any(map(_has_writer, folder.glob(f"*{layout.SUFFIX}"))):
                shutil.rmtree(folder)


def _has_writer(record: Path) -> bool:
    descriptor = open_record(str(record))
    try:
        return writer_of(descriptor) is not None
    finally:
        os.close(descriptor)
