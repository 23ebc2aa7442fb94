"""Jobs under APScheduler."""

import asyncio
import itertools
import multiprocessing
import threading
import time
from datetime import datetime
from urllib.request import urlopen, urlretrieve

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.schedulers.blocking import BlockingScheduler
from common import UPSTREAM, chosen, mark, page

runs = itertools.count()


def _every(seconds, job, scheduler=BlockingScheduler):
    made = scheduler(timezone="UTC")
    made.add_job(
        job, "interval", seconds=seconds, next_run_time=datetime.now().astimezone(), misfire_grace_time=30
    )
    made.start()


def silent_job():
    """One run never ends, so every later one is skipped."""

    def update_prices():
        print(len(urlopen(page(next(runs), 8)).read()))  # here: silent_job

    _every(1, update_prices)


def leaked_lock():
    """A run raises while it holds a lock. The next waits for that lock."""
    ledger = threading.Lock()

    def settle():
        ledger.acquire()  # here: leaked_lock
        if next(runs) == 8:
            mark()
            raise ValueError("the books do not balance")
        print("settled")
        ledger.release()

    _every(1, settle, BackgroundScheduler)
    while True:
        time.sleep(2)


def hourly():
    def clean_up():
        for number in range(20):
            print(len(urlopen(page(number)).read()))
            time.sleep(0.2)
        mark()

    _every(3600, clean_up)


def frequent():
    """Its job takes most of its period, so nearly every look finds a thread at the same line."""

    def synchronize():
        mark()
        time.sleep(1.8)
        print(len(urlopen(page(0)).read()))

    _every(2, synchronize)


def forked_job():
    """One job forks a poller while another job holds the journal's lock, which the poller then needs."""
    journal = threading.Lock()

    def poll():
        with journal:  # here: forked_job
            print("polled")

    def rotate():
        with journal:
            time.sleep(3)

    def start_poller():
        poller = multiprocessing.get_context("fork").Process(target=poll)
        will_hang = journal.locked()
        poller.start()
        if will_hang:
            mark(poller.pid)
        poller.join()  # here: forked_job

    scheduler = BlockingScheduler(timezone="UTC")
    scheduler.add_job(start_poller, "interval", seconds=1, misfire_grace_time=30)
    scheduler.add_job(rotate, "interval", seconds=10.5, misfire_grace_time=30)
    scheduler.start()


def cancelled_holder():
    """A timeout cancels a coroutine that holds a lock, and it does not release it. The next run waits for that."""
    connecting = asyncio.Lock()

    async def connect(delay):
        await connecting.acquire()  # here: cancelled_holder
        await asyncio.sleep(delay)
        connecting.release()

    async def notify():
        if next(runs) == 8:
            mark()
            await asyncio.wait_for(connect(5), 0.5)
        await connect(0.1)  # here: cancelled_holder
        print("sent")

    async def serve():
        _every(1, notify, AsyncIOScheduler)
        await asyncio.Event().wait()

    asyncio.run(serve())


def nightly_download():
    """A job on asyncio takes ten minutes of its day."""

    async def mirror():
        mark()
        await asyncio.to_thread(urlretrieve, f"{UPSTREAM}/file", "archive")

    async def serve():
        _every(86_400, mirror, AsyncIOScheduler)
        await asyncio.Event().wait()

    asyncio.run(serve())


chosen(globals())()
