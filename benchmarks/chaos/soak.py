"""Runs a monitor against 1,000 agents whose workers keep restarting and whose sessions keep breaking.

It prints the monitor's resources as it goes, and fails if any has grown over the second half of the run.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.rig import fetch, megabytes, rig, total

_SAMPLE_EVERY = 15.0
_GROWTH = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--agents", type=int, default=1000)
    options = parser.parse_args()
    seconds, samples = options.minutes * 60, []
    with rig() as made:
        made.fleet(
            options.agents, 2, "--job-agents", 4, "--restarts", 2, "--resets", 7, "--seconds", seconds + 600
        )
        # The history is meant to grow until its retention, so that must lie inside the run.
        state = made.folder / "state"
        monitor = made.monitor(options.agents, 2, "--state-dir", state, "--history-retention", seconds / 6)
        began = time.monotonic()
        print("minute resets restarts megabytes descriptors threads series disk_megabytes")
        while time.monotonic() - began < seconds:
            time.sleep(_SAMPLE_EVERY)
            metrics = fetch("/metrics")
            resets = total(metrics, "heartbeat_session_resets_total")
            restarts = total(metrics, "heartbeat_worker_restarts_total")
            sample = {
                "megabytes": megabytes(monitor),
                "descriptors": monitor.num_fds(),
                "threads": monitor.num_threads(),
                "series": sum(not line.startswith(b"#") for line in metrics.splitlines()),
                "disk_megabytes": _size(state) / 1e6,
            }
            samples.append(sample)
            figures = (time.monotonic() - began) / 60, resets, restarts, *sample.values()
            print(*(f"{round(figure, 1):g}" for figure in figures), flush=True)
    quarter, grown = len(samples) // 4, []
    print(f"\n{resets:.0f} session resets, {restarts:.0f} restarts. Medians of each quarter of the run:")
    for name in samples[0]:
        medians = [
            statistics.median(s[name] for s in samples[n * quarter : (n + 1) * quarter]) for n in range(4)
        ]
        print(f"| {name} |", " | ".join(f"{round(median, 1):g}" for median in medians), "|")
        if medians[3] > medians[2] * (1 + _GROWTH) + 1:
            grown.append(name)
    sys.exit(f"not flat: {', '.join(grown)}" if grown else 0)


def _size(folder: Path) -> int:
    size = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Pruned meanwhile.
                size += os.path.getsize(os.path.join(root, name))
    return size


if __name__ == "__main__":
    main()
