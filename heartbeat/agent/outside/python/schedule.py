"""Decides whose stacks to read at a look.

Those of a worker that is watched closely are read as often as they can tell something new. All others share an
allowance of CPU time, which goes first to the threads that have been parked longest.
"""

import os
import time
from collections.abc import Collection, Mapping, Sequence

from heartbeat.agent.outside.python.stacks import PythonStacks
from heartbeat.agent.outside.snapshot import DELEGATING
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.stacks.py_spy import PROCESSES

_SHARE = 0.0012  # The allowance, as a share of one core.
_SAVED = 0.6  # So many seconds of it may be saved up, or owed.
_RESERVE = 0.3  # So many are kept back from programs that only might be going round in circles.
# A thread that has been parked for this long is read even if the allowance is spent.
_OVERDUE, _MOST_OVERDUE = 30.0, 480.0
# The seconds between two readings of a process that is watched closely, works, stands still, or polls.
_CLOSELY, _WORKING, _STANDING, _POLLING = 0.4, 2.0, 10.0, 15.0
_SAMPLES, _FEWEST_SAMPLES = 10.0, 120.0  # The same for a young and for an old program that seems well.
_AGREEING = 3  # After so many stacks that agree, readings become rarer.


class StackSchedule:
    def __init__(self, short: bool, shares: int = 1) -> None:
        self._short, self._share = short, _SHARE * shares
        self._saved, self._saved_at = _SAVED, time.monotonic()

    def read(
        self, families: Mapping[Subject, Sequence[PythonStacks]], close: Collection[str], now: float
    ) -> None:
        """`families` has the processes of each worker, its own first. `close` are the incarnations watched closely."""
        self._saved = max(min(self._saved + (now - self._saved_at) * self._share, _SAVED), -_SAVED)
        self._saved_at = now
        # Each wish has since when it has been due, and how much of the allowance must be left to grant it.
        wishes: list[tuple[float, float, Subject, PythonStacks]] = []
        sampled: set[str] = set()  # Groups of ranks. If a job stands still, any one of its ranks shows that.
        for subject, family in families.items():
            for stacks in family:
                stacks.learn(now)
            readable = [stacks for stacks in family if stacks.readable(now)]
            closely = subject.incarnation in close
            watched = readable if self._short else _of_interest(readable, subject) if closely else ()
            for stacks in readable:
                parked_at = stacks.unexplained_since()
                if (closely and parked_at < now) or (stacks in watched and _is_due_closely(stacks, now)):
                    _read(stacks, subject, family, parked_at < now, now)
                elif parked_at < now:
                    least = -2 * _SAVED if _is_overdue(stacks, parked_at, now) else 0.0
                    wishes.append((parked_at, least, subject, stacks))
                elif stacks.owed or (stacks.polls(now) and now - stacks.read_at >= _POLLING):
                    wishes.append((now, 0.0, subject, stacks))
                elif not subject.reports and _is_due_a_sample(stacks, now):
                    wishes.append((now, _RESERVE, subject, stacks))
            if subject.lockstep and readable and not closely and subject.group not in sampled:
                sampled.add(subject.group)
                rest = _WORKING if 0 < readable[0].agreeing <= _AGREEING else _SAMPLES
                if now - readable[0].read_at >= rest and readable[0].has_run():
                    wishes.append((now, 0.0, subject, readable[0]))
        for since, least, subject, stacks in sorted(wishes, key=lambda wish: (*wish[:2], wish[3].read_at)):
            if self._saved > least and stacks.read_at < now:
                began, used = time.monotonic(), _cpu_time()
                _read(stacks, subject, families[subject], since < now, now)
                # The CPU time includes our other threads and any children that we reap, so cap it by the clock.
                self._saved -= min(_cpu_time() - used, time.monotonic() - began)


def _cpu_time() -> float:
    return time.process_time() + sum(os.times()[2:4])


def _read(
    stacks: PythonStacks, subject: Subject, family: Sequence[PythonStacks], parked: bool, now: float
) -> None:
    stacks.read(subject.incarnation, subject.threads, now)
    # What waits for a parked thread may be polling, and it takes two stacks to see that.
    for other in family if parked and stacks.may_be_awaited() else ():
        other.owed = 2 if other.has_run() else 0


def _of_interest(readable: Sequence[PythonStacks], subject: Subject) -> Sequence[PythonStacks]:
    """Of a worker that is watched closely: its first Python process, and the others if that waits for them."""
    places = (thread.place for stacks in readable[:1] for thread in stacks.process.threads.values())
    delegates = any(place and not place.chore and place.spot in DELEGATING for place in places)
    wrapped = bool(readable) and readable[0].process.pid != subject.pid
    serves = not (subject.counted or subject.lockstep)  # Any of a server's processes may be the one.
    return readable[: PROCESSES if delegates or wrapped or serves else 1]


def _is_due_closely(stacks: PythonStacks, now: float) -> bool:
    if stacks.roams():
        rest = 0.0 if stacks.agreeing else _WORKING  # A stack that stops changing may be the start of a hang.
    else:
        rest = min(_CLOSELY * 2 ** min(max(stacks.agreeing - _AGREEING, 0), 8), _STANDING)
    return now - stacks.read_at >= rest and stacks.has_run()


def _is_overdue(stacks: PythonStacks, parked_at: float, now: float) -> bool:
    """In a large pool some thread has always just parked. Each reading that finds it as before earns a longer rest."""
    main = stacks.process.threads.get(stacks.process.pid)
    rest = min(_OVERDUE * 2 ** min(stacks.agreeing, 8), _MOST_OVERDUE)
    return now - parked_at >= _OVERDUE and (
        now - stacks.read_at >= rest or bool(main and main.ran_at == parked_at)
    )


def _is_due_a_sample(stacks: PythonStacks, now: float) -> bool:
    """The longer that a program has run well, the less often its stacks are sampled."""
    rest = min(max((now - stacks.process.born_at) / 10, _SAMPLES), _FEWEST_SAMPLES)
    return now - max(stacks.read_at, stacks.process.born_at) >= rest and stacks.may_go_round()
