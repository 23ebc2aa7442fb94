"""`heartbeat availability`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

from rich.text import Text

from heartbeat.cli.asking import Connection, Groups, Json, Reach, Since, Workers, moment
from heartbeat.cli.options import option
from heartbeat.cli.output import local_time, write_json
from heartbeat.cli.render.lost_time import by_cause, by_host, cause_table, host_table, percent
from heartbeat.cli.render.terminal import Column, Terminal, plain
from heartbeat.core.errors import UsageError
from heartbeat.core.model.incident import Availability
from heartbeat.core.model.lost_time import LostTimes
from heartbeat.core.model.view import timestamp
from heartbeat.core.parsing.durations import spell

_COLUMNS = [
    Column("GROUP"),
    Column("WORKER"),
    Column("AVAILABLE", right=True),
    Column("UP", right=True, spare=3),
    Column("WAITING", right=True, spare=1),
    Column("FAILING", right=True, spare=1),
    Column("FAILURES", right=True, spare=2),
    Column(""),
]


class By(StrEnum):
    WORKER = "worker"
    CAUSE = "cause"
    HOST = "host"


def availability(
    workers: Workers = None,
    group: Groups = None,
    since: Since = None,
    by: Annotated[
        By, option("--by", "A row for each worker, each group's lost time by cause, or what each host cost.")
    ] = By.WORKER,
    json: Json = False,
    *,
    reach: Reach,
) -> None:
    """Show how much of the time each worker was at work, or what trouble has cost, the worst first.

    A worker is not available while it fails or waits for a peer that does. Unwatched time is in no percentage.

    \b
    Examples:
      heartbeat availability --since 7d
      heartbeat availability --since 7d --by cause
      heartbeat availability --by host
      heartbeat availability --group train --json
    """
    if workers and by is not By.WORKER:
        raise UsageError(f"--by {by} is about whole groups; choose them with --group, and name no worker")
    start = moment(since) or 0.0
    with Connection(**reach) as connection:
        if by is By.WORKER:
            _show_workers(connection.availability(workers or (), group=group or (), since=start), json)
        else:
            _show_lost_time(connection.lost_time(group=group or (), since=start), by, json)
    connection.finish()


def _show_workers(rows: list[Availability], json: bool) -> None:
    rows.sort(key=lambda row: 1 if (share := _share(row)) is None else share)
    if json:
        write_json({"workers": [asdict(row) | {"availability": _share(row)} for row in rows]})
    else:
        terminal = Terminal()
        terminal.show(
            terminal.table(_COLUMNS, [_cells(row) for row in rows]) if rows else [plain("No history.")]
        )


def _show_lost_time(answer: LostTimes, by: By, json: bool) -> None:
    name, arrange, table = (
        ("groups", by_cause, cause_table) if by is By.CAUSE else ("hosts", by_host, host_table)
    )
    rows, recorded_from = arrange(answer.groups), answer.recorded_from
    if json:
        write_json({name: rows, "recorded_from": recorded_from and timestamp(recorded_from)})
        return
    terminal = Terminal()
    lines = (
        table(terminal, rows) if rows else [plain("No time was lost." if answer.groups else "No history.")]
    )
    if recorded_from:
        note = (
            f"Counted from {local_time(recorded_from)}. The history before that has no account of lost time."
        )
        lines += terminal.hang("", plain(note, "dim"))
    terminal.show(lines)


def _share(row: Availability) -> float | None:
    watched = row.up_seconds + row.failing_seconds
    return (row.up_seconds - row.waiting_seconds) / watched if watched else None


def _cells(row: Availability) -> list[Text]:
    cells = (
        row.group,
        row.worker,
        percent(_share(row)),
        spell(row.up_seconds - row.waiting_seconds),
        spell(row.waiting_seconds) if row.waiting_seconds else "",
        spell(row.failing_seconds),
        str(row.failures),
    )
    return [*map(plain, cells), Text()]
