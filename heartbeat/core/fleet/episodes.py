"""All the episodes of a monitor, and which failure belongs to which.

- A job has one episode, and each independent worker has its own.
- A group has an episode for each flag while any living worker has it.
- A pool has an episode while it is confirmed to be below its `min_up`.
- Many agents lost at once are one episode, which stands for all that they leave unreachable.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry
from heartbeat.core.fleet.episode import Episode, Spell
from heartbeat.core.fleet.mass_loss import MassLoss
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.incident import MOST_WORKERS, incident_id
from heartbeat.core.model.states import ENDED, FAILING, TABLE, TROUBLING, Flag, State
from heartbeat.core.model.verdict import Diagnosis, Finding, Member, Verdict
from heartbeat.core.text import fold, natural

_KEPT = 3600.0  # After its end. Flags come and go, so one that is raised again meanwhile is the same trouble.


class Subject(NamedTuple):
    """What an episode is about. With only a group it is that group's job, and with no group the fleet."""

    group: str = ""
    worker: str = ""
    flag: Flag | None = None
    shortage: bool = False  # Too few of a pool's workers are up.


class Episodes:
    """`epoch` gives the Unix time at monotonic zero."""

    def __init__(self, epoch: Callable[[], float]) -> None:
        self.epoch = epoch
        # The owner takes these away, to store them. With each is the episode that it has replaced, if any, whose end
        # is still to be told.
        self.changed: dict[Subject, Episode | None] = {}
        self._groups: dict[str, dict[Subject, Episode]] = {}
        self._stored: dict[Subject, tuple[object, ...]] = {}  # What mattered of each when it last changed.
        self._most_lost = 0  # Agents, in the present fleet event.

    def get(self, subject: Subject) -> Episode | None:
        episodes = self._groups.get(subject.group)
        return episodes.get(subject) if episodes else None

    def open_in(self, group: str, now: float) -> dict[Subject, Episode]:
        return {subject: one for subject, one in self._groups.get(group, {}).items() if one.is_open(now)}

    def of(self, group: str) -> Mapping[Subject, Episode]:
        return self._groups.get(group, {})

    def lasting(self, now: float) -> dict[str, dict[Subject, Episode]]:
        """By group, those that keep an alert up."""
        return {
            group: found
            for group, episodes in self._groups.items()
            if (found := {subject: one for subject, one in episodes.items() if one.lasts(now)})
        }

    def restore(self, subject: Subject, episode: Episode) -> None:
        self._groups.setdefault(subject.group, {})[subject] = episode
        self._stored[subject] = _gist(episode)

    def reviser(self, group: str, now: float) -> Callable[[Finding, Sequence[Member]], Finding]:
        episode = self.get(Subject(group))
        return partial(episode.revise, now=now) if episode else lambda finding, ranks: finding

    def follow_worker(self, entry: Entry, verdict: Verdict, now: float) -> Verdict:
        """Take the latest verdict on a worker, and return the one to show."""
        if entry.group not in self._groups and verdict.state not in FAILING:
            return verdict
        subject, shown = Subject(entry.group, "" if entry.report.lockstep else entry.name), entry.shown
        episode = self.get(subject)
        if entry.report.lockstep:
            # It may have failed before it joined its peers.
            self.close([Subject(entry.group, entry.name)], now)
        elif verdict.state in FAILING:
            if episode and entry.published and not shown:
                episode.recover(now)  # This is another process, and its failure is a new one.
            episode = self.fail(subject, verdict.state, (entry.name,), _began(entry.member(), now), now)
            adapted = entry.report.coverage is Coverage.ADAPTER
            episode.of_service |= adapted or entry.report.has_trouble_with_tasks()
            # A framework replaces its worker within seconds, so no single death lasts long enough to page.
            died = verdict.state is State.CRASHED and not (shown and shown.state is State.CRASHED)
            if died and adapted:
                episode.deaths, episode.sentence = episode.deaths + 1, entry.report.reason
        elif episode and verdict.state is not State.SUSPECT:
            episode.recover(now, for_good=verdict.state is State.FINISHED or Flag.HELD in verdict.flags)
            self.note(subject)
        if episode and verdict.state not in FAILING:
            episode.regain_sight(entry.state_began_at())
        if episode is None or now >= episode.flaps_until or entry.name not in episode.culprits:
            return verdict
        return episode.steady(verdict, shown.state if shown else None, now)

    def follow_job(self, group: str, members: Sequence[Member], diagnosis: Diagnosis, now: float) -> None:
        subject, finding = Subject(group), diagnosis.finding
        if not finding.state:
            if episode := self.get(subject):
                over = diagnosis.state is State.FINISHED or any(member.held for member in finding.awaited)
                episode.recover(now, for_good=over)
                self.note(subject)
            return
        ranks = [member for member in members if member.report.lockstep]
        if (before := self.get(subject)) and before.is_outlived_by(ranks):
            before.recover(now)
        stopped, state = finding.culprits or ranks, finding.worst_state()
        names = [*(rank.name for rank in finding.culprits), *finding.absent]
        culprits = tuple(sorted(names, key=natural)[:MOST_WORKERS])
        episode = self.fail(subject, state, culprits, min(_began(one, now) for one in stopped), now)
        if episode.state is state:
            episode.culprits, episode.sentence, episode.summary = (
                culprits,
                finding.sentence,
                diagnosis.summary,
            )
            episode.stopped_at = max(map(Member.stopped_at, stopped))
            self.note(subject)

    def follow_fleet(self, loss: MassLoss, all_heard: Callable[[], bool], now: float) -> None:
        """`all_heard` says whether every agent has answered, or failed to, since the monitor started."""
        episode = self.get(Subject())
        # It begins with the first few, and the rest follow within seconds.
        if len(loss.lost) > self._most_lost:
            episode = self.fail(Subject(), State.UNREACHABLE, (), loss.began, now)
            self._most_lost, episode.summary = len(loss.lost), loss.summary
            self.open_incident(Subject(), episode)
        elif episode and episode.ended is None and not loss.lost and all_heard():
            self._most_lost = 0
            episode.recover(now, for_good=True)
            self.note(Subject())

    def has_pending(self, group: str, now: float) -> bool:
        """Whether time alone can change what is shown of a group that is well: a flapping flag is due to go."""
        return any(now < episode.flaps_until for episode in self._groups.get(group, {}).values())

    def close(self, subjects: Iterable[Subject], at: float) -> None:
        """Their workers are no longer listed."""
        for subject in subjects:
            if episode := self.get(subject):
                episode.recover(at, for_good=True)
                self.note(subject)

    def subjects(self, group: str | None = None) -> list[Subject]:
        return list(self._stored if group is None else self._groups.get(group, ()))

    def expire(self, now: float) -> None:
        for subject in self.subjects():
            episodes = self._groups[subject.group]
            if now - (episodes[subject].ended or now) > _KEPT:
                del episodes[subject], self._stored[subject]
                self.changed.setdefault(subject)
                if not episodes:
                    del self._groups[subject.group]

    def fail(
        self, subject: Subject, state: State, culprits: tuple[str, ...], began: float, now: float
    ) -> Episode:
        episode = self.get(subject)
        if episode and (subject.flag or episode.takes(state, culprits, now)):
            episode.fail(state, began, now)
        else:
            if episode and episode.incident:
                self.changed[subject] = episode
            episode = Episode(
                spells=[Spell(state, began, now)], state=state, culprits=culprits, unbroken_since=now
            )
            self._groups.setdefault(subject.group, {})[subject] = episode
        self.note(subject)
        return episode

    def follow_flags(self, group: str, members: Iterable[Member], diagnosis: Diagnosis, now: float) -> None:
        flagged = [member for member in members if member.verdict.flags and member.verdict.state not in ENDED]
        for flag in TROUBLING:
            subject, workers = Subject(group, "", flag), [m for m in flagged if flag in m.verdict.flags]
            if not workers:
                self.close([subject], now)
                continue
            if flag is Flag.STRAGGLER and (episode := self.get(subject)):
                if {member.name for member in workers}.isdisjoint(episode.culprits):
                    # Another straggler is another trouble.
                    episode.recover(now)
                    self.changed[subject] = self._groups[group].pop(subject)
            episode = self.fail(subject, diagnosis.state, (), now, now)
            before = episode.carriers if episode.carriers and episode.unbroken_since < now else {}
            episode.carriers = {m.name: before.get(m.name, now) for m in workers if not m.held}
            culprits: tuple[str, ...] | None = tuple(sorted((member.name for member in workers), key=natural))
            if flag is Flag.NONFINITE and workers[0].report.lockstep:
                # It spreads to every rank, and only the first to have it is to blame.
                culprits = diagnosis.nonfinite
            if flag in (Flag.NONFINITE, Flag.STRAGGLER) and culprits is not None:
                episode.culprits, episode.summary = culprits[:MOST_WORKERS], diagnosis.summary
                self.open_incident(subject, episode)

    def open_incident(self, subject: Subject, episode: Episode) -> None:
        if not episode.incident:
            episode.opened = episode.spells[-1].found
            episode.incident = incident_id(episode.opened + self.epoch(), subject.group, repr(subject))
        self.note(subject)

    def note(self, subject: Subject) -> None:
        if (gist := _gist(self._groups[subject.group][subject])) != self._stored.get(subject):
            self._stored[subject] = gist
            self.changed.setdefault(subject)


