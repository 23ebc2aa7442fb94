"""Watches processes of this host for a few seconds, with an agent that has no port, no folder and no monitor."""

import asyncio
import dataclasses
import hashlib
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from heartbeat.agent.agent import Agent, Draining
from heartbeat.agent.assembly.merging import Merger
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.view import OutsideView
from heartbeat.agent.poller import Poller
from heartbeat.agent.sources.process import ProcessSource
from heartbeat.agent.sources.record.borrowed import BorrowedRecords
from heartbeat.agent.stacks import py_spy
from heartbeat.cli.diagnose import choosing
from heartbeat.cli.diagnose.account import COUNTED, MOST_STACKS, Account, Gap
from heartbeat.cli.diagnose.processes import READ_SECONDS, Process, ProcessTable
from heartbeat.cli.diagnose.sidecars import Sidecar, sidecars_of
from heartbeat.core.errors import UsageError
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.report import Report
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import ENDED, FAILING, State
from heartbeat.core.model.tuning import Tuning
from heartbeat.core.model.verdict import GroupAdvice
from heartbeat.core.progress.judge import JudgeSettings
from heartbeat.core.progress.standing import seconds_stood
from heartbeat.core.progress.table import WorkerTable
from heartbeat.core.text import count, fold
from heartbeat.rpc.control import Standing
from heartbeat.system.resources import raise_open_file_limit
from heartbeat.system.tasks import in_thread

