"""Looks at an agent's workers from a thread of its own, and decides how often.

The agent's loop and that thread share only attributes that are replaced whole, so neither waits for the other.

Most of the time nothing is wrong, and the looks are spaced so that they take a small, fixed share of a core however
many threads there are. A worker on whose stance a verdict depends is watched closely: more often, and with stacks.
"""

import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from heartbeat.agent.outside.descendants import Descendants
from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.python.schedule import StackSchedule
from heartbeat.agent.outside.python.stacks import PythonStacks
from heartbeat.agent.outside.reader import Family, Reader
from heartbeat.agent.outside.reasoning import sightings
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.outside.worker import SHORT, Patience
from heartbeat.agent.stacks.location import locate
from heartbeat.agent.stacks.py_spy import PROCESSES, denied
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.stance import Sighting
from heartbeat.core.model.waits import EXIT
from heartbeat.core.text import private
from heartbeat.system.tasks import keep_thread

# The least time between two looks: normally, at a worker whose counts advance, at one that is watched closely, and
# in a short watch.
_CALM_EVERY, _MOVING_EVERY, _CLOSE_EVERY, _SHORT_EVERY = 2.0, 5.0, 0.5, 0.25
# The looks are spaced so that they take no more of a core than this.
_CALM_SHARE, _CLOSE_SHARE = (
    0.002,
    0.05,
)
_LONGEST_REST = 30.0
_CLOSE_FOR = 30.0  # After that, a worker that still stands is unlikely to move in the next half second.
_SETTLE = 4.0  # A thread that is parked for less is between two pieces of work.
_DIES_WITHIN = 3.0  # Giving back much memory takes a killed process a moment.
_SIGN_HOLDS = 2.5  # A sign of work is kept for so long, since a look can fall between two bursts.
_HOLDS_FOR = 3 * _LONGEST_REST  # Older sightings are dropped, since the view's own thread must have hung.
_NO_PROC = "this system has no /proc of ours to read, so only life and exit are seen; run it on Linux"


