"""What the adapters beneath `run` say of themselves, also from processes that have no record."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from heartbeat.agent.sources.base import Setup, Source
from heartbeat.core.errors import UsageError
from heartbeat.core.limits import REASON_LENGTH
from heartbeat.core.model.observation import Observation
from heartbeat.core.text import printable
from heartbeat.instrument import status

_READ_EVERY = 1.0
_MOST_FILES = 16


class AdapterSource(Source):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_at = -math.inf
        self._attributes: Mapping[str, str] = {}
        folder.mkdir(exist_ok=True)

    @classmethod
    def create(cls, value: None, setup: Setup) -> Source:
        if setup.private_folder is None:
            raise UsageError("there is no folder in which adapters could say that they are off")
        return cls(setup.private_folder / status.FOLDER)

    def poll(self, now: float) -> Sequence[Observation]:
        if now - self._read_at >= _READ_EVERY:
            self._read_at = now
            with contextlib.suppress(OSError):
                self._attributes = self._read()
        if not self._attributes:
            return ()
        seen = Observation(
            incarnation="adapters",
            name="adapters",
            started_at=now,
            of_command=True,
            expects_progress=False,
            attributes=self._attributes,
        )
        return (seen,)

    def reset(self) -> None:
        self._attributes = {}
        with contextlib.suppress(OSError):
            for path in self._files():
                path.unlink()

    def _files(self) -> list[Path]:
        return [path for path in sorted(self._folder.iterdir())[:_MOST_FILES] if path.stem.isidentifier()]

    def _read(self) -> dict[str, str]:
        files = self._files()
        off = {path.stem: _reason(path) for path in files if path.suffix == ".off"}
        attributes = {status.OFF + name: why for name, why in off.items() if why}
        if on := [path.stem for path in files if path.suffix == ".on" and path.stem not in off]:
            attributes[status.IN_FORCE] = ", ".join(on)
        return attributes


def _reason(path: Path) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        return printable(os.read(descriptor, REASON_LENGTH).decode(errors="replace"), REASON_LENGTH)
    finally:
        os.close(descriptor)
