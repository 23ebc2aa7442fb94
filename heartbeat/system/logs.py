"""Logging that stays readable when the same thing goes wrong a thousand times."""

import errno
import json
import logging
import sys
import threading
import time
from collections.abc import Hashable

from heartbeat.core.model.view import timestamp
from heartbeat.core.text import printable

log = logging.getLogger("heartbeat")

_IN_FULL = 3
_COUNT_EVERY = 60.0
_KINDS = 1024
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{timestamp(record.created)} heartbeat: {level}{printable(record.message, 4000)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(record.created), "level": record.levelname.lower()}
        line |= {"message": record.getMessage(), **getattr(record, "fields", {})}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Background(logging.Handler):
    """Writes from a thread of its own and drops what does not fit, so that a blocked pipe delays no ping."""

    _ROOM = 10_000

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._dropped = 0
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="heartbeat-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        with self._changed:
            if len(self._lines) >= self._ROOM:
                self._dropped += 1
                return
            if self._dropped:
                note = {
                    "msg": f"{self._dropped} log lines were dropped",
                    "levelname": "WARNING",
                    "levelno": 30,
                }
                self._lines.append(self.format(logging.makeLogRecord(note)))
                self._dropped = 0
            self._lines.append(line)
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines and not self._writing, timeout=1)

    def _write(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                lines, self._lines, self._writing = self._lines, [], True
            try:
                # Not sys.stderr: a daemon thread that holds its lock would abort the interpreter's exit.
                with open(
                    2, "w", closefd=False, encoding=sys.getfilesystemencoding(), errors="replace"
                ) as out:
                    out.write("\n".join(lines) + "\n")
            except OSError:
                continue


def configure(log_format: str, level: int = logging.INFO) -> None:
    """Send the log to standard error as `text` or `json`. Only commands call this."""
    root = logging.getLogger()
    handler = next((h for h in root.handlers if isinstance(h, _Background)), None) or _Background()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    root.handlers = [handler]
    log.setLevel(level)


class Repeats:
    """Logs each kind of error the first few times, and from then on as a count once a minute."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, tuple[int, int, float]] = {}

    def warn(self, kind: Hashable, message: str, *, trace: bool = False) -> None:
        if trace and isinstance(error := sys.exception(), OSError) and error.errno in _SHORTAGES:
            # No bug of ours, and under `run` a traceback would land in the job's own errors.
            message, trace = f"{message} ({error.strerror})", False
        now = time.monotonic()
        shown, hidden, shown_at = self._kinds.pop(kind, (0, 0, now))
        if not hidden and now - shown_at > 10 * _COUNT_EVERY:
            shown = 0
        if shown < _IN_FULL:
            more = "; more of these will be counted" if shown == _IN_FULL - 1 else ""
            log.warning("%s%s", message, more, exc_info=trace)
            self._kinds[kind] = shown + 1, 0, now
        elif now - shown_at >= _COUNT_EVERY:
            log.warning("%s (%d more of these)", message, hidden + 1, extra={"fields": {"count": hidden + 1}})
            self._kinds[kind] = shown, 0, now
        else:
            self._kinds[kind] = shown, hidden + 1, shown_at
        if len(self._kinds) > _KINDS:
            del self._kinds[next(iter(self._kinds))]
