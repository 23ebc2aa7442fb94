"""Reads the Python stacks of followed processes when they can tell something, and remembers the places.

A reading costs a hundred times as much as a look. So a stack is read once for each long parking that the kernel
cannot explain, and again and again only while a verdict may depend on it.
"""

import contextlib
import math
import time
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from heartbeat.agent.outside.event_loops import AMONG_TASKS
from heartbeat.agent.outside.followed import RUNNING, FollowedProcess, FollowedThread
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.python import places
from heartbeat.agent.outside.python.circling import Circlings
from heartbeat.agent.outside.python.tasks import FollowedTasks
from heartbeat.agent.outside.snapshot import DELEGATING, Call, Loop, Place, Spot
from heartbeat.agent.outside.source.lines import Line, SourceLines
from heartbeat.agent.outside.waits import LONGEST_PAUSE, NAP
from heartbeat.agent.stacks.location import without_generated_code
from heartbeat.agent.stacks.peer_waits import peer_wait
from heartbeat.agent.stacks.py_spy import (
    NoInterpreter,
    NotPython,
    Unreadable,
    Variables,
    dump,
    dump_with_variables,
)
from heartbeat.core.model.stacks import Frame, Process, Thread

_SECONDS = 5.0
_STARTS_WITHIN = 1.0
_LONGEST_RETRY = 60.0
_MOST_WITH_VARIABLES = 64  # With more threads than this, reading their variables costs too much.
_MOST_PLACES = 256
_STRAY_FAULTS = 64
_CHATTER = 500  # Bytes a second over sockets. A job that stands still may still send keep-alives.
_POLLING = (*DELEGATING, Spot.FILE_LOCK, Spot.PEERS, Spot.PATTERN, Spot.SUBTASKS, Spot.REPLY, Spot.GET)


