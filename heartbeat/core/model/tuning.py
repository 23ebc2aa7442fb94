"""How closely a monitor watches: for the whole fleet, or for one group."""

from dataclasses import dataclass

TICK = 0.1  # Pings go out in batches, this far apart.
SHORTEST_PERIOD = 0.01


@dataclass(frozen=True, slots=True)
class MinUp:
    """How many workers of a pool must be up: a count, or else a share of the pool."""

    count: int = 0
    percent: float = 0.0


@dataclass(frozen=True, slots=True)
class Tuning:
    interval: float = 1.0
    timeout: float | None = None
    retention: float = 3600.0
    straggler_factor: float = 1.5
    confirm_after: float = 120.0
    min_up: MinUp | None = None
    startup_timeout: float = 600.0  # For a target to answer at all, and for a pool to reach `min_up`.
    shutdown_timeout: float | None = None
    exit_code: int | None = None

    @property
    def ping_period(self) -> float:
        """The interval, as far as batches of pings can keep it."""
        return max(self.interval, TICK)

    @property
    def ping_timeout(self) -> float:
        """Unless set, the interval, held to what suits a network's round trip."""
        return min(max(self.interval, 0.5), 5.0) if self.timeout is None else self.timeout

    @property
    def lease_is_too_short(self) -> bool:
        """Whether the dead-man timer could end healthy workers between two pings."""
        return self.shutdown_timeout is not None and self.shutdown_timeout < 2 * self.ping_period
