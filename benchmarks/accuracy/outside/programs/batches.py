"""Batch scripts that never come to their end."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import time
from urllib.request import urlopen

from common import UPSTREAM, chosen, mark


def _serve(tasks):
    while (task := tasks.recv()) is not None:
        tasks.send(task * 2)


def untold_worker():
    """At shutdown, a worker that was added later is not told to stop. It reads on, and the parent joins it."""

    def hire():
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.Process(target=_serve, args=(theirs,))
        worker.start()
        return worker, ours

    first = [hire(), hire()]
    everyone = [*first, hire()]
    for task, (_, pipe) in zip(range(40), itertools.cycle(everyone)):
        pipe.send(task)
        print(pipe.recv())
        time.sleep(0.2)
    for _, pipe in first:
        pipe.send(None)
    mark()
    for worker, _ in everyone:
        worker.join()  # here: untold_worker


def endless_terminate():
    """An idle worker is ended while it holds the lock of the pool's queue, which `terminate` then needs."""
    pool = multiprocessing.Pool(1)
    for _ in range(40):
        worker = pool.apply(os.getpid)
        time.sleep(0.2)
    os.kill(worker, signal.SIGTERM)
    mark()
    pool.terminate()  # here: endless_terminate


def endless_command():
    """It runs each command to its end before it takes the next, and one command has no end."""
    for command in ["date | tee -a history"] * 30 + ["tail -f history", "date"]:
        if command.startswith("tail"):
            mark()
        print(subprocess.check_output(command, shell=True))  # here: endless_command
        time.sleep(0.2)


def tool_and_follower():
    """A tool waits for a step of its own, which waits for the tool to end."""
    for number in range(31):
        script = "date"
        if number == 30:
            script = "tail --pid=$$ -f /dev/null; echo merged"
            mark()
        subprocess.run(["sh", "-c", script], check=True)  # here: tool_and_follower
        time.sleep(0.2)


def same_page():
    """A journal has no comments, so the cursor never moves, and it asks for the same page for ever."""

    def comments_after(cursor, count):
        urlopen(f"{UPSTREAM}/page").read()  # here: same_page
        return range(cursor + 1, count + 1)[:10] if count else []

    for count in (200, 300, 0, 100):
        cursor = -1
        if not count:
            mark()
        while cursor < count:  # here: same_page
            cursor = max(comments_after(cursor, count), default=cursor)  # here: same_page
        print("exported", count)


def finished_zone():
    """A zone is finished, but stays first in its list. The bot is refused, logs that, and picks it again."""
    for turn in itertools.count():
        urlopen(f"{UPSTREAM}/page").read()  # here: finished_zone
        if turn < 30:
            print("scored in turn", turn)
            time.sleep(0.2)
        else:
            mark()
            print("the zone is taken; choosing again")
            time.sleep(1)  # here: finished_zone


if __name__ == "__main__":
    chosen(globals())()
