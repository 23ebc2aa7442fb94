"""Follows the processes of each worker, and makes snapshots of them. It blocks, so it runs in the view's thread."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from heartbeat.agent.outside.backlogs import Backlogs, Written
from heartbeat.agent.outside.followed import FollowedProcess, FollowedThread
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.kernel.holders import Holders
from heartbeat.agent.outside.kernel.system_calls import registered
from heartbeat.agent.outside.languages.insights import Insights
from heartbeat.agent.outside.python.places import roams
from heartbeat.agent.outside.python.stacks import PythonStacks
from heartbeat.agent.outside.snapshot import Backlog, Call, Place, Process, Snapshot, Spot, Thread, Usage
from heartbeat.agent.outside.source.lines import SourceLines
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.supervise.process_tree import helpers
from heartbeat.core.model.doing import Standstill
from heartbeat.core.text import printable

MOST_PROCESSES = 256  # Of one worker.
_MOST_STRANGERS = 64
_MOST_SEARCHED = 8192
_NOWHERE = Place()
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/neuron")
# While a worker's stacks are read often, a thread's last place holds for this long even if it has run since.
_FRESH_FOR = 12.0
# These programs answer with write(2), so the kernel counts their answers. It does not count those of send(2).
_ANSWER_BY_WRITE = ("node", "nodejs")
_BROKERS = (
    "redis-server",
    "valkey-server",
    "beanstalkd",
    "gearmand",
    "mosquitto",
    "etcd",
    "consul",
    "beam.smp",
)


class Family:
    """The processes of one worker, its own first."""

    def __init__(self) -> None:
        self.members: dict[int, FollowedProcess] = {}
        self.backlogs = Backlogs()
        self.backlog: Backlog | None = None
        self.behind: set[int] = set()  # The processes that have sockets, and so may have that backlog.
        self.examined = False


class Reader:
    """`settle` is how long a thread must be parked before its system call is read.

    `within` gives the processes among which the holders of a pipe or lock may be sought, if not all of the host's.
    """

    def __init__(self, settle: float, within: Callable[[], Collection[int]] | None = None) -> None:
        self.families: dict[str, Family] = {}  # By the worker's incarnation.
        self.stacks: dict[int, PythonStacks] = {}  # By pid.
        # The processes that have gone, each with its worker, until `Descendants` takes them.
        self.departed: list[tuple[str, FollowedProcess]] = []
        self._settle, self._within = settle, within
        self._lines = SourceLines()
        self._insights = Insights()
        # The processes that are part of no worker, but hold something that a worker waits for.
        self._strangers: dict[int, FollowedProcess] = {}
        # `Holders` keeps these two from look to look.
        self._searched: dict[str, tuple[int, ...]] = {}
        self._taken: dict[int, tuple[int, float]] = {}

    def follow(self, subjects: Sequence[Subject], due: Collection[str], now: float) -> None:
        """Bring the families of the `due` workers up to date, at the least cost."""
        known = {pid: member for family in self.families.values() for pid, member in family.members.items()}
        self.families = {s.incarnation: self.families.get(s.incarnation) or Family() for s in subjects}
        roots = {subject.pid: subject.incarnation for subject in subjects}
        claimed: set[int] = set()
        # New workers go first, since they take their processes out of their parent's family.
        for subject in sorted(subjects, key=lambda subject: bool(self.families[subject.incarnation].members)):
            family = self.families[subject.incarnation]
            if subject.incarnation in due:
                self._walk(subject, family, known, roots.keys() | claimed, now)
            elif not claimed.isdisjoint(family.members):
                family.members = {pid: one for pid, one in family.members.items() if pid not in claimed}
            claimed |= family.members.keys()
        self.stacks = {
            pid: found
            if (found := self.stacks.get(pid)) and found.process is one
            else PythonStacks(one, self._lines)
            for family in self.families.values()
            for pid, one in family.members.items()
        }

    def examine(self, subjects: Sequence[Subject], now: float) -> None:
        """Read what the threads of these workers wait for, and who holds that. They have just been followed."""
        clocks = procfs.SchedulerClocks()
        members = [(s, one) for s in subjects for one in self._living(self.families[s.incarnation])]
        for subject, one in members:
            one.examine(subject.threads, 0.0 if subject.urgent else self._settle, clocks, now)
        watched = {pid: one for family in self.families.values() for pid, one in family.members.items()}
        self._strangers = {
            p: one for p, one in self._strangers.items() if p not in watched and one.glance(now)
        }
        for one in self._strangers.values():
            one.examine((), self._settle, clocks, now)
        descriptors = {pid: one.descriptors for pid, one in (watched | self._strangers).items()}
        holders = Holders(descriptors, self._searched, self._taken, now, self._within)
        for one in [*(one for _, one in members), *self._strangers.values()]:
            self._read_waits(one, holders, one.pid in watched, now)
        for subject in subjects:
            family = self.families[subject.incarnation]
            self._read_backlog(family, holders, now)
            self._insights.read(list(self._living(family)), now)
        self._insights.keep(set(watched.values()))
        self._keep_strangers(watched, now)

    def snapshot(self, closely: Collection[str], now: float) -> Snapshot:
        """`closely` are the workers whose stacks are being read again and again."""
        processes = {pid: self._process(one, now) for pid, one in self._strangers.items()}
        for worker, family in self.families.items():
            living = list(self._living(family)) if family.examined else []
            pids = tuple(one.pid for one in living)
            for one in living:
                fresh_for = _FRESH_FOR if worker in closely else 0.0
                process = self._process(one, now, worker, pids, fresh_for)
                if one.pid in family.behind:
                    unanswered = (
                        family.backlogs.held.doubtful if one.listens and one.stat.name not in _BROKERS else ()
                    )
                    process = replace(process, backlog=family.backlog, unanswered=unanswered)
                processes[one.pid] = process
        return Snapshot(now, processes)

    def _walk(
        self,
        subject: Subject,
        family: Family,
        known: Mapping[int, FollowedProcess],
        others: Collection[int],
        now: float,
    ) -> None:
        """Find the worker's processes anew, leaving out the `others` and all that is beneath them."""
        before, family.members, family.examined = family.members, {}, False
        # A process whose parent has ended is no longer anyone's child here, and still part of the worker.
        pids, orphans = [subject.pid], [*before, *(_adopted(subject.pid) if subject.command else ())]
        while (pids or orphans) and len(family.members) < MOST_PROCESSES:
            pid = pids.pop(0) if pids else orphans.pop(0)
            if pid in family.members or (pid in others and pid != subject.pid) or pid == os.getpid():
                continue
            one = known.get(pid) or _begin(pid, now)
            if one and one.glance(now):
                family.members[pid] = one
                pids += one.children
            elif pid in before:
                self.departed.append((subject.incarnation, before.pop(pid)))

    @staticmethod
    def _living(family: Family) -> Iterator[FollowedProcess]:
        return (one for one in family.members.values() if not one.stat.ended)

    def _read_waits(self, one: FollowedProcess, holders: Holders, watched: bool, now: float) -> None:
        children = one.children
        for thread in one.threads.values():
            # Only what is at the other end of a descriptor can change while a thread is parked.
            if thread.call and (thread.wait is None or thread.call.call not in (Call.FUTEX, Call.SLEEP)):
                search = watched and thread.stands
                thread.wait = holders.wait(one.pid, thread.id, thread.call, children, search)
                if (
                    search
                    and thread.call.call is Call.SLEEP
                    and thread.place
                    and thread.place.spot is Spot.REPLY
                ):
                    thread.wait = holders.retried_lock(one.pid, thread.wait)
        sockets = holders.sockets(one.pid)
        one.note_traffic(
            ((key, found.sent, found.received) for key, found in sockets.items() if found.remote), now
        )
        one.listens = any(found.listens for found in sockets.values())
        one.file_locks = holders.file_locks(one.pid)

    def _read_backlog(self, family: Family, holders: Holders, now: float) -> None:
        """Find out which sockets the worker's threads attend to, and let `Backlogs` judge the queues on them."""
        family.examined = True
        each = {one: sockets for one in self._living(family) if (sockets := holders.sockets(one.pid))}
        watched: set[str] = set()
        consumed: set[str] = set()
        attended = False
        for one, sockets in each.items():
            for thread in (t for t in one.threads.values() if t.habits or (t.call and t.call.descriptors)):
                waited = (
                    {one.descriptors.get(n, "") for n, _ in thread.call.descriptors} if thread.call else set()
                )
                listens = any(found.listens for found in filter(None, map(sockets.get, waited)))
                attended |= listens or bool(thread.call and thread.call.call is Call.EVENTS)
                watched |= waited
                habits = (manner for manner, times in thread.habits.items() if times >= 2)
                consumed.update(m[0] for m in habits if isinstance(m, tuple) and len(m) == 1 and m[0])
            if any(found.listens and found.queued for found in sockets.values()):
                loops = (n for n, target in one.descriptors.items() if target == "anon_inode:[eventpoll]")
                watched.update(
                    one.descriptors.get(n, "") for loop in loops for n in registered(one.pid, loop)
                )
            one.serves_natively = any(found.listens and key not in watched for key, found in sockets.items())
        every = {key: found for sockets in each.values() for key, found in sockets.items()}
        counted = all(os.path.basename(one.program) in _ANSWER_BY_WRITE for one in each)
        written = _written_by(each) if counted and each else None
        family.backlog = family.backlogs.note(every, watched, attended, consumed, now, written)
        # The stacks of a Python server tell more than callers that still wait, and a broker is meant to hold them.
        holds = (self.stacks[one.pid].python or one.stat.name in _BROKERS for one in each)
        if family.backlog and family.backlog.standstill is Standstill.LIMITED and any(holds):
            family.backlog = None
        family.behind = {one.pid for one in each}

    def _keep_strangers(self, watched: Mapping[int, FollowedProcess], now: float) -> None:
        """Follow the processes out of view that hold something, and forget what is no longer needed."""
        waits = (t.wait for one in watched.values() for t in one.threads.values())
        held = {
            pid
            for wait in waits
            if wait and (wait.call is not Call.EVENTS or any(end.left_behind for end in wait.ends))
            for pid in (*wait.holders, *(pid for end in wait.ends for pid in end.holders))
        }
        # A stranger's children may do its work, as beneath `flock FILE COMMAND`.
        held |= {child for pid in held if pid in self._strangers for child in self._strangers[pid].children}
        wanted = sorted(held - watched.keys() - {os.getpid()})[:_MOST_STRANGERS]
        found = {pid: self._strangers.get(pid) or _begin(pid, now) for pid in wanted}
        self._strangers = {pid: one for pid, one in found.items() if one}
        for known in (self._searched, self._taken):
            if len(known) > _MOST_SEARCHED:
                known.clear()

    def _process(
        self,
        one: FollowedProcess,
        now: float,
        worker: str = "",
        family: tuple[int, ...] = (),
        fresh_for: float = 0.0,
    ) -> Process:
        stacks = self.stacks.get(one.pid)
        # The sleeping threads of native libraries are left out. They say nothing, and there may be hundreds.
        threads = [
            t for t in one.threads.values() if not (t.foreign and t.settled) or t.uninterruptible or t.rates
        ]
        return Process(
            pid=one.pid,
            name=printable(one.stat.name, 32),
            worker=worker,
            children=tuple(pid for pid in one.children if not self._has_ended(pid)),
            family=family or (one.pid,),
            threads=tuple(self._thread(thread, stacks, fresh_for, now) for thread in threads),
            usage=one.rates.usage or Usage(),
            python=bool(stacks and stacks.python and one.traceable and not stacks.problem),
            stopped=one.stat.state == "T",
            has_gpu=any(target.startswith(_GPU_DEVICES) for target in one.descriptors.values()),
            serves_natively=one.serves_natively,
            runs_tasks=any(
                t.place and t.place.in_task and t.place.spot is not Spot.SUBTASKS for t in threads
            ),
            left_python_at=stacks.left_python_at if stacks else None,
            listens=one.listens,
            self_contained=not one.stat.handles_signals
            and all(t.settled and t.dormant for t in one.threads.values() if t.foreign),
            has_zombie=any(map(self._has_ended, one.children)),
            active=one.active,
            insight=one.insight if worker else None,
            lock_holders=tuple(t.id for t in threads if t.place and t.place.has_lock),
            file_locks=one.file_locks,
        )

    def _has_ended(self, pid: int) -> bool:
        return pid in self.stacks and self.stacks[pid].process.stat.ended

    def _thread(
        self, thread: FollowedThread, stacks: PythonStacks | None, fresh_for: float, now: float
    ) -> Thread:
        kept = thread.as_seen
        if (
            kept
            and thread.settled
            and not thread.rates
            and kept.wait is thread.wait
            and kept.place is thread.place
        ):
            return kept
        place = stacks.place(thread, fresh_for, now) if stacks else None
        seen = Thread(
            id=thread.id,
            ran_at=thread.ran_at,
            parked=thread.parked,
            uninterruptible=thread.uninterruptible,
            usage=thread.usage,
            wait=thread.wait,
            habitual=thread.habitual,
            place=place,
            tasks=stacks.tasks.of(thread, now) if stacks else (),
            foreign=thread.foreign,
            there_since=thread.there_since if place else None,
            flits=thread.flits and not thread.parked and place is not None,
            stacks_read=len(thread.traces),
            roams=len(thread.traces) > 1 and not thread.parked and roams(thread.traces),
            in_native_code=thread.without_gil >= len(thread.traces) or thread.without_gil >= 3,
            came_back_after=stacks.came_back_after(place) if stacks else 0.0,
            active=thread.active,
            last_place=thread.place or _NOWHERE,
            circling=stacks.circlings.of(thread.id, now) if stacks else None,
        )
        thread.as_seen = seen if thread.settled and not thread.rates and thread.place else None
        return seen