class PythonStacks:
    """What has been read of the stacks of one process."""

    def __init__(self, process: FollowedProcess, lines: SourceLines) -> None:
        self.process, self._lines = process, lines
        self.read_at = -math.inf
        self.agreeing = 0  # How many readings in a row have found every thread where it was.
        self.owed = 0  # How many more readings are asked for.
        self.problem = ""  # Why its stacks cannot be read.
        self.threads: list[Thread] = []  # The stacks as they were last read.
        self.tasks = FollowedTasks(process)
        self.circlings = Circlings()
        self._wants_variables = False
        self._not_python: str | None = None  # Its program, if py-spy has found that to be no Python.
        self._retry_at, self._failures = -math.inf, 0
        self.left_python_at: float | None = None  # Since when it has had no interpreter.
        self._came_back: dict[tuple[str, Spot], float] = {}
        self._parkings: dict[int, tuple[Place, float]] = {}  # By thread: where it is parked, and since when.

    @property
    def python(self) -> bool:
        return self.process.program != self._not_python and self.process.runs_python

    def readable(self, now: float) -> bool:
        return self.python and self.process.traceable and now >= self._retry_at

    def unexplained_since(self) -> float:
        """The start of the longest parking that only a stack can explain. Infinite if there is none."""
        threads = self.process.threads.values()
        unread = (t for t in threads if t.settled and not t.foreign and t.place_at < t.ran_at)
        return min((t.ran_at for t in unread if not _is_plain(t) and not _is_chore(t)), default=math.inf)

    def has_run(self) -> bool:
        """Whether a thread that runs the program's Python code has been scheduled since the last reading."""
        threads = self.process.threads.values()
        return any(t.ran_at > t.place_at and not t.foreign and not _is_chore(t) for t in threads)

    def roams(self) -> bool:
        threads = self.process.threads.values()
        return any(len(t.traces) > 1 and not t.parked and places.roams(t.traces) for t in threads)

    def may_go_round(self) -> bool:
        """Whether a thread of its own code spins, or sleeps and wakes. Only stacks show if that gets anywhere."""
        threads = (t for t in self.process.threads.values() if t.ran_at > t.place_at)
        return any(_spins_or_naps(thread) for thread in threads if not (thread.foreign or _is_chore(thread)))

    def may_be_awaited(self) -> bool:
        """Whether it holds a file lock, or has a thread that is blocked in a write."""
        calls = (thread.call for thread in self.process.threads.values() if thread.settled and thread.call)
        return bool(self.process.file_locks) or any(call.verb == "writing to" for call in calls)

    def polls(self, now: float) -> bool:
        """Whether a thread was last seen to wait in a manner that keeps waking it."""
        woken = [thread for thread in self.process.threads.values() if thread.ran_at > thread.place_at]
        tasks = (task.place for thread in woken for task in self.tasks.of(thread, now) if task.place.location)
        found = [thread.place for thread in woken if thread.place and not thread.place.chore]
        loops = (self.circlings.loop_of(thread.id) for thread in woken)
        # A loop that only waits for the order to stop matters only to a thread that waits for it to end.
        is_joined = any(thread.place and thread.place.joins for thread in self.process.threads.values())
        return (
            any(map(_may_be_forsaken, tasks))
            or any(place.spot in _POLLING or place.stopping for place in found)
            or any(one and (is_joined or _may_be_in_vain(one)) and not self._is_emptied(one) for one in loops)
        )

    def read(self, worker: str, focus: Collection[int], now: float) -> None:
        """`focus` are the threads that owe progress, the likeliest to be stuck first."""
        process = self.process
        self.read_at, self.owed = now, max(self.owed - 1, 0)
        stuck = next((id for id in focus if id in process.threads), process.pid)
        known: dict[tuple[object, ...], Place] = {}  # The threads of a pool are all at one place.
        call = ""

        def line(frame: Frame, callee: str = "") -> Line:
            return self._lines.line(process.pid, worker, frame, callee)

        def place_of(stack: Thread) -> Place:
            key = stack.frames, stack.holds_gil, call if stack.id == stuck else ""
            if key not in known:
                known[key] = places.place_of(stack, line, key[2])
            return known[key]

        try:
            found, variables = self._dump(with_variables=self._wants_variables)
        except Unreadable as problem:
            self._note_failure(problem, now)
            return
        wanted = len(found) <= _MOST_WITH_VARIABLES and any(map(_needs_variables, map(place_of, found)))
        if wanted and not self._wants_variables:
            with contextlib.suppress(Unreadable):
                found, variables = self._dump(with_variables=True)
        self._wants_variables = wanted
        self.problem, self.threads, self._failures, self.left_python_at = "", found, 0, None
        call = peer_wait(found, stuck, lambda _, frame: line(frame).text) if found else ""
        by_id = {thread.id: thread for thread in found if thread.frames}
        agrees = True
        for thread in process.threads.values():
            stack = by_id.get(thread.id)
            is_new = now - min(thread.first_seen, thread.ran_at) < _STARTS_WITHIN
            if stack is None and thread.id != process.pid and is_new:
                continue  # It may not have reached its Python code yet.
            # A thread that Python has started, and whose id py-spy could not tell, is not foreign.
            thread.foreign = stack is None and thread.id != process.pid and 0 not in by_id
            thread.place_at, thread.read_in = now, thread.manner
            before, place = thread.place, place_of(stack) if stack else None
            if before and before.supervises:
                place = before  # It never does anything else, and its stacks are often torn while it spins.
            elif place and place.joins:
                place = replace(place, joined=_joined(thread.id, variables))
            thread.place = place
            thread.may_be_misread = thread.id == process.pid and not (before and before.chore)
            taken = thread.totals.read + process.totals.received
            self.circlings.note(thread.id, place, variables.get(thread.id, ()), taken, now)
            if stack and place:
                thread.flits = bool(before and thread.traces) and _peer_call(before) != _peer_call(place)
                agrees &= self._note(thread, stack, place, before, now) or place.chore
        self.circlings.keep(process.threads)
        self.owed = max(self.owed, self.circlings.seeks_a_cycle())
        self.circlings.note_company(self._company(), read=True, now=now)
        self.agreeing = self.agreeing + 1 if agrees else 0
        self.tasks.read(found, place_of, now)

    def forget_motion(self) -> None:
        """The worker has moved on, so what its stacks were doing says nothing of its next standstill."""
        self.agreeing = 0
        for thread in self.process.threads.values():
            if thread.parked:
                continue
            thread.traces.clear()
            thread.stack = thread.there_since = None
            thread.flits = False

    def learn(self, now: float) -> None:
        """Take note of the waits, the threads and the children that have ended."""
        if self.circlings:
            self.circlings.note_company(self._company(), read=False, now=now)
        for id, (place, since) in list(self._parkings.items()):
            thread = self.process.threads.get(id)
            if thread is None or thread.ran_at != since:
                del self._parkings[id]
                key = place.location, place.spot
                if key in self._came_back or len(self._came_back) < _MOST_PLACES:
                    self._came_back[key] = max(self._came_back.get(key, 0.0), now - since)

    def came_back_after(self, place: Place | None) -> float:
        return self._came_back.get((place.location, place.spot), 0.0) if place else 0.0

    def place(self, thread: FollowedThread, fresh_for: float, now: float) -> Place | None:
        """Where the thread was last found, if it is still likely to be there."""
        place = thread.place
        if place is None or thread.place_at >= thread.ran_at or _is_chore(thread):
            return place
        # A thread that has since parked with no timeout is somewhere else.
        elsewhere = thread.settled and not (
            thread.call and thread.call.timeout is not None and thread.there_since
        )
        valid_for = places.VALID_FOR if place.spot in _POLLING and thread.there_since else fresh_for
        return None if elsewhere or place.chore or now - thread.place_at > valid_for else place

    def _is_emptied(self, loop: Loop) -> bool:
        """Whether it fills a queue that a thread of this process still takes from."""
        aheads = (thread.place.ahead for thread in self.process.threads.values() if thread.place)
        return loop.fills and any(ahead and loop.need and ahead.may_meet(loop.need) for ahead in aheads)

    def _company(self) -> set[object]:
        threads = (t for t in self.process.threads.values() if t.place and t.place.location)
        return {*self.process.children, *((t.id, t.place and t.place.ahead) for t in threads)}

    def _dump(self, *, with_variables: bool) -> tuple[list[Thread], dict[int, Variables]]:
        process = self.process
        named = Process(pid=process.pid, command=process.stat.name)
        problems: list[Unreadable] = []

        def attempt() -> list[tuple[Thread, Variables]]:
            deadline = time.monotonic() + _SECONDS
            if with_variables:
                # Variables can change under the reader, and the stacks are worth having without them.
                with contextlib.suppress(Unreadable):
                    return dump_with_variables(named, deadline - _SECONDS / 2)
            try:
                return [(thread, ()) for thread in dump(named, deadline)]
            except Unreadable as problem:
                problems.append(problem)
                return []

        found = procfs.within(_SECONDS + 1, attempt)
        if found is None or problems:
            raise problems[0] if problems else Unreadable(f"py-spy timed out on process {process.pid}")
        return without_generated_code([thread for thread, _ in found]), {t.id: values for t, values in found}

    def _note_failure(self, problem: Unreadable, now: float) -> None:
        if isinstance(problem, NotPython):
            self._not_python = self.process.program
        self.problem, self.threads, self._failures = str(problem), [], self._failures + 1
        self._retry_at = now + min(0.25 * 2 ** min(self._failures, 10), _LONGEST_RETRY)
        # Any other failure, such as a timeout, says nothing either way.
        if isinstance(problem, NoInterpreter):
            self.left_python_at = self.left_python_at or now

    def _note(
        self, thread: FollowedThread, stack: Thread, place: Place, before: Place | None, now: float
    ) -> bool:
        """Whether the thread is where the last reading found it."""
        thread.traces.append(places.trace_of(stack.frames))
        usage = self.process.rates.usage
        # A thread that waits for others may log that it still does. Whether those get anywhere is seen from them.
        activity = thread.totals.faults, place.spot in DELEGATING or bool(place.need) or thread.totals.writes
        spins = thread.usage.busy and place.holds_gil and not places.roams(thread.traces) and thread.stack
        # A library that polls is caught now in its sleep and now in its request.
        asks = (
            place.spot in (Spot.FILE_LOCK, Spot.SUBTASKS, Spot.REPLY)
            and before is not None
            and (before.spot, before.location) == (place.spot, place.location)
        )
        same = thread.stack == stack.frames or bool(spins) or (asks and thread.stack is not None)
        # The kernel moves pages about now and then, so a rank that only spins in a collective has a few faults too.
        stray = _STRAY_FAULTS if place.spot is Spot.PEERS else 0
        changed = activity[1] != thread.activity[1] or abs(activity[0] - thread.activity[0]) > stray
        moved = changed or bool(usage and usage.sent + usage.received > _CHATTER)
        if not same or (moved and place.spot not in (Spot.FILE_LOCK, Spot.SUBTASKS)):
            thread.there_since = None
        elif thread.there_since is None:
            thread.there_since = (
                thread.stack_at if place.spot in _POLLING and place.spot is not Spot.PEERS else now
            )
        thread.without_gil = 0 if place.holds_gil else thread.without_gil * (thread.stack == stack.frames) + 1
        thread.stack, thread.stack_at, thread.activity = stack.frames, now, activity
        # A turn of a wait for helpers ends by its timeout, which shows nothing about how long they take.
        is_a_turn = place.spot in DELEGATING and thread.call is not None and thread.call.timeout is not None
        if thread.settled and place.location and not is_a_turn:
            self._parkings[thread.id] = place, thread.ran_at
        return same


