"""Healthy scripts that wait for something slow."""

import contextlib
import json
import queue
import subprocess
import threading
import time
from multiprocessing.managers import BaseManager
from pathlib import Path
from urllib.request import urlopen

from common import UPSTREAM, chosen, mark

tasks, results = queue.Queue(), queue.Queue()


class Queues(BaseManager):
    def __init__(self):
        super().__init__(("127.0.0.1", 8200), b"trial")


Queues.register("tasks", lambda: tasks)
Queues.register("results", lambda: results)


def _connected():
    manager = Queues()
    for _ in range(600):
        with contextlib.suppress(ConnectionError):
            manager.connect()
            return manager
        time.sleep(0.5)
    raise TimeoutError("the manager never listened")


def draining_threads():
    """The main thread has returned. Five threads work off the rest of a queue, at 5 s a task."""

    def drain():
        with contextlib.suppress(queue.Empty):
            while True:
                print("task", tasks.get_nowait())
                time.sleep(5)

    for task in range(400):
        tasks.put(task)
    for _ in range(5):
        threading.Thread(target=drain).start()
    time.sleep(5)
    mark()


def task_master():
    """It offers tasks through a manager, and collects a result from another host every 8 s."""
    with Queues() as manager:
        offered, done = manager.tasks(), manager.results()
        for task in range(50):
            offered.put(task)
        mark()
        for _ in range(50):
            print(done.get(timeout=120))


def remote_worker():
    """Not watched: the other host of `task_master`."""
    manager = _connected()
    for _ in range(50):
        task = manager.tasks().get()
        time.sleep(8)
        manager.results().put(task**2)


def queue_client():
    """It takes messages from another host's manager, which has ten, and then none for a long time."""
    messages = _connected().tasks()
    for _ in range(10):
        print(messages.get())
        time.sleep(0.5)
    mark()
    while True:
        print(messages.get())


def remote_manager():
    """Not watched: the other host of `queue_client`."""
    for number in range(10):
        tasks.put(number)
    Queues().get_server().serve_forever()


def backup():
    """It waits for `tar`, which is slowed to 1 MB a second and says nothing."""
    with Path("disk.img").open("wb") as image:
        image.truncate(400_000_000)
    command = "tar --checkpoint=100 --checkpoint-action=sleep=1 -czf backup.tar.gz disk.img"
    tar = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    mark()
    print(tar.wait())


def limited_step():
    """It gives a step an hour, of which the step's download takes ten minutes."""
    step = subprocess.Popen(["curl", "-sSo", "scene", f"{UPSTREAM}/file"], stdout=subprocess.PIPE)
    mark()
    print(step.communicate(timeout=3600))


def job_status():
    """It asks every 5 s whether another host's job is done, which takes five minutes."""
    mark()
    while (status := json.load(urlopen("http://127.0.0.1:8200/job"))) != "done":
        print(status)
        time.sleep(5)


if __name__ == "__main__":
    chosen(globals())()
