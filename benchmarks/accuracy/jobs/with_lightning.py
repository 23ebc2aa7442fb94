"""Lightning's Trainer. Without torchrun it starts the other ranks itself, DEVICES in all."""

import os

import faults
import parts
import torch
from faults import OPTIONS
from torch.nn.functional import mse_loss

if "old-name" in OPTIONS:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

losses = []


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = parts.network()
        if "compile" in OPTIONS:
            self.network.compile(backend="aot_eager")

    def training_step(self, batch, batch_index):
        loss = mse_loss(self.network(batch["inputs"]), batch["labels"])
        if faults.strikes("extra-log"):
            self.log("outlier", loss, sync_dist=True, prog_bar=True)
        losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_index):
        self.log("val_loss", mse_loss(self.network(batch["inputs"]), batch["labels"]), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["more"] = parts.SlowToSave()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.001)


def main():
    devices, nodes = int(os.environ["DEVICES"]), int(os.environ.get("NODES", "1"))
    saves = "checkpoint" in OPTIONS
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        num_nodes=nodes,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=4 if "accumulate" in OPTIONS else 1,
        val_check_interval=12,
        limit_val_batches=None if "evaluation" in OPTIONS else 0,
        enable_checkpointing=saves,
        callbacks=[pl.callbacks.ModelCheckpoint("out", every_n_train_steps=12)] if saves else [],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, ranks = Model(), devices * nodes
    trainer.fit(model, parts.loader(parts.training_set(ranks)), parts.loader(parts.validation_set(ranks)))
    parts.write_result(losses, model)


if __name__ == "__main__":
    main()
