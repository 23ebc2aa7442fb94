"""The work of one pool, or of one worker that is in none: what has ended, and whether a late task is slow or stuck.

A pool's processes run the same tasks, so they learn their deadlines together, and one that goes on speaks for all.
A task that is past a deadline which we only guessed is one of these:

- Slow, if other work was completed since it began. Its worker gets a flag, and is not stalled.
- One of a jam, if enough tasks are late and none was completed since the last of them began. Users suffer from a jam.
  Among all names together, one late task is enough if other work is known to wait, and two if no process of the pool
  is free. A single name can jam while there is room for other work, but that takes three: two may be slow by chance.
- Otherwise stalled on its own, which may still be slowness. It is given much longer before anyone is woken.
"""

import math
from collections.abc import Mapping, Sequence

from heartbeat.core.limits import WORK_NAMES
from heartbeat.core.model.doing import Standstill
from heartbeat.core.model.observation import Observation, Role
from heartbeat.core.model.work import Work
from heartbeat.core.progress.deadline import NOTABLE_GAP, SHORTEST_DEADLINE, Gaps
from heartbeat.core.progress.failures import Failures
from heartbeat.core.progress.look import Look, rests
from heartbeat.core.progress.silence import Basis, Silence

_JAM_OF_ONE_NAME = 3
_NONE = Work()


class Workload:
    def __init__(self, gaps: Gaps) -> None:
        self.gaps = gaps
        self.failures = Failures()
        self.runs: dict[str, int] = {}  # By phase: how often it has ended, in all its workers so far.
        self._completed_at: dict[str | None, float] = {}  # By name, and under None for work of any name.
        self._free_at = -math.inf  # When one of its processes was last seen with nothing to do.
        # By incarnation: when it was judged, and its late tasks.
        self._late: dict[str, tuple[float, list[Silence]]] = {}

    def note(self, seen: Observation, last: Observation | None, now: float) -> dict[str, Work]:
        """Take one worker's observation, and return the work that has ended in it since its `last`."""
        if not last or seen.phases != last.phases or seen.outcomes != last.outcomes:
            before = _runs(last) if last else {}
            for name, runs in _runs(seen).items():
                if name in self.runs or len(self.runs) < 2 * WORK_NAMES:
                    # It may have joined the pool late, with runs that were not counted here.
                    self.runs[name] = max(self.runs.get(name, 0) + max(runs - before.get(name, 0), 0), runs)
        # What a worker did long before we first saw it says nothing of the present.
        fresh = seen.outcomes != last.outcomes if last else now - seen.started_at < SHORTEST_DEADLINE
        ended = _since(_counts(last) if last else {}, _counts(seen)) if fresh else {}
        ended = {name: work for name, work in ended.items() if name in self.runs or not name}
        if completed := [name for name, work in ended.items() if work.completed]:
            self._completed_at |= dict.fromkeys((*completed, None), now)
        return ended

    def weigh(self, silences: Sequence[Silence], look: Look, startup_timeout: float) -> Sequence[Silence]:
        """Say what each of one worker's late tasks is."""
        seen, sighting, now = look.seen, look.sighting, look.now
        if not seen.activities:
            self._free_at = now
        self._late.pop(seen.incarnation, None)
        late = [one for one in silences if self._is_late_task(one, seen)]
        if not late:
            return silences
        self._late = {other: told for other, told in self._late.items() if now - told[0] <= NOTABLE_GAP}
        self._late[seen.incarnation] = now, late
        waits = seen.backlog > 0 or (sighting.standstill is Standstill.BACKLOG and sighting.since is not None)
        jams = self._jams(waits, now)
        weighed = {}
        for one in late:
            jammed = None in jams or one.name in jams
            limited = now < one.activity.limit_at + NOTABLE_GAP and one.activity.limit_at > 0
            kind = Standstill.LIMITED if limited else Standstill.BACKLOG if jammed else Standstill.TASK
            task = one._replace(standstill=kind)
            slow = not jammed and self._went_on(None, one.began) and not task.is_sure(startup_timeout)
            weighed[id(one)] = task._replace(slow=slow)
        return [weighed.get(id(one), one) for one in silences]

    def _is_late_task(self, silence: Silence, seen: Observation) -> bool:
        """A phase of the job's own is one of many tasks, and no loop, if another thread has been through it since."""
        if not silence.overdue or silence.basis is Basis.DECLARED:
            return False
        own = not (seen.lockstep or seen.role is Role.CHILD or silence.activity.advances)
        return bool(silence.activity.unit) or (own and self._went_on(silence.name, silence.began))

    def _jams(self, waits: bool, now: float) -> set[str | None]:
        """The names whose late tasks are a jam. None stands for all. `waits`: other work is known to wait."""
        starts: dict[str | None, list[float]] = {}
        for task in (task for _, tasks in self._late.values() for task in tasks):
            for name in task.name, None:
                starts.setdefault(name, []).append(task.began)
        of_any_name = 1 if waits else 2 if now - self._free_at > NOTABLE_GAP else math.inf
        return {
            name
            for name, began in starts.items()
            if len(began) >= (of_any_name if name is None else _JAM_OF_ONE_NAME)
            and not self._went_on(name, max(began))
        }

    def _went_on(self, name: str | None, since: float) -> bool:
        """An ending is seen a moment late, so one that comes right after that time may have come before it."""
        return self._completed_at.get(name, -math.inf) > since + NOTABLE_GAP


def between_tasks(seen: Observation, now: float) -> bool:
    """A busy server is mostly seen between two requests, and it would mislead to call that idle."""
    handed_out = seen.outcomes is not None and rests(seen) and not seen.activities
    return handed_out and seen.progress_at is not None and now - seen.progress_at < NOTABLE_GAP


def _counts(seen: Observation) -> Mapping[str, Work]:
    outcomes = seen.outcomes
    return (outcomes.by_name or {"": Work(outcomes.completed, outcomes.failed)}) if outcomes else {}


def _runs(seen: Observation) -> dict[str, int]:
    """Only the first names have totals as phases."""
    runs = {name: work.completed + work.failed for name, work in _counts(seen).items() if name}
    return runs | {name: totals.completed for name, totals in seen.phases.items()}


def _since(before: Mapping[str, Work], after: Mapping[str, Work]) -> dict[str, Work]:
    pairs = ((name, before.get(name, _NONE), new) for name, new in after.items())
    return {
        name: Work(max(new.completed - old.completed, 0), max(new.failed - old.failed, 0))
        for name, old, new in pairs
        if new.completed > old.completed or new.failed > old.failed
    }
