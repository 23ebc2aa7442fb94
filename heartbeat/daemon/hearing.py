"""Whether pings can reach this daemon. While they cannot, their absence says nothing about the coordinator."""

import contextlib
import os
import select
import socket
import time

from heartbeat.rpc.guard import Guard
from heartbeat.system import addresses
from heartbeat.system.resources import out_of_descriptors

_JUST_NOW = 1.0


class Hearing:
    """Make it once the gRPC server listens at `address`."""

    def __init__(self, address: str, guard: Guard) -> None:
        self._guard = guard
        self._socket_file = addresses.unix_path(address)
        self._callers = select.poll()
        for descriptor in _listeners(address):
            self._callers.register(descriptor, select.POLLIN)

    def obstacle(self) -> str:
        """Empty if there is none."""
        if time.monotonic() < self._guard.token_missing_at + _JUST_NOW:
            return "the sidecar's token file was removed"
        if self._socket_file and not os.path.exists(self._socket_file):
            return f"the socket {self._socket_file} was removed"
        # With nobody waiting to be accepted, a free descriptor would bring no ping either.
        if self._callers.poll(0) and out_of_descriptors():
            return "the sidecar has no descriptor left to accept a caller"
        return ""


def _listeners(address: str) -> list[int]:
    """gRPC does not tell which descriptors it listens on."""
    path = addresses.unix_path(address)
    found = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                candidate = socket.socket(fileno=descriptor)
                try:
                    place = candidate.getsockname()
                    ours = (
                        place == path
                        if path
                        else isinstance(place, tuple) and place[1] == addresses.split(address)[1]
                    )
                    if ours and candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.append(descriptor)
                finally:
                    candidate.detach()
    return found
