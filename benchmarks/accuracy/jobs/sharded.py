"""FSDP2; or with the option `mesh`, FSDP2 and tensor parallelism on a mesh that is two ranks wide."""

import faults
import parts
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from faults import OPTIONS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss


def main():
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    model = parts.network()
    if "mesh" in OPTIONS:
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in model:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    else:
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",))
    replicas = mesh["dp"]
    for module in (*model, model):
        fully_shard(module, mesh=replicas)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = parts.training_set(replicas.size())
    sampler = torch.utils.data.DistributedSampler(samples, replicas.size(), replicas.get_local_rank())
    losses = []
    for step, batch in enumerate(parts.loader(samples, sampler=sampler), 1):
        accumulates = "accumulate" in OPTIONS and step % 4 != 0
        model.set_requires_gradient_sync(not accumulates)
        loss = mse_loss(model(batch["inputs"]), batch["labels"])
        loss.backward()
        losses.append(loss.detach())
        if accumulates:
            continue
        faults.reach("optimizer")
        optimizer.step()
        optimizer.zero_grad()
        if faults.strikes("extra-barrier"):
            dist.barrier()
        if step == 12 and "checkpoint" in OPTIONS:
            state = {"model": model.state_dict(), f"more-{dist.get_rank()}": parts.SlowToSave()}
            dcp.save(state, checkpoint_id="checkpoint")
        if step == 12 and "evaluation" in OPTIONS:
            with torch.no_grad():
                for held_out in parts.loader(parts.validation_set(1)):
                    model(held_out["inputs"])
            model.reshard()
    parts.write_result(losses, model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
