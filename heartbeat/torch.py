"""`attach(model)`: a training job's steps, phases, collectives and waits, from one line.

DDP starts each bucket's all-reduce as backward goes along, and waits for all of them in a callback that
autograd runs when the pass is over. Callbacks run in the order in which they were queued. One queued at the
very start of backward therefore runs when this rank has done all its own work and is about to wait, and one
that it queues in turn runs when the wait is over. No gradient, parameter or communication hook is touched.

`torch.compile` may trace a module's hooks into its graph, where ours cannot run and must not break it. They
then do nothing, and hooks on a few parameters, which autograd calls outside the graph, notice backward instead.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.eval_frame import skip_code

from heartbeat.worker import lockstep, reporter
from heartbeat.worker.lockstep import StepMarks
from heartbeat.worker.safety import complain, reraise_if_from_handler

__all__ = ["attach"]

Model = TypeVar("Model")

_DEEPEST_OUTPUT = 4
_WATCHED_PARAMETERS = 8  # Several, since some may get no gradient.
_hooked: "weakref.WeakKeyDictionary[Any, _ModelHooks]" = weakref.WeakKeyDictionary()
_training = (
    threading.local()
)  # Has `rank` in a thread that runs a model. Other threads' waits hold up no step.


def attach(model: Model) -> Model:
    """Report the training of this model, and return it. Call it on the DistributedDataParallel wrapper.

    Phases are `forward`, `backward` and `allreduce`. A step is a backward pass that synchronizes gradients.
    Of several models, the first one that is trained counts the steps.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"attach() takes a torch.nn.Module, not a {type(model).__name__}")
    wrappers = (m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel))
    module = next(wrappers, model)
    if module not in _hooked:
        others = [hooks for hooks in _hooked.values() if hooks.rank.reporter is reporter.active]
        _hooked[module] = _ModelHooks(module, others[0].rank if others else StepMarks())
    return model


