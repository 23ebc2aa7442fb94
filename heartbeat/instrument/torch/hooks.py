"""Hooks that `torch.compile` leaves alone, for torch and for the frameworks built on it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _find_builtin, _register_builtin

from heartbeat.instrument.adapter import Adapter
from heartbeat.instrument.torch import training
from heartbeat.instrument.torch.training import Training


class TrainingAdapter(Adapter):
    """The compiler meets a hook in two ways, and neither may change what it compiles.

    It may trace through the hook as part of its caller. The hook then does nothing, and leaves no trace in the
    graph. Or the hook is called between two graphs, where the compiler would take it for more code to compile.
    So it is told to skip our wrappers, and is switched off while a hook runs.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.on_off(training.close)
        self.when_imported("torch._dynamo.eval_frame", self._skip_wrappers)

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        guarded = super().guard(function)

        def uncompiled(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return None
            compiler = set_eval_frame(None)
            try:
                return guarded(*args, **kwargs)
            finally:
                set_eval_frame(compiler)

        return uncompiled

    def _skip_wrappers(self, eval_frame: Any) -> None:
        for wrapper in (self.guard(len), self.around(lambda: None, None, None)):
            eval_frame.skip_code(wrapper.__code__)

    def follow(self, owner: Any, name: str, begin: Callable[..., training.End | None], *exports: str) -> None:
        """Call `end = begin(training, *args, **kwargs)` before that function, and `end(result, error)` after.

        `exports` are the modules that may already have imported the function under the same name.
        """
        original = getattr(owner, name)

        def before(*args: Any, **kwargs: Any) -> training.End | None:
            run = training.current()
            return None if run is None else begin(run, *args, **kwargs)

        self.wrap(owner, name, before, _end)
        # TorchScript knows `torch.save` and `backward` by their identity, and cannot compile their source.
        if operator := _find_builtin(original):
            _register_builtin(getattr(owner, name), operator)
        for module in map(sys.modules.get, exports):
            if module is not None and vars(module).get(name) is original:
                self.patch(module, name, lambda _: getattr(owner, name))

    def follow_phase(self, owner: Any, name: str, phase: str, *exports: str, patient: bool = False) -> None:
        """Once the process reports, that function is a phase. A patient one has the start-up timeout."""

        def begin(run: Training, /, *args: Any, **kwargs: Any) -> training.End | None:
            return run.phase(phase, patient) if run.reports else None

        self.follow(owner, name, begin, *exports)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    """An argument of a hooked call, however it was passed. None if it was not."""
    return args[index] if index < len(args) else kwargs.get(name)


def _end(end: training.End | None, result: Any, error: BaseException | None) -> None:
    if end is not None:
        end(result, error)
