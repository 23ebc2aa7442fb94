"""The reading end of one worker's record. `worker/record/layout.py` describes the file."""

import math
import os
import struct
import time
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from heartbeat.agent.sources.phase_names import is_long
from heartbeat.agent.sources.record.cells import RecordCells
from heartbeat.agent.sources.record.section import read_waits
from heartbeat.agent.stacks.thread_ids import InnerThreads
from heartbeat.core.limits import NAME_LENGTH, REASON_LENGTH
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.observation import (
    Activity,
    Awaited,
    Checkpoint,
    Nonfinite,
    Observation,
    Outcomes,
    PhaseTotals,
    Position,
    Role,
)
from heartbeat.core.model.work import Work
from heartbeat.core.privacy import Ours
from heartbeat.core.text import printable
from heartbeat.instrument.status import IN_FORCE
from heartbeat.worker import awaiting, ending
from heartbeat.worker.record import layout

_FIRST_READ = 8 * (layout.SLOTS + 16 * layout.SLOT_WORDS)
_CLOCK_SLACK = 2.0
_LOSS_SHOWN = 10.0
_EXCUSE_RENEWED = 1.0  # A phase whose silence is excused counts as making progress this often.
_COUNTS = (layout.GENERATION, layout.BEATS, layout.MARKS, layout.MARKS_AT_STEP, layout.BACKLOG)

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Word = Annotated[str, Meta(pattern=r"\A\w{1,32}\Z")]
_Step = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Keys = Annotated[tuple[str, ...], Meta(max_length=awaiting.MOST_KEYS)]


class Damaged(Exception):
    """The file is no record that this release can read."""


class Notes(Struct):
    name: Annotated[str, Meta(min_length=1)]
    group: Annotated[str, Meta(min_length=1)]
    pid: int  # In its own namespace.
    clock: str
    epoch: float  # The wall-clock time at which its monotonic clock read zero.
    phases: Annotated[list[str], Meta(max_length=layout.MOST_PHASES)]
    numbers: Annotated[list[str], Meta(max_length=layout.MOST_NUMBERS)]
    more_phases: Annotated[list[str], Meta(max_length=layout.MOST_NAMES - layout.MOST_PHASES)] = []
    child: bool = False
    pool_of: int = 0  # The pid of a parent that did not yet report when this process began to.
    rank: _Count | None = None
    world_size: _Count = 0
    local_world_size: _Count = 0
    lockstep: bool = False
    failure: str = ""
    nonfinite: tuple[str, _Step, str] | None = None
    checkpoint: tuple[float, _Step, str] | None = None
    error: str = ""
    error_at: str = ""  # The user's line that raised it.
    fatal: bool = False  # That error is how it ends, whatever its exit code.
    raised: str = ""  # The exception from which it is unwinding, while it is in a call that tears down.
    lost_peer: bool = False  # Of `error` or `raised`, or of the exception that became its exit code.
    exit_code: _Count | None = None
    parent: _Count = 0  # Of a child, in its own namespace,
    pids: str | None = None  # which is this one.
    interpreter: int = 0  # The id of a subinterpreter.
    fault: str = ""
    loss: tuple[float, str] | None = None  # When and how a process died that reported in this one's stead.
    rests: bool = False
    deaf: bool = False  # It does not call `should_stop()`.
    life_only: bool = False
    calls: bool = False  # The job reports by calls of its own, whether or not it has an adapter too.
    patient: frozenset[int] = frozenset()  # Places in `phases`.
    open_ended: frozenset[int] = frozenset()  # Places in `phases`.
    answers_to: _Keys = ()
    # The slots that wait, and the rest of an `awaiting.Wait`.
    awaiting: tuple[tuple[tuple[int, ...], _Keys, str, str, bool, bool, bool], ...] = ()
    starting_since: float = 0.0  # When it last left a patient phase, if that was before its first progress.
    locations: tuple[tuple[int, float, str], ...] = ()  # A slot, the time in it, and where that phase hangs.
    # By the name of a phase: why it stands still, and at which line.
    holdups: dict[str, tuple[str, str]] = {}
    ends_normally: bool = False
    may_be_ended: bool = False  # Its framework ends it without notice,
    will_restart: bool = False  # and starts it again if it dies.
    dismissed: frozenset[int] = frozenset()  # The pids of workers that it is ending as a matter of course.
    goes_with: int = 0  # The pid of the process with which it is dismissed.
    normal_exits: frozenset[int] = frozenset()
    # Its children's pids and statuses.
    reaped: tuple[tuple[int, Annotated[int, Meta(ge=-64, le=255)]], ...] = ()
    # The children that it has ended for a timeout: the pid, the framework, the timeout, and when.
    timed_out: tuple[tuple[int, _Word, Annotated[float, Meta(ge=0, le=1e9)], float], ...] = ()


