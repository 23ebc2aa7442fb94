"""`heartbeat stacks`."""

from typing import Annotated

from heartbeat.cli.asking import Connection, Json, OneGroup, Reach, Workers, need_subject
from heartbeat.cli.options import option
from heartbeat.cli.output import complain, write_json
from heartbeat.cli.render.stacks import stacks_json, stacks_lines
from heartbeat.cli.render.terminal import Terminal
from heartbeat.core.diagnosis.folding import only_threads
from heartbeat.core.text import fold, quote


def stacks(
    workers: Workers = None,
    group: OneGroup = None,
    thread: Annotated[str | None, option("--thread", "Only threads whose name matches.", "REGEX")] = None,
    json: Json = False,
    *,
    reach: Reach,
) -> None:
    """Show where workers and their children are, without stopping them.

    With several workers, equal stacks are folded together and the odd one out comes first. Exits 1 if no
    stack could be shown.

    \b
    Examples:
      heartbeat stacks rank-2
      heartbeat stacks --group train --thread MainThread
    """
    need_subject(workers, group)
    only_threads((), thread or "")  # A bad expression is refused before any worker is read.
    with Connection(**reach) as connection:
        taken = connection.stacks(workers or (), group=group or "")
    found = only_threads(taken, thread or "")
    if json:
        write_json({"stacks": [stacks_json(item) for item in found]})
    else:
        terminal = Terminal()
        terminal.show(stacks_lines(terminal, found))
    nothing = not any(item.threads for item in found)
    if nothing and thread and (names := {one.name or "unnamed" for item in taken for one in item.threads}):
        complain(f"no thread's name matches {quote(thread)}; there are {fold(names)}")
    connection.finish(nothing)
