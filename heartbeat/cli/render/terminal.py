"""Lines, colour and columns. Users' text enters only through `plain`, so it is never markup or an escape."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from heartbeat.cli.output import is_terminal, writable, write
from heartbeat.core.model.states import FAILING, State

_UNWRAPPED = 100_000
_GAP = 2
_LEAST_PROSE = 28
_STYLES = {
    State.HEALTHY: "green",
    State.STARTING: "cyan",
    State.WAITING: "yellow",
    State.SUSPECT: "yellow",
    State.DRAINING: "magenta",
} | dict.fromkeys(FAILING, "bold red")


def plain(text: str, style: str = "") -> Text:
    return Text(writable(text), style)


def state_text(state: State, label: str = "") -> Text:
    return plain(label or state.value, _STYLES.get(state, "dim"))


def badge(label: str, style: str = "red") -> Text:
    return plain(label.upper(), f"bold reverse {style}")


@dataclass(frozen=True)
class Column:
    title: str
    right: bool = False
    spare: int = 0  # In a narrow window, columns go in descending order of this. 0 stays.


class Terminal:
    """Standard output. Only a terminal gets wrapped lines: a pipe gets one line for each record."""

    def __init__(self) -> None:
        colour = not os.environ.get("NO_COLOR") and (is_terminal() or bool(os.environ.get("FORCE_COLOR")))
        self.console = Console(
            color_system="standard" if colour else None, markup=False, emoji=False, highlight=False
        )

    @property
    def width(self) -> int:
        return max(self.console.width, 10) if is_terminal() else _UNWRAPPED

    def render(self, lines: Iterable[Text]) -> str:
        if self.console.color_system is None:
            return "".join(line.plain.rstrip() + "\n" for line in lines)
        with self.console.capture() as captured:
            for line in lines:
                line.rstrip()
                self.console.print(line, soft_wrap=True)
        return captured.get()

    def show(self, lines: Iterable[Text]) -> None:
        write(self.render(lines))

    def hang(self, head: Text | str, body: Text) -> list[Text]:
        """`body` after `head`, wrapped beside it if there is room, and else beneath it."""
        whole, width = Text.assemble(head, body), self.width
        if whole.cell_len <= width:
            return [whole]
        head = Text.assemble(head)
        if width - head.cell_len >= _LEAST_PROSE or not head.plain.strip():
            first, *rest = body.wrap(self.console, max(width - head.cell_len, 1))
            return [Text.assemble(head, first), *(Text.assemble(" " * head.cell_len, line) for line in rest)]
        head.rstrip()
        return [*head.wrap(self.console, width), *(self.hang("  ", body) if body else ())]

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[Text]]) -> list[Text]:
        """The last column is prose, and wraps. A column with nothing in it is left out."""
        last = len(columns) - 1
        widths = {
            index: max(len(column.title), *(row[index].cell_len for row in rows))
            for index, column in enumerate(columns[:last])
            if any(row[index] for row in rows)
        }
        prose = min(max((row[last].cell_len for row in rows), default=0), _LEAST_PROSE)
        for index in sorted(widths, key=lambda index: -columns[index].spare):
            if columns[index].spare and sum(widths.values()) + _GAP * len(widths) + prose > self.width:
                del widths[index]
        titles = [plain(column.title, "dim") for column in columns]
        if sum(widths.values()) + _GAP * len(widths) + prose > self.width or not prose:
            titles[last] = Text()
        lines = []
        for row in [titles, *rows]:
            head = Text()
            for index, width in widths.items():
                room = " " * (width - row[index].cell_len) if row[index] else " " * (width - 1)
                cell = row[index] or plain("-", "dim")
                head.append_text(Text.assemble(*((room, cell) if columns[index].right else (cell, room))))
                head.append(" " * _GAP)
            lines += self.hang(head, row[last])
        return lines
