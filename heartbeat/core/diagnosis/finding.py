"""What one look at the ranks of a job has shown, and the facts about one rank that go into it."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from heartbeat.core.diagnosis import summary
from heartbeat.core.model.states import State
from heartbeat.core.model.verdict import Member
from heartbeat.core.model.waits import DEVICE, MOVING, NONE, PEERS, PENDING

UNDECIDED = "past its own deadline; being compared with its peers"
MOST_AWAITED = 8

_LOST_PEER = re.compile(
    r"connection ?(reset|closed|aborted|refused)|broken ?pipe|by peer|remote process exited|socket ?timeout"
    r"|Dist(Backend|Network|Store)Error|gloo[/:]|timed out waiting|collective operation timeout|EOFError",
    re.IGNORECASE,
)


class Finding(Struct, frozen=True, kw_only=True):
    """With no `state`, nothing is wrong yet, even if some ranks are past their own deadlines."""

    state: State | None = None  # Stalled while all live, and crashed once one has died.
    sentence: str = ""
    culprits: tuple[Member, ...] = ()
    absent: tuple[str, ...] = ()  # Culprits that never joined.
    awaited: tuple[Member, ...] = ()  # Others that the stopped ranks wait for.
    unseen: tuple[str, ...] = ()  # Ranks out of view that they may wait for.
    edges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Whom a rank waits for directly.
    reprieve: str = ""  # Why the stalled count as healthy, and not as waiting.
    deadlock: bool = False  # The ranks' own counts prove that they wait for each other.


def accuse(culprits: Sequence[Member], now: float, awaited: Sequence[Member] = ()) -> Finding:
    sentence = summary.failures(culprits, now)
    return Finding(state=State.STALLED, sentence=sentence, culprits=tuple(culprits), awaited=tuple(awaited))


def is_down(rank: Member) -> bool:
    """Whether it is in trouble whatever its peers do."""
    lost = rank.outage is not None and rank.outage.state is State.UNREACHABLE
    return lost or rank.report.state in (State.FROZEN, State.UNHEALTHY)


def lost_a_peer(rank: Member) -> bool:
    return rank.report.raised and _LOST_PEER.search(rank.report.reason) is not None


def waits_for_peers(rank: Member) -> bool:
    """Whether it was seen in a call that waits for peers. The stacks are newer than what the rank says."""
    stack, waits = rank.report.stack_wait, rank.report.waits
    if stack in ("", PENDING):
        return waits is not None and waits.blocked == PEERS
    return stack not in (NONE, MOVING, DEVICE)


def is_blocked(rank: Member) -> bool:
    """The same, or in a call that waits for its device, which may itself wait for peers."""
    waits = rank.report.waits
    return waits_for_peers(rank) or DEVICE in (rank.report.stack_wait, waits and waits.blocked)


def is_waiting(rank: Member) -> bool:
    """The same, or it has an operation unfinished."""
    waits = rank.report.waits
    unfinished = (
        any(c.completed < c.entered for c in waits.channels) if waits else rank.report.position.in_collective
    )
    return unfinished or is_blocked(rank)
