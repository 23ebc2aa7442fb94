"""What a worker is doing, and what it waits for.

An agent hears of a worker from several suppliers: the worker's own calls, an adapter, its stacks, the kernel. It
reduces them to one `Stance`, and whoever compares workers reads only that. So the diagnosis needs to know neither
which supplier spoke nor which framework runs.
"""

from collections.abc import Mapping

from msgspec import Struct, field

from heartbeat.core.model.doing import Doing, Standstill
from heartbeat.core.model.waits import Channel


class Sighting(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the agent has read of a worker from outside. The default says that nothing could be read."""

    doing: Doing = Doing.UNKNOWN
    what: str = ""  # The same in words, such as "it is waiting for a lock at cache.py:31".
    call: str = ""  # The one in which it is WAITING, such as "barrier", or DEVICE.
    holders: tuple[str, ...] = ()  # The incarnations of the workers that hold what it waits for.
    polls: bool = False  # It is STILL, and checks something again and again.
    pending: bool = False  # A later look will say more, as when its stacks are about to be read.
    location: str = ""  # The user's own line at which it stands.
    # By thread: the sign of work that it shows, in words.
    work: Mapping[int, str] = field(default_factory=dict)

    # These time a worker whose own counts do not.
    seen_at: float = 0.0
    since: float | None = None  # When it came to a stand. None if it works or rests.
    deadline: float = 0.0  # How long it may stand so. 0 if that is its own business, as a long sleep is.
    patience: float = 0.0  # For a rank: how long it may while its peers wait for it.
    standstill: Standstill = Standstill.LOOP

    cause: str = ""  # What the kernel says that it is blocked on.
    uninterruptible: bool = False  # No signal can end that wait.
    killed: bool = False  # It has had SIGKILL pending for seconds, and does not end.
    blind: str = ""  # Why less than all is seen of it, and how to mend that.
    memory_bytes: int = 0  # Of all its processes.
    open_files: int = 0


class Stance(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """It does not change for as long as the worker stands still. One that has ended keeps its last, as ENDED."""

    doing: Doing = Doing.MOVING
    # The worker's age when it last moved. That is the same for every monitor, and after a restart of its agent.
    # None while it moves, and while it owes no progress.
    since: float | None = None
    overdue: bool = False  # It has stood still beyond its deadline.
    standstill: Standstill = Standstill.LOOP
    sentence: str = ""  # What is seen of it from outside, in words.
    # The workers that hold the lock, pipe or result that it waits for: their incarnations, or keys that they answer to.
    holders: tuple[str, ...] = ()
    awaited: str = ""  # In words, if that is a result.
    certain: bool = False  # It can do no other work until it has every such result, and will not give up.

    # The rest is about ranks in lockstep.
    examined: bool = False  # It has stood still for so long that it is worth finding out who waits for whom.
    pending: bool = False  # Its stacks will soon say more.
    call: str = ""  # The call in which it is blocked: a name, PEERS or DEVICE.
    channels: tuple[Channel, ...] = ()  # Counts of its operations with peers.
    cut: bool = False  # It has more channels than are listed.
    marks: tuple[Channel, ...] = ()  # For want of those, its steps and rare phases as channels.
    exhausted: bool | None = None  # Whether its loader has run out of data. None if no loader is seen.
    polls: bool = False  # It checks something again and again, so it may be waiting for a peer.
    patience: float = 0.0  # How long it may keep its peers waiting, if its counts give it no deadline.
    first_time: bool = False  # It has the start-up timeout only because nothing is learned of its phase yet.
    rare: bool = False  # Most steps do without its phase.
    long: bool = False  # Its supplier says that its phase is long by nature, as saving a checkpoint is.

    @property
    def may_wait(self) -> bool:
        """Whether others may be what holds it: it is blocked in a call, or has left an operation unfinished."""
        return bool(self.call) or any(channel.is_open for channel in self.channels)


MOVING = Stance()
