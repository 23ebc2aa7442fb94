"""What the client commands share: their options, and the way to a daemon."""

import os
import time
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

from heartbeat.cli import options
from heartbeat.cli.options import option
from heartbeat.cli.output import NO_DAEMON, TROUBLE, complain, writable, write
from heartbeat.cli.signatures import Argument, Context, Exit, Option, OptionGroup
from heartbeat.client.arguments import Names
from heartbeat.client.client import Client, Outcome
from heartbeat.client.server import Server, Status
from heartbeat.client.this_host import servers_here
from heartbeat.core.errors import HeartbeatError, UsageError
from heartbeat.core.model.states import Flag, State
from heartbeat.core.parsing.durations import parse_duration
from heartbeat.core.text import fold
from heartbeat.rpc.outages import OutageKind, kind_of
from heartbeat.system import sidecars

_COMPLETION_SECONDS = 1
_REACH = {"server": options.Server, **options.CALLING}


def _known(context: Context) -> list[tuple[str, str]]:
    """Groups and names for the shell to offer. It has no place for an error."""
    given: dict[str, Any] = {name: context.params.get(name) for name in _REACH}
    try:
        with Connection(**given, timeout=_COMPLETION_SECONDS, quiet=True) as client:
            return [(worker.group, worker.name) for worker in client.workers()]
    except HeartbeatError:
        return []


def _complete_worker(context: Context) -> list[str]:
    return sorted({name for _, name in _known(context)})


def _complete_group(context: Context) -> list[str]:
    return sorted({group for group, _ in _known(context)})


def _selector(flag: str, help: str, complete: Callable[[Context], list[str]]) -> object:
    """No variable sets it: HEARTBEAT_GROUP is the group of a worker, and must not choose what we act on."""
    return Option(flag, help=help, metavar=flag[2:].upper(), complete=complete)


Workers = Annotated[
    list[str] | None,
    Argument(metavar="[WORKER]...", help="Names of workers.", complete=_complete_worker),
]
Groups = Annotated[list[str] | None, _selector("--group", "Only this group. Repeatable.", _complete_group)]
OneGroup = Annotated[
    str | None,
    _selector("--group", "The whole group, or the one that the named workers are in.", _complete_group),
]
States = Annotated[
    list[str] | None, _selector("--state", "Only this state. Repeatable.", lambda _: [s.value for s in State])
]
Flags = Annotated[
    list[str] | None,
    _selector("--flag", "Only with this flag. Repeatable.", lambda _: [f.value for f in Flag]),
]
Since = Annotated[
    str | None, option("--since", "From so long ago (2h), or from a time (2026-01-31T08:00).", "WHEN")
]
Json = Annotated[bool, option("--json", "Print JSON.")]
Reach = Annotated[dict[str, Any], OptionGroup(dict, _REACH)]  # The arguments of a Connection.


class Connection(Client):
    """A Client that notes the servers that are missing, for the exit code, and says so unless `quiet`.

    Given no server, it asks those that it finds on this host.
    """

    def __init__(self, server: list[str] | None, *, quiet: bool = False, **settings: Any) -> None:
        super().__init__(server, on_missing=self._note, **settings)
        self.missing: list[str] = []
        self._quiet = quiet
        self._finds_servers = not server and not os.environ.get("HEARTBEAT_SERVER")
        self._find_servers()

    def status(self, name: Names = (), *, group: Names = (), state: Names = (), flag: Names = ()) -> Status:
        self._find_servers()  # `wait` and `status --watch` go on while sidecars come and go.
        return super().status(name, group=group, state=state, flag=flag)

    def _find_servers(self) -> None:
        if self._finds_servers:
            self._use(servers_here(self._access))

    def _changing_servers(self) -> Callable[[], list[Server]] | None:
        # The default port alone may be a monitor's, which is followed across its restarts.
        listed = self._finds_servers and not set(self.servers).isdisjoint(sidecars.listed())
        return self._find_sidecars if listed else None

    def _find_sidecars(self) -> list[Server]:
        self._use(sidecars.listed())
        return self._servers

    def finish(self, trouble: bool = False) -> None:
        """A partial answer cannot say that all is well."""
        if trouble or self.missing:
            raise Exit(TROUBLE if trouble else NO_DAEMON)

    def _note(self, error: HeartbeatError) -> None:
        if self._finds_servers and kind_of(error) is OutageKind.REFUSED:
            return  # A sidecar has exited since we listed it.
        if str(error) not in self.missing:
            self.missing.append(str(error))
            if not self._quiet:
                complain(f"the answer is partial: {error}")


def need_subject(workers: list[str] | None, group: str | None) -> None:
    if not workers and not group:
        raise UsageError("name a WORKER, or a whole group with --group")


def conclude(connection: Connection, outcome: Outcome, done: str, fitting: str = "is running") -> None:
    """Say whom an action reached, and whom it did not. `fitting` describes the workers that it applies to."""
    if outcome.workers:
        write(writable(f"{done}: {fold(outcome.workers)}") + "\n")
    elif not outcome.errors:
        write(f"None of these workers {fitting}.\n")
    for error in outcome.errors:
        complain(error)
    connection.finish(bool(outcome.errors))


def moment(text: str | None) -> float | None:
    """The Unix time that --since names: so long ago, or a date and time."""
    if text is None:
        return None
    try:
        return max(time.time() - parse_duration(text, allow_zero=True), 0.0)
    except UsageError as error:
        try:
            return max(datetime.fromisoformat(text.strip()).timestamp(), 0.0)
        except (ValueError, OverflowError):
            raise UsageError(f"--since: {error}; a time such as 2026-01-31T08:00 works too") from None
