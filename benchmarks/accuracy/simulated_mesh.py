"""How the ranks of a simulated job are laid out: which of them meet in which calls, and in what order.

It has no time and no faults, which are in simulated_job.py. A rank's channels follow from how many of its calls it has
completed, so its record need hold no more than that number.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from heartbeat.core.model.waits import Channel
from heartbeat.worker import channels

_LINES = {"broadcast": 48, "recv": 52, "send": 55, "all_reduce": 61, "barrier": 90}  # Of train.py.
_in_words = cache(channels.members)

Group = tuple[str, range]  # The name and the members of a process group, or of one direction of a link.


class Call(NamedTuple):
    group: Group
    operation: str


class Program:
    """One rank's calls in each step. Tensor-parallel neighbours are adjacent, and pipeline stages furthest apart."""

    def __init__(self, rank: int, size: int, tensor: int = 1, stages: int = 1, buffers: bool = False) -> None:
        stage_size = size // stages
        first, stage_start = rank - rank % tensor, rank - rank % stage_size
        shards = range(first, first + tensor)
        replicas = range(stage_start + rank % tensor, stage_start + stage_size, tensor)

        def collective(name: str, members: range, operation: str = "all_reduce") -> list[Call]:
            return [Call((name, members), operation)] if len(members) > 1 else []

        def transfer(source: int, destination: int) -> list[Call]:
            low, high = sorted((source, destination))
            if low < 0 or high >= size:
                return []
            link = f"{source}>{destination}", range(low, high + 1, stage_size)
            return [Call(link, "send" if source == rank else "recv")]

        earlier, later, shard = rank - stage_size, rank + stage_size, collective("tensor", shards)
        broadcast = collective("data", replicas, "broadcast") if buffers else []
        # In each phase, the calls before the rank computes, and those after.
        self.phases = {
            "forward": (broadcast + transfer(earlier, rank), shard + transfer(rank, later)),
            "backward": (
                transfer(later, rank),
                shard + transfer(rank, earlier) + collective("data", replicas),
            ),
        }
        self.calls = [call for before, after in self.phases.values() for call in before + after]
        self.barrier = Call(("world", range(size)), "barrier")  # No sound rank calls it.

    def call(self, number: int) -> Call:
        """Calls are numbered from 0, through all steps."""
        return self.calls[number % len(self.calls)]

    def channels(self, completed: int, unfinished: Sequence[Call], earlier: int = 0) -> tuple[Channel, ...]:
        """After so many calls. `earlier` operations on each channel came before the first of them."""
        steps, in_step = divmod(completed, len(self.calls))
        counts = {self.barrier.group: earlier}
        for number, call in enumerate(self.calls):
            counts[call.group] = counts.get(call.group, earlier) + steps + (number < in_step)
        sides = []
        for (name, members), done in counts.items():
            entered = [call.operation for call in unfinished if call.group == (name, members)]
            oldest = entered[0] if entered else ""
            location = oldest and f"train.py:{_LINES[oldest]}"
            sides.append(Channel(name, _in_words(members), done + len(entered), done, oldest, "", location))
        return tuple(sides)
