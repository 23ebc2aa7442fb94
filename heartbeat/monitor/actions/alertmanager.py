"""Keeps an Alertmanager told of one rule's alerts.

It forgets an alert that is not sent again, and tells alerts apart by their labels alone. So the labels hold
only what stays the same for a whole incident, and every post carries all that is firing. It notifies only of a
new alert, so a further failure in a failing group is an alert of its own, with the label `worker`. The members of
a cluster each need every alert, with the same labels, and then agree among themselves on who notifies.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec import field
from msgspec.structs import replace

from heartbeat.core.errors import UsageError
from heartbeat.core.model.view import timestamp
from heartbeat.core.policy.engine import Decision, Fired, Verb
from heartbeat.core.policy.rules import Rule
from heartbeat.core.text import fold, quote
from heartbeat.monitor.actions import delivery
from heartbeat.monitor.actions.base import Done

MEMBERS = 16
RESEND = 30.0
RESOLVED_RESENDS = 10  # An Alertmanager that restarts just then would never tell of the resolution.
GIVE_UP = 900.0  # On a resolution. Alertmanager has long since timed the alert out.

_PATH = "/api/v2/alerts"
_AT_ONCE = 200
_OWN_LABELS = ("group", "rule")

_Key = tuple[str, str]  # The group, and the worker that stands for a further firing.
_Alert = dict[str, Any]


class Alertmanager(delivery.Endpoint, frozen=True, kw_only=True):
    url: str | tuple[str, ...]  # All the members of a cluster.
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 1 <= len(self.urls) <= MEMBERS:
            raise UsageError(f"url takes the addresses of 1 to {MEMBERS} Alertmanagers")
        for url in self.urls:
            self.check(url)
        for name in self.labels:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise UsageError(f"{quote(name)} is not a label name; use letters, digits and underscores")
            if name in _OWN_LABELS:
                raise UsageError(f"Heartbeat sets the label {quote(name)} itself; choose another name")

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else list(dict.fromkeys(self.url))


class AlertmanagerRule(delivery.HttpNotification, frozen=True, kw_only=True):
    kind: ClassVar[str] = "alertmanager"

    alertmanager: Alertmanager

    def intent(self, decision: Decision) -> str:
        hosts = ", ".join(map(delivery.host, self.alertmanager.urls))
        return f"send {delivery.subject(decision)} to Alertmanager at {hosts}"

    @property
    def destination(self) -> str:
        return self.alertmanager.urls[0]

    def split(self) -> list["AlertmanagerRule"]:
        return [
            replace(self, alertmanager=replace(self.alertmanager, url=url)) for url in self.alertmanager.urls
        ]

    def outbox(self, done: Done) -> "AlertSender":
        return AlertSender(self, done)


class AlertSender:
    """`done` hears of a decision's first failure, in words, and of its delivery, with nothing."""

    def __init__(self, rule: AlertmanagerRule, done: Done) -> None:
        self.rule = rule
        self._done = done
        self._firing: Mapping[str, Fired] = {}
        self._news: dict[str, tuple[Decision, float]] = {}  # Not delivered yet, by group.
        self._sent: dict[_Key, _Alert] = {}  # Firing, as last posted.
        self._resolved: dict[_Key, tuple[_Alert, int]] = {}  # With the re-sends that are left.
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
        if any(name and group in firing and name not in firing[group].further for group, name in self._sent):
            self._changed.set()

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
        parts = urlsplit(self.rule.destination)
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        news = dict(self._news)
        listed, failure = self._alerts(news), None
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

    def _alerts(self, news: Mapping[str, tuple[Decision, float]]) -> list[_Alert]:
        """All that is firing, and what has lately been resolved."""
        firing = {
            (group, name): self._alert(group, name, fired)
            for group, fired in self._firing.items()
            for name in ("", *fired.further)
        }
        ended = {key: (alert, time.time()) for key, alert in self._sent.items() if key[0] in self._firing}
        for group, (decision, decided) in news.items():
            if decision.verb is Verb.RESOLVE:
                # After a restart it may never have been posted by this monitor.
                last = Fired(
                    decision.began,
                    decided,
                    decision.group.state,
                    decision.group.summary,
                    {},
                    link=decision.link,
                )
                alerts = {(group, name): self._alert(group, name, last) for name in ("", *decision.further)}
                ended |= {key: (self._sent.get(key, alert), decided) for key, alert in alerts.items()}
        self._resolved |= {
            key: (alert | {"endsAt": max(timestamp(at), alert["startsAt"])}, 1 + RESOLVED_RESENDS)
            for key, (alert, at) in ended.items()
        }
        resolved = {key: entry for key, entry in self._resolved.items() if key not in firing}
        self._resolved = {key: (alert, left - 1) for key, (alert, left) in resolved.items() if left > 1}
        self._sent = firing
        return [*firing.values(), *(alert for alert, _ in resolved.values())]

    def _alert(self, group: str, worker: str, fired: Fired) -> _Alert:
        part = fired.further.get(worker, fired)
        own = {"rule": self.rule.name, "group": group, "worker": worker}
        notes = {
            "summary": fired.summary,
            "state": fired.state,
            "workers": fold(part.workers),
            "hosts": part.hosts,
            "link": part.link,
        }
        labels = {"alertname": "HeartbeatIncident", **self.rule.alertmanager.labels}
        return {
            "labels": labels | {name: value for name, value in own.items() if value},
            "annotations": {name: value for name, value in notes.items() if value},
            # Alertmanager refuses an alert that ends before it starts, which a clock set back would cause.
            "startsAt": timestamp(min(part.at if worker else fired.began, part.at, time.time())),
        } | ({"generatorURL": part.link} if part.link else {})
