"""A place in a pool is one row, however often its process is replaced.

Pools recycle their processes, and some fork one for each job. So a child that ends normally is not listed as
finished. Its row waits a few seconds, idle, for the next child of that name, which goes on with the row's
incarnation and counts: to the table and the monitor nothing has happened. If none comes, the row goes,
unless its processes have done one job each: those come only when there is work, so it stays while their parent lives.

A crash is shown as ever, and the next child of that name is a restart. Pools replace a process within moments, so
the successor is listed only after a few seconds: until then nobody might have seen the crash.

A row outlasts a restart of the agent too. The records of its earlier processes are gone by then, so the agent saves
what they came to as the row's `Origin`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from heartbeat.core.limits import PHASE_NAMES, WORK_NAMES, WORKERS_PER_AGENT
from heartbeat.core.model.observation import Observation, Outcomes, PhaseTotals, Role
from heartbeat.core.model.origin import Origin
from heartbeat.core.model.work import Work
from heartbeat.core.progress.endings import EXEC, is_normal

_HANDOVER = 5.0  # How long a row waits for a successor, and a successor for the row.
_FOUND_AGAIN_WITHIN = 60.0  # A node agent reads no record until the API server has listed its pods.
_Key = tuple[str, str]  # Group and name.


@dataclass(slots=True)
class _Row:
    incarnation: str  # As the table knows it: that of the row's first process.
    since: float  # When its present process was first seen.
    latest: Observation  # Of that process.
    earlier: Observation | None = None  # The last process before this one, with the counts of all before.
    ended_at: float | None = None
    listed: bool = False
    final: bool = False  # It is to have no successor, so its ending is shown.


class Pools:
    def __init__(self) -> None:
        # Processes that no row shows any more. Their sources may forget them.
        self.replaced: set[str] = set()
        self._rows: dict[str, _Row] = {}  # By the incarnation of the present process.
        self._crashed_at: dict[_Key, float] = {}
        # The counts of rows that went, should their names come back.
        self._gone: dict[_Key, Observation] = {}
        # The rows of the agent before this one that have yet to meet their process, by their incarnation.
        # With each comes whether it had ended.
        self._saved: dict[str, tuple[Origin, bool]] = {}
        self._began_at = math.inf

    def resume(self, incarnation: str, origin: Origin, *, ended: bool) -> None:
        self._saved[incarnation] = origin, ended

    def origins(self) -> dict[str, Origin]:
        """Of the rows that are listed, or may be again in a moment, by their incarnation."""
        saved = {incarnation: origin for incarnation, (origin, _) in self._saved.items()}
        return saved | {row.incarnation: _origin(row) for row in self._rows.values() if row.listed}

    def went_into(self, process: str) -> str:
        return self._rows[process].incarnation if process in self._rows else process

    def told_to_stop(self, process: str) -> None:
        if process in self._rows:
            self._rows[process].final = True

    def fold(
        self, observations: Sequence[Observation], now: float, *, over: bool = False
    ) -> list[Observation]:
        """`over`: the sidecar's command has ended, so no successor will come."""
        children = [seen for seen in observations if seen.role is Role.CHILD]
        self._began_at = min(self._began_at, now)
        if now - self._began_at > _FOUND_AGAIN_WITHIN:
            self._saved.clear()
        if not (children or self._rows or self.replaced):
            return list(observations)
        present = {seen.incarnation for seen in children}
        self.replaced &= present
        self._rows = {process: row for process, row in self._rows.items() if process in present}
        self._crashed_at = {key: at for key, at in self._crashed_at.items() if now - at < _HANDOVER}
        # Celery and Dramatiq reload by exec, and then start children of the same names.
        ended = {seen.incarnation for seen in observations if seen.ending and seen.ending.detail != EXEC}
        by_name: dict[_Key, list[Observation]] = {}
        children.sort(key=lambda seen: seen.started_at)
        if self._saved:
            self._take_up_saved_rows(children, now)
        for seen in children:
            if seen.incarnation not in self.replaced:
                self._rows.setdefault(seen.incarnation, _Row(seen.incarnation, now, seen)).latest = seen
                by_name.setdefault((seen.group, seen.name), []).append(seen)
        shown = [seen for seen in observations if seen.role is not Role.CHILD]
        for key, namesakes in by_name.items():
            taken = crashes = False
            for seen in self._hand_over(key, namesakes):
                row = self._rows[seen.incarnation]
                row.final |= over or seen.parent in ended
                # On a reload the new process starts before the old one has ended.
                if taken and not row.listed and not seen.ending and now - row.since < _HANDOVER:
                    continue
                if seen.ending and not is_normal(seen, seen.ending):
                    if row.ended_at is None:
                        row.ended_at = self._crashed_at[key] = now
                        crashes = True
                elif key in self._crashed_at and not row.final and (crashes or not row.listed):
                    if row.listed:
                        # It ran for long beside the process that has now crashed, so its own name got a suffix.
                        # The table gives a crashed worker's name only to a new one, so we present it as new.
                        row.incarnation, row.listed = f"{row.incarnation}+", False
                    continue
                taken |= not seen.ending
                if listed := self._show(key, row, seen, now):
                    row.listed = True
                    shown.append(listed)
        return shown

    def _take_up_saved_rows(self, children: Sequence[Observation], now: float) -> None:
        """Each goes to the process that had it, or if that was replaced meanwhile, to the next one in its place."""
        new = {
            seen.incarnation: seen
            for seen in children
            if seen.incarnation not in self._rows and seen.incarnation not in self.replaced
        }
        saved = sorted(self._saved.items(), key=lambda item: item[1][0].process not in new) if new else ()
        for incarnation, (origin, ended) in saved:
            heirs = (seen for seen in new.values() if not ended and _is_in_place(seen, origin))
            if seen := new.get(origin.process) or next(heirs, None):
                del self._saved[incarnation], new[seen.incarnation]
                row = self._rows[seen.incarnation] = _Row(incarnation, now, seen, listed=True)
                if incarnation != seen.incarnation or origin.phases or origin.outcomes:
                    row.earlier = replace(
                        seen, started_at=origin.started_at, phases=origin.phases, outcomes=origin.outcomes
                    )

    def _hand_over(self, key: _Key, namesakes: list[Observation]) -> list[Observation]:
        """Pass the row of each process that has ended normally to the next. Returns the processes that are left."""
        left: list[Observation] = []
        for seen in namesakes:
            row = self._rows[seen.incarnation]
            if left and self._gives_way(left[-1]):
                before = left.pop()
                theirs = self._retire(before)
                inherited = _total(theirs, before)
                row.earlier = _sum(inherited, row.earlier) if row.earlier else inherited
                row.incarnation, row.listed = theirs.incarnation, theirs.listed
            elif not row.listed and row.earlier is None:
                row.earlier = self._gone.pop(key, None)
            left.append(seen)
        if len(left) > 1 and not left[-2].ending and self._gives_way(left[-1]):
            # It came and went while the one before it lives on, or has yet to be told dead. Its work counts there.
            passing = left.pop()
            counts, row = _total(self._retire(passing), passing), self._rows[left[-1].incarnation]
            row.earlier = _total(row, replace(counts, started_at=left[-1].started_at))
        return left

    def _gives_way(self, seen: Observation) -> bool:
        return bool(seen.ending and is_normal(seen, seen.ending)) and not self._rows[seen.incarnation].final

    def _retire(self, seen: Observation) -> _Row:
        self.replaced.add(seen.incarnation)
        return self._rows.pop(seen.incarnation)

    def _show(self, key: _Key, row: _Row, seen: Observation, now: float) -> Observation | None:
        total = _total(row, seen)
        if not self._gives_way(seen):
            return total
        row.ended_at = now if row.ended_at is None else row.ended_at
        one_job = seen.outcomes is not None and seen.outcomes.completed + seen.outcomes.failed == 1
        if now - row.ended_at < _HANDOVER or (one_job and row.earlier is not None and seen.parent_lives):
            return replace(total, ending=None, pid=0, activities=(), backlog=0, failure="", fault="")
        self._retire(seen)
        self._gone[key] = total
        if len(self._gone) > WORKERS_PER_AGENT:
            del self._gone[next(iter(self._gone))]
        return None


