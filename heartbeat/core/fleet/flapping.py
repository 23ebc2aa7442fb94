"""A worker that keeps failing and recovering is flagged, and must stay well for a while to be believed.

Its group stays failing meanwhile, so that an alert on the group neither starts its wait anew nor pages again.
"""

from collections import deque

from heartbeat.core.model.states import ENDED, FAILING, Flag, State
from heartbeat.core.model.verdict import Verdict

_FAILURES = 5
_WINDOW = 120.0
_CALM = 60.0  # With no new failure for so long, the flag goes.
_PROOF = 10.0  # How long a flapping worker must stay well.
_RECOVERED = frozenset({State.STARTING, State.HEALTHY, State.IDLE, State.SUSPECT})


class Damper:
    """Follows the verdicts on one worker name. A failure is never delayed, only a recovery."""

    def __init__(self) -> None:
        self._failures: deque[float] = deque(maxlen=_FAILURES)
        self._flapping_until = float("-inf")
        self._incarnation = ""
        self._failing = False
        self._shown: State | None = None
        self._well_since: float | None = None
        self._pending = False
        self._lulls: deque[float] = deque(maxlen=_FAILURES - 1)  # The time well before each recent failure.
        self._last_failure = State.UNHEALTHY

    def damp(self, verdict: Verdict, incarnation: str, now: float) -> Verdict:
        if incarnation != self._incarnation:
            self._incarnation, self._failing, self._shown = incarnation, False, None
        self._count(verdict.state, now)
        self._pending = now < self._flapping_until and verdict.state is not State.FINISHED
        if not self._pending:
            if self._shown is State.UNREACHABLE and verdict.state is State.SUSPECT:
                return Verdict(State.UNREACHABLE, verdict.reason, flags=verdict.flags)
            self._shown = verdict.state
            return verdict
        flags = (*verdict.flags, Flag.FLAPPING)
        if self._shown is not None and self._doubts(verdict, now):
            reason = f"flapping; {verdict.state} now, and must stay well for {_PROOF:g} s"
            return Verdict(self._shown, reason, flags=flags)
        self._shown = verdict.state
        return Verdict(verdict.state, verdict.reason, verdict.waiting_for, flags)

    def unsettled(self, now: float) -> bool:
        """Whether time alone can change the last verdict, or already has."""
        return self._pending or now < self._flapping_until

    def expected_failure(self, now: float) -> State | None:
        """The state that a flapping worker keeps returning to, until it has stayed well for longer than it used to."""
        if not self._pending:
            return None
        proof = max(_PROOF, 1.5 * max(self._lulls))
        return self._last_failure if self._well_since is None or now - self._well_since < proof else None

    def _count(self, state: State, now: float) -> None:
        if state in FAILING:
            if not self._failing:
                self._failures.append(now)
                self._lulls.append(0.0 if self._well_since is None else now - self._well_since)
                often = len(self._failures) == _FAILURES and now - self._failures[0] <= _WINDOW
                if often or now < self._flapping_until:
                    self._flapping_until = now + _CALM
            self._failing, self._well_since, self._last_failure = True, None, state
        elif state is State.SUSPECT:
            self._well_since = None
        else:
            self._failing = False
            if self._well_since is None:
                self._well_since = now

    def _doubts(self, verdict: Verdict, now: float) -> bool:
        """Whether this is a recovery that has not lasted long enough to be shown."""
        if (
            self._shown not in FAILING - ENDED
            or verdict.state not in _RECOVERED
            or Flag.HELD in verdict.flags
        ):
            return False
        return self._well_since is None or now - self._well_since < _PROOF