def _needs_variables(place: Place) -> bool:
    return bool((place.joins and place.location) or (place.loop and not place.loop.need))


def _joined(joiner: int, variables: Mapping[int, Variables]) -> int:
    """The thread that this one waits for in `Thread.join`, or 0. Both have the same `self`, by its address."""

    def self_in(function: str, frames: Variables) -> str:
        inner = (
            values
            for frame, values in frames
            if frame.file.endswith("/threading.py") and frame.function.endswith(function)
        )
        return next((values.get("self", "") for values in inner), "")

    target = self_in("join", variables.get(joiner, ()))
    return next(
        (id for id, frames in variables.items() if target and self_in("_bootstrap", frames) == target), 0
    )


def _may_be_in_vain(loop: Loop) -> bool:
    return (loop.only_waits or loop.fills) and not (loop.need and loop.need.unprompted)


def _may_be_forsaken(task: Place) -> bool:
    """Whether a task's wait is of a kind that can become a stall while its event loop keeps running."""
    need = task.need or (task.loop and task.loop.need)
    depends = need and not (need.unprompted or need.by_callback)
    polls = task.loop and _may_be_in_vain(task.loop)
    return bool(
        task.spot in AMONG_TASKS
        or depends
        or polls
        or task.stopping
        or (task.spot is Spot.REPLY and not task.timed)
    )


