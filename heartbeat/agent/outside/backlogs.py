"""Finds work that has come to a server or a consumer over a socket, and that it does not take or does not answer.

It is given the worker's sockets at each look, and reads nothing itself. Work can be left waiting in four ways:

- Connections are not accepted, or their bytes are not read. The kernel's queues show that.
- Callers give up, and the server still has their connections open.
- Callers give up, and the server closes their connections. Then only its silence shows that it answers nobody.
- Callers keep waiting for their answers, and more and more of them come.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from heartbeat.agent.outside.kernel.sockets import Socket
from heartbeat.agent.outside.snapshot import Backlog
from heartbeat.core.model.doing import Standstill
from heartbeat.core.text import count

_UNANSWERED_FOR = 2.0  # A request that is younger than this is just being served.
_LEAST_GONE = 5
_WAKES_ITSELF_WITH = 8  # The bytes that an event loop writes in order to wake itself.
_LEAST_ABANDONED = 2  # One caller that gave up may have been unusually impatient.
_LASTING = 30.0  # By then a backlog is overdue, unless its requests may only be slow.
# Requests pile up if, within the last minute, they have come in this many different seconds and over this long.
_LEAST_PILED, _GROWS_FOR = 20, 40.0
_MINUTE = 60.0
_LONGEST_HOLD = 600.0  # A request that took longer was no long poll, and sets no example.

Sockets = Mapping[str, Socket]  # By the text of their descriptors' links.


class Written(NamedTuple):
    """What a server has written since its start."""

    size: float  # In bytes, without those that are known to have gone to its log.
    calls: float


class Backlogs:
    """Follows the sockets of one worker's processes from look to look."""

    def __init__(self) -> None:
        self.held = HeldRequests()
        self._served: set[str] = set()  # The listeners at which it has been seen to take work.
        self._accepted: Collection[str] = ()
        self._acceptances = 0  # How many looks have found a new connection.
        # By socket: how much had been taken from it, how much was queued, and since when nothing was taken.
        self._queues: dict[str, tuple[Hashable, int, float]] = {}
        self._asking: set[str] = set()
        self._written = Written(0, 0)
        # None for a server that has never answered, and so may not mean to.
        self._wrote_at: float | None = None
        self._gone = 0  # The callers that have left since the server last wrote.

    def note(
        self,
        sockets: Sockets,
        watched: Collection[str],
        attended: bool,
        consumed: Collection[str],
        now: float,
        written: Written | None = None,
    ) -> Backlog | None:
        """The most telling backlog, if there is any.

        `watched` are the sockets that a thread or an event loop waits on, and `consumed` the connections on which a
        thread is in the habit of waiting. `attended` says that a thread is waiting for callers now.
        `written` is given if the kernel counts the server's answers among its writes.
        """
        listeners = {key: one for key, one in sockets.items() if one.listens}
        doors = {one.door for one in listeners.values()}
        accepted = {key: one for key, one in sockets.items() if not one.listens and one.door in doors}
        used = {one.door for one in accepted.values()}
        # A server that opens its port and then loads its model for minutes is starting, and not stuck.
        self._served = {
            k for k, one in listeners.items() if k in self._served or k in watched or one.door in used
        }
        self._acceptances += any(key not in self._accepted for key in accepted)
        self._accepted = accepted.keys()
        found = self._untaken(sockets, {*consumed, *(() if attended else accepted)}, now)
        found += filter(None, [_abandoned(accepted, now), self._answers_nobody(accepted, written, now)])
        pile = self.held.note(accepted, now, given_up=self._gone > 0 and self._wrote_at is not None)
        # Each new caller's bytes wait for a moment. That must not displace an older backlog, and begin the count again.
        lasting = [backlog for backlog in found if now - backlog.since >= _LASTING]
        older = [backlog for backlog in found if now - backlog.since >= _UNANSWERED_FOR]
        if pile and not (lasting or any(backlog.sure for backlog in older)):
            return pile
        return min(
            lasting or older or found, key=lambda backlog: (not backlog.sure, backlog.since), default=None
        )

    def _untaken(self, sockets: Sockets, to_be_read: Collection[str], now: float) -> list[Backlog]:
        """An overloaded server always has a queue, so each is timed from when something was last taken from it."""
        before, self._queues = self._queues, {}

        def since(key: str, taken: Hashable, queued: int) -> float:
            taken_before, queued_before, began = before.get(key, (taken, queued, now))
            stands = taken == taken_before and queued >= queued_before
            self._queues[key] = taken, queued, began if stands else now
            return self._queues[key][2]

        found = []
        for key, one in sockets.items():
            if one.queued and key in self._served:
                what = f"{count(one.queued, 'connection')} to {one.door} not accepted"
                found.append(Backlog(what, since(key, self._acceptances, one.queued)))
            elif one.queued and one.received and key in to_be_read:
                what = f"{count(one.queued, 'byte')} from {one.remote} not read"
                began = since(key, one.received - one.queued, one.queued)
                found.append(Backlog(what, began, sure=key in self._accepted))
        return found

    def _answers_nobody(self, accepted: Sockets, written: Written | None, now: float) -> Backlog | None:
        """For a server that closes a connection as soon as its caller gives up, so that no socket is left to tell."""
        if written is None:
            return None
        size, calls = written.size - self._written.size, written.calls - self._written.calls
        self._written = written
        if size > _WAKES_ITSELF_WITH * calls:
            self._wrote_at, self._gone = now, 0
        elif size >= 0:  # Otherwise another process has written to its log, which may hide an answer.
            self._gone += len(self._asking - accepted.keys())
        asking = {key: one for key, one in accepted.items() if one.heard_last and not one.sent}
        self._asking = {key for key, one in asking.items() if one.received_ago > _UNANSWERED_FOR}
        if self._wrote_at is None or self._gone < _LEAST_GONE or not asking:
            return None
        door = next(iter(asking.values())).door
        return Backlog(f"requests to {door} not answered, whose callers give up", self._wrote_at, sure=False)


