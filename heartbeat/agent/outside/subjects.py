"""What the outside view needs to know of each worker, in order to decide how closely to look at it.

The view runs in a thread of its own, so it gets these small copies and does not read the agent's table.
"""

from typing import NamedTuple

from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import FAILING, State
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE
from heartbeat.core.progress.judge import Judge
from heartbeat.core.progress.silence import LEAD
from heartbeat.core.progress.table import WorkerTable


class Subject(NamedTuple):
    """A worker, as the view is told of it."""

    incarnation: str
    pid: int
    # The ids of its threads from which progress is due and has not come, the likeliest to hang first.
    threads: tuple[int, ...] = ()
    counted: bool = False  # Its own progress reports have a deadline, so the view need not time a standstill.
    lockstep: bool = False
    whole_job: bool = False  # All its peers are on this host.
    launcher: bool = False
    command: bool = False  # It is the command of `run`.
    moving: bool = False
    urgent: bool = False  # A verdict already depends on what is seen of it.
    reports: bool = False  # It tells who it is and how far it has come.
    stood_at: float | None = None  # When its present standstill began, by its counts.
    name: str = ""
    group: str = ""


def subjects_of(table: WorkerTable) -> list[Subject]:
    living = ((entry.report, entry.judge) for entry in table.entries.values() if entry.live)
    # Two workers have one process if one is a subinterpreter. The first speaks for it.
    by_pid = {
        report.pid: (report, judge) for report, judge in reversed(list(living)) if report and report.pid
    }
    return [_subject(report, judge) for report, judge in reversed(by_pid.values())]


def _subject(report: Report, judge: Judge) -> Subject:
    stance, counted = report.stance, judge.is_timed_by_counts
    reports = report.coverage in (Coverage.ADAPTER, Coverage.CALLS)
    if stance.doing is Doing.MOVING and report.state is State.HEALTHY:
        return Subject(
            report.incarnation,
            report.pid,
            lockstep=report.lockstep,
            command=report.command,
            moving=True,
            reports=reports,
        )
    # A rank's stacks are read ahead of its deadline, so that the first report of a standstill can say who waits.
    deadline = SHORTEST_DEADLINE if stance.first_time else report.deadline
    near = counted and report.lockstep and report.silence >= deadline - LEAD
    owing = [judge.stuck_thread or report.pid] if counted else []
    return Subject(
        report.incarnation,
        report.pid,
        threads=tuple(dict.fromkeys([*owing, *judge.doubts])),
        counted=counted,
        lockstep=report.lockstep,
        whole_job=report.local_world_size == report.world_size,
        launcher=report.launcher,
        command=report.command,
        urgent=near or bool(judge.doubts) or report.state in FAILING or report.state is State.DRAINING,
        reports=reports,
        stood_at=judge.stood_at if counted else None,
        name=report.name,
        group=report.group,
    )
