"""What a rank tells of the channels in which it meets its peers: process groups, links and the rendezvous.

An adapter calls `publish`, which writes the record's section as one JSON array: the version, the time at
which a count last changed, `blocked`, whether the list is cut, `exhausted`, and an array for each channel.
core/model/waits.py says what the fields mean.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from heartbeat.worker import reporter
from heartbeat.worker.record import layout
from heartbeat.worker.unpatched import monotonic

VERSION = 1
RENDEZVOUS = "rendezvous"
PEERS, DEVICE = "peers", "device"
UNKNOWN = -1  # For `completed`.
UNNAMED = "a collective"  # For `operation`.
MOST_CHANNELS = 64
MEMBERS_LENGTH = 256
TEXT_LENGTH = 200


class Channel(NamedTuple):
    name: str
    members: str
    entered: int
    completed: int
    operation: str = ""
    shape: str = ""
    location: str = ""


def members(ranks: Iterable[int]) -> str:
    """Ranks as evenly spaced runs: `0-3`, `3-99995/8`, `0,5`. Empty if that would be too long."""
    numbers, runs, start = sorted(set(ranks)), [], 0
    while start < len(numbers):
        end = min(start + 1, len(numbers) - 1)
        stride = numbers[end] - numbers[start]
        while end + 1 < len(numbers) and numbers[end + 1] - numbers[end] == stride:
            end += 1
        if stride != 1 and end - start < 2:
            end = start
        last = "" if end == start else f"-{numbers[end]}" + ("" if stride == 1 else f"/{stride}")
        runs.append(f"{numbers[start]}{last}")
        start = end + 1
    text = ",".join(runs)
    return text if len(text) <= MEMBERS_LENGTH else ""


class _Published(NamedTuple):
    record: object
    channels: tuple[Channel, ...] = ()
    blocked: str = ""
    exhausted: bool = False
    moved_at: float = 0.0


_last = _Published(None)


def amend(channel: Channel) -> None:
    """Replace one channel, or add it. The rank is on the move, so it is not blocked."""
    others = (one for one in _last.channels if one.name != channel.name)
    publish([*others, channel], "", _last.exhausted)


def withdraw() -> None:
    """The adapter has turned off. Counts that stand still from now on must not pass for the rank's."""
    global _last
    if reporter.active and reporter.active.record is _last.record:
        reporter.active.record.set_section(b"")
    _last = _Published(None)


def _has_moved(before: Sequence[Channel], now: Sequence[Channel]) -> bool:
    """Learning how many operations have completed, or ceasing to know it, is no progress."""
    completed = {channel[:3]: channel.completed for channel in before}
    return any(
        (earlier := completed.get(channel[:3])) is None
        or (earlier != channel.completed and UNKNOWN not in (earlier, channel.completed))
        for channel in now
    )


def publish(
    channels: Sequence[Channel], blocked: str = "", exhausted: bool = False, is_progress: bool = True
) -> None:
    """Replace all that was published before. `exhausted`: its loader ran out, and it has taken no step since.

    A count that changes is progress, unless it only tells where the rank stands.
    """
    global _last
    record, facts = reporter.current().record, (tuple(channels), blocked, exhausted)
    if record is _last.record and facts == _last[1:4]:
        return
    moved = record is not _last.record or _has_moved(_last.channels, channels)
    moved_at = (monotonic() if moved else _last.moved_at) if is_progress else 0.0
    _last = _Published(record, *facts, moved_at)
    kept = sorted(channels, key=lambda channel: channel.completed >= channel.entered)[:MOST_CHANNELS]
    rows = [(*c[:4], *(layout.clip(text, TEXT_LENGTH) for text in c[4:])) for c in kept]
    while True:
        section = [VERSION, moved_at, blocked, len(rows) < len(channels), exhausted, rows]
        if record.set_section(json.dumps(section, separators=(",", ":")).encode()) or not rows:
            return
        del rows[len(rows) * 3 // 4 :]
