"""Clients of Dask clusters on loopback."""

import time

from common import chosen, mark
from distributed import Client, as_completed

LOCAL = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


def no_workers():
    """A scheduler was started, but no worker."""
    with Client(n_workers=0, **LOCAL) as client:
        mark()
        print(client.submit(abs, -1).result())  # here: no_workers


def slow_results():
    """Healthy. It prints the results as they come, one in 5 s."""

    def increment(number):
        time.sleep(5)
        return number + 1

    with Client(n_workers=1, **LOCAL) as client:
        mark()
        for future in as_completed(client.map(increment, range(80))):
            print(future.result())


if __name__ == "__main__":
    chosen(globals())()
