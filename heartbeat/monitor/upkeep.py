"""The monitor's passes over many workers. Each gives way to the watchdog every few milliseconds."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from heartbeat.core.diagnosis.pacing import give_way
from heartbeat.core.fleet.entries import WorkerGroup
from heartbeat.core.fleet.membership import Membership
from heartbeat.core.model.states import State
from heartbeat.system.loop import in_turns, paced

T = TypeVar("T")

_REVIEW = 5.0
_REVIEWED_IN_THAT_TIME = 4096  # Workers. A larger fleet is reviewed less often, which bounds the cost.
_RATES_KEPT = 120
_MOVING = frozenset({State.HEALTHY, State.DRAINING, State.IDLE})
_OWN_THREAD = 512  # A group of more workers takes too long to diagnose on the loop.
_SETTLE_EVERY = 64  # Workers.


class Upkeep:
    """`settle` publishes what has changed."""

    def __init__(self, membership: Membership, settle: Callable[[], None]) -> None:
        self._membership, self._scheduler, self._settle = membership, membership.scheduler, settle

    async def read_unread(self) -> None:
        async for watched in paced(self._membership.unread.targets()):
            self._membership.catch_up(watched, self._settle)

    async def diagnose_small(self) -> None:
        async for group in paced(self._scheduler.due(time.monotonic())):
            if len(group.entries) <= _OWN_THREAD:
                await self._diagnose(group)

    async def diagnose_large(self) -> None:
        """A task of its own, so that no small group waits for a large one. It ends when none is due."""
        while large := self.large_groups_due():
            for group in large:
                await self._diagnose(group)

    def large_groups_due(self) -> list[WorkerGroup]:
        return [group for group in self._scheduler.due(time.monotonic()) if len(group.entries) > _OWN_THREAD]

    def review_period(self) -> float:
        return _REVIEW * max(1, math.ceil(len(self._scheduler.verdicts.members) / _REVIEWED_IN_THAT_TIME))

    async def review(self) -> None:
        """The one pass over every worker: stragglers and step rates show in no change of state."""
        due = time.monotonic()
        while True:
            due = max(due + self.review_period(), time.monotonic() + _REVIEW / 2)
            await asyncio.sleep(due - time.monotonic())
            async for group in paced(list(self._scheduler.groups.values())):
                members = []
                async for entry in paced(list(group.entries.values())):
                    moving = entry.published is not None and entry.published.verdict.state in _MOVING
                    if moving or len(group.entries) <= _OWN_THREAD:
                        entry.refresh()
                    if moving:
                        self._scheduler.verdicts.renew(entry)
                    members.append(entry.member())
                    entry.rates.append(entry.report.steps_per_second if moving else 0.0)
                    del entry.rates[:-_RATES_KEPT]
                factors = await _run(
                    group, partial(self._scheduler.find_stragglers, group, members, time.monotonic())
                )
                self._scheduler.flag_stragglers(group, factors, time.monotonic())

    async def _diagnose(self, group: WorkerGroup) -> None:
        scheduler = self._scheduler
        if (turn := scheduler.begin(group, time.monotonic())) is None:
            return
        try:
            large = len(group.entries) > _OWN_THREAD
            async for entry in paced(list(group.entries.values())):
                self._membership.catch_up(entry.watched, self._settle)
                # Only the ages of a stalled worker move, and any other change comes as a new revision.
                if not large or entry.report.state is not State.STALLED:
                    entry.refresh()
                turn.add(entry)
            diagnosis = await _run(group, partial(scheduler.conclude, turn, time.monotonic()))
            async for number, _ in paced(enumerate(scheduler.publish(turn, diagnosis, time.monotonic()))):
                if number % _SETTLE_EVERY == _SETTLE_EVERY - 1:
                    self._settle()
        finally:
            scheduler.end(turn, time.monotonic())
            self._settle()


async def _run(group: WorkerGroup, work: Callable[[], T]) -> T:
    if len(group.entries) <= _OWN_THREAD:
        return work()

    def with_stops(stop: Callable[[], None]) -> T:
        give_way.set(stop)
        return work()

    return await in_turns(with_stops, "heartbeat-diagnosis")
