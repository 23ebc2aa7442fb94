"""Posts one rule's notices in order, so that a resolution never overtakes its alert."""

import asyncio
from collections import deque
from collections.abc import Callable

from heartbeat.core.policy.engine import Decision
from heartbeat.core.text import count
from heartbeat.monitor.actions import delivery

ATTEMPTS = 8
QUEUE = 1000


class WebhookQueue:
    """`done` hears how each notice fared: with the failure in words, or with nothing."""

    def __init__(self, done: Callable[[Decision, str], None]) -> None:
        self._done = done
        self._queue: deque[tuple[Decision, object]] = deque()
        self.running = False

    def add(self, decision: Decision, body: object) -> None:
        if len(self._queue) >= QUEUE:
            self._done(self._queue.popleft()[0], f"{QUEUE} newer notices are waiting")
        self._queue.append((decision, body))

    async def drain(self) -> None:
        try:
            while self._queue:
                decision, body = self._queue[0]
                failure = await _deliver(decision, body)
                if self._queue and self._queue[0][0] is decision:
                    self._queue.popleft()
                    self._done(decision, failure)
        finally:
            self.running = False
            while self._queue:
                self._done(self._queue.popleft()[0], "the monitor stopped first")


async def _deliver(decision: Decision, body: object) -> str:
    endpoint = decision.rule.webhook
    assert endpoint is not None
    attempts = 0
    while failure := await delivery.post(decision.rule, endpoint, endpoint.url, body):
        attempts += 1
        if attempts == ATTEMPTS or not failure.passing:
            return f"{failure.why} ({count(attempts, 'attempt')})"
        await asyncio.sleep(delivery.pause(attempts))
    return ""