def _peer_call(place: Place | None) -> tuple[str, str] | None:
    return (place.call, place.location) if place and place.call else None


def _spins_or_naps(thread: FollowedThread) -> bool:
    call = thread.call
    if call is None:
        # On a crowded host it may get too little of a core to count as busy.
        return (thread.usage.computes or thread.habitual) and not thread.usage.allocates
    return call.call is Call.EVENTS or (call.timeout is not None and call.timeout <= LONGEST_PAUSE)


def _is_chore(thread: FollowedThread) -> bool:
    """Whether it is still in a library's chore. A loader's process, or an import, goes on to the user's own code."""
    if not (thread.place and thread.place.chore) or thread.place.pooled or thread.may_be_misread:
        return False
    between_waits = (
        thread.manner in (None, RUNNING) and not thread.settled and thread.read_in not in (None, RUNNING)
    )
    return between_waits or (thread.manner == thread.read_in and thread.manner not in (None, RUNNING))


def _is_plain(thread: FollowedThread) -> bool:
    """Whether the kernel alone shows that the thread is well."""
    call = thread.call
    if call is None or thread.uninterruptible:
        return call is None
    soon = call.timeout is not None and call.timeout < NAP and call.call in (Call.SLEEP, Call.EVENTS)
    return soon or call.call is Call.SIGNAL or call.verb == "accepting on"
