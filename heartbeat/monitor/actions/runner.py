"""Shows the fleet to the policy, and starts what it decides. Each action runs in a task of its own."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.policy.engine import Decision, Policy, PolicyState, Verb
from heartbeat.core.policy.rules import ActionSettings, Rule, seconds
from heartbeat.core.text import fold, printable
from heartbeat.monitor.actions import command
from heartbeat.monitor.actions.alertmanager import AlertSender
from heartbeat.monitor.actions.details import details, environment
from heartbeat.monitor.actions.shutdown import shut_down, troubles
from heartbeat.monitor.actions.webhook import WebhookQueue
from heartbeat.system.logs import Repeats, log
from heartbeat.system.loop import cancel, paced

if TYPE_CHECKING:
    from heartbeat.monitor.monitor import Monitor

COMMANDS_AT_ONCE = 8

_KEY = "actions"
_LOOK = 0.5
_STOP_SECONDS = 3.0


class Actions:
    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self._wanted = ActionSettings(), False
        self._dry_run = False
        self._policy: Policy | None = None
        self._remembered = 0
        self._epoch = time.time() - time.monotonic()
        self._looking: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._standing_by: set[asyncio.Task[None]] = set()
        self._webhooks: dict[str, WebhookQueue] = {}
        self._alerts: dict[str, AlertSender] = {}
        self._commands = asyncio.Semaphore(COMMANDS_AT_ONCE)
        self._repeats = Repeats()

    def configure(self, settings: ActionSettings, dry_run: bool = False) -> None:
        """At any time; it holds from the next look."""
        self._wanted = settings, dry_run

    async def start(self) -> None:
        self._looking = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """What is under way gets a moment. Alerts are left firing, since their causes stay."""
        await cancel([self._looking] if self._looking else [])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                while self._tasks or not all(sender.delivered for sender in self._alerts.values()):
                    await asyncio.sleep(0.05)
        await cancel(self._tasks | self._standing_by)

    def _now(self) -> float:
        """Comparable across restarts, yet deaf to a clock that is set while we run."""
        return self._epoch + time.monotonic()

    async def _run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                await self._look()
            except Exception as error:
                self._repeats.warn("look", f"the rules could not be applied: {error!r}", trace=True)
            # With thousands in trouble a look is slow, and the watchdog needs the time more.
            await asyncio.sleep(min(1.0, _LOOK + 5 * (time.monotonic() - started)))

    async def _look(self) -> None:
        policy = self._reconfigured()
        if policy.settings.rules:
            snapshot = self._monitor.snapshot()
            found = await troubles(snapshot)
            async for rule in paced(policy.settings.rules):
                self._carry_out(policy, policy.decide(rule, found, snapshot.fleet_event, self._now()))
                if rule.alertmanager and not self._dry_run:
                    self._sender(rule).show(policy.standing(rule))
                    self._wake(self._alerts[rule.name])
        self._alerts = {name: sender for name, sender in self._alerts.items() if sender.running}
        self._webhooks = {name: queue for name, queue in self._webhooks.items() if queue.running}

    def _reconfigured(self) -> Policy:
        settings, dry_run = self._wanted
        if self._policy is None or dry_run != self._dry_run:
            # A dry run neither spends the real budget nor counts as having acted.
            self._policy = Policy(settings, self._now(), None if dry_run else self._recall())
            self._dry_run, self._remembered = dry_run, 0
        elif settings is not self._policy.settings:
            self._carry_out(self._policy, self._policy.configure(settings))
        else:
            return self._policy
        for sender in self._alerts.values():
            sender.show({} if dry_run else self._policy.standing(sender.rule))
        return self._policy

    def _recall(self) -> PolicyState | None:
        try:
            return msgspec.convert(self._monitor.history.recall(_KEY) or {}, PolicyState)
        except msgspec.ValidationError as error:
            log.warning("the stored record of actions cannot be read, so the budget begins anew: %s", error)
            return None

    def _carry_out(self, policy: Policy, decisions: Sequence[Decision]) -> None:
        if not self._dry_run and policy.revision != self._remembered:
            self._remembered = policy.revision
            self._monitor.history.remember(_KEY, policy.memory())
        for decision in decisions:
            rule = decision.rule
            if decision.verb is Verb.HOLD_BACK:
                self._note(decision, "held_back", f"held back: {_intent(decision)}: {decision.why}")
            elif self._dry_run:
                self._note(decision, "dry_run", f"dry run: would {_intent(decision)}")
            elif rule.intervenes:
                self._note(decision, "", f"about to {_intent(decision)}: {decision.group.summary}")
                self._spawn(self._intervene(decision), self._tasks)
            elif rule.webhook:
                queue = self._webhooks.setdefault(rule.name, WebhookQueue(self._finished))
                queue.add(decision, details(decision, time.time()))
                if not queue.running:
                    queue.running = True
                    self._spawn(queue.drain(), self._tasks)
            else:
                self._sender(rule).add(decision, time.time())
                self._wake(self._alerts[rule.name])

    def _sender(self, rule: Rule) -> AlertSender:
        sender = self._alerts.setdefault(rule.name, AlertSender(rule, self._finished))
        sender.rule = rule
        return sender

    def _wake(self, sender: AlertSender) -> None:
        if sender.busy and not sender.running:
            sender.running = True
            self._spawn(sender.drain(), self._standing_by)

    def _spawn(self, work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
        task = asyncio.create_task(work)
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    async def _intervene(self, decision: Decision) -> None:
        rule, failure = decision.rule, "the monitor stopped first"
        try:
            # The charge to the budget is stored first, so a monitor in a crash loop cannot overspend.
            await self._monitor.events.flush()
            if rule.command:
                await self._monitor.incidents.saved(decision.group.name)
                async with self._commands:
                    timeout = seconds(rule.timeout or command.TIMEOUT, "timeout")
                    failure = await command.run_command(rule.command, environment(decision), timeout)
            else:
                failure = await shut_down(self._monitor, decision)
        except Exception as error:
            failure = f"an internal error, {type(error).__name__}"
            self._repeats.warn("act", f"rule {rule.name} met {failure}", trace=True)
        finally:
            self._finished(decision, failure)

    def _finished(self, decision: Decision, failure: str) -> None:
        if failure:
            self._note(decision, "failed", f"failed to {_intent(decision)}: {failure}")
        else:
            self._note(decision, "ok", f"done: {_intent(decision)}")

    def _note(self, decision: Decision, result: str, words: str) -> None:
        rule, workers = decision.rule, decision.workers
        reason = printable(f"rule {rule.name}: {words}", REASON_LENGTH)
        self._monitor.note(reason, decision.group.name, workers[0].name if len(workers) == 1 else "")
        if result:
            self._monitor.stats.actions[rule.kind, result] += 1
        if result == "failed":
            self._repeats.warn(rule.name, reason)


def _intent(decision: Decision) -> str:
    rule = decision.rule
    what = "the resolution" if decision.verb is Verb.RESOLVE else "an alert"
    if rule.shutdown == "culprit":
        return f"shut down {fold(worker.name for worker in decision.workers) or 'the culprit'}"
    if rule.shutdown:
        return f"shut down group {decision.group.name}"
    if rule.command:
        return f"run {rule.command[0]}"
    if rule.webhook:
        return f"post {what} to {rule.webhook.host}"
    assert rule.alertmanager is not None
    return f"send {what} to Alertmanager at {rule.alertmanager.host}"
