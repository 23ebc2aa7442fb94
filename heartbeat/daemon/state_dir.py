"""Where a daemon keeps its state, and the id by which agents know it again."""

import errno
import os
import re
import socket
import zlib
from pathlib import Path

from heartbeat.core.errors import UsageError
from heartbeat.monitor.history.history import FILE, History
from heartbeat.system.files import try_lock
from heartbeat.system.logs import log
from heartbeat.system.paths import state_home
from heartbeat.system.slow_disk import NoAnswerError, bounded

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def claim_state_dir(given: Path | None, role: str, address: str) -> tuple[Path | None, int | None]:
    """A folder that no other daemon uses, and its lock. A home folder is often shared between hosts."""
    try:
        return bounded(lambda: _claim(given, role, address), f"the state folder {given or state_home()}")
    except NoAnswerError as error:
        log.warning("no history is kept: %s, or give another --state-dir", error)
        return None, None


def _claim(given: Path | None, role: str, address: str) -> tuple[Path | None, int | None]:
    if given is not None and os.path.exists(given) and not os.path.isdir(given):
        raise UsageError(f"--state-dir {given} is a file; name a folder")
    base = given or state_home()
    own = re.sub(r"[^\w.-]+", "-", f"{role}-{socket.gethostname()}-{address.rpartition(':')[2]}")[:200]
    candidates = [base / own, base / f"{own}-{os.getpid()}"]
    # A daemon that once had to step aside goes back to its own history, also when the folder is free.
    if given and not os.path.isdir(base / own):
        candidates.insert(0, base)
    for folder in candidates:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (lock := try_lock(folder / "lock")) is not None:
                return folder, lock
        except OSError as error:
            if error.errno in _NO_LOCKS and folder == base and not (base / FILE).exists():
                continue  # Nothing would keep another host out of the shared folder.
            # Read-only or full: the history says which, and still reads what is there.
            if os.path.isdir(folder):
                return folder, None
            log.warning("cannot use %s (%s), so no history is kept; give --state-dir", folder, error.strerror)
            break
    return None, None


def coordinator_id(history: History, address: str, folder: Path | None) -> str:
    """The same after a restart, with or without the state folder, so that leases are fed and released."""
    known = history.recall("coordinator")
    if not isinstance(known, str):
        # An id moves with its folder, so the next monitor at this address, in another folder, needs another.
        place = f"monitor@{socket.gethostname()}/{address}"[:180]
        known = f"{place}/{zlib.crc32(os.fsencode(folder or '')):08x}"
        history.remember("coordinator", known)
    return known
