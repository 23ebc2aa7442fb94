"""A plain Celery app, for a Redis on this host. While a file called `hang` exists, tasks wait for it to go.

`python tasks.py 20` sends 20 tasks, and waits until they are done.
"""

import os
import sys
import time

from celery import Celery

app = Celery("tasks", broker="redis://127.0.0.1", backend="redis://127.0.0.1")


@app.task
def resize(number):
    while os.path.exists("hang"):
        time.sleep(1)
    time.sleep(0.05)


if __name__ == "__main__":
    for result in [resize.delay(number) for number in range(int(sys.argv[1]))]:
        result.get()
