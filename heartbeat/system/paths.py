"""The user's own folders."""

import errno
import os
import stat
from pathlib import Path

from heartbeat.core.errors import UsageError


def runtime_dir() -> Path:
    """A folder that only this user can enter, for what need not outlive a boot."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # Batch systems and `su` hand down the name of a folder that is missing here, or is another user's.
    if os.path.isabs(base) and os.path.isdir(base) and os.access(base, os.W_OK):
        folder = Path(base, "heartbeat")
    else:
        folder = Path(f"/tmp/heartbeat-{os.getuid()}")
    mend = "set XDG_RUNTIME_DIR to a writable folder of your own"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid():
            raise UsageError(f"{folder} is not a folder of this user's; remove it, or {mend}")
        if info.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise UsageError(f"cannot use {folder}: {error.strerror}; {mend}") from None
    return folder


def remake_private(folder: Path) -> None:
    """Make a folder of ours again after it was removed. Raises OSError if another user has taken its place."""
    if not folder.parent.exists():
        remake_private(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.parent.stat().st_uid not in (0, os.getuid()):
        raise PermissionError(errno.EPERM, f"{folder} now belongs to another user")


def state_home() -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "heartbeat")
