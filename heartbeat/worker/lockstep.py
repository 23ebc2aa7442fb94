"""A rank's steps and its waits for its peers. `heartbeat.torch` drives this; nothing here needs torch."""

from __future__ import annotations

import os
import sys
from time import monotonic

from heartbeat.worker import family, identity, reporter
from heartbeat.worker.record import layout


class StepMarks:
    """From its making on, only `step` counts this process's steps."""

    def __init__(self) -> None:
        self.reporter = reporter.current()
        self.reporter.attached = True
        self._collectives = -1
        self._collectives_per_step = reporter.Fewest()
        self._compute = self._wait = 0.0
        self._since: float | None = None

    def join(self, rank: int, world_size: int) -> None:
        """The process group knows the rank even where no launcher's variables tell it."""
        record = self.reporter.record
        changes: dict[str, object] = {"rank": rank, "world_size": world_size, "child": False, "pool_of": 0}
        if record.notes["rank"] != rank and not record.notes.get("given"):
            changes["name"] = family.fit(identity.worker_name(os.environ, rank, sys.orig_argv))
        record.note(**changes, lockstep=identity.in_lockstep(os.environ, True))

    def count_collectives(self, begun: int) -> None:
        self.reporter.record.ints[layout.COLLECTIVES] = self._collectives = begun

    def begin_wait(self) -> None:
        """This rank has done its share."""
        self._compute += self._lap()
        self.reporter.record.ints[layout.IN_COLLECTIVE] = 1

    def end_wait(self) -> None:
        self._wait += self._lap()
        # Else the time spent on a late peer would be learned as this rank's own.
        self.reporter.renew_phase()
        self.reporter.record.ints[layout.IN_COLLECTIVE] = 0

    def step(self) -> None:
        record = self.reporter.record
        # Only whole steps are published, so that a reader can divide by their number.
        record.floats[layout.COMPUTE_SECONDS] = self._compute
        record.floats[layout.WAIT_SECONDS] = self._wait
        record.floats[layout.PROGRESS_AT] = monotonic()
        if self._collectives >= 0:
            record.ints[layout.COLLECTIVES_PER_STEP] = self._collectives_per_step.at_step(self._collectives)
        self.reporter.count_step()

    def _lap(self) -> float:
        since, self._since = self._since, monotonic()
        return 0.0 if since is None else self._since - since
