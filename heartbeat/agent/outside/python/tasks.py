"""Follows the tasks of one process's asyncio loop from one reading to the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from heartbeat.agent.outside.followed import FollowedProcess, FollowedThread
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.python.coroutines import MOST_MEMORY, SECONDS, Coroutines, event_loops
from heartbeat.agent.outside.python.places import VALID_FOR
from heartbeat.agent.outside.snapshot import Place, Spot, Task
from heartbeat.core.model.stacks import Thread

# The time between two readings of a loop that runs. It grows with the memory that has to be searched.
_SPACING, _SPACING_AT_MOST = 2.0, 20.0


class FollowedTasks:
    def __init__(self, process: FollowedProcess) -> None:
        self._process = process
        self._coroutines: Coroutines | None = None
        self._thread, self._read_at = 0, -math.inf
        # For each place: the marks of the tasks that are there, and since when none of them has left.
        self._places: dict[Place, tuple[set[int], float]] = {}
        self._unseen: list[Task] = []

    def read(self, stacks: Sequence[Thread], place_of: Callable[[Thread], Place], now: float) -> None:
        """A coroutine does not tell whose it is, so those of a process with several loops are not read."""
        loops, process = event_loops(stacks), self._process
        thread = process.threads.get(next(iter(loops))) if len(loops) == 1 else None
        if thread is None or process.stat.memory > MOST_MEMORY or (thread.usage.busy and _goes_on(thread)):
            self._places = {}
            return
        spacing = max(_SPACING, _SPACING_AT_MOST * process.stat.memory / MOST_MEMORY)
        if thread.ran_at <= self._read_at or (now - self._read_at < spacing and _goes_on(thread)):
            return
        self._coroutines = self._coroutines or Coroutines(process.pid, loops[thread.id])
        chains = defaultdict(list)
        for chain in procfs.within(SECONDS, self._coroutines.read) or ():
            chains[chain.frames].append(chain)
        present: dict[Place, set[int]] = defaultdict(set)
        for frames, alike in chains.items():
            place = place_of(Thread(pid=process.pid, id=0, frames=frames))
            polls = place.spot is Spot.TIMER and (place.loop or (place.ahead and place.ahead.endless))
            present[place] |= {chain.lasting_mark if polls else chain.mark for chain in alike}
        before, self._places = self._places, {}
        for place, there in present.items():
            earlier, since = before.get(place, (there, now))
            self._places[place] = there, since if earlier <= there else now
        # A task that runs is not suspended, and one that has just gone may have done what another waits for. Until
        # the next reading, each is represented by what it could do.
        self._unseen = [
            Task(Place(ahead=place.ahead), now) for place in before.keys() - present.keys() if place.location
        ]
        if thread.place is None or thread.place.spot is not Spot.LOOP:
            self._unseen.append(Task(Place(), now))
        self._thread, self._read_at = thread.id, now

    def of(self, thread: FollowedThread, now: float) -> tuple[Task, ...]:
        """The tasks, as far as the last reading still holds. A loop that has since come to rest has them elsewhere."""
        holds = thread.ran_at <= self._read_at or (_goes_on(thread) and now - self._read_at <= VALID_FOR)
        if thread.id != self._thread or not holds or not any(place.location for place in self._places):
            return ()
        seen = (Task(place, since) for place, (_, since) in self._places.items())
        return (*seen, *(self._unseen if _goes_on(thread) else ()))


def _goes_on(thread: FollowedThread) -> bool:
    """Whether it runs or has a timer, so that there will be another occasion to read it."""
    return thread.call is None or thread.call.timeout is not None
