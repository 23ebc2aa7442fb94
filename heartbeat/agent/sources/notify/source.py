"""The socket of systemd's notify protocol, through which a command in any language beats."""

import array
import contextlib
import os
import select
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from heartbeat.agent.sources.base import Setup, Source
from heartbeat.agent.sources.notify.messages import apply, extended_until
from heartbeat.agent.sources.notify.standby import Standby
from heartbeat.agent.sources.tally import Tally
from heartbeat.core.errors import UsageError
from heartbeat.core.model.observation import Observation
from heartbeat.system.files import is_ready
from heartbeat.system.logs import Repeats
from heartbeat.system.paths import remake_private
from heartbeat.system.tasks import keep_thread

DATAGRAM_BYTES = 4096  # As in systemd.
_DESCRIPTORS = 253  # The most that Linux passes in one message.
_LONGEST_PATH = 100
# Most programs beat only if WATCHDOG_USEC is set. This asks them to, and declares no deadline.
_INVITATION = 10.0
_CHECK_EVERY = 0.5
_RETRY_STANDBY = 5.0


class NotifySource(Source):
    def __init__(self, folder: Path, timeout: float | None) -> None:
        self._timeout = timeout
        self._tally: Tally | None = None  # None until the first message.
        self._lock = threading.Lock()
        self._closed = False
        self._repeats = Repeats()
        self._manager = os.environ.get("NOTIFY_SOCKET", "")
        self._spare_folder: str | None = None
        self._path = folder.absolute() / "notify.sock"
        self._thread: threading.Thread | None = None
        self._problem = ""  # Why messages cannot arrive now.
        self._lost = ""  # Why some may have been lost since the last poll.
        # Only the thread uses these. The socket before the last stays open for senders that are connected to it.
        self._sockets: list[socket.socket] = []
        self._standbys: dict[socket.socket, Standby] = {}
        self._standby_due = 0.0
        try:
            if len(os.fsencode(self._path)) > _LONGEST_PATH:
                self._spare_folder = tempfile.mkdtemp(prefix="heartbeat-", dir="/tmp")
                self._path = Path(self._spare_folder, self._path.name)
            self._bind()
        except OSError as error:
            self.close()
            raise UsageError(
                f"cannot make the socket {self._path}: {error.strerror}; use a local XDG_RUNTIME_DIR"
            ) from None

    @classmethod
    def create(cls, value: None, setup: Setup) -> Source:
        if setup.private_folder is None:
            raise UsageError("there is no folder for the socket, so notify messages will not be seen")
        return cls(setup.private_folder, setup.stall_timeout)

    def environment(self) -> dict[str, str | None]:
        if self._manager and not self._manager.startswith(("/", "@")):
            return {}  # Such as `vsock:`, to which we could not pass messages on.
        variables: dict[str, str | None] = {"NOTIFY_SOCKET": str(self._path)}
        microseconds = round((self._timeout or _INVITATION) * 1e6)
        inherited = os.environ.get("WATCHDOG_USEC", "")
        if inherited.isdecimal() and len(inherited) <= 20 and int(inherited):
            microseconds = min(microseconds, int(inherited))
        # Without a service manager, these two are the job's own.
        if self._manager or self._timeout or not inherited:
            variables["WATCHDOG_USEC"] = str(max(microseconds, 1))
        if self._manager and "WATCHDOG_PID" in os.environ:
            variables["WATCHDOG_PID"] = None  # It names the sidecar, and tells any other process not to beat.
        return variables

    def start(self, wake: Callable[[], None]) -> None:
        self._thread = keep_thread(lambda: self._listen(wake), "heartbeat-notify")

    def poll(self, now: float) -> Sequence[Observation]:
        with self._lock:
            tally, blind, self._lost = self._tally, self._problem or self._lost, ""
        if tally is None:
            return ()
        seen = tally.seen
        # An extension never shortens a deadline, so one that has run out leaves the usual one in force.
        activities = seen.activities if seen.expects_progress and now < extended_until(seen) else ()
        return [replace(seen, activities=activities, blind=blind if seen.expects_progress else "")]

    def reset(self) -> None:
        self._tally = None

    def close(self) -> None:
        self._closed = True
        if self._thread:
            with contextlib.suppress(OSError):
                # The empty message ends the thread once it has passed on all that came before.
                self._sockets[-1].sendto(b"", str(self._path))
            self._thread.join(0.2)
        if not self._thread or not self._thread.is_alive():
            while self._sockets:
                self._drop(self._sockets[0])
        with contextlib.suppress(OSError):
            self._path.unlink()
        if self._spare_folder:
            shutil.rmtree(self._spare_folder, ignore_errors=True)

    def _bind(self) -> None:
        with contextlib.ExitStack() as unless_bound:
            new = unless_bound.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            new.setblocking(False)
            self._path.unlink(missing_ok=True)
            new.bind(str(self._path))
            self._bound = self._path.stat()
            unless_bound.pop_all()
        self._sockets.append(new)
        self._standby_due = 0.0
        if len(self._sockets) > 2:
            self._drop(self._sockets[0])

    def _drop(self, old: socket.socket) -> None:
        if standby := self._standbys.pop(old, None):
            standby.close()
        self._sockets.remove(old)
        old.close()

    def _listen(self, wake: Callable[[], None]) -> None:
        check_at = 0.0
        while not self._closed or any(is_ready(inbox.fileno()) for inbox in self._sockets):
            if time.monotonic() >= check_at and not self._closed:
                self._keep_bound()
                self._keep_standbys()
                check_at = time.monotonic() + _CHECK_EVERY
            poller = select.poll()
            for inbox in self._sockets:
                poller.register(inbox, select.POLLIN)
            for standby in self._standbys.values():
                poller.register(standby, select.POLLIN)
            ready = dict(poller.poll(1000 * _CHECK_EVERY))
            # What a standby has taken came before what is still in its socket.
            for inbox, standby in list(self._standbys.items()):
                if standby.fileno() in ready:
                    self._take_over(inbox, wake)
            for inbox in self._sockets:
                if inbox.fileno() in ready:
                    self._receive(inbox, wake)

    def _keep_bound(self) -> None:
        """A cleaner of temporary files may remove the socket, and the command's messages then go nowhere."""
        with contextlib.suppress(OSError):
            if os.path.samestat(self._path.stat(), self._bound):
                return
        self._problem = "its notify socket was removed"
        try:
            remake_private(self._path.parent)
            self._bind()
        except OSError as error:
            self._problem += f", and cannot be made again: {error.strerror}"
            self._repeats.warn("gone", f"cannot make the socket {self._path} again: {error.strerror}")
            return
        with self._lock:
            self._lost, self._problem = self._problem, ""

    def _keep_standbys(self) -> None:
        for inbox in self._sockets if time.monotonic() >= self._standby_due else ():
            if inbox not in self._standbys:
                try:
                    self._standbys[inbox] = Standby(inbox, at_once=self._tally is not None)
                except OSError:
                    self._standby_due = time.monotonic() + _RETRY_STANDBY

    def _take_over(self, inbox: socket.socket, wake: Callable[[], None]) -> None:
        try:
            lines = self._standbys[inbox].hand_over()
        except OSError:
            self._standbys.pop(inbox).close()
            self._standby_due = time.monotonic() + _RETRY_STANDBY
            return
        for line in lines:
            self._take(line, [], wake)

    def _receive(self, inbox: socket.socket, wake: Callable[[], None]) -> None:
        try:
            datagram, descriptors, flags, _ = socket.recv_fds(inbox, DATAGRAM_BYTES, _DESCRIPTORS)
        except BlockingIOError:  # The standby was quicker.
            return
        try:
            if flags & socket.MSG_TRUNC:
                self._repeats.warn("long", f"dropped a notify message of over {DATAGRAM_BYTES} bytes")
                self._lost = f"a notify message of over {DATAGRAM_BYTES} bytes was dropped"
            elif datagram:
                self._take(datagram, descriptors, wake)
        finally:
            # The sender of BARRIER=1 waits until its descriptor is closed.
            for descriptor in descriptors:
                os.close(descriptor)

    def _take(self, datagram: bytes, descriptors: list[int], wake: Callable[[], None]) -> None:
        self._pass_on(datagram, descriptors)
        tally = self._tally = self._tally or Tally.of_command("notify", expects_progress=False)
        old = tally.seen
        apply(tally, datagram, time.monotonic())
        new = tally.seen
        if (old.expects_progress, old.failure, old.stopping) != (
            new.expects_progress,
            new.failure,
            new.stopping,
        ):
            wake()

    def _pass_on(self, datagram: bytes, descriptors: list[int]) -> None:
        """The service manager above us still hears the command, in the name of its main process: ours."""
        lines = [line for line in datagram.split(b"\n") if not line.startswith(b"MAINPID")]
        if not self._manager or not any(lines):
            return
        address = "\0" + self._manager[1:] if self._manager.startswith("@") else self._manager
        rights = (
            [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        )
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.settimeout(0.5)
                manager.connect(address)
                manager.sendmsg([b"\n".join(lines)], rights)
        except OSError as error:
            self._repeats.warn("manager", f"cannot pass a notify message on to {self._manager}: {error}")
