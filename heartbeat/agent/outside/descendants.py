"""The processes beneath a worker that are workers of their own: ranks, and long-lived children that have died.

The view's thread finds them, and the agent's loop polls them.
"""

import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from heartbeat.agent import process_state
from heartbeat.agent.assembly.found import Found, Seat
from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages.scripts import SHELLS
from heartbeat.agent.outside.process_groups import has_joined, spawned_ranks
from heartbeat.agent.outside.reader import Reader
from heartbeat.agent.outside.snapshot import Call
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.sources.process import ProcessSource
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import NAME_LENGTH, WORKERS_PER_AGENT
from heartbeat.core.model.observation import Ending, Observation, Role
from heartbeat.core.privacy import Ours, sealed
from heartbeat.core.text import printable
from heartbeat.worker import identity, launchers

_SETTLED_AT = 5.0  # By this age a process has the program and the variables that it will keep.
_RANK_AT = 1.0  # A younger process with a rank's variables may be a launcher's passing helper.
_STARTS_FOR = 30.0  # A rank is `starting` for so long, as it would be if it reported.
_LONG_LIVED = 10.0
# A child that is started this soon after its parent belongs to the service, and not to one task.
_FIXTURE = 30.0
_SUCCESSOR_WITHIN = 5.0
_MOST_HELD = 128  # Descriptors by which the exit status of a child can be learned.
# A death by one of these signals was asked for, and is no fault.
_REQUESTS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGQUIT)
_READ_SECONDS = 1.0
_JOIN_EVERY = 30.0  # How often a task is checked for having joined a group of peers.
_MOST_ASKED = 4  # So many of its processes are checked.


class _Identity(NamedTuple):
    """What the variables of a process say of its place in a job of ranks."""

    seat: Seat | None
    # Under Lightning's own launcher the first rank has no variables, so its seat is told by those of its children.
    parent_seat: Seat | None = None
    may_join: bool = False  # It is one of several tasks, which may turn out to be in lockstep.
    # The seat of its pod. That becomes its own if it joins its peers itself, with no launcher in between.
    pod_seat: Seat | None = None


@dataclass(slots=True)
class _Row:
    """A process that is listed as a worker."""

    source: ProcessSource | None  # None for a process that had ended before it was listed.
    seen: Observation
    ranked: bool = False


@dataclass(slots=True)
class _Death:
    worker: str
    child: FollowedProcess
    ending: Ending
    listed: bool = False


