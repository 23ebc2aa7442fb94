"""Accelerate: the loss and the checkpoints of a loop that the job writes itself."""

from __future__ import annotations

from typing import Any

from heartbeat.instrument.torch.hooks import TrainingAdapter, argument
from heartbeat.instrument.torch.loss import Origin
from heartbeat.instrument.torch.training import End, Training


class AccelerateAdapter(TrainingAdapter):
    """Its optimizer calls torch's only when gradients are synchronized, so torch's adapter counts the steps."""

    package = "accelerate"
    versions = ("0.30", "2")

    def install(self) -> None:
        self.when_imported("accelerate.accelerator", self._hook_accelerator)

    def _hook_accelerator(self, module: Any) -> None:
        accelerator = module.Accelerator
        self.follow(accelerator, "backward", _backward)
        self.follow(accelerator, "save_state", lambda run, /, *args, **kwargs: run.save(None))
        self.follow(accelerator, "save_model", _save_model)
        self.follow_phase(accelerator, "load_state", "load checkpoint", patient=True)


def _backward(run: Training, /, *args: Any, **kwargs: Any) -> None:
    run.losses.add(argument(args, kwargs, 1, "loss"), Origin.ACCELERATE, averaged=True)


def _save_model(run: Training, /, *args: Any, **kwargs: Any) -> End | None:
    return run.save(argument(args, kwargs, 2, "save_directory"))
