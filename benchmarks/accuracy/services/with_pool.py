"""Hands each line that is added to the file `queue` to a pool, and waits for it. An empty line ends it."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from work import work


def kinds():
    with open("queue", "a+") as queue:
        queue.seek(0)
        while (line := queue.readline()) != "\n":
            if line:
                yield line.strip()
            else:
                time.sleep(0.1)


if __name__ == "__main__":
    which, size = sys.argv[1], int(sys.argv[2])
    if which == "multiprocessing":
        with multiprocessing.Pool(size, maxtasksperchild=30) as pool:
            for kind in kinds():
                pool.apply_async(work, [kind]).wait()
    else:
        spawning = multiprocessing.get_context("spawn")
        with ThreadPoolExecutor(size) if which == "threads" else ProcessPoolExecutor(size, spawning) as pool:
            list(pool.map(time.sleep, [0] * size))  # It starts a process only when it has none to spare.
            for kind in kinds():
                pool.submit(work, kind).exception()
