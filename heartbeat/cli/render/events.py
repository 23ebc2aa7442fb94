"""Events as text. What happens to many workers at once takes a few lines, not one for each."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from heartbeat.cli.output import local_time
from heartbeat.cli.render.terminal import Terminal, plain, state_text
from heartbeat.core.model.states import OUT_OF_TOUCH, UP, State
from heartbeat.core.model.view import Event, Kind
from heartbeat.core.text import count, fold

_BURST_GAP = 5.0  # Agents turn suspect a few seconds before their loss is called a fleet event.
_BURST_SECONDS = 10.0
_BURST_EVENTS = 100_000
_ALIKE = 5
_GROUPS = 8


class EventLines:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._fleet_event = False

    def of(self, events: Iterable[Event | None]) -> Iterator[list[Text]]:
        """The lines for each burst of events. None is a lull in a live stream, and ends the burst."""
        burst: list[Event] = []
        for event in itertools.chain(events, [None]):
            if burst and (event is None or self._breaks(burst, event)):
                yield self._burst(burst)
                burst = []
            if event is not None:
                burst.append(event)

    @staticmethod
    def _breaks(burst: list[Event], event: Event) -> bool:
        if event.missed or len(burst) >= _BURST_EVENTS or event.time - burst[-1].time > _BURST_GAP:
            return True
        return (
            event.time - burst[0].time > _BURST_SECONDS and event.kind is not Kind.FLEET and not _reach(event)
        )

    def _burst(self, burst: list[Event]) -> list[Text]:
        lines = []
        if missed := burst[0].missed:
            lines += self._terminal.hang("", plain(f"({count(missed, 'event')} missed here)", "yellow"))
        fleet = [event for event in burst if event.kind is Kind.FLEET]
        # A live stream brings the first suspicions before the monitor calls them a fleet event.
        many = len({event.reason for event in burst if event.worker and _reach(event)}) >= _ALIKE
        if not (fleet or self._fleet_event or many):
            return lines + self._listed(burst)
        # Losses go under the nearest fleet event that begins, and returns under one that ends.
        under: dict[int | None, list[Event]] = defaultdict(list)
        for event in filter(_reach, burst):
            fitting = [
                head for head in fleet if (head.state in OUT_OF_TOUCH) == (event.state in OUT_OF_TOUCH)
            ]
            head = min(fitting or fleet, key=lambda head: abs(head.time - event.time), default=None)
            under[id(head) if head else None].append(event)
        if late := under[None]:
            words = "still in the fleet event" if self._fleet_event else "many at once"
            lines += self._terminal.hang(
                self._time(late[0].time), Text.assemble(("fleet", "bold"), "  ", words)
            )
            lines += self._swept(late)
        rest = (event for event in burst if not _reach(event))
        for is_fleet, events in itertools.groupby(rest, lambda event: event.kind is Kind.FLEET):
            if not is_fleet:
                lines += self._listed(events)
                continue
            for event in events:
                self._fleet_event = event.state in OUT_OF_TOUCH
                lines += self._line(event, "fleet") + self._swept(under[id(event)])
        return lines

    def _swept(self, events: list[Event]) -> list[Text]:
        """Where the workers that one fleet event swept along have ended up."""
        latest = {(event.group, event.worker): event for event in events if event.worker}
        alike: dict[tuple[str, State | None], list[Event]] = defaultdict(list)
        for event in latest.values():
            alike[event.group, event.state].append(event)
        lines = []
        for (group, state), some in itertools.islice(alike.items(), _GROUPS):
            names = fold(event.worker for event in some)
            text = Text.assemble(plain(f"{group}/{names} "), _state(state), f" ({len(some):,})")
            if state in OUT_OF_TOUCH and some[0].reason:
                text.append_text(plain(f", first {some[0].reason}"))
            lines += self._terminal.hang("    ", text)
        if more := sum(map(len, list(alike.values())[_GROUPS:])):
            lines += self._terminal.hang(
                "    ", plain(f"and {count(more, 'more worker')}; --json lists each")
            )
        return lines

    def _listed(self, events: Iterable[Event]) -> list[Text]:
        lines = []
        for _, run in itertools.groupby(
            events, lambda e: (e.kind, e.group, e.previous, e.state, e.flags, e.reason)
        ):
            alike = list(run)
            if len({event.worker for event in alike}) >= _ALIKE:
                subject = f"{alike[0].group}/{fold(event.worker for event in alike)} ({len(alike):,})"
                lines += self._line(alike[0], subject)
                continue
            for event in alike:
                subject = f"{event.group}/{event.worker}" if event.worker else f"group {event.group}"
                lines += self._line(event, subject if event.group else event.worker or "fleet")
        return lines

    def _line(self, event: Event, subject: str) -> list[Text]:
        if event.kind in (Kind.GONE, Kind.ACTION):
            change = plain(event.kind, "magenta" if event.kind is Kind.ACTION else "dim")
        elif event.kind is Kind.GROUP and event.state is None:
            change = plain(Kind.GONE, "dim")
        elif event.previous and (event.kind is Kind.STATE or event.previous is not event.state):
            change = Text.assemble(plain(f"{event.previous} -> ", "dim"), _state(event.state))
        else:
            change = _state(event.state)
        parts = [change]
        if event.flags or event.kind is Kind.FLAG:
            parts.append(plain(f" [{', '.join(event.flags) or 'no flags'}]", "yellow"))
        if event.reason:
            parts.append(plain(f": {event.reason}"))
        if not event.stored:
            parts.append(plain(" (not stored)", "dim"))
        name = plain(subject, "" if event.worker else "bold")
        return self._terminal.hang(self._time(event.time), Text.assemble(name, "  ", *parts))

    @staticmethod
    def _time(time: float) -> Text:
        return plain(f"{local_time(time)}  ", "dim")


def _state(state: State | None) -> Text:
    return state_text(state) if state else Text()


def _reach(event: Event) -> bool:
    """Whether it says no more than that an agent was lost or is back. A death found on return is news."""
    back = event.previous in OUT_OF_TOUCH and event.state in UP
    return event.kind in (Kind.STATE, Kind.GROUP) and (event.state in OUT_OF_TOUCH or back)
