"""A plain DDP job for CPUs. While a file called `hang` exists, the loader of rank 1 waits for it to go."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        while dist.get_rank() == 1 and os.path.exists("hang"):
            time.sleep(1)
        time.sleep(0.005)
        return torch.randn(32)


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in DataLoader(Samples(), batch_size=16):
    optimizer.zero_grad()
    (model(batch) - batch[:, :1]).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
