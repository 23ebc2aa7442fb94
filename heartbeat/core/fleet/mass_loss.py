"""Many agents lost at once are one event, and more likely the network's fault, or ours, than theirs."""

import math
from collections.abc import Callable

from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.text import count, fold

_WINDOW = 10.0  # Losses that are this close together count as at once.
_LONGEST = 3600.0  # Hosts that stay dead must not hold every action back for good.
_FEWEST = 3
_SHARE = 0.3
_ALWAYS_MANY = 32


class MassLoss:
    """`tell` is given the fleet's new state, the reason and the time, when such an event begins or ends."""

    def __init__(self, tell: Callable[[State, str, float], None]) -> None:
        self.lost: dict[str, str] = {}  # The agents of the present event, by key, with their hosts.
        self.began = self._latest = 0.0  # When its first agents were lost, and its last.
        self._tell = tell
        self._down: dict[str, tuple[float, str]] = {}  # Since when each agent is lost, and its host.
        self._fleet = 0  # Its size when the event began.
        self._summary = ""  # Kept until `lost` changes, since it may fold thousands of names.

    @property
    def summary(self) -> str:
        if self.lost and not self._summary:
            hosts = fold(self.lost.values(), most=4)
            self._summary = f"{len(self.lost)} of {count(self._fleet, 'agent')} were lost at once: {hosts}"
        return self._summary if self.lost else ""

    def lose(self, target: Target, fleet: int, since: float, now: float) -> None:
        """Note that an agent which used to answer has been unreachable `since` then.

        A monitor that has restarted finds all the lost agents at once, so what counts is when each went silent.
        """
        if target.key in self._down or now - since > _LONGEST:
            return
        host = target.name.rpartition(":")[0] or target.name
        self._down[target.key], self._summary = (since, host), ""
        if self.lost:
            if self.began - _WINDOW <= since <= self._latest + _WINDOW:
                self.lost[target.key], self._latest = host, max(self._latest, since)
            return
        near = {agent: loss for agent, loss in self._down.items() if abs(since - loss[0]) <= _WINDOW}
        times = sorted(at for at, _ in near.values())
        if any(
            last - first <= _WINDOW for first, last in zip(times, times[_many(fleet) - 1 :], strict=False)
        ):
            self.lost, self._fleet = {agent: host for agent, (_, host) in near.items()}, fleet
            self.began, self._latest = times[0], times[-1]
            self._tell(State.UNREACHABLE, self.summary, now)

    def regain(self, agent: str, now: float) -> None:
        """Note that an agent answers again, or is no longer watched."""
        if self._down.pop(agent, None) and self.lost.pop(agent, None) is not None:
            self._summary = ""
            if len(self.lost) <= _many(self._fleet) // 2:
                self._end("the agents that were lost at once are back, or were removed", now)

    def expire(self, now: float) -> None:
        if self.lost and now - self.began > _LONGEST:
            self._end("the agents that were lost at once stay lost, and now count one by one", now)

    def _end(self, reason: str, now: float) -> None:
        self.lost = {}
        self._tell(State.HEALTHY, reason, now)


def _many(fleet: int) -> int:
    return max(_FEWEST, min(math.ceil(_SHARE * fleet), _ALWAYS_MANY))
