"""A loop of the user's own under Accelerate."""

import faults
import parts
import torch
from accelerate import Accelerator
from faults import OPTIONS
from torch.nn.functional import mse_loss


def main():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4 if "accumulate" in OPTIONS else 1)
    ranks = accelerator.num_processes
    network = parts.network()
    model, optimizer, training, validation = accelerator.prepare(
        network,
        torch.optim.AdamW(network.parameters(), lr=0.001),
        parts.loader(parts.training_set(ranks)),
        parts.loader(parts.validation_set(ranks)),
    )
    accelerator.register_save_state_pre_hook(lambda *_: faults.reach("checkpoint", visit=1))
    losses = []
    for step, batch in enumerate(training, 1):
        with accelerator.accumulate(model):
            loss = mse_loss(model(batch["inputs"]), batch["labels"])
            accelerator.backward(loss)
            faults.reach("optimizer")
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        if faults.strikes("extra-gather"):
            accelerator.gather(loss.detach())
        if step == 12 and "evaluation" in OPTIONS:
            for held_out in validation:
                with torch.no_grad():
                    accelerator.gather_for_metrics(model(held_out["inputs"]))
        if step == 12 and "checkpoint" in OPTIONS:
            accelerator.save_state("checkpoint")
    parts.write_result(losses, network)
    accelerator.end_training()


if __name__ == "__main__":
    main()