def _origin(row: _Row) -> Origin:
    seen, before = row.latest, row.earlier
    origin = Origin(seen.incarnation, (seen.group, seen.name), seen.parent, (before or seen).started_at)
    return replace(origin, phases=before.phases, outcomes=before.outcomes) if before else origin


def _is_in_place(seen: Observation, origin: Origin) -> bool:
    return (seen.group, seen.name) == origin.place and seen.parent == origin.parent


def _total(row: _Row, seen: Observation) -> Observation:
    """The present process as its row shows it. Deadlines are learned only from phases that have run a few times."""
    total = _sum(row.earlier, seen) if row.earlier else seen
    return total if total.incarnation == row.incarnation else replace(total, incarnation=row.incarnation)


def _sum(earlier: Observation, seen: Observation) -> Observation:
    phases = dict(earlier.phases)
    for name, own in seen.phases.items():
        if name in phases or len(phases) < PHASE_NAMES:
            before = phases.get(name, PhaseTotals(0, 0.0))
            phases[name] = PhaseTotals(before.completed + own.completed, before.seconds + own.seconds)
    return replace(
        seen,
        started_at=earlier.started_at,
        progress_at=earlier.progress_at if seen.progress_at is None else seen.progress_at,
        phases=phases,
        outcomes=_add(earlier.outcomes, seen.outcomes),
    )


def _add(before: Outcomes | None, own: Outcomes | None) -> Outcomes | None:
    if before is None or own is None:
        return before or own
    by_name = dict(before.by_name)
    for name, work in own.by_name.items():
        if name in by_name or len(by_name) < WORK_NAMES:
            by_name[name] = by_name.get(name, Work()) + work
    completed, failed = before.completed + own.completed, before.failed + own.failed
    return replace(own if own.error else before, completed=completed, failed=failed, by_name=by_name)
