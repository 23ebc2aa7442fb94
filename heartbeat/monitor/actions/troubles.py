"""Turns a snapshot and the episodes into what the policy is shown."""

import time
from collections.abc import Iterable
from functools import cache, partial

from heartbeat.core.fleet.episodes import Episodes, Subject
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.policy.trouble import FLEET, Trouble
from heartbeat.monitor.monitor import Monitor
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.loop import paced

BRAKE_RELEASE = 10.0  # Verdicts need a moment after a fleet event.


async def troubles(monitor: Monitor, snapshot: Snapshot) -> dict[str, Trouble]:
    """Those of a running monitor, with the links to their incidents."""
    troubled = [worker async for worker in paced(snapshot.troubled())]
    incidents = monitor.incidents
    unexplained = incidents.unexplained()
    return {
        name: trouble._replace(
            explained=name not in unexplained,
            link=partial(incidents.link, name, failing=trouble.group.failing),
        )
        for name, trouble in by_group(snapshot, troubled, monitor.verdicts.episodes, time.monotonic()).items()
    }


def by_group(
    snapshot: Snapshot, troubled: Iterable[Worker], episodes: Episodes, now: float
) -> dict[str, Trouble]:
    """One for each group that has a failure, a flag or an episode, and one for a fleet event while it brakes."""
    workers: dict[str, list[Worker]] = {}
    for worker in troubled:
        workers.setdefault(worker.group, []).append(worker)
    lasting = episodes.lasting(now)
    groups = {
        group.name: group
        for group in snapshot.groups
        if group.failing or group.confirmed or group.name in workers or group.name in lasting
    }
    # After a restart a group's episodes are back before its workers are.
    groups |= {name: Group(name=name, state=State.STARTING) for name in lasting if name not in groups}
    if (fleet := episodes.get(Subject())) and now - (fleet.ended or now) < BRAKE_RELEASE:
        state = State.HEALTHY if fleet.ended else State.UNREACHABLE
        groups[FLEET] = Group(name=FLEET, state=state, summary=snapshot.fleet_event or fleet.summary)
    return {
        name: Trouble(
            group,
            workers.get(name, ()),
            members=cache(partial(_members, snapshot, name)),
            now=now,
            found=partial(snapshot.found, name),
            episodes=lasting.get(name, {}),
            confirmed=snapshot.confirmed.get(name, ()),
        )
        for name, group in groups.items()
    }


def _members(snapshot: Snapshot, group: str) -> dict[str, Member]:
    return {member.name: member for member in snapshot.members(group)}
