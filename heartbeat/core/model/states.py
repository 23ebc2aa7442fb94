"""The states of a worker and the moves between them.

A process that has ended stays ended: only a new incarnation under the same name leaves `finished` or
`crashed`, and it may begin in any state. A living worker can move from any state to any other, since a report
can be missed, with two exceptions: only a rank in lockstep is ever `waiting`, and once a worker is
`unreachable` it does not improve to `suspect` without an answer in between.
"""

from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    STARTING = "starting"
    HEALTHY = "healthy"
    IDLE = "idle"
    WAITING = "waiting"
    DRAINING = "draining"
    SUSPECT = "suspect"
    FINISHED = "finished"
    STALLED = "stalled"
    FROZEN = "frozen"
    UNHEALTHY = "unhealthy"
    CRASHED = "crashed"
    UNREACHABLE = "unreachable"


class Flag(StrEnum):
    STRAGGLER = "straggler"
    NONFINITE = "nonfinite"
    PLATEAU = "plateau"
    CHECKPOINT_STALE = "checkpoint_stale"
    FLAPPING = "flapping"
    HELD = "held"


class StateInfo(NamedTuple):
    up: bool
    urgency: int  # The higher, the sooner a listing shows it.
    meaning: str
    moves: frozenset[State]  # Where the same incarnation may go next.


_ANY = frozenset(State)
_NONE: frozenset[State] = frozenset()

TABLE: dict[State, StateInfo] = {
    State.STARTING: StateInfo(True, 3, "Seen, no progress yet, within the start-up timeout", _ANY),
    State.HEALTHY: StateInfo(
        True, 2, "Progress within its deadline; with no source of progress, alive", _ANY
    ),
    State.IDLE: StateInfo(True, 1, "Says that it has nothing to do", _ANY),
    State.WAITING: StateInfo(True, 5, "Stopped only because a peer is behind", _ANY),
    State.DRAINING: StateInfo(True, 4, "Told to stop, still running", _ANY),
    State.SUSPECT: StateInfo(True, 6, "Its agent missed a ping; not confirmed", _ANY),
    State.FINISHED: StateInfo(False, 0, "Ended cleanly", _NONE),
    State.STALLED: StateInfo(False, 8, "Alive, past its deadline", _ANY),
    State.FROZEN: StateInfo(False, 9, "Stopped by the operating system", _ANY),
    State.UNHEALTHY: StateInfo(False, 7, "Says so itself", _ANY),
    State.CRASHED: StateInfo(False, 11, "Died: signal, non-zero exit or uncaught exception", _NONE),
    State.UNREACHABLE: StateInfo(False, 10, "Its agent does not answer", _ANY - {State.SUSPECT}),
}

UP = frozenset(state for state, row in TABLE.items() if row.up)
FAILING = _ANY - UP - {State.FINISHED}
ENDED = frozenset(state for state, row in TABLE.items() if not row.moves)
STUCK = frozenset({State.STALLED, State.FROZEN})
OUT_OF_TOUCH = frozenset({State.SUSPECT, State.UNREACHABLE})


def may_move(previous: State, state: State) -> bool:
    """Whether one incarnation may go from `previous` to `state`."""
    return state is previous or state in TABLE[previous].moves
