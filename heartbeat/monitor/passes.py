"""Takes the steps of the core's passes over many workers, so that none of them holds up the pings.

A small diagnosis is done on the spot. Everything else goes into a lane, whose task gives the loop a turn at least
every 50 ms. The lanes take turns too, so a small group's verdict does not wait until a large one's is done.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from heartbeat.core.fleet.core import Pass, at_once
from heartbeat.core.fleet.scheduler import Steps
from heartbeat.system.loop import SLICE, cancel, in_turns, paced
from heartbeat.system.tasks import spawn

_ON_THE_SPOT = 256  # Workers, in one step of the core.
_OWN_THREAD = 512  # A computation about more workers takes too long for the loop.
_SETTLE_EVERY = 64  # Steps.
_VERDICT_SLICE = 0.015  # Longer than that of a review, for the passes that a verdict waits for.

_Lane = tuple[Pass, bool]  # With whether its passes are large.


class Passes:
    """`settle` steps the core and publishes what has changed."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle
        self._room = 0
        self._lanes: dict[_Lane, deque[Steps]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def starter(self) -> Callable[[Pass, int, Steps], bool]:
        """For one step of the core."""
        self._room = _ON_THE_SPOT
        return self._start

    async def stop(self) -> None:
        await cancel(list(self._tasks))

    def _start(self, kind: Pass, workers: int, steps: Steps) -> bool:
        if workers <= self._room:
            self._room -= workers
            return at_once(kind, workers, steps)
        lane = kind, workers > _OWN_THREAD
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            spawn(self._run(lane), "a pass over the workers", self._tasks)
        self._lanes[lane].append(steps)
        return False

    async def _run(self, lane: _Lane) -> None:
        def all_steps() -> Steps:
            while queue:
                yield from queue.popleft()

        queue, shortest = self._lanes[lane], SLICE if lane[0] is Pass.REVIEW else _VERDICT_SLICE
        try:
            async for number, computation in paced(enumerate(all_steps(), 1), shortest):
                if computation and lane[1]:
                    await in_turns(computation, "heartbeat-diagnosis", shortest)
                elif computation:
                    computation()
                if number % _SETTLE_EVERY == 0:
                    self._settle()
        finally:
            del self._lanes[lane]
        self._settle()
