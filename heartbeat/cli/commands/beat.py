"""`heartbeat beat`. It runs once for each turn of a shell loop, so it imports next to nothing."""

import contextlib
import os
import socket
from typing import Annotated

from heartbeat.cli.signatures import Option

_LARGEST_STEP = 10**18 - 1


def beat(
    step: Annotated[
        int | None,
        Option(
            "--step",
            min=0,
            max=_LARGEST_STEP,
            metavar="N",
            envvar="HEARTBEAT_STEP",
            help="The number of the step just done.",
        ),
    ] = None,
) -> None:
    """Report progress from a shell script under `heartbeat run`. Anywhere else it does nothing.

    Example:

        heartbeat run -- sh -c 'for i in $(seq 100); do ./work $i; heartbeat beat --step $i; done'
    """
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    message = "WATCHDOG=1" if step is None else f"WATCHDOG=1\nX_HEARTBEAT_STEP={step}"
    # A sidecar that is gone or stopped must not fail or hold up the script.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sidecar:
        sidecar.setblocking(False)
        sidecar.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
