"""The two limits on how the state of one incarnation may change."""

from heartbeat.core.model.states import ENDED, State


def may_move(previous, state):
    return state is previous or not (
        previous in ENDED or (previous is State.UNREACHABLE and state is State.SUSPECT)
    )
