"""Times the silences of one incarnation by its own reports of progress, and learns deadlines from those that end.

A silence that has ended is a gap. docs/reference/states.md has the order in which deadlines apply.
"""

from collections.abc import Mapping

from heartbeat.core.limits import WORK_NAMES
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.observation import Activity, Observation
from heartbeat.core.model.waits import PEERS
from heartbeat.core.model.work import Work
from heartbeat.core.progress.deadline import NOTABLE_GAP, RARE, SHORTEST_DEADLINE, WIDE
from heartbeat.core.progress.look import Look, busy, is_starting, rests
from heartbeat.core.progress.settings import JudgeSettings
from heartbeat.core.progress.silence import LEAD, Basis, Silence
from heartbeat.core.progress.workload import Workload

_ENOUGH_HISTORY = 3
_MOST_DOUBTED = 8  # Threads of one worker that are watched for signs of work.
# Time spent waiting for peers is learned apart, so that another rank's stall does not lengthen the deadlines
# for this one's own work. No phase can have this name.
_FOR_PEERS = "\0peers"

_Key = tuple[int, str, float]  # A thread, its phase and its last progress.


class Timer:
    def __init__(self, settings: JudgeSettings, workload: Workload) -> None:
        self.workload = workload  # It has what is learned, and is shared if the worker is one of a pool.
        self.doubts: list[int] = []  # The threads that are `doubted`.
        self._settings = settings
        self._counts_from = float("-inf")  # No silence before then is held against the worker.
        self._learns_from = float("-inf")  # Gaps that began before then are not the worker's usual ones.
        self._latest: dict[_Key, Silence] = {}
        # Operations with peers can break a gap into pieces, and the longest piece is the one to learn. With it is
        # whether it was spent in such an operation.
        self._longest: dict[_Key, tuple[Silence, bool]] = {}
        self._watched: dict[str, int] = {}  # Gaps whose end was seen, by phase.
        self._joined_late: bool | None = None
        # The phase, and its history, when signs of work last covered a gap.
        self._worked_at: tuple[str, int] | None = None

    def gravest(self, look: Look, ended: Mapping[str, Work]) -> Silence | None:
        """The silence that is nearest to its deadline, or furthest past it. None if no progress is due.

        `ended` is the work that has ended since the last look.
        """
        seen, last, startup_timeout = look.seen, look.last, self._settings.startup_timeout
        if seen.stopped or seen.blind or (last and (last.stopped or last.blind)):
            self._counts_from = self._learns_from = look.now  # It could not run, or could not be seen.
        elif look.held or seen.ending:
            self._learns_from = look.now
        self.doubts = []
        if not seen.expects_progress or seen.blind:
            return None
        silences = self.workload.weigh(self._measure(look, ended), look, startup_timeout)
        gravest = max(silences, key=Silence.gravity, default=None)
        if gravest and look.draining and not seen.ending and gravest.deadline < startup_timeout:
            # A last checkpoint takes longer than its usual work, and the grace period limits it anyway.
            return Silence(gravest.activity, gravest.began, gravest.seconds, startup_timeout, Basis.STARTUP)
        return gravest

    def _measure(self, look: Look, ended: Mapping[str, Work]) -> list[Silence]:
        """One for each activity in which progress is due."""
        seen, now = look.seen, look.now
        if self._joined_late is None:
            self._joined_late = (
                look.pauses.watched(seen.started_at, now) < now - seen.started_at - NOTABLE_GAP
            )
        owing = [((one.thread, one.phase, one.progress_at), one) for one in _owing(seen, self._settings)]
        if gaps := [self._longest.pop(key) for key in self._longest.keys() - dict(owing).keys()]:
            self._learn(gaps, look, ended)
        before, self._latest = self._latest, {}
        silences, with_peers = [], _has_open_operation(seen)
        for key, activity in owing:
            silence, thread = self._time(activity, look), activity.thread or seen.pid
            if silence.seconds >= LEAD and not with_peers and self._may_be_working(silence, seen):
                self.doubts.append(thread)
                silence = self._allow_for_work(silence, before.get(key), thread, look)
            self._latest[key] = silence
            if key not in self._longest or silence.seconds >= self._longest[key][0].seconds:
                self._longest[key] = silence, with_peers
            silences.append(silence)
        return silences

    def _time(self, activity: Activity, look: Look) -> Silence:
        seen, now, began = look.seen, look.now, _last_moved(activity, look.seen)
        counted_from = max(began, self._counts_from)
        seconds = now - counted_from if self._settings.hindsight else look.pauses.watched(counted_from, now)
        if is_starting(seen):
            deadline = max(self._settings.startup_timeout, seen.least_deadline)
            return Silence(activity, began, seconds, deadline, Basis.STARTUP)
        return Silence(activity, began, seconds + seen.silent_before, *self._deadline(activity, seen, now))

    def _deadline(self, activity: Activity, seen: Observation, now: float) -> tuple[float, Basis]:
        settings, gaps = self._settings, self.workload.gaps
        if declared := settings.declared_for(activity):
            return declared, Basis.DECLARED
        if activity.patient:
            return max(settings.startup_timeout, settings.stall_timeout or 0.0), Basis.STARTUP
        if seen.progress_at is not None and (declared := seen.timeout or settings.stall_timeout):
            return declared, Basis.DECLARED
        history = self._history(activity, seen)
        deadline = max(gaps.deadline(activity.phase, now, history), seen.least_deadline)
        if history < _ENOUGH_HISTORY and not activity.idle:
            return max(settings.startup_timeout, deadline), Basis.STARTUP
        if _has_open_operation(seen):
            deadline = max(deadline, gaps.deadline(_FOR_PEERS, now, _rounds(seen)))
        if self._joined_late and self._watched.get(activity.phase, 0) < _ENOUGH_HISTORY and not activity.idle:
            # Nobody watched its gaps, and only their mean is known.
            deadline = max(deadline, WIDE * _mean_gap(activity, seen))
        return deadline, Basis.LEARNED

    def _history(self, activity: Activity, seen: Observation) -> int:
        """How many gaps the phase has had. The worker's own counts cover those too short to be sampled."""
        watched = self._watched.get(activity.phase, 0)
        if activity.phase:
            return max(activity.advances, self.workload.runs.get(activity.phase, 0), watched)
        # A few different phases in a row are a start-up, not yet a loop.
        return _rounds(seen) - 1 if seen.phases else max(_rounds(seen) - 1, watched)

    def _learn(self, gaps: list[tuple[Silence, bool]], look: Look, ended: Mapping[str, Work]) -> None:
        seen, now = look.seen, look.now
        late = [gap.began for gap, _ in gaps if gap.overdue]
        if late and max(late) - min(late) > NOTABLE_GAP:
            # They began apart and ended together, so an outage held them. Learning it would blind us to the next.
            self._learns_from = now
        for gap, with_peers in gaps:
            activity, phase, work = gap.activity, gap.activity.phase, ended.get(gap.name)
            failed = work and work.failed >= work.completed  # Then its length is not a usual one.
            if failed or activity.patient or self._was_rare_work(gap, seen):
                continue
            if phase in self._watched or len(self._watched) <= 2 * WORK_NAMES:
                self._watched[phase] = self._watched.get(phase, 0) + 1
            if seen.progress_at is not None and self._learns_from < activity.progress_at < now - NOTABLE_GAP:
                until_now = look.pauses.watched(_last_moved(activity, seen), now)
                seconds = max(gap.seconds, until_now - max(now - seen.progress_at, 0.0))
                if with_peers:
                    self.workload.gaps.add(_FOR_PEERS, seconds, now, _rounds(seen))
                else:
                    self.workload.gaps.add(phase, seconds, now, self._history(activity, seen))

    def _may_be_working(self, silence: Silence, seen: Observation) -> bool:
        """Whether signs of work could change the verdict, now or soon, and would be this activity's own."""
        activity = silence.activity
        if silence.basis is Basis.DECLARED or activity.idle or seen.stopped or not seen.pid:
            return False
        if silence.basis is Basis.LEARNED:
            near = silence.seconds >= silence.deadline - LEAD or _is_unusual(silence, seen)
        else:
            # The start-up timeout can end a worker, so a lull just before it runs out must not decide. A rank can
            # be held to a shorter deadline by the peers that wait for it.
            near = 2 * silence.seconds >= silence.deadline or (seen.lockstep and not is_starting(seen))
        if not near or len(self.doubts) >= _MOST_DOUBTED:
            return False
        # An event loop goes on with other tasks while one of them hangs.
        on_main = activity.thread in (0, seen.pid)
        others_went_on = (seen.progress_at or 0.0) > activity.progress_at + LEAD
        sharing = sum(other.thread == activity.thread for other in seen.activities) > 1
        return not sharing and not (on_main and others_went_on)

    def _allow_for_work(self, silence: Silence, before: Silence | None, thread: int, look: Look) -> Silence:
        """A thread that is plainly working is not overdue, and the start-up timeout counts from when it last was."""
        before = before if before and before.doubted and before.began == silence.began else None
        usual = silence.basis is Basis.LEARNED and not _is_unusual(silence, look.seen)
        matters = silence.overdue if usual else silence.seconds > min(SHORTEST_DEADLINE, silence.deadline)
        if before and matters and (sign := look.sighting.work.get(thread)):
            silence = silence._replace(doing=Doing.WORKING, work=sign, worked=silence.seconds)
        elif before:
            silence = silence._replace(worked=before.worked)
        extends = silence.work or silence.basis is Basis.STARTUP
        extended = silence.worked + self._settings.startup_timeout if extends else 0.0
        return silence._replace(doubted=True, deadline=max(silence.deadline, extended))

    def _was_rare_work(self, gap: Silence, seen: Observation) -> bool:
        """Whether a gap need not be learned, because signs of work will cover it next time too.

        A longer deadline would only delay the verdict on a hang. Reading signs has a cost, though, so work that
        comes every few steps is learned.
        """
        if not (gap.basis is Basis.LEARNED and gap.work):
            return False
        history = self._history(gap.activity, seen)
        before, self._worked_at = self._worked_at, (gap.activity.phase, history)
        return before is None or before[0] != gap.activity.phase or history - before[1] >= RARE


