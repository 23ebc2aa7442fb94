"""The socket of systemd's notify protocol, through which a command in any language beats."""

import array
import contextlib
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from heartbeat.agent.sources.base import Setup, Source
from heartbeat.agent.sources.notify.state import Notified, apply
from heartbeat.core.errors import UsageError
from heartbeat.core.model.observation import Activity, Observation, Position
from heartbeat.system.logs import Repeats
from heartbeat.system.tasks import keep_thread

DATAGRAM_BYTES = 4096  # As in systemd.
_DESCRIPTORS = 253  # The most that Linux passes in one message.
_LONGEST_PATH = 100
# Most programs beat only if WATCHDOG_USEC is set. This asks them to, and declares no deadline.
_INVITATION = 10.0


class NotifySource(Source):
    # The command must not inherit this: it names the sidecar, and tells any other process not to beat.
    WITHHELD = ("WATCHDOG_PID",)

    def __init__(self, folder: Path, timeout: float | None) -> None:
        self._timeout = timeout
        self._state: Notified | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._repeats = Repeats()
        self._manager = os.environ.get("NOTIFY_SOCKET", "")
        self._spare_folder: str | None = None
        self._path = folder.absolute() / "notify.sock"
        self._thread: threading.Thread | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            if len(os.fsencode(self._path)) > _LONGEST_PATH:
                self._spare_folder = tempfile.mkdtemp(prefix="heartbeat-", dir="/tmp")
                self._path = Path(self._spare_folder, self._path.name)
            self._path.unlink(missing_ok=True)
            self._socket.bind(str(self._path))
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

    def environment(self) -> dict[str, str]:
        microseconds = round((self._timeout or _INVITATION) * 1e6)
        inherited = os.environ.get("WATCHDOG_USEC", "")
        if self._manager and inherited.isdecimal() and len(inherited) <= 20 and int(inherited):
            microseconds = min(microseconds, int(inherited))
        return {"NOTIFY_SOCKET": str(self._path), "WATCHDOG_USEC": str(max(microseconds, 1))}

    def start(self, wake: Callable[[], None]) -> None:
        self._thread = keep_thread(lambda: self._listen(wake), "heartbeat-notify")

    def poll(self, now: float) -> Sequence[Observation]:
        if (state := self._state) is None:
            return ()
        # An extension never shortens a deadline, so one that has run out leaves the usual one in force.
        extended = state.watchdog and now < state.extended_at + state.extension
        return [
            Observation(
                incarnation=f"notify-{state.first_at}",
                name="notify",
                of_command=True,
                started_at=state.first_at,
                failure="sent WATCHDOG=trigger" if state.triggered else "",
                stopping=state.stopping,
                status=state.status,
                expects_progress=state.watchdog,
                progress_at=state.progress_at,
                timeout=state.timeout,
                step=state.step,
                position=Position(beats=state.beats),
                activities=(Activity("extended", state.extended_at, state.extension),) if extended else (),
            )
        ]

    def reset(self) -> None:
        with self._lock:
            self._state = None

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            # The empty message ends the thread once it has passed on all that came before.
            self._socket.sendto(b"", socket.MSG_DONTWAIT, str(self._path))
        if self._thread:
            self._thread.join(0.2)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with contextlib.suppress(OSError):
            self._path.unlink()
        if self._spare_folder:
            shutil.rmtree(self._spare_folder, ignore_errors=True)

    def _listen(self, wake: Callable[[], None]) -> None:
        while True:
            try:
                datagram, descriptors, flags, _ = socket.recv_fds(self._socket, DATAGRAM_BYTES, _DESCRIPTORS)
            except OSError as error:
                if self._closed:
                    return
                self._repeats.warn("read", f"cannot read the notify socket: {error.strerror}")
                time.sleep(0.1)
                continue
            try:
                if flags & socket.MSG_TRUNC:
                    self._repeats.warn("long", f"dropped a notify message of over {DATAGRAM_BYTES} bytes")
                elif datagram:
                    self._pass_on(datagram, descriptors)
                    self._take(datagram, wake)
                elif self._closed:
                    return
            except Exception:
                self._repeats.warn("fault", "failed on a notify message", trace=True)
            finally:
                # The sender of BARRIER=1 waits until its descriptor is closed.
                for descriptor in descriptors:
                    os.close(descriptor)

    def _take(self, datagram: bytes, wake: Callable[[], None]) -> None:
        now = time.monotonic()
        with self._lock:
            old = self._state or Notified(now)
            new = self._state = apply(old, datagram, now)
        if (old.watchdog, old.triggered, old.stopping) != (new.watchdog, new.triggered, new.stopping):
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
