"""A small training job on two ranks, and what may hold it up before its first step."""

import itertools
import os
import time
from urllib.request import urlretrieve

import torch
import torch.distributed as dist
from common import UPSTREAM, chosen, mark
from torch.utils.data import DataLoader, DistributedSampler

rank = int(os.environ["RANK"])


def wrong_store():
    """The ranks meet at a store of their own, and rank 1 has the wrong port for it."""
    if rank == 1:
        mark()
    store = dist.TCPStore("127.0.0.1", 8200 + rank, 2, is_master=rank == 0)  # here: wrong_store
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)


def first_download():
    """Healthy. Rank 0 downloads the data for ten minutes, and rank 1 waits for it."""
    dist.init_process_group("gloo")
    if rank == 0:
        mark()
        urlretrieve(f"{UPSTREAM}/file", "digits")
    dist.barrier()


chosen(globals())()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.randn(64, 8)
sampler = DistributedSampler(data)
for epoch in itertools.count():
    sampler.set_epoch(epoch)
    for batch in DataLoader(data, 4, sampler=sampler):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.2)