MOST_ROOTS = 512
OVERTIME = 10.0  # On a starved host the watch goes on for up to this long, until it has seen enough.
STACKS_WITHIN = 20.0
# An unclear case is watched for so much longer. That is enough for any standstill to reach its usual deadline.
LONGER = 65.0
_CLEAR_FOR = 3  # For so many seconds a case must stay clear, since one look may miss a standstill.
_ENOUGH_LOOKS = 6
_FIRST_LOOKS = 3  # It takes so many to find the ranks and see them twice.
_NCCL_ANSWERS_WITHIN = 6.0
_NEARLY = 1.5  # A standstill that is this close to its deadline is worth the wait.
_PASSING = 10.0  # A command that nobody named, and that ends younger than this, was no job.
# The agent has advice for this too, but that is about how to start a daemon.
_DENIED = Gap(
    "not allowed to read stacks and system calls (ptrace is denied)",
    "run this with sudo, or on other hosts with --remote 'sudo -n heartbeat'; a container needs CAP_SYS_PTRACE",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """With neither `pids` nor `slurm_job`, it is for this user's jobs."""

    seconds: float
    pids: Sequence[int] = ()
    slurm_job: str = ""
    native: bool = False


async def watch(request: Request, in_doubt: Callable[[Account], bool] | None = None) -> Account:
    """With `in_doubt`, it goes on while that holds of what it has seen, and a standstill is nearing its deadline."""
    raise_open_file_limit()
    table, host = ProcessTable.read(), socket.gethostname()
    gaps: list[Gap] = []
    own = table.by_pid.get(os.getpid())
    if own is None or procfs.link("/proc/self") not in ("", str(own.pid)):
        gap = Gap("/proc shows the processes of another pid namespace", "mount a /proc of this one")
        return Account(host=host, gaps=[gap])
    roots = _choose(table, own, request, gaps)
    chosen = table.families(roots)
    sidecars = sidecars_of(table, chosen)
    try:
        told = await _ask(sidecars, table, chosen)
        pids = (report.pid for reports in told.values() for report in reports if report.state not in ENDED)
        watched = {*filter(None, map(table.by_pid.get, pids)), *(sidecar.process for sidecar in told)}
        roots = choosing.beneath_sidecars(table, choosing.without(table, roots, watched))
        if not roots and not told:
            return Account(host=host, gaps=gaps)
        agent = _agent(table, roots, gaps)
        try:
            agent.start()
            await _wait(agent, request.seconds)
            if in_doubt:
                others = [report for reports in told.values() for report in reports]
                await _wait_longer(
                    agent, lambda: in_doubt(Account(host=host, reports=[*agent.table.reports, *others]))
                )
            told |= await _ask(list(told), table, chosen)
            agent.poll()
        finally:
            reports, sightings = agent.table.reports, agent.view.sightings
            threads = {worker.incarnation: worker.judge.stuck_thread for worker in agent.table.live()}
            agent.close()
        seen_at = time.monotonic()
        reports = [report for report in reports if request.pids or not _has_passed(report)]
        reports += [report for others in told.values() for report in others]
        stacks = await _stacks(reports, threads, {} if request.native else told, request.native)
    finally:
        for sidecar in sidecars:
            sidecar.close()
    return Account(
        host=host,
        identity=_identity(reports),
        reports=[replace(r, reason=_without_denial(r.reason, r.pid)) for r in reports],
        stacks={
            incarnation: dataclasses.replace(one, error=_DENIED.sentence)
            if py_spy.DENIED in one.error
            else one
            for incarnation, one in stacks.items()
        },
        blind={incarnation: _blindness(seen.blind) for incarnation, seen in sightings.items() if seen.blind},
        gaps=gaps,
        age=time.monotonic() - seen_at,
    )


def _choose(table: ProcessTable, own: Process, request: Request, gaps: list[Gap]) -> list[Process]:
    if request.pids:
        given = {
            pid: table.by_pid.get(pid) or table.by_pid.get(_process_of_thread(pid)) for pid in request.pids
        }
        if gone := [str(pid) for pid, process in given.items() if process is None]:
            mend = "find the pid with ps or pgrep; for a container, run this in it or give the host's pid"
            gaps.append(Gap(f"there is no process {', '.join(gone[:8])}{', …' if gone[8:] else ''}", mend))
        roots = choosing.with_peers(table, filter(None, given.values()))
        roots = choosing.without(table, roots, choosing.ourselves(table, own))
    elif request.slurm_job:
        roots = choosing.jobs_of_slurm(table, own, request.slurm_job)
    else:
        roots = choosing.jobs_of_user(table, own)
    if beyond := roots[MOST_ROOTS:]:
        left_out = f"{count(len(beyond), 'job')} beyond the limit of {MOST_ROOTS} were not watched"
        gaps.append(Gap(left_out, "name the pids that matter"))
    return roots[:MOST_ROOTS]


def _process_of_thread(thread: int) -> int:
    """htop and `top -H` show the ids of threads as if they were pids."""
    _, _, rest = procfs.read(f"/proc/{thread}/status").partition(b"\nTgid:")
    return int(rest.split()[0]) if rest else -1


async def _ask(
    sidecars: Sequence[Sidecar], table: ProcessTable, chosen: set[Process]
) -> dict[Sidecar, list[Report]]:
    asking = (in_thread(partial(sidecar.reports, table, chosen), "heartbeat-ask") for sidecar in sidecars)
    answers = await asyncio.gather(*asking)
    # Two sidecars may list one process, as when one runs beneath the other. The one that counts its progress speaks.
    listed = (report for reports in answers for report in reports if report.state not in ENDED)
    counted = {report.pid for report in listed if report.coverage in COUNTED}
    kept = ([r for r in reports if r.coverage in COUNTED or r.pid not in counted] for reports in answers)
    return {sidecar: reports for sidecar, reports in zip(sidecars, kept, strict=True) if reports}


def _agent(table: ProcessTable, roots: Sequence[Process], gaps: list[Gap]) -> Agent:
    def source_of(pid: int) -> list[ProcessSource]:
        try:
            return [ProcessSource(pid, presume_clean=True)]
        except UsageError:  # It has just ended.
            return []

    sources = {root.pid: procfs.within(READ_SECONDS, partial(source_of, root.pid)) for root in roots}
    if unread := [str(pid) for pid, found in sources.items() if found is None]:
        mend = "look for a dead mount or device, in dmesg and /proc/PID/stack"
        gaps.append(Gap(f"reading process {fold(unread)} hangs, so it may be stuck in the kernel", mend))
    records = BorrowedRecords({process.pid for process in table.families(roots)})
    poller = Poller([records, *(source for found in sources.values() for source in found or ())], Merger())
    workers = WorkerTable(JudgeSettings(hindsight=True), Tuning().retention, time.monotonic())
    nobody = _Nobody()
    return Agent(poller, workers, Draining(), lambda _: nobody, nobody.note, view=OutsideView(short=True))


async def _wait(agent: Agent, seconds: float) -> None:
    """The time counts from when the view has first seen everything, which on a busy host takes a while."""
    last = time.monotonic() + seconds + OVERTIME

    async def until_looks(looks: int) -> None:
        while agent.view.can_see and agent.view.looks < looks and time.monotonic() < last:
            await asyncio.sleep(0.05)

    began = time.monotonic()
    await until_looks(_FIRST_LOOKS)
    await asyncio.sleep(min(max(began + 1, time.monotonic()) - 1 + seconds, last) - time.monotonic())
    await until_looks(_ENOUGH_LOOKS)
    last = min(last, time.monotonic() + 2 * _NEARLY)
    while _is_decided_within(_NEARLY, agent) and time.monotonic() < last:
        await asyncio.sleep(0.05)
    agent.poll()  # Ranks that have only now been found to stand still get their question to NCCL too.
    last = time.monotonic() + _NCCL_ANSWERS_WITHIN
    while agent.nccl.busy and time.monotonic() < last:
        await asyncio.sleep(0.05)


async def _wait_longer(agent: Agent, in_doubt: Callable[[], bool]) -> None:
    """Go on watching for as long as the verdict is in doubt, and more time could settle it."""
    last, clear, before = time.monotonic() + LONGER, _CLEAR_FOR, _standing(agent)
    while (left := last - time.monotonic()) > 0:
        agent.poll()
        # A rank whose counts advance is always pending, with nothing said of it, and is not worth waiting for.
        sightings = agent.view.sightings.values()
        pending = any(seen.pending and (seen.what or not seen.seen_at) for seen in sightings)
        seen_too_little = agent.view.can_see and (agent.view.looks < _ENOUGH_LOOKS or pending)
        clear = 0 if (seen_too_little or _is_decided_within(left, agent)) and in_doubt() else clear + 1
        # A worker whose standstill has begun anew has moved, as a client does from one slow request to the next.
        went_on = any(since > before.get(worker, since) + 1 for worker, since in _standing(agent).items())
        if clear >= _CLEAR_FOR or (clear and went_on):
            return
        await asyncio.sleep(1 if clear else 0.5)


def _standing(agent: Agent) -> dict[str, float]:
    """Since when each worker has stood. A backlog begins anew with each caller's bytes, which is no progress."""
    seen = (
        (worker, one)
        for worker, one in agent.view.sightings.items()
        if one.standstill is not Standstill.BACKLOG
    )
    return {worker: one.since for worker, one in seen if one.since is not None}


def _is_decided_within(seconds: float, agent: Agent) -> bool:
    standing = (seen for seen in agent.view.sightings.values() if seen.since is not None)
    return any(
        0 <= allowed - seconds_stood(seen) <= seconds
        for seen in standing
        for allowed in (seen.deadline, seen.patience)
        if allowed
    )


def _has_passed(report: Report) -> bool:
    """Whether it was only a passing command, which has ended during the watch."""
    young = report.age - report.state_age < _PASSING
    return report.state in ENDED and not report.lockstep and (young or report.state is State.FINISHED)


async def _stacks(
    reports: Sequence[Report], threads: Mapping[str, int], told: Mapping[Sidecar, list[Report]], native: bool
) -> dict[str, Stacks]:
    """By incarnation. Which worker is to blame is not known here, so the likeliest go first."""
    living = [r for r in reports if r.state not in ENDED and (r.state in FAILING or not r.launcher)]
    living.sort(
        key=lambda r: (r.stance.doing is not Doing.STILL, r.state not in FAILING, r.stance.since is None)
    )
    wanted = {report.incarnation: report for report in living[:MOST_STACKS]}
    taker = py_spy.StackTaker(native=native)
    found: dict[str, Stacks] = {}

    async def take(report: Report) -> None:
        thread = threads.get(report.incarnation, 0)
        found[report.incarnation] = await taker.take(
            report.name, report.group, report.pid, thread, rank=report.rank
        )

    async def ask(sidecar: Sidecar, its_own: list[Report]) -> None:
        found.update(await in_thread(partial(sidecar.stacks, its_own), "heartbeat-ask"))
        await asyncio.gather(*(take(report) for report in its_own if report.incarnation not in found))

    asking = [
        ask(sidecar, [wanted.pop(r.incarnation) for r in its_own if r.incarnation in wanted])
        for sidecar, its_own in told.items()
    ]
    try:
        await asyncio.wait_for(asyncio.gather(*asking, *map(take, wanted.values())), STACKS_WITHIN)
    except TimeoutError:
        late = f"its stacks were not read within {STACKS_WITHIN:.0f} s"
        for report in living[:MOST_STACKS]:
            found.setdefault(report.incarnation, Stacks(worker=report.name, group=report.group, error=late))
    return found


def _without_denial(reason: str, pid: int) -> str:
    """That we may not trace is said once for all workers, so it is taken out of each one's reason."""
    return reason.removesuffix(f"; {py_spy.denied(pid)}") if py_spy.DENIED in reason else reason


def _blindness(why: str) -> Gap:
    if py_spy.DENIED in why:
        return _DENIED
    sentence, _, mend = why.partition("; ")
    return Gap(sentence, mend)


def _identity(reports: Sequence[Report]) -> str:
    """It is the same for one host that is reached under two names, so that its workers are counted once."""
    place = procfs.read("/proc/sys/kernel/random/boot_id") or os.urandom(8), procfs.link("/proc/self/ns/pid")
    return hashlib.sha256(ascii((place, sorted(r.incarnation for r in reports))).encode()).hexdigest()[:32]


class _Nobody:
    """Stands in for the agent's monitor. It allows no action."""

    def report(self, reports: Sequence[Report], revision: int) -> None: ...
    def advise(self, coordinator: str, groups: Sequence[GroupAdvice], valid_seconds: float) -> None: ...
    async def evidence_saved(self, group: str) -> None: ...
    def note(self, reason: str, group: str = "", worker: str = "") -> None: ...

    def standing(self, incarnation: str) -> Standing:
        return Standing(actionable=False, drain=False)
