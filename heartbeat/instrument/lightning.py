"""Lightning, imported as `lightning` or as `pytorch_lightning`: steps, loss, evaluation and checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from heartbeat.instrument.torch.hooks import TrainingAdapter, argument
from heartbeat.instrument.torch.loss import Origin
from heartbeat.instrument.torch.training import End, Training


class LightningAdapter(TrainingAdapter):
    """It adds no callback: one would be pickled with the Trainer, and some strategies and checks count them."""

    versions = ("2.0", "3")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.package = "lightning" if "lightning" in sys.modules else "pytorch_lightning"
        self._counted: int | None = None

    def install(self) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            self.when_imported(package, self._hook_trainer)
        self.when_imported("lightning.fabric", self._hook_fabric)

    def _hook_trainer(self, package: Any) -> None:
        loops = package.loops
        self.follow(package.Trainer, "_run", self._run)
        self.follow(package.Trainer, "save_checkpoint", self._save_checkpoint)
        self.follow(package.strategies.Strategy, "training_step", self._training_step)
        self.follow(
            loops._TrainingEpochLoop, "on_advance_end", lambda run, loop, /, *_: self._step(run, loop.trainer)
        )
        self.follow_phase(loops._EvaluationLoop, "run", "evaluate")
        self.follow_phase(loops._PredictionLoop, "run", "predict")

    def _hook_fabric(self, package: Any) -> None:
        def save(run: Training, /, *args: Any, **kwargs: Any) -> End | None:
            return run.save(argument(args, kwargs, 1, "path"))

        self.follow(package.Fabric, "save", save)

    def _run(self, run: Training, trainer: Any, /, *args: Any, **kwargs: Any) -> End:
        self._counted = None
        return run.run_framework()

    def _training_step(self, run: Training, strategy: Any, /, *args: Any, **kwargs: Any) -> End:
        if self._counted is None:
            self._counted = strategy.lightning_module.global_step  # Not 0 if the run was resumed.

        def end(output: Any, error: BaseException | None) -> None:
            loss = output.get("loss") if isinstance(output, Mapping) else output
            run.losses.add(loss, Origin.FRAMEWORK, averaged=True)

        return end

    def _step(self, run: Training, trainer: Any) -> None:
        """While gradients accumulate, a batch is no step."""
        if self._counted is not None and (step := trainer.global_step) != self._counted:
            self._counted = step
            run.step(step)

    def _save_checkpoint(self, run: Training, trainer: Any, /, *args: Any, **kwargs: Any) -> End | None:
        self._step(run, trainer)  # Callbacks save before the loop has ended the step.
        return run.save(argument(args, kwargs, 0, "filepath"))
