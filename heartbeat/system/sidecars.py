"""The list of this user's sidecars on this host, by which the client commands find them all."""

import contextlib
import time

from heartbeat.core.errors import UsageError
from heartbeat.system import addresses
from heartbeat.system.held_file import HeldFile, held_path, read_held
from heartbeat.system.paths import runtime_dir

_FOLDER = "sidecars"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}
_ABANDONED_AFTER = 60.0


def enlist(address: str) -> HeldFile:
    """Put the sidecar that listens at this address on the list, until the result is closed or it dies."""
    if addresses.unix_path(address) is None:
        host, port = addresses.split(address)
        address = addresses.join(_WILDCARDS.get(host, host), port)
    return HeldFile(_FOLDER, address, address, wait=False, check_every=2.0)


def listed() -> list[str]:
    """Their addresses. Files that killed sidecars left behind are removed on the way."""
    found = []
    with contextlib.suppress(OSError, UsageError):
        for path in (runtime_dir() / _FOLDER).iterdir():
            if address := read_held(path):
                if held_path(_FOLDER, address) == path:  # Else it is in another network namespace.
                    found.append(address)
            else:
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                        path.unlink()
    return sorted(found)
