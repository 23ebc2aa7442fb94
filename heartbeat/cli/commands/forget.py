"""`heartbeat forget`."""

from heartbeat.cli.asking import Connection, OneGroup, Reach, Workers, conclude, need_subject


def forget(
    workers: Workers = None,
    group: OneGroup = None,
    *,
    reach: Reach,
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
    with Connection(**reach) as connection:
        outcome = connection.forget(workers or (), group=group or "")
    conclude(connection, outcome, "Forgotten", "has ended or is unreachable")
