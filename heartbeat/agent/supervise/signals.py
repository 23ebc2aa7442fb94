"""Signals, which the main thread takes when it is ready, and passed on exactly once.

The command stays in our process group, so that the terminal, pipelines and `kill -- -PGID` treat it as if we
were not there. A signal to the whole group then reaches it directly, and must not be forwarded as well. The
kernel does not say whether a signal went to a group, so we keep a helper process in the group: a `cat` that
blocks every signal. A signal that is pending there too was not sent to us alone.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from heartbeat.agent.supervise.launch import inheritable_descriptors
from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote

_UNBLOCKABLE = {signal.SIGKILL, signal.SIGSTOP}
# SIGPIPE and SIGXFSZ come from our own writes. A real SIGSEGV or the like ends a process even when it is blocked.
RECEIVED = frozenset(signal.valid_signals()) - _UNBLOCKABLE - {signal.SIGPIPE, signal.SIGXFSZ}
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_OF_TERMINAL = JOB_CONTROL | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_FROM_KERNEL = 0x80
_SPREAD = 0.02  # systemd and Slurm signal the processes of a job one after another.


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def parse_signal(text: str, purpose: str = "announce a preemption") -> int:
    """`USR1`, `SIGUSR1` or `10`."""
    word = text.strip().upper()
    is_number = word.isascii() and word.isdigit() and len(word) < 4
    number = int(word) if is_number else signal.Signals.__members__.get("SIG" + word.removeprefix("SIG"), 0)
    if number not in RECEIVED - {signal.SIGCHLD, signal.SIGCONT}:
        raise UsageError(f"{quote(text)} is not a signal that can {purpose}; try USR1 or TERM")
    return number


class Arrival(NamedTuple):
    number: int
    from_terminal: bool = False


class SignalInbox:
    """Make it before any thread is started: threads inherit the mask, and none of them may take a signal."""

    def __init__(self) -> None:
        self.inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, RECEIVED)
        # An ignored SIGCHLD would throw exit statuses away, and on macOS only one with a handler is queued.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._thread = threading.get_ident()

    def wake(self) -> None:
        """From any thread: make `take` return SIGCHLD."""
        signal.pthread_kill(self._thread, signal.SIGCHLD)

    def take(self, timeout: float) -> Arrival:
        # Not sigtimedwait: CPython returns garbage from it when the timeout passes while we are stopped.
        timer = threading.Timer(timeout, self.wake)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # Out of threads, which must not end the command.
            time.sleep(min(timeout, 0.05))
            if not signal.sigpending() & RECEIVED:
                self.wake()
        try:
            if not hasattr(signal, "sigwaitinfo"):
                return Arrival(signal.sigwait(RECEIVED))
            info = signal.sigwaitinfo(RECEIVED)
            if info.si_signo == signal.SIGXCPU and info.si_code == _FROM_KERNEL:
                return Arrival(signal.SIGCHLD)  # It is our own CPU time that has passed the soft limit.
            return Arrival(info.si_signo, info.si_code == _FROM_KERNEL and info.si_signo in _OF_TERMINAL)
        finally:
            timer.cancel()


def take_default_action(number: int) -> None:
    """Take a signal's default action: stop until continued, or die."""
    if number not in _UNBLOCKABLE:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


class GroupSignals:
    """Tells which signals went to the whole process group, by way of the helper process described above.

    Without `cat` or /proc there is no helper, and only the terminal's signals are known to be shared.
    """

    def __init__(self) -> None:
        self.pid = 0
        self._helper_stdin = -1  # The helper exits when this closes, also if we are killed.
        self._seen: set[int] = set()

    def start(self) -> None:
        with contextlib.suppress(OSError):
            if os.readlink("/proc/self") != str(os.getpid()):
                return
            end, self._helper_stdin = os.pipe()
            quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
            # It must not keep open a pipe or a lock that is meant for the command.
            closed = [(os.POSIX_SPAWN_CLOSE, number) for number in inheritable_descriptors() if number > 2]
            actions = [(os.POSIX_SPAWN_DUP2, end, 0), *quiet, *closed]
            try:
                self.pid = os.posix_spawnp(
                    "cat", ["cat"], {}, file_actions=actions, setsigmask=signal.valid_signals()
                )
            finally:
                os.close(end)

    def saw(self, number: int) -> bool:
        """Whether the signal that we have just taken went to others too."""
        if self.pid and number not in self._seen | self._pending():
            time.sleep(_SPREAD)
        self._collect()
        shared = number in self._seen
        self._seen.discard(number)
        return shared

    def drop_stray(self) -> None:
        """Forget what was sent to the helper alone, or a later signal to us alone would not be forwarded."""
        self._collect()
        if self._seen:
            time.sleep(_SPREAD)
            self._seen &= signal.sigpending()

    def reaped(self, pid: int) -> None:
        if pid == self.pid:
            self.pid = 0
            self.close()

    def close(self) -> None:
        if self._helper_stdin >= 0:
            os.close(self._helper_stdin)
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid, self._helper_stdin = 0, -1

    def _collect(self) -> None:
        """A pending signal cannot be taken back, so a helper that has one is replaced."""
        if pending := self._pending():
            self._seen |= pending
            self.close()
            self.start()

    def _pending(self) -> set[int]:
        try:
            status = Path(f"/proc/{self.pid}/status").read_text() if self.pid else ""
            bits = int(status.partition("ShdPnd:")[2].split()[0], 16)
        except (OSError, IndexError):
            return set()
        return {number for number in RECEIVED if bits >> (number - 1) & 1}
