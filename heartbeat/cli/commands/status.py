"""`heartbeat status`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

from heartbeat.cli.asking import Connection, Flags, Groups, Json, Reach, States, Workers
from heartbeat.cli.options import option
from heartbeat.cli.output import complain, write_json
from heartbeat.client.server import Status
from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.view import as_json
from heartbeat.core.text import HIDDEN, quote
from heartbeat.rpc.credentials import MEND

_WATCH_TIMEOUT = 3.0


def status(
    workers: Workers = None,
    group: Groups = None,
    state: States = None,
    flag: Flags = None,
    json: Json = False,
    watch: Annotated[bool, option("--watch", "Keep it up to date until Ctrl-C.")] = False,
    everything: Annotated[bool, option("--all", "A row for each worker, however many there are.")] = False,
    *,
    reach: Reach,
) -> None:
    """Show the workers, trouble first.

    Exits 0 if all is well, 1 on trouble, 2 on bad usage, and 3 if a daemon does not answer.

    \b
    Examples:
      heartbeat status
      heartbeat status --watch --server monitor:7411
      heartbeat status --group train --state stalled,crashed --json
    """
    with Connection(**reach, timeout=_WATCH_TIMEOUT if watch else 10, quiet=watch) as connection:

        def ask() -> Status:
            return connection.status(workers or (), group=group or (), state=state or (), flag=flag or ())

        if watch:
            _watch(connection, ask, json, everything)
        found = ask()
        if not connection.missing:
            # A misspelt name must not pass for a healthy one.
            named = connection.status(workers, group=group or ()) if workers and (state or flag) else found
            _require("group", group, {item.name for item in found.groups})
            _require("worker", workers, {item.name for item in named.workers})
    if json:
        write_json(_as_json(found))
    else:
        from heartbeat.cli.render.status import ROWS, status_lines
        from heartbeat.cli.render.terminal import Terminal

        terminal = Terminal()
        terminal.show(status_lines(terminal, found, time.time(), None if everything else ROWS))
        if any(HIDDEN in worker.reason for worker in found.workers):
            complain(f"to see what is {HIDDEN}, {MEND}")
    whole_groups = not (workers or state or flag)
    connection.finish(any(item.failing for item in (*found.workers, *(found.groups if whole_groups else ()))))


def _watch(connection: Connection, ask: Callable[[], Status], json: bool, everything: bool) -> None:
    from heartbeat.cli.render import live

    if not json:
        live.watch(connection, ask, everything)
    said: list[str] = []
    for answer in live.poll(connection, ask):
        problems = list(connection.missing) if isinstance(answer, Status) else [str(answer)]
        for problem in problems:
            if problem not in said:
                complain(f"{problem}; trying again")
        said = problems
        if isinstance(answer, Status):
            write_json(_as_json(answer))


def _require(noun: str, asked: list[str] | None, known: set[str]) -> None:
    for name in asked or ():
        if name not in known:
            raise NotFoundError(f"there is no {noun} {quote(name)}; `heartbeat status --all` lists them")


def _as_json(found: Status) -> dict[str, Any]:
    return {
        "workers": [as_json(worker) for worker in found.workers],
        "groups": [as_json(group) for group in found.groups],
        "fleet_event": found.fleet_event,
    }
