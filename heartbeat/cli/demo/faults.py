"""Each fault of the demo: how it is done, the verdict that must follow, and how it is undone."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from heartbeat.cli.demo.fleet import BACKUP, CONSUMERS, IDLE, JOB, POOL, RANKS, DemoFleet
from heartbeat.client.server import Status
from heartbeat.core.model.states import Flag, State

_WELL = dict.fromkeys([*RANKS, *CONSUMERS, BACKUP, *POOL], State.HEALTHY) | {IDLE: State.IDLE}
_WARM_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Fault:
    what: str
    inject: Callable[[DemoFleet], None]
    seen: Callable[[Status], bool]
    mend: str
    undo: Callable[[DemoFleet], None]
    group: str = JOB
    script: str = ""  # The verdict should quote a line of it.


def is_well(status: Status) -> bool:
    # Under --loop a worker fails again and again, and is rightly flagged as flapping.
    flags = {flag for worker in status.workers for flag in worker.flags} - {Flag.FLAPPING}
    warm = all((worker.step or 0) >= _WARM_STEPS for worker in status.workers if worker.name in RANKS)
    warm &= all(worker.work_completed for worker in status.workers if worker.name in POOL)
    return _states_are(status, {}) and warm and not flags and not any(g.failing for g in status.groups)


def _states_are(status: Status, unusual: Mapping[str, State]) -> bool:
    states = {worker.name: worker.state for worker in status.workers}
    # A process of the pool is idle between two tasks.
    states |= {name: State.HEALTHY for name in POOL if states.get(name) is State.IDLE}
    return states == {**_WELL, **unusual}


def _blames(culprit: str, state: State) -> Callable[[Status], bool]:
    def seen(status: Status) -> bool:
        named = any(group.name == JOB and list(group.culprits) == [culprit] for group in status.groups)
        return named and _states_are(status, dict.fromkeys(RANKS, State.WAITING) | {culprit: state})

    return seen


def _task_hangs(status: Status) -> bool:
    culprits = [name for group in status.groups if group.name == BACKUP for name in group.culprits]
    return len(culprits) == 1 and culprits[0] in POOL and _states_are(status, {culprits[0]: State.STALLED})


def _flagged(status: Status, flag: Flag) -> set[str]:
    return {worker.name for worker in status.workers if flag in worker.flags}


def _nan_traced(status: Status) -> bool:
    named = any(group.name == JOB and "rank-3" in group.summary for group in status.groups)
    return named and _flagged(status, Flag.NONFINITE) == set(RANKS)


def _node_lost(status: Status) -> bool:
    behind = [name for name, node in (RANKS | CONSUMERS).items() if node == "node2"]
    return _states_are(status, dict.fromkeys(behind, State.UNREACHABLE))


def _restart_with_good_data(stage: DemoFleet) -> None:
    stage.spoil("rank-3", "")
    stage.start_job()


FAULTS = {
    "auto": Fault(
        what="A task of backup.py blocks on a lock. That program has no line of Heartbeat's: run --auto watches it.",
        inject=lambda stage: stage.lock_data("orders"),
        seen=_task_hangs,
        group=BACKUP,
        script="backup.py",
        mend="The lock is released.",
        undo=DemoFleet.unlock_data,
    ),
    "hang": Fault(
        what="The data loader of rank-2 blocks on a lock, and all four ranks stop.",
        inject=lambda stage: stage.lock_data("rank-2"),
        seen=_blames("rank-2", State.STALLED),
        script="train.py",
        mend="The lock is released.",
        undo=DemoFleet.unlock_data,
    ),
    "slow": Fault(
        what="rank-1 takes four times as long for its share, and all four ranks slow down.",
        inject=lambda stage: stage.spoil("rank-1", "slow"),
        seen=lambda status: _flagged(status, Flag.STRAGGLER) == {"rank-1"},
        mend="rank-1 is quick again.",
        undo=lambda stage: stage.spoil("rank-1", ""),
    ),
    "nan": Fault(
        what="rank-3 reads a bad batch, and one step later every rank's loss is NaN.",
        inject=lambda stage: stage.spoil("rank-3", "nan"),
        seen=_nan_traced,
        mend="The job is restarted.",
        undo=_restart_with_good_data,
    ),
    "stop": Fault(
        what="rank-0 gets SIGSTOP.",
        inject=lambda stage: stage.processes.send("rank-0", signal.SIGSTOP),
        seen=_blames("rank-0", State.FROZEN),
        mend="rank-0 gets SIGCONT.",
        undo=lambda stage: stage.processes.send("rank-0", signal.SIGCONT),
    ),
    "kill": Fault(
        what="rank-1 gets SIGKILL.",
        inject=lambda stage: stage.kill("rank-1"),
        seen=_blames("rank-1", State.CRASHED),
        mend="The job is restarted.",
        undo=DemoFleet.start_job,
    ),
    "agent": Fault(
        what="The second agent gets SIGKILL. Its workers go on.",
        inject=lambda stage: stage.kill("node2"),
        seen=_node_lost,
        mend="The agent is started again, and finds its workers.",
        undo=lambda stage: stage.start_agent("node2"),
    ),
}