class Timeout(NamedTuple):
    """A master has ended one of its children for overrunning this."""

    framework: str
    seconds: float
    at: float
    group: str


class RecordFile:
    """Reads with pread, not through a mapping, where a file that someone cut short would kill the agent."""

    def __init__(self, descriptor: int, incarnation: str, own_clock: str) -> None:
        self.notes: Notes | None = None
        self.left_at: float | None = None  # When its interpreter began to exit.
        self.exit_code: int | None = None  # By its own account.
        self.adopted = False  # Its parent has begun to report after it did.
        self.moved = False  # Its writer has gone on in another file.
        self.holds_until = math.inf  # Then the last observation is out of date, even if no word has changed.
        self.cells = RecordCells(descriptor)
        self._same_clock = True
        self._threads = InnerThreads()
        self._descriptor, self._incarnation, self._own_clock = descriptor, incarnation, own_clock
        self._generation = -1
        self._words = self._contexts = b""
        self._read_at = self._progress = self._offset = 0.0
        self._started_at: float | None = None

    def load(self) -> bool:
        """Take a copy of the words, and say whether it differs from the last."""
        words = os.pread(self._descriptor, _FIRST_READ, 0)
        if words != self._words or not words or self._generation < 0:
            ints = _check_head(words)
            if (size := 8 * _words_used(ints)) > len(words):
                words = os.pread(self._descriptor, size, 0)
                ints = _check_head(words)
            self._contexts = self.cells.words(layout.CONTEXTS, ints[layout.SLOTS_USED])
            if ints[layout.GENERATION] != self._generation:
                self._load_notes()
                self._generation = ints[layout.GENERATION]
            self.cells.refresh(ints)
        changed, self._words = words != self._words, words
        return changed

    def observe(self, now: float, pid: int) -> Observation:
        """What the last copy says."""
        notes = self.notes
        assert notes is not None
        ints, floats = memoryview(self._words).cast("q"), memoryview(self._words).cast("d")
        self._follow_clock(_finite(floats[layout.PROGRESS_AT]), now)
        if self._started_at is None:
            self._started_at = self._local(floats[layout.STARTED_AT], now)
        self.left_at = self._local(floats[layout.LEFT_AT], now) if floats[layout.LEFT_AT] else None
        code = ending.exit_code(self._words)
        self.exit_code = notes.exit_code if code is None else code

        self.moved = bool(ints[layout.MOVED])

        raised = notes.error if notes.error and self.left_at else notes.raised
        activities, locations = [], {(slot, at): place for slot, at, place in notes.locations}
        awaited = _awaited(notes) if notes.awaiting else {}
        names = notes.phases + notes.more_phases
        slots = range(layout.SLOTS, min(_words_used(ints), len(ints)), layout.SLOT_WORDS)
        for slot, context in zip(slots, memoryview(self._contexts).cast("Q"), strict=False):
            if ints[slot]:
                phase, thread, timeout = layout.unpack_slot(ints[slot])
                own, unit, limit_at = layout.unpack_context(context)
                if phase >= len(notes.phases):
                    self._generation = -1
                    raise Damaged("an open phase has no name")
                at, idle = self._local(floats[slot + 1], now), phase == layout.IDLE
                thread = thread if pid == notes.pid or not thread else self._threads.outer(pid, thread)
                advances = max(ints[slot + 2], 0)
                task = self.cells.task_id(slot) if ints[slot] & layout.HAS_TASK_ID else ""
                phase = own if phase == layout.OTHER and layout.MOST_PHASES <= own < len(names) else phase
                # The phases that found no room for a name have nothing in common, so they learn no deadline.
                nameless = phase == layout.OTHER and bool(notes.more_phases)
                name, patient = names[phase], nameless or phase in notes.patient
                why, place = notes.holdups.get(name, ("", ""))
                why = why and Ours(printable(why, REASON_LENGTH))  # An adapter's words, and names of phases.
                wait, place = awaited.get(slot) or (None, locations.get((slot, floats[slot + 1]), place))
                place = printable(place, layout.PLACE_BYTES)
                long = is_long(name) and not (raised and name == ending.TEARDOWN)
                task_name = names[unit] if 0 < unit < len(names) else ""
                facts = (
                    advances,
                    task,
                    patient,
                    place,
                    long,
                    why,
                    wait,
                    phase in notes.open_ended,
                    task_name,
                )
                activities.append(
                    Activity(name, at, timeout, idle, thread, *facts, limit_at and limit_at + self._offset)
                )
        totals = zip(notes.phases, ints[layout.TOTALS :: 2], floats[layout.TOTALS + 1 :: 2], strict=False)
        step, beats, backlog = ints[layout.STEP], ints[layout.BEATS], ints[layout.BACKLOG]
        waits, exchanged_at = read_waits(self.cells.section) if self.cells.section else (None, 0.0)
        nonfinite, saved = notes.nonfinite, notes.checkpoint
        # The time of an excused phase lies ahead, and so reads as `now`.
        moved_at = max((activity.progress_at for activity in activities), default=-math.inf)
        self.holds_until, loss = now + _EXCUSE_RENEWED if moved_at == now else math.inf, ""
        if notes.loss and now < (until := self._local(notes.loss[0], now) + _LOSS_SHOWN):
            self.holds_until, loss = min(self.holds_until, until), printable(notes.loss[1], REASON_LENGTH)
        return Observation(
            incarnation=self._incarnation,
            name=notes.name,
            group=notes.group,
            role=Role.CHILD if notes.child or self.adopted else Role.WORKER,
            started_at=self._started_at,
            pid=pid,
            rank=notes.rank,
            world_size=notes.world_size,
            local_world_size=notes.local_world_size,
            lockstep=notes.lockstep,
            coverage=Coverage.ADAPTER
            if IN_FORCE in self.cells.attributes and not notes.calls
            else Coverage.CALLS,
            answers_to=_answers_to(notes, activities) if notes.answers_to else (),
            raised=raised,
            lost_peer=bool(raised) and notes.lost_peer,
            failure=notes.failure,
            fault=notes.fault or loss,
            rests=notes.rests,
            expects_progress=not notes.life_only,
            expected_since=self._local(notes.starting_since, now) if notes.starting_since else None,
            outcomes=self._outcomes(ints, names),
            progress_at=max(self._local(self._progress, now), moved_at) if self._progress else None,
            step=(beats or None) if step == layout.NO_STEP else step,
            passes=max(ints[layout.PASSES], 0),
            position=_position(ints),
            activities=tuple(activities),
            phases={name: PhaseTotals(done, _finite(seconds)) for name, done, seconds in totals if done > 0},
            backlog=backlog,
            backlog_since=self._local(floats[layout.BACKLOG_SINCE], now) if backlog else 0.0,
            compute_seconds=_finite(floats[layout.COMPUTE_SECONDS]),
            wait_seconds=_finite(floats[layout.WAIT_SECONDS]),
            waits=waits,
            exchanged_at=self._local(exchanged_at, now) if exchanged_at else None,
            numbers=dict(zip(notes.numbers, floats[layout.NUMBERS :], strict=False)),
            nonfinite=nonfinite
            and Nonfinite(nonfinite[0], nonfinite[1], _NONFINITE.get(nonfinite[2], math.nan)),
            checkpoint=saved and Checkpoint(self._local(saved[0], now), saved[1], saved[2]),
            attributes=self.cells.attributes,
        )

    def timeouts(self, now: float) -> dict[int, Timeout]:
        """By the pid of the child, in its own namespace."""
        notes = self.notes
        return (
            {
                pid: Timeout(framework, seconds, min(at + self._offset, now), notes.group)
                for pid, framework, seconds, at in notes.timed_out
            }
            if notes
            else {}
        )

    def follow(self, descriptor: int) -> None:
        """Go on in the copy to which the writer has moved."""
        self._descriptor, self.cells = descriptor, RecordCells(descriptor)
        self._generation, self._words, self.moved = -1, b"", False

    def _outcomes(self, ints: memoryview, names: list[str]) -> Outcomes | None:
        rows, step = (
            memoryview(self.cells.words(layout.WORK, layout.WORK_WORDS * len(names))),
            layout.WORK_WORDS,
        )
        counts = zip(
            names, rows.cast("q")[::step], rows.cast("q")[1::step], rows.cast("d")[2::step], strict=True
        )
        by_name = {
            name: Work(max(completed, 0), max(failed, 0), _finite(seconds))
            for name, completed, failed, seconds in counts
            if completed or failed
        }
        completed, failed = max(ints[layout.WORK_COMPLETED], 0), max(ints[layout.WORK_FAILED], 0)
        name, error = self.cells.last_failure
        return Outcomes(completed, failed, error, name, by_name) if completed or failed or by_name else None

    def ask_to_stop(self) -> None:
        os.pwrite(self._descriptor, struct.pack("q", layout.MAGIC_VALUE), 8 * layout.STOP)

    def _load_notes(self) -> None:
        try:
            notes = msgspec.json.decode(layout.read_notes(self._descriptor) or b"", type=Notes)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Damaged("its notes cannot be read") from None
        notes.name, notes.group = printable(notes.name, NAME_LENGTH), printable(notes.group, NAME_LENGTH)
        notes.failure, notes.error = (printable(text, REASON_LENGTH) for text in (notes.failure, notes.error))
        notes.raised = printable(notes.raised, REASON_LENGTH)
        notes.fault, notes.error_at = (
            printable(notes.fault, REASON_LENGTH),
            printable(notes.error_at, NAME_LENGTH),
        )
        notes.phases = [printable(name, layout.LABEL_BYTES) for name in notes.phases]
        notes.answers_to = _keys(notes.answers_to)
        notes.more_phases = [printable(name, layout.LABEL_BYTES) for name in notes.more_phases]
        notes.numbers = [printable(name, layout.LABEL_BYTES) for name in notes.numbers]
        if self.notes is None and notes.clock != self._own_clock:
            self._same_clock = False
            self._offset = notes.epoch - (time.time() - time.monotonic())
        self.notes = notes

    def _follow_clock(self, progress: float, now: float) -> None:
        """New progress was made since the last look. If its time disagrees, the writer has another clock."""
        if progress != self._progress:
            earliest = self._read_at - _CLOCK_SLACK if self._read_at else -math.inf
            if not earliest <= progress + self._offset <= now + _CLOCK_SLACK:
                self._offset = (
                    0.0 if self._same_clock and earliest <= progress <= now + _CLOCK_SLACK else now - progress
                )
        self._progress, self._read_at = progress, now

    def adopt(self) -> None:
        self.adopted, self._words = True, b""

    def unchanged_at(self, now: float) -> None:
        self._read_at = now

    def _local(self, at: float, now: float) -> float:
        return min(_finite(at) + self._offset, now)


