"""Hugging Face's Trainer: its steps, loss, evaluation and checkpoints; and `save_pretrained` in any loop."""

from __future__ import annotations

import os
from typing import Any

from heartbeat.instrument.torch.hooks import TrainingAdapter, argument
from heartbeat.instrument.torch.loss import Origin
from heartbeat.instrument.torch.training import End, Training
from heartbeat.worker import work


class TransformersAdapter(TrainingAdapter):
    """It hooks the handler of the callbacks. A callback of ours would show in the job's logs and checkpoints."""

    package = "transformers"
    versions = ("4.40", "6")

    def install(self) -> None:
        self.when_imported("transformers.trainer", self._hook_trainer)
        self.when_imported("transformers.modeling_utils", self._hook_models)

    def _hook_trainer(self, module: Any) -> None:
        trainer = module.Trainer
        self.follow(trainer, "train", lambda run, /, *args, **kwargs: run.run_framework())
        self.follow(module.CallbackHandler, "on_step_end", _step)
        self.follow(trainer, "training_step", _training_step)
        self.follow(trainer, "evaluation_loop", _evaluate)
        self.follow(trainer, "_save_checkpoint", _save_checkpoint)
        self.follow(trainer, "save_model", _save_model)
        self.follow_phase(trainer, "_load_best_model", "load checkpoint", patient=True)

    def _hook_models(self, module: Any) -> None:
        def save(run: Training, /, *args: Any, **kwargs: Any) -> End | None:
            return run.save(argument(args, kwargs, 1, "save_directory"))

        self.follow(module.PreTrainedModel, "save_pretrained", save)


def _step(run: Training, /, *args: Any, **kwargs: Any) -> None:
    run.step(argument(args, kwargs, 2, "state").global_step)


def _training_step(run: Training, /, *args: Any, **kwargs: Any) -> End:
    # What the Trainer logs will not do: by default it replaces a NaN by the mean of the earlier losses.
    return lambda loss, error: run.losses.add(loss, Origin.FRAMEWORK)


def _evaluate(run: Training, /, *args: Any, **kwargs: Any) -> End:
    finish, leave = run.run_framework(trains=False), run.phase("evaluate")

    def end(output: Any, error: BaseException | None) -> None:
        if leave:
            leave(output, error)
        finish(output, error)
        loss = (getattr(output, "metrics", None) or {}).get("eval_loss")
        if isinstance(loss, float):
            work.numbers({"eval_loss": loss})

    return end


def _save_checkpoint(run: Training, trainer: Any, /, *args: Any, **kwargs: Any) -> End | None:
    return run.save(os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}"))


def _save_model(run: Training, trainer: Any, /, *args: Any, **kwargs: Any) -> End | None:
    return run.save(argument(args, kwargs, 0, "output_dir") or trainer.args.output_dir)
