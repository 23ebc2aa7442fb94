"""A process's named numbers, and the step at which one became NaN or infinite."""

from __future__ import annotations

from heartbeat.worker.record import layout
from heartbeat.worker.safety import complain, reraise_if_from_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from heartbeat.worker.record.writer import Record

_FORGOTTEN_AFTER = 100  # Steps for which a number has been finite again.


class Numbers:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._words = {name: layout.NUMBERS + place for place, name in enumerate(record.notes["numbers"])}
        self._noted: str | None = None  # The number that the notes call not finite,
        self._noted_step = 0  # and the last step at which it was not.

    def set(self, numbers: Mapping[str, Any], step: int) -> None:
        record = self._record
        for name, value in numbers.items():
            number = value if value.__class__ is float else _convert(name, value)
            if number is None:
                continue
            if not (word := self._words.get(name)):
                self._learn(name, number)
            if number - number != 0:
                self._note_nonfinite(name, number, step)
            if word:
                record.floats[word] = number

    def _note_nonfinite(self, name: str, number: float, step: int) -> None:
        """The first is kept, since it shows where the trouble began, until that number has recovered."""
        if self._noted is not None:
            word = self._words.get(self._noted)
            finite = word is not None and self._record.floats[word] * 0 == 0
            if name == self._noted:
                before, self._noted_step = self._noted_step, step
                finite = finite and abs(step - before) > _FORGOTTEN_AFTER
            if not finite and (
                name == self._noted or "grad" not in self._noted.lower() or "grad" in name.lower()
            ):
                return
        self._noted, self._noted_step = name, step
        self._record.note(nonfinite=[layout.clip(name, layout.LABEL_BYTES), step, repr(number)])

    def _learn(self, name: str, number: float) -> None:
        with self._record.lock:
            names = self._record.notes["numbers"]
            if name in self._words:
                return
            if len(names) >= layout.MOST_NUMBERS:
                complain(f"more than {layout.MOST_NUMBERS} named numbers; the later ones are not shown")
                return
            self._record.floats[word := layout.NUMBERS + len(names)] = number
            self._record.note(numbers=[*names, layout.clip(name, layout.LABEL_BYTES)])
            self._words[name] = word


def _convert(name: str, value: Any) -> float | None:
    try:
        # float() of a tensor that needs a gradient warns; item() does not.
        return None if value is None else float(value.item() if hasattr(value, "item") else value)
    except Exception as error:
        reraise_if_from_handler(error)
        complain(f"beat() ignores {layout.clip(name, layout.LABEL_BYTES)}, which is not one number")
        return None
