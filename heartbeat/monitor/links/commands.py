"""Passes a request about some workers on to the agents that have them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from heartbeat.core.errors import HeartbeatError, NotFoundError, UsageError
from heartbeat.core.fleet.entries import Entry, WatchedTarget
from heartbeat.core.fleet.roster import Roster
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import State
from heartbeat.core.text import fold, quote
from heartbeat.rpc.control import AgentControl

T = TypeVar("T")
Order = Callable[[AgentControl, str, list[str]], Awaitable[T]]

MOST_STACKS = 1024
_AT_ONCE = 64


def find(roster: Roster, group: str, names: Sequence[str]) -> list[Entry]:
    """The named workers, or with no names the whole group."""
    if group and group not in roster.groups:
        raise NotFoundError(f"there is no group {quote(group)}; see 'heartbeat status'")
    if not names:
        if not group:
            raise UsageError("name a worker or a group")
        return list(roster.groups[group].entries.values())
    entries = []
    for name in dict.fromkeys(names):
        places = [roster.groups[group]] if group else roster.groups.values()
        found = [each.entries[name] for each in places if name in each.entries]
        # An earlier job's rank-0 is still listed, but nobody means it.
        found = [entry for entry in found if not entry.ended] or found
        if not found:
            place = f" in {quote(group)}" if group else ""
            raise NotFoundError(f"there is no worker {quote(name)}{place}; see 'heartbeat status'")
        if len(found) > 1:
            groups = fold(entry.group for entry in found)
            raise UsageError(f"{quote(name)} is in several groups ({groups}); add --group")
        entries += found
    return entries


def is_gone(entry: Entry) -> bool:
    """Whether it has ended, or nothing more can be heard of it."""
    outage = entry.watched.outage
    return (
        entry.ended or not entry.watched.wanted or (outage is not None and outage.state is State.UNREACHABLE)
    )


async def fan_out(
    entries: Sequence[Entry], reach: Callable[[WatchedTarget], AgentControl], order: Order[T]
) -> list[tuple[list[Entry], T | HeartbeatError]]:
    """One call for each agent and group, with its result or its error."""
    batches: dict[tuple[WatchedTarget, str], list[Entry]] = {}
    for entry in entries:
        batches.setdefault((entry.watched, entry.group), []).append(entry)
    room = asyncio.Semaphore(_AT_ONCE)

    async def send(
        watched: WatchedTarget, group: str, batch: list[Entry]
    ) -> tuple[list[Entry], T | HeartbeatError]:
        async with room:
            try:
                return batch, await order(reach(watched), group, [entry.report.name for entry in batch])
            except HeartbeatError as error:
                return batch, error

    return await asyncio.gather(*(send(watched, group, batch) for (watched, group), batch in batches.items()))


async def take_stacks(
    entries: Sequence[Entry], reach: Callable[[WatchedTarget], AgentControl], captured: bool
) -> list[Stacks]:
    if len(entries) > MOST_STACKS:
        raise UsageError(
            f"that is {len(entries)} workers, and the limit for stacks is {MOST_STACKS}; name some"
        )
    taken = []
    for batch, result in await fan_out(entries, reach, lambda agent, *whom: agent.stacks(*whom, captured)):
        failed = isinstance(result, HeartbeatError)
        found = {} if isinstance(result, HeartbeatError) else {stacks.worker: stacks for stacks in result}
        for entry in batch:
            none = Stacks(worker=entry.name, group=entry.group, error=str(result) if failed else "none came")
            taken.append(replace(found.get(entry.report.name, none), worker=entry.name))
    return taken
