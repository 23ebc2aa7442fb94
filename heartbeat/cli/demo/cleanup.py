"""Cleans up after a demo that was killed: `python cleanup.py FOLDER`, with a pipe from the demo as its input.

It leads the process group of all that the demo starts, and the pipe closes however the demo ends.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

_GRACE = 3.0


def main(folder: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    group = os.getpgrp()
    if os.fork():
        return
    os.setsid()  # Out of the group, so as to outlive it.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
        os.killpg(group, signal.SIGCONT)
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
