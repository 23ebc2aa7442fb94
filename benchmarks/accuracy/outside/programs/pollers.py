"""Healthy scripts that wait for something outside them."""

import contextlib
import itertools
import os
import select
import signal
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from common import DATABASE, chosen, mark


def watched_folder():
    """It works off the files of an inbox, and then looks for new ones every 2 s."""
    os.mkdir("inbox")
    for number in range(25):
        Path(f"inbox/{number}.csv").touch()
    known = set()
    while True:
        for name in set(os.listdir("inbox")) - known:
            print("imported", name)
            known.add(name)
            time.sleep(0.2)
        mark()
        time.sleep(2)


def backoff():
    """A service is down for a minute. It tries again after twice as long each time, and then works."""
    mark()
    for number in itertools.count():
        for attempt in range(10):
            try:
                print(number, urlopen("http://127.0.0.1:8200/", timeout=10).status)
                break
            except URLError:
                time.sleep(2**attempt)
        time.sleep(1)


def notifications():
    """It listens to a channel of PostgreSQL, on which nobody says anything."""
    import psycopg

    with psycopg.connect(DATABASE, autocommit=True) as database:
        database.execute("listen orders")
        mark()
        while True:
            select.select([database], [], [])
            print(list(database.notifies(timeout=0)))


def paused():
    """It writes a report, and then pauses until a signal asks for another."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    while True:
        for section in range(25):
            print("section", section)
            time.sleep(0.2)
        mark()
        signal.pause()


def named_pipe():
    """It takes commands through a named pipe, which it opens again after each writer. No more writers come."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo("commands")
    while True:
        with open("commands") as commands:
            print(commands.read())


def input_lines():
    """It answers each line of its input, as a language server does, and nobody asks any more."""
    for line in sys.stdin:
        print(line.upper())
        if line == "line 4\n":
            mark()


if __name__ == "__main__":
    chosen(globals())()
