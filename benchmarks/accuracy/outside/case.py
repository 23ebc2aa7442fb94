"""A program for which Heartbeat has no adapter: what is started, and what a right report says."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.case import Command

PROGRAMS = Path(__file__).resolve().with_name("programs")


class Beside(NamedTuple):
    """A command that is started first, and not watched."""

    command: Command
    port: int = 0  # Nothing more is started until this port listens.


@dataclass(frozen=True, kw_only=True)
class Program:
    """The commands run in an empty folder, with a network and process ids of their own.

    As its fault strikes, the program writes the pid of the process at fault to the file `mark`. A healthy one
    writes any pid there as its quiet part begins. Either must then run on for 200 s.
    """

    name: str
    family: str  # Its row in the table of results.
    source: str  # Where the pattern comes from.
    command: Command
    beside: tuple[Beside, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    faulty: bool
    lines: frozenset[str] = frozenset()  # The report must show one of these, such as `loops.py:21`.
    says: str = ""  # A regex that the report must match. `{pid}` in it is the process at fault.
    computes: bool = False  # It fills a core after its mark, so the trial lowers its priority then.
    fresh: bool = False  # Written after the code was done, and scored in a table of its own.


def marked_lines(file: str, function: str) -> frozenset[str]:
    """The lines of a program that end in `# here: FUNCTION`, or in a list of functions that has it."""
    lines = enumerate((PROGRAMS / file).read_text().splitlines(), 1)
    marker = re.compile(rf"here: (\w+, )*{function}(, \w+)*$")
    return frozenset(f"{file}:{number}" for number, line in lines if marker.search(line))
