"""One job of 16,384 ranks on 2,048 agents: at rest, while it is read, and when half of it is lost."""

import contextlib
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

import heartbeat
from benchmarks.rig import FIRST_PORT, GRPC, HEARTBEAT, cpu, fetch, megabytes, rig, tally, total, until

AGENTS, WORKERS = 2048, 8
HALF = AGENTS // 2
_SCRAPE_EVERY = 15.0


class Witness:
    """A subscriber that keeps each worker's latest state and when it learned of it."""

    def __init__(self) -> None:
        self.latest: dict[str, tuple[str, float]] = {}
        self.changes: list[tuple[str, str]] = []
        self.fleet_events = 0
        self.client = heartbeat.Client(GRPC)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(heartbeat.HeartbeatError):
            for event in self.client.events(follow=True):
                self.fleet_events += event.kind == "fleet" and event.state == "unreachable"
                if event.kind == "state":
                    self.latest[event.worker] = event.state, time.monotonic()
                    self.changes.append((event.worker, event.state))

    def time_to(self, state: str, names: list[str], cause: Callable[[], object]) -> float:
        """From the moment that `cause` returns until the last of these workers was reported so."""
        cause()
        began = time.monotonic()
        until(lambda: all(self.latest.get(name, ("",))[0] == state for name in names), every=1)
        return max(self.latest[name][1] for name in names) - began


def _every(period: float, seconds: float) -> Iterator[None]:
    began = time.monotonic()
    for turn in range(1, int(seconds / period) + 1):
        yield
        time.sleep(max(0.0, began + turn * period - time.monotonic()))


def _late_batches(metrics: bytes) -> tuple[float, float]:
    """Batches of pings that began over 100 ms late, and all batches."""
    count = total(metrics, "heartbeat_watchdog_lag_seconds_count")
    return count - total(metrics, 'heartbeat_watchdog_lag_seconds_bucket{le="0.1"}'), count


def run(seconds: float) -> dict[str, float]:
    figures: dict[str, float] = {}
    with rig() as made:

        def half(first: int) -> object:
            job = "--job-agents", AGENTS, "--first-agent", first
            return made.fleet(HALF, WORKERS, *job, first_port=FIRST_PORT + first)

        kept, lost = half(0), half(HALF)
        monitor = made.monitor(AGENTS, WORKERS)
        time.sleep(10)
        witness = Witness()

        def reading(name: str, period: float, span: float, read: Callable[[], object]) -> None:
            late, batches = _late_batches(fetch("/metrics"))
            tally(kept, lost)
            used, began, longest, peak = cpu(monitor), time.monotonic(), 0.0, 0.0
            for _ in _every(period, span):
                asked = time.monotonic()
                read()
                longest, peak = max(longest, time.monotonic() - asked), max(peak, megabytes(monitor))
            figures[f"{name}_cores"] = (cpu(monitor) - used) / (time.monotonic() - began)
            seen = tally(kept, lost)
            late_now, batches_now = _late_batches(fetch("/metrics"))
            figures[f"{name}_megabytes"], figures[f"{name}_longest_seconds"] = peak, longest
            figures[f"{name}_ping_late_p99_ms"] = (seen["p99_gap"] - 1) * 1000
            figures[f"{name}_ping_late_max_ms"] = (seen["longest_gap"] - 1) * 1000
            figures[f"{name}_batches_over_100ms"] = late_now - late
            figures[f"{name}_batches"] = batches_now - batches

        reading("scrape", _SCRAPE_EVERY, seconds, lambda: fetch("/metrics"))
        listing = [HEARTBEAT, "status", "--json", "--server", GRPC]
        reading(
            "listing", 10, 30, lambda: subprocess.run(listing, env=made.env, capture_output=True, check=True)
        )
        figures["false_verdicts"] = len(witness.changes)

        names = [f"rank-{rank}" for rank in range(HALF * WORKERS, AGENTS * WORKERS)]
        figures["stopped_seconds"] = witness.time_to(
            "unreachable", names, lambda: lost.send_signal(signal.SIGSTOP)
        )
        figures["continued_seconds"] = witness.time_to(
            "healthy", names, lambda: lost.send_signal(signal.SIGCONT)
        )
        time.sleep(15)
        figures["killed_seconds"] = witness.time_to("unreachable", names, lost.kill)
        figures["restarted_seconds"] = witness.time_to("healthy", names, lambda: half(HALF))
        figures["other_half_changes"] = len({name for name, _ in witness.changes} - set(names))
        figures["fleet_events"], figures["final_megabytes"] = witness.fleet_events, megabytes(monitor)
        witness.client.close()
    return figures
