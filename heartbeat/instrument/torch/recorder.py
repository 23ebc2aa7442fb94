"""Reads torch's flight recorder, which lists each collective as it is enqueued, also those that C++ starts.

NCCL has a recorder of its own, and the other backends share one. The status, two counts for each group, takes
about 10 µs. The entries take tens of milliseconds with the GIL held, so they are read only at a standstill.
"""

from __future__ import annotations

import json
import math
import pickle
from typing import Any, NamedTuple

from torch._C import _distributed_c10d as c10d

from heartbeat.instrument.torch.source_line import first_line

# Where every member must pass the same number and type of elements.
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce")
_FUNCTIONS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}


class Counts(NamedTuple):
    enqueued: int
    completed: int


class Unfinished(NamedTuple):
    """The oldest collective of a group that has not finished."""

    behind: int  # How many collectives have been entered from it on, itself included.
    operation: str
    shape: str
    location: str


class Backlog(NamedTuple):
    collective: Unfinished | None
    transfers: list[tuple[int, int, str]]  # Source, destination and line of each, the oldest first.


class FlightRecorder:
    def __init__(self, backend: str) -> None:
        self._on_device = backend != "gloo"
        function = _FUNCTIONS.get(backend, "")
        self._dump, self._dump_json = getattr(c10d, function, None), getattr(c10d, f"{function}_json", None)
        self._text, self._counts = b"", dict[int, Counts]()
        self._ids: dict[str, int] = {}  # The recorder's own number for each group's name.
        self._looked_up: set[int] = set()

    def status_text(self) -> bytes:
        return bytes(self._dump_json(False, False)) if self._dump_json else b""

    def status(self) -> dict[int, Counts]:
        """By the recorder's number for the group. Empty where the recorder is missing or turned off."""
        text = self.status_text()
        if text != self._text:
            self._text, self._counts = text, parse_status(text)
        return self._counts

    def id_of(self, name: str, backend: Any) -> int | None:
        if self._on_device:
            return getattr(backend, "uid", None)
        # gloo tells its number only in the entries, so they are read once when a group is first used.
        if self._dump_json and self._counts.keys() - self._looked_up:
            self._looked_up.update(self._counts)
            for entry in json.loads(self._dump_json(True, False)).get("entries", ()):
                self._ids[entry["process_group"][0]] = entry["pg_id"]
        return self._ids.get(name)

    def backlogs(self) -> dict[int, Backlog]:
        """What is unfinished in each group that has entries."""
        groups: dict[int, list[dict[str, Any]]] = {}
        # Only the pickled form has the stacks. This process has just written it.
        for entry in pickle.loads(self._dump(True, True, False)).get("entries", ()) if self._dump else ():
            groups.setdefault(entry["pg_id"], []).append(entry)
        return {number: backlog(entries, self._on_device) for number, entries in groups.items()}


def parse_status(text: bytes) -> dict[int, Counts]:
    groups = (json.loads(text).get("pg_status") or {}) if text else {}
    return {
        int(number): Counts(
            int(counts["last_enqueued_collective"]), max(int(counts["last_completed_collective"]), 0)
        )
        for number, counts in groups.items()
    }


def backlog(entries: list[dict[str, Any]], on_device: bool) -> Backlog:
    """gloo retires its entries in any order. A device works in order, and never retires the parts of a batch."""
    done = [entry["retired"] or entry["state"] == "completed" for entry in entries]
    if on_device:
        first = len(done) - done[::-1].index(True) if any(done) else 0
    else:
        first = len(done) if all(done) else done.index(False)
    collectives = [entry for entry in entries[first:] if not entry.get("is_p2p")]
    transfers = [(*ends, _line(entry)) for entry in entries[first:] if (ends := _ends(entry))]
    if not collectives:
        return Backlog(None, transfers)
    oldest, numbers = collectives[0], {entry["collective_seq_id"] for entry in collectives}
    operation = _operation(oldest)
    shape = _shape(oldest) if operation in _SAME_SHAPE else ""
    return Backlog(Unfinished(len(numbers), operation, shape, _line(oldest)), transfers)


def _operation(entry: dict[str, Any]) -> str:
    name = str(entry["profiling_name"]).partition(":")[2].strip("_").removesuffix("_base")
    return "barrier" if name.endswith("barrier") else name  # NCCL's is `all_reduce_barrier`.


def _ends(entry: dict[str, Any]) -> tuple[int, int] | None:
    """NCCL calls them `nccl:send 0->1` and `nccl:recv 1<-0`."""
    ranks = str(entry["profiling_name"]).rpartition(" ")[2]
    for arrow, order in (("->", 1), ("<-", -1)):
        if arrow in ranks:
            source, destination = map(int, ranks.split(arrow)[::order])
            return source, destination
    return None


def _shape(entry: dict[str, Any]) -> str:
    sizes, types = entry.get("input_sizes"), entry.get("input_dtypes")
    return f"{sum(map(math.prod, sizes))} {types[0].lower()}" if sizes and types else ""


def _line(entry: dict[str, Any]) -> str:
    return first_line((frame["filename"], frame["line"]) for frame in entry.get("frames", ()))
