"""The verdict on one worker, from what its own agent sees. docs/reference/states.md has the rules in order.

Each look has three steps. The worker's silences are timed, and the gravest is picked. That gives its stance, and the
state that it has if nothing is wrong. Then the kinds of trouble are tried in order, and the first that fits overrules
that state.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from heartbeat.core.limits import PHASE_NAMES, REASON_LENGTH
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.observation import Ending, Observation, Profile, Role
from heartbeat.core.model.report import Report
from heartbeat.core.model.stance import MOVING, Sighting, Stance
from heartbeat.core.model.states import ENDED, STUCK, UP, Flag, State
from heartbeat.core.model.work import Work, bounded
from heartbeat.core.progress import reasons
from heartbeat.core.progress.deadline import SHORTEST_DEADLINE, Gaps
from heartbeat.core.progress.endings import is_normal
from heartbeat.core.progress.failures import Failures
from heartbeat.core.progress.look import Look, busy, rests
from heartbeat.core.progress.numeric import NumericHealth, Plateau
from heartbeat.core.progress.pace import Pace
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.settings import JudgeSettings
from heartbeat.core.progress.silence import Basis, Silence
from heartbeat.core.progress.stance import oldest_wait, stance_of, stance_of_waiting
from heartbeat.core.progress.standing import counts_know_better, standing
from heartbeat.core.progress.timing import Timer
from heartbeat.core.progress.workload import Workload, between_tasks
from heartbeat.core.text import printable

__all__ = ["Judge", "JudgeSettings", "Plateau"]

_AT_REST = STUCK | ENDED
_MAY_BE_SLOW = (Standstill.TASK, Standstill.LIMITED)
_UNSEEN = Sighting()


class _Ruling(NamedTuple):
    state: State
    reason: str
    actionable: bool = False
    onset: float | None = None  # See `Report.onset`; this is a time and no age.


class Judge:
    """Judges one incarnation of a worker, until it has ended. `learned` is what `learned()` gave before a restart."""

    def __init__(self, settings: JudgeSettings, learned: object = None) -> None:
        self.is_timed_by_counts = False
        self._settings = settings
        self._timer = Timer(settings, Workload(Gaps(learned)))
        self._failures = Failures(learned)
        self._pace = Pace()
        self._numeric = NumericHealth(settings.plateau, settings.checkpoint_interval)
        self._ended_for = ""
        # The rest is as of the last look.
        self._seen: Observation | None = None
        self._counted: Silence | None = None  # The gravest silence by its own reports.
        self._outside: Silence | None = None  # One that is seen from outside, and takes its place.
        self._ruling: _Ruling | None = None
        self._stance = MOVING
        self._coverage: Coverage | None = None
        self._since = 0.0
        self._resumed_at = float("-inf")

    def successor(self) -> "Judge":
        """For the next incarnation. Only the long gaps that were learned carry over."""
        judge = Judge(self._settings)
        judge._timer.workload.gaps = self._timer.workload.gaps
        return judge

    @property
    def stuck_thread(self) -> int:
        return self._counted.activity.thread if self._counted else 0

    @property
    def stood_at(self) -> float | None:
        """When it last moved by its own reports, also where the outside view has dated its standstill otherwise."""
        return self._counted.began if self._counted and self._stance.since is not None else None

    @property
    def doubts(self) -> list[int]:
        """The threads in which the agent should look for signs of work."""
        return self._timer.doubts

    def learned(self) -> dict[str, object]:
        """What is worth keeping across a restart of the agent."""
        return self._timer.workload.gaps.learned() | self._failures.learned()

    def note_rule(self, rule: str, report: Report) -> None:
        """A rule is ending it for the trouble in this report. However it then ends, that is a failure."""
        self._ended_for = self._ended_for or f"ended by rule {rule} while {report.state}: {report.reason}"

    def judge(
        self,
        seen: Observation,
        now: float,
        pauses: Pauses,
        *,
        sighting: Sighting = _UNSEEN,
        draining: str = "",
        held: bool = False,
        pools: dict[str, Workload] | None = None,
    ) -> Report:
        """`draining` is why the worker was told to stop, if it was. `pools` are by the incarnation of the parent."""
        if seen.role in (Role.LAUNCHER, Role.CHILD):  # They inherit a rank's variables, and are no ranks.
            seen = replace(seen, rank=None, world_size=0, local_world_size=0, lockstep=False)
        if seen.role is Role.LAUNCHER:
            seen = replace(seen, expects_progress=False)
        if seen.role is Role.CHILD and seen.parent and pools is not None:
            self._timer.workload = pools.setdefault(seen.parent, self._timer.workload)
        if seen.stopping and not seen.ending:
            draining = draining or "says that it is shutting down"
        look, self._seen = Look(seen, self._seen, sighting, now, pauses, draining, held), seen
        ended = self._timer.workload.note(seen, look.last, now)
        self._failures.note(ended, seen.outcomes, self._timer.workload.failures, now)
        self._pace.note(seen, look.last)
        self._ruling = ruling = (
            self._dead(look, seen.ending, ended) if seen.ending else self._living(look, ended)
        )
        self._pace.note_idleness(ruling.state is State.IDLE or between_tasks(seen, now), now)
        if ruling.state in _AT_REST:
            self._pace.interrupt()
        return self._report(look, ruling)

    def _dead(self, look: Look, ending: Ending, ended: Mapping[str, Work]) -> _Ruling:
        self._since = min(ending.at, look.now)
        if not (self._counted and self._counted.overdue):  # Its last stance tells whether it hung first.
            self._counted = self._timer.gravest(look._replace(now=self._since), ended)
        _, stance = self._untroubled(look)
        self._stance = replace(stance, doing=Doing.ENDED, examined=False, pending=False)
        if self._ended_for:
            return _Ruling(State.CRASHED, self._ended_for)
        if look.draining:
            return _Ruling(State.FINISHED, "ended as told" + (ending.detail and f" ({ending.detail})"))
        if is_normal(look.seen, ending):
            return _Ruling(State.FINISHED, ending.detail or "ended cleanly")
        return _Ruling(State.CRASHED, ending.detail or "died", actionable=True)

    def _living(self, look: Look, ended: Mapping[str, Work]) -> _Ruling:
        before, counted = self._counted, self._timer.gravest(look, ended)
        if before and (counted is None or counted.began > before.began):
            long = look.now - before.began >= min(before.deadline, SHORTEST_DEADLINE)
            self._resumed_at = look.now if long else self._resumed_at
        self._counted, self._outside = counted, standing(look, counted, self._settings.expect_every)
        self.is_timed_by_counts = counted is not None and counts_know_better(look.seen, counted)
        ruling, self._stance = self._untroubled(look)
        ruling = self._trouble(look) or ruling
        if self._ruling is None or ruling.state is not self._ruling.state:
            self._since = look.now
        return ruling

    def _untroubled(self, look: Look) -> tuple[_Ruling, Stance]:
        """Its state if nothing is wrong, and its stance in any case."""
        seen, sighting, counted = look.seen, look.sighting, self._counted
        if counted:
            ruling, stance = _owing_progress(seen, counted), None
        elif seen.blind:
            ruling = _Ruling(State.HEALTHY, f"alive, but its progress cannot be seen: {seen.blind}")
            # As far as we know, it has not moved.
            stance = Stance(doing=Doing.UNKNOWN, since=self._stance.since)
        else:
            ruling, stance = _owing_nothing(seen, sighting, look.now)
        # A worker that was found from outside has no counts but the start-up timeout, so what is seen of it says more.
        if timed := self._outside or (counted if counted and (counted.overdue or not seen.found) else None):
            stance = stance_of(seen, timed, sighting, self._pace.detoured(seen), look.now)
        return ruling, stance or Stance(doing=sighting.doing, sentence=sighting.what)

    def _trouble(self, look: Look) -> _Ruling | None:
        seen, now, draining = look.seen, look.now, look.draining
        timed, startup_timeout = self._outside or self._counted, self._settings.startup_timeout
        if seen.stopped:
            lasted = look.pauses.watched(self._since, now) if look.last and look.last.stopped else 0.0
            allowed = self._settings.stall_timeout or startup_timeout
            allowed = self._counted.sure_after(startup_timeout) if self._counted else allowed
            return _Ruling(State.FROZEN, "stopped by the operating system", lasted > allowed)
        if seen.failure:
            return _Ruling(State.UNHEALTHY, seen.failure, actionable=not seen.blind)
        onset = None if draining else self._failures.since
        failing = onset is not None
        # That most work fails is worse news than one task that may only be slow.
        if timed and timed.overdue and not (failing and timed.standstill in _MAY_BE_SLOW):
            if timed.standstill is Standstill.BACKLOG and not failing:
                onset = (self._ruling and self._ruling.onset) or now
            reason = reasons.stalled(seen, timed, now)
            return _Ruling(State.STALLED, reason, timed.is_sure(startup_timeout), onset)
        if draining:
            return _Ruling(State.DRAINING, draining)
        if seen.fault:
            return _Ruling(State.UNHEALTHY, seen.fault)
        if failing:
            return _Ruling(State.UNHEALTHY, reasons.failing(self._failures.errors()), onset=onset)
        return None

    def _report(self, look: Look, ruling: _Ruling) -> Report:
        seen, sighting, now, held = look.seen, look.sighting, look.now, look.held
        pace, stance, state = self._pace, self._stance, ruling.state
        ending, checkpoint = seen.ending, seen.checkpoint
        counted, outside = (None, None) if ending else (self._counted, self._outside)
        timed = outside or counted
        stands = outside and outside.overdue  # Then what the worker says that it does is not so.
        shown = counted.activity if counted else oldest_wait(seen) or next(iter(seen.activities), None)
        line = reasons.location(shown, sighting, stance)
        flags = self._numeric.flags(seen, now, look.pauses)
        if counted and counted.slow:
            flags[Flag.OVERDUE] = reasons.slow(counted, line)
        reason, status = ruling.reason, "" if stands else seen.status
        if not ending and (flags or status):
            reason = "; ".join(filter(None, (reason, status, *flags.values())))
        stuck = state in STUCK or stance.examined or (bool(stance.awaited) and not ending)
        accused = state is State.STALLED or (stance.examined and state in UP)  # A rank may be named for that.
        moved_at = seen.progress_at
        if moved_at is not None and seen.exchanged_at is not None:
            moved_at = max(moved_at, seen.exchanged_at)
        if not ending or self._coverage is None:
            self._coverage = _coverage(seen, sighting)
        profile: dict[str, Any] = {name: getattr(seen, name) for name in Profile.__struct_fields__}
        profile["attributes"], profile["coverage"] = reasons.attributes(seen, shown), self._coverage
        measured = sighting.memory_bytes > 0 and not ending
        return Report(
            **profile,
            state=state,
            reason=printable(reason, REASON_LENGTH),
            state_age=max(now - self._since, 0.0),
            flags=(*flags, Flag.HELD) if held and not ending else tuple(flags),
            age=max(now - seen.started_at, 0.0),
            launcher=seen.role is Role.LAUNCHER,
            command=seen.role in (Role.COMMAND, Role.LAUNCHER),
            stance=stance,
            phase=shown.phase if shown and not (seen.blind or (shown.idle and stands)) else "",
            location=line if stuck or Flag.OVERDUE in flags else ending.location if ending else "",
            progress_age=_age(moved_at, now),
            step_age=_age(pace.stepped_at, now) if seen.lockstep else None,
            resumed_age=now - self._resumed_at if now - self._resumed_at < SHORTEST_DEADLINE else None,
            deadline=(timed and timed.deadline) or (counted.deadline if counted else 0.0),
            silence=timed.seconds if timed else 0.0,
            declared=timed is not None and timed.basis is Basis.DECLARED,
            actionable=ruling.actionable and not held and not seen.found,
            onset=None if ruling.onset is None else max(ruling.onset - seen.started_at, 0.0),
            inferred=seen.found or (accused and outside is not None),
            causes=(
                *(reasons.own_causes(seen) if stuck else ()),
                *reasons.kernels_causes(sighting, state),
            ),
            signal=ending.signal if ending and not self._ended_for else 0,
            raised=bool(ending and ending.raised),
            lost_peer=bool(ending and ending.lost_peer),
            steps_per_second=0.0 if state in _AT_REST else pace.steps_per_second(now),
            idle_share=pace.idle_share,
            compute_seconds=pace.compute_seconds,
            wait_seconds=pace.wait_seconds,
            phase_seconds={name: totals.seconds for name, totals in seen.phases.items()},
            nonfinite=self._numeric.nonfinite,
            checkpoint_step=checkpoint.step if checkpoint else None,
            checkpoint_age=_age(checkpoint.at, now) if checkpoint else None,
            work_completed=seen.outcomes.completed if seen.outcomes else None,
            work_failed=seen.outcomes.failed if seen.outcomes else None,
            work=bounded(seen.outcomes.by_name, PHASE_NAMES) if seen.outcomes and not seen.lockstep else {},
            memory_bytes=sighting.memory_bytes if measured else None,
            open_files=sighting.open_files if measured and sighting.open_files else None,
        )


def _owing_progress(seen: Observation, silence: Silence) -> _Ruling:
    if seen.progress_at is None and not rests(seen):
        return _Ruling(State.STARTING, reasons.starting(silence))
    if silence.activity.idle:
        return _Ruling(State.IDLE, f"waiting for work, with a backlog of {seen.backlog}")
    return _Ruling(State.HEALTHY, reasons.healthy(silence))


def _owing_nothing(seen: Observation, sighting: Sighting, now: float) -> tuple[_Ruling, Stance | None]:
    """The stance is None where the worker's own reports give none."""
    if seen.role is Role.LAUNCHER:
        return _Ruling(State.HEALTHY, "alive"), None
    if (wait := oldest_wait(seen)) and wait.awaited:
        return _Ruling(State.HEALTHY, f"waiting for {wait.awaited.name}"), stance_of_waiting(seen, wait, now)
    if not seen.expects_progress or busy(seen):
        return _Ruling(State.HEALTHY, reasons.alive(sighting)), None
    if between_tasks(seen, now):
        return _Ruling(State.HEALTHY, "making progress"), MOVING
    return _Ruling(State.IDLE, "waiting for work"), Stance(doing=Doing.RESTING)


def _age(time: float | None, now: float) -> float | None:
    return None if time is None else max(now - time, 0.0)


def _coverage(seen: Observation, sighting: Sighting) -> Coverage:
    if seen.expects_progress and not seen.found:
        return seen.coverage
    return Coverage.OUTSIDE if sighting.seen_at and not sighting.blind else Coverage.LIFE
