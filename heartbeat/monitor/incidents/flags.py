"""Incidents for a NaN and for a straggler, which harm a job though it does not fail.

A group has one for each of these flags while any living worker has it. These flags come and go, so one that is
raised again within an hour reopens the incident that it had.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from heartbeat.core.model.incident import Incident
from heartbeat.core.model.states import ENDED, Flag, State
from heartbeat.core.model.view import Group
from heartbeat.core.text import natural
from heartbeat.monitor.history.archive import headline, new_id
from heartbeat.monitor.incidents.evidence import WORKERS
from heartbeat.monitor.incidents.grouping import FollowedIncident

FLAGS = (Flag.NONFINITE, Flag.STRAGGLER)
RELAPSE = 3600.0
_ORIGIN_WITHIN = 6.0  # The diagnosis waits for every rank's report before it says where a NaN began.

_Key = tuple[str, Flag]  # With the group's name.


class FlagIncidents:
    def __init__(self) -> None:
        self._flagged: dict[_Key, set[str]] = {}
        self._raised_at: dict[_Key, float] = {}
        self._latest: dict[_Key, FollowedIncident] = {}

    def __bool__(self) -> bool:
        return bool(self._flagged)

    def adopt(self, followed: FollowedIncident) -> None:
        if flag := followed.incident.flag:
            self._latest[followed.incident.group, flag] = followed

    def note(self, group: str, worker: str, state: State | None, flags: Iterable[Flag], time: float) -> bool:
        """Take a worker's latest verdict, and return whether it changes who is flagged."""
        changed = False
        for flag in FLAGS:
            key = group, flag
            raised = flag in flags and state is not None and state not in ENDED
            if raised == (worker in self._flagged.get(key, ())):
                continue
            changed = True
            self._flagged.setdefault(key, set()).symmetric_difference_update([worker])
            self._raised_at.setdefault(key, time)
            if not self._flagged[key]:
                del self._flagged[key], self._raised_at[key]
        return changed

    def current(self, group: str) -> list[FollowedIncident]:
        keys = ((group, flag) for flag in FLAGS)
        return [self._latest[key] for key in keys if key in self._flagged and key in self._latest]

    def review(self, groups: Mapping[str, Group], now: float) -> list[FollowedIncident]:
        """The incidents that are new or have more culprits."""
        for key, followed in list(self._latest.items()):
            if followed.ended is not None and now - followed.ended > RELAPSE:
                del self._latest[key]
            elif followed.ended is not None:
                followed.incident, followed.sealed = headline(followed.incident), True
        due = []
        for (name, flag), workers in self._flagged.items():
            latest, raised_at = self._latest.get((name, flag)), self._raised_at[name, flag]
            if (group := groups.get(name)) is None:
                continue
            if flag is Flag.NONFINITE and group.lockstep:
                # It spreads to every rank, and only the first to have it is to blame.
                culprits = () if group.failing else group.culprits[:WORKERS]
                if latest or (not culprits and now - raised_at < _ORIGIN_WITHIN):
                    continue
            else:
                culprits = tuple(sorted(workers, key=natural)[:WORKERS])
            if latest is None:
                incident = Incident(
                    id=new_id(raised_at, name),
                    time=raised_at,
                    began=raised_at,
                    group=name,
                    state=group.state,
                    flag=flag,
                    summary=group.summary,
                    culprits=culprits,
                )
                self._latest[name, flag] = latest = FollowedIncident(incident, raised_at, raised_at)
                due.append(latest)
            elif (
                more := tuple(dict.fromkeys(latest.incident.culprits + culprits))[:WORKERS]
            ) != latest.incident.culprits:
                latest.incident = dataclasses.replace(latest.incident, culprits=more)
                due.append(latest)
        return due
