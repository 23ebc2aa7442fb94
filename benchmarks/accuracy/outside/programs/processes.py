"""Scripts with child processes and file locks."""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import signal
import socket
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


def large_input():
    """It writes the whole input before it reads any output. For a large input, both pipes fill."""
    for number in itertools.count():
        tool = subprocess.Popen(["tr", "a-z", "A-Z"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if number == 30:
            mark()
        tool.stdin.write(b"word " * (100 if number < 30 else 200_000))  # here: large_input
        print(number, len(tool.communicate()[0]))
        time.sleep(0.2)


class RowError(Exception):
    def __init__(self, table, row):
        super().__init__(f"{table} has a bad row {row}")


def _check(row):
    time.sleep(0.2)
    if row == 60:
        mark(os.getppid())
        raise RowError("orders", row)


def unreadable_error():
    """A task raises an error that cannot be unpickled, which ends the pool's thread for results."""
    with multiprocessing.Pool(2) as pool:
        for start in itertools.count(0, 4):
            print(pool.map(_check, range(start, start + 4)))  # here: unreadable_error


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


def _stand_for_election():
    with open("leader.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        while True:
            print(os.getpid(), "leads")
            time.sleep(45)


def standby():
    """Healthy. Of two copies, the one that holds a lock does the rounds. The other takes over if it dies."""
    copies = [multiprocessing.Process(target=_stand_for_election) for _ in range(2)]
    for copy in copies:
        copy.start()
    mark()
    for copy in copies:
        copy.join()


def idle_helper():
    """Healthy. It passes each line of a feed to a helper that it keeps running. The feed has no more news."""
    helper = subprocess.Popen(["sed", "-u", "s/line/row/"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for line in socket.create_connection(("127.0.0.1", 8200)).makefile("rb"):
        helper.stdin.write(line)
        helper.stdin.flush()
        print(helper.stdout.readline())
        if line == b"line 4\n":
            mark()


if __name__ == "__main__":
    chosen(globals())()
