"""A healthy job whose output and exit code depend only on its step count: `healthy_job.py CHANNEL FOLDER PACE`.

It reports through one channel alone, so that the loss of that channel is not hidden by another. It notes its pid
and step in FOLDER, and takes its orders from files there: `last` holds its last step, `long-lines` the first of
the steps that it prints at the end of a very long line, and with `hang` it stops working.
"""

import contextlib
import hashlib
import os
import socket
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

EXIT_CODE = 7
LONG_LINES = 40

Report = Callable[[int], bool]  # Takes the step, and tells whether the job was asked to stop.


def _library(folder: Path) -> Report:
    import heartbeat

    def report(step: int) -> bool:
        heartbeat.beat(step=step, loss=1 / step)
        return heartbeat.should_stop()

    return report


def _notify(folder: Path) -> Report:
    def report(step: int) -> bool:
        # As sd_notify does: a new, blocking socket for each message, and errors are ignored.
        with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(b"WATCHDOG=1", os.environ["NOTIFY_SOCKET"])
        return False

    return report


def _url(folder: Path) -> Report:
    def report(step: int) -> bool:
        try:
            with urllib.request.urlopen(os.environ["HEARTBEAT_URL"], b"step=%d" % step, timeout=1) as reply:
                return bool(reply.read())
        except (OSError, KeyError):
            return False

    return report


def _file(folder: Path) -> Report:
    def report(step: int) -> bool:
        (folder / "checkpoints/latest").write_text(str(step))
        return False

    return report


CHANNELS = {"library": _library, "notify": _notify, "url": _url, "file": _file}


def _number_in(path: Path) -> int:
    return int(path.read_text()) if path.exists() else 10**9


def work(digest: str, folder: Path, pace: float) -> str:
    time.sleep(pace)
    while pace and (folder / "hang").exists():
        time.sleep(pace)
    return hashlib.sha256(digest.encode()).hexdigest()[:16]


def main(channel: str, folder: Path, pace: float) -> int:
    report = CHANNELS[channel](folder) if channel in CHANNELS else lambda step: False
    with contextlib.ExitStack() as stack:
        pool = None
        if channel == "pool":
            from concurrent.futures import ProcessPoolExecutor

            pool = stack.enter_context(ProcessPoolExecutor(2))
        digest, step = "", 0
        while step < _number_in(folder / "last"):
            step += 1
            digest = pool.submit(work, digest, folder, pace).result() if pool else work(digest, folder, pace)
            padding = "." * 100_000 * (0 <= step - _number_in(folder / "long-lines") < LONG_LINES)
            print(f"{padding}step {step} {digest}", flush=True)
            if pace:
                (folder / "step.new").write_text(f"{os.getpid()} {step}")
                (folder / "step.new").replace(folder / "step")
            if report(step):
                return 0
    print("done", file=sys.stderr)
    return EXIT_CODE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])))