class Descendants:
    """With `short`, for a watch of a few seconds, it lists what it finds without waiting for it to settle."""

    def __init__(self, short: bool) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.listed_pids: frozenset[int] = frozenset()  # Of all listed workers, also those that have ended.
        self.launchers: set[str] = set()  # The workers beneath which ranks were listed at the last poll.
        self.lost: Mapping[str, tuple[str, ...]] = {}  # By worker, the rows of its children that have died.
        self._short = short
        self._lock = threading.Lock()  # Only for `_rows`, and never held during a reading.
        self._rows: dict[str, _Row] = {}
        self._closed = False
        self._seats: Mapping[str, Seat] = {}
        self._families: Mapping[str, frozenset[int]] = {}
        self._identities: dict[FollowedProcess, list[_Identity]] = {}  # Empty while it is being read.
        self._join_due: dict[FollowedProcess, float] = {}
        # For the first process of a worker: the spawned ranks that were found beneath it, and when to search again.
        self._spawned: dict[FollowedProcess, tuple[list[int], float]] = {}
        self._offered: set[FollowedProcess] = set()  # Those that have had a row, or are not to get one.
        self._pidfds: dict[FollowedProcess, int] = {}
        self._deaths: dict[FollowedProcess, _Death] = {}

    # For the agent's loop.

    def poll(self, now: float) -> Found:
        with self._lock:
            rows = list(self._rows.values())
        self.launchers = {row.seen.parent for row in rows if row.ranked}
        for row in rows:
            for life in row.source.poll(now) if row.source else ():
                starting = row.ranked and not self._short and now - life.started_at < _STARTS_FOR
                row.seen = replace(
                    row.seen, stopped=life.stopped, ending=life.ending, expects_progress=starting
                )
        return Found([sealed(row.seen) for row in rows], self._seats, self._families)

    def forget(self, incarnation: str) -> None:
        with self._lock:
            row = self._rows.pop(incarnation, None)
        if row and row.source:
            row.source.close()

    def close(self) -> None:
        self._closed = True
        for incarnation in list(self._rows):
            self.forget(incarnation)

    # In the view's thread.

    def review(self, reader: Reader, subjects: Sequence[Subject], due: Sequence[Subject], now: float) -> None:
        """Look for ranks and deaths beneath the `due` workers, and forget the processes that are gone."""
        seats = {s.incarnation: seat for s in subjects if (seat := self._seats.get(s.incarnation))}
        self._families = {worker: frozenset(family.members) for worker, family in reader.families.items()}
        departed, reader.departed = reader.departed, []
        for worker, child in departed:
            self._note_death(worker, child, now)
        for subject in due:
            members = reader.families[subject.incarnation].members
            if subject.pid in members:
                if not subject.reports and (seat := self._find_ranks(subject, members, now)):
                    seats[subject.incarnation] = seat
                self._watch_children(subject, members, now)
        changed, self._seats = seats != self._seats, seats
        if changed:
            self.wake()
        present = {one for family in reader.families.values() for one in family.members.values()}
        self._identities = {one: known for one, known in self._identities.items() if one in present}
        self._join_due = {one: due for one, due in self._join_due.items() if one in present}
        self._spawned = {one: known for one, known in self._spawned.items() if one in present}
        self._offered &= present
        self._deaths = {one: death for one, death in self._deaths.items() if death.worker in reader.families}
        listed = [death for death in self._deaths.values() if death.listed]
        self.lost = {
            worker: tuple(_incarnation(death.child) for death in listed if death.worker == worker)
            for worker in {death.worker for death in listed}
        }
        for one in self._pidfds.keys() - present:
            os.close(self._pidfds.pop(one))

    def _find_ranks(
        self, subject: Subject, members: Mapping[int, FollowedProcess], now: float
    ) -> Seat | None:
        """List the ranks beneath a worker, and return its own seat. A rank's children only inherit its variables."""
        own = self._identity(members[subject.pid]).seat
        if own is None:
            self._seat_spawned_ranks(subject, members, now)
        beneath_a_rank: set[int] = set()
        launches = subject.launcher
        for one in list(members.values())[1:]:
            known, parent = self._identity(one), members.get(one.stat.parent)
            if parent is None or parent.pid in beneath_a_rank:
                beneath_a_rank.add(one.pid)
            elif known.seat and not _same_place(known.seat, self._identity(parent).seat):
                beneath_a_rank.add(one.pid)
                launches = True
                own = own or (known.parent_seat if parent.pid == subject.pid else None)
                old_enough = self._short or now - one.born_at >= _RANK_AT
                if old_enough and not one.stat.ended and one.pid not in self.listed_pids:
                    seen = Observation(
                        incarnation="", started_at=0, least_deadline=2 * _STARTS_FOR, **known.seat._asdict()
                    )
                    self._list(one, seen, subject, ranked=True)
        if own and self._identity(members[subject.pid]).may_join and self._has_joined(subject, members, now):
            return own._replace(lockstep=True)
        pods = None if own or launches else self._identity(members[subject.pid]).pod_seat
        if pods and self._has_joined(subject, members, now):
            return pods
        return own

    def _seat_spawned_ranks(
        self, subject: Subject, members: Mapping[int, FollowedProcess], now: float
    ) -> None:
        """Number the ranks that have no variables. They join one by one, so two searches in a row must agree."""
        root, *others = members.values()
        before, due = self._spawned.get(root, ([], now))
        listed = (pid in self.listed_pids for one in members.values() for pid in one.children)
        if now < due or len(others) < 2 or any(listed) or any(self._identity(one).seat for one in others):
            return
        ranks = spawned_ranks(others)
        rest = _JOIN_EVERY if not ranks else 0.0 if self._short else _SETTLED_AT
        self._spawned[root] = ranks, now + rest
        group = subject.name if subject.group == "default" else subject.group
        for rank, pid in enumerate(ranks if ranks == before else ()):
            seat = Seat(f"rank-{rank}", group, rank, len(ranks), len(ranks), True)
            self._identities[members[pid]] = [_Identity(seat)]

    def _has_joined(self, subject: Subject, members: Mapping[int, FollowedProcess], now: float) -> bool:
        root = members[subject.pid]
        if not subject.lockstep and now >= self._join_due.get(root, now):
            joined = procfs.within(_READ_SECONDS, lambda: any(map(has_joined, list(members)[:_MOST_ASKED])))
            self._join_due[root] = now if joined else now + _JOIN_EVERY
            return bool(joined)
        return subject.lockstep

    def _identity(self, one: FollowedProcess) -> _Identity:
        """A young process is read again and again, unless it has been listed or found to be a spawned rank."""
        settled = one.looked_at - one.born_at >= _SETTLED_AT or one in self._offered
        if one not in self._identities or not (
            settled or any(one.pid in ranks for ranks, _ in self._spawned.values())
        ):
            self._identities[one] = procfs.sooner_or_later(_READ_SECONDS, lambda: _identity_of(one.pid))
        return next(iter(self._identities[one]), _Identity(None))

    def _list(
        self, one: FollowedProcess, seen: Observation, parent: Subject, *, ranked: bool = False
    ) -> None:
        if one in self._offered or self._closed or len(self._rows) >= WORKERS_PER_AGENT:
            return
        self._offered.add(one)
        source = None
        if seen.ending is None:
            try:
                source = ProcessSource(one.pid, presume_clean=True)
            except UsageError:  # It has just ended.
                return
            source.start(self.wake)
        incarnation = _incarnation(one)
        seen = replace(
            seen, incarnation=incarnation, pid=one.pid, started_at=one.born_at, parent=parent.incarnation
        )
        with self._lock:
            self._rows[incarnation] = _Row(source, replace(seen, found=True), ranked)
        self.wake()

    def _watch_children(self, subject: Subject, members: Mapping[int, FollowedProcess], now: float) -> None:
        """List a child that has died and was not replaced, and then whichever takes its place."""
        for one in list(members.values())[1:]:
            if one.stat.ended:
                self._note_death(subject.incarnation, one, now)
            elif (
                now - one.born_at >= _LONG_LIVED / 2
                and one not in self._pidfds
                and len(self._pidfds) < _MOST_HELD
            ):
                if (pidfd := process_state.open_pidfd(one.pid)) is not None:
                    self._pidfds[one] = pidfd
        for child, death in list(self._deaths.items()):
            if death.worker != subject.incarnation:
                continue
            parent = members.get(child.stat.parent)
            successor = next((one for one in members.values() if _succeeds(one, death)), None)
            # A process can set its own name to a part of its command line, which is private. The names of rows
            # are public, so the row is named for the executable.
            program = os.path.basename(child.program).removesuffix(" (deleted)") or "child"
            name = printable(f"{subject.name[: NAME_LENGTH - 20]}.{program}", NAME_LENGTH)
            seen = Observation(incarnation="", name=name, group=subject.group, role=Role.CHILD, started_at=0)
            if successor and death.listed:
                self._list(successor, seen, subject)
            if successor or parent is None or parent.stat.ended or subject.launcher or subject.lockstep:
                del self._deaths[child]
                self._offered.add(child)
            elif death.listed or now - death.ending.at < (1.0 if self._short else _SUCCESSOR_WITHIN):
                continue
            elif not subject.moving and _is_a_loss(child, parent, death.ending, members):
                death.listed = True
                detail = Ours(f"{death.ending.detail}; its parent goes on, and has started no other")
                self._list(child, replace(seen, ending=replace(death.ending, detail=detail)), subject)
            elif child.pid not in members:
                del self._deaths[child]

    def _note_death(self, worker: str, child: FollowedProcess, now: float) -> None:
        # A process that was a worker has a row already. Once it has ended, it shows up in its parent's family too.
        if child in self._deaths or child in self._offered or child.pid in self.listed_pids:
            return
        seen_alive = bool(child.threads)
        if (seen_alive or self._short) and now - child.born_at >= _LONG_LIVED:
            code = process_state.returncode_of(child.pid, self._pidfds.get(child))
            if code and not any(code in (-number, 128 + number) for number in _REQUESTS):
                self._deaths[child] = _Death(worker, child, process_state.ending_of(code, now))


