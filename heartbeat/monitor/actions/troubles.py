"""Turns a snapshot into what the policy is shown."""

import time
from functools import cache, partial

from heartbeat.core.model.view import Worker
from heartbeat.core.policy.trouble import Life, Trouble
from heartbeat.monitor.monitor import Monitor
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.system.loop import paced


async def troubles(monitor: Monitor, snapshot: Snapshot) -> list[Trouble]:
    """One for each group that has a failure or a flag."""
    workers: dict[str, list[Worker]] = {}
    async for worker in paced(snapshot.troubled()):
        workers.setdefault(worker.group, []).append(worker)
    incidents = monitor.incidents
    unexplained = incidents.unexplained()
    return [
        Trouble(
            group,
            workers.get(group.name, ()),
            lives=cache(partial(_lives, snapshot, group.name)),
            confirmed=snapshot.confirmed.get(group.name, ()),
            explained=group.name not in unexplained,
            link=partial(incidents.link, group.name, failing=group.failing),
        )
        for group in snapshot.groups
        if group.failing or group.confirmed or group.name in workers
    ]


def _lives(snapshot: Snapshot, group: str) -> dict[str, Life]:
    now, lives = time.monotonic(), {}
    for member in snapshot.members(group):
        report, state = member.report, member.verdict.state
        # The report on a plain health server is made by the monitor, and has no age.
        reported = state is report.state and report.age > 0
        lives[member.name] = Life(
            incarnation=report.incarnation,
            state=state,
            age=now - member.seen_at + report.age,
            state_age=now - member.since,
            agent=member.agent,
            launcher=report.launcher,
            onset=report.age - report.state_age if reported else None,
        )
    return lives