def _written_by(servers: Collection[FollowedProcess]) -> Written:
    """A log in a file can be left out, since the position in it tells how much has gone there."""
    logs = {one.descriptors.get(n, ""): (one.pid, n) for one in servers for n in (2, 1)}

    def logged() -> int:
        return sum(procfs.position(*at) for path, at in logs.items() if path.startswith("/"))

    for _ in range(3):  # A line that is logged between the two readings would later look like an answer.
        before, totals = logged(), [procfs.with_io(Usage(), one.folder) for one in servers]
        if logged() == before:
            break
    return Written(sum(one.written for one in totals) - before, sum(one.writes for one in totals))


def _adopted(command: int) -> list[int]:
    """The orphans of the sidecar's command. The kernel makes them children of the sidecar's main thread."""
    ours = [
        pid
        for pid in procfs.children(f"/proc/self/task/{os.getpid()}")
        if pid != command and pid not in helpers
    ]
    began = procfs.stat(f"/proc/{command}") if ours else None
    stats = {
        pid: stat
        for pid in ours
        if began and (stat := procfs.stat(f"/proc/{pid}")) and stat.born >= began.born
    }
    # The sidecar's own `cat`, by which it tells who sent a signal, is the one that has no variables.
    return [pid for pid, stat in stats.items() if stat.name != "cat" or procfs.read(f"/proc/{pid}/environ")]


def _begin(pid: int, now: float) -> FollowedProcess | None:
    stat = procfs.stat(f"/proc/{pid}")
    return FollowedProcess(pid, stat, now) if stat else None