def _abandoned(accepted: Sockets, now: float) -> Backlog | None:
    """A server that takes every connection and answers none is known by the callers that give up."""
    left = [one for one in accepted.values() if one.abandoned and one.heard_last]
    if len(left) < _LEAST_ABANDONED:
        return None
    waited = min(sorted(one.received_ago for one in left)[-_LEAST_ABANDONED], _last_answer_ago(accepted))
    what = f"{count(len(left), 'request')} to {left[0].door} not answered, whose callers have given up"
    return Backlog(what, now - waited, sure=False)


def _last_answer_ago(accepted: Sockets) -> float:
    return min((one.sent_ago for one in accepted.values() if one.sent), default=math.inf)


class HeldRequests:
    """The requests that a server has read and not answered, which may be long polls or may be stuck.

    One connection looks the same either way, but over time they differ. Long polls are released after a while, and
    there is only one for each client. Stuck requests are never released, so every new one adds to the pile. That also
    holds if only one route hangs while the server answers on the others.
    """

    def __init__(self) -> None:
        # When each request came that may be stuck, if the server has not been seen to answer a later one either.
        self.doubtful: tuple[float, ...] = ()
        self._asked_at: dict[Hashable, float] = {}
        self._longest_hold = 0.0  # Of the requests that have been released.
        self._first_look = math.inf
        self._piled = False

    def note(self, accepted: Sockets, now: float, given_up: bool) -> Backlog | None:
        """A backlog if they pile up. With `given_up`, those that are gone are known to have had no answer."""
        self._first_look = min(self._first_look, now)
        held = [
            (k, one) for k, one in accepted.items() if one.heard_last and one.received_ago > _UNANSWERED_FOR
        ]
        # A request is over once more bytes pass either way. The kernel counts the caller's goodbye as one byte.
        asked_at: dict[Hashable, float] = {
            (key, one.sent, one.received - one.abandoned): now - one.received_ago for key, one in held
        }
        holds = (
            now - at for request, at in self._asked_at.items() if request not in asked_at and not given_up
        )
        self._longest_hold = max([self._longest_hold, *(hold for hold in holds if hold < _LONGEST_HOLD)])
        self._asked_at = asked_at
        times = sorted(asked_at.values())
        too_long = [at for at in times if now - at > 2 * self._longest_hold]
        answered_at = now - _last_answer_ago(accepted)
        self.doubtful = tuple(at for at in too_long if at > answered_at - _UNANSWERED_FOR)
        recent = {int(now - at) for at in times if now - at <= _MINUTE}
        grows = len(recent) >= _LEAST_PILED and max(recent) - min(recent) >= _GROWS_FOR
        self._piled = (self._piled or grows) and len(too_long) >= _LEAST_PILED
        if not self._piled:
            return None
        # Callers that wait contentedly fit a healthy server for any length of time, so that is never confirmed.
        gave_up = sum(one.abandoned for _, one in held) >= _LEAST_ABANDONED
        what = f"requests to {held[0][1].door} pile up, and are not answered"
        # Long polls of many ages look like a pile at first sight, so only the time that we have watched counts.
        since = max(too_long[1], self._first_look)
        return Backlog(what, since, sure=False, standstill=Standstill.TASK if gave_up else Standstill.LIMITED)
