"""What the messages of systemd's notify protocol add up to."""

import re

from msgspec import Struct
from msgspec.structs import replace

from heartbeat.core.limits import LONGEST_DURATION, REASON_LENGTH
from heartbeat.core.text import printable

_STEP = re.compile(rb"-?[0-9]{1,18}")
_MICROSECONDS = re.compile(rb"[0-9]{1,20}")
_INFINITY = b"%d" % (2**64 - 1)


class Notified(Struct, frozen=True):
    first_at: float
    watchdog: bool = False  # It has promised to beat, by doing so or by naming a deadline.
    progress_at: float | None = None
    beats: int = 0
    step: int | None = None
    timeout: float | None = None
    extended_at: float = 0.0
    extension: float = 0.0
    triggered: bool = False
    stopping: bool = False
    status: str = ""


def apply(state: Notified, datagram: bytes, now: float) -> Notified:
    """The state after one message. As in systemd, what is unknown or malformed is passed over."""
    said = dict(line.strip().partition(b"=")[::2] for line in datagram.rstrip(b"\0").split(b"\n"))
    if b"STATUS" in said:
        state = replace(state, status=printable(said[b"STATUS"].decode(errors="replace"), REASON_LENGTH // 2))
    if said.get(b"READY") == b"1":
        state = replace(state, stopping=False, triggered=False, extension=0.0)
        if state.watchdog:  # The end of a reload.
            state = replace(state, progress_at=now)
    if said.get(b"STOPPING") == b"1":
        state = replace(state, stopping=True)

    step = said.get(b"X_HEARTBEAT_STEP", b"")
    if _STEP.fullmatch(step):
        state = replace(state, step=int(step))
    if said.get(b"WATCHDOG") == b"trigger":
        state = replace(state, triggered=True)
    elif said.get(b"WATCHDOG") == b"1" or _STEP.fullmatch(step):
        state = replace(
            state, watchdog=True, progress_at=now, beats=state.beats + 1, triggered=False, extension=0.0
        )

    if (timeout := _seconds(said.get(b"WATCHDOG_USEC", b""))) is not None:
        # Zero and infinity both turn the watchdog off; any other value starts its timer afresh.
        on = 0 < timeout < LONGEST_DURATION
        state = replace(state, watchdog=on, timeout=timeout if on else None, progress_at=now if on else None)
    # As in systemd, zero and infinity extend nothing, and a later extension cannot take back an earlier one.
    asked = said.get(b"EXTEND_TIMEOUT_USEC", b"")
    extension = None if asked == _INFINITY else _seconds(asked)
    if extension and now + extension > state.extended_at + state.extension:
        state = replace(state, extended_at=now, extension=extension)
    return state


def _seconds(microseconds: bytes) -> float | None:
    return min(int(microseconds) / 1e6, LONGEST_DURATION) if _MICROSECONDS.fullmatch(microseconds) else None
