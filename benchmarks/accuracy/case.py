"""One run of `make accuracy`: what is started, and what a right report says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

Command = tuple[str, ...]

TOOLS = Path(__file__).resolve().parents[2] / ".tools/accuracy"
# Every trial needs this, since Lightning imports mpi4py wherever that is installed.
MPI_ENV = {"MPI4PY_LIBMPI": str(TOOLS / "lib/libmpi.so.12"), "UCX_TLS": "self,sm"}


@dataclass(frozen=True, kw_only=True)
class Case:
    """The commands run in an empty folder, with a network and process ids of their own.

    A faulty job writes `fault.json` there as its fault strikes: `time`, on the monotonic clock, and `line`,
    such as `train.py:44`. A healthy job is watched until it ends, which it must do with exit code 0.
    """

    name: str
    family: str  # Its row in the table of results.
    commands: tuple[Command, ...]  # Each runs under its own `heartbeat run --auto`; several get a monitor.
    env: Mapping[str, str] = field(default_factory=dict)
    # It gets the folder, and gives more variables.
    prepare: Callable[[Path], Mapping[str, str]] | None = None
    beside: tuple[Command, ...] = ()  # Started first, and not watched.
    options: Command = ()  # More options for `heartbeat run`.
    group: str = "job"  # Empty for the one that the workers arrive at themselves.
    fault: str = ""  # The kind of fault. Empty for a healthy job.
    culprit: str = ""  # The worker to be named. Empty for those whose `pid` and `pids` are in `fault.json`.
    flag: str = ""  # The flag that names it, if the fault leaves the group running.
    has_line: bool = False  # Whether the fault leaves the worker at a line that can be shown.
    leaves: str = ""  # A file that a healthy job has written by its end.
    patience: float = 45.0  # Seconds from the fault, after which it counts as missed.
