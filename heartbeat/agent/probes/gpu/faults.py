"""What NVML's readings of one GPU add up to."""

from msgspec import Struct

_RECENT = 900.0  # A job can take minutes to show that a fault has broken it.
_MOST_XIDS = 3
_XIDS = {
    **dict.fromkeys((13, 31, 43, 45, 68), "usually a fault of the application"),
    **dict.fromkeys((48, 62, 64, 74, 79, 95, 119, 120), "a fault of the hardware"),
}
# Of NVML's reasons for a lower clock, those that are faults. The most exact comes first.
_SLOWDOWNS = {0x40: "heat", 0x20: "heat", 0x80: "its power supply", 0x8: "heat or its power supply"}


class Reading(Struct):
    """One entry in a line of `nvml_reader`."""

    index: int
    uuid: str
    xids: list[int] = []
    lost: bool = False
    slowdowns: int = 0
    memory_errors: int | None = None


class Gpu:
    def __init__(self, first: Reading) -> None:
        self._reading = first
        self._memory_errors = first.memory_errors  # Earlier ones were another job's trouble.
        self._events: dict[str, float] = {}

    def take(self, reading: Reading, now: float) -> None:
        self._reading = reading
        for xid in reading.xids:
            self._events[f"reported Xid {xid}" + (f", {_XIDS[xid]}" if xid in _XIDS else "")] = now
        if reading.memory_errors is not None:
            if self._memory_errors is not None and reading.memory_errors > self._memory_errors:
                self._events["had an uncorrectable memory error"] = now
            self._memory_errors = reading.memory_errors
        self._events = {event: at for event, at in self._events.items() if now - at < _RECENT}

    def failures(self, since: float) -> list[str]:
        """What would break a process that has used it since then. Each follows the GPU's name."""
        events = [event for event, at in self._events.items() if at >= since][:_MOST_XIDS]
        return ["has fallen off the bus", *events] if self._reading.lost else events

    def slowdown(self) -> str:
        why = next((why for bit, why in _SLOWDOWNS.items() if self._reading.slowdowns & bit), "")
        return why and f"is slowed down by {why}"

    @property
    def name(self) -> str:
        return f"GPU {self._reading.index}"
