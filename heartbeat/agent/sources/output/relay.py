"""Carries a command's output to where it would have gone, unchanged, and shows a copy to a listener."""

import contextlib
import errno
import fcntl
import os
import select
import signal
import termios
import threading
from collections.abc import Callable

import psutil

from heartbeat.system.files import is_ready
from heartbeat.system.logs import Repeats

_CHUNK = 64 * 1024
_WINDOW_CHECK_MS = 200
_PTY_BYTES = 128 * 1024  # More than a pseudo-terminal holds.


class Relay:
    """The command writes to `inlet`: a terminal if `target` is one, since programs ask, and else a pipe."""

    def __init__(self, target: int, listener: Callable[[bytes], None]) -> None:
        self._target = target
        self._listener = listener
        self._repeats = Repeats()
        self._terminal = os.isatty(target)
        self._window = b""
        self._outlet, self.inlet = os.openpty() if self._terminal else os.pipe()
        self._capacity = _PTY_BYTES
        if self._terminal:
            modes = termios.tcgetattr(self.inlet)
            modes[1] &= ~termios.OPOST  # The real terminal translates line ends; twice would change them.
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self._copy_window()
        self._carried = 0
        self._busy = False
        self._thread = threading.Thread(target=self._run, name="heartbeat-output", daemon=True)
        self._thread.start()

    def join(self, timeout: float) -> bool:
        """Whether every writer has closed its end and all is delivered."""
        self._thread.join(max(timeout, 0))
        return not self._thread.is_alive()

    def delivered(self) -> Callable[[], bool]:
        """A test of whether all that was written until now has arrived, even if writers remain."""
        with contextlib.suppress(AttributeError, OSError):
            self._capacity = fcntl.fcntl(self._outlet, fcntl.F_GETPIPE_SZ)
        enough = self._carried + self._capacity + _CHUNK
        return lambda: (
            not self._thread.is_alive()
            or self._carried >= enough
            or not (is_ready(self._outlet) or self._busy)
        )

    def _run(self) -> None:
        try:
            while self._carry():
                self._busy = False
        finally:
            # If the reader has gone, the command now gets the broken pipe that it would have had without us.
            os.close(self._outlet)

    def _carry(self) -> bool:
        readable = is_ready(self._outlet, select.POLLIN, _WINDOW_CHECK_MS if self._terminal else None)
        if self._terminal and self._copy_window():
            _announce_window()
        if not readable:
            return True
        self._busy = True
        try:
            data = os.read(self._outlet, _CHUNK)
        except OSError:  # A pseudo-terminal's way to say that it has ended.
            return False
        try:
            self._listener(data)
        except Exception:
            self._repeats.warn("listener", "failed to look at the command's output", trace=True)
        return bool(data) and self._write(data)

    def _write(self, data: bytes) -> bool:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._target, rest) :]
            except BlockingIOError:
                is_ready(self._target, select.POLLOUT, None)
            except OSError as error:
                if isinstance(error, ConnectionError) or self._terminal or error.errno == errno.EBADF:
                    return False
                # A full disk may be mended, and a broken pipe would end the command.
                self._repeats.warn("write", f"lost some of the command's output: {error.strerror}")
                break
        self._carried += len(data)
        return True

    def _copy_window(self) -> bool:
        with contextlib.suppress(OSError):
            window = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
            if window != self._window:
                self._window = window
                fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, window)
                return True
        return False


def _announce_window() -> None:
    # The terminal's own signal came before the new size was on our side, so the command must ask again.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGWINCH)
