"""`heartbeat availability`."""

import math
from dataclasses import asdict

from rich.text import Text

from heartbeat.cli.asking import Groups, Json, ServerOptions, Since, Workers, moment
from heartbeat.cli.options import Server, TlsCa, TlsCert, TlsKey, TlsServerName, TokenFile
from heartbeat.cli.output import write_json
from heartbeat.cli.render.terminal import Column, Terminal, plain
from heartbeat.core.model.incident import Availability
from heartbeat.core.parsing.durations import spell

_COLUMNS = [
    Column("GROUP"),
    Column("WORKER"),
    Column("AVAILABLE", right=True),
    Column("UP", right=True, spare=3),
    Column("FAILING", right=True, spare=1),
    Column("FAILURES", right=True, spare=2),
    Column(""),
]


def availability(
    workers: Workers = None,
    group: Groups = None,
    since: Since = None,
    json: Json = False,
    server: Server = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_server_name: TlsServerName = None,
) -> None:
    """Show how much of the time each worker was up, the worst first.

    Time in which a worker was not watched, or had finished, does not count.

    \b
    Examples:
      heartbeat availability --since 7d
      heartbeat availability --group train --json
    """
    with ServerOptions(server, token_file, tls_ca, tls_cert, tls_key, tls_server_name) as connection:
        rows = connection.availability(workers or (), group=group or (), since=moment(since) or 0.0)
    rows.sort(key=lambda row: 1 if (share := _share(row)) is None else share)
    if json:
        write_json({"workers": [asdict(row) | {"availability": _share(row)} for row in rows]})
    else:
        terminal = Terminal()
        lines = terminal.table(_COLUMNS, [_cells(row) for row in rows]) if rows else [plain("No history.")]
        terminal.show(lines)
    connection.finish()


def _share(row: Availability) -> float | None:
    watched = row.up_seconds + row.failing_seconds
    return row.up_seconds / watched if watched else None


def _cells(row: Availability) -> list[Text]:
    share = _share(row)
    # Rounded down, so that only a worker that never failed shows 100%.
    percent = "" if share is None else f"{math.floor(share * 10_000) / 100:.2f}%"
    cells = (
        row.group,
        row.worker,
        percent,
        spell(row.up_seconds),
        spell(row.failing_seconds),
        str(row.failures),
    )
    return [*map(plain, cells), Text()]
