"""`heartbeat shutdown`."""

from typing import Annotated

from heartbeat.cli.asking import Connection, OneGroup, Reach, Workers, conclude, need_subject
from heartbeat.cli.options import duration, option
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import LONGEST_DURATION


def shutdown(
    workers: Workers = None,
    group: OneGroup = None,
    grace: Annotated[
        str | None,
        option("--grace", "Time to stop in, before SIGTERM (default: the agent's own).", "DURATION"),
    ] = None,
    exit_code: Annotated[
        int | None,
        option("--exit-code", "What `heartbeat run` then exits with (default: its command's code).", "CODE"),
    ] = None,
    wait: Annotated[bool, option("--wait", "Return only once the workers have ended.")] = False,
    *,
    reach: Reach,
) -> None:
    """Ask workers to stop, and end them after a grace.

    They turn draining and their should_stop() turns true. Exits 1 if an agent could not be told, or if
    --wait gave up, which it does a minute after --grace, or else after an hour.

    \b
    Examples:
      heartbeat shutdown consumer-3
      heartbeat shutdown --group train --grace 2m --wait
    """
    need_subject(workers, group)
    seconds = duration(grace, "--grace", allow_zero=True)
    if exit_code is not None and not 0 <= exit_code <= 255:
        raise UsageError(f"--exit-code is {exit_code}; give a number from 0 to 255")
    patience = 3600 if seconds is None else min(seconds + 60, LONGEST_DURATION)
    with Connection(**reach) as connection:
        outcome = connection.shutdown(
            workers or (),
            group=group or "",
            grace=seconds,
            exit_code=exit_code,
            wait=patience if wait else None,
        )
    conclude(connection, outcome, "Ended" if wait and not outcome.errors else "Told to stop")
