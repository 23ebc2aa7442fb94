"""Hugging Face's Trainer."""

import os

import faults
import parts
import torch
from faults import OPTIONS
from transformers import Trainer, TrainerCallback, TrainingArguments

losses = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = parts.network()

    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(self.network(inputs), labels)}

    def state_dict(self, *arguments, **options):
        faults.reach("checkpoint", visit=1)
        return super().state_dict(*arguments, **options)


class Logger(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            losses.append(torch.tensor(logs["loss"]))

    def on_step_end(self, args, state, control, **_):
        faults.reach("callback")


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    accumulation = 4 if "accumulate" in OPTIONS else 1
    arguments = TrainingArguments(
        output_dir="out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=faults.STEPS // accumulation,
        per_device_train_batch_size=parts.BATCH,
        per_device_eval_batch_size=parts.BATCH,
        gradient_accumulation_steps=accumulation,
        dataloader_num_workers=parts.WORKERS,
        eval_strategy="steps" if "evaluation" in OPTIONS else "no",
        eval_steps=12,
        save_strategy="steps" if "checkpoint" in OPTIONS else "no",
        save_steps=12,
        logging_steps=5,
        report_to=[],
        disable_tqdm=True,
        torch_compile_backend="aot_eager" if "compile" in OPTIONS else None,
    )
    model = Model()
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=parts.training_set(ranks),
        eval_dataset=parts.validation_set(ranks),
        callbacks=[Logger()],
    )
    trainer.train()
    faults.reach("end", visit=1)
    parts.write_result(losses, model)


if __name__ == "__main__":
    main()
