"""Jobs on a Dask cluster of one worker process, on loopback."""

import time
from urllib.request import urlopen, urlretrieve

from common import UPSTREAM, chosen, mark, page
from distributed import Client, as_completed, get_client


def load(number):
    time.sleep(0.2)
    return len(urlopen(page(number)).read())  # here: silent_partition


def silent_partition(client):
    print(client.gather(client.map(load, range(31))))


def summarize():
    parts = get_client().map(load, range(4), pure=False)
    mark()
    return [part.result() for part in as_completed(parts)]  # here: task_in_task


def task_in_task(client):
    """The worker's only thread waits for tasks that need it."""
    print(client.gather(client.map(load, range(20))))
    print(client.submit(summarize).result())


def long_graph(client):
    """Healthy. The script waits in one call while the tasks run."""
    parts = client.map(time.sleep, [0.5] * 800, pure=False)
    mark()
    client.gather(parts)


def unknown_resource(client):
    """A task asks for a resource that no worker has."""
    print(client.gather(client.map(load, range(20))))
    mark()
    print(client.submit(load, 21, resources={"GPU": 1}).result())  # here: unknown_resource


def one_long_task(client):
    """Healthy. The last task downloads for ten minutes."""
    print(client.gather(client.map(load, range(20))))
    mark()
    print(client.submit(urlretrieve, f"{UPSTREAM}/file", "archive").result())


if __name__ == "__main__":
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as started:
        chosen(globals())(started)
