"""Tasks for Huey's consumer, some of them periodic. Run as a script, it sends them."""

import threading
import time

from common import chosen, mark
from huey import RedisHuey, crontab

huey = RedisHuey("shop", host="127.0.0.1")
printer = threading.Lock()


@huey.task()
def print_label(number):
    printer.acquire()  # here: one_error_stops_all
    time.sleep(0.2)
    if number == 20:
        mark()
        raise OSError("the label is too long")
    printer.release()
    return number


@huey.periodic_task(crontab(minute="0", hour="3"))
def back_up():
    print("backed up")


def one_error_stops_all():
    """One task fails while it has the printer, and every later one waits for it."""
    for number in range(800):
        print_label(number)
        time.sleep(0.5)


def until_night():
    """Healthy. After a few tasks, only the nightly one is left."""
    print_label.map(range(15)).get(blocking=True)
    mark()


if __name__ == "__main__":
    import shop_tasks  # A task is known by the name of its module.

    chosen(vars(shop_tasks))()
