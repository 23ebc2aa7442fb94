"""A second reader of the notify socket, so that a stopped sidecar does not stop the job.

A Unix datagram socket holds as few as ten messages, and then `sd_notify` blocks. So another process,
`standby_reader.py`, takes the messages while the sidecar does not, and hands them over afterwards. Most
commands never send one. Until the first does, that process is only a shell that waits for the socket's SIGIO.
"""

import contextlib
import fcntl
import os
import signal
import socket
import sys
from pathlib import Path

from heartbeat.agent.supervise.launch import inheritable_descriptors
from heartbeat.agent.supervise.process_tree import helpers
from heartbeat.system.files import is_ready

_SHELL = "/bin/sh"
_ON_FIRST_MESSAGE = """trap 'trap "" IO; exec "$@"' IO; echo; read _"""
_SOCKET = 3
_ANSWERS_WITHIN = 2.0


class Standby:
    """For the one thread that reads the socket. Raises OSError if the process cannot be started."""

    def __init__(self, inbox: socket.socket, *, at_once: bool = False) -> None:
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("standby_reader.py"))]
        waits = not at_once and os.access(_SHELL, os.X_OK)
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_ANSWERS_WITHIN)
        self._pid = 0
        try:
            with theirs:
                line = [_SHELL, "-c", _ON_FIRST_MESSAGE, "sh", *command] if waits else command
                self._pid = _spawn(line, theirs, inbox)
            helpers.add(self._pid)
            if waits:
                self._control.recv(1)  # The trap is set.
                fcntl.fcntl(inbox, fcntl.F_SETOWN, self._pid)
                fcntl.fcntl(inbox, fcntl.F_SETFL, fcntl.fcntl(inbox, fcntl.F_GETFL) | os.O_ASYNC)
                if is_ready(inbox.fileno()):
                    os.kill(self._pid, signal.SIGIO)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        """Readable when `hand_over` is due."""
        return self._control.fileno()

    def hand_over(self) -> list[bytes]:
        """Tell it that we read again, and get the lines that it took. Raises OSError if it has gone."""
        self._receive(1)
        self._control.sendall(b"!")
        text = b"\n"
        while not text.endswith(b"\n\n"):
            text += self._receive(65536)
        return [line for line in text.split(b"\n") if line]

    def close(self) -> None:
        self._control.close()
        if self._pid:
            with contextlib.suppress(OSError):
                if not os.waitpid(self._pid, os.WNOHANG)[0]:  # Until it is reaped, the pid is not reused.
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)
            helpers.discard(self._pid)
            self._pid = 0

    def _receive(self, size: int) -> bytes:
        if data := self._control.recv(size):
            return data
        raise ConnectionError("the standby reader has ended")


def _spawn(command: list[str], control: socket.socket, inbox: socket.socket) -> int:
    actions = [
        *((os.POSIX_SPAWN_DUP2, control.fileno(), target) for target in (0, 1)),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        # It must not hold the job's pipes open.
        *((os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in inheritable_descriptors() if descriptor > 2),
        (os.POSIX_SPAWN_DUP2, inbox.fileno(), _SOCKET),
    ]
    libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    # In a process group of its own, it is neither stopped nor ended by a signal to ours.
    return os.posix_spawn(command[0], command, libraries, file_actions=actions, setpgroup=0, setsigmask=())
