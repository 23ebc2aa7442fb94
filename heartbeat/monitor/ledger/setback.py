"""What one failure costs a job or an independent worker, from the moment it stops until it has caught up.

    it stands, as its episode says  ->  it goes on by itself
                                    ->  a new process starts up  ->  that takes the lost steps again

An episode ends as soon as a new process is there, so the last two parts are followed here.
"""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.episode import Episode
from heartbeat.core.fleet.naming import SKEW
from heartbeat.core.model.lost_time import CRASH, HANG, REDONE, UNHEALTHY, UNSEEN
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.monitor.history.stretches import Stretch
from heartbeat.monitor.ledger.book import Book
from heartbeat.monitor.ledger.progress import Progress, back_at_work, count_of, time_of

_CAUSES = {
    State.STALLED: HANG,
    State.FROZEN: HANG,
    State.CRASHED: CRASH,
    State.UNHEALTHY: UNHEALTHY,
    State.UNREACHABLE: UNSEEN,
}
_MOST_HOSTS = 64


class Scene(NamedTuple):
    """One group at one moment. The core's times are monotonic, and adding `epoch` makes them Unix times."""

    book: Book
    group: WorkerGroup
    epoch: float
    now: float  # Unix time.
    retention: float


class Setback(Struct, kw_only=True, omit_defaults=True):
    worker: str  # Empty for a job of ranks.
    pool_size: int = 1  # With this worker, when it failed.
    hosts: tuple[str, ...] = ()
    standstill: Stretch | None = None
    stopped_at: float = 0.0
    # One of its processes, by which a restart is told from a recovery.
    witness: str = ""
    incarnation: str = ""
    progress: Progress | None = None  # When it stopped. None once it is back at work.
    cancelled: bool = False  # It ended cleanly without having moved again.
    redoing: Stretch | None = None
    redo_until: float = 0.0
    replaced: bool = False  # It is still listed as failed, but its pool has another worker in its place.

    @property
    def is_over(self) -> bool:
        return self.progress is None and self.redoing is None

    def follow(self, scene: Scene, episode: Episode | None) -> None:
        if episode and episode.ended is None:
            self._stand(scene, episode)
            return
        ended = episode.ended + scene.epoch if episode and episode.ended else scene.now
        entry = self._find_witness(scene.group)
        if entry is None or self.replaced:
            self.leave(scene.book, ended)
        elif self.progress is not None:
            self._come_back(scene, entry.member(), self.progress, ended)
        if entry and self.redoing and self.progress is None:
            self._redo(scene, entry.member())

    def leave(self, book: Book, at: float) -> None:
        """It is no longer listed. A whole job may yet come back, while one of a pool is done with."""
        book.close(self.redoing, at)
        self.redoing = None
        if self.pool_size == 1 and not self.replaced:
            book.suspend(self.standstill, at)
        else:
            self.end(book, at)

    def end(self, book: Book, at: float) -> None:
        book.close(self.standstill, at)
        self.standstill, self.progress, self.cancelled = None, None, False

    def _stand(self, scene: Scene, episode: Episode) -> None:
        if self.replaced:
            return
        book, began = scene.book, episode.spells[-1].began + scene.epoch
        if stopped_again := self._stopped_again(scene):
            began = max(began, stopped_again)
        if stopped_again or self._was_given_up(scene, began):
            self.end(book, began)
        cause, since = self._cause(scene, episode)
        changed_at = episode.changed_at + scene.epoch if episode.changed_at else began
        if self.standstill is None:
            # It goes back to when the work stopped. That is later than the episode's start if an agent was lost first.
            began = max(began, since if self.progress is None or cause is None else max(since, changed_at))
            if cause or self.progress is None:
                self._begin(scene, episode, began)
            if cause:
                self.standstill = self._open(book, cause, began)
                self.standstill.begins_failure = True
        elif self.standstill.cause == cause:
            book.resume(self.standstill)
        elif cause:
            self._switch(book, cause, max(since, began, changed_at))
        else:  # Its peers no longer wait. If they are new processes, the restart is still to be paid for.
            book.close(self.standstill, since)
            self.standstill = None
        self._blame(scene, episode)

    def _stopped_again(self, scene: Scene) -> float | None:
        """If it has worked while it was out of sight, and so this is another failure: when that began."""
        last_seen = self.standstill.ended if self.standstill else None
        if last_seen is None or (entry := self._find_witness(scene.group)) is None:
            return None
        stopped_at = entry.member().stopped_at() + scene.epoch
        worked = entry.report.position.beats and entry.report.state in (State.STALLED, State.CRASHED)
        return stopped_at if worked and stopped_at > last_seen + SKEW else None

    def _begin(self, scene: Scene, episode: Episode, began: float) -> None:
        entries = scene.group.entries
        own = [entries[self.worker]] if self.worker else [e for e in entries.values() if e.report.lockstep]
        witness = next((entries[name] for name in episode.culprits if name in entries), own[0])
        self.witness, self.incarnation = witness.name, witness.report.incarnation
        self.stopped_at, self.hosts = began, ()
        self.progress = Progress.of(entry.report for entry in own)
        if self.redoing and self.progress.step is not None:
            self.progress = replace(self.progress, step=max(self.progress.step, int(self.redo_until)))
        scene.book.changed = True

    def _cause(self, scene: Scene, episode: Episode) -> tuple[str | None, float]:
        """With the earliest time from which it can hold. None while the job runs on with an agent out of touch."""
        began = episode.spells[-1].began + scene.epoch
        if self.worker:
            shown = scene.group.entries[self.worker].published
            if shown and shown.verdict.state is State.UNREACHABLE:
                return UNSEEN, shown.since + scene.epoch
            if self.standstill and self.standstill.cause == UNSEEN and shown:
                return _CAUSES.get(episode.state, HANG), shown.since + scene.epoch
        elif episode.state is State.UNREACHABLE:
            # Ranks run in step, so those that are heard tell whether the host was lost or only its agent.
            if not scene.group.counts[State.WAITING]:
                return None, scene.now
            if self.standstill is None:
                shown_ranks = (entry.published for entry in scene.group.entries.values() if entry.published)
                waiting = (one.stopped_at() for one in shown_ranks if one.verdict.state is State.WAITING)
                began = min(waiting) + scene.epoch
            return CRASH, began
        return _CAUSES.get(episode.state, HANG), began

    def _blame(self, scene: Scene, episode: Episode) -> None:
        """The culprits may be named late. A process that has started since may be on another host."""
        culprits = (scene.group.entries.get(name) for name in episode.culprits[:_MOST_HOSTS])
        members = (entry.member() for entry in culprits if entry)
        hosts = tuple(sorted({one.host for one in members if one.began_at() <= episode.spells[-1].found}))
        if hosts and self.standstill and hosts != self.standstill.hosts:
            self.hosts = self.standstill.hosts = hosts
            scene.book.changed = True

    def _come_back(self, scene: Scene, member: Member, before: Progress, ended: float) -> None:
        book, report = scene.book, member.report
        started = member.began_at() + scene.epoch
        same = (
            report.incarnation == self.incarnation
            if member.name == self.witness
            else started < self.stopped_at
        )
        if same:
            moved = member.stopped_at() + scene.epoch > self.stopped_at + SKEW
            if moved or report.state not in (State.DRAINING, State.FINISHED, State.CRASHED):
                self.end(book, ended)
            elif report.state is not State.DRAINING and not self.cancelled:
                self.leave(book, member.state_began_at() + scene.epoch)
                self.cancelled = report.state is State.FINISHED
            return
        book.close(self.redoing, self.stopped_at)
        self.redoing = None
        back = member.state_began_at() if report.state is State.FINISHED else back_at_work(member, before)
        if self._was_given_up(scene, started) and not before.is_resumed_by(report):
            if back is not None:
                self.end(book, started)  # This is another job under the same name.
            return
        self._restart(book, min(ended, started))
        if back is not None:
            self.end(book, back + scene.epoch)
            if (until := before.regained_at(report)) > max(count_of(report) - report.position.beats, 0):
                self.redoing, self.redo_until = self._open(book, REDONE, back + scene.epoch), until

    def _was_given_up(self, scene: Scene, started: float) -> bool:
        """Whether a process that started then cannot be taken for the restart, unless its steps prove that."""
        last_seen = self.standstill.ended if self.standstill else None
        return self.cancelled or (last_seen is not None and started - last_seen > scene.retention)

    def _restart(self, book: Book, since: float) -> None:
        if self.standstill and self.standstill.cause == CRASH:
            book.resume(self.standstill)
        else:
            self._switch(book, CRASH, min(since, (self.standstill and self.standstill.ended) or since))

    def _redo(self, scene: Scene, member: Member) -> None:
        if count_of(member.report) >= self.redo_until:
            scene.book.close(self.redoing, time_of(self.redo_until, member) + scene.epoch)
        elif member.report.state is State.FINISHED:
            scene.book.close(self.redoing, member.state_began_at() + scene.epoch)
        else:
            scene.book.resume(self.redoing)
            return
        self.redoing = None

    def _switch(self, book: Book, cause: str, at: float) -> None:
        at = max(at, self.standstill.began) if self.standstill else at
        book.close(self.standstill, at)
        self.standstill = self._open(book, cause, at)

    def _open(self, book: Book, cause: str, began: float) -> Stretch:
        return book.open(self.worker, cause, began, 1 / self.pool_size, self.hosts)

    def _find_witness(self, group: WorkerGroup) -> Entry | None:
        """A job may come back with fewer ranks, or under other names."""
        entry = group.entries.get(self.witness)
        if self.worker or (entry and _is_heard(entry)):
            return entry
        return next((one for one in group.entries.values() if one.report.lockstep and _is_heard(one)), entry)


def _is_heard(entry: Entry) -> bool:
    return not (entry.ended or entry.stale or entry.watched.outage)
