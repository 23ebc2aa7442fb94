"""The workers that report through the library: one for each record in a folder."""

import asyncio
import contextlib
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from heartbeat.agent import folders
from heartbeat.agent.sources.base import Setup, Source
from heartbeat.agent.sources.record.owner import STATUS_WAIT, RecordOwner
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import WORKERS_PER_AGENT
from heartbeat.core.model.observation import Observation
from heartbeat.system.logs import Repeats
from heartbeat.system.resources import open_file_limit
from heartbeat.worker.record import folder as records
from heartbeat.worker.record import layout

_OPENED_AT_ONCE = 64
_REAPED_KEPT = 1024


class RecordSource(Source):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._clock = layout.clock_id()
        self._writers: dict[str, RecordOwner] = {}  # By the file's name.
        self._ignored: set[str] = set()
        self._reaped: dict[int, int] = {}
        self._repeats = Repeats()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake: Callable[[], None] = lambda: None

    @classmethod
    def create(cls, value: Path | None, setup: Setup) -> Source:
        if value is not None:
            folders.claim(value)
        if (folder := value or setup.private_folder) is None:
            raise UsageError("there is no folder for records, so beats will not be seen")
        return cls(folder)

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._loop = asyncio.get_running_loop()

    def note_exit(self, pid: int, returncode: int) -> None:
        """Take the status of a process that the caller has reaped. Any thread may call this."""
        self._reaped[pid] = returncode
        if len(self._reaped) > _REAPED_KEPT:
            self._reaped = dict(list(self._reaped.items())[_REAPED_KEPT // 2 :])
        self._wake()

    def poll(self, now: float) -> Sequence[Observation]:
        self._discover()
        seen = []
        for writer in self._writers.values():
            seen.append(observation := writer.observe(now, self._reaped))
            if writer.gone_at == now and observation.ending is None and self._loop:
                self._loop.call_later(1.1 * STATUS_WAIT, self._wake)
        self._find_parents()
        # Of two with one name, the later is the restart, or gets the suffix.
        return sorted(seen, key=lambda observation: observation.started_at)

    def forget(self, incarnation: str) -> None:
        if writer := self._writers.pop(incarnation + layout.SUFFIX, None):
            self._release(writer)
            self._discard(writer.path)

    def request_stop(self, incarnation: str) -> None:
        if writer := self._writers.get(incarnation + layout.SUFFIX):
            try:
                writer.file.ask_to_stop()
            except OSError as error:
                self._repeats.warn(
                    "stop", f"cannot write the request to stop into {writer.path}: {error.strerror}"
                )

    def close(self) -> None:
        while self._writers:
            self._release(self._writers.popitem()[1])

    def _discover(self) -> None:
        try:
            names = {name for name in os.listdir(self._folder) if name.endswith(layout.SUFFIX)}
        except FileNotFoundError:
            return
        except OSError as error:
            self._repeats.warn("list", f"cannot look for new workers in {self._folder}: {error.strerror}")
            return
        self._ignored &= names
        for count, name in enumerate(names - self._writers.keys() - self._ignored):
            if len(self._writers) >= (most := _most_records()) and most < WORKERS_PER_AGENT:
                limit = f"the limit of {open_file_limit()} open files allows {most} workers"
                self._repeats.warn("files", f"{limit}, and the rest are not watched; raise it (ulimit -Hn)")
                return
            if len(self._writers) >= WORKERS_PER_AGENT:
                self._repeats.warn("full", f"more than {WORKERS_PER_AGENT} workers; the rest are not watched")
                return
            try:
                self._adopt(self._folder / name)
            except FileNotFoundError:
                continue
            except OSError as error:
                self._repeats.warn("open", f"cannot read the record {self._folder / name}: {error.strerror}")
                continue
            if count >= _OPENED_AT_ONCE:
                self._wake()
                return

    def _adopt(self, path: Path) -> None:
        if not stat.S_ISREG(path.lstat().st_mode) or not path.name.isprintable():
            self._ignored.add(path.name)
            return
        with contextlib.ExitStack() as unless_kept:
            descriptor = records.open_record(str(path))
            unless_kept.callback(os.close, descriptor)
            if records.writer_of(descriptor) is None and records.quiet_for(descriptor) > records.KEPT_SECONDS:
                self._discard(path)  # Too long ago to alarm anyone now.
                return
            writer = self._writers[path.name] = RecordOwner(path, descriptor, self._clock)
            unless_kept.pop_all()
        self._reaped.pop(writer.pid, None)  # That was an earlier process with this number.
        if self._loop and writer.pidfd is not None:
            self._loop.add_reader(writer.pidfd, self._on_death, self._loop, writer.pidfd)

    def _find_parents(self) -> None:
        files = [
            (writer.file, writer.file.notes) for writer in self._writers.values() if writer.gone_at is None
        ]
        if orphans := [
            (file, notes) for file, notes in files if notes and notes.pool_of and not file.adopted
        ]:
            reporting = {notes.pid for _, notes in files if notes}
            for file, notes in orphans:
                if notes.pool_of in reporting:
                    file.adopt()

    def _on_death(self, loop: asyncio.AbstractEventLoop, pidfd: int) -> None:
        loop.remove_reader(pidfd)
        self._wake()

    def _release(self, writer: RecordOwner) -> None:
        if self._loop and writer.pidfd is not None and not self._loop.is_closed():
            self._loop.remove_reader(writer.pidfd)
        writer.close()

    def _discard(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            self._ignored.add(path.name)


def _most_records() -> int:
    """Each takes two descriptors. Some must stay free for pings, the page, the history and stacks."""
    limit = open_file_limit()
    return max((limit - min(48 + limit // 4, 512)) // 2, 1)
