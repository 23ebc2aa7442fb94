"""What one look at the ranks of a job has shown."""

from collections.abc import Sequence

from msgspec import Struct

from heartbeat.core.diagnosis import summary
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member

UNDECIDED = "past its own deadline; being compared with its peers"


class Finding(Struct, frozen=True, kw_only=True):
    """With no `state`, nothing is wrong yet, even if some ranks are past their own deadlines."""

    state: State | None = None  # Stalled while all live, and crashed once one has died.
    sentence: str = ""
    culprits: tuple[Member, ...] = ()
    absent: tuple[str, ...] = ()  # Culprits that never joined.
    awaited: tuple[Member, ...] = ()  # Others that the stopped ranks wait for.
    reprieve: str = ""  # Why the stalled count as healthy, and not as waiting.


def accuse(culprits: Sequence[Member], now: float, awaited: Sequence[Member] = ()) -> Finding:
    sentence = summary.failures(culprits, now)
    return Finding(state=State.STALLED, sentence=sentence, culprits=tuple(culprits), awaited=tuple(awaited))


def is_down(rank: Member) -> bool:
    """Whether it is in trouble whatever its peers do."""
    lost = rank.outage is not None and rank.outage.state is State.UNREACHABLE
    return lost or rank.report.state in (State.FROZEN, State.UNHEALTHY)
