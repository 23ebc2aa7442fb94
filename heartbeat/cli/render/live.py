"""The live view of `status --watch`."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from rich.text import Text

from heartbeat.cli.asking import Connection
from heartbeat.cli.output import is_terminal, local_time, write
from heartbeat.cli.render.status import ROWS, status_lines
from heartbeat.cli.render.terminal import Terminal, badge, plain
from heartbeat.client.server import Status
from heartbeat.core.errors import HeartbeatError, RefusedError, UnavailableError
from heartbeat.core.parsing.durations import spell
from heartbeat.core.text import fold

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


def poll(connection: Connection, ask: Callable[[], Status]) -> Iterator[Status | HeartbeatError]:
    """An answer, or why there is none, about once a second."""
    answered = False
    while True:
        began = time.monotonic()
        connection.missing.clear()
        answer: Status | HeartbeatError
        try:
            answer, answered = ask(), True
        except RefusedError as error:
            # At first that is the user's to mend. Later it can be a daemon that is changing its token.
            if not answered:
                raise
            answer = error
        except UnavailableError as error:
            answer = error
        took = time.monotonic() - began
        yield answer
        # Listing a huge fleet takes the daemon's time too, so ask it less often.
        time.sleep(max(1 - took, 2 * took) if isinstance(answer, Status) else 0.5)


def watch(connection: Connection, ask: Callable[[], Status], everything: bool) -> NoReturn:
    terminal = Terminal()
    last: Status | None = None
    heard_at = 0.0
    with _screen() as draw:
        draw(terminal, [plain(f"Asking {fold(connection.servers)}", "dim")] if is_terminal() else [])
        for answer in poll(connection, ask):
            now = time.time()
            lines = terminal.hang("", plain(f"{fold(connection.servers)}  {local_time(now)}", "dim"))
            for problem in connection.missing:
                lines += terminal.hang(Text.assemble(badge("partial"), "  "), plain(problem, "bold"))
            if isinstance(answer, Status):
                last, heard_at = answer, now
            else:
                lines += terminal.hang(Text.assemble(badge("no daemon"), "  "), plain(str(answer), "bold"))
                stale = f"What follows is {spell(int(now - heard_at))} old and may be wrong. " if last else ""
                lines += terminal.hang("", plain(f"{stale}Trying again."))
            if last:
                body = _fitted(terminal, last, heard_at, len(lines) + 1, everything)
                lines += [Text(), *(body if last is answer else (Text(line.plain, "dim") for line in body))]
            draw(terminal, lines)
    raise AssertionError("polling never ends")


def _fitted(terminal: Terminal, status: Status, now: float, used: int, everything: bool) -> list[Text]:
    if everything or not is_terminal():
        return status_lines(terminal, status, now, None if everything else ROWS)
    rows = room = max(terminal.console.height - used, 1)
    while len(lines := status_lines(terminal, status, now, rows)) > room and rows > 1:
        rows = max(min(rows, len(status.workers)) - max((len(lines) - room) // 2, 1), 1)
    return lines


@contextlib.contextmanager
def _screen() -> Iterator[Callable[[Terminal, list[Text]], None]]:
    """A way to draw: over the last frame in a terminal, and after it in a pipe."""
    if not is_terminal():
        yield lambda terminal, lines: terminal.show([*lines, Text()] if lines else [])
        return

    def draw(terminal: Terminal, lines: list[Text]) -> None:
        shown = terminal.render(lines[: terminal.console.height]).splitlines()
        below = f"\n{_CLEAR_BELOW}" if len(shown) < terminal.console.height else ""
        write(_HOME + "\n".join(_CLEAR_LINE + line for line in shown) + below)

    def suspend(number: int, frame: object) -> None:
        write(_LEAVE)
        signal.raise_signal(signal.SIGSTOP)
        write(_ENTER)

    # Whatever ends or stops us, the shell gets its screen and its cursor back.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    signal.signal(signal.SIGTSTP, suspend)
    write(_ENTER)
    try:
        yield draw
    finally:
        write(_LEAVE)