def _owing(seen: Observation, settings: JudgeSettings) -> list[Activity]:
    """The activities in which progress is due: the busy ones, or else an idle one while work is waiting."""
    progress_at = seen.started_at if seen.progress_at is None else seen.progress_at
    if is_starting(seen):
        return [Activity("", max(progress_at, seen.expected_since or progress_at), patient=True)]
    if not seen.activities and not rests(seen):
        return [Activity("", progress_at)]
    if activities := busy(seen):
        return [one for one in activities if not _is_excused(one, seen) or settings.declared_for(one)]
    if seen.backlog <= 0:
        return []
    # Where a framework hands out the work, a thread in `idle()` only watches the queue, and is not the stuck one.
    own_loop = seen.activities and not seen.rests
    first = seen.activities[0] if own_loop else Activity("idle", progress_at, thread=seen.pid)
    return [Activity(first.phase, max(progress_at, seen.backlog_since), first.timeout, True, first.thread)]


def _is_excused(activity: Activity, seen: Observation) -> bool:
    """It waits for another worker, which has a deadline of its own, or it may be meant to go on for ever."""
    if activity.awaited:
        return not activity.awaited.timed
    return activity.open_ended and activity.phase not in seen.phases and not activity.advances


def _last_moved(activity: Activity, seen: Observation) -> float:
    """A rank that still takes part in collectives is progressing. That says nothing of its other threads."""
    if seen.exchanged_at is None or activity.thread not in (0, seen.pid):
        return activity.progress_at
    return max(activity.progress_at, seen.exchanged_at)


def _has_open_operation(seen: Observation) -> bool:
    """Such a rank may spin at full speed while it waits, and its library may move bytes. Neither is work."""
    waits = seen.waits
    return waits is not None and (waits.blocked == PEERS or any(side.is_open for side in waits.channels))


def _is_unusual(silence: Silence, seen: Observation) -> bool:
    """Whether this pause is far longer than its phase's usual ones.

    We look for signs of work in such a pause even within its deadline. Otherwise we would learn it as normal, and
    the deadline would only ever grow.
    """
    return silence.seconds > RARE * _mean_gap(silence.activity, seen)


def _mean_gap(activity: Activity, seen: Observation) -> float:
    totals = seen.phases.get(activity.phase)
    if totals and totals.completed:
        return totals.seconds / totals.completed
    if (work := seen.outcomes and seen.outcomes.by_name.get(activity.phase)) and work.completed:
        return work.seconds / (work.completed + work.failed)
    return (activity.progress_at - seen.started_at) / max(1, activity.advances, _rounds(seen))


def _rounds(seen: Observation) -> int:
    """How often its loop has turned, by whichever count it keeps."""
    return max(seen.position.beats, seen.passes, *(totals.completed for totals in seen.phases.values()))
