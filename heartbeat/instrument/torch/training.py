"""One process's training, as all its adapters report it: steps, phases and checkpoints, each counted once."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from heartbeat.instrument import for_loop
from heartbeat.instrument.torch.loss import Losses
from heartbeat.instrument.torch.passes import Passes
from heartbeat.worker import reporter, work
from heartbeat.worker.record import layout
from heartbeat.worker.unpatched import monotonic

# What follows a hooked call: it gets the call's result, and its exception or None.
End = Callable[[Any, "BaseException | None"], object]

CHECKPOINT, DATA, FIRST_BATCH = "checkpoint", "data", "first batch"
# The processes that torch starts for a rank. They load data and save checkpoints, but are not ranks.
# Those of vLLM are idle for any time between requests, and have an adapter of their own.
_HELPERS = ("torch.utils.data.", "torch.distributed.checkpoint.", "torchdata.", "vllm.")


class Training:
    def __init__(self) -> None:
        self.losses, self.passes = Losses(), Passes()
        self.before_step: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None
        self.exhausted = False  # A loader has run out, and nothing has been fetched since.
        self.steps = 0
        self.attached = False
        # An attached model may be updated by hand. Until an optimizer steps, its backward passes are the steps.
        self._by_hand: weakref.ref[Any] | None = None
        self._counted_by_backward = False
        # While one of them runs the loop, it counts the steps, and the optimizer does not.
        self.frameworks = 0
        self._saves: set[object] = set()  # Those under way. One checkpoint is often made of several.
        self._interlude: reporter.OpenPhase | None = None

    @property
    def reports(self) -> bool:
        return reporter.active is not None

    @property
    def in_interlude(self) -> bool:
        return self._interlude is not None

    @property
    def saves(self) -> bool:
        return bool(self._saves)

    @property
    def rests_after_loader(self) -> bool:
        """Nothing tells the last epoch from the others, so a loader that runs out may be the end of the training.

        A rank stays watched, as its peers wait for it. So does a job with calls of its own, which can say `idle`.
        """
        if self.frameworks or not self.steps:
            return not self.frameworks
        return not (self.attached or work.explicit() or reporter.current().record.notes["lockstep"])

    def step(self, number: int | None = None) -> None:
        self.end_interlude()
        self.steps += 1
        self.passes.stepping_thread = threading.get_ident()
        self.before_step()
        work.step(number)
        self.losses.report()

    def attach(self, model: Any) -> None:
        """The job has called `attach`, so its own calls count no steps from now on."""
        if not self.attached:
            self.attached, self._by_hand = True, weakref.ref(model)
            reporter.current().counts_calls = False

    def backward_ended(self) -> None:
        self.after_backward()
        synchronized = self._by_hand and getattr(self._by_hand(), "require_backward_grad_sync", True)
        if synchronized and not self.frameworks:
            self._counted_by_backward = True
            self.step()

    def optimizer_stepped(self) -> None:
        if not self.frameworks and not self._counted_by_backward:
            self.step()
        self._by_hand, self._counted_by_backward = None, False

    def innermost(self) -> str:
        """The name of this thread's phase."""
        frame = reporter.active and reporter.active.open_frame()
        return str(frame.reporter.record.notes["phases"][frame.phase]) if frame else ""

    def phase(self, name: str, patient: bool = False) -> End | None:
        """Open it, unless the job or another adapter has just done so."""
        active = reporter.active or reporter.current()
        if active.innermost.get() is not None and self.innermost() == name:
            return None
        if patient:
            active.make_patient(name)
        frame = active.enter(name)
        return lambda result, error: active.leave(frame)

    def begin_interlude(self, name: str) -> None:
        """Until the next step, the process does something else, which gets the start-up timeout."""
        self.end_interlude()
        self._interlude = work.enter(name, patient=True)

    def rest(self) -> None:
        """The loop has ended. What follows may take any time, unless there are peers that it could hold up."""
        self.end_interlude()
        if self.innermost():
            return  # The loop was part of a task or a phase, whose deadline goes on.
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self._interlude = reporter.current().enter(None)
        elif self.steps or work.explicit() or not for_loop.caller_is_in_while_loop():
            self.begin_interlude("after training")  # Else it has served a request, and `review_rest` decides.

    def review_rest(self, operations: set[str], latest: set[str]) -> None:
        """For a rank, with the arguments of `may_await_work`. A framework's loop serves no requests."""
        if self.frameworks:
            self.passes.end_rest()
        else:
            self.passes.review_rank(operations, latest)

    def end_interlude(self) -> None:
        if self._interlude is not None:
            work.leave(self._interlude)
            self._interlude = None

    def run_framework(self, trains: bool = True) -> End:
        """A framework's own loop begins."""
        self.frameworks += 1
        if trains:
            self.begin_interlude("first step")

        def end(result: Any, error: BaseException | None) -> None:
            self.frameworks -= 1
            if not self.frameworks:
                self.rest()

        return end

    def save(self, path: Any) -> End | None:
        """A checkpoint is written by this call. If `path` is None, the call may return it."""
        if not self.reports:
            return None
        saved, leave = self.begin_save(), self.phase(CHECKPOINT, patient=True)

        def end(result: Any, error: BaseException | None) -> None:
            if leave:
                leave(result, error)
            saved(result if path is None else path, error)

        return end

    def begin_save(self) -> End:
        """The result takes the path, in any thread, once the checkpoint is whole or has failed."""
        active, token = reporter.current(), object()
        step, is_part = active.step, bool(self._saves)
        self._saves.add(token)

        def saved(path: Any, error: BaseException | None) -> None:
            self._saves.discard(token)
            if error is None and not is_part:
                where = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
                active.record.note(checkpoint=[monotonic(), step, layout.clip(where, layout.TEXT_BYTES)])

        return saved

    def note_device(self, tensor: Any) -> None:
        """Say which GPU this is. A tensor that is on it shows that asking will not initialize CUDA."""
        if getattr(tensor, "is_cuda", False):
            if uuid := getattr(torch.cuda.get_device_properties(tensor.device), "uuid", None):
                work.attribute("device", f"GPU-{uuid}")


_of_this_process: list[Training | None] = []  # Empty until the first hook runs.
os.register_at_fork(after_in_child=_of_this_process.clear)


def current() -> Training | None:
    """None in a process that only helps a rank. Asking does not register the process."""
    if not _of_this_process:
        _of_this_process.append(None if _is_helper() else Training())
    return _of_this_process[0]


def stand_aside() -> None:
    """Another adapter reports for this process, which does no training."""
    close()
    _of_this_process[:] = [None]


def close() -> None:
    """An adapter has turned itself off, and will not end what it began."""
    if _of_this_process and (run := _of_this_process[0]):
        run.frameworks = 0
        run.end_interlude()


def _is_helper() -> bool:
    module = sys.modules.get("multiprocessing.process")
    target = getattr(module and module.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).startswith(_HELPERS)
