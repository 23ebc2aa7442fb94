"""Turns the core's episodes into the incidents that are stored, and stored incidents back into episodes."""

from collections.abc import Iterator, Mapping, Sequence

from heartbeat.core.fleet.episode import Episode, Spell
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.incident import MOST_WORKERS, Incident
from heartbeat.core.model.states import State


def incidents_of(episodes: Episodes, changed: Mapping[Subject, Episode | None]) -> Iterator[Incident]:
    """The incidents of these episodes as they now stand, without evidence."""
    epoch = episodes.epoch()
    found: dict[str, dict[str, list[tuple[Subject, Episode]]]] = {}
    for subject, replaced in changed.items():
        for episode in replaced, episodes.get(subject):
            if episode and episode.incident:
                parts = found.setdefault(subject.group, {}).setdefault(episode.incident, [])
                parts += [(subject, episode)] if episode is replaced else []
    for group, incidents in found.items():
        for subject, episode in episodes.of(group).items():
            incidents.get(episode.incident, []).append((subject, episode))
        for id, parts in incidents.items():
            (subject, first), sharing = min(parts, key=_order), [episode for _, episode in parts]
            culprits = (name for episode in sharing if episode.summary for name in episode.culprits)
            ends = [episode.ended for episode in sharing]
            going_on = [episode for episode in sharing if episode.ended is None]
            yield Incident(
                id=id,
                time=first.opened + epoch,
                began=min(one.spells[-1].began for one in going_on or sharing) + epoch,
                spells=1,
                ended=None if going_on else max(filter(None, ends)) + epoch,
                group=group,
                state=first.state,
                flag=subject.flag,
                summary=first.summary,
                culprits=tuple(dict.fromkeys(culprits))[:MOST_WORKERS],
            )


def adopt(episodes: Episodes, incidents: Sequence[Incident]) -> None:
    """Take the incidents that were going on when the monitor last stopped.

    One that has no episode was stored without, and gets them here: one for its job and one for each culprit,
    since it does not say which it is about. Those that do not fit end with the first diagnosis.
    """
    known = {episodes.of(subject.group)[subject].incident: subject for subject in episodes.subjects()}
    for incident in incidents:
        if incident.id in known:
            episodes.changed.setdefault(known[incident.id])  # It may have ended just before the stop.
            continue
        found, state = incident.time - episodes.epoch(), incident.state
        for worker in "", *(() if incident.flag else incident.culprits):
            subject = Subject(incident.group, worker, incident.flag)
            if episodes.get(subject):  # A later trouble has its place, so it gets one where nobody is listed.
                subject = subject._replace(worker=incident.id)
            episodes.restore(
                subject,
                Episode(
                    spells=[Spell(state, found, found)],
                    state=state,
                    culprits=(worker,) if worker else incident.culprits,
                    sentence=incident.summary.partition("; ")[0],
                    stopped_at=found,
                    confirmed_by=state if state is State.UNREACHABLE else None,
                    incident=incident.id,
                    opened=found,
                    summary=incident.summary,
                ),
            )
            episodes.changed.setdefault(subject)


def _order(part: tuple[Subject, Episode]) -> tuple[bool, bool, float]:
    """Of the episodes of one incident, the one that speaks for it comes first."""
    subject, episode = part
    return not episode.summary, bool(subject.worker), episode.spells[0].found
