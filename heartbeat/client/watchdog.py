"""The monitor's watchdog, as a thread in the user's own coordinator."""

import hashlib
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Self, Unpack

from heartbeat.client import arguments
from heartbeat.client.arguments import Credentials, Duration, Names
from heartbeat.client.callbacks import Callbacks
from heartbeat.core.errors import UsageError
from heartbeat.core.model.tuning import SHORTEST_PERIOD, Tuning
from heartbeat.core.model.view import Event, Group, Kind, Worker, trouble_first
from heartbeat.core.privacy import shown
from heartbeat.monitor.history import History
from heartbeat.monitor.links.context import Hooks
from heartbeat.monitor.monitor import Monitor
from heartbeat.rpc.credentials import Access
from heartbeat.system.loop import LoopThread, paced

_CALLBACK_PATIENCE = 2.0


class Watchdog(threading.Thread):
    """Pings the targets until it is stopped, and judges their workers as `heartbeat monitor` does.

    With `shutdown_timeout` it holds a dead-man lease: agents end their workers once its pings cease for that
    long. `stop()` releases the lease, and so does leaving the `with` block normally, by Ctrl-C or by
    `sys.exit(0)`. Any other exception is a coordinator that died: the pings stop and the lease runs on.
    """

    def __init__(
        self,
        targets: Names,
        *,
        ping_interval: Duration = 1,
        timeout: Duration | None = None,
        shutdown_timeout: Duration | None = None,
        exit_code: int | None = None,
        coordinator: str | None = None,
        on_session_start: Callable[[str], object] | None = None,
        on_session_reset: Callable[[str, str], object] | None = None,
        on_ping_start: Callable[[str], object] | None = None,
        on_ping_end: Callable[[str, float, str | None], object] | None = None,
        on_state_change: Callable[[Event], object] | None = None,
        **credentials: Unpack[Credentials],
    ) -> None:
        super().__init__(name="heartbeat-watchdog", daemon=True)
        self._targets = arguments.targets(targets)
        self._access = Access.from_environment(**credentials)
        self._tuning = _tuning(ping_interval, timeout, shutdown_timeout, exit_code)
        # Without a lease it is a passer-by, and must not feed that of another copy of its program.
        default = f"watchdog-{uuid.uuid4().hex[:12]}" if shutdown_timeout is None else _program_id()
        self.coordinator = arguments.coordinator(coordinator) or default
        for callback in on_session_start, on_session_reset, on_ping_start, on_ping_end, on_state_change:
            if callback is not None and not callable(callback):
                raise UsageError(f"a callback is a {type(callback).__name__}, not a function")
        self._callbacks = Callbacks()
        post = self._callbacks.post
        self._hooks = Hooks(
            session_started=partial(post, on_session_start),
            session_reset=partial(post, on_session_reset, routine=True),
            ping_started=partial(post, on_ping_start, routine=True),
            ping_ended=partial(post, on_ping_end, routine=True),
        )
        self._on_state_change = on_state_change
        self._running: Future[tuple[LoopThread, Monitor]] = Future()
        self._stopping = threading.Event()
        self._release = True
        self._reading = threading.Lock()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        meant = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)
        self.stop(release=error is None or meant)

    @property
    def dropped_callbacks(self) -> int:
        """Calls that were left out because earlier ones took too long."""
        return self._callbacks.dropped

    def start(self) -> None:
        """Returns once the pings have begun. A target that is not up yet is no error."""
        super().start()
        self._running.result()

    def stop(self, *, release: bool = True) -> None:
        """Stop pinging. With `release` false the lease runs on, as for a restart of your program."""
        if not self._stopping.is_set():
            self._release = release
            self._stopping.set()
        if self.is_alive():
            self.join()
        self._callbacks.close(_CALLBACK_PATIENCE)

    def workers(self) -> list[Worker]:
        """The workers as of now, trouble first."""
        with self._reading:
            loop, monitor = self._parts()
            return sorted(loop.run(_workers(monitor)), key=trouble_first)

    def groups(self) -> list[Group]:
        """The groups with their diagnoses, trouble first."""
        with self._reading:
            loop, monitor = self._parts()
            return loop.run(_groups(monitor))

    def run(self) -> None:
        loop = None
        try:
            loop = LoopThread("heartbeat-sessions")
            self._callbacks.start()
            monitor = loop.run(self._begin())
            self._running.set_result((loop, monitor))
            self._stopping.wait()
            with self._reading:
                loop.run(monitor.stop(release=self._release))
        except BaseException as error:
            if self._running.done():
                raise
            self._running.set_exception(error)
        finally:
            if loop:
                loop.stop()

    def _parts(self) -> tuple[LoopThread, Monitor]:
        if not self.is_alive() or self._stopping.is_set():
            raise UsageError("the Watchdog is not running; ask it between start() and stop()")
        return self._running.result()

    async def _begin(self) -> Monitor:
        monitor = Monitor(
            access=self._access, coordinator=self.coordinator, history=History(None), hooks=self._hooks
        )
        monitor.configure(self._tuning, {})
        monitor.events.listen(self._published)
        await monitor.start()
        monitor.watch(self._targets)
        return monitor

    def _published(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.kind is Kind.STATE:
                self._callbacks.post(self._on_state_change, shown(event, owner=True))


async def _workers(monitor: Monitor) -> list[Worker]:
    return [shown(worker, owner=True) async for worker in paced(monitor.snapshot().workers())]


async def _groups(monitor: Monitor) -> list[Group]:
    return [shown(group, owner=True) for group in monitor.snapshot().groups]


def _tuning(
    interval: Duration, timeout: Duration | None, lease: Duration | None, exit_code: int | None
) -> Tuning:
    tuning = Tuning(
        interval=arguments.seconds(interval, "ping_interval"),
        timeout=None if timeout is None else arguments.seconds(timeout, "timeout"),
        shutdown_timeout=None if lease is None else arguments.seconds(lease, "shutdown_timeout"),
        exit_code=arguments.exit_status(exit_code),
    )
    if min(tuning.interval, tuning.ping_timeout) < SHORTEST_PERIOD:
        raise UsageError("ping_interval and timeout must be at least 10 ms")
    if tuning.lease_is_too_short:
        raise UsageError(
            "this shutdown_timeout would end workers between pings; make it two intervals or more"
        )
    if exit_code is not None and lease is None:
        raise UsageError("exit_code needs a shutdown_timeout")
    return tuning


def _program_id() -> str:
    """The same each time that this user starts this program on this host."""
    program = getattr(sys.modules.get("__main__"), "__file__", None) or sys.argv[0]
    digest = hashlib.sha256(os.fsencode(f"{os.getuid()}:{program}")).hexdigest()[:12]
    return f"watchdog-{socket.gethostname()[:100]}-{digest}"
