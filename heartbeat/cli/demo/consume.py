"""A queue consumer for the demo: `python consume.py JOBS_A_SECOND`. With 0, its queue stays empty."""

import queue
import signal
import sys
import time

import heartbeat


def main(rate: float) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    jobs: queue.Queue[float] = queue.Queue()
    while True:
        if rate:
            jobs.put(1 / rate)
        with heartbeat.idle():
            seconds = jobs.get()
        with heartbeat.phase("download"):
            time.sleep(0.3 * seconds)
        with heartbeat.phase("resize"):
            time.sleep(0.7 * seconds)
        heartbeat.beat()


if __name__ == "__main__":
    main(float(sys.argv[1]))
