"""The monitor: a watchdog, the verdicts that follow from it, and their history, on one event loop."""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from heartbeat.core import limits
from heartbeat.core.errors import HeartbeatError, UnavailableError
from heartbeat.core.fleet.core import MonitorCore
from heartbeat.core.fleet.entries import Entry, WatchedTarget
from heartbeat.core.model.stacks import Stacks
from heartbeat.core.model.states import State
from heartbeat.core.model.target import Target
from heartbeat.core.model.tuning import TICK, Tuning
from heartbeat.core.model.view import Event, Kind
from heartbeat.core.parsing.durations import spell
from heartbeat.core.progress.pauses import Pauses
from heartbeat.core.text import fold, printable, quote
from heartbeat.monitor.events import EventLog
from heartbeat.monitor.history import History
from heartbeat.monitor.history.lost_time import Period, read_period
from heartbeat.monitor.incidents.from_episodes import incidents_of
from heartbeat.monitor.incidents.keeper import Incidents
from heartbeat.monitor.ledger.ledger import Ledger
from heartbeat.monitor.links import commands
from heartbeat.monitor.links.acceptor import Acceptor
from heartbeat.monitor.links.context import Hooks, LinkContext
from heartbeat.monitor.links.local import LocalAgent
from heartbeat.monitor.links.remote import RemoteAgent
from heartbeat.monitor.links.watchdog import PingLoop
from heartbeat.monitor.passes import Passes
from heartbeat.monitor.saved_fleet import SavedFleet
from heartbeat.monitor.snapshot import Snapshot
from heartbeat.monitor.stats import Stats
from heartbeat.rpc.control import AgentControl
from heartbeat.rpc.credentials import Access
from heartbeat.rpc.guard import Guard
from heartbeat.system.logs import Repeats
from heartbeat.system.loop import cancel
from heartbeat.system.saved_rows import Rows
from heartbeat.system.tasks import keep_running

_UPKEEP = 0.25
_LARGE_HANG = 512  # Ranks.
_CLOCK_STEP = 0.5  # A smaller change of the wall clock is not followed, so that shown times do not wobble.


