"""What a rank that stands still is waiting in: the evidence from which the wait-for graph is built."""

import re

from msgspec import Struct

# A rank's channels are reported only once it has stood still for so long. A running job sends none.
STANDSTILL = 2.0

# `Waits.blocked`; empty if the adapter cannot tell.
PEERS = "peers"  # Its training thread is in a call that waits for other ranks.
DEVICE = "device"  # It waits for its GPU, which may in turn wait for other ranks.
NO = "no"  # It is in code of its own, so operations that it left running are not what holds it.

# `Report.stack_wait` is the name of the call that waits for peers, such as "barrier", or DEVICE, or one of
# these. It is empty if the stacks were not read.
PENDING = "pending"  # They are being read.
NONE = "none"  # They show no call that is known to wait.
MOVING = "moving"  # It went into or out of such a call between two readings.

# Calls in which the two sides of one operation differ. "wait" is on the handle of any operation.
POINT_TO_POINT = frozenset({"send", "recv", "wait"})

_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?:/([1-9][0-9]{0,8}))?)?")


class Channel(Struct, frozen=True, gc=False, omit_defaults=True):
    """One rank's side of a process group, of one direction of a pipeline link, or of the rendezvous.

    All members number the operations alike, from 1. A member that does not list a channel has entered none.
    """

    name: str  # With `members`, it is the same on all members and unique in the job.
    members: str  # Global ranks: "0-3", "3-99995/8", "0,5". Empty: those that list this name.
    entered: int
    completed: int
    operation: str = ""  # The oldest unfinished one, if known: "all_reduce".
    shape: str = ""  # Its data, where all members must agree on that: "4 float32".
    location: str = ""  # The user's line that called it.

    def runs(self) -> list[range]:
        found = filter(None, map(_RUN.fullmatch, self.members.split(",")))
        return [range(int(run[1]), int(run[2] or run[1]) + 1, int(run[3] or 1)) for run in found]


class Waits(Struct, frozen=True, gc=False, omit_defaults=True):
    channels: tuple[Channel, ...] = ()
    blocked: str = ""
    cut: bool = False  # It has more channels than fit. Those with an unfinished operation come first.
    exhausted: bool = False  # Its loader ran out of data, and it has taken no step since.
