"""Which episodes are one incident.

- A job's incident lasts as long as its episode. Its launcher, and any other worker of its group that fails
  meanwhile, is part of it.
- Independent workers that fail within a few seconds of the first share its incident.
- So do those whose tasks hang or fail while another's of the group do. An outage reaches the workers of a service
  only as its requests do. For the same reason a framework's workers that fail within a minute are one incident.
- A fleet event is one incident, and what it leaves unreachable has none of its own while it lasts.
- A NaN and a straggler harm a job though it does not fail, so their episodes open incidents too.
"""

from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.episode import RELAPSE, Episode
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.doing import TASKS
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Diagnosis

FLEET_WAIT = 3.0  # A lost agent may be the first of many.
TOGETHER = 15.0  # Independent workers that fail within this long of the first are one incident.


def give_incidents(
    episodes: Episodes, group: WorkerGroup, troubles: dict[Subject, Episode], diagnosis: Diagnosis, now: float
) -> None:
    """To those of a group's open episodes that have none yet."""
    culprits, fleet = set(diagnosis.culprits), episodes.get(Subject())
    # The last of the agents that were lost at once are back a little after the fleet's episode has ended.
    swept = fleet is not None and now - (fleet.ended or now) < TOGETHER
    job = next((episode for subject, episode in troubles.items() if not subject.worker), None)
    latest = max((one for one in troubles.values() if one.incident), key=lambda one: one.opened, default=None)
    new = [(subject, one) for subject, one in troubles.items() if not one.incident]
    for subject, episode in sorted(
        new, key=lambda item: (item[1] is not job, item[0].worker not in culprits)
    ):
        found = episode.spells[-1].found
        if episode.state is State.UNREACHABLE and (swept or now - found < FLEET_WAIT):
            continue
        # A launcher that fails beside its workers is no culprit, and has no summary of its own.
        if blamed := episode is job or subject.worker in culprits or not (culprits or job):
            alone = episode is job or latest is None
            episode.summary = diagnosis.summary if alone else _in_own_words(group.entries[subject.worker])
        shared = job if job and job.incident else latest
        if job is None and (outage := _same_outage(episodes, group, subject.worker, now)):
            shared, found = outage, outage.opened
        if shared and (shared is job or not blamed or abs(found - shared.opened) < TOGETHER):
            episode.incident, episode.opened = shared.incident, shared.opened
            episodes.note(subject)
        elif blamed:
            episodes.open_incident(subject, latest := episode)


def _same_outage(episodes: Episodes, group: WorkerGroup, worker: str, now: float) -> Episode | None:
    """For a worker of a service: the episode of another that the same outage has reached, if there is one."""
    own = group.entries[worker].report
    # The master of a pool is seen from outside to leave its connections waiting meanwhile.
    if not (_has_trouble_with_tasks(own) or own.coverage is Coverage.ADAPTER or own.command):
        return None
    for subject, episode in episodes.of(group.name).items():
        entry = group.entries.get(subject.worker) if episode.ended is None else None
        served = episode.deaths or (entry and entry.report.coverage is Coverage.ADAPTER)
        recent = served and now - (episode.ended or episode.spells[-1].found) < RELAPSE
        alike = entry and _has_trouble_with_tasks(entry.report) and _has_trouble_with_tasks(own)
        if episode.incident and (recent or alike):
            return episode
    return None


def _has_trouble_with_tasks(report: Report) -> bool:
    return report.onset is not None or report.stance.standstill in TASKS


def _in_own_words(entry: Entry) -> str:
    verdict = entry.shown or entry.member().alone()
    return f"{entry.name} is {verdict.state}: {verdict.reason or entry.report.reason}"
