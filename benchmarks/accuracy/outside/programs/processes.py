"""Scripts with child processes and file locks."""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from common import chosen, mark


@contextlib.contextmanager
def _cache_lock():
    with open("cache.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # here: second_descriptor
        yield


def second_descriptor():
    """To evict, it locks the cache again through another descriptor, and so waits for itself."""
    for number in itertools.count():
        with _cache_lock():
            print("stored", number)
            if number == 30:
                mark()
                with _cache_lock():  # here: second_descriptor
                    print("evicted")
        time.sleep(0.2)


def _update(role, usual, rare, together):
    for number in itertools.count():
        first, second = usual if number < 30 else rare
        together.wait()
        with open(first, "w") as one, open(second, "w") as other:
            fcntl.flock(one, fcntl.LOCK_EX)
            if number == 30:
                together.wait()
                mark(os.getppid())
            time.sleep(0.1)
            fcntl.flock(other, fcntl.LOCK_EX)  # here: crossed_file_locks
            print(role, number)


def crossed_file_locks():
    """A scheduler and a signer lock the same two files, at last in opposite orders."""
    together, order = multiprocessing.Barrier(2), ("job", "status")
    roles = [
        multiprocessing.Process(target=_update, args=(role, order, rare, together))
        for role, rare in (("scheduler", order), ("signer", order[::-1]))
    ]
    for role in roles:
        role.start()
    for role in roles:
        role.join()


def _capture(frames):
    for number in range(100):
        frames.put(number)
        time.sleep(0.2)
    mark()
    os.kill(os.getpid(), signal.SIGKILL)


def dead_producer():
    """The child that fills a queue is killed, as for lack of memory. The parent waits for its next item."""
    frames = multiprocessing.Queue()
    multiprocessing.Process(target=_capture, args=(frames,)).start()
    while True:
        print(frames.get())


def inherited_input():
    """A list of files is empty, so `grep` reads the service's own input, which never ends."""
    Path("notes").write_text("nothing to do\n")
    for number in itertools.count():
        files = ["notes"] * (number < 30)
        if not files:
            mark()
        found = subprocess.run(["grep", "-c", "TODO", *files], capture_output=True)  # here: inherited_input
        print(number, found.stdout)
        time.sleep(0.2)


def _measure(readings):
    for number in itertools.count():
        readings.send(20 + number % 3)
        if number == 25:
            mark()
        time.sleep(0.2 if number < 25 else 120)


def sensor():
    """Healthy. A child calibrates a thermometer, and then sends a reading through a pipe every two minutes."""
    readings, childs_end = multiprocessing.Pipe(duplex=False)
    multiprocessing.Process(target=_measure, args=(childs_end,)).start()
    childs_end.close()
    while True:
        print(readings.recv())


if __name__ == "__main__":
    chosen(globals())()
