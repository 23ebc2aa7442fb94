"""Who waited for whom in an incident.

A culprit is published first. In a large job its peers follow over the next seconds, and read healthy until then. So
the incident is saved at once, and again when they have caught up.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable

from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.monitor.incidents.wait_chain import Waiter, paced_wait_chain
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.loop import paced

_LOOK_EVERY = 0.5
_PATIENCE = 60.0


async def with_waits(incident: Incident, snapshot: Snapshot) -> Incident:
    """Only some of the workers are kept, so who waits for whom is worked out here, from all of them."""
    waiters = [Waiter.of_member(member) async for member in paced(snapshot.members(incident.group))]
    waiting = {waiter.name for waiter in waiters if waiter.state is State.WAITING} - set(incident.culprits)
    if len(waiting) <= waiting_in(incident):
        return incident
    workers = (
        snapshot.worker(one.group, one.name) if one.name in waiting else one for one in incident.workers
    )
    return dataclasses.replace(incident, workers=tuple(workers), waits=await paced_wait_chain(waiters))


def waiting_in(incident: Incident) -> int:
    return sum(box.count for box in incident.waits if box.state is State.WAITING)


async def once_more_wait(take: Callable[[], Snapshot], name: str, known: int) -> Snapshot | None:
    """The moment of this job's trouble at which most ranks waited, if they were more than are `known` to have."""
    best, deadline = None, time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        snapshot = take()
        group = next((group for group in snapshot.groups if group.name == name), None)
        if not (group and group.lockstep and group.failing):
            break
        if (waiting := group.counts.get(State.WAITING, 0)) > known:
            best, known = snapshot, waiting
        # Launchers stay healthy throughout.
        if not any(one.report.lockstep and _may_yet_wait(one) for one in snapshot.members(name)):
            break
        await asyncio.sleep(_LOOK_EVERY)
    return best


def _may_yet_wait(rank: Member) -> bool:
    return rank.verdict.state in (State.HEALTHY, State.STARTING)