_NONFINITE = {"inf": math.inf, "-inf": -math.inf}


def _keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(printable(key, layout.LABEL_BYTES) for key in keys)


def _awaited(notes: Notes) -> dict[int, tuple[Awaited, str]]:
    """By slot: what that phase waits for, and at which line."""
    found: dict[int, tuple[Awaited, str]] = {}
    for slots, keys, what, line, certain, timed, vital in notes.awaiting:
        words = printable(what, layout.PLACE_BYTES) or "another worker"
        found |= dict.fromkeys(slots, (Awaited(_keys(keys), words, certain, timed, vital), line))
    return found


def _answers_to(notes: Notes, activities: list[Activity]) -> tuple[str, ...]:
    """Its own keys, and the ids of the tasks that have stood longest."""
    tasks = (one.task for one in sorted(activities, key=lambda one: one.progress_at) if one.task)
    return (*notes.answers_to, *tasks)[: awaiting.MOST_KEYS]


def _check_head(words: bytes) -> memoryview:
    if len(words) < _FIRST_READ or (len(words) - _FIRST_READ) % (8 * layout.SLOT_WORDS):
        raise Damaged("it is cut short")
    ints = memoryview(words).cast("q")
    if ints[layout.MAGIC] != layout.MAGIC_VALUE:
        raise Damaged("it does not begin as a record does")
    if ints[layout.VERSION] != layout.VERSION_VALUE:
        raise Damaged(f"it has version {ints[layout.VERSION]}, which takes a newer agent")
    counts = (ints[word] for word in _COUNTS)
    if not 0 <= ints[layout.SLOTS_USED] <= layout.MOST_SLOTS or min(counts) < 0:
        raise Damaged("a count is out of range")
    return ints


def _words_used(ints: memoryview) -> int:
    return layout.SLOTS + layout.SLOT_WORDS * ints[layout.SLOTS_USED]


def _finite(seconds: float) -> float:
    if not 0 <= seconds < 1e15:
        raise Damaged("a time is out of range")
    return seconds


def _position(ints: memoryview) -> Position:
    return Position(
        beats=ints[layout.BEATS],
        marks=ints[layout.MARKS],
        marks_in_step=max(ints[layout.MARKS] - ints[layout.MARKS_AT_STEP], 0),
        marks_per_step=max(ints[layout.MARKS_PER_STEP], -1),
    )
