"""Schedulers of APScheduler with several jobs."""

import itertools
import queue
import time

from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.schedulers.blocking import BlockingScheduler
from common import chosen, mark


def starved_store():
    """The job store waits for a connection under the scheduler's lock. The one who has it wants to add a job."""
    connections = queue.Queue()
    connections.put("the only one")

    class Store(MemoryJobStore):
        def get_due_jobs(self, now):
            connections.put(connections.get())  # here: starved_store
            return super().get_due_jobs(now)

    scheduler = BackgroundScheduler(timezone="UTC", jobstores={"default": Store()})
    scheduler.add_job(print, "interval", ["tick"], seconds=1)
    scheduler.start()
    for number in itertools.count():
        if number == 30:
            connections.get()
            time.sleep(3)
            mark()
        scheduler.add_job(print, args=[number])  # here: starved_store
        time.sleep(0.2)


def three_jobs():
    """Healthy. Its jobs run every 30 s, every three minutes, and on weekdays at five."""
    scheduler = BlockingScheduler(timezone="UTC")
    scheduler.add_job(print, "interval", ["tick"], seconds=30)
    scheduler.add_job(print, "interval", ["reminder"], minutes=3)
    scheduler.add_job(print, "cron", ["summary"], day_of_week="mon-fri", hour=17)
    mark()
    scheduler.start()


chosen(globals())()
