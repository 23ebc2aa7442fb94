"""`heartbeat incidents`."""

from typing import Annotated, Any

from rich.text import Text

from heartbeat.cli.asking import Connection, Groups, Json, Reach
from heartbeat.cli.output import local_time, write_json
from heartbeat.cli.render.events import EventLines
from heartbeat.cli.render.stacks import stacks_json, stacks_lines
from heartbeat.cli.render.status import worker_table
from heartbeat.cli.render.terminal import Column, Terminal, badge, plain, state_text
from heartbeat.cli.signatures import Argument
from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.incident import EVIDENCE, Incident
from heartbeat.core.model.view import as_json, timestamp
from heartbeat.core.parsing.durations import spell

_TIMES = "time", "began", "ended", "last_seen"
_COLUMNS = [
    Column("ID"),
    Column("TIME", spare=2),
    Column("GROUP", spare=1),
    Column("STATE"),
    Column("LASTED", spare=3),
    Column("SUMMARY"),
]


def incidents(
    id: Annotated[
        str | None,
        Argument(metavar="[ID]", help="Show this one with its evidence; `last` is the newest."),
    ] = None,
    group: Groups = None,
    json: Json = False,
    *,
    reach: Reach,
) -> None:
    """List the incidents, newest first, or show the evidence of one.

    \b
    Examples:
      heartbeat incidents
      heartbeat incidents last --group train
    """
    terminal = Terminal()
    with Connection(**reach) as connection:
        if id in (None, "last"):
            found = [incident for incident in connection.incidents() if not group or incident.group in group]
            if id is None:
                if json:
                    write_json({"incidents": [_heading(incident) for incident in found]})
                else:
                    terminal.show(_listing(terminal, found))
                return connection.finish()
            if not found:
                raise NotFoundError("there are no incidents")
            id = found[0].id
        incident = connection.incident(id)
    if json:
        write_json(_heading(incident) | _evidence(incident))
    else:
        terminal.show(_report(terminal, incident))
    return None


def _heading(incident: Incident) -> dict[str, Any]:
    fields = {name: getattr(incident, name) for name in incident.__slots__ if name not in EVIDENCE}
    return fields | {name: timestamp(fields[name]) if fields[name] else None for name in _TIMES}


def _length(incident: Incident) -> str:
    if incident.ended is None:
        return "ongoing"
    if not incident.began:
        return "-"
    length = spell(incident.lasted(incident.ended))
    if not incident.spells:
        return f"at most {length}"
    length += f" in {incident.spells} spells" if incident.spells > 1 else ""
    return f"at least {length}" if incident.last_seen else length


def _evidence(incident: Incident) -> dict[str, Any]:
    return {
        "workers": [as_json(worker) for worker in incident.workers],
        "stacks": [stacks_json(stacks) for stacks in incident.stacks],
        "events": [as_json(event) for event in incident.events],
    }


def _listing(terminal: Terminal, found: list[Incident]) -> list[Text]:
    rows = [
        [
            plain(one.id),
            plain(local_time(one.time)),
            plain(one.group),
            plain(one.flag) if one.flag else state_text(one.state),
            plain(_length(one)),
            plain(one.summary),
        ]
        for one in found
    ]
    return terminal.table(_COLUMNS, rows) if rows else [plain("No incidents.")]


def _report(terminal: Terminal, incident: Incident) -> list[Text]:
    sentence = plain(f"{incident.group}: {incident.summary}", "bold")
    lines = terminal.hang(Text.assemble(badge(incident.state), "  "), sentence)
    lines += [
        plain(f"{local_time(incident.time)}  {_length(incident)}  {incident.folder or incident.id}", "dim")
    ]
    events = EventLines(terminal)
    sections = {
        "Workers": worker_table(terminal, incident.workers, incident.time) if incident.workers else [],
        "Stacks": stacks_lines(terminal, incident.stacks),
        "Events": [line for lines in events.of(incident.events) for line in lines],
    }
    for title, body in sections.items():
        if body:
            lines += [Text(), plain(title, "bold underline"), *body]
    return lines
