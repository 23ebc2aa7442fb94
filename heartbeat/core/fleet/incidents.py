"""Which episodes are one incident.

- A job's incident lasts as long as its episode. Its launcher, and any other worker of its group that fails
  meanwhile, is part of it.
- Independent workers that fail within a few seconds of the first share its incident.
- So do those whose tasks hang or fail while another's of the group do. An outage reaches the workers of a service
  only as its requests do. For the same reason a service's workers that fail within a minute are one incident.
- A fleet event is one incident, and what it leaves unreachable has none of its own while it lasts.
- A NaN and a straggler harm a job though it does not fail, so their episodes open incidents too.
"""

from typing import NamedTuple

from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.episode import RELAPSE, Episode
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Diagnosis

FLEET_WAIT = 3.0  # A lost agent may be the first of many.
TOGETHER = 15.0  # Independent workers that fail within this long of the first are one incident.


class _Outage(NamedTuple):
    """An incident of independent workers, as far as it decides which further failures belong to it."""

    opened: float
    incident: str
    of_service: bool  # A worker of a service has failed or recovered in it within the last minute.
    of_tasks: bool  # Tasks still hang or fail in it.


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
    # Episodes that have ended count too. One may come back at this very moment, and its agent be heard after ours.
    outages = {
        _outage_of(one, group.entries.get(subject.worker), now)
        for subject, one in (episodes.of(group.name).items() if new else ())
        if subject.worker and one.incident
    }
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
        entry = group.entries.get(subject.worker)
        reaching = (outage for outage in outages if _reaches(outage, episode, entry))
        shared = job if job and job.incident else min(reaching, default=None if blamed else latest)
        if shared:
            episode.incident, episode.opened = shared.incident, shared.opened
            episodes.note(subject)
        elif blamed:
            episodes.open_incident(subject, latest := episode)
        if episode.incident:
            outages.add(_outage_of(episode, entry, now))


def _outage_of(episode: Episode, entry: Entry | None, now: float) -> _Outage:
    lately = now - (episode.ended or episode.spells[-1].found) < RELAPSE
    tasks = episode.ended is None and _has_trouble_with_tasks(entry)
    return _Outage(episode.opened, episode.incident, episode.of_service and lately, tasks)


def _reaches(outage: _Outage, episode: Episode, entry: Entry | None) -> bool:
    """Whether a new failure is part of that outage."""
    # The master of a pool is seen from outside to leave its connections waiting meanwhile.
    serves = episode.of_service or bool(entry and entry.report.command)
    return (
        abs(episode.spells[-1].found - outage.opened) < TOGETHER
        or (outage.of_service and serves)
        or (outage.of_tasks and _has_trouble_with_tasks(entry))
    )


def _has_trouble_with_tasks(entry: Entry | None) -> bool:
    return entry is not None and entry.report.has_trouble_with_tasks()


def _in_own_words(entry: Entry) -> str:
    verdict = entry.shown or entry.member().alone()
    return f"{entry.name} is {verdict.state}: {verdict.reason or entry.report.reason}"
