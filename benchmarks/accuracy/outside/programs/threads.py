"""Scripts that do all their work in one process."""

import collections
import hashlib
import itertools
import logging
import queue
import signal
import socket
import threading
import time
from urllib.request import urlopen

from common import UPSTREAM, chosen, mark


def flush_under_lock():
    """At the start, a log handler is flushed under its lock. It waits for its uploader, which wants to log."""
    records = queue.Queue()

    class Shipper(logging.Handler):
        def emit(self, record):
            records.put(record)

        def flush(self):
            records.join()  # here: flush_under_lock

    def upload():
        while record := records.get():
            time.sleep(2)
            logging.getLogger("http").warning("sent %s", record.name)  # here: flush_under_lock
            records.task_done()

    logging.getLogger().addHandler(Shipper())
    threading.Thread(target=upload, daemon=True).start()
    logging.warning("starting")
    mark()
    logging.shutdown()  # here: flush_under_lock


def spinning_read():
    """The peer hangs up in the middle of a record, and the reader asks for the rest without end."""
    link = socket.create_connection(("127.0.0.1", 8200))
    for number in itertools.count():
        record = b""
        if number == 30:
            mark()
        while len(record) < 100:  # here: spinning_read
            record += link.recv(100 - len(record))  # here: spinning_read
        print(number)


def lost_wakeup():
    """A notifier is told to stop between its check and its wait, so the thread that joins it waits for ever."""

    def notify(stopping, changed, delay):
        while not stopping:
            time.sleep(delay)
            with changed:
                changed.wait()  # here: lost_wakeup

    for number in itertools.count():
        stopping, changed = [], threading.Condition()
        notifier = threading.Thread(target=notify, args=(stopping, changed, 2 if number == 12 else 0))
        notifier.start()
        time.sleep(0.5)
        stopping.append(True)
        with changed:
            changed.notify_all()
        if number == 12:
            mark()
        notifier.join()  # here: lost_wakeup
        print(number)


def condition_consumer():
    """Healthy. A batch of orders comes every 100 s, and the consumer waits on a condition between them."""
    orders, has_orders = collections.deque(), threading.Condition()

    def produce():
        while True:
            for order in range(25):
                with has_orders:
                    orders.append(order)
                    has_orders.notify()
                time.sleep(0.2)
            mark()
            time.sleep(100)

    threading.Thread(target=produce, daemon=True).start()
    while True:
        with has_orders:
            while not orders:
                has_orders.wait()
            print(orders.popleft())


def stop_event():
    """Healthy. A thread checks some sites every five minutes, and the main thread joins it."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def check():
        while not stop.is_set():
            for site in range(20):
                print(site, urlopen(f"{UPSTREAM}/page").status)
                time.sleep(0.2)
            mark()
            stop.wait(300)

    checker = threading.Thread(target=check)
    checker.start()
    checker.join()


def nonce_search():
    """Healthy. After some easy searches comes one that takes an hour or so."""
    for block, zeros in enumerate([3] * 25 + [8]):
        if zeros == 8:
            mark()
        nonce = 0
        while not hashlib.sha256(b"%d %d" % (block, nonce)).hexdigest().startswith("0" * zeros):
            nonce += 1
        print(block, nonce)
        time.sleep(0.2)


if __name__ == "__main__":
    chosen(globals())()
