"""`heartbeat hold`."""

from typing import Annotated

from heartbeat.cli.asking import Connection, OneGroup, Reach, Workers, conclude, need_subject
from heartbeat.cli.options import duration, option
from heartbeat.core.errors import UsageError
from heartbeat.core.parsing.durations import spell


def hold(
    workers: Workers = None,
    group: OneGroup = None,
    length: Annotated[
        str | None, option("--for", "How long the hold lasts (default 10m).", "DURATION")
    ] = None,
    release: Annotated[bool, option("--release", "End the hold now.")] = False,
    *,
    reach: Reach,
) -> None:
    """Suspend verdicts and actions, for a debugging break.

    The hold covers the peers that wait for a held worker, and ends by itself. Exits 1 if an agent could not
    be told.

    \b
    Examples:
      heartbeat hold rank-2 --for 30m
      heartbeat hold --group train
      heartbeat hold rank-2 --release
    """
    need_subject(workers, group)
    if release and length is not None:
        raise UsageError("--release ends a hold now; drop --for")
    seconds = 0.0 if release else duration("10m" if length is None else length, "--for")
    with Connection(**reach) as connection:
        outcome = connection.hold(workers or (), group=group or "", duration=seconds)
    conclude(connection, outcome, "Released" if release else f"Held for {spell(seconds)}")
