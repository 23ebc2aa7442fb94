"""Counts the work that completes and fails, and how long it has done nothing but fail.

A unit of work is an adapter's task or request, or else an outermost phase. The failures in a row are counted at
any depth, since a consumer's whole loop may be inside one phase. What ends such a run is a success that shows
the worker to be getting somewhere:

- of a phase around the failing one, which has dealt with the error;
- of the phase that was failing, or of any other task that a framework has handed out;
- of some other phase twice, or two steps, with no failure in between. Once is not enough: a loop that fetches a
  message and fails to handle it succeeds at fetching on every turn.
"""

from __future__ import annotations

import sys

from heartbeat.worker import errors
from heartbeat.worker.record import layout
from heartbeat.worker.record.layout import FAILURES_IN_A_ROW
from heartbeat.worker.safety import reraise_if_from_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from heartbeat.worker.open_phase import OpenPhase
    from heartbeat.worker.record.writer import Record


class OutcomeCounter:
    def __init__(self, record: Record) -> None:
        self.tasks: set[int] = set()  # The phases that a framework hands out, each for a task of its own.
        self._record = record
        self._depth = 0  # Of the outermost phase that failed last.
        self._failing: set[int] = set()
        self._succeeded: set[int] = set()  # Since the last failure.
        self._beats = 0  # At the last failure.

    def count(self, frame: OpenPhase, error: BaseException | str | None, now: float) -> None:
        """Take note of a phase that has just been left."""
        ints = self._record.ints
        if error is None or not (isinstance(error, str) or is_failure(error)):
            if not frame.depth:
                ints[layout.WORK_COMPLETED] += 1
            if ints[FAILURES_IN_A_ROW] and frame.depth <= self._depth:
                self._count_success(frame)
            return
        if not frame.depth:
            ints[layout.WORK_FAILED] += 1
        # An error that passes through several phases is one failure, and an inner one's text is the more exact.
        if not frame.failed_inside:
            self._count_failure(frame, error, now)
        if frame.parent:
            frame.parent.failed_inside = True
        self._depth = frame.depth
        self._failing.add(frame.phase)

    def _count_success(self, frame: OpenPhase) -> None:
        phase = frame.phase
        if frame.depth < self._depth or any(
            phase in known for known in (self.tasks, self._failing, self._succeeded)
        ):
            self._record.ints[FAILURES_IN_A_ROW] = 0
        self._succeeded.add(phase)

    def _count_failure(self, frame: OpenPhase, error: BaseException | str, now: float) -> None:
        record = self._record
        text = error if isinstance(error, str) else errors.describe_with_place(error)
        record.put(layout.LAST_FAILURE, layout.seal(layout.clip(text, layout.TEXT_BYTES).encode()))
        beats = record.ints[layout.BEATS]
        if not record.ints[FAILURES_IN_A_ROW] or frame.beats_before - self._beats >= 2:
            record.ints[FAILURES_IN_A_ROW] = 0
            record.floats[layout.FIRST_FAILURE_AT] = now
            self._failing.clear()
        self._beats = beats
        self._succeeded.clear()
        record.floats[layout.LAST_FAILURE_AT] = now
        record.ints[FAILURES_IN_A_ROW] += 1


def is_failure(error: BaseException) -> bool:
    """Cancelling, exiting, running out of items and a web framework's redirect or 404 all go by exception."""
    if isinstance(error, StopIteration | StopAsyncIteration) or not isinstance(error, Exception):
        return False
    if (queue := sys.modules.get("_queue")) and isinstance(error, queue.Empty):
        return False
    try:
        # A client library's error for a 404 from another service has such a code too, and is a failure.
        answers = any(kind.__name__ in ("HTTPException", "Http404") for kind in type(error).__mro__)
        status = getattr(error, "status_code", None) or getattr(error, "code", None) if answers else None
    except Exception as failure:
        reraise_if_from_handler(failure)
        return True
    return type(error).__name__ != "Http404" and not (isinstance(status, int) and status < 500)
