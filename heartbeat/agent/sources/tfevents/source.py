"""A TensorBoard log folder: each run beneath it is a worker. It is polled, since NFS has no inotify."""

import heapq
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from heartbeat.agent.sources.base import Source
from heartbeat.agent.sources.tfevents.files import Listed, walk
from heartbeat.agent.sources.tfevents.run import Run
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import NAME_LENGTH
from heartbeat.core.model.observation import Observation
from heartbeat.core.text import printable, quote
from heartbeat.system.logs import Repeats, log
from heartbeat.system.slow_disk import NoAnswerError, bounded
from heartbeat.system.tasks import keep_thread

RUNS = 1000
ENTRIES = 200_000
_PERIOD = 0.5
_LONGEST_REST = 30.0
_TURN = 0.05  # How long one run or the walk may go on while the others wait.
_SLICE = 0.002
_LATE = 3.0


class LogdirSource(Source):
    NEEDS_DESCRIPTORS = True

    def __init__(self, path: Path) -> None:
        if re.match(r"[a-z][a-z0-9]+:/", str(path)):
            raise UsageError(f"--logdir {quote(str(path))} is a URL; mount it and give the folder")
        self._root = Path(path).absolute()
        try:
            bounded(lambda: os.scandir(self._root).close(), self._root, 1.0)
        except NoAnswerError as error:
            log.warning("--logdir %s; waiting for it", error)
        except FileNotFoundError:
            log.warning("--logdir %s does not exist yet; waiting for it", self._root)
        except OSError as error:
            raise UsageError(
                f"--logdir {quote(str(path))}: {error.strerror}; give a readable folder"
            ) from None
        self._closed = threading.Event()
        self._repeats = Repeats()

        # The thread's own.
        self._runs: dict[str, Run] = {}
        self._reading: dict[str, Iterator[None]] = {}
        self._current: dict[str, Observation] = {}
        self._rested_at = 0.0

        self._lock = threading.Lock()
        self._published: dict[str, Observation] = {}
        self._turned_at = time.monotonic()

    def start(self, wake: Callable[[], None]) -> None:
        keep_thread(lambda: self._work(wake), "heartbeat-logdir")

    def poll(self, now: float) -> Sequence[Observation]:
        with self._lock:
            seen = list(self._published.values())
        if now - self._turned_at > _LATE:
            # A file system that does not answer us says nothing about the runs.
            return [replace(one, blind="the file system of its logs does not answer") for one in seen]
        return seen

    def forget(self, incarnation: str) -> None:
        with self._lock:
            self._published.pop(incarnation, None)

    def close(self) -> None:
        self._closed.set()

    def _work(self, wake: Callable[[], None]) -> None:
        walking: Iterator[None] | None = None
        walk_at = read_at = walk_cost = 0.0
        while not self._closed.is_set():
            began = time.monotonic()
            if walking is None and began >= walk_at:
                walking, walk_cost = self._walk(), 0.0
            if walking is not None:
                over = self._give_turn(walking, str(self._root))
                walk_cost += time.monotonic() - began
                if over:
                    walking, walk_at = None, time.monotonic() + min(max(1.0, 50 * walk_cost), _LONGEST_REST)

            began = time.monotonic()
            if new_round := began >= read_at:
                for folder, run in self._runs.items():
                    if run.due and folder not in self._reading:
                        self._reading[folder] = run.read()
            for folder, reading in list(self._reading.items()):
                if self._give_turn(reading, folder):
                    del self._reading[folder]
                    if self._publish(folder):
                        wake()
                self._turned_at = time.monotonic()
            self._turned_at = now = time.monotonic()
            if new_round:
                read_at = now + min(max(_PERIOD, 10 * (now - began)), _LATE / 2)
            if walking is None and not self._reading:
                self._closed.wait(min(walk_at, read_at) - now)
        for run in self._runs.values():
            run.close()

    def _give_turn(self, work: Iterator[None], folder: str) -> bool:
        """Whether the work is over."""
        until = time.monotonic() + _TURN
        try:
            for _ in work:
                now = time.monotonic()
                if now - self._rested_at > _SLICE:
                    # Pings need the GIL many times each, and would wait 5 ms for it every time.
                    time.sleep(_SLICE)
                    self._rested_at = time.monotonic()
                if now > until:
                    return False
        except Exception:
            self._repeats.warn(folder, f"failed to read the TensorBoard logs in {folder}", trace=True)
        return True

    def _walk(self) -> Iterator[None]:
        found: dict[str, dict[str, Listed]] = {}
        whole = True
        for count, entry in enumerate(walk(self._root)):
            if entry:
                found[entry[0]] = entry[1]
            if count >= ENTRIES:
                self._repeats.warn("entries", f"--logdir looks at only {ENTRIES} entries of {self._root}")
                whole = False
                break
            yield
        if len(found) > RUNS:
            self._repeats.warn("runs", f"--logdir follows only the newest {RUNS} runs of {self._root}")
        newest = heapq.nlargest(RUNS, found, key=lambda folder: max(found[folder].values()))

        for folder in self._runs.keys() - set(newest):
            run = self._runs[folder]
            if not run.due:
                del self._runs[folder]
                self._current.pop(folder, None)
            elif folder not in found and whole and not _has_event_files(folder):
                run.listed({})
        for folder in newest:
            if folder in self._runs:
                self._runs[folder].listed(found[folder])
            elif len(self._runs) < RUNS:
                self._runs[folder] = Run(Path(folder), self._name(folder), found[folder])
            yield

    def _name(self, folder: str) -> str:
        name = os.path.relpath(folder, self._root)
        # The runs of a sweep differ at the end of their paths.
        return printable(name if len(name) <= NAME_LENGTH else "…" + name[1 - NAME_LENGTH :], NAME_LENGTH)

    def _publish(self, folder: str) -> bool:
        """Whether a run began or ended."""
        news = False
        for seen in self._runs[folder].observations():
            last = self._current.get(folder)
            same = last is not None and last.incarnation == seen.incarnation
            if last and same and last.ending:
                continue  # It has been told, and perhaps forgotten.
            news |= not same or seen.ending is not None
            self._current[folder] = seen
            with self._lock:
                if last and not same and not last.ending:
                    self._published.pop(last.incarnation, None)
                self._published[seen.incarnation] = seen
        return news


def _has_event_files(folder: str) -> bool:
    """A listing that failed for a moment must not end a run."""
    try:
        return any("tfevents" in name and not name.endswith(".profile-empty") for name in os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True
