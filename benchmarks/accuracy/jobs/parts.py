"""The data and the model of every job: tiny, and paced by sleeping, so that many jobs can run at once."""

import hashlib
import time
from pathlib import Path

import faults
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH = 12, 2
WORKERS = int("workers" in faults.OPTIONS)


class Samples(Dataset):
    """A batch takes 0.1 s."""

    def __init__(self, size, place="data"):
        self.size, self.place = size, place

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(0.1 / BATCH)
        factor = faults.reach(self.place)
        inputs = torch.randn(WIDTH, generator=torch.Generator().manual_seed(index))
        return {"inputs": inputs * factor, "labels": inputs.flip(0)}


def training_set(ranks):
    return Samples(faults.STEPS * BATCH * ranks)


def validation_set(ranks):
    batches = faults.PAUSE * 10 if "long-evaluation" in faults.OPTIONS else 12
    return Samples(batches * BATCH * ranks, "evaluation")


def loader(samples, **options):
    return DataLoader(samples, batch_size=BATCH, num_workers=WORKERS, **options)


class Block(nn.Module):
    def __init__(self, can_fail=False):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.can_fail = can_fail and "compile" not in faults.OPTIONS

    def forward(self, inputs):
        hidden = self.up(inputs).relu()
        if self.can_fail:
            hidden = hidden * faults.reach("forward")
            if hidden.requires_grad:
                hidden.register_hook(lambda gradient: gradient * faults.reach("backward"))
        return inputs + self.down(hidden)


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(can_fail=True), Block())


class SlowToSave:
    """Stands in a checkpoint for a large tensor on a slow disk."""

    def __reduce__(self):
        faults.reach("checkpoint", visit=1)
        return int, ()


def write_result(losses, model):
    """Equal for two runs only if every loss and every weight of this rank is, to the bit."""
    weights = [getattr(weight, "_local_tensor", weight) for weight in model.parameters()]
    digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in [*losses, *weights]))
    Path(f"result-{faults.rank()}").write_text(f"{len(losses)} {digest.hexdigest()}")
