"""`heartbeat forget`."""

from heartbeat.cli.asking import OneGroup, ServerOptions, Workers, need_subject
from heartbeat.cli.options import Server, TlsCa, TlsCert, TlsKey, TlsServerName, TokenFile
from heartbeat.cli.output import complain, writable, write
from heartbeat.core.text import fold


def forget(
    workers: Workers = None,
    group: OneGroup = None,
    server: Server = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_server_name: TlsServerName = None,
) -> None:
    """Drop a failure that has been dealt with.

    It takes workers that have ended or are unreachable off the list, and with them their alerts. Their events
    and incidents stay. Exits 1 if a named worker still runs.

    \b
    Examples:
      heartbeat forget pod-17
      heartbeat forget --group train
    """
    need_subject(workers, group)
    with ServerOptions(server, token_file, tls_ca, tls_cert, tls_key, tls_server_name) as connection:
        outcome = connection.forget(workers or (), group=group or "")
    if outcome.workers:
        write(writable(f"Forgotten: {fold(outcome.workers)}") + "\n")
    elif not outcome.errors:
        write("None of these workers has ended or is unreachable.\n")
    for error in outcome.errors:
        complain(error)
    connection.finish(bool(outcome.errors))
