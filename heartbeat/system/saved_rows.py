"""The stored row of a worker. Agents and monitors both keep their workers in these, among the history's facts."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import msgspec
from msgspec.structs import replace

from heartbeat.core.model.doing import Doing
from heartbeat.core.model.origin import Origin
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import Stance
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Slowdown, Verdict
from heartbeat.core.model.view import json_safe
from heartbeat.system.logs import log

Key = tuple[str, str]  # Group and name.

_TIMES = ("seen_at", "held_until", "judged_at", "ended_at", "since")


class SavedWorker(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A fleet monitor leaves out the agent's part. In a sidecar, one row has both."""

    restarts: int = 0
    held_until: float | None = None
    report: Report | None = None  # The one that was last shown, or that tells how it ended.
    seen_at: float = 0.0  # When that report was made.

    # What its agent knows.
    incarnation: str = ""
    wanted: Key = ("", "")  # The name that it asked for.
    origin: Origin | None = None
    learned: Any = None
    judged_at: float = 0.0
    ended_at: float | None = None

    # What a monitor has shown of it.
    target: str = ""  # These three are a fleet monitor's alone.
    host: str = ""
    listed_by: str = ""  # The incarnation of its agent.
    verdict: Verdict | None = None
    since: float = 0.0  # When the state in that verdict began.
    slowdown: Slowdown | None = None
    has_replaced: bool = False  # It has taken the place of a lost worker of another name.
    replacements: int = 0  # Restarts that a sidecar's monitor counts and its agent does not, as in a pool.

    def shifted(self, seconds: float) -> Self:
        """The same on another clock. It is stored in Unix time, as the monotonic clock restarts with the host."""
        return replace(self, **{name: at + seconds for name in _TIMES if (at := getattr(self, name))})


class Facts(Protocol):
    def recall_all(self, prefix: str) -> dict[str, Any]: ...
    def remember(self, key: str, value: Any) -> None: ...


class Rows(Protocol):
    """Their times are on the monotonic clock."""

    def load(self) -> dict[Key, SavedWorker]: ...
    def put(self, key: Key, row: SavedWorker | None) -> None: ...


class StoredRows:
    """The rows under one prefix. `epoch` gives the Unix time at monotonic zero."""

    def __init__(self, facts: Facts, prefix: str, epoch: Callable[[], float]) -> None:
        self._facts, self._prefix, self._epoch = facts, prefix, epoch

    def load(self) -> dict[Key, SavedWorker]:
        rows = {}
        for name, value in self._facts.recall_all(self._prefix).items():
            try:
                key = msgspec.json.decode(name.removeprefix(self._prefix), type=Key)
                # Not strict, since a NaN is stored as a string.
                rows[key] = _with_stance(msgspec.convert(value, SavedWorker, strict=False)).shifted(
                    -self._epoch()
                )
            except msgspec.DecodeError as error:
                log.warning("the history's note %s cannot be read and is left out: %s", name, error)
                continue
            if name != self._name(key):  # The agents of earlier releases spelled it otherwise.
                self._facts.remember(name, None)
                self.put(key, rows[key])
        return rows

    def put(self, key: Key, row: SavedWorker | None) -> None:
        """None forgets it."""
        row = row and row.shifted(self._epoch())
        # Of a report that a monitor has shown, the numbers are left out, so few rows can hold a NaN.
        may_hold_nan = row and (row.ended_at or (row.report and row.report.nonfinite))
        plain = json_safe(msgspec.to_builtins(row)) if may_hold_nan else row
        self._facts.remember(self._name(key), plain)

    def _name(self, key: Key) -> str:
        return self._prefix + msgspec.json.encode(key).decode()


def _with_stance(row: SavedWorker) -> SavedWorker:
    """Earlier releases stored no stance, and it is by that that a stall is known again after its agent restarts."""
    report = row.report
    if report is None or report.state is not State.STALLED or report.stance.since is not None:
        return row
    since = report.age - max(report.silence, report.progress_age or 0.0)
    return replace(row, report=replace(report, stance=Stance(doing=Doing.UNKNOWN, since=since, overdue=True)))