class OutsideView:
    """`short` is for a watch of a few seconds: it looks closely at everything, and has less patience.

    An agent that stands in for many sidecars may spend the CPU of so many `shares` while all is calm. If it must
    leave other processes alone, `within` gives the only ones that it may read beside the workers' own.
    """

    def __init__(
        self,
        *,
        short: bool = False,
        patience: Patience | None = None,
        shares: int = 1,
        within: Callable[[], Collection[int]] | None = None,
    ) -> None:
        self.sightings: Mapping[str, Sighting] = {}  # By incarnation.
        self.descendants = Descendants(short)
        self.looks = 0
        self._short, self._patience = short, patience or (SHORT if short else Patience())
        self._reader = Reader(0.0 if short else _SETTLE, within)
        self._subjects: Sequence[Subject] = ()
        self._sighted: Mapping[str, tuple[Subject, Sighting]] = {}
        self._sighted_at = math.inf
        self._wake: Callable[[], None] = lambda: None
        self._hurried, self._closed = threading.Event(), threading.Event()
        self.can_see = sys.platform == "linux" and procfs.link("/proc/self") == str(os.getpid())
        self._close_since: dict[str, float] = {}
        self._signs: dict[tuple[str, int], tuple[str, float]] = {}
        self._calm_at = self._close_at = -math.inf
        self._schedule = StackSchedule(short, shares)
        self._calm_share = _CALM_SHARE * shares

    # For the agent's loop.

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = self.descendants.wake = wake
        if self.can_see:
            keep_thread(self._run, "heartbeat-outside")

    def close(self) -> None:
        self._closed.set()
        self._hurried.set()
        self.descendants.close()

    def show(self, subjects: Sequence[Subject], listed_pids: frozenset[int] = frozenset()) -> None:
        """After each poll, give it every living worker that has a process, and the pids of the ended ones too."""
        self.descendants.listed_pids = listed_pids
        before, self._subjects = self._subjects, subjects
        if _worth_a_look(subjects) - _worth_a_look(before):
            self._hurried.set()

    def update(self, now: float, lines: Mapping[str, str]) -> Mapping[str, Sighting]:
        """Bring `sightings` up to date. What was read in one standstill of a worker does not hold for its next.

        `lines` are those of the stacks that were captured of stuck workers, for where the view has none.
        """
        sighted = self._sighted if now - self._sighted_at < _HOLDS_FOR else {}
        self.sightings = current = {}
        for subject in self._subjects:
            then, sighting = sighted.get(subject.incarnation) or (subject, None)
            # A launcher's last sighting may include processes that have since been listed as ranks. Their
            # trouble is not its own, so that sighting is dropped.
            speaks_for_ranks = subject.incarnation in self.descendants.launchers and not (
                then.launcher or then.lockstep
            )
            if not self.can_see:
                sighting = Sighting(what=_NO_PROC, blind=_NO_PROC)
            elif sighting and (
                speaks_for_ranks or (then.stood_at, then.moving) != (subject.stood_at, subject.moving)
            ):
                sighting = _resources_of(sighting, subject)
            if sighting or subject.lockstep:
                current[subject.incarnation] = sighting or Sighting(pending=True)
        for incarnation, line in lines.items():
            sighting = current.get(incarnation) or Sighting()
            current[incarnation] = replace(sighting, location=sighting.location or line)
        return current

    # In the thread.

    def _run(self) -> None:
        while not self._closed.is_set():
            self._hurried.clear()
            try:
                due_at = self.look(time.monotonic())
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):  # The agent tells of that itself.
                    raise
                self._sighted, due_at = {}, time.monotonic() + _CALM_EVERY
            if self._hurried.wait(due_at - time.monotonic()):
                self._closed.wait(max(self._close_at - time.monotonic(), 0.05))

    def look(self, now: float) -> float:
        """One round. Returns when the next is due."""
        began, subjects = time.thread_time(), self._subjects
        close = self._closely_watched(subjects, now)
        calm_round = now >= self._calm_at
        due = [s for s in subjects if self._is_due(s, close, calm_round, now)]
        self._reader.follow(subjects, {subject.incarnation for subject in due}, now)
        self.descendants.review(self._reader, subjects, due, now)
        examined = [subject for subject in due if not subject.moving]
        self._reader.examine(examined, now)
        began -= time.thread_time()  # Stacks have a budget of their own.
        self._schedule.read(
            {subject: self._stacks_of(subject.incarnation) for subject in examined}, close, now
        )
        began += time.thread_time()
        self._conclude(subjects, due, close, now)
        self.looks += 1

        cost, ended = time.thread_time() - began, time.monotonic()
        if self._short:
            self._calm_at = self._close_at = ended + _SHORT_EVERY
            return self._calm_at
        if calm_round:
            self._calm_at = ended + min(max(_CALM_EVERY, cost / self._calm_share), _LONGEST_REST)
        fresh = any(now - since < _CLOSE_FOR for since in self._close_since.values())
        rest = max(_CLOSE_EVERY, cost / _CLOSE_SHARE) if fresh else max(_CALM_EVERY, 5 * cost / _CLOSE_SHARE)
        self._close_at = ended + min(rest, _LONGEST_REST) * bool(close)
        if any(subject.incarnation not in self._sighted for subject in subjects):
            return ended + _CLOSE_EVERY  # It takes two looks to see anything.
        return min(self._calm_at, self._close_at) if close else self._calm_at

    def _is_due(self, subject: Subject, close: set[str], calm_round: bool, now: float) -> bool:
        if self._short or subject.incarnation in close or subject.incarnation not in self._sighted:
            return True
        rest = _MOVING_EVERY if subject.moving else 0.0
        _, last = self._sighted[subject.incarnation]
        return calm_round and now - last.seen_at >= rest

    def _closely_watched(self, subjects: Sequence[Subject], now: float) -> set[str]:
        """The workers that their own counts put in doubt, that leave work waiting, or whose job may stand still."""
        stood: set[str] = set()
        close = {subject.incarnation for subject in subjects if subject.urgent or self._short}
        for subject in subjects:
            _, seen = self._sighted.get(subject.incarnation) or (subject, Sighting())
            if subject.moving or subject.counted:
                continue
            family = self._reader.families.get(subject.incarnation)
            backlog = family.backlog if family and not subject.lockstep else None
            if backlog and backlog.standstill is Standstill.BACKLOG and now - backlog.since >= _CALM_EVERY:
                close.add(subject.incarnation)
            if subject.lockstep and seen.since is not None and seen.seen_at - seen.since >= _SETTLE:
                stood.add(subject.group)
        close |= {s.incarnation for s in subjects if s.lockstep and s.group in stood and not s.moving}
        # When a close watch ends, a rank or a worker that reports has moved on, and its old stacks would mislead.
        # Any other worker keeps them, since only they can tell whether it has moved.
        moved_on = {s.incarnation for s in subjects if s.reports or s.lockstep}
        for incarnation in (self._close_since.keys() - close) & moved_on:
            for stacks in self._stacks_of(incarnation):
                stacks.forget_motion()
        self._close_since = {incarnation: self._close_since.get(incarnation, now) for incarnation in close}
        return close

    def _stacks_of(self, incarnation: str) -> list[PythonStacks]:
        members = (self._reader.families.get(incarnation) or Family()).members
        return [self._reader.stacks[pid] for pid, one in members.items() if not one.stat.ended]

    def _conclude(
        self, subjects: Sequence[Subject], due: Sequence[Subject], close: set[str], now: float
    ) -> None:
        """Reason about what was read, and publish the sightings for the agent's loop."""
        families = self._reader.families
        # The first look only notes the counts that the second compares.
        ready = [
            s
            for s in due
            if all(one.first_seen < now for one in list(families[s.incarnation].members.values())[:1])
        ]
        standing = [subject for subject in subjects if families[subject.incarnation].examined]
        found = sightings(self._reader.snapshot(close, now), standing, self._patience) if standing else {}
        before = self._sighted
        sighted = {s.incarnation: before[s.incarnation] for s in subjects if s.incarnation in before}
        for subject in ready:
            sighting = found.get(subject.incarnation) or Sighting(pending=subject.lockstep and subject.moving)
            sighted[subject.incarnation] = subject, self._complete(sighting, subject, now)
        self._signs = {key: sign for key, sign in self._signs.items() if now - sign[1] <= _SIGN_HOLDS}
        self._sighted, self._sighted_at = sighted, now
        if [_gist(one) for one in sighted.values()] != [_gist(one) for one in before.values()]:
            self._wake()

    def _complete(self, sighting: Sighting, subject: Subject, now: float) -> Sighting:
        """Add what is remembered from earlier looks, what could not be read, and the worker's use of resources."""
        every = self._stacks_of(subject.incarnation)
        processes = [stacks.process for stacks in every]
        self._signs |= {(subject.incarnation, thread): (sign, now) for thread, sign in sighting.work.items()}
        recent = ((thread, self._signs.get((subject.incarnation, thread))) for thread in subject.threads)
        blind = next((denied(one.pid) for one in processes[:1] if not one.traceable), "")
        problem = next(filter(None, (stacks.problem for stacks in every if stacks.python)), "")
        if sighting.call == EXIT:
            problem = ""  # A rank whose Python has ended has no stacks, and that is all there is to see.
        first = next((stacks for stacks in every if stacks.python), None)
        if subject.counted and subject.lockstep and first:
            # A thread that runs needs two stacks, since one may have caught it between two calls.
            lead = first.process.threads.get(next(iter(subject.threads), 0)) or first.process.threads.get(
                first.process.pid
            )
            unread = bool(lead and len(lead.traces) < (1 if lead.parked else 2)) and not (blind or problem)
            threads = [thread for stacks in every[:PROCESSES] for thread in stacks.threads]
            location = sighting.location or locate(threads, first.process.pid, lead.id if lead else 0)
            sighting = Sighting(pending=True) if unread else replace(sighting, location=location)
        # A worker that stands still after the death of its child is taken to be waiting for that child.
        if sighting.doing is Doing.STILL and sighting.standstill is not Standstill.DEADLOCK:
            lost = self.descendants.lost.get(subject.incarnation, ())
            sighting = replace(sighting, holders=sighting.holders or lost)
        # A start that is worked out from an age differs a little at each look. Keeping the old one saves a report.
        since, (_, last) = sighting.since, self._sighted.get(subject.incarnation) or (subject, Sighting())
        if since is not None and last.since is not None and abs(since - last.since) < _CLOSE_EVERY:
            since = last.since
        return replace(
            sighting,
            since=since,
            seen_at=now,
            work={thread: sign[0] for thread, sign in recent if sign and now - sign[1] <= _SIGN_HOLDS},
            killed=self._survives_sigkill(subject, processes, now),
            blind=blind or (problem and private(problem)),
            memory_bytes=sum(one.stat.memory for one in processes),
            open_files=sum(procfs.count_descriptors(one.pid) for one in processes),
        )

    def _survives_sigkill(self, subject: Subject, processes: Sequence[FollowedProcess], now: float) -> bool:
        if subject.moving or not processes or not procfs.has_sigkill_pending(subject.pid):
            return False
        processes[0].killed_at = min(processes[0].killed_at, now)
        return now - processes[0].killed_at >= _DIES_WITHIN


def _worth_a_look(subjects: Iterable[Subject]) -> set[tuple[str, bool]]:
    return {(subject.incarnation, urgent) for subject in subjects for urgent in {False, subject.urgent}}


def _resources_of(sighting: Sighting, subject: Subject) -> Sighting:
    """What still holds of a sighting that is out of date."""
    return Sighting(
        pending=subject.lockstep,
        blind=sighting.blind,
        seen_at=sighting.seen_at,
        memory_bytes=sighting.memory_bytes,
        open_files=sighting.open_files,
    )


def _gist(sighted: tuple[Subject, Sighting]) -> tuple[object, ...]:
    """The parts of a sighting that can change a verdict at once. The agent is woken when they change."""
    subject, seen = sighted
    stands = seen.doing in (Doing.WAITING, Doing.STILL) or seen.standstill is Standstill.DEADLOCK
    return (seen.call, seen.location, seen.pending, bool(seen.work)) if stands or subject.urgent else ()
