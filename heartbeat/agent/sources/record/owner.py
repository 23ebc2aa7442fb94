"""The process behind one record: whether it lives, runs, and how it ended."""

import math
import os
import signal
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from heartbeat.agent import process_state
from heartbeat.agent.process_state import is_stopped
from heartbeat.agent.sources.record.reader import Damaged, RecordFile, Timeout
from heartbeat.core.limits import NAME_LENGTH, REASON_LENGTH
from heartbeat.core.model.observation import Ending, Observation
from heartbeat.core.parsing.durations import spell
from heartbeat.core.privacy import Ours
from heartbeat.core.progress.endings import EXEC
from heartbeat.core.text import printable
from heartbeat.system.files import is_ready
from heartbeat.worker.record import folder

# How long a death waits for its exit status. The lock goes a moment before the process does, and `run` tells
# what it has reaped from another thread.
STATUS_WAIT = 0.05
PARENT_WAIT = 0.3  # For a child, whose parent may pass its status on.
_EXIT_WAIT = 5.0
_SLOW_EXIT = 5.0


def incarnation_of(file_name: str) -> str:
    return file_name.partition(".")[0] or file_name


class RecordOwner:
    """Its pid is the lock holder's, which the kernel gives in our namespace and no record can forge."""

    def __init__(self, path: Path, descriptor: int, own_clock: str) -> None:
        self.path, self.descriptor = path, descriptor
        self.file = RecordFile(descriptor, incarnation_of(path.name), own_clock)
        self.pid = folder.writer_of(descriptor) or 0
        # It becomes ready when the process has ended.
        self.pidfd = process_state.open_pidfd(self.pid) if self.pid else None
        if self.pid and folder.writer_of(descriptor) != self.pid:
            self._drop_pid()  # It died in between, and the number may be another's by now.
        self.gone_at: float | None = None
        self._last: Observation | None = None
        self._damage = ""
        self._lock_tells = True
        self._seen_alive = False
        self._moved_at: float | None = None
        # The task that had been silent for longest, and when, at the last two looks that found one. We may hear of a
        # timeout one look late, and by then the signal can have ended the task that caused it.
        self._tasks: deque[tuple[str, float]] = deque(maxlen=2)

    @property
    def may_be_child(self) -> bool:
        return self.file.notes is None or self.file.notes.child or self.file.adopted

    def observe(self, now: float, reaped: Mapping[int, int], timeouts: Mapping[int, Timeout]) -> Observation:
        """`reaped` and `timeouts` are what parents say of their children, by pid."""
        last = self._last
        if last is not None and last.ending:
            return last
        # Life first and the record second, so that a dead worker's last words are read.
        lives = self.gone_at is None and self._lives()
        seen = self._read(now)
        if self.gone_at is None and self.file.moved and (lives or self._may_live_elsewhere(now)):
            seen = replace(seen, blind="its record was removed, and its new one has not been found")
        elif self.gone_at is None and not lives:
            self.gone_at = now
        self._seen_alive |= self.gone_at is None
        timeout = timeouts.get(self.file.notes.pid) if self.file.notes else None
        if timeout and (timeout.at < seen.started_at or timeout.group != seen.group):
            timeout = None
        tasks = [activity for activity in seen.activities if activity.unit]
        if tasks and not (timeout and self._tasks):
            self._tasks.append((min(tasks, key=lambda activity: activity.progress_at).unit, now))
        if self.gone_at is not None:
            ending = self._ending(seen, self.gone_at, now, reaped)
            if ending and not ending.clean and self.file.notes and self.file.notes.lost_peer:
                ending = replace(ending, lost_peer=True)
            if ending and timeout:
                ending = self._timed_out(ending, timeout)
            seen = replace(seen, stopped=False, ending=ending, raised="", lost_peer=False)
        elif self.pid:
            moved = last is not None and seen.progress_at != last.progress_at
            if (stopped := not moved and is_stopped(self.pid)) != seen.stopped:
                seen = replace(seen, stopped=stopped)
        if self.gone_at is None and self.file.notes and now - (self.file.left_at or now) > _SLOW_EXIT:
            # Exit handlers may upload logs for minutes, which is no stall. But if an exception has ended the
            # main thread, it has failed, however long they or other threads keep the process alive.
            error, place = self.file.notes.error, self.file.notes.error_at
            failure = error and f"its main thread died of {error}" + (place and f" at {place}")
            seen = replace(seen, stopping=True, failure=failure or seen.failure)
        self._last = seen
        return seen

    def follow(self, path: Path, descriptor: int) -> None:
        """The record was removed, and this is the copy in which its writer goes on."""
        os.close(self.descriptor)
        self.path, self.descriptor = path, descriptor
        self.file.follow(descriptor)
        self._lock_tells, self._moved_at = True, None

    def close(self) -> None:
        self._drop_pid()
        os.close(self.descriptor)

    def _drop_pid(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
        self.pid, self.pidfd = 0, None

    def _read(self, now: float) -> Observation:
        try:
            unchanged = not self.file.load() and now < self.file.holds_until
            if unchanged and self._last is not None and not self._damage:
                self.file.unchanged_at(now)
                return self._last
            seen, self._damage = self.file.observe(now, self.pid), ""
        except (Damaged, OSError) as error:
            self._damage = printable(f"its record {self.path} is damaged: {error}", REASON_LENGTH)
            name = printable(incarnation_of(self.path.name), NAME_LENGTH)
            known = self._last or Observation(incarnation=name, name=name, started_at=now, pid=self.pid)
            return replace(known, failure=self._damage, blind=self._damage, activities=())
        return seen

    def _lives(self) -> bool:
        if self._lock_tells and folder.writer_of(self.descriptor) is not None:
            return True
        if self.pidfd is None or is_ready(self.pidfd):
            return False
        # A job that reads every file, or closes every descriptor, drops the lock and goes on reporting.
        if self._lock_tells and self.path.name.encode() in self._mappings():
            self._lock_tells = False
        return not self._lock_tells

    def _may_live_elsewhere(self, now: float) -> bool:
        self._moved_at = self._moved_at or now
        if self.pidfd is not None:
            return not is_ready(self.pidfd)
        return self._seen_alive and now - self._moved_at < folder.KEPT_SECONDS

    def _mappings(self) -> bytes:
        try:
            return Path(f"/proc/{self.pid}/maps").read_bytes()
        except OSError:
            return b""

    def _timed_out(self, ending: Ending, timeout: Timeout) -> Ending:
        """The signal may have taken it out of its task before it died."""
        before = [task for task in self._tasks if task[1] <= timeout.at] or self._tasks
        name, seen_at = before[-1] if before else ("", -math.inf)
        where = f" in {name}" if seen_at > timeout.at - timeout.seconds else ""
        detail = Ours(f"ended by {timeout.framework}'s timeout of {spell(timeout.seconds)}{where}")
        return Ending(ending.at, False, detail)

    def _ending(
        self, seen: Observation, gone_at: float, now: float, reaped: Mapping[int, int]
    ) -> Ending | None:
        """None while it is worth waiting for the exit status."""
        file, notes = self.file, self.file.notes
        if self.pidfd is not None and not is_ready(self.pidfd):
            if self._mappings():
                return Ending(gone_at, True, Ours(EXEC))
            if now - gone_at < _EXIT_WAIT:
                return None
        code = process_state.returncode_of(self.pid, self.pidfd) if self.pid else None
        if code is None:
            code = reaped.get(self.pid or (notes.pid if notes else 0), file.exit_code)
        if code is None and now - gone_at < (PARENT_WAIT if notes and notes.child else STATUS_WAIT):
            return None

        # Which rank failed first matters, and a death that nobody saw came after the last sign of life.
        at = file.left_at or (gone_at if self._seen_alive else seen.progress_at or seen.started_at)
        if notes and (notes.ends_normally or code in notes.normal_exits):
            return Ending(at, True, Ours("ended as its pool does"))
        if notes and notes.may_be_ended and not notes.error:
            how = "ended" if code is None else process_state.ending_of(code, at).detail
            if notes.will_restart:
                return Ending(at, True, Ours(f"{how}; its framework restarts it unless that was meant"))
            is_spare = notes.child and all(activity.idle for activity in seen.activities)
            if code is None or code >= 0 or code == -signal.SIGTERM or file.left_at or is_spare:
                return Ending(at, True, Ours(f"{how}, as its framework may have asked"))
        if notes and notes.error and (code != 0 or notes.fatal):
            interrupted = notes.error == "KeyboardInterrupt"
            return Ending(
                at,
                False,
                notes.error,
                signal=signal.SIGINT * interrupted,
                raised=True,
                location=notes.error_at,
            )
        if code is not None:
            return process_state.ending_of(code, at)
        if file.left_at:
            return Ending(at, True, Ours("exited"))
        detail = self._damage or Ours("died without a word: killed by a signal, or os._exit")
        return Ending(at, False, detail, unknown=True)