def _gist(episode: Episode) -> tuple[object, ...]:
    """All but the wording, which changes by the second. That of a fleet event changes only when it grows."""
    latest = episode.spells[-1]
    words = episode.summary if episode.state is State.UNREACHABLE and not episode.culprits else ""
    return (
        episode.state,
        episode.culprits,
        episode.confirmed_by,
        episode.incident,
        latest.found,
        latest.ended,
        words,
    )


def _began(member: Member, now: float) -> float:
    """A stall is found only when its deadline has passed, and began with the last progress."""
    if member.outage:
        return min(member.outage.since, now)
    stalled = member.stance.overdue or member.report.state in (State.STALLED, State.HEALTHY, State.STARTING)
    return min(member.stopped_at() if stalled else member.state_began_at(), now)


def in_a_lull(troubles: Iterable[Episode], diagnosis: Diagnosis) -> Diagnosis:
    """No worker fails at this moment, but that is no recovery: it flaps, or its agent has missed a ping."""
    episodes = list(troubles)
    state = max((episode.state for episode in episodes), key=lambda state: TABLE[state].urgency)
    names = sorted({name for episode in episodes for name in episode.culprits}, key=natural)
    if all(episode.ended is None for episode in episodes):
        what = f"{state} when last heard; its agent has missed a ping"
    else:
        what = f"flapping: {state} again and again, though not at this moment"
        what += next((f" ({episode.sentence})" for episode in episodes if episode.deaths), "")
    summary = f"{fold(names, 4) or 'the job'} {what}"
    return replace(diagnosis, state=state, culprits=tuple(names), summary=summary, unsettled=True)
