"""`heartbeat wait`."""

import math
import time
from collections import Counter
from typing import Annotated

from heartbeat.cli.asking import Connection, Flags, Groups, Reach, Workers
from heartbeat.cli.options import duration, option
from heartbeat.cli.output import NO_DAEMON, TROUBLE, complain, writable, write
from heartbeat.cli.signatures import Exit, Option
from heartbeat.client import arguments
from heartbeat.core.errors import UnavailableError, UsageError
from heartbeat.core.model.states import State
from heartbeat.core.model.view import Selection, Worker
from heartbeat.core.parsing.durations import spell
from heartbeat.core.text import fold

_POLL_SECONDS = 0.2
_READY = (State.HEALTHY, State.IDLE)


def wait(
    workers: Workers = None,
    group: Groups = None,
    state: Annotated[
        list[str] | None,
        Option(
            "--state",
            help="The state to wait for (default healthy or idle; any, with --flag). Repeatable.",
            metavar="STATE",
            complete=lambda _: [state.value for state in State],
        ),
    ] = None,
    flag: Flags = None,
    count: Annotated[
        int | None, option("--count", "How many must be in it (default: all, and at least one).", "N")
    ] = None,
    timeout: Annotated[
        str | None, option("--timeout", "Give up after this (default: never).", "DURATION")
    ] = None,
    *,
    reach: Reach,
) -> None:
    """Wait until workers are in a state.

    A daemon or worker that is not there yet is waited for too. Exits 0 once they are, 1 on a timeout, and 3
    if a daemon did not answer by then.

    \b
    Examples:
      heartbeat wait --group train --count 8 --timeout 5m
      heartbeat wait rank-0 --state finished,crashed
    """
    wanted = arguments.selection(group, workers, state or (() if flag else _READY), flag)
    if count is not None and count < 1:
        raise UsageError(f"--count is {count}; give 1 or more")
    seconds = math.inf if timeout is None else duration(timeout, "--timeout")
    deadline = time.monotonic() + seconds
    with Connection(**reach, timeout=min(max(seconds, 1), 10), quiet=True) as connection:
        while True:
            began = time.monotonic()
            connection.missing.clear()
            try:
                found = connection.workers(wanted.names, group=wanted.groups)
            except UnavailableError as error:
                found, connection.missing = [], [str(error)]
            ready = [w for w in found if wanted.allows(w.group, w.name, w.state, w.flags)]
            everyone = len(ready) == len(found) > 0 and wanted.names <= {w.name for w in found}
            if len(ready) >= count if count else everyone and not connection.missing:
                reached = wanted if state or flag else Selection(states=frozenset(w.state for w in ready))
                write(writable(f"{_goal(reached)}: {fold(w.name for w in ready)}") + "\n")
                return
            now = time.monotonic()
            if now >= deadline:
                break
            time.sleep(min(max(_POLL_SECONDS, 2 * (now - began) if found else 0), deadline - now))
    why = "; ".join(connection.missing) or _census(found, wanted)
    complain(f"waited {spell(seconds)} for {count or 'all'} to be {_goal(wanted)}: {why}")
    raise Exit(NO_DAEMON if connection.missing else TROUBLE)


def _goal(wanted: Selection) -> str:
    return " and ".join(" or ".join(sorted(part)) for part in (wanted.states, wanted.flags) if part)


def _census(found: list[Worker], wanted: Selection) -> str:
    parts = [f"{number} {state}" for state, number in Counter(worker.state for worker in found).items()]
    if unseen := wanted.names - {worker.name for worker in found}:
        parts.append(f"{fold(unseen)} not seen")
    return ", ".join(parts) or "no worker seen"
