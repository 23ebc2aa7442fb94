"""What the replies and outages of agents mean for the roster.

An agent that answers speaks for all its workers. One that does not leaves them listed as they were last heard, since
our blindness is no sign that they have failed or gone.
"""

from msgspec.structs import replace

from heartbeat.core.fleet.advice import Advisers
from heartbeat.core.fleet.entries import Sample, WatchedTarget
from heartbeat.core.fleet.roster import Roster
from heartbeat.core.fleet.unread import UnreadReplies, UnreadReply
from heartbeat.core.model.states import ENDED, FAILING, State
from heartbeat.core.model.target import Target
from heartbeat.core.model.verdict import Member, Outage

_WHILE_DOWN = "it went while the monitor was down, and may have ended well"


class Membership:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.advisers = Advisers()  # In a sidecar, the fleet monitors that ping it.
        self.unread = UnreadReplies()
        self._agents: dict[str, WatchedTarget] = {}  # By incarnation.

    def watch(self, target: Target) -> WatchedTarget:
        watched = self.roster.targets.setdefault(target.key, WatchedTarget(target))
        self.catch_up(watched)
        watched.target, watched.wanted, watched.revision = target, True, -1
        for entry in watched.living():
            entry.expires_at = None
        return watched

    def unwatch(self, watched: WatchedTarget, now: float, *, keep_ended: bool = False) -> None:
        """Scaling down is not failing: only workers that had failed stay, until their retention is over."""
        roster = self.roster
        self.catch_up(watched)
        watched.wanted = False
        self._release(watched, now)
        for entry in watched.living() if keep_ended else list(watched.entries.values()):
            state = entry.shown.state if entry.shown and not entry.ended else entry.report.state
            if state not in FAILING or not watched.has_answered:
                roster.remove(entry, "its agent has left" if keep_ended else "its target was removed", now)
                continue
            until = now + roster.retention(entry.group)
            roster.expire_at(entry, min(entry.expires_at or until, until) if entry.ended else until)
        roster.drop_if_unused(watched)

    def restore(self, watched: WatchedTarget, saved: Member, listed_by: str, now: float) -> None:
        """List a worker as it was before the monitor restarted, until its agent is heard or missed."""
        report = saved.report
        if not self.roster.restore(watched, saved, listed_by, now):
            return
        if report.state not in ENDED and saved.verdict.state is State.UNREACHABLE:
            watched.outage = Outage(State.UNREACHABLE, saved.verdict.reason, saved.since)
        if watched.outage:
            watched.may_have_left = watched.outage.reason.endswith(_WHILE_DOWN)  # Else we saw it being lost.
        else:
            watched.may_have_left |= report.command
        watched.closed = report.state in ENDED and not watched.living()
        watched.has_answered = (
            report.state is not State.STARTING or report.incarnation != watched.own_incarnation
        )

    def heard(
        self,
        watched: WatchedTarget,
        incarnation: str,
        revision: int,
        sample: Sample,
        *,
        closing: bool = False,
        pushed: bool | None = None,
    ) -> bool:
        """Take a reply, and return whether it changed more than counters. If it holds no more, it is not even read.

        With `pushed` given, either way, news may be put aside for `catch_up`.
        """
        if incarnation == watched.incarnation and not watched.outage and not closing:
            if revision == watched.revision:
                watched.sample = sample
                return False
            may_wait = pushed is not None and watched.revision >= 0
            if may_wait and self.unread.put_aside(watched, UnreadReply(revision, sample, bool(pushed))):
                return False
        if watched.newest is not None:
            self.catch_up(watched)
            self._publish_alone(watched, sample.at)
        self._read(watched, incarnation, revision, sample, closing)
        return True

    def catch_up(self, watched: WatchedTarget) -> None:
        """Read that agent's replies that were put aside. A worker's state in each is published, however brief."""
        if watched.newest is not None:
            for number, (revision, sample, _) in enumerate(self.unread.take(watched)):
                if number:
                    self._publish_alone(watched, sample.at)
                self._read(watched, watched.incarnation, revision, sample, False)

    def missed(self, watched: WatchedTarget, outage: Outage, now: float) -> bool:
        """Note that the agent does not answer, and return whether that changes anything."""
        self.catch_up(watched)
        if watched.target.ephemeral:
            self._excuse_absence(watched, outage, now)
        before, living, roster = watched.outage, watched.living(), self.roster
        if watched.may_have_left:
            outage = replace(outage, reason=f"{outage.reason}; {_WHILE_DOWN}")
        if before is not None:
            if before.state is State.UNREACHABLE and outage.state is State.SUSPECT:
                return False
            outage = replace(outage, since=before.since)
            if outage == before and (living or watched.closed) and not any(entry.stale for entry in living):
                return False
        watched.outage = outage
        for entry in living:
            entry.stale, entry.expires_at = False, None
            roster.touch(entry)
        # With no worker to show the outage on, the target is listed by itself.
        if not living and not watched.closed and not (before and watched.target.joined):
            roster.take(watched, watched.own_report(State.STARTING), now)
        was_expected = watched.has_answered and not (watched.closed or watched.may_have_left)
        if outage.state is State.UNREACHABLE and was_expected:
            roster.mass_loss.lose(watched.target, len(roster.targets), outage.since, now)
        return True

    def _read(
        self, watched: WatchedTarget, incarnation: str, revision: int, sample: Sample, closing: bool
    ) -> None:
        now = sample.at
        self._release(watched, now)
        watched.incarnation, watched.revision, watched.sample = incarnation, revision, sample
        watched.outage, watched.may_have_left = None, False
        watched.closed, watched.has_answered = closing, True
        first = self._agents.setdefault(incarnation, watched)
        if watched.is_twin != (is_twin := first is not watched and first.outage is None):
            watched.is_twin, watched.advice_is_stale = is_twin, True
        if is_twin:
            # One agent under two addresses: list its workers once, and look again at the next reply.
            watched.revision, watched.closed, watched.sample = -1, True, Sample(now, {})
        else:
            self._agents[incarnation] = watched
        reports = watched.sample.reports
        for report in sorted(reports.values(), key=lambda report: report.state not in ENDED):
            self.roster.take(watched, report, now)
        for entry in [entry for known, entry in watched.entries.items() if known not in reports]:
            self.roster.miss(entry, now)

    def _excuse_absence(self, watched: WatchedTarget, outage: Outage, now: float) -> None:
        """An ephemeral agent is missed only for the workers that it leaves in trouble, or leaves with no goodbye."""
        for entry in watched.living():
            if watched.closed and (entry.shown or entry.report).state not in FAILING:
                self.roster.remove(entry, "its agent was stopped", now)
            elif outage.state is State.UNREACHABLE and entry.report.state is State.DRAINING:
                self.roster.remove(entry, "it was being stopped when its agent went", now)
        watched.closed |= not watched.living()

    def _publish_alone(self, watched: WatchedTarget, now: float) -> None:
        for entry in watched.entries.values():
            self.roster.verdicts.publish_alone(self.roster.groups[entry.group], entry, now)

    def _release(self, watched: WatchedTarget, now: float) -> None:
        """Forget which agent answers at this target, and that it was lost."""
        if self._agents.get(watched.incarnation) is watched:
            del self._agents[watched.incarnation]
        self.roster.mass_loss.regain(watched.key, now)
