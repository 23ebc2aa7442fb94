"""Writes confirmed trouble as an Event on the culprit's pod, where `kubectl describe` shows it.

Whoever may read a namespace's events may read these, so the sentence leaves out what is private.
"""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from heartbeat.agent.kubernetes.api import ApiError
from heartbeat.agent.kubernetes.containers import Container
from heartbeat.core.diagnosis import summary
from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.states import ENDED, FAILING
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.view import Group
from heartbeat.core.text import printable, public
from heartbeat.system.logs import Repeats

_SETTLES_IN = 3.0  # A cause, and the word of a job's other nodes, come a moment after the trouble.
_RENEW_EVERY = 1800.0  # The API server forgets an event after an hour.
_MOST_UNSENT = 256
_REFUSED = (400, 403, 404, 413, 422)
# Then the event is dropped. A server that has just started refuses until it has read its roles.
_REFUSALS = 5
_EXISTS = 409


class Trouble(NamedTuple):
    culprit: Member
    group: Group


@dataclass(slots=True)
class _Notice:
    due_at: float
    may_be_revoked: bool
    event: dict[str, Any] | None = None  # None once it is queued.


class Events:
    def __init__(self, node: str, container_of: Callable[[str], Container | None]) -> None:
        self.unsent: list[dict[str, Any]] = []
        self._node, self._container_of = node, container_of
        self._notices: dict[tuple[str, float], _Notice] = {}  # By incarnation, and the start of its state.
        self._repeats = Repeats()

    def review(self, troubles: Iterable[Trouble], now: float) -> None:
        """Give it those that are confirmed now. Each is told once, and again while it lasts."""
        before, self._notices = self._notices, {}
        for trouble in troubles:
            member = trouble.culprit
            # With part of a job in view and no word from the monitor, a victim can look like the culprit.
            if member.report.lockstep and trouble.group.missing:
                continue
            key = member.report.incarnation, member.since
            fresh = key not in before
            notice = self._notices[key] = before.pop(key, _Notice(now + _SETTLES_IN, member.report.lockstep))
            renew = now >= notice.due_at and member.verdict.state not in ENDED
            if (fresh or renew or notice.event) and (container := self._container_of(key[0])):
                notice.event = self._event(trouble, container, now)
        # A crash is worth telling though its container has been started again since.
        over = [notice for notice in before.values() if not notice.may_be_revoked]
        for notice in (*over, *(notice for notice in self._notices.values() if now >= notice.due_at)):
            if notice.event:
                self.unsent.append(notice.event)
                notice.event, notice.due_at = None, now + _RENEW_EVERY
        del self.unsent[:-_MOST_UNSENT]

    async def send(self, write: Callable[[Mapping[str, Any]], Awaitable[None]]) -> None:
        """Until none is left. An event has its name from the start, so to send it twice does no harm."""
        failures = refusals = 0
        while self.unsent:
            event = self.unsent.pop(0)
            try:
                await write(event)
            except ApiError as error:
                if error.status == _EXISTS:
                    continue
                self._repeats.warn(error.status, f"cannot write an event: {error}")
                refusals += error.status in _REFUSED
                if refusals == _REFUSALS:
                    refusals = 0
                    continue
                self.unsent.insert(0, event)
                await asyncio.sleep(error.rest(failures))
                failures += 1

    def _event(self, trouble: Trouble, container: Container, now: float) -> dict[str, Any]:
        member, pod = trouble.culprit, container.pod.metadata
        # The summary of a pool would count only the workers of this node.
        alone = "; ".join(filter(None, (summary.failures([member], now), summary.cause([member]))))
        state = member.verdict.state if member.verdict.state in FAILING else trouble.group.state
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        suffix = hashlib.sha256(f"{member.report.incarnation} {now}".encode()).hexdigest()[:16]
        return {
            "metadata": {"name": f"{pod.name[:200].rstrip('.-')}.{suffix}", "namespace": pod.namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
                "fieldPath": f"spec.containers{{{container.name}}}",
            },
            "type": "Warning",
            "reason": state.title(),
            "message": printable(
                public(trouble.group.summary if member.report.lockstep else alone), REASON_LENGTH
            ),
            "source": {"component": "heartbeat", "host": self._node},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
