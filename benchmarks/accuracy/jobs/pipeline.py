"""A pipeline with one stage on each rank: GPipe, or with the option `1f1b`, one forward and one backward."""

import faults
import parts
import torch
import torch.distributed as dist
from faults import OPTIONS
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    block = parts.Block(can_fail=True)
    stage = PipelineStage(block, rank, ranks, torch.device("cpu"))
    schedule = (Schedule1F1B if "1f1b" in OPTIONS else ScheduleGPipe)(stage, ranks, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
    losses = []
    for step, batch in enumerate(parts.loader(parts.training_set(1)), 1):
        inputs, labels = (batch[name].repeat(ranks, 1) for name in ("inputs", "labels"))
        if rank == 0:
            schedule.step(inputs)
        elif rank == ranks - 1:
            schedule.step(target=labels, losses=losses)
        else:
            schedule.step()
        faults.reach("optimizer")
        optimizer.step()
        optimizer.zero_grad()
        if "barrier" in OPTIONS:
            dist.barrier()
        if step == 12 and "checkpoint" in OPTIONS:
            torch.save({"stage": block.state_dict(), "more": parts.SlowToSave()}, f"stage-{rank}.pt")
    parts.write_result(losses, block)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
