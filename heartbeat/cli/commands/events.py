"""`heartbeat events`."""

from typing import Annotated

from heartbeat.cli.asking import Connection, Flags, Groups, Json, Reach, Since, States, Workers, moment
from heartbeat.cli.options import option
from heartbeat.cli.output import complain, watch_reader, write_json
from heartbeat.cli.render.events import EventLines
from heartbeat.cli.render.terminal import Terminal
from heartbeat.core.errors import HeartbeatError, UsageError
from heartbeat.core.model.view import as_json

_RECENT = 100


def events(
    workers: Workers = None,
    group: Groups = None,
    state: States = None,
    flag: Flags = None,
    follow: Annotated[bool, option("--follow", "Go on until Ctrl-C, across restarts of the daemon.")] = False,
    since: Since = None,
    last: Annotated[
        int | None, option("--last", f"Begin with the last N events (default {_RECENT}).", "N")
    ] = None,
    json: Json = False,
    *,
    reach: Reach,
) -> None:
    """Show changes of state, oldest first.

    The text folds what happens to many workers at once; --json has one line for each event.

    \b
    Examples:
      heartbeat events --since 2h --group train
      heartbeat events --follow --last 0 --json
    """
    if last is not None and since is not None:
        raise UsageError("give --since or --last, not both")
    if last is not None and not 0 <= last < 2**32:
        raise UsageError(f"--last is {last}; give a count, or 0 for only what comes")
    kind = _Follower if follow else Connection
    with kind(**reach) as connection:
        stream = connection.events(
            workers or (),
            group=group or (),
            state=state or (),
            flag=flag or (),
            follow=follow,
            since=moment(since),
            recent=0 if since is not None else _RECENT if last is None else last,
        )
        items = watch_reader(stream.with_lulls())
        if json:
            for event in filter(None, items):
                write_json(as_json(event))
        else:
            terminal = Terminal()
            for lines in EventLines(terminal).of(items):
                terminal.show(lines)
    connection.finish()


class _Follower(Connection):
    def _note(self, error: HeartbeatError) -> None:
        complain(f"{error}; trying again, and its events will follow")
