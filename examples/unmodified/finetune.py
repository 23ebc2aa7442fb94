"""A plain job of Hugging Face's Trainer. While a file called `hang` exists, its loader waits for it to go."""

import os
import time

import torch
from transformers import Trainer, TrainingArguments


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        while os.path.exists("hang"):
            time.sleep(1)
        time.sleep(0.005)
        return {"inputs": torch.randn(32)}


class Model(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": (super().forward(inputs) - inputs[:, :1]).square().mean()}


arguments = TrainingArguments("output", use_cpu=True, save_strategy="no", report_to=[])
Trainer(Model(32, 1), arguments, train_dataset=Samples()).train()
