"""Turns a system call into a wait: what its descriptors lead to, and which processes are at the other end."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.sockets import Socket, sockets_of
from heartbeat.agent.outside.kernel.system_calls import SystemCall, kernel_function
from heartbeat.agent.outside.snapshot import Call, End, Thing, Wait
from heartbeat.worker.record import layout

_TERMINAL = re.compile(r"/dev/(?:pts/|tty|ptmx|console)")
_IN_A_FIFO = re.compile(r"pipe|fifo|partner|poll|select")
_MOST_LINKS = 50_000  # Descriptors that one search of the host reads.
_MOST_STRANGERS = 8
# Of Redis, beanstalkd, Gearman, AMQP, MQTT, NATS and STOMP. Whoever asks there may be waiting for its next job.
_BROKERS_PORTS = (":6379", ":11300", ":4730", ":5672", ":1883", ":4222", ":61613")
_IDLE_TICK = 8.0  # Node's collector may wake its event loop this often, when the program has nothing to do.
_FEW_ENDS = 8  # An event loop that waits on more has other business than the output of one command.

Descriptors = Mapping[int, str]


class _Lock(NamedTuple):
    number: bytes
    waiting: bool
    exclusive: bool
    pid: int
    inode: bytes


class Holders:
    """Is made anew for each look. It reads the host's tables of sockets and locks once, and only if they are needed.

    `descriptors` are those of every process in view, by pid. If `within` is given, no other process than those is
    read, or named as a holder. The caller keeps the other two arguments from look to look:

    - `strangers` has, for a pipe or socket, the processes out of view that a search has found to have it open.
    - `taken` has, for a socket whose peer is blocked in a write, how much has been read from it, and since when.
      For the output of a command that has left a daemon behind, it has since when that is known.
    """

    def __init__(
        self,
        descriptors: Mapping[int, Descriptors],
        strangers: dict[str, tuple[int, ...]],
        taken: dict[int, tuple[int, float]],
        now: float,
        within: Callable[[], Collection[int]] | None = None,
    ) -> None:
        self._within = within
        self._descriptors, self._strangers, self._taken, self._now = descriptors, strangers, taken, now
        self._sockets: dict[str, dict[int, Socket]] = {}
        self._own: dict[int, dict[str, Socket]] = {}

    def sockets(self, pid: int) -> dict[str, Socket]:
        """That process's TCP and Unix sockets, by the text of their descriptors' links."""
        if pid not in self._own:
            targets = [target for target in self._descriptors[pid].values() if target.startswith("socket:")]
            known = self._namespace(pid) if targets else {}
            self._own[pid] = {t: found for t in targets if (found := known.get(int(t[8:-1])))}
        return self._own[pid]

    def file_locks(self, pid: int) -> tuple[str, ...]:
        """The paths of those that the process holds, apart from the one on our own record of it."""
        if not any(lock.pid == pid and not lock.waiting for lock in self._locks):
            return ()
        files = [(n, path) for n, path in self._descriptors[pid].items() if path.startswith("/")]
        locked = (path for n, path in files if b"\nlock:" in procfs.read(f"/proc/{pid}/fdinfo/{n}"))
        return tuple(path for path in locked if not _is_our_file(path))

    def wait(self, pid: int, thread: int, call: SystemCall, children: Collection[int], search: bool) -> Wait:
        """With `search`, an other end that no process in view has open is sought among all processes of the host."""
        numbers = call.descriptors
        # Without the right to trace we only know that it waits on a pipe, so it may be any of its pipes.
        if call.vague and call.call is Call.IO:
            writing = call.verb != "reading"
            pipes = [n for n, target in self._descriptors[pid].items() if target.startswith("pipe:")]
            numbers = tuple((n, writing) for n in pipes if procfs.access(pid, n)[writing])
        ends = [
            self._end(pid, thread, number, writing, search and call.call is Call.IO)
            for number, writing in numbers
        ]
        if call.call is Call.EVENTS and (call.timeout or _IDLE_TICK) >= _IDLE_TICK and len(ends) <= _FEW_ENDS:
            ends = [
                self._if_left_behind(end, pid, number) for end, (number, _) in zip(ends, numbers, strict=True)
            ]
        if search and call.verb == "reading" and [end.holders for end in ends] == [(pid,)]:
            ends = [replace(ends[0], holders=(pid, *self._other_writers(pid, numbers[0][0])))]
        if call.path:
            ends = [End(_kind_of_file(pid, thread), call.path, call.writing)]
        wait = Wait(
            call.call,
            call.verb,
            tuple(ends),
            call.timeout,
            address=call.address,
            shared=call.shared,
            owner=call.owner,
            vague=call.vague,
        )
        if call.call is Call.CHILD:
            return replace(wait, holders=(call.child,) if call.child in children else tuple(children))
        if call.call is Call.FILE_LOCK:
            number = numbers[0][0] if numbers else -1
            if takers := self._takers(pid, number):
                return replace(wait, holders=takers)
            heirs = self._heirs(self._descriptors[pid].get(number, ""), search)
            return replace(wait, holders=heirs, inherited=self._were_left_behind(heirs, pid))
        return wait

    def retried_lock(self, pid: int, wait: Wait) -> Wait:
        """SQLite and others sleep between their tries at a lock. Adds the locked file that the process has open."""
        held = [
            lock for lock in self._locks if not lock.waiting and lock.pid > 0 and self._may_read(lock.pid)
        ]
        for number, path in self._descriptors[pid].items() if held else ():
            inode = _inode(pid, number) if path.startswith("/") and not _is_our_file(path) else b""
            locks = [lock for lock in held if lock.inode == inode]
            if any(lock.exclusive for lock in locks):
                # Each user of a database has a shared lock of it, so those count only where nobody else writes.
                holders = [lock for lock in locks if lock.exclusive and lock.pid != pid] or locks
                pids = sorted({lock.pid for lock in holders}, key=lambda holder: holder == pid)
                return replace(wait, ends=(End(Thing.FILE, path),), holders=tuple(pids))
        return wait

    def _end(self, pid: int, thread: int, number: int, writing: bool, search: bool) -> End:
        target = self._descriptors[pid].get(number, "")
        if target.startswith("pipe:"):
            holders = self._other_ends(pid, target, writing, search)
            left_behind = search and not writing and self._are_its_daemons(holders, pid, number)
            return End(Thing.PIPE, "a pipe", writing, holders, left_behind=left_behind)
        if found := self.sockets(pid).get(target):
            return self._socket_end(pid, found, writing, search)
        if _TERMINAL.match(target):
            return End(Thing.TERMINAL, "its terminal", writing)
        if not target.startswith("/") or target.startswith("/dev/"):
            return End(Thing.EVENT, "a socket" if target.startswith("socket:") else target, writing)
        thing = _kind_of_file(pid, thread)
        holders = self._other_ends(pid, target, writing, search) if thing is Thing.FIFO else ()
        return End(thing, target, writing, holders)

    def _socket_end(self, pid: int, found: Socket, writing: bool, search: bool) -> End:
        if found.listens:
            return End(Thing.LISTENER, found.door)
        accepted = any(other.listens and other.door == found.door for other in self.sockets(pid).values())
        peer = f"socket:[{found.peer}]"
        holders = tuple(dict.fromkeys(holder for holder, _ in self._index.get(peer, ())))
        if found.peer and not holders:
            holders = self._search(peer, search and (writing or found.spoke_last) and not accepted)
        name = f"the peer {found.remote}" if found.remote else "a socket"
        asked = found.connecting or (found.spoke_last and not found.remote.endswith(_BROKERS_PORTS))
        silent_for = min(found.sent_ago, found.received_ago)
        untaken_for = self._untaken_for(pid, found.peer) if writing and search else 0.0
        end = End(
            Thing.SOCKET, name, writing, holders, accepted, asked, found.received > 0, silent_for, untaken_for
        )
        return replace(end, may_have_asked=found.sent > 1 and not found.heard_last)

    def _untaken_for(self, pid: int, peer: int) -> float:
        """For how long the peer has read nothing. A slow reader may take minutes to make room enough to wake us."""
        if (other := self._namespace(pid).get(peer)) is None:
            return 0.0
        taken = other.received - other.queued
        if peer not in self._taken or self._taken[peer][0] != taken:
            self._taken[peer] = taken, self._now
        return max(self._now - self._taken[peer][1], 1e-3)

    def _if_left_behind(self, end: End, pid: int, number: int) -> End:
        """For an event loop that reads a command's output. Node does that through a pair of sockets."""
        target = self._descriptors[pid].get(number, "")
        if (found := self.sockets(pid).get(target)) and found.peer and not (found.remote or found.local):
            target = f"socket:[{found.peer}]"
        elif end.thing is not Thing.PIPE:
            return end
        writers = end.holders or (self._search(target, True, key=f"{target} anywhere") if number > 2 else ())
        if number <= 2 or not self._are_its_daemons(writers, pid, number):
            return end
        _, since = self._taken.setdefault(int(target.partition("[")[2][:-1]), (-1, self._now))
        return replace(end, holders=writers, left_behind=True, silent_for=self._now - since)

    def _are_its_daemons(self, writers: Collection[int], pid: int, number: int) -> bool:
        """Whether all that write to the pipe are left over from a command of the reader's own job, which has ended.

        They are then orphans, and younger than the process that made the pipe. That is the reader itself if it
        captures a command's output, and the reader's shell if it is a filter in a pipeline.
        """
        reader = procfs.stat(f"/proc/{pid}") if writers and pid not in writers else None
        stats = [stat for writer in writers if reader and (stat := procfs.stat(f"/proc/{writer}"))]
        if not (reader and stats) or not self._are_orphans(writers, stats):
            return False
        if number != 0:
            return all(stat.born > reader.born for stat in stats)
        own = self._descriptors[pid]
        shell = procfs.stat(f"/proc/{reader.parent}")
        if (
            not shell
            or reader.parent in writers
            or self._descriptors.get(reader.parent, own).get(0) == own[0]
        ):
            return False  # The pipe was made further up, to feed the whole job.
        # `(a & b &) | cat` is a usual way to merge the output of two programs. So a filter is held up only by
        # programs that were meant to outlive the pipeline, as `setsid` and `nohup` make them.
        return all(
            stat.born >= shell.born
            and (stat.session != reader.session or stat.ignores_hangup > reader.ignores_hangup)
            for stat in stats
        )

    def _are_orphans(self, pids: Collection[int], stats: Collection[procfs.Stat]) -> bool:
        """Whether no process in view is the parent of one of these, apart from these themselves."""
        return ({stat.parent for stat in stats} - set(pids)).isdisjoint(self._descriptors)

    def _other_ends(self, pid: int, target: str, writing: bool, search: bool) -> tuple[int, ...]:
        """The processes that have a pipe open in the other direction."""

        def has_other_end(holder: int, number: int) -> bool:
            return procfs.access(holder, number)[not writing]

        holders = [holder for holder, number in self._index.get(target, ()) if has_other_end(holder, number)]
        # A search of the whole host is costly. Pipes are handed down from parent to child, so if a holder is in
        # view already, only the parent is searched as well.
        parent = procfs.stat(f"/proc/{pid}") if search and target not in self._strangers else None
        among = None if writing and not holders else [parent.parent] if parent else []
        strangers = self._search(target, search, among)
        if not (holders or strangers or writing):
            strangers = self._search(target, search, key=f"{target} anywhere")
        return tuple(dict.fromkeys([*holders, *(s for s in strangers if s not in self._descriptors)]))

    def _other_writers(self, pid: int, number: int) -> tuple[int, ...]:
        """A process that seems to read only from itself may have handed the other end to one out of view."""
        target = self._descriptors[pid].get(number, "")
        if found := self.sockets(pid).get(target):
            target = f"socket:[{found.peer}]"
        return self._search(target, True, key=f"{target} anywhere")

    def _search(
        self, target: str, allowed: bool, among: list[int] | None = None, key: str = ""
    ) -> tuple[int, ...]:
        """The processes out of view that have `target` open. The answer is remembered under `key`."""
        key = key or target
        if allowed and key not in self._strangers:
            found, read = [], 0
            for pid in reversed(procfs.numbers_in("/proc", _MOST_LINKS)) if among is None else among:
                if pid not in self._descriptors and read < _MOST_LINKS and self._may_read(pid):
                    theirs = procfs.descriptors(pid)
                    read += len(theirs) + 1
                    found += [pid] if target in theirs.values() else []
            self._strangers[key] = tuple(found[:_MOST_STRANGERS])
        return self._strangers.get(key, ())

    def _takers(self, pid: int, number: int) -> tuple[int, ...]:
        """The living processes that took the lock for which this one waits."""
        inode = _inode(pid, number)
        # A lock that belongs to an open file, and not to a process, is listed with the pid -1.
        awaited = {
            lock.number
            for lock in self._locks
            if lock.waiting and (lock.pid == pid or (lock.pid < 0 and inode)) and inode in (b"", lock.inode)
        }
        takers = [lock.pid for lock in self._locks if lock.number in awaited and not lock.waiting]
        takers = [taker for taker in takers if self._may_read(taker)]
        return tuple(
            dict.fromkeys(taker for taker in takers if taker > 0 and os.path.exists(f"/proc/{taker}"))
        )

    def _heirs(self, path: str, search: bool) -> tuple[int, ...]:
        """A lock outlives its taker in whoever has inherited the descriptor, as after `flock 9` in a shell."""

        def locked(holder: int, number: int) -> bool:
            return b"\nlock:" in procfs.read(f"/proc/{holder}/fdinfo/{number}")

        heirs = [holder for holder, number in self._index.get(path, ()) if locked(holder, number)]
        for stranger in () if heirs or not path else self._search(path, search):
            if any(
                locked(stranger, n) for n, target in procfs.descriptors(stranger).items() if target == path
            ):
                heirs.append(stranger)
        return tuple(dict.fromkeys(heirs))

    def _were_left_behind(self, heirs: Collection[int], waiter: int) -> bool:
        """Whether they are orphans of the waiter's own job."""
        own = procfs.stat(f"/proc/{waiter}")
        stats = [stat for heir in heirs if (stat := procfs.stat(f"/proc/{heir}"))]
        same_job = (
            own is not None and own.parent not in heirs and {stat.group for stat in stats} == {own.group}
        )
        return same_job and self._are_orphans(heirs, stats)

    def _may_read(self, pid: int) -> bool:
        return self._readable is None or pid in self._readable

    @cached_property
    def _readable(self) -> Collection[int] | None:
        return self._within() if self._within else None

    @cached_property
    def _locks(self) -> list[_Lock]:
        """/proc/locks has rows like `1: FLOCK ADVISORY WRITE PID 08:01:INODE`, and waiters as `1: -> FLOCK ...`."""
        rows = re.findall(
            rb"(?m)^(\d+): +(->)? *\w+ +\w+ +(\w+) +(-?\d+) \w+:\w+:(\d+)", procfs.read("/proc/locks", 2**22)
        )
        return [
            _Lock(n, bool(waits), kind == b"WRITE", int(pid), inode) for n, waits, kind, pid, inode in rows
        ]

    @cached_property
    def _index(self) -> Mapping[str, list[tuple[int, int]]]:
        index = defaultdict(list)
        for pid, descriptors in self._descriptors.items():
            for number, target in descriptors.items():
                index[target].append((pid, number))
        index.pop("", None)
        return index

    def _namespace(self, pid: int) -> dict[int, Socket]:
        namespace = procfs.link(f"/proc/{pid}/ns/net")
        if namespace not in self._sockets:
            self._sockets[namespace] = sockets_of(pid)
        return self._sockets[namespace]


def _inode(pid: int, number: int) -> bytes:
    return b"".join(procfs.read(f"/proc/{pid}/fdinfo/{number}").partition(b"\nino:")[2].split()[:1])


def _is_our_file(path: str) -> bool:
    return path.removesuffix(" (deleted)").endswith((layout.SUFFIX, "/.numbers"))


def _kind_of_file(pid: int, thread: int) -> Thing:
    """Tells a named pipe from a file by where the thread sleeps, since asking the file itself could hang."""
    return Thing.FIFO if _IN_A_FIFO.search(kernel_function(f"/proc/{pid}/task/{thread}")) else Thing.FILE
