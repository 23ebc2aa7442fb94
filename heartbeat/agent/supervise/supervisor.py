"""The life of `run`'s command, in the main thread: start it, relay signals, reap, stop it, start it again.

Nothing here waits for the monitoring without a bound, so the command fares the same if that fails.
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable

from heartbeat.agent.supervise.launch import Launch, adopt_orphans
from heartbeat.agent.supervise.process_tree import ProcessTree, descendants, handles
from heartbeat.agent.supervise.signals import (
    JOB_CONTROL,
    Arrival,
    GroupSignals,
    SignalInbox,
    name_of,
    take_default_action,
)
from heartbeat.agent.supervise.stopping import EVIDENCE_WAIT, UNHEARD
from heartbeat.agent.supervise.termination import STEP, Stage, Termination
from heartbeat.agent.supervise.watcher import Outcome, Watcher
from heartbeat.core.parsing.durations import spell
from heartbeat.core.policy.restarts import OnStall, Restarts
from heartbeat.core.text import count
from heartbeat.system.logs import Repeats
from heartbeat.system.resources import reserve_descriptors

# __WNOTHREAD: leave the children of other threads, such as py-spy, to those who wait for them.
_WAIT_FLAGS = os.WNOHANG | os.WUNTRACED | os.WCONTINUED | (0x20000000 if sys.platform == "linux" else 0)
_SLOW_POLL, _FAST_POLL = 2.0, 0.1
_SUSPENDS_WITHIN = 5.0
_WORD_WITHIN = 10.0  # The time for another host's decision to come by way of the monitor.
_ANSWER_WITHIN = 5.0
_INTERRUPTS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Supervisor:
    """`drain_on` are the signals that we hold back, to drain for `grace` instead, if any worker hears a drain.

    `stop_signal`, unless it is 0, goes to the command as any drain begins.
    """

    def __init__(
        self,
        launch: Launch,
        inbox: SignalInbox,
        restarts: Restarts,
        grace: float,
        drain_on: frozenset[int],
        stop_signal: int = 0,
    ) -> None:
        self.watcher = Watcher()
        self.pid = 0
        self._launch, self._inbox, self._restarts = launch, inbox, restarts
        self._grace, self._drain_on = grace, drain_on
        self._stop_signal = stop_signal
        self._stop_signal_sent = False  # Or a signal in its place, since nothing hears the drain.
        self._has_signal = False  # The command has had a signal to stop, but not on our decision.
        self._held_back = 0  # One of `drain_on` that the command has not had.
        self._repeats = Repeats()
        self._group_signals = GroupSignals()
        # From before an exec, as in `heartbeat run ... > >(tee log)`.
        self._inherited_children = descendants()
        self._returncode: int | None = None
        self._deadline = math.inf  # When a stop stops waiting and uses force.
        self._exit_code: int | None = None
        self._stall = ""
        self._undecided = False  # What follows this start has yet to be decided.
        self._end_expected_until = -math.inf  # An end before this time was asked for.
        self._last_interrupt = 0
        self._pending_at_start: set[int] = set()
        self._stopped = False
        self._suspend = 0, -math.inf

    def stop(self, grace: float, exit_code: int | None = None) -> None:
        """From any thread: end the command for good, by force after the grace."""
        self.expect_end(math.inf, exit_code)
        self._deadline = min(self._deadline, time.monotonic() + grace)
        self._inbox.wake()

    def expect_end(self, seconds: float, exit_code: int | None = None) -> None:
        """From any thread: an end within that time is no failure to restart from."""
        if exit_code is not None or time.monotonic() > self._end_expected_until:
            self._exit_code = exit_code
        self._end_expected_until = max(self._end_expected_until, time.monotonic() + seconds)

    def abort(self, pid: int, stall: str) -> None:
        """From any thread: that start of the command is hung."""
        if pid == self.pid and self._returncode is None:
            self._stall = stall
            self._inbox.wake()

    def follow(self, pid: int, stall: str) -> None:
        """From any thread: another host has ended the job as hung. That start may have died of it already."""
        if pid == self.pid and self._undecided:
            self._stall = stall
            self._inbox.wake()

    def run(self) -> int:
        """What to exit with. Below zero, the signal to die of."""
        adopt_orphans()
        try:
            while True:
                began = time.monotonic()
                self._start()
                returncode = self._supervise()
                if not self._wait_to_restart(returncode, time.monotonic() - began):
                    break
        finally:
            self._group_signals.close()
        if self._exit_code is not None and time.monotonic() < self._end_expected_until:
            return self._exit_code
        if (chosen := self._restarts.exit_code(stalled=bool(self._stall))) is not None:
            return chosen
        if self._stall:  # Never 0, nor a death by SIGTERM, which systemd takes for a clean stop.
            return 128 - returncode if returncode < 0 else returncode or 1
        return returncode

    def _start(self) -> None:
        reserve_descriptors()
        outputs = self.watcher.outputs()
        self._stall, self._stopped, self._last_interrupt = "", False, 0
        if not self._group_signals.pid:
            self._group_signals.start()
        self.pid = self._launch.spawn(self._inbox.inherited_mask, outputs)
        # These may have come before there was a command to share them, so they are passed on in any case.
        self._pending_at_start = set(signal.sigpending())
        self._returncode, self._undecided = None, True
        self.watcher.started(self.pid)
        if not self._restarts.possible:
            self._launch.let_go(keep=(1, 2) if outputs else (2,))

    def _supervise(self) -> int:
        """The exit status of this start. A fault of ours must not leave the command without its supervisor."""
        while True:
            try:
                return self._wait_for_end()
            except Exception:
                self._repeats.warn("fault", "a fault in the supervisor; it goes on", trace=True)
            if self._stall or time.monotonic() >= self._deadline:
                self._send(signal.SIGTERM if time.monotonic() < self._deadline + STEP else signal.SIGKILL)
            with contextlib.suppress(Exception):
                self._wait(lambda: not self._running(), 1.0)
            if self._returncode is not None:
                return self._returncode

    def _wait_for_end(self) -> int:
        self._wait(
            lambda: self._returncode is not None or self._stall or self._deadline < math.inf, pace=_SLOW_POLL
        )
        if self._deadline < math.inf and not self._stall:
            self._drain()
        if self._stall or self._deadline < math.inf:
            self._terminate_all("the job is hung" if self._stall else "the grace is over")
        self._wait(lambda: not self._running(), pace=_SLOW_POLL)
        assert self._returncode is not None
        return self._returncode

    def _drain(self) -> None:
        """Returns when the grace is over, or when it is time to signal what the command has left behind."""
        if self._stop_signal and not self._stop_signal_sent and self._running():
            self._stop_signal_sent = True
            self._send(self._stop_signal)
        passed_on = False

        def is_over() -> bool:
            # A wrapper may be gone while the workers beneath it still write their checkpoints.
            waits = self._running() or (self.watcher.busy() and not passed_on)
            return time.monotonic() >= self._deadline or not waits

        while not is_over():
            held_back, self._held_back = self._held_back, 0
            if not self._stop_signal and (number := self._signal_for_the_deaf(held_back)):
                self.watcher.note(f"{UNHEARD}: sending {name_of(number)}")
                passed_on = self._stop_signal_sent = True
                self._send(number)
            self._wait(lambda: is_over() or self._held_back)

    def _signal_for_the_deaf(self, held_back: int) -> int:
        """What to send at once to a command that would take new work all through the grace; 0 if nothing.

        A drain that no signal began costs a program with no handler for SIGTERM none of its grace.
        """
        if not held_back and (self._has_signal or not self._handles_sigterm()):
            return 0
        if answer := self.watcher.is_unheard():
            self._wait(
                lambda: answer.done() or time.monotonic() >= self._deadline,
                EVIDENCE_WAIT + 5,
                _FAST_POLL / 10,
            )
            if answer.done() and not answer.exception() and not answer.result():
                return 0
        if not self._running() or time.monotonic() >= self._deadline:
            return 0
        return held_back if held_back and handles(self.pid, held_back) else signal.SIGTERM

    def _handles_sigterm(self) -> bool:
        try:
            return any(handles(pid, signal.SIGTERM) for pid in ProcessTree([self.pid]).living())
        except OSError:
            return False

    def _wait_to_restart(self, returncode: int, ran: float) -> bool:
        interrupted = self._last_interrupt and returncode in (
            -self._last_interrupt,
            128 + self._last_interrupt,
        )
        if interrupted or time.monotonic() < self._end_expected_until:
            return False
        restarts = self._restarts
        may_follow = returncode != 0 and restarts.on_stall is not OnStall.REPORT
        wanted = restarts.wanted(failed=returncode != 0, stalled=bool(self._stall))
        outcome = self._outcome() if may_follow or wanted else None
        if may_follow and outcome and outcome.held_up_by_peers and not self._stall:
            self._wait(lambda: self._stall or time.monotonic() < self._end_expected_until, _WORD_WITHIN)
            outcome = self._outcome()
        self._undecided, stalled = False, bool(self._stall)
        if time.monotonic() < self._end_expected_until or not restarts.wanted(
            failed=returncode != 0, stalled=stalled
        ):
            return False
        restarts.note(outcome.reach if outcome else None, stalled=stalled)
        if restarts.hopeless:
            self.watcher.note(
                f"not restarting: {count(restarts.most_in_vain, 'restart')} brought no further step"
            )
            return False
        delay = self._restarts.spend(ran)
        if delay is None:
            self.watcher.note(f"not restarting: --max-restarts {self._restarts.most} is used up")
            return False
        if not self._clear_for_restart():
            return False
        self.watcher.note(f"restart {self._restarts.used} of {self._restarts.most} in {spell(delay)}")
        return not self._wait(lambda: self._end_expected_until == math.inf, delay)

    def _outcome(self) -> Outcome | None:
        # The monitoring has failed, and the command fares as without it.
        with contextlib.suppress(Exception):
            if (answer := self.watcher.outcome()) and self._wait(
                answer.done, _ANSWER_WITHIN, _FAST_POLL / 10
            ):
                return answer.result()
        return None

    def _clear_for_restart(self) -> bool:
        """End what is left of the last start. False if a stop was asked for before it was gone.

        A process that cannot be killed still holds its GPU, ports and locks, so the restart waits for it.
        """
        termination = self._terminate_all("the command has ended")

        def is_clear() -> bool:
            return not termination.look() and not termination.unseen

        if is_clear():
            return True
        why = (
            "no descriptor is free to look for what is left"
            if termination.unseen
            else termination.survivors()
        )
        self.watcher.note(f"the restart waits: {why}")
        self.watcher.unkillable(f"the restart waits: {why}")
        while self._end_expected_until < math.inf and not is_clear():
            if not termination.unseen:
                termination.advance(time.monotonic(), "the command has ended")
            self._wait(lambda: self._end_expected_until == math.inf, 1.0, pace=1.0)
        self.watcher.unkillable("")
        return self._end_expected_until < math.inf

    def _terminate_all(self, why: str) -> Termination:
        """End the command and all its descendants, as far as they can be ended."""

        def announce(stage: Stage, text: str) -> None:
            if self._stall or stage is not Stage.TERM_PARENTS or time.monotonic() >= self._deadline:
                self.watcher.forcing(stage)
            only_rest = stage is Stage.TERM_PARENTS and not self._running()
            self.watcher.note("sending SIGTERM to what is left" if only_rest else text)

        termination = Termination(
            ProcessTree([os.getpid()]),
            announce,
            child=lambda: self.pid if self._running() else 0,
            spared=lambda: {self._group_signals.pid, *self._inherited_children},
        )
        if saving := self.watcher.save_evidence():
            self._wait(saving.done, EVIDENCE_WAIT + 1, pace=_FAST_POLL / 4)
        # If the stop signal ended only a wrapper script, what ran beneath it has the rest of the grace.
        patience = max(STEP, self._deadline - time.monotonic()) if self._stop_signal_sent else STEP
        while termination.look() and termination.stage is not Stage.UNKILLABLE:
            termination.advance(time.monotonic(), why, patience)
            self._wait(lambda: False, _FAST_POLL)
        if termination.unseen:
            self.watcher.note(
                "no descriptor is free to look for descendants of the command; some may be left"
            )
        return termination

    def _running(self) -> bool:
        return self._returncode is None

    def _wait(self, done: Callable[[], object], timeout: float = math.inf, pace: float = _FAST_POLL) -> bool:
        """Serves signals and children until `done`, or returns False after the timeout."""
        deadline = time.monotonic() + timeout
        while not done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            arrival = self._inbox.take(min(left, pace))
            if arrival.number != signal.SIGCHLD:
                self._relay(arrival)
            # Signals first: after Ctrl-C we must know why the command died before we learn that it did.
            while pending := signal.sigpending() & {signal.SIGTERM, *_INTERRUPTS, *self._drain_on}:
                self._relay(Arrival(signal.sigwait(pending)))
            self._reap()
            self._group_signals.drop_stray()
        return True

    def _relay(self, arrival: Arrival) -> None:
        number = arrival.number
        self._note_signal(number)
        shared = (
            self._group_signals.saw(number) or arrival.from_terminal
        ) and number not in self._pending_at_start
        self._pending_at_start.discard(number)
        has_it = shared and self._in_our_group()
        if number in self._drain_on and not has_it:
            self._held_back = number
            return
        self._has_signal |= number == signal.SIGTERM or number in self._drain_on
        if not has_it:
            self._send(number)
        elif number == self._stop_signal and number in self._drain_on:
            self._stop_signal_sent = True  # To many programs a second one means "stop at once".

    def _note_signal(self, number: int) -> None:
        reason = f"the sidecar got {name_of(number)}"
        if number in self._drain_on:
            self.watcher.signalled(reason, self._grace)
            self.stop(self._grace)
        elif number == signal.SIGTERM:
            self.watcher.signalled(reason, math.inf)
            self.expect_end(math.inf)
        elif number in _INTERRUPTS and signal.getsignal(number) is not signal.SIG_IGN:
            # A REPL survives Ctrl-C and a server reloads on SIGHUP, so nobody is draining yet.
            self._last_interrupt = number
            self.watcher.interrupted(reason, self._grace if number == signal.SIGINT else 1.0, number)
            if number == signal.SIGINT or not self._running():
                self.expect_end(self._grace if self._running() else math.inf)
        elif number in JOB_CONTROL:
            self._suspend = number, time.monotonic() + _SUSPENDS_WITHIN
        elif number == signal.SIGCONT:
            self._suspend = 0, -math.inf

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, _WAIT_FLAGS))[0]:
                pid, status = found
                is_command = pid == self.pid and self._running()
                if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                    self._stopped = os.WIFSTOPPED(status) if is_command else self._stopped
                elif is_command:
                    self._returncode = os.waitstatus_to_exitcode(status)
                    self.watcher.ended(self._returncode, self._stall)
                else:
                    self._group_signals.reaped(pid)
                    self._inherited_children.discard(pid)
                    self.watcher.reaped(pid, os.waitstatus_to_exitcode(status))
        # After Ctrl-Z the shell waits for us to stop. A command that was stopped alone is `frozen`, and we go on.
        number, until = self._suspend
        if (self._stopped or not self._running()) and time.monotonic() < until:
            self._suspend = 0, -math.inf
            take_default_action(number)

    def _in_our_group(self) -> bool:
        try:
            return os.getpgid(self.pid) == os.getpgrp()
        except OSError:
            return False

    def _send(self, number: int) -> None:
        if self._running():  # Until we reap it, its pid cannot be another's.
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)
