"""The verdict on one worker, from what its own agent sees. docs/reference/states.md has the rules in order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import to_builtins

from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.cause import CHILD, Cause
from heartbeat.core.model.observation import Activity, Ending, Observation, Role
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED, Flag, State
from heartbeat.core.model.waits import STANDSTILL
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.deadline import Gaps
from heartbeat.core.progress.endings import is_normal
from heartbeat.core.progress.numeric import NumericHealth, Plateau
from heartbeat.core.progress.outcomes import between_tasks, only_fails
from heartbeat.core.progress.pace import Pace, is_detour
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.progress.saved_stall import SavedStall
from heartbeat.core.progress.silence import Silence, Silences, rests
from heartbeat.core.progress.work import WorkSigns
from heartbeat.core.text import printable

__all__ = ["Judge", "JudgeSettings", "Plateau"]

_AT_REST = frozenset({State.STALLED, State.FROZEN, *ENDED})


@dataclass(frozen=True, slots=True)
class JudgeSettings:
    startup_timeout: float = 600.0
    stall_timeout: float | None = None
    plateau: Plateau | None = None
    checkpoint_interval: float | None = None


class _Ruling(NamedTuple):
    state: State
    reason: str
    actionable: bool = False


class Judge:
    """Judges each incarnation of one worker in turn. Only the long gaps that it has learned carry over."""

    _ruling: _Ruling | None
    _silence: Silence | None
    _ending: Ending | None
    _stall: SavedStall | None
    _ended_for: str

    def __init__(self, settings: JudgeSettings, learned: object = None) -> None:
        self.stuck_thread = 0
        self._settings = settings
        self._gaps = Gaps(learned)
        self._resumed = SavedStall.read(learned)
        self._begin("")

    @property
    def work_signs(self) -> Collection[WorkSigns]:
        """Those of the threads that are near or past their deadline, for the agent to add readings to."""
        return self._silences.work_signs.values() if self._silence else ()

    def learned(self) -> dict[str, object]:
        return self._gaps.learned() | ({"stall": to_builtins(self._stall)} if self._stall else {})

    def note_rule(self, rule: str, report: Report) -> None:
        """A rule is ending it for the trouble in this report. However it then ends, that is a failure."""
        self._ended_for = self._ended_for or f"ended by rule {rule} while {report.state}: {report.reason}"

    def judge(
        self, seen: Observation, now: float, pauses: Pauses, *, draining: str = "", held: bool = False
    ) -> Report:
        """`draining` is why the worker was told to stop, if it was."""
        if seen.incarnation != self._incarnation:
            self._begin(seen.incarnation)
        if self._ruling and self._ruling.state in ENDED:
            ruling = self._ruling
        elif seen.ending:
            ruling = (
                _Ruling(State.CRASHED, self._ended_for)
                if self._ended_for
                else _ended(seen, seen.ending, draining)
            )
            self._ending, self._since = seen.ending, min(seen.ending.at, now)
        else:
            silence = self._worst_silence(seen, now, pauses, draining=bool(draining), held=held)
            saved = None if seen.silent_before else self._resumed  # Else that time would count twice.
            continued = saved and saved.continued(seen.incarnation, silence, self._silence)
            self._resumed = self._resumed if continued else None
            self._silence = continued or silence
            ruling = self._living(seen, now, pauses, draining)
            if self._ruling is None or ruling.state is not self._ruling.state:
                self._since = min(self._resumed.since, now) if self._resumed and not self._ruling else now
        self._ruling = ruling
        if ruling.state is not State.STALLED:
            self._stall = None
        elif (found := self._silence) and (self._stall is None or self._stall.is_behind(found)):
            progress_at = found.activity.progress_at
            self._stall = SavedStall(
                seen.incarnation, progress_at, self._since, found.seconds, found.deadline
            )
        self._pace.note(seen, now, idle=ruling.state is State.IDLE or between_tasks(seen, now))
        if ruling.state in _AT_REST:
            self._pace.interrupt()
        self.stuck_thread = self._silence.activity.thread if self._silence else 0
        return self._report(seen, ruling, now, pauses, held)

    def _begin(self, incarnation: str) -> None:
        settings = self._settings
        self._incarnation = incarnation
        self._silences = Silences(self._gaps, settings.startup_timeout, settings.stall_timeout)
        self._pace = Pace()
        self._numeric = NumericHealth(settings.plateau, settings.checkpoint_interval)
        self._ruling = self._silence = self._ending = None
        self._since = 0.0
        self._stall = None
        self._ended_for = ""
        self._was_blind = False
        self._stopped_at: float | None = None
        self._continued_at = float("-inf")

    def _worst_silence(
        self, seen: Observation, now: float, pauses: Pauses, *, draining: bool, held: bool
    ) -> Silence | None:
        """The silence that is nearest to its deadline, or furthest past it. None if no progress is due."""
        if seen.stopped or self._stopped_at is not None or seen.blind or self._was_blind:
            self._silences.count_from(now)
            self._continued_at = now
        self._was_blind = bool(seen.blind)
        if not seen.stopped:
            self._stopped_at = None
        elif self._stopped_at is None:
            self._stopped_at = now
        if held:
            self._silences.learn_from(now)
        if not seen.expects_progress or seen.role is Role.LAUNCHER or seen.blind:
            return None
        patience = self._settings.startup_timeout
        if seen.progress_at is None and not seen.activities and not rests(seen):
            since = max(seen.started_at, seen.expected_since or seen.started_at, self._continued_at)
            waited = pauses.watched(max(since, seen.exchanged_at or since), now)
            return Silence(Activity("", seen.started_at), waited, max(patience, seen.least_deadline))
        silence = self._silences.worst(seen, now, pauses)
        if silence and (draining or seen.stopping) and silence.deadline < patience:
            # A last checkpoint takes longer than its usual work, and the grace period limits it anyway.
            return Silence(silence.activity, silence.seconds, patience)
        return silence

    def _living(self, seen: Observation, now: float, pauses: Pauses, draining: str) -> _Ruling:
        silence = self._silence
        if self._stopped_at is not None:
            sure = self._sure(silence, pauses.watched(self._stopped_at, now))
            return _Ruling(State.FROZEN, "stopped by the operating system", sure)
        if seen.failure:
            return _Ruling(State.UNHEALTHY, seen.failure, actionable=not seen.blind)
        if silence and silence.overdue:
            return _Ruling(State.STALLED, _stall(seen, silence, now), self._sure(silence, silence.seconds))
        if not (draining or seen.stopping) and (fault := seen.fault or only_fails(seen.outcomes, now)):
            return _Ruling(State.UNHEALTHY, fault)
        if draining or seen.stopping:
            return _Ruling(State.DRAINING, draining or "says that it is shutting down")
        if seen.blind:
            return _Ruling(State.HEALTHY, f"alive, but its progress cannot be seen: {seen.blind}")
        if not seen.expects_progress or seen.role is Role.LAUNCHER:
            return _Ruling(State.HEALTHY, "alive")
        if silence is None:
            if between_tasks(seen, now):
                return _Ruling(State.HEALTHY, "making progress")
            return _Ruling(State.IDLE, "waiting for work")
        if seen.progress_at is None and not rests(seen):
            return _Ruling(State.STARTING, "no progress yet")
        if silence.activity.idle:
            return _Ruling(State.IDLE, f"waiting for work, with a backlog of {seen.backlog}")
        if silence.work:
            return _Ruling(
                State.HEALTHY, f"no progress for {spell(silence.seconds)}, but working: {silence.work}"
            )
        return _Ruling(State.HEALTHY, "making progress")

    def _sure(self, silence: Silence | None, seconds: float) -> bool:
        """Whether being stopped for so long is ground to end the worker. A learned deadline never is."""
        patience = self._settings.startup_timeout
        if silence is None:
            return seconds > (self._settings.stall_timeout or patience)
        if not silence.learned:
            return seconds > silence.deadline
        return seconds > (patience if silence.deadline < patience else silence.deadline + patience)

    def _report(self, seen: Observation, ruling: _Ruling, now: float, pauses: Pauses, held: bool) -> Report:
        silence, pace, ending, checkpoint = self._silence, self._pace, self._ending, seen.checkpoint
        flags = self._numeric.flags(seen, now, pauses)
        reason = ruling.reason
        if not ending and (flags or seen.status):
            reason = "; ".join(filter(None, (reason, seen.status, *flags.values())))
        shown = silence.activity if silence and not ending else next(iter(seen.activities), None)
        phase = shown.phase if shown and not seen.blind else ""
        ranked = seen.role not in (Role.LAUNCHER, Role.CHILD)
        moved_at = seen.progress_at
        if moved_at is not None and seen.exchanged_at is not None:
            moved_at = max(moved_at, seen.exchanged_at)
        still = ruling.state in _AT_REST or (silence is not None and silence.seconds >= STANDSTILL)
        lost = seen.lost_child if ruling.state is State.STALLED else None
        untimed = silence is not None and not (silence.learned or silence.declared or silence.work)
        return Report(
            name=seen.name,
            group=seen.group,
            incarnation=seen.incarnation,
            state=ruling.state,
            reason=printable(reason, REASON_LENGTH),
            state_age=max(now - self._since, 0.0),
            flags=(*flags, Flag.HELD) if held and not ending else tuple(flags),
            pid=seen.pid,
            age=max(now - seen.started_at, 0.0),
            rank=seen.rank if ranked else None,
            world_size=seen.world_size if ranked else 0,
            local_world_size=seen.local_world_size if ranked else 0,
            lockstep=seen.lockstep and ranked,
            launcher=seen.role is Role.LAUNCHER,
            step=seen.step,
            steps_per_second=0.0 if ruling.state in _AT_REST else pace.steps_per_second(now),
            phase=phase,
            progress_age=None if moved_at is None else max(now - moved_at, 0.0),
            deadline=silence.deadline if silence and not ending else 0.0,
            silence=silence.seconds if silence and not ending else 0.0,
            declared=bool(silence and silence.declared),
            actionable=ruling.actionable and not held,
            position=seen.position,
            waits=seen.waits if still and ranked and seen.lockstep else None,
            first_time=untimed and seen.lockstep and ruling.state in (State.STARTING, State.HEALTHY),
            detour=is_detour(phase, seen),
            detoured=pace.detoured(seen),
            idle_share=pace.idle_share,
            compute_seconds=pace.compute_seconds,
            wait_seconds=pace.wait_seconds,
            signal=ending.signal if ending and not self._ended_for else 0,
            raised=bool(ending and ending.raised),
            numbers=seen.numbers,
            phase_seconds={name: totals.seconds for name, totals in seen.phases.items()},
            nonfinite=self._numeric.nonfinite,
            location=shown.location if shown else "",
            work_completed=seen.outcomes.completed if seen.outcomes else None,
            work_failed=seen.outcomes.failed if seen.outcomes else None,
            checkpoint_step=checkpoint.step if checkpoint else None,
            checkpoint_age=max(now - checkpoint.at, 0.0) if checkpoint else None,
            attributes=_attributes(seen, shown),
            causes=(Cause(CHILD, f"its child {lost[1]}"),) if lost else (),
        )


def _attributes(seen: Observation, shown: Activity | None) -> Mapping[str, str]:
    """The worker's own, with the id of the task whose phase is shown and the path of the last checkpoint."""
    attributes = seen.attributes
    if shown and shown.task:
        attributes = {**attributes, "task": shown.task}
    if seen.checkpoint and seen.checkpoint.path:
        attributes = {**attributes, "checkpoint": printable(seen.checkpoint.path, REASON_LENGTH)}
    return attributes


