"""Follows who holds whom among the threads of one snapshot, to where each wait ends."""

from collections.abc import Iterator
from typing import NamedTuple

from heartbeat.agent.outside.snapshot import DELEGATING, Call, Process, Snapshot, Spot, Thread
from heartbeat.agent.outside.threads import read_thread
from heartbeat.agent.outside.waits import Mode, Reading

# A thread that waits there can be released only by another of its program, though it does not say which.
_FOR_ITS_OWN = (*DELEGATING, Spot.GET)


class Node(NamedTuple):
    process: Process
    thread: Thread
    reading: Reading

    @property
    def since(self) -> float:
        return self.thread.ran_at if self.reading.since is None else self.reading.since

    @property
    def stands_since(self) -> float | None:
        """Since when it has been parked, or has stayed at one place."""
        thread = self.thread
        if thread.there_since is not None and not _waits_for_ever(thread):
            return min(thread.there_since, thread.ran_at)
        return thread.ran_at if thread.parked else None

    @property
    def spot(self) -> Spot:
        return self.thread.place.spot if self.thread.place else Spot.OTHER

    @property
    def location(self) -> str:
        """The line that started an event loop says nothing of the task that hangs in it."""
        place = self.thread.place
        return self.reading.location or (place.location if place and place.spot is not Spot.LOOP else "")

    @property
    def matters(self) -> bool:
        """Whether it is the program's own thread. A library's threads wait in many ways that we do not know."""
        thread, place = self.thread, self.thread.place
        if self.process.stopped:
            return False  # A user may have stopped it on purpose. That only counts if another waits for it.
        if thread.uninterruptible or (thread.wait and thread.wait.owner) or self.location:
            return True
        if not self.process.python and (self.reading.reply or (self.reading.hard and self.process.insight)):
            return True  # Go runs its event loop and its goroutines in any of its threads.
        return thread.id == self.process.pid and not (place and place.chore)


class Reach(NamedTuple):
    """All that a held thread waits for, directly or not."""

    held: dict[int, Node]  # The threads that are themselves held, by their ids.
    ends: list[Node]  # The threads at which the chain of waits ends.
    modes: frozenset[Mode]  # The modes of those, and of any chains that lead out of view.
    since: float  # When the last of all these threads came to a stand.
    locks: int  # How many different locks the held threads wait for.
    sealed: bool  # Nothing outside these threads can release any of them.


