"""`heartbeat ping`."""

import time
from typing import Annotated, Any

from rich.text import Text

from heartbeat.cli.asking import Json
from heartbeat.cli.options import CALLING, duration, option
from heartbeat.cli.output import NO_DAEMON, TROUBLE, complain, write_json
from heartbeat.cli.render.status import worker_table
from heartbeat.cli.render.terminal import Terminal, plain
from heartbeat.cli.signatures import Argument, Exit, OptionGroup
from heartbeat.client.fleet import Fleet
from heartbeat.client.probe import Health, PingResult
from heartbeat.core.model.view import as_json, timestamp, trouble_first
from heartbeat.core.text import count


def ping(
    targets: Annotated[
        list[str], Argument(metavar="TARGET...", help="HOST:PORT, HOST:PORT/SERVICE, or a host list.")
    ],
    timeout: Annotated[
        str | None, option("--timeout", "Time for an answer (default 5s).", "DURATION")
    ] = None,
    json: Json = False,
    *,
    credentials: Annotated[dict[str, Any], OptionGroup(dict, CALLING)],
) -> None:
    """Ping agents or grpc.health.v1 servers once, with no monitor in between.

    It neither feeds nor releases a dead-man lease. Exits 0 if all say OK, 1 if one says anything else, and
    3 if one does not answer. An agent says OK until a trouble of its workers is confirmed.

    \b
    Examples:
      heartbeat ping node1:7411
      heartbeat ping 'node[01-16]' --timeout 2s
      heartbeat ping api:50051/shop.Orders --json
    """
    seconds = duration("5s" if timeout is None else timeout, "--timeout")
    results = Fleet(targets, **credentials).ping(timeout=seconds)
    if json:
        write_json({"targets": [_as_json(result) for result in results]})
    else:
        _show([result for result in results if not result.error])
    for result in results:
        if result.error:
            complain(str(result.error))
    if any(result.health_status is not Health.OK for result in results):
        raise Exit(NO_DAEMON if any(result.error for result in results) else TROUBLE)


def _show(answers: list[PingResult]) -> None:
    terminal = Terminal()
    lines = []
    for result in answers:
        health = result.health_status or Health.OK
        head = Text.assemble(
            plain(result.target), "  ", plain(health.name, "bold red" if health else "green")
        )
        what = f"agent on {result.hostname} with {count(len(result.workers), 'worker')}"
        what = what if result.incarnation else f"health server, {result.workers[0].reason}"
        lines += terminal.hang(Text.assemble(head, "  "), plain(f"{what} ({result.seconds * 1000:.0f} ms)"))
    if workers := [worker for result in answers if result.incarnation for worker in result.workers]:
        lines += [Text(), *worker_table(terminal, sorted(workers, key=trouble_first), time.time())]
    terminal.show(lines)


def _as_json(result: PingResult) -> dict[str, Any]:
    return {
        "target": result.target,
        "error": str(result.error) if result.error else None,
        "health_status": None if result.health_status is None else result.health_status.name,
        "hostname": result.hostname,
        "seconds": result.seconds,
        "workers": [as_json(worker) for worker in result.workers],
        "worker_log": [
            {
                "time": timestamp(line.wall_time),
                "level": line.log_message.level,
                "message": line.log_message.message,
            }
            for line in result.worker_log
        ],
    }
