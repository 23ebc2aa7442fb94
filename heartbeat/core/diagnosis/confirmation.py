"""Whether a group's trouble is worth waking someone.

A state tells at once what is seen, and a stall shows in about 10 s. Most such stalls are a first evaluation or a
slow save, so a page needs more. How much more depends on the evidence:

- A death, a stopped process, a worker that says it is unhealthy, a lost agent, an overrun of a deadline that the
  user set (the start-up timeout is one) and a proven deadlock leave no doubt. They are confirmed at once.
- An overrun of a learned deadline is confirmed when the stall has lasted `confirm_after`. A worker that is plainly
  working is not stalled in the first place (core/progress/work.py).
- A target that has never answered may be a host that is still booting. It gets the start-up timeout.
- SIGTERM is how schedulers move and remove the workers of a pool, so such a death confirms nothing by itself.

A pool with `min_up` is judged as a whole instead: it is confirmed when fewer are up, whoever is missing and why. A
worker whose failure is still in doubt counts as up. The ranks of a job need each other, so they have no `min_up`.
"""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from heartbeat.core.model.states import ENDED, FAILING, UP, State
from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.model.verdict import Diagnosis, Member

_SIGTERM = 15


class Confirmation(NamedTuple):
    confirmed: bool = False
    workers: frozenset[str] = frozenset()  # The failing workers for which it is.
    remark: str = ""  # For the group's summary.
    unsettled: bool = False  # Time alone can confirm it, though the group may not be failing.


class Confirmer:
    """Follows one group from one diagnosis to the next."""

    def __init__(self, now: float) -> None:
        self._first_seen = now
        self._had_enough = False  # It has had its `min_up`, so it is not just starting.
        self._job_stalled_at: float | None = None
        self._job_confirmed = False

    def review(
        self,
        members: Sequence[Member],
        diagnosis: Diagnosis,
        tuning: Tuning,
        now: float,
        never_answered: Collection[str] = (),
    ) -> Confirmation:
        """`members` carry their published verdicts. `never_answered` names those that stand for such a target."""
        failing = [member for member in members if member.verdict.state in FAILING]
        sure = [member for member in failing if _is_sure(member, tuning, now, member.name in never_answered)]
        if ranks := [member for member in members if member.report.lockstep]:
            sure = [member for member in sure if member.report.lockstep or not _was_terminated(member)]
            if self._job_is_confirmed(ranks, diagnosis, bool(failing), tuning, now):
                sure += [member for member in failing if member.report.lockstep]
        elif tuning.min_up is not None:
            return self._review_pool(members, failing, sure, tuning.min_up, tuning, now)
        else:
            self._job_confirmed = False
            sure = [member for member in sure if not _was_terminated(member)]
        confirmed = diagnosis.state in FAILING and (bool(sure) or self._job_confirmed)
        return Confirmation(confirmed, frozenset(member.name for member in sure if confirmed))

    def _job_is_confirmed(
        self, ranks: list[Member], diagnosis: Diagnosis, any_failing: bool, tuning: Tuning, now: float
    ) -> bool:
        """For the job as a whole: its culprit can change while it stands still, or be out of our view."""
        stopped = [rank for rank in ranks if rank.verdict.state in (State.STALLED, State.WAITING)]
        if diagnosis.state not in FAILING or not stopped:
            self._job_stalled_at, self._job_confirmed = None, False
            return False
        if self._job_stalled_at is None:
            self._job_stalled_at = now
        self._job_confirmed = (
            self._job_confirmed
            or diagnosis.deadlock
            # In a sidecar, the fleet monitor's word that a rank on another host is down.
            or (diagnosis.state is not State.STALLED and not any_failing)
            or (diagnosis.state is State.STALLED and now - self._job_stalled_at >= tuning.confirm_after)
            or any(rank.report.state is State.STALLED and rank.report.actionable for rank in stopped)
        )
        return self._job_confirmed

    def _review_pool(
        self,
        members: Sequence[Member],
        failing: list[Member],
        sure: list[Member],
        min_up: MinUp,
        tuning: Tuning,
        now: float,
    ) -> Confirmation:
        workers = [member for member in members if not member.report.launcher]
        needed = min_up.count or math.ceil(min_up.percent * _size(workers) / 100)
        up = sum(member.verdict.state in UP for member in workers)
        if up >= needed:
            self._had_enough = True
            return Confirmation()
        down = frozenset(member.name for member in sure if not member.report.launcher)
        in_doubt = sum(not member.report.launcher for member in failing) - len(down)
        starting = not self._had_enough and not down and now - self._first_seen < tuning.startup_timeout
        confirmed = up + in_doubt < needed and not starting
        remark = f"{up} up, and min-up is {needed}"
        return Confirmation(confirmed, down if confirmed else frozenset(), remark, unsettled=starting)


def _is_sure(member: Member, tuning: Tuning, now: float, never_answered: bool) -> bool:
    """Whether a failing worker is beyond doubt down."""
    if never_answered:
        return now - member.since >= tuning.startup_timeout
    if member.verdict.state is not State.STALLED:
        return True
    overran = member.report.state is State.STALLED and (member.report.declared or member.report.actionable)
    return overran or now - member.since >= tuning.confirm_after


def _was_terminated(member: Member) -> bool:
    return member.verdict.state is State.CRASHED and member.report.signal == _SIGTERM


def _size(workers: Sequence[Member]) -> int:
    """The size of a pool: the most workers that it has had at once, leaving out those that finished.

    Where replacements get new names, the dead stay listed beside them. Counting both would make a pool that is
    whole again look half down.
    """
    changes = []
    for worker in workers:
        report = worker.report
        if report.state is not State.FINISHED:
            changes.append((worker.seen_at - report.age, 1))
            if report.state in ENDED:
                changes.append((worker.seen_at - report.state_age, -1))
            elif worker.verdict.state is State.UNREACHABLE and report.state is not State.STARTING:
                changes.append((worker.since, -1))
    changes.sort(key=lambda change: (change[0], -change[1]))
    return max(accumulate(step for _, step in changes), default=0)