def _incarnation(process: FollowedProcess) -> str:
    return f"pid-{process.pid}-{process.stat.born}"


def _identity_of(pid: int) -> _Identity:
    def words(name: str) -> list[str]:
        return os.fsdecode(procfs.read(f"/proc/{pid}/{name}", 2**20)).split("\0")

    env, argv = dict(word.partition("=")[::2] for word in words("environ")), words("cmdline")
    place, rank = launchers.placement(env), identity.command_rank(env, argv)
    if place is None:
        return _Identity(None)

    def seat(number: int) -> Seat:
        return Seat(
            name=printable(identity.worker_name(env, number, argv), NAME_LENGTH),
            group=printable(identity.group_name(env, argv, pid), NAME_LENGTH),
            rank=number,
            world_size=place.world_size,
            local_world_size=place.local_world_size,
            lockstep=identity.in_lockstep(env, place.lockstep),
        )

    if rank is None:
        is_pods = place.rank is not None and launchers.rank_is_the_pods(env)
        return _Identity(None, pod_seat=seat(place.rank or 0) if is_pods else None)
    may_join = not place.lockstep and place.world_size > 1 and identity.in_lockstep(env, True)
    return _Identity(seat(rank), seat(0) if isinstance(launchers.seat(env), str) else None, may_join)


