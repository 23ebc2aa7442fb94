"""What a session puts in its pings: the dead-man lease, and the monitor's verdicts."""

from collections.abc import Sequence

from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.rpc.codec import encode
from heartbeat.v1 import heartbeat_pb2 as pb

_ADVICE_OUTLASTS = 3  # Pings, each with its timeout.


def plain(coordinator: str) -> bytes:
    """A ping that needs no credentials."""
    return pb.PingStreamRequest(ping=pb.PingRequest(coordinator=coordinator)).SerializeToString()


def full(coordinator: str, tuning: Tuning, advice: Sequence[GroupAdvice] | None, *, release: bool) -> bytes:
    """Every ping carries the lease, so an agent that restarts is armed again with no more ado."""
    ping = pb.PingRequest(coordinator=coordinator)
    if advice is not None:
        ping.advice.valid_seconds = _ADVICE_OUTLASTS * (tuning.interval + tuning.ping_timeout)
        ping.advice.groups.extend(encode(group, pb.GroupAdvice) for group in advice)
    if release:
        ping.shutdown_mode = pb.SHUTDOWN_MODE_NOT_CONFIGURED
        ping.watchdog_config.timeout_ms = -1
    elif tuning.shutdown_timeout is not None:
        ping.shutdown_mode = pb.SHUTDOWN_MODE_WAIT_FOR_COORDINATOR
        ping.watchdog_config.timeout_ms = round(tuning.shutdown_timeout * 1000)
        if tuning.exit_code is not None:
            ping.exit_code.exit_code = tuning.exit_code
    return pb.PingStreamRequest(ping=ping).SerializeToString()
