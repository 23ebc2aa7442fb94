"""One process's progress, kept in its record.

No call here waits for another thread on the way of a beat or a phase: each change is a store of one word, and
the interpreter does not switch threads within a statement that calls nothing.
"""

from __future__ import annotations

import _thread
import os
from contextvars import ContextVar
from time import monotonic

from heartbeat.worker import ending, family
from heartbeat.worker.record import folder, layout
from heartbeat.worker.record.layout import BEATS, PROGRESS_AT, SLOTS, STEP, TOTALS
from heartbeat.worker.record.writer import Record, complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RECENT_STEPS = 8
_NONE_YET = 2**62


class OpenPhase:
    """An open phase. The agent sees it while no phase is open inside it."""

    def __init__(
        self, reporter: Reporter, parent: OpenPhase | None, phase: int, timeout: float | None
    ) -> None:
        self.reporter, self.parent, self.phase, self.timeout = reporter, parent, phase, timeout
        self.entered_at = monotonic()
        self.open = True
        self.children = self.advances = 0
        self.slot = 0  # The index of its first word; 0 if there was no room.
        self.word = self.thread = 0
        self.task_id = b""  # As a cell of the record.


class Fewest:
    """The fewest that a growing count has gained in one recent, whole step."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._steps = 0
        self._earlier = self._lately = _NONE_YET  # Two spans of steps, of which the later is being filled.

    def at_step(self, count: int) -> int:
        before, self._count = self._count, count
        if before is None:
            return -1
        self._steps += 1
        if not self._steps % _RECENT_STEPS:
            self._earlier, self._lately = self._lately, count - before
        elif count - before < self._lately:
            self._lately = count - before
        return self._lately if self._lately < self._earlier else self._earlier


class Reporter:
    def __init__(self, identity: dict[str, object]) -> None:
        self.record = Record()
        self.record.note(**identity, phases=["idle", "other"], numbers=[])
        self.attached = False  # A model counts the steps, and nothing else does.
        self.tracking = False
        # These are the reporter's own, so that a forked child, which makes a new one, begins with none open.
        self.innermost: ContextVar[OpenPhase | None] = ContextVar("heartbeat phase", default=None)
        self.last_counted: ContextVar[int] = ContextVar("heartbeat step", default=0)
        self._step: int | None = None
        self._beats = 0
        self._marks = 0
        self._marks_at_step = self._marks_two_steps_ago = -1
        self._marks_per_step = Fewest()
        self._stepping_thread = 0
        self._backlog = 0
        self._phases = {"other": layout.OTHER}
        self._completed = [0] * layout.MOST_PHASES
        self._numbers: dict[str, int] = {}
        self._free_slots = list(reversed(range(SLOTS, layout.WORDS, layout.SLOT_WORDS)))
        self._slots_used = 0

    @property
    def step(self) -> int:
        return self._beats if self._step is None else self._step

    def beat(self, step: Any, numbers: dict[str, Any] | None) -> None:
        record = self.record
        if step is None:
            counts = self._step is None
        else:
            try:
                record.ints[STEP] = step
            except Exception:
                step = self._convert_step(step)
            if step.__class__ is not int and step is not None:
                step = record.ints[STEP]
            counts = step != self._step
            self._step = step
        record.floats[PROGRESS_AT] = now = monotonic()
        if counts and not self.attached:
            if self._marks or self.tracking:
                self.count_step()
            else:
                record.ints[BEATS] = self._beats = self._beats + 1
        if self._slots_used and (frame := self.open_frame()) and frame.slot:
            record.floats[frame.slot + 1] = now
            record.ints[frame.slot + 2] = frame.advances = frame.advances + 1
        if numbers:
            self._set_numbers(numbers)
        if now > record.retry_at:
            record.publish()

    def count_step(self) -> None:
        record, marks = self.record, self._marks
        # After two steps without a mark, more of them change nothing.
        if marks != self._marks_two_steps_ago:
            self._marks_two_steps_ago, self._marks_at_step = self._marks_at_step, marks
            self._stepping_thread = _thread.get_native_id()
            record.ints[layout.MARKS_PER_STEP] = self._marks_per_step.at_step(marks)
            record.ints[layout.MARKS_AT_STEP] = marks
        record.ints[BEATS] = self._beats = self._beats + 1
        if self.tracking:
            self.last_counted.set(self._beats)

    def open_frame(self) -> OpenPhase | None:
        """The innermost phase of this thread or task. A task can outlive the phase in which it was made."""
        return _still_open(self.innermost.get())

    def enter(self, name: str | None, timeout: float | None = None, task_id: str = "") -> OpenPhase:
        """Open a phase in this thread or task; with no name, an idle one. Phases inside it keep its id."""
        frame = self.open(name, timeout, self.open_frame(), _thread.get_native_id(), task_id)
        self.innermost.set(frame)
        return frame

    def open(
        self,
        name: str | None,
        timeout: float | None,
        parent: OpenPhase | None,
        thread: int,
        task_id: str = "",
    ) -> OpenPhase:
        phase = layout.IDLE if name is None else self._phases.get(name) or self._learn_phase(name)
        parent = _still_open(parent)
        if timeout is None and parent and name is not None:
            timeout = parent.timeout
        frame = OpenPhase(self, parent, phase, timeout)
        frame.thread, frame.word = thread, layout.pack_slot(phase, thread, timeout)
        frame.slot = self._take_slot()
        record, now = self.record, frame.entered_at
        if task_id:
            frame.task_id = layout.seal(layout.clip(task_id, layout.LABEL_BYTES).encode())
        elif parent:
            frame.task_id = parent.task_id
        if frame.task_id and (start := layout.task_id_offset(frame.slot)):
            record.put(start, frame.task_id)
            frame.word |= layout.HAS_TASK_ID
        self._show(frame, now)
        if parent:
            parent.children += 1
            if parent.slot:
                record.ints[parent.slot] = 0
        # The first phase, such as loading a model, is still part of starting.
        if record.floats[PROGRESS_AT] or name is None:
            record.floats[PROGRESS_AT] = now
        self._mark(thread)
        if now > record.retry_at:
            record.publish()
        return frame

    def leave(self, frame: OpenPhase) -> None:
        if not frame.open:
            return
        frame.open = False
        record, now = self.record, monotonic()
        record.floats[PROGRESS_AT] = now
        if parent := frame.parent:
            parent.children -= 1
            parent.advances += 1
            self._show(parent, now)
        if slot := frame.slot:
            record.ints[slot] = frame.slot = 0
            self._free_slots.append(slot)
        frame.parent = _still_open(parent)
        if self.innermost.get() is frame:
            self.innermost.set(frame.parent)
        self._completed[frame.phase] += 1
        record.floats[TOTALS + 2 * frame.phase + 1] += now - frame.entered_at
        record.ints[TOTALS + 2 * frame.phase] = self._completed[frame.phase]
        self._mark(frame.thread)

    def renew_phase(self) -> None:
        self.record.floats[PROGRESS_AT] = now = monotonic()
        if frame := self.open_frame():
            self._show(frame, now)

    def set_backlog(self, size: int) -> None:
        if size and not self._backlog:
            self.record.floats[layout.BACKLOG_SINCE] = monotonic()
        self.record.ints[layout.BACKLOG] = self._backlog = size

    def _show(self, frame: OpenPhase, now: float) -> None:
        if frame.slot and not frame.children:
            # The time comes first, so that the phase is never seen with that of the slot's last user.
            self.record.floats[frame.slot + 1] = now
            self.record.ints[frame.slot + 2] = frame.advances
            self.record.ints[frame.slot] = frame.word

    def _mark(self, thread: int) -> None:
        # Ranks are compared by how many phases they have entered and left. Only the thread that takes the steps
        # counts, since one in the background keeps its own pace.
        if self._stepping_thread in (0, thread):
            self.record.ints[layout.MARKS] = self._marks = self._marks + 1

    def _take_slot(self) -> int:
        try:
            slot = self._free_slots.pop()
        except IndexError:
            complain(f"more than {layout.MOST_SLOTS} phases are open at once; the later ones are not watched")
            return 0
        if (used := (slot - SLOTS) // layout.SLOT_WORDS + 1) > self._slots_used:
            self.record.ints[layout.SLOTS_USED] = self._slots_used = used
        return slot

    def _learn_phase(self, name: str) -> int:
        name = layout.clip(name, layout.LABEL_BYTES)
        with self.record.lock:
            names = self.record.notes["phases"]
            if name not in self._phases:
                if len(names) >= layout.MOST_PHASES:
                    complain(
                        f"more than {layout.MOST_PHASES - 2} names of phases; later ones show as 'other'"
                    )
                    return layout.OTHER
                self.record.note(phases=[*names, name])
                self._phases[name] = len(names)
            return self._phases[name]

    def _convert_step(self, step: Any) -> int | None:
        try:
            self.record.ints[STEP] = whole = int(step)
        except Exception:
            complain(f"beat() ignores a step of type {type(step).__name__} that is no 64-bit whole number")
            return self._step
        return whole

    def _set_numbers(self, numbers: dict[str, Any]) -> None:
        record = self.record
        for name, value in numbers.items():
            if value is None:
                continue
            try:
                # float() of a tensor that needs a gradient warns; item() does not.
                number = float(value.item() if hasattr(value, "item") else value)
            except Exception:
                complain(f"beat() ignores {layout.clip(name, layout.LABEL_BYTES)}, which is not one number")
                continue
            if word := self._numbers.get(name):
                record.floats[word] = number
            else:
                self._learn_number(name, number)
            if number - number != 0 and "nonfinite" not in record.notes:
                record.note(nonfinite=[layout.clip(name, layout.LABEL_BYTES), self.step, repr(number)])

    def _learn_number(self, name: str, number: float) -> None:
        with self.record.lock:
            names = self.record.notes["numbers"]
            if name in self._numbers:
                return
            if len(names) >= layout.MOST_NUMBERS:
                complain(f"more than {layout.MOST_NUMBERS} named numbers; the later ones are not shown")
                return
            self._numbers[name] = word = layout.NUMBERS + len(names)
            self.record.floats[word] = number
            self.record.note(numbers=[*names, layout.clip(name, layout.LABEL_BYTES)])


def _still_open(frame: OpenPhase | None) -> OpenPhase | None:
    while frame is not None and not frame.open:
        frame = frame.parent
    return frame


active: Reporter | None = None
_registering = _thread.RLock()
_forked = False


def current(name: str | None = None, group: str | None = None) -> Reporter:
    """This process's reporter. The first call registers it."""
    global active
    if active is None:
        with _registering:
            if active is None:
                folder.sweep()
                active = Reporter(family.introduce(name, group, _forked))
                ending.arrange(active.record)
                active.record.publish()
    return active


def _after_fork() -> None:
    global active, _registering, _forked
    inherited, active, _registering, _forked = active, None, _thread.RLock(), True
    if inherited is not None:
        inherited.record.disown()


os.register_at_fork(after_in_child=_after_fork)
