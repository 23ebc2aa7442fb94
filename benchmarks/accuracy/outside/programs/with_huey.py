"""Tasks for Huey's consumer. Run as a script, it sends them."""

import time
from urllib.request import urlopen

from common import chosen, mark, page
from huey import RedisHuey

huey = RedisHuey("shop", host="127.0.0.1")


@huey.task()
def fetch(number, silent_from=1e9):
    time.sleep(0.3)
    return len(urlopen(page(number, silent_from)).read())  # here: silent_task


@huey.task()
def report(is_last=False):
    time.sleep(0.5)
    if is_last:
        mark()
    return fetch(0).get(blocking=True)  # here: nested_tasks


@huey.task()
def count_ancestors(user):
    parents = {number: number - 1 for number in range(1, 1000)}
    time.sleep(0.3)
    if user >= 20:
        parents[0] = 10
        mark()
    while user in parents:  # here: endless_task
        user = parents[user]  # here: endless_task


@huey.task(retries=3, retry_delay=40, context=True)
def deliver(task=None):
    if task.retries:
        raise ConnectionError("the mailbox is busy")


def endless_task():
    """The data comes to have a cycle. Both workers follow it for ever, and the queue grows."""
    for user in range(800):
        count_ancestors(user)
        time.sleep(0.5)


def delayed_retries():
    """One task fails three times, 40 s apart, and then succeeds."""
    fetch.map(range(20)).get(blocking=True)
    deliver()
    mark()


def silent_task():
    """Both workers come to hang, and the queue grows."""
    for number in range(800):
        fetch(number, 20)
        time.sleep(0.5)


def nested_tasks():
    """As many tasks as there are workers each wait for a task of their own."""
    for _ in range(6):
        report().get(blocking=True)
    report.map([True] * 4)


def burst():
    fetch.map(range(30)).get(blocking=True)
    mark()


def backlog():
    fetch.map(range(2000))
    mark()


if __name__ == "__main__":
    import with_huey  # A task is known by the name of its module.

    chosen(vars(with_huey))()
