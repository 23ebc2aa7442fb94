"""Ending a tree of processes by force, in the order that loses the least work.

A master such as Celery's or gunicorn's answers SIGTERM by letting its children finish their tasks, while the
same signal to a child ends it in mid-task. So parents are signalled before their children:

1. SIGTERM goes to the command alone. Whenever a parent ends, the children that it leaves get theirs.
2. After five seconds, SIGTERM goes to all that have not had it yet.
3. Five seconds after the last SIGTERM, SIGKILL goes to all that are left.
4. What is still there five seconds later cannot be killed: it is stuck in the kernel, or is another user's.
"""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Collection
from enum import IntEnum, auto

from heartbeat.agent.supervise.process_tree import ProcessTree
from heartbeat.core.parsing.durations import spell

STEP = 5.0
LONGEST = 2 * STEP  # From the first SIGTERM to SIGKILL.


class Stage(IntEnum):
    NOT_BEGUN = auto()
    TERM_PARENTS = auto()
    TERM_ALL = auto()
    KILL = auto()
    UNKILLABLE = auto()


class Termination:
    """Call `look` and then `advance` a few times a second, until `look` finds nobody. Both read /proc.

    `child` gives the pid of the command while this process has not reaped it, and else 0. That pid cannot have
    been reused, so it is signalled even when /proc cannot be read.
    """

    def __init__(
        self,
        tree: ProcessTree,
        announce: Callable[[Stage, str], object],
        *,
        child: Callable[[], int] = lambda: 0,
        spared: Callable[[], Collection[int]] = tuple,
    ) -> None:
        self.stage = Stage.NOT_BEGUN
        self.unseen = False  # The last look failed, so there may be more processes than it found.
        self._tree, self._announce, self._child, self._spared = tree, announce, child, spared
        self._living: set[int] = set()
        self._signalled: set[int] = set()
        self._began = self._last_term = self._killed_at = math.inf

    def look(self) -> set[int]:
        try:
            self._living, self.unseen = self._tree.living(self._spared()), False
        except OSError:  # No descriptor is free.
            self._living, self.unseen = set(), True
        self._living |= {self._child()} - {0}
        return self._living

    def advance(self, now: float, why: str, patience: float = STEP) -> None:
        """`patience` is how long the parents have to end their own children."""
        if self.stage is Stage.NOT_BEGUN:
            self._began = self._last_term = now
            self._enter(Stage.TERM_PARENTS, f"{why}: sending SIGTERM")
            self._send(self._living, signal.SIGCONT)  # A stopped process acts on no signal but SIGKILL.
        if self.stage is Stage.TERM_PARENTS:
            if now < self._began + patience:
                self._terminate({self._child()} if self._child() else self._tree.topmost(), now)
                return
            self.stage = Stage.TERM_ALL
            if self._living - self._signalled:
                self._enter(Stage.TERM_ALL, f"still running after {self._age(now)}: sending SIGTERM to all")
                self._terminate(self._living, now)
        if self.stage is Stage.TERM_ALL and now >= self._last_term + STEP:
            self._killed_at = now
            self._enter(Stage.KILL, f"still running after {self._age(now)}: sending SIGKILL")
        if self.stage >= Stage.KILL:
            self._send(self._living, signal.SIGKILL)  # Every time, for children that were forked meanwhile.
        if self.stage is Stage.KILL and now >= self._killed_at + STEP and self._living:
            self._enter(Stage.UNKILLABLE, self.survivors())

    def survivors(self) -> str:
        return f"SIGKILL has not ended {self._tree.describe(self._living)}"

    def _enter(self, stage: Stage, text: str) -> None:
        self.stage = stage
        self._announce(stage, text)

    def _age(self, now: float) -> str:
        return spell(round(now - self._began))

    def _terminate(self, pids: set[int], now: float) -> None:
        if fresh := (pids & self._living) - self._signalled:
            self._signalled |= fresh
            self._last_term = now
            self._send(fresh, signal.SIGTERM)

    def _send(self, pids: set[int], number: int) -> None:
        if (child := self._child()) in pids:
            with contextlib.suppress(OSError):
                os.kill(child, number)
        self._tree.send(pids - {child}, number)
