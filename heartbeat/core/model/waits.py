"""Channels: the counts from which the graph learns whom a rank waits for."""

import re

from msgspec import Struct

# What a rank can be blocked in, where the call itself has no name. Any other text is the name of a call to peers.
PEERS = "peers"  # Some call that waits for other ranks.
DEVICE = "device"  # Its GPU, which may in turn wait for other ranks.
EXIT = "exit"  # Its program has ended, and it stays until its peers end too.

# Calls in which the two sides of one operation differ. "wait" is on the handle of any operation.
POINT_TO_POINT = frozenset({"send", "recv", "wait"})

# For `Channel.operation`: one that moves data, and that native code has started under a name that nobody has seen.
UNNAMED = "a collective"
# For `Channel.completed`: its supplier sees operations begin, and not end. `operation` is then the last one entered.
UNKNOWN = -1

STEPS = "steps"  # The channel in which a rank without counts of its operations says how far it has come.

_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?:/([1-9][0-9]{0,8}))?)?")


class Channel(Struct, frozen=True, gc=False, omit_defaults=True):
    """One rank's side of a process group, of one direction of a pipeline link, of the rendezvous, or of the loop.

    All members number the operations alike, from 1. A member that does not list a channel has entered none.
    """

    name: str  # With `members`, it is the same on all members and unique in the job.
    members: str  # Global ranks: "0-3", "3-99995/8", "0,5". Empty: those that list this name.
    entered: int
    completed: int
    operation: str = ""  # The oldest unfinished one, if known: "all_reduce".
    shape: str = ""  # What all members must agree on, such as its data: "4 float32".
    location: str = ""  # The user's line that called it.
    place: int = 0  # How far into the operation it is, where that is counted, as within a step. -1: unknown.

    @property
    def is_open(self) -> bool:
        return 0 <= self.completed < self.entered

    def runs(self) -> list[range]:
        found = filter(None, map(_RUN.fullmatch, self.members.split(",")))
        return [range(int(run[1]), int(run[2] or run[1]) + 1, int(run[3] or 1)) for run in found]


class Waits(Struct, frozen=True, gc=False, omit_defaults=True):
    """What an adapter says of its rank's operations with peers."""

    channels: tuple[Channel, ...] = ()
    blocked: str = ""  # PEERS or DEVICE, if the adapter knows that its training thread waits for that.
    cut: bool = False  # It has more channels than fit. Those with an unfinished operation come first.
    exhausted: bool = False  # Its loader ran out of data, and it has taken no step since.
