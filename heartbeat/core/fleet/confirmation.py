"""Whether a trouble is worth waking someone.

A state tells at once what is seen, and a stall shows in about 10 s. Most such stalls are a first evaluation or a
slow save, so a page needs more. How much more depends on the evidence:

- A death, a stopped process, a worker that says it is unhealthy, a lost agent, an overrun of a deadline that the
  user set (the start-up timeout is one) and a proven deadlock leave no doubt. They are confirmed at once.
- An overrun of a learned deadline is confirmed when the stall has lasted `confirm_after`. A worker that is plainly
  working is not stalled in the first place.
- A service is confirmed when its users have suffered for `confirm_after`: most of its work fails, or work waits and
  none is completed.
- One task or request may only be slow, and gets the start-up timeout. Nothing is confirmed for a task while it is
  within a time limit that its framework will enforce.
- A target that has never answered may be a host that is still booting. It gets the start-up timeout.
- Some workers are surely gone, but may have been meant to go. SIGTERM is how schedulers move and remove the workers
  of a pool, and they kill one that is still draining when its grace is over. A sidecar that went while we were down
  may have ended well with its job. These confirm nothing by themselves.

A pool with `min_up` is judged as a whole instead: it is confirmed when fewer are up, whoever is missing and why. A
worker whose failure is still in doubt counts as up. The ranks of a job need each other, so they have no `min_up`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from signal import SIGTERM

from heartbeat.core.fleet.entries import Entry, WatchedTarget, WorkerGroup
from heartbeat.core.fleet.episode import RELAPSE, Episode
from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.fleet.replacement import kind_of
from heartbeat.core.model.doing import Standstill
from heartbeat.core.model.states import ENDED, FAILING, UP, State
from heartbeat.core.model.tuning import MinUp, Tuning
from heartbeat.core.model.verdict import Confirmation, Diagnosis, Finding, Member, Verdict


def confirm(
    episodes: Episodes,
    group: WorkerGroup,
    troubles: dict[Subject, Episode],
    diagnosis: Diagnosis,
    tuning: Tuning,
    restoring: bool,
    now: float,
) -> Confirmation:
    """Whether the group is confirmed. Its `troubles`, which are its open episodes, keep the answer.

    Nothing is confirmed anew on a verdict that may be out of date: one from before a restart, or about a target that
    is no longer watched. While the monitor is `restoring`, more of the group may still be listed.
    """
    _find_looping_pools(episodes, group, troubles, now)
    shown = [(m, group.entries[name]) for name, m in group.troubled.items() if m.verdict.state in FAILING]
    failing = [(member, entry.watched) for member, entry in shown if _is_heard(entry)]
    down = {m.name for m, watched in failing if _is_surely_down(m, watched, tuning, now)}
    shortage = Subject(group.name, shortage=True)
    if tuning.min_up is not None and not group.lockstep:
        for subject, episode in troubles.items():
            episode.confirmed_by = None  # The pool is confirmed as a whole or not at all.
            episodes.note(subject)
        was_short = shortage in episodes.open_in(group.name, now)
        down |= {m.name for m, entry in shown if (was_short and entry.stale) or not entry.watched.wanted}
        if was_short:  # A worker that flaps has not recovered between two of its failures.
            down |= {subject.worker for subject, episode in troubles.items() if episode.ended is not None}
        is_new = now - group.first_seen < tuning.startup_timeout and not was_short
        listed = [entry.published for entry in group.entries.values() if entry.published]
        found = _by_min_up(listed, frozenset(down), tuning.min_up, is_new)
        if found.confirmed and (was_short or not restoring or now - group.first_seen > RELAPSE):
            episodes.fail(shortage, State.UNHEALTHY, (), now, now)
            return found
        episodes.close([shortage], now)
        return Confirmation(remark=found.remark)
    episodes.close([shortage], now)
    meant = {m.name for m, watched in failing if _may_be_meant(m, watched, now)}
    sure: set[str] = set()
    for subject, episode in troubles.items():
        if subject.worker:
            state = (group.entries[subject.worker].shown or Verdict(episode.state)).state
            names, whole = [subject.worker], False
            if subject.worker in meant and state is State.CRASHED:
                episode.confirmed_by = None
        else:
            state = diagnosis.finding.worst_state() if diagnosis.finding.state else episode.state
            names = [m.name for m, _ in shown if m.report.lockstep]
            latest = episode.spells[-1]
            # Time in which we could not see the job is no time that it has stood still.
            seen_at = (
                max(latest.found, episode.changed_at) if latest.state is State.UNREACHABLE else latest.found
            )
            whole = _job_is_surely_down(group, diagnosis.finding, now - seen_at, tuning)
        episode.confirm(state, whole or any(name in down and name not in meant for name in names), now)
        episodes.note(subject)
        if episode.confirmed_by:
            sure.update(names or group.entries.keys() & episode.culprits)
    confirmed = any(episode.confirmed_by for episode in troubles.values())
    # In a crash loop the state changes by the second, and a page may be sent at any of them.
    deaths = (episode.sentence for episode in troubles.values() if episode.is_crash_loop)
    untold = next((how for how in deaths if how not in diagnosis.summary), "")
    return Confirmation(confirmed, frozenset(sure), untold and f"workers keep dying ({untold})")


def _find_looping_pools(
    episodes: Episodes, group: WorkerGroup, troubles: dict[Subject, Episode], now: float
) -> None:
    """One worker may die twice by chance, as when a user repeats a request that is too slow. Most of a pool do not."""
    doubted = {s.worker: e for s, e in troubles.items() if e.has_died_again(now) and not e.is_crash_loop}
    if not doubted:
        return
    again = Counter(kind_of(s.worker) for s, e in episodes.of(group.name).items() if e.has_died_again(now))
    if max(again.values()) < 2:
        return
    sizes = Counter(
        kind_of(name) for name, e in group.entries.items() if e.report.state is not State.FINISHED
    )
    for name, episode in doubted.items():
        kind = kind_of(name)
        episode.pool_loops = again[kind] > max(sizes[kind] / 2, 1)


def _is_heard(entry: Entry) -> bool:
    return not entry.stale and (entry.watched.wanted or entry.ended)


def _is_surely_down(member: Member, watched: WatchedTarget, tuning: Tuning, now: float) -> bool:
    """For a worker that is shown as failing."""
    if not watched.has_answered:
        return now - member.since >= tuning.startup_timeout
    report, standstill = member.report, member.stance.standstill
    own = member.verdict.state is report.state
    overran = report.actionable or (report.declared and report.state is State.STALLED)
    if (own and overran) or standstill is Standstill.DEADLOCK or member.stance.certain:
        return True
    if own and report.onset is not None:
        return now - member.began_at() - report.onset >= tuning.confirm_after
    if member.verdict.state is not State.STALLED:
        return True
    return now - member.since >= _patience(standstill, tuning)


def _patience(standstill: Standstill, tuning: Tuning) -> float:
    """How long a stall on a deadline that we guessed must last."""
    if standstill is Standstill.TASK:
        return max(tuning.confirm_after, tuning.startup_timeout)
    return math.inf if standstill is Standstill.LIMITED else tuning.confirm_after


def _may_be_meant(member: Member, watched: WatchedTarget, now: float) -> bool:
    report = member.report
    if member.verdict.state is State.UNREACHABLE and watched.may_have_left:
        # Else its next run is late.
        return not report.expect_every or now - member.since < report.expect_every
    if member.verdict.state is State.UNREACHABLE and report.state is State.DRAINING:
        return not report.lockstep
    return member.verdict.state is State.CRASHED and report.signal == SIGTERM and not report.lockstep


def _job_is_surely_down(group: WorkerGroup, finding: Finding, lasted: float, tuning: Tuning) -> bool:
    """For the job as a whole: its culprit can change while it stands still, or be out of our view."""
    # In a sidecar, a culprit that is absent is the fleet monitor's word that a rank on another host is down.
    down_elsewhere = finding.state is not State.STALLED and bool(finding.absent)
    sure = finding.deadlock or down_elsewhere or lasted >= tuning.confirm_after
    return any(
        rank.verdict.state in (State.STALLED, State.WAITING) and rank.report.lockstep and _is_heard(entry)
        for entry in group.entries.values()
        if (rank := entry.published)
        and (sure or (rank.report.actionable and rank.report.state is State.STALLED))
    )


def _by_min_up(members: Sequence[Member], down: frozenset[str], min_up: MinUp, is_new: bool) -> Confirmation:
    """`down` names those that surely are. A pool that `is_new` has time to reach its size."""
    workers = [member for member in members if not member.report.launcher]
    unfinished = [worker for worker in workers if worker.report.state is not State.FINISHED]
    needed = min_up.count or math.ceil(min_up.percent * _most_at_once(unfinished) / 100)
    up = sum(worker.verdict.state in UP and worker.name not in down for worker in workers)
    if up >= needed:
        return Confirmation()
    down = down.intersection(worker.name for worker in workers)
    in_doubt = sum(worker.verdict.state in FAILING and worker.name not in down for worker in workers)
    growing = is_new and not down and _most_at_once(workers) < needed
    confirmed = up + in_doubt < needed and not growing
    return Confirmation(confirmed, down if confirmed else frozenset(), f"{up} up, and min-up is {needed}")


def _most_at_once(workers: Sequence[Member]) -> int:
    """The size of a pool.

    Where replacements get new names, the dead stay listed beside them. Counting both would make a pool that is
    whole again look half down.
    """
    changes = []
    for worker in workers:
        changes.append((worker.began_at(), 1))
        if worker.report.state in ENDED:
            changes.append((worker.state_began_at(), -1))
        elif worker.verdict.state is State.UNREACHABLE and worker.report.state is not State.STARTING:
            changes.append((worker.since, -1))
    changes.sort(key=lambda change: (change[0], -change[1]))
    return max(accumulate(step for _, step in changes), default=0)
