"""The dead-man timer: one lease for each coordinator, which fires when all of them have run out.

A coordinator that stops cleanly releases its lease, but tries for only a few seconds. If the agent is suspended
for all of that time, the release never arrives, and afterwards a clean stop looks just like a crash. So after
a long pause a lease is in doubt: it cannot fire until its coordinator has pinged again.
"""

from dataclasses import dataclass

from heartbeat.core.errors import UsageError

LEASES = 64
LONG_PAUSE = 2.0  # Shorter than a coordinator tries to release its lease.
_BACKLOG_READ_WITHIN = 1.0  # A ping that is read sooner after a pause may have been sent before it.


@dataclass(slots=True)
class _Lease:
    timeout: float
    fed_at: float
    connected: bool = True  # False once its coordinator has hung up without releasing it.
    doubted_at: float | None = None


class Leases:
    """Give it a clock that stands still while the agent is paused: pings may be queued behind the pause."""

    def __init__(self) -> None:
        self._held: dict[str, _Lease] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def take(self, coordinator: str, timeout: float, now: float) -> bool:
        """Whether that changed the terms. Taking a lease again feeds it."""
        if (lease := self._held.get(coordinator)) is None:
            if len(self._held) >= LEASES:
                raise UsageError(f"{LEASES} coordinators hold a lease already, which is the limit")
            self._held[coordinator] = _Lease(timeout, now)
            return True
        changed, lease.timeout = lease.timeout != timeout, timeout
        self.feed(coordinator, now)
        return changed

    def feed(self, coordinator: str, now: float) -> None:
        if lease := self._held.get(coordinator):
            lease.fed_at, lease.connected = now, True
            if lease.doubted_at is not None and now - lease.doubted_at > _BACKLOG_READ_WITHIN:
                lease.doubted_at = None

    def feed_all(self, now: float) -> None:
        """Start every lease's time again. It is no sign of their coordinators, so a doubt stays."""
        for lease in self._held.values():
            lease.fed_at = now

    def release(self, coordinator: str) -> bool:
        """Whether it held one."""
        return self._held.pop(coordinator, None) is not None

    def hang_up(self, coordinator: str) -> None:
        """Its connection has ended with the lease still held, so a later pause hides no clean stop."""
        if lease := self._held.get(coordinator):
            lease.connected = False

    def doubt(self, now: float) -> None:
        """A long pause has just ended."""
        for lease in self._held.values():
            if lease.connected:
                lease.doubted_at = now

    def drop_doubted(self, now: float) -> list[str]:
        """Drop the leases that ran out while in doubt, and return their coordinators."""
        over = [name for name, lease in self._over(now).items() if lease.doubted_at is not None]
        for name in over:
            del self._held[name]
        return over

    def expire(self, now: float) -> dict[str, float]:
        """The timeouts of the last leases, once, if they have now run out."""
        over = {name: lease.timeout for name, lease in self._over(now).items() if lease.doubted_at is None}
        # One that lapses while another holds is dropped. If it were kept, the other's clean stop would fire it.
        for name in over:
            del self._held[name]
        return {} if self._held else over

    def _over(self, now: float) -> dict[str, _Lease]:
        return {name: lease for name, lease in self._held.items() if now - lease.fed_at > lease.timeout}
