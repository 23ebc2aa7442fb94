"""How far a job had come when it failed, and so how many steps it must take again after a restart."""

from collections.abc import Iterable

from msgspec import Struct

from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member


class Progress(Struct, frozen=True, omit_defaults=True):
    step: int | None = None  # None if it does not number its steps.
    checkpoint_step: int | None = None
    unsaved_seconds: float = 0.0  # Its work since its last checkpoint, if it has written one.
    beats: int = 0

    @classmethod
    def of(cls, reports: Iterable[Report]) -> "Progress":
        """Often only one rank writes the checkpoints, and the reports of the others are a few seconds old."""
        steps, beats, saved = set[int | None](), {0}, []
        for report in reports:  # In one pass, since the verdict on a large job waits for this.
            steps.add(report.step)
            beats.add(report.position.beats)
            if report.checkpoint_age is not None or report.checkpoint_step is not None:
                saved.append(report)
        unsaved = (r.checkpoint_age - (r.progress_age or 0.0) for r in saved if r.checkpoint_age is not None)
        return cls(
            step=max((step for step in steps if step is not None), default=None),
            checkpoint_step=max(
                (r.checkpoint_step for r in saved if r.checkpoint_step is not None), default=None
            ),
            unsaved_seconds=max(min(unsaved, default=0.0), 0.0),
            beats=max(beats),
        )

    def is_resumed_by(self, report: Report) -> bool:
        """Whether that new process goes on with these step numbers, from a point that had been reached."""
        if self.step is None or report.step is None:
            return False
        return 0 < report.step - report.position.beats <= self.step + 1

    def regained_at(self, report: Report) -> float:
        """The count of the new process, by `count_of`, at which it has done again what was lost. 0 if nothing was."""
        if self.step is None or report.step is None:
            return self.unsaved_seconds * report.steps_per_second
        if report.step > report.position.beats:
            return self.step
        # It counts from the start again, as an adapter does whatever was loaded.
        if self.checkpoint_step is not None:
            return self.step - self.checkpoint_step
        # With nothing saved, a job of ranks starts over. Any other worker is taken to be a service, which does not.
        return self.step if report.lockstep else 0


def count_of(report: Report) -> int:
    return report.position.beats if report.step is None else report.step


def time_of(count: float, member: Member) -> float:
    """When its count was that, going by its present rate. On the monitor's clock."""
    report = member.report
    stepped_at = member.seen_at - (report.step_age or report.progress_age or 0.0)
    ago = (count_of(report) - count) / report.steps_per_second if report.steps_per_second > 0 else 0.0
    return max(stepped_at - ago, member.began_at())


def back_at_work(member: Member, before: Progress) -> float | None:
    """When a new process began to work, on the monitor's clock. None until that is known.

    Loading a checkpoint is progress too, so a job that takes steps is back only with the start of its first.
    """
    report = member.report
    if report.state is State.STARTING:
        return None
    if not before.beats or not (report.lockstep or before.unsaved_seconds):
        return member.state_began_at()
    if report.steps_per_second <= 0:
        return None
    return time_of(count_of(report) - report.position.beats, member)