def _same_place(one: Seat, other: Seat | None) -> bool:
    """Whether they agree in all but their names, as when a process has only inherited a rank's variables."""
    return other is not None and one[2:] == other[2:]


def _succeeds(one: FollowedProcess, death: _Death) -> bool:
    """Whether it has replaced the dead child. A pool may start it a little before we see the other's end."""
    child = death.child
    alike = one.stat.name == child.stat.name and one.stat.parent == child.stat.parent and not one.stat.ended
    return alike and one.born_at > max(child.born_at + 1, min(child.alive_at, death.ending.at) - 1)


def _is_a_loss(
    child: FollowedProcess, parent: FollowedProcess, ending: Ending, members: Mapping[int, FollowedProcess]
) -> bool:
    """Whether a death is more than the failure of one command, which its parent has seen and dealt with."""
    early = child.born_at - parent.born_at
    if early > _FIXTURE and early > ending.at - child.born_at:
        return False  # It was there for one task, and for less than half of its parent's life.
    if child.pid in members:  # Its parent has not collected its exit status.
        # A parent that collects its children one after another gets to this one in time.
        collects = any(thread.call and thread.call.call is Call.CHILD for thread in parent.threads.values())
        return bool(ending.signal) or (child.was_parked and not collects)
    if os.path.basename(parent.program) in SHELLS:
        # A shell collects a background job without a thought. It has not noticed if it still runs the same command.
        others = [one.born_at for one in members.values() if one.stat.parent == parent.pid]
        return child.listens and bool(others) and child.born_at - 1 <= max(others) < child.alive_at
    return parent.listens and child.was_parked