class ThreadGraph:
    """All the threads of a snapshot, each with whom it waits for.

    Threads that wait for the same processes share one walk, so the cost grows with the threads and no faster.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.nodes = {
            pid: {t.id: Node(process, t, read_thread(t, process, snapshot)) for t in process.threads}
            for pid, process in snapshot.processes.items()
        }
        for family in {process.family for process in snapshot.processes.values() if process.worker}:
            self._starve(family)
        self._reaches: dict[tuple[int, tuple[int, ...], tuple[int, ...]], Reach] = {}

    def reach(self, node: Node) -> Reach:
        return self._reach(node.process.pid, node.reading.processes, node.reading.threads)

    def is_well(self, node: Node) -> bool:
        """For a held thread: whether its wait may well end, or be all that it has to do."""
        reading, usage = node.reading, node.process.usage
        if reading.threads and (usage.busy or usage.traffic):
            return True  # The holder of a lock is partly a guess, and it may be the thread that works.
        modes = self.reach(node).modes
        return Mode.UNREAD in modes or not modes.isdisjoint(reading.well_if)

    def deadlock(self, node: Node) -> Reach | None:
        """The threads that are caught with this one, if none of them can ever be released."""
        if node.reading.mode is not Mode.HELD or not node.reading.hard:
            return None
        if node.thread.place and node.thread.place.chore:  # An idle pool always waits for its owner.
            return None
        reach = self.reach(node)
        if node.reading.threads and not (node.thread.wait and node.thread.wait.owner) and reach.locks < 2:
            # A Python lock has no owner to read. With one lock in play, any thread may have taken it unseen.
            reach = self._reach(node.process.pid, (node.process.pid,), ())
        return reach if reach.sealed and node.thread.id in reach.held else None

    def _starve(self, family: tuple[int, ...]) -> None:
        """A consumer rests only while something could feed it. Where nothing can wake any thread, it is stuck."""
        nodes = [node for pid in family for node in self.nodes.get(pid, {}).values()]
        idle = list(filter(_is_idle, nodes))
        # Consumers that wake now and then to check a stop flag are well, unless a thread waits for their result.
        due = any(node.spot is Spot.RESULT for node in nodes)
        begun = due or any(node.process.active for node in nodes)
        endless = all(_waits_for_ever(node.thread) for node in nodes if node.reading.mode is not Mode.ASIDE)
        if idle and begun and (endless or due) and all(map(_is_shut_in, nodes)):
            since = max(
                node.stands_since or node.since for node in nodes if node.reading.mode is not Mode.ASIDE
            )
            for node in idle:
                awaited = "a signal" if node.spot is Spot.EVENT else "work"
                what = f"waiting for {awaited} that no thread is left to send"
                starved = Reading(Mode.STUCK, what, since=since, starved=True)
                self.nodes[node.process.pid][node.thread.id] = node._replace(reading=starved)

    def _reach(self, pid: int, processes: tuple[int, ...], threads: tuple[int, ...]) -> Reach:
        key = pid if threads else 0, processes, threads
        if key not in self._reaches:
            self._reaches[key] = self._walk(*key)
        return self._reaches[key]

    def _walk(self, pid: int, processes: tuple[int, ...], threads: tuple[int, ...]) -> Reach:
        found: dict[int, Node] = {}
        followed: set[object] = set()
        unheld: set[Mode] = set()
        arrows = [(pid, processes, threads)]
        for arrow in arrows:
            if not (arrow[1] or arrow[2]):
                unheld.add(Mode.STUCK)  # Nobody was found, as for a server on another host.
            if any(one not in self.nodes for one in arrow[1]):
                unheld.add(Mode.UNREAD)  # Such as a worker whose counts advance, and which needs no look.
            for node in self._targets(*arrow, followed):
                if node.thread.id not in found:
                    found[node.thread.id] = node
                    if node.reading.mode is Mode.HELD:
                        arrows.append((node.process.pid, node.reading.processes, node.reading.threads))
        held = {id: node for id, node in found.items() if node.reading.mode is Mode.HELD}
        ends = [node for node in found.values() if node.reading.mode not in (Mode.HELD, Mode.ASIDE)]
        modes = frozenset(node.reading.mode for node in ends) | unheld
        standing = (n for n in found.values() if _dates_a_standstill(n))
        return Reach(
            held,
            ends,
            modes,
            since=max((n.since for n in standing), default=0.0),
            locks=len({n.thread.wait.address for n in held.values() if n.reading.threads and n.thread.wait}),
            sealed=not modes and all(map(_is_sealed, held.values())),
        )

    def _targets(
        self, pid: int, processes: tuple[int, ...], threads: tuple[int, ...], followed: set[object]
    ) -> Iterator[Node]:
        for process in processes:
            if process not in followed:
                followed.add(process)
                yield from self.nodes.get(process, {}).values()
        if threads and (pid, threads[0], len(threads)) not in followed:
            followed.add((pid, threads[0], len(threads)))
            yield from filter(None, map(self.nodes[pid].get, threads))


def _dates_a_standstill(node: Node) -> bool:
    """Whether this thread's last run shows progress. A library's chores wake anyway, but a pool only for a task."""
    place = node.thread.place
    if place and place.chore:
        return place.pooled
    return node.reading.mode in (Mode.HELD, Mode.STUCK, Mode.ASLEEP)


def _waits_for_ever(thread: Thread) -> bool:
    return thread.parked and thread.wait is not None and thread.wait.timeout is None


def _is_idle(node: Node) -> bool:
    thread = node.thread
    polls = node.reading.mode is Mode.RUNS and node.spot is Spot.GET and thread.there_since is not None
    return node.reading.mode is Mode.IDLE or (polls and bool(thread.place and thread.place.heads_loop))


def _is_shut_in(node: Node) -> bool:
    """Whether only another thread of its worker can wake it, and it does not mean to wait for ever."""
    process, wait, place, reading = node.process, node.thread.wait, node.thread.place, node.reading
    if process.listens or (process.python and not process.self_contained):
        return False
    if reading.mode is Mode.ASIDE:
        return True
    if not (_is_idle(node) or reading.mode is Mode.HELD) or reading.reply or wait is None:
        return False
    if reading.mode is Mode.HELD and node.spot not in DELEGATING and not _waits_for_ever(node.thread):
        return False
    if node.thread.id == process.pid and wait.call is Call.FUTEX and place:
        stays_alive = place.spot is Spot.EVENT and reading.mode is Mode.HELD
        serves = reading.mode is Mode.IDLE and not (place.can_end or wait.shared)
        # A worker's first process may share a queue with its parent, which is out of view.
        if (
            stays_alive
            or serves
            or (wait.shared and process.pid == process.family[0] and place.spot is not Spot.RESULT)
        ):
            return False
    others = {*process.children, *reading.processes, *(pid for end in wait.ends for pid in end.holders)}
    return others <= set(process.family)


def _is_sealed(node: Node) -> bool:
    """Whether only the threads that it waits for can release it. A signal may set an event, and a timeout expires."""
    thread, place = node.thread, node.thread.place
    if not _waits_for_ever(thread) or (thread.wait and thread.wait.vague):
        return False
    return node.reading.hard or bool(place and (place.chore or place.spot in _FOR_ITS_OWN))
