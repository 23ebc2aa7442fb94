"""DistributedDataParallel under torchrun, with a loop of the user's own."""

import contextlib
import gc

import faults
import parts
import torch
import torch.distributed as dist
from faults import OPTIONS
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel


def slow_backend(graph, example_inputs):
    faults.reach("compile", visit=2)
    return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)


def evaluate(model):
    with torch.no_grad():
        for batch in parts.loader(parts.validation_set(1)):
            mse_loss(model(batch["inputs"]), batch["labels"])


def log(loss):
    if faults.strikes("extra-barrier"):
        dist.barrier()
    if faults.strikes("other-collective"):
        dist.broadcast(loss, 0)
    else:
        dist.all_reduce(loss)


def main():
    faults.reach("start", visit=1)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    network = parts.network()
    if "buffers" in OPTIONS:
        network.append(torch.nn.BatchNorm1d(parts.WIDTH))
    model = wrapped = DistributedDataParallel(network, bucket_cap_mb=0.002 if "buckets" in OPTIONS else None)
    if "compile" in OPTIONS:
        model = torch.compile(model, backend=slow_backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    samples = parts.training_set(ranks)
    if "uneven" in OPTIONS and rank == ranks - 1:
        samples.size = 10 * parts.BATCH * ranks
    loader = parts.loader(samples, sampler=torch.utils.data.DistributedSampler(samples))
    losses = []
    with wrapped.join(enable="join" in OPTIONS):
        for step, batch in enumerate(loader, 1):
            if "compile" in OPTIONS and step == 12:
                batch = {name: tensor[:1] for name, tensor in batch.items()}  # A new shape compiles again.
            accumulates = "accumulate" in OPTIONS and step % 4
            with wrapped.no_sync() if accumulates else contextlib.nullcontext():
                loss = mse_loss(model(batch["inputs"]), batch["labels"])
                loss.backward()
            losses.append(loss.detach().clone())
            if accumulates:
                continue
            faults.reach("optimizer")
            optimizer.step()
            optimizer.zero_grad()
            if "log" in OPTIONS:
                log(loss.detach())
            if "barrier" in OPTIONS and not faults.strikes("skipped-barrier"):
                dist.barrier()
            if step == 12 and rank == 0 and "checkpoint" in OPTIONS:
                torch.save({"model": network.state_dict(), "more": parts.SlowToSave()}, "model.pt")
            if step == 12 and rank == 0 and "evaluation" in OPTIONS:
                evaluate(network)
    if "uneven" in OPTIONS and "join" not in OPTIONS and faults.strikes("uneven", visit=1):
        dist.barrier()
    # torch 2.13 can deadlock if the wrapper is the last to hold the group: it joins gloo's threads with the GIL held.
    del model, wrapped
    gc.collect()
    dist.destroy_process_group()
    faults.reach("end", visit=1)
    parts.write_result(losses, network)


if __name__ == "__main__":
    main()
