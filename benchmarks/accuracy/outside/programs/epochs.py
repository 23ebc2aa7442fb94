"""A small training job on two ranks, and what may happen before and between its epochs."""

import itertools
import queue
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import torch
import torch.distributed as dist
from common import UPSTREAM, chosen, mark
from torch.utils.file_baton import FileBaton

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
STEPS = 15


def _step(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.2)


def dead_prefetcher():
    """The thread that reads ahead for rank 0 dies as it opens the third epoch's shard."""

    def prefetch(batches, epoch):
        if rank == 0 and epoch == 2:
            mark()
            raise OSError("the shard is damaged")
        for _ in range(STEPS):
            batches.put(torch.randn(4, 8))

    for epoch in itertools.count():
        batches = queue.Queue(2)
        threading.Thread(target=prefetch, args=(batches, epoch), daemon=True).start()
        for _ in range(STEPS):
            _step(batches.get())  # here: dead_prefetcher
        print("epoch", epoch)


def stale_baton():
    """Before its first step, rank 1 waits for a build whose lock file a killed job has left behind."""
    baton = FileBaton(f"build-{rank}.lock")
    if rank == 1:
        Path(baton.lock_file_path).touch()
        mark()
    if baton.try_acquire():
        baton.release()
    else:
        baton.wait()  # here: stale_baton
    while True:
        _step(torch.randn(4, 8))


def long_validation():
    """Healthy. After every third epoch, rank 0 validates for two minutes while rank 1 waits."""
    for epoch in itertools.count(1):
        for _ in range(STEPS):
            _step(torch.randn(4, 8))
        if rank == 0 and epoch % 3 == 0:
            mark()
            for _ in range(1000):
                sample = torch.tensor(list(urlopen(f"{UPSTREAM}/page").read()[:8]), dtype=torch.float)
                with torch.no_grad():
                    model.module(sample)
                time.sleep(0.12)
        dist.barrier()
        print("epoch", epoch)


chosen(globals())()