def _ended(seen: Observation, ending: Ending, draining: str) -> _Ruling:
    if draining:
        return _Ruling(
            State.FINISHED, f"ended as told ({ending.detail})" if ending.detail else "ended as told"
        )
    if is_normal(seen, ending):
        return _Ruling(State.FINISHED, ending.detail or "ended cleanly")
    return _Ruling(State.CRASHED, ending.detail or "died", actionable=True)


def _stall(seen: Observation, silence: Silence, now: float) -> str:
    if seen.lost_child is None:
        return _overdue(seen, silence)
    # A pool replaces a process that was killed, and waits for ever for the result of its task.
    at, how = seen.lost_child
    return f"{_overdue(seen, silence)}; {spell(now - at)} ago its child {how}"


def _overdue(seen: Observation, silence: Silence) -> str:
    activity, lasted, deadline = silence.activity, spell(silence.seconds), spell(silence.deadline)
    if seen.progress_at is None and not seen.activities and not activity.idle:
        return f"no progress in the {lasted} since it started (start-up timeout {deadline})"
    if activity.idle:
        return f"idle for {lasted} with a backlog of {seen.backlog} (deadline {deadline})"
    where = f" in phase {activity.phase}" if activity.phase else ""
    return f"no progress{where} for {lasted} (deadline {deadline})"
