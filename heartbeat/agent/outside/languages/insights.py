"""Chooses a follower for each process, by its program, and asks it for an insight at each look."""

import os
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages.executables import Executable
from heartbeat.agent.outside.languages.goroutines import Goroutines
from heartbeat.agent.outside.languages.scripts import SHELLS, FollowedScript, command_awaiting_input

_STARTS_WITHIN = 1.0  # Most processes that a script starts have ended by this age, and are not worth reading.
_LEAST_THREADS_OF_GO = 3
_READ_SECONDS = 2.0

_Follower = Goroutines | FollowedScript


class _Choice(NamedTuple):
    program: str  # For which it was made, since a process may go on to run another.
    found: list[_Follower | None]  # Empty while the reading goes on.
    made_at: float


class Insights:
    def __init__(self) -> None:
        self._choices: dict[FollowedProcess, _Choice] = {}

    def read(self, family: Sequence[FollowedProcess], now: float) -> None:
        """Give each living process of one worker its insight. Their waits have just been read."""
        for one in family:
            if one.stat.state == "D" or any(thread.uninterruptible for thread in one.threads.values()):
                continue  # Reading its memory could hang, and it may be in that state only for a moment.
            one.insight = None
            if not one.traceable or now - one.born_at < _STARTS_WITHIN or one.pid not in one.threads:
                continue
            if follower := self._follower(one, now):
                one.insight = follower.insight(family, now)
            elif one.threads[one.pid].settled and one.stat.threads == 1:
                one.insight = command_awaiting_input(one, family)

    def keep(self, present: Collection[FollowedProcess]) -> None:
        self._choices = {one: choice for one, choice in self._choices.items() if one in present}

    def _follower(self, process: FollowedProcess, now: float) -> _Follower | None:
        """A reading may find none only because the program is slow to start. So it is repeated, ever more rarely."""
        choice = self._choices.get(process)
        if (
            choice is None
            or choice.program != process.program
            or (choice.found == [None] and now - choice.made_at > choice.made_at - process.first_seen)
        ):
            choice = self._choices[process] = _Choice(process.program, _find_follower(process), now)
        return next(iter(choice.found), None)


def _find_follower(process: FollowedProcess) -> list[_Follower | None]:
    is_shell = os.path.basename(process.program) in SHELLS

    def make() -> _Follower | None:
        try:
            return (FollowedScript if is_shell else Goroutines)(process, Executable(process.pid))
        except (OSError, LookupError, ValueError, struct.error):
            return None

    may_be_go = process.stat.threads >= _LEAST_THREADS_OF_GO
    return procfs.sooner_or_later(_READ_SECONDS, make) if is_shell or may_be_go else [None]
