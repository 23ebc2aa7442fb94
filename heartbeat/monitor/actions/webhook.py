"""Posts one rule's notices in order, so that a resolution never overtakes its alert."""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import ClassVar

from heartbeat.core.policy.engine import Decision, Fired
from heartbeat.core.policy.rules import Rule
from heartbeat.core.text import count
from heartbeat.monitor.actions import delivery
from heartbeat.monitor.actions.base import Done
from heartbeat.monitor.actions.details import details

ATTEMPTS = 8
QUEUE = 1000


class Webhook(delivery.Endpoint, frozen=True, kw_only=True):
    url: str

    def __post_init__(self) -> None:
        self.check(self.url)


class WebhookRule(delivery.HttpNotification, frozen=True, kw_only=True):
    kind: ClassVar[str] = "webhook"

    webhook: Webhook

    def intent(self, decision: Decision) -> str:
        return f"post {delivery.subject(decision)} to {delivery.host(self.webhook.url)}"

    def outbox(self, done: Done) -> "WebhookQueue":
        return WebhookQueue(done)


class WebhookQueue:
    def __init__(self, done: Done) -> None:
        self._done = done
        self._queue: deque[tuple[Decision, object]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def delivered(self) -> bool:
        return not self._queue

    def show(self, rule: Rule, firing: Mapping[str, Fired]) -> None:
        """A webhook is told only of changes."""

    def add(self, decision: Decision, now: float) -> None:
        if len(self._queue) >= QUEUE:
            self._done(self._queue.popleft()[0], f"{QUEUE} newer notices are waiting")
        self._queue.append((decision, details(decision, now)))

    async def drain(self) -> None:
        try:
            while self._queue:
                decision, body = self._queue[0]
                failure = await _deliver(decision, body)
                if self._queue and self._queue[0][0] is decision:
                    self._queue.popleft()
                    self._done(decision, failure)
        finally:
            while self._queue:
                self._done(self._queue.popleft()[0], "the monitor stopped first")


async def _deliver(decision: Decision, body: object) -> str:
    rule = decision.rule
    assert isinstance(rule, WebhookRule)
    attempts = 0
    while failure := await delivery.post(rule, rule.webhook, rule.webhook.url, body):
        attempts += 1
        if attempts == ATTEMPTS or not failure.passing:
            return f"{failure.why} ({count(attempts, 'attempt')})"
        await asyncio.sleep(delivery.pause(attempts))
    return ""
