"""The dead-man timer: one lease for each coordinator, which fires when all of them have run out."""

from heartbeat.core.errors import UsageError

LEASES = 64


class Leases:
    """Give it a clock that stands still while the agent is paused: pings may be queued behind the pause."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, float]] = {}  # The timeout, and when it was last fed.

    def __bool__(self) -> bool:
        return bool(self._held)

    def take(self, coordinator: str, timeout: float, now: float) -> bool:
        """Whether that changed the terms. Taking a lease again feeds it."""
        before = self._held.get(coordinator)
        if before is None and len(self._held) >= LEASES:
            raise UsageError(f"{LEASES} coordinators hold a lease already, which is the limit")
        self._held[coordinator] = timeout, now
        return before is None or before[0] != timeout

    def feed(self, coordinator: str, now: float) -> None:
        if held := self._held.get(coordinator):
            self._held[coordinator] = held[0], now

    def feed_all(self, now: float) -> None:
        for coordinator in self._held:
            self.feed(coordinator, now)

    def release(self, coordinator: str) -> bool:
        """Whether it held one."""
        return self._held.pop(coordinator, None) is not None

    def expire(self, now: float) -> dict[str, float]:
        """The timeouts of the last leases, once, if they have now run out."""
        over = {name: timeout for name, (timeout, fed) in self._held.items() if now - fed > timeout}
        # One that lapses while another holds is dropped. If it were kept, the other's clean stop would fire it.
        for name in over:
            del self._held[name]
        return {} if self._held else over
