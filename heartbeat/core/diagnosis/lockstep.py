"""Who holds up a job whose ranks wait for each other.

The evidence is taken in order: a death, the state of the process, a hold, a rank that never joined, and only
then how far each rank has come.
"""

from collections.abc import Sequence
from itertools import islice

from heartbeat.core.diagnosis.finding import Finding, accuse, is_down
from heartbeat.core.diagnosis.first_failure import FirstFailure
from heartbeat.core.diagnosis.laggards import laggards, quiet
from heartbeat.core.diagnosis.stall import Stall
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.text import fold

_MOST_MISSING = 1024
_PAUSED = 1.0  # A held rank that has been quiet for so long may be at a breakpoint.


class Lockstep:
    """Follows the ranks of one group from one look to the next."""

    def __init__(self) -> None:
        self.first_failure = FirstFailure()
        self._last = Finding()
        self._stall: Stall | None = None

    def examine(self, ranks: Sequence[Member], missing: Sequence[str], whole: bool, now: float) -> Finding:
        """`whole` is false if ranks may be running where we do not look."""
        if found := self.first_failure.review(ranks, self._last, bool(missing), now):
            self._last, self._stall = Finding(), None
            return found
        self._last = self._among_living(ranks, missing, whole, now)
        return self._last

    def _among_living(
        self, ranks: Sequence[Member], missing: Sequence[str], whole: bool, now: float
    ) -> Finding:
        living = [rank for rank in ranks if rank.report.state is not State.FINISHED]
        stalled = [rank for rank in living if rank.report.state is State.STALLED and not rank.held]
        stall, self._stall = self._stall, None
        if down := [rank for rank in living if is_down(rank) and not rank.held]:
            return accuse([*down, *self._also_hung(living, stalled, down, bool(missing))], now)
        held = [r for r in living if r.held and (is_down(r) or r.outage or quiet(r) > _PAUSED)]
        if held and (stalled or self._last.awaited):
            return Finding(awaited=tuple(held))
        if not stalled:
            return Finding()
        if missing and whole and all(rank.report.position.beats <= 1 for rank in ranks):
            sentence = f"{fold(missing, 4)} never joined"
            return Finding(state=State.STALLED, sentence=sentence, absent=tuple(missing))
        # A rank that owes no progress shows nothing by its counts.
        counted = [rank for rank in living if rank.report.deadline or rank.report.state is not State.HEALTHY]
        if not missing and len(stalled) == len(counted) and (left := _left_early(ranks, stalled)):
            return accuse(left, now)
        self._stall = stall or Stall(counted, now)
        return self._stall.weigh(counted, stalled, self._last, bool(missing), now)

    def _also_hung(
        self, living: list[Member], stalled: list[Member], down: list[Member], partial: bool
    ) -> list[Member]:
        """Stalled ranks that are culprits in their own right, beside those that are down."""
        named = {rank.name for rank in self._last.culprits if rank.report.state is State.STALLED}
        if stalled and not partial and not any(rank.outage for rank in living):
            behind = [rank for rank in laggards(living) if not rank.report.position.in_collective]
            if 2 * len({rank.name for rank in (*behind, *down)}) <= len(living):
                named.update(rank.name for rank in behind)
        return [rank for rank in stalled if rank.name in named and not is_down(rank)]


def missing_ranks(ranks: Sequence[Member]) -> tuple[str, ...]:
    """The names of the ranks that the world size promises and no agent has reported."""
    seen = {rank.report.rank for rank in ranks}
    size = max(rank.report.world_size for rank in ranks)
    if None in seen:
        return ()
    name, number = ranks[0].name, str(ranks[0].report.rank)
    stem = name.removesuffix(number) if name.endswith(f"rank-{number}") else "rank-"
    return tuple(islice((f"{stem}{rank}" for rank in range(size) if rank not in seen), _MOST_MISSING))


def _left_early(ranks: Sequence[Member], stalled: list[Member]) -> list[Member]:
    """Finished ranks that the rest wait for, as when one runs out of data first."""
    finished = [rank for rank in ranks if rank.report.state is State.FINISHED]
    if not finished or any(rank.report.detour for rank in stalled):
        return []
    if len(finished) < len(stalled) or all(rank.report.position.in_collective for rank in stalled):
        return finished
    behind = laggards(ranks)
    return behind if all(rank.report.state is State.FINISHED for rank in behind) else []
