"""Event files on disk: finding them, following one, and knowing who writes it."""

import collections
import contextlib
import os
import re
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from heartbeat.agent.sources.process import ProcessSource
from heartbeat.agent.sources.tfevents.messages import LoggedEvent, decode
from heartbeat.agent.sources.tfevents.records import RecordReader
from heartbeat.core.errors import UsageError
from heartbeat.system.logs import log

_BACKLOG_BYTES = 64 * 1024 * 1024
# As torch, TensorFlow 2 and tensorboard name their files. TensorFlow 1 and tensorboardX give no pid.
_WRITER = r"tfevents\.([0-9]{{10}})\.{host}\.([0-9]{{1,9}})\.[0-9]"


class Listed(NamedTuple):
    modified: float
    size: int
    inode: int


def walk(root: Path) -> Iterator[tuple[str, dict[str, Listed]] | None]:
    """Each folder with its event files, the shallow ones first, and None for each entry on the way."""
    folders = collections.deque([str(root)])
    visited = set()  # People link runs into a log folder, and links can form a circle.
    while folders:
        folder, files = folders.popleft(), {}
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            own = os.stat(folder)
            if (own.st_dev, own.st_ino) in visited:
                continue
            visited.add((own.st_dev, own.st_ino))
            for entry in entries:
                yield None
                with contextlib.suppress(OSError):
                    if entry.is_dir():
                        folders.append(entry.path)
                    elif "tfevents" in entry.name and not entry.name.endswith(".profile-empty"):
                        found = entry.stat()
                        if stat.S_ISREG(found.st_mode):
                            files[entry.name] = Listed(found.st_mtime, found.st_size, found.st_ino)
        if files:
            yield folder, files


class EventFile:
    def __init__(self, path: Path, listed: Listed) -> None:
        self.path = path
        self.listed = listed
        self.reader = RecordReader()
        self.writer: ProcessSource | None = None
        self.writer_pid = 0
        self.has_summaries = False
        self.problem = ""

    def events(self) -> Iterator[LoggedEvent | None]:
        """The new events, and None for each piece of work that gave none, so that the caller can rest."""
        try:
            # Opened anew each time: that makes NFS ask its server, and keeps no deleted file alive.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                size = os.fstat(descriptor).st_size
                self.reader.skip_to(size - _BACKLOG_BYTES)
                for payload in self.reader.records(lambda count, at: os.pread(descriptor, count, at), size):
                    event = None if payload is None else decode(payload)
                    if payload is not None and event is None:
                        self._report("skipped a record that is no TensorBoard event")
                    self._report(self.reader.problem)
                    yield event
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            pass  # The next walk will miss it too.
        except OSError as error:
            self._report(f"cannot be read: {error.strerror}")

    def find_writer(self) -> None:
        """The process that the file's name gives, if it is on this host and could have written the file."""
        match = re.search(_WRITER.format(host=re.escape(socket.gethostname())), self.path.name)
        if self.writer or not match:
            return
        made, pid = int(match[1]), int(match[2])
        with contextlib.suppress(psutil.Error, OSError, UsageError):
            process = psutil.Process(pid)
            # Both times are rounded to seconds.
            if process.create_time() <= made + 2 and process.uids().effective == self.path.stat().st_uid:
                self.writer, self.writer_pid = ProcessSource(pid, presume_clean=True), pid

    def writer_lives(self) -> bool:
        return self.writer is not None and self.writer.poll(time.monotonic())[0].ending is None

    def release_writer(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None

    def _report(self, problem: str) -> None:
        if problem and not self.problem:
            self.problem = f"{self.path.name}: {problem}"
            log.warning("%s: %s", self.path, problem)
