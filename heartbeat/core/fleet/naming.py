"""Which name a newly reported incarnation gets: its own, that of the one it succeeds, or its own with a suffix."""

from collections.abc import Mapping

from heartbeat.core.fleet.entries import Entry, WatchedTarget
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import ENDED

SKEW = 1.0  # Between ages that came from different agents.


def name_for(listed: Mapping[str, Entry], watched: WatchedTarget, report: Report, now: float) -> str | None:
    """The name to list the report under. If its group has `listed` a worker under it, the report is its successor.

    None means that the report is of an old incarnation, whose name has passed to a later one.
    """
    names = [report.name, f"{report.name}@{watched.target.name}", f"{report.name}@{report.incarnation}"]
    if names[1] in listed:  # A suffix, once given, outlasts a restart.
        del names[0]
    for name in names:
        holder = listed.get(name)
        if holder is None:
            return name
        if report.incarnation == holder.report.incarnation:
            # The same process, through another address; or a source that uses one id on every host.
            if _is_out_of_sight(holder):
                return name
        elif holder.watched is watched:
            if holder.ended or holder.report.incarnation not in watched.sample.reports:
                return name if _succeeds(report, holder, now) else None
            if report.state in ENDED:
                return None
        elif not _overlap(holder, report, now):
            return name if _succeeds(report, holder, now) else None
    return None


def _is_out_of_sight(holder: Entry) -> bool:
    return holder.stale or holder.watched.outage is not None or not holder.watched.wanted


def _succeeds(report: Report, holder: Entry, now: float) -> bool:
    """Agents go on reporting an ending after its name has passed to a later incarnation."""
    return report.state not in ENDED or now - report.age > holder.began_at()


def _overlap(holder: Entry, report: Report, now: float) -> bool:
    """Whether both are known to have lived at once, which makes them two workers and not a restart."""
    lives = report.state not in ENDED
    if holder.ended:
        holder_until = holder.state_began_at()
    elif _is_out_of_sight(holder):
        return False
    elif lives:
        return True
    else:
        holder_until = now
    until = now if lives else now - report.state_age
    return min(until, holder_until) - max(now - report.age, holder.began_at()) > SKEW
