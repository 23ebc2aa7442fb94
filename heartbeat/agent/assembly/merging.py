"""Several sources may see one process: its life, its own record, its output. They make one worker."""

from collections.abc import Sequence

from msgspec.structs import replace

from heartbeat.agent.assembly.reruns import Reruns
from heartbeat.core.model.observation import Observation, Role

# A record that closed this long before its process ends was left behind by an exec.
_EXEC_AFTER = 2.0


def with_record(process: Observation, record: Observation, now: float) -> Observation:
    """The record tells of identity and progress; the process's watcher, of life and death."""
    ending = process.ending
    if ending and record.ending and record.ending.raised and not ending.clean:
        ending = replace(record.ending, at=ending.at, signal=ending.signal)
    elif ending and record.ending and process.role is not Role.COMMAND:
        ending = record.ending  # Only a parent learns the exit status, so the record knows more.
    if not ending and record.ending and now - record.ending.at > _EXEC_AFTER:
        return replace(process, name=record.name, group=record.group)
    return replace(
        record,
        incarnation=process.incarnation,
        role=record.role if process.role is Role.WORKER else process.role,
        started_at=process.started_at,
        # Until it registered it was judged on life alone, and that time is not held against it afterwards.
        expected_since=record.expected_since or record.started_at,
        pid=process.pid,
        stopped=process.stopped or record.stopped,
        ending=ending,
        blind=process.blind or record.blind,
        attributes={**process.attributes, **record.attributes},
    )


def with_evidence(worker: Observation, evidence: Sequence[Observation]) -> Observation:
    """Progress of any kind counts, and the worker's own numbers come before those read off its output."""
    for part in evidence:
        worker = replace(
            worker,
            failure=worker.failure or part.failure,
            blind=worker.blind or part.blind,
            stopping=worker.stopping or part.stopping,
            status=worker.status or part.status,
            checkpoint=worker.checkpoint or part.checkpoint,
            attributes={**part.attributes, **worker.attributes},
        )
        if worker.role is Role.LAUNCHER:
            continue
        times = [at for at in (worker.progress_at, part.progress_at) if at is not None]
        # A file's age is by another clock, so it is never held against a process, which could be ended for it.
        if part.silent_before and part.progress_at is not None and part.progress_at < worker.started_at:
            times.remove(part.progress_at)
        timeouts = [timeout for timeout in (worker.timeout, part.timeout) if timeout is not None]
        worker = replace(
            worker,
            expects_progress=worker.expects_progress or part.expects_progress,
            progress_at=max(times, default=None),
            timeout=max(timeouts, default=None),
            least_deadline=max(worker.least_deadline, part.least_deadline),
            activities=worker.activities + part.activities,
            phases={**part.phases, **worker.phases} if part.phases else worker.phases,
            numbers={**part.numbers, **worker.numbers} if part.numbers else worker.numbers,
            nonfinite=worker.nonfinite or part.nonfinite,
            backlog=worker.backlog or part.backlog,
            backlog_since=worker.backlog_since if worker.backlog else part.backlog_since,
            step=part.step if worker.step is None else worker.step,
            position=worker.position if worker.position.beats or worker.position.marks else part.position,
        )
    return worker


def _only_blind(seen: Observation) -> bool:
    """Whether it tells only that evidence about the sidecar's command is being lost."""
    return seen.of_command and bool(seen.blind) and not seen.expects_progress


def _pid(seen: Observation) -> int:
    """A record whose writer was never seen alive has no checked pid, but its incarnation begins with one."""
    claimed = seen.incarnation.partition("-")[0]
    return seen.pid or (int(claimed) if seen.ending and claimed.isdecimal() else 0)


class Merger:
    """Joins all that is seen of one process, and remembers which parts went into which worker."""

    def __init__(self, launcher_name: str = "", keep_group: bool = False, advice: str = "") -> None:
        """`advice` is the status of a command from which, and from beneath which, nothing reports."""
        self._advice = advice
        self._launcher_name, self._keep_group = launcher_name, keep_group
        self._wholes: dict[str, str] = {}  # The incarnation that each absorbed record belongs to.
        self._owner = ""  # The incarnation that evidence is about.
        self._evidence: list[str] = []
        self._reruns = Reruns()
        # What the command turned out to be. It starts as the same after a restart, so that its name is stable.
        self._command: tuple[str, str, Role] | None = None
        self._registers_after: float | None = None  # How long the command last took to make its first call.

    def went_into(self, incarnation: str, *, or_evidence: bool = False) -> str:
        """Evidence about the command outlives each start of it, and so is a part of it only if asked for."""
        if or_evidence and incarnation in self._evidence:
            return self._owner
        return self._wholes.get(incarnation, incarnation)

    def merge(
        self, processes: Sequence[Observation], others: Sequence[Observation], now: float
    ) -> list[Observation]:
        """`processes` come from watchers of a pid. The last of them is the sidecar's command."""
        if processes and (not self._owner or processes[-1].role is Role.COMMAND):
            self._owner = processes[-1].incarnation
        if not self._owner:
            return [seen for seen in others if not _only_blind(seen)]
        others = self._reruns.regroup(others, self._owner)
        living = {process.pid: process.incarnation for process in processes if process.pid}
        commands = {process.pid for process in processes if process.role is Role.COMMAND}
        wholes: dict[str, str] = {}
        records: dict[str, Observation] = {}
        evidence, workers = [], []
        for seen in others:
            if seen.of_command:
                evidence.append(seen)
            elif seen.role is Role.CHILD and _pid(seen) in commands:
                workers.append(seen)  # A subinterpreter, which must not stand for its whole process.
            elif whole := self._wholes.get(seen.incarnation) or living.get(_pid(seen)):
                wholes[seen.incarnation] = whole
                if whole not in records or seen.started_at > records[whole].started_at:
                    records[whole] = seen
            else:
                workers.append(seen)
        self._wholes, self._evidence = wholes, [seen.incarnation for seen in evidence]

        merged = []
        for process in processes:
            if record := records.get(process.incarnation):
                process = with_record(process, record, now)
            if process.role is Role.COMMAND:
                process = self._identify(process, record is not None, workers)
            if process.incarnation == self._owner:
                process = with_evidence(process, evidence)
            if process.role is Role.COMMAND and not (record or workers or process.expects_progress):
                process = replace(process, status=process.status or self._advice)
            merged.append(process)
        return merged + workers

    def _identify(self, command: Observation, reports: bool, workers: Sequence[Observation]) -> Observation:
        if reports:
            self._command = command.name, command.group, Role.COMMAND
            since = command.expected_since
            self._registers_after = None if since is None else since - command.started_at
            return command
        if workers and (self._command is None or self._command[2] is not Role.LAUNCHER):
            # Records of an earlier start linger for a moment, and say nothing about this one.
            own = [w for w in workers if w.role is Role.WORKER and (self._command is None or not w.ending)]
            if own:
                group = command.group if self._keep_group else own[0].group
                self._command = self._launcher_name or command.name, group, Role.LAUNCHER
        if self._command is None:
            return command
        name, group, role = self._command
        if role is Role.COMMAND and self._registers_after is not None:
            # It reported before its restart, so a hang before its first call must not pass for health.
            since = command.started_at + self._registers_after
            command = replace(command, expects_progress=True, expected_since=since)
        return replace(command, name=name, group=group, role=role)