class _Hook:
    """Keeps our faults from the job, and stays behind when the model is pickled or copied."""

    def __init__(self, action: Callable[..., None], when_traced: Callable[[], None] = lambda: None) -> None:
        self._action = torch.compiler.disable(functools.partial(_guarded, action))

        # The compiler calls such a function itself, once, and leaves it out of the graph.
        @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
        def traced() -> bool:
            _guarded(when_traced)
            return True

        self._traced = traced

    def __call__(self, *arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._traced()
        else:
            self._action(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A built-in that takes any arguments and does nothing, so that loading the model needs no heartbeat.
        return getattr, ((), "__init__")


# Called from code that is not being traced, a hook runs as it is. Else it would be compiled on its own.
skip_code(_Hook.__call__.__code__)


def _guarded(action: Callable[..., None], *arguments: Any) -> None:
    try:
        action(*arguments)
    except Exception as error:
        reraise_if_from_handler(error)
        complain(f"attach() cannot follow this model: {type(error).__name__}: {error}")


class _BufferSync:
    """Times DDP's broadcast of buffers before forward, where the peers of a slow loader wait."""

    def __init__(self, module: Any, rank: StepMarks) -> None:
        self._module, self._rank = weakref.ref(module), rank

    def __call__(self) -> None:
        self._rank.begin_wait()
        try:
            self._original()()
        finally:
            self._rank.end_wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._original().func, self._module())

    def _original(self) -> "functools.partial[None]":
        module: Any = self._module()
        return functools.partial(type(module)._sync_buffers, module)


class _ModelHooks:
    def __init__(self, module: Any, rank: StepMarks) -> None:
        self.rank = rank
        self._reporter = rank.reporter
        self._distributed = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        self._counts_steps = False
        self._forward: list[reporter.OpenPhase] = []
        self._backward: reporter.OpenPhase | None = None
        self._count: Callable[[], int] | None = None
        self._module, self._traced = weakref.ref(module), False
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            lockstep.join(torch.distributed.get_rank(), torch.distributed.get_world_size())
            group = getattr(module, "process_group", None) or torch.distributed.group.WORLD
            self._count = _collective_counter(group)
            _time_waits()
        if self._distributed and hasattr(module, "_sync_buffers"):
            module._sync_buffers = _BufferSync(module, rank)
        module.register_forward_pre_hook(_Hook(self._before_forward))
        module.register_forward_hook(_Hook(self._after_forward, self._watch_parameters), always_call=True)

    def _before_forward(self, *_: Any) -> None:
        _training.rank = self.rank
        self._sample()
        self._forward.append(self._reporter.enter("forward"))

    def _after_forward(self, module: Any, _: Any, output: Any) -> None:
        if not self._forward:
            return  # A hook before ours has raised.
        frame = self._forward.pop()
        self._reporter.leave(frame)
        self._sample()
        synchronizes = getattr(module, "require_backward_grad_sync", True)
        begin = functools.partial(
            _guarded, self._begin_backward, frame, threading.get_native_id(), synchronizes
        )
        for node in {tensor.grad_fn for tensor in _tensors(output)} - {None}:
            node.register_prehook(begin)

    def _watch_parameters(self) -> None:
        if self._traced:
            return
        self._traced, module, thread = True, self._module, threading.get_native_id()

        def accumulated(_: Any) -> None:
            self._begin_backward(None, thread, getattr(module(), "require_backward_grad_sync", True), None)

        trained = [parameter for parameter in cast(Any, module()).parameters() if parameter.requires_grad]
        for parameter in trained[:: -max(len(trained) // _WATCHED_PARAMETERS, 1)]:
            parameter.register_post_accumulate_grad_hook(_Hook(accumulated))

    def _begin_backward(
        self, forward: reporter.OpenPhase | None, thread: int, synchronizes: bool, _: Any
    ) -> None:
        if self._backward is not None and self._backward.open:
            return  # Another output of the same pass.
        # On a GPU this is one of autograd's threads, which knows nothing of the caller's open phases.
        parent = self._reporter.open_frame() or (forward.parent if forward else None)
        self._sample()
        self._backward = frame = self._reporter.open("backward", None, parent, thread)
        finish = functools.partial(_guarded, self._end_backward, frame, thread, synchronizes)
        # When backward raises, autograd drops its callbacks without running them.
        weakref.finalize(finish, self._reporter.leave, frame).atexit = False
        _queue(finish)

    def _end_backward(self, backward: reporter.OpenPhase, thread: int, synchronizes: bool) -> None:
        self._reporter.leave(backward)
        self._sample()
        if synchronizes and self._distributed:
            frame = self._reporter.open("allreduce", None, backward.parent, thread)
            self.rank.begin_wait()
            finish = functools.partial(_guarded, self._end_wait, frame, True)
            weakref.finalize(finish, self._end_wait, frame, False).atexit = False
            _queue(finish)
        elif synchronizes:
            self._step()

    def _end_wait(self, frame: reporter.OpenPhase, succeeded: bool) -> None:
        if frame.open:
            self._reporter.leave(frame)
            self.rank.end_wait()
            if succeeded:
                self._step()

    def _step(self) -> None:
        if not self._counts_steps:
            self._counts_steps = not any(p._counts_steps for p in _hooked.values() if p.rank is self.rank)
        if self._counts_steps:
            self.rank.step()

    def _sample(self) -> None:
        if self._count is not None:
            self.rank.count_collectives(self._count())


@functools.cache
def _time_waits() -> None:
    """FSDP2, pipelines and the job's own collectives wait in `Work.wait`. DDP's reducer does not."""
    original = torch.distributed.Work.wait

    def wait(*args: Any, **kwargs: Any) -> Any:
        rank = None if torch.compiler.is_dynamo_compiling() else getattr(_training, "rank", None)
        if rank is None:
            return original(*args, **kwargs)
        rank.time_wait(1)
        try:
            return original(*args, **kwargs)
        finally:
            rank.time_wait(-1)

    skip_code(wait.__code__)
    torch.distributed.Work.wait = functools.wraps(original)(wait)


def _collective_counter(group: Any) -> Callable[[], int] | None:
    """The count is private to torch, and not every backend keeps one."""
    try:
        group._get_sequence_number_for_group()
    except Exception as error:
        reraise_if_from_handler(error)
        return None
    # A group that we kept alive would keep its threads past destroy_process_group.
    weak = weakref.ref(group)
    return lambda: int(alive._get_sequence_number_for_group()) if (alive := weak()) is not None else -1


def _queue(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _tensors(output: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Any]:
    if isinstance(output, torch.Tensor):
        yield output
    elif depth:
        if isinstance(output, Mapping):
            output = list(output.values())
        elif dataclasses.is_dataclass(output):
            output = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
        if isinstance(output, list | tuple):
            for part in output:
                yield from _tensors(part, depth - 1)
