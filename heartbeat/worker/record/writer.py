"""The writing end of a record."""

from __future__ import annotations

import _thread
import fcntl
import mmap
import os
import sys
import time

from heartbeat.worker.record import folder, layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RETRY_SECONDS = 5.0
_MOST_COMPLAINTS = 8
_complaints: set[str] = set()


def complain(message: str) -> None:
    """Say it once. Not through `warnings`, which may raise, nor `logging`, which may be unloadable."""
    if message not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(message)
        try:
            sys.stderr.write(f"heartbeat: {message}\n")
        except Exception:
            return


class Record:
    """Begins in private memory and moves into a file once one can be made, so that writing never fails."""

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {}
        self.lock = _thread.RLock()  # For the notes. Reentrant, since a signal handler may report too.
        self.retry_at = 0.0
        self.mapping: mmap.mmap | None = None
        self._generation = 0
        self._section = b""
        self._attributes: dict[str, tuple[int, bytes]] = {}  # By name: where its cell is, and how it begins.
        self._use_private_memory()
        self.ints[layout.MAGIC] = layout.MAGIC_VALUE
        self.ints[layout.VERSION] = layout.VERSION_VALUE
        self.ints[layout.STEP] = layout.NO_STEP
        for word in (layout.MARKS_PER_STEP, layout.COLLECTIVES, layout.COLLECTIVES_PER_STEP):
            self.ints[word] = -1
        self.floats[layout.STARTED_AT] = time.monotonic()

    def note(self, **changes: object) -> None:
        with self.lock:
            self.notes.update(changes)
            if self.mapping is not None:
                self._write_notes()

    def set_attribute(self, name: str, value: str) -> None:
        """An empty value removes the attribute."""
        place = self._attributes.get(name) or self._add_attribute(name)
        if place:
            start, label = place
            room = layout.ATTRIBUTE_CELL - layout.CELL_HEAD - len(label)
            self.put(start, layout.seal(label + layout.clip(value, room).encode()))
            self.ints[layout.ATTRIBUTE_WRITES] += 1

    def set_section(self, content: bytes) -> bool:
        """Replace the section, unless the content is too long for it."""
        if len(content) > layout.SECTION_CELL - layout.CELL_HEAD:
            return False
        with self.lock:
            if content != self._section:
                generation = self.ints[layout.SECTION_GENERATION] + 1
                self.put(layout.SECTION + (generation & 1) * layout.SECTION_CELL, layout.seal(content))
                self.ints[layout.SECTION_GENERATION], self._section = generation, content
        return True

    def put(self, start: int, cell: bytes) -> None:
        end = start + len(cell)
        self._bytes[start:end] = cell

    def publish(self) -> None:
        """Make the file. If that fails, `retry_at` says when to call again."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            self.retry_at = time.monotonic() + _RETRY_SECONDS
            if self.mapping is None:
                self._create()
            self.retry_at = float("inf")
        except (OSError, ImportError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            where = os.environ.get("HEARTBEAT_DIR") or "the runtime folder"
            complain(f"cannot report in {where}: {cause}; going on unwatched until that is mended")
        finally:
            self.lock.release()

    def disown(self) -> None:
        """In a forked child: phases that it inherited will still close, but not in its parent's file."""
        # The descriptors stay open. A job that closed them itself may be using their numbers by now.
        self._inherited, self.mapping = self.mapping, None
        self.lock = _thread.RLock()
        self.retry_at = float("inf")
        self._use_private_memory()

    def _add_attribute(self, name: str) -> tuple[int, bytes] | None:
        with self.lock:
            if name not in self._attributes and len(self._attributes) < layout.MOST_ATTRIBUTES:
                start = layout.ATTRIBUTES + len(self._attributes) * layout.ATTRIBUTE_CELL
                self._attributes[name] = start, layout.clip(name, layout.LABEL_BYTES).encode() + b"\0"
        if name not in self._attributes:
            complain(f"more than {layout.MOST_ATTRIBUTES} attributes; the later ones are not shown")
        return self._attributes.get(name)

    def _use_private_memory(self) -> None:
        self._bytes = memoryview(bytearray(layout.SIZE))
        self.ints, self.floats = self._bytes.cast("q"), self._bytes.cast("d")

    def _write_notes(self) -> None:
        import json

        generation = self._generation + 1
        cell = layout.seal(json.dumps(self.notes, ensure_ascii=False, separators=(",", ":")).encode())
        start = layout.cell_offset(generation)
        end = start + len(cell)
        if generation > self._generation:  # Else a signal handler has written newer notes meanwhile.
            self._bytes[start:end] = cell
            self.ints[layout.GENERATION] = self._generation = generation

    def _create(self) -> None:
        where = folder.prepare()
        self.notes |= {
            "pid": os.getpid(),
            "clock": layout.clock_id(),
            "epoch": time.time() - time.monotonic(),
        }
        self._write_notes()
        path = os.path.join(where, f"{os.getpid()}-{os.urandom(6).hex()}{layout.SUFFIX}")
        descriptor = os.open(path + ".new", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Whoever shares the folder through its group, as a sidecar with another uid does, shares the
            # record.
            if os.stat(where).st_mode & 0o020:
                os.fchmod(descriptor, 0o660)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
            # Every block is written now: a store into a hole on a full disk would be a SIGBUS.
            with open(descriptor, "wb", closefd=False) as file:
                file.write(self._bytes)
            mapping = mmap.mmap(descriptor, layout.SIZE)
            os.rename(path + ".new", path)
        except BaseException:
            os.close(descriptor)
            os.unlink(path + ".new")
            raise
        shared = memoryview(mapping)
        ints, floats = shared.cast("q"), shared.cast("d")
        # With no call between these lines no other thread runs, so none of its stores is lost.
        shared[:] = self._bytes
        self._bytes, self.ints, self.floats = shared, ints, floats
        self.mapping = mapping  # The descriptor, and with it the lock, is kept for life.
