"""Keeps an Alertmanager told of one rule's alerts.

It forgets an alert that is not sent again, and tells alerts apart by their labels alone. So the labels hold
only what stays the same for a whole incident, and every post carries all that is firing.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec import field

from heartbeat.core.errors import UsageError
from heartbeat.core.model.view import timestamp
from heartbeat.core.policy.engine import Decision, Fired, Verb
from heartbeat.core.policy.rules import Rule
from heartbeat.core.text import fold, quote
from heartbeat.monitor.actions import delivery
from heartbeat.monitor.actions.base import Done

RESEND = 30.0
RESOLVED_RESENDS = 10  # An Alertmanager that restarts just then would never tell of the resolution.
GIVE_UP = 900.0  # On a resolution. Alertmanager has long since timed the alert out.

_PATH = "/api/v2/alerts"
_AT_ONCE = 200
_OWN_LABELS = ("group", "rule")


class Alertmanager(delivery.Endpoint, frozen=True, kw_only=True):
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        delivery.Endpoint.__post_init__(self)
        for name in self.labels:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise UsageError(f"{quote(name)} is not a label name; use letters, digits and underscores")
            if name in _OWN_LABELS:
                raise UsageError(f"Heartbeat sets the label {quote(name)} itself; choose another name")


class AlertmanagerRule(delivery.HttpNotification, frozen=True, kw_only=True):
    kind: ClassVar[str] = "alertmanager"
    fires_again: ClassVar[bool] = False

    alertmanager: Alertmanager

    def intent(self, decision: Decision) -> str:
        return f"send {delivery.subject(decision)} to Alertmanager at {self.alertmanager.host}"

    def outbox(self, done: Done) -> "AlertSender":
        return AlertSender(self, done)


class AlertSender:
    """`done` hears of a decision's first failure, in words, and of its delivery, with nothing."""

    def __init__(self, rule: AlertmanagerRule, done: Done) -> None:
        self.rule = rule
        self._done = done
        self._firing: Mapping[str, Fired] = {}
        self._news: dict[str, tuple[Decision, float]] = {}  # Not delivered yet, by group.
        self._resolved: dict[str, tuple[dict[str, Any], int]] = {}  # With the re-sends that are left.
        self._complained: set[str] = set()
        self._changed = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._firing or self._news or self._resolved)

    @property
    def delivered(self) -> bool:
        return not self._news

    def show(self, rule: Rule, firing: Mapping[str, Fired]) -> None:
        assert isinstance(rule, AlertmanagerRule)
        self.rule, self._firing = rule, firing

    def add(self, decision: Decision, now: float) -> None:
        self._news[decision.group.name] = decision, now
        self._complained.discard(decision.group.name)
        self._changed.set()

    async def drain(self) -> None:
        failures = 0
        while self.busy:
            self._changed.clear()
            failures = 0 if await self._send() else failures + 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(RESEND, delivery.pause(failures)) if failures else RESEND):
                    if self.busy:
                        await self._changed.wait()

    async def _send(self) -> bool:
        endpoint = self.rule.alertmanager
        parts = urlsplit(endpoint.url)
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        news = dict(self._news)
        past = {group: entry for group, entry in self._resolved.items() if group not in self._firing}
        self._resolved = {group: (alert, left - 1) for group, (alert, left) in past.items() if left > 1}
        alerts = {group: alert for group, (alert, _) in past.items()}
        alerts |= {group: self._alert(group, fired) for group, fired in self._firing.items()}
        for group, (decision, decided) in news.items():
            if decision.verb is Verb.RESOLVE:
                ended = Fired(decision.began, decided, decision.group.state, decision.group.summary, {})
                alerts[group] = self._alert(group, ended) | {"endsAt": timestamp(decided)}
                self._resolved[group] = alerts[group], RESOLVED_RESENDS
        listed, failure = list(alerts.values()), None
        for start in range(0, len(listed), _AT_ONCE):
            failure = failure or await delivery.post(
                self.rule, endpoint, url, listed[start : start + _AT_ONCE]
            )
        for group, entry in news.items():
            decision, decided = entry
            if not failure or group not in self._complained:
                self._done(decision, f"{failure.why}; trying again" if failure else "")
            self._complained.add(group)
            expired = decision.verb is Verb.RESOLVE and time.time() - decided > GIVE_UP
            if (not failure or expired) and self._news.get(group) is entry:
                del self._news[group]
        self._complained &= self._news.keys()
        return not failure

    def _alert(self, group: str, fired: Fired) -> dict[str, Any]:
        labels = {"alertname": "HeartbeatIncident", **self.rule.alertmanager.labels, "rule": self.rule.name}
        annotations = {"summary": fired.summary, "state": fired.state}
        return {
            "labels": labels | ({"group": group} if group else {}),
            "annotations": annotations | ({"workers": fold(fired.workers)} if fired.workers else {}),
            # Alertmanager refuses an alert that ends before it starts, which a clock set back would cause.
            "startsAt": timestamp(min(fired.began, fired.at, time.time())),
        }