class Monitor:
    """With `embedded`, it is a sidecar's view of its own workers, whose agent does the remembering."""

    def __init__(
        self,
        *,
        access: Access,
        coordinator: str,
        history: History,
        hooks: Hooks | None = None,
        incidents: Path | None = None,
        embedded: bool = False,
    ) -> None:
        now = time.monotonic()
        self.history = history
        self.events = EventLog(history)
        self.stats = Stats()
        self._tuning = Tuning()
        self._tunings: Mapping[str, Tuning] = {}
        core = self._core = MonitorCore(
            whole_fleet=not embedded, tuning_of=self._tuning_of, on_fault=self._log_fault
        )
        self.roster, self.verdicts, self._membership = core.roster, core.verdicts, core.membership
        self.verdicts.epoch = time.time() - now
        self.incidents = Incidents(incidents, self.verdicts.episodes, self)
        self._memory = SavedFleet(history, core, now, history.watched_until, embedded=embedded)
        self.ledger = Ledger(
            core,
            history,
            lambda group: self._tuning_of(group).retention,
            now,
            history.watched_until,
            self._log_fault,
        )
        self._local: dict[WatchedTarget, AgentControl] = {}
        self._repeats = Repeats()
        self._passes = Passes(self._settle)
        self._settling = False
        self._tasks: list[asyncio.Task[None]] = []
        self._context = LinkContext(
            membership=self._membership,
            changed=self._settle_soon,
            access=access,
            coordinator=coordinator,
            stats=self.stats,
            pauses=Pauses(now, TICK),
            hooks=hooks,
        )
        self._watchdog = PingLoop(self._context, self._tuning_of, self._restore)

    async def start(self) -> None:
        await self.incidents.start()
        await self.events.start()
        self._tasks = [keep_running(self._keep_up, "the monitor's upkeep")]

    async def stop(self, release: bool = True) -> None:
        """With `release`, the agents' dead-man timers are disarmed."""
        await cancel(self._tasks)
        await self._watchdog.stop(release=release)
        self._settle()
        await self._passes.stop()
        self.ledger.close(time.monotonic())
        await self.events.flush()
        await self.incidents.stop()
        await self.events.stop()

    def watch(self, targets: Iterable[Target]) -> None:
        self._watchdog.watch(targets)

    def accept(self, guard: Guard) -> Acceptor:
        """Let sidecars join. Call it after `start`, and serve the result as JoinService."""
        acceptor = Acceptor(self._watchdog, self._context, self.history, guard)
        self._tasks.append(keep_running(acceptor.keep_up, "the review of joined sidecars"))
        return acceptor

    def configure(self, tuning: Tuning, groups: Mapping[str, Tuning] | None = None) -> None:
        self._tuning, self._tunings = tuning, groups or {}
        self._watchdog.retune()
        self.roster.reconsider()

    def attach(self, address: str, host: str, control: AgentControl, rows: Rows | None = None) -> LocalAgent:
        """`rows` are the agent's, in which what is shown of its workers is saved too."""
        self._memory.rows = rows
        watched = self._membership.watch(Target(address, address))
        watched.host = host
        self._local[watched] = control
        return LocalAgent(watched, self._membership, self._settle, self.incidents, self._memory)

    def snapshot(self) -> Snapshot:
        if self._settling:
            self._settle()
        return Snapshot(self.roster, self.events.sequence)

    def has_a_large_hang(self) -> bool:
        groups = self.verdicts.groups.values()
        return any(
            g.state is State.STALLED and sum(g.counts.values()) > _LARGE_HANG for g in groups if g.lockstep
        )

    def rates(self, group: str, name: str) -> list[tuple[float, float]]:
        """Unix time and steps a second, oldest first."""
        if (entry := self.roster.find(group, name)) is None:
            return []
        period = self._core.review_period()
        first = self.roster.groups[group].reviewed_at + self.verdicts.epoch - period * (len(entry.rates) - 1)
        return [(first + period * index, rate) for index, rate in enumerate(entry.rates)]

    async def lost_time(self, since: float, groups: Collection[str] = ()) -> Period:
        """Up to now. Raises UnavailableError if there is no store to read."""
        latest = [*self.ledger.unstored(), *self.history.unwritten_stretches()]
        until = time.monotonic() + self.verdicts.epoch
        return await self.history.read(lambda db: read_period(db, latest, groups, since, until))

    def note(self, reason: str, group: str = "", worker: str = "") -> None:
        reason = printable(reason, limits.REASON_LENGTH)
        self.events.append(
            [Event(time=time.time(), kind=Kind.ACTION, group=group, worker=worker, reason=reason)]
        )

    async def stacks(self, group: str, workers: Sequence[str], captured: bool = False) -> list[Stacks]:
        entries = commands.find(self.roster, group, workers)
        if not workers and not captured:
            entries = [entry for entry in entries if not entry.ended] or entries
        return await commands.take_stacks(entries, self._reach, captured)

    async def shutdown(
        self,
        group: str,
        workers: Sequence[str],
        grace: float | None = None,
        exit_code: int | None = None,
        rule: str = "",
    ) -> tuple[list[str], list[str]]:
        """The workers that were told to stop, and a line for each agent that could not be told."""
        found = commands.find(self.roster, group, workers)
        living = {entry for entry in found if not entry.ended}
        # A crashed command may be waiting to be restarted, which this cancels.
        entries = [entry for entry in found if entry in living or entry.report.state is State.CRASHED]
        results = await commands.fan_out(
            entries, self._reach, lambda agent, *whom: agent.shutdown(*whom, grace, exit_code, rule)
        )
        results = [
            (alive, result) for batch, result in results if (alive := [e for e in batch if e in living])
        ]
        told = [entry for batch, result in results if result is None for entry in batch]
        # An agent in this process tells of what it does itself.
        self._note_about([entry for entry in told if entry.watched not in self._local], "told to stop")
        return [entry.name for entry in told], _errors(results)

    async def hold(self, group: str, workers: Sequence[str], seconds: float) -> tuple[list[str], list[str]]:
        """The hold stands here even where an agent cannot be told of it."""
        entries = [entry for entry in commands.find(self.roster, group, workers) if not entry.ended]
        self.roster.hold(entries, time.monotonic() + seconds if seconds else None)
        self.verdicts.changed.update(dict.fromkeys(entry.key for entry in entries))
        self._settle()
        with_agent = [entry for entry in entries if entry.report.incarnation != entry.watched.own_incarnation]
        results = await commands.fan_out(
            with_agent, self._reach, lambda agent, *whom: agent.hold(*whom, seconds)
        )
        # Last, so that once this event is stored, so is all that was remembered of the hold.
        self._note_about(entries, f"held for {spell(seconds)}" if seconds else "no longer held")
        await self.events.flush()
        return [entry.name for entry in entries], _errors(results)

    async def forget(self, group: str, workers: Sequence[str]) -> tuple[list[str], list[str]]:
        """The workers that were dropped, and a line for named ones that still run."""
        found = commands.find(self.roster, group, workers)
        entries = [entry for entry in found if commands.is_gone(entry)]
        running = [entry.name for entry in found if workers and not commands.is_gone(entry)]
        self.roster.forget(entries, "forgotten on request", time.monotonic())
        self._settle()
        # So that they do not come back when we restart. An agent that cannot be told has gone, or is too old.
        ended = [entry for entry in entries if entry.ended]
        await commands.fan_out(ended, self._reach, lambda agent, *whom: agent.forget(*whom))
        await self.events.flush()
        errors = [f"{fold(running)}: still running; use 'heartbeat shutdown' or 'heartbeat hold'"]
        return [entry.name for entry in entries], errors if running else []

    def _note_about(self, entries: Sequence[Entry], what: str) -> None:
        if entries:
            names = [entry.name for entry in entries]
            self.note(f"{fold(names)} {what}", entries[0].group, names[0] if len(names) == 1 else "")

    def _reach(self, watched: WatchedTarget) -> AgentControl:
        if watched in self._local:
            return self._local[watched]
        session = self._watchdog.sessions.get(watched.key)
        if watched.incarnation == watched.own_incarnation:
            raise UnavailableError(f"{watched.target.name} is a plain gRPC server, with no agent to ask")
        if session is None or session.agent is None:
            raise UnavailableError(
                watched.outage.reason if watched.outage else f"{watched.target.name} is not connected"
            )
        return RemoteAgent(session.agent, watched.target.name)

    def _tuning_of(self, group: str) -> Tuning:
        return self._tunings.get(group, self._tuning)

    def _restore(self, watched: WatchedTarget) -> None:
        self._memory.restore(watched, time.monotonic())

    def _log_fault(self, group: str, error: Exception) -> None:
        message = f"a fault in the diagnosis of group {quote(group)}; monitoring goes on"
        self._repeats.warn(type(error).__name__, message, trace=True)

    def _settle_soon(self) -> None:
        """Changes that come together are diagnosed together."""
        if not self._settling:
            self._settling = True
            asyncio.get_running_loop().call_soon(self._settle)

    def _settle(self) -> None:
        self._settling = False
        verdicts, episodes = self.verdicts, self.verdicts.episodes
        self._core.step(time.monotonic(), self._passes.starter())
        events, verdicts.events = verdicts.events, []
        workers, verdicts.changed = verdicts.changed, {}
        subjects, episodes.changed = episodes.changed, {}
        if self.history.durable:
            self._memory.save(workers, subjects)
        if events:
            self.events.append(events)
        self.ledger.step(subjects, time.monotonic())
        if subjects:
            self.incidents.note(map(self.ledger.with_sight, incidents_of(episodes, subjects)))

    async def _keep_up(self) -> None:
        """All that time alone brings about."""
        while True:
            await asyncio.sleep(_UPKEEP)
            try:
                now = time.monotonic()
                if abs(time.time() - now - self.verdicts.epoch) > _CLOCK_STEP:
                    self.verdicts.epoch = time.time() - now
                    self.roster.reconsider()
                self._memory.expire(now)
                if self.roster.refused:
                    self.roster.refused = 0
                    self._repeats.warn(
                        "full", f"over {limits.WORKERS_PER_MONITOR} workers; the rest are left out"
                    )
                self._settle()
            except Exception:
                self._repeats.warn("upkeep", "a fault in the monitor's upkeep; it goes on", trace=True)


def _errors(results: Iterable[tuple[list[Entry], object]]) -> list[str]:
    return [
        f"{fold(entry.name for entry in batch)}: {result}"
        for batch, result in results
        if isinstance(result, HeartbeatError)
    ]
