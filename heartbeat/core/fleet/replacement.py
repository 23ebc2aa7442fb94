"""Which lost workers have been replaced by one of another name, and so leave the list.

A scheduler gives each replica a new name, so a killed one never comes back, and would page until its retention was
over. A worker counts as replaced when a newcomer of its kind is up. Each newcomer replaces only one, so a pool that
has lost two and regained one goes on failing. The members of a numbered set, such as shards, each have work of their
own, so only one with the same number replaces one of those. The ranks of a job are replaced together, by its next run.
"""

import math
import re
from collections.abc import Iterable, Iterator

from heartbeat.core.fleet.entries import Entry, WorkerGroup
from heartbeat.core.fleet.episode import RELAPSE
from heartbeat.core.fleet.naming import SKEW
from heartbeat.core.model.coverage import Coverage
from heartbeat.core.model.states import State
from heartbeat.core.text import count

_READY = (State.HEALTHY, State.IDLE)
# A word may have a number after it. Kubernetes makes its suffixes without vowels, so that they spell no word.
_WORD = re.compile(r"(?=[^\W\d]*?[^\W\db-df-hj-np-tv-z])([^\W\d]{2,})\d*")
# A part of a name that is a small number, alone or after a word: `3`, `shard3`, `db3`. A longer one is a time or an id.
_NUMBERED = re.compile(r"(\d{1,4})|(?:[a-z]{2}|(?=.*[^\W\db-df-hj-np-tv-z])[^\W\d]{2,})(\d{1,3})")
# These have numbers that stand for no place in a set: an IP address, a UUID, a pool's process, and a pid at the end.
_NO_PLACE = re.compile(
    r"(?<!\d)(\d{1,3}[-._]){3}\d{1,3}(?!\d)|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|child-[\d.]+|\d{4,}$"
)

# The workers that go, the newcomers that are used up by taking their place, and the reason in words.
Replacement = tuple[list[Entry], Iterable[Entry], str]


def kind_of(name: str) -> tuple[str, ...]:
    """The words of a name, less what tells replicas apart: `web-2`, `web-b` and `web-7d9f8-xkzpq` are all `web`."""
    return tuple(word[1] for part in re.split(r"[\W_]+", name.lower()) if (word := _WORD.fullmatch(part)))


def numbers_of(name: str, pid: int = 0) -> tuple[int, ...]:
    """Its place in a numbered set: 1 for `shard-1` and `job-1-xkzpq`, and none for `web-7d9f8-xkzpq`."""
    parts = re.split(r"[\W_]+", _NO_PLACE.sub("", name.lower()))
    # The first process of a container has pid 1, and may well be number 1 too.
    if pid > 1 and parts[-1] == str(pid):
        parts.pop()
    return tuple(int(number[1] or number[2]) for part in parts if (number := _NUMBERED.fullmatch(part)))


def replaced(group: WorkerGroup) -> Iterator[Replacement]:
    """The workers that have been replaced, some at a time. The caller removes each lot at once."""
    yield from _of_earlier_runs(group)
    for old, new in _replacements(group):
        if group.has(old):
            gone = [old] if old.ended else [one for one in _replica_of(old) if one.group == group.name]
            yield gone, _replica_of(new), f"replaced by {new.name}"


def _of_earlier_runs(group: WorkerGroup) -> Iterator[Replacement]:
    """A job can start again under other names, or with fewer ranks.

    A lost rank is then replaced by the new one with its number. If there is no such number now, the job does without.
    """
    ranks = [e for e in group.entries.values() if e.report.lockstep and e.report.rank is not None]
    numbers, sizes = {e.report.rank for e in ranks}, {e.report.world_size for e in ranks}
    if len(numbers) == len(ranks) and len(sizes) < 2:
        return
    ranks.sort(key=Entry.began_at)
    newest, latest = ranks[-1], {entry.report.rank: entry for entry in ranks}
    size = newest.report.world_size
    successors = {e: newest if (e.report.rank or 0) >= size > 0 else latest[e.report.rank] for e in ranks}
    if old := [entry for entry, later in successors.items() if _went_before(entry, later)]:
        old += [e for e in group.entries.values() if e.report.launcher and _went_before(e, newest)]
        yield old, (), f"its job has started again with {count(size, 'rank')}"


def _went_before(entry: Entry, later: Entry) -> bool:
    """Whether it had ended, or was lost or no longer watched, by the time that the other began."""
    outage = entry.watched.outage
    gone_at = entry.state_began_at() if entry.ended else outage.since if outage else math.inf
    is_gone = gone_at < later.began_at() + SKEW or not (entry.watched.wanted or entry.ended)
    return is_gone and entry.began_at() < later.began_at()


def _replica_of(entry: Entry) -> Iterable[Entry]:
    """The workers that come and go with this one. A sidecar has one command, but a node's agent has many."""
    whole = entry.report.command and not entry.watched.target.ephemeral
    return entry.watched.entries.values() if whole else (entry,)


def _replacements(group: WorkerGroup) -> list[tuple[Entry, Entry]]:
    """Each lost worker that has been replaced, with the newcomer."""
    troubled = (group.entries[name] for name, member in group.troubled.items() if not member.report.lockstep)
    lost = {entry: since for entry in troubled if (since := _wanted_since(entry)) is not None}
    if not lost:
        return []
    earliest = min(lost.values())
    newcomers: dict[object, list[Entry]] = {}
    fresh = (
        e for e in group.entries.values() if not e.has_replaced and e.began_at() > earliest and _is_ready(e)
    )
    for entry in sorted(fresh, key=lambda entry: (entry.began_at(), entry.name), reverse=True):
        newcomers.setdefault(_post(entry, group), []).append(entry)
    pairs = []
    for entry, since in sorted(lost.items(), key=lambda item: (item[1], item[0].name)):
        alike = newcomers.get(_post(entry, group), [])
        while alike and alike[-1].began_at() <= since:
            alike.pop()
        if alike:
            pairs.append((entry, alike.pop()))
    return pairs


def _post(entry: Entry, group: WorkerGroup) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """What a worker and its replacement have in common. The later of two with one name is listed as `NAME.2`."""
    name = entry.report.name
    stem, _, suffix = name.rpartition(".")
    name = stem if suffix.isdecimal() and stem in group.entries else name
    return kind_of(name), numbers_of(name, entry.report.pid)


def _wanted_since(entry: Entry) -> float | None:
    """From when a newcomer may be its replacement. None if it is not lost, or is not of a pool."""
    report, watched, outage = entry.report, entry.watched, entry.watched.outage
    if report.expect_every:
        return None
    if entry.ended:
        # A program that ends by its own error may have been a job with a task of its own, which nobody has done.
        if report.state is not State.CRASHED or not (report.signal or report.coverage is Coverage.ADAPTER):
            return None
        gone_at = entry.state_began_at()
    elif not watched.wanted or (watched.target.joined and outage and outage.state is State.UNREACHABLE):
        gone_at = entry.state_began_at() if report.state is State.DRAINING else entry.seen_at
    else:
        return None  # A target that is still on the list is still expected to answer.
    # A rolling deploy starts the new one first. One that started along with the old one is only its sibling.
    return max(gone_at - RELAPSE, (entry.began_at() + gone_at) / 2)


def _is_ready(entry: Entry) -> bool:
    heard = not (entry.stale or entry.watched.outage) and entry.watched.wanted
    return heard and entry.report.state in _READY and not (entry.restarts or entry.report.lockstep)
