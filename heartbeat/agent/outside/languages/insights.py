"""Chooses a follower for each process, by its program, and asks it for an insight at each look."""

import os
import struct
from collections.abc import Collection, Sequence

from heartbeat.agent.outside.followed import FollowedProcess
from heartbeat.agent.outside.kernel import procfs
from heartbeat.agent.outside.languages.executables import Executable
from heartbeat.agent.outside.languages.goroutines import Goroutines
from heartbeat.agent.outside.languages.scripts import SHELLS, FollowedScript, command_awaiting_input

_STARTS_WITHIN = 1.0  # Most processes that a script starts have ended by this age, and are not worth reading.
_LEAST_THREADS_OF_GO = 3
_READ_SECONDS = 2.0

_Follower = Goroutines | FollowedScript


class Insights:
    def __init__(self) -> None:
        # With the program for which each was chosen, since a process may go on to run another.
        self._followers: dict[FollowedProcess, tuple[str, _Follower | None]] = {}

    def read(self, family: Sequence[FollowedProcess], now: float) -> None:
        """Give each living process of one worker its insight. Their waits have just been read."""
        for one in family:
            if one.stat.state == "D" or any(thread.uninterruptible for thread in one.threads.values()):
                continue  # Reading its memory could hang, and it may be in that state only for a moment.
            one.insight = None
            if not one.traceable or now - one.born_at < _STARTS_WITHIN or one.pid not in one.threads:
                continue
            if one not in self._followers or self._followers[one][0] != one.program:
                self._followers[one] = one.program, _follower_for(one)
            if follower := self._followers[one][1]:
                one.insight = follower.insight(family, now)
            elif one.threads[one.pid].settled and one.stat.threads == 1:
                one.insight = command_awaiting_input(one, family)

    def keep(self, present: Collection[FollowedProcess]) -> None:
        self._followers = {one: known for one, known in self._followers.items() if one in present}


def _follower_for(process: FollowedProcess) -> _Follower | None:
    is_shell = os.path.basename(process.program) in SHELLS

    def make() -> _Follower | None:
        try:
            return (FollowedScript if is_shell else Goroutines)(process, Executable(process.pid))
        except (LookupError, ValueError, struct.error):
            return None

    may_be_go = process.stat.threads >= _LEAST_THREADS_OF_GO
    return procfs.within(_READ_SECONDS, make) if is_shell or may_be_go else None
