"""Follows the threads of one process that go round a waiting loop, and times how long nothing has come of it.

Stacks alone cannot tell one endless wait from many short ones at the same line, nor a loop that spins from one that
computes. The values of the thread's local variables can: while it gets anywhere, some of them take new values. Only
hashes of those values are kept.
"""

import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile

from heartbeat.agent.outside.python.places import VALID_FOR
from heartbeat.agent.outside.snapshot import Circling, Loop, Place
from heartbeat.agent.stacks.location import is_users
from heartbeat.agent.stacks.py_spy import Variables

_AFTER_PROGRESS = 20.0  # A loop that has been seen to get somewhere is not suspected again so soon.
_LONG_POLL = 10.0
_MOST_STATES = 64
_SEARCHED_STATES = 12  # So many stacks are read in quick succession, in search of a state that comes back.
_ADDRESS = re.compile(r"0x[0-9a-f]+")
# py-spy shows such a value in full. Of a list, a long text or any other object it shows too little to compare.
_WHOLE_VALUE = re.compile(r"""-?[0-9][0-9.e+-]*|True|False|None|NaN|-?inf|".{0,100}"|<bytes at \w+>""")
_UNDER_WAY = re.compile(r"running|pending|progress|queued|waiting|processing|start(?:ed|ing)|creating", re.I)
_GONE_WRONG = re.compile(
    r"""(?:fail|error|abort|cancel|lost|dead|crash|kill|reject|unknown)\w*"(?!:)""", re.I
)


@dataclass
class _Run:
    """One thread's stay in one loop."""

    loop: Loop
    location: str
    context: Hashable  # Which call of the loop this is: the lines and the variables of its callers.
    began: float
    since: float  # When its own variables last changed.
    shown_from: float
    seen_at: float = 0.0
    is_told_to_wait: bool = False
    missed: bool = False  # The last stack did not find it in the loop's pause.
    # A hash of its own variables in each of the latest stacks.
    states: list[int] = field(default_factory=list)
    cycles: bool = False

    def note(self, variables: Mapping[str, str], now: float) -> None:
        # The loop makes new objects in every round, so their addresses mean nothing.
        values = (
            _ADDRESS.sub("", value) for name, value in variables.items() if name not in self.loop.counters
        )
        state = hash(tuple(values))
        if self.states and state != self.states[-1]:
            self.since, self.shown_from = now, now + _AFTER_PROGRESS
            # A loop that spins depends on nothing but its variables, so if an earlier state comes back it will never
            # end. That does not hold if an outer loop begins it again and again.
            self.cycles |= self.loop.spins and not self.loop.in_a_loop and state in self.states
        self.states = [*self.states[-_MOST_STATES:], state]
        self.seen_at, self.missed = now, False
        self.is_told_to_wait = _is_told_to_wait(self.loop, variables)


class Circlings:
    def __init__(self) -> None:
        self._runs: dict[int, _Run] = {}  # By thread.
        self._ended: set[str] = set()  # The places at which a long poll has been seen to end.
        self._company: Collection[Hashable] = ()
        self._steady_company: Collection[Hashable] = ()

    def __bool__(self) -> bool:
        return bool(self._runs)

    def loop_of(self, thread: int) -> Loop | None:
        return self._runs[thread].loop if thread in self._runs else None

    def seeks_a_cycle(self) -> bool:
        runs = (run for run in self._runs.values() if run.loop.spins and run.loop.carried)
        return any(
            len(run.states) < _SEARCHED_STATES and not (run.cycles or run.loop.in_a_loop) for run in runs
        )

    def of(self, thread: int, now: float) -> Circling | None:
        run = self._runs.get(thread)
        if run is None or run.is_told_to_wait or run.location in self._ended or now - run.seen_at > VALID_FOR:
            return None
        if run.cycles:
            return Circling(run.loop, run.location, run.began)
        # Any computation looks like a spin in a single stack.
        if now < run.shown_from or (run.loop.spins and len(run.states) < 2):
            return None
        return Circling(run.loop, run.location, run.since)

    def note(
        self, thread: int, place: Place | None, frames: Variables, bytes_read: float, now: float
    ) -> None:
        """After each stack. `frames` is empty if its variables were not read."""
        run, loop = self._runs.pop(thread, None), place.loop if place else None
        if not (place and loop and (loop.in_pause or loop.spins)):
            if run and not (run.missed or run.loop.spins):  # A poll is now and then caught in its request.
                run.missed, self._runs[thread] = True, run
            else:
                self._note_end(run)
            return
        # What a loop with a need waits for is judged by those who could supply it, and not by its variables.
        frames = [] if loop.need else list(dropwhile(lambda frame: not is_users(frame[0]), frames))
        own = frames[0][1] if frames else {}
        if not (loop.need or (frames and all(_WHOLE_VALUE.fullmatch(own.get(v, "")) for v in loop.carried))):
            return
        callers = hash(tuple((frame, *variables.values()) for frame, variables in frames[1:]))
        context = place.location.partition(":")[0], loop.line, callers, bytes_read * loop.gathers
        if run is None or run.context != context:
            self._note_end(run)
            run = _Run(loop, place.location, context, now, now, now + _AFTER_PROGRESS * (run is not None))
        run.note(own, now)
        self._runs[thread] = run

    def note_company(self, company: Collection[Hashable], *, read: bool, now: float) -> None:
        """`company` stands for the other threads and the children. `read`: their stacks have just been read.

        One that has left may have done what a loop waits for, and the loop needs a round to notice. So all loops are
        timed anew. A command that a loop starts in each round does not count, since it is not there for long.
        """
        if any(member not in company for member in self._steady_company):
            self._steady_company = ()
            for run in self._runs.values():
                run.since = now
        if read:
            self._steady_company = [member for member in company if member in self._company]
            self._company = company

    def _note_end(self, run: _Run | None) -> None:
        """A poll that has lasted and then ended is how this program waits for work."""
        if run and not (run.loop.need or run.loop.spins) and run.seen_at - run.began >= _LONG_POLL:
            self._ended.add(run.location)

    def keep(self, threads: Collection[int]) -> None:
        self._runs = {thread: run for thread, run in self._runs.items() if thread in threads}


def _is_told_to_wait(loop: Loop, variables: Mapping[str, str]) -> bool:
    """Whether it asks for the status of some job, which may well be at work. Only a bad answer shows that it is not."""
    answers = " ".join(variables.values())
    return (
        not loop.retries
        and bool(loop.asks_for_status or _UNDER_WAY.search(answers))
        and not _GONE_WRONG.search(answers)
    )
