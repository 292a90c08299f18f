"""Step parameters in buckets while backward is still running, so that few gradients are alive at once."""

import math
import threading
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._matrices.spread import spread_of_param
from .._step.request import GroupSnapshot
from .._tensors.overlap import overlapping_runs
from .._tensors.unwrap import is_dtensor, local
from .._torch_private import add_gradient_hook, as_one_step, disable_dynamo, gradient_hooks, without_observers
from . import misuse, stepping
from .backward_checks import (
    EditDetector,
    LateReadDetector,
    refuse_options_that_need_all_gradients,
    storage_range,
)
from .context import Context
from .core import IN_BACKWARD
from .requests import all_params, make_request, name_of

BUCKET_BYTES = 16 << 20


@contextmanager
def stepping_in_backward(context: Context, run_step_hooks: bool) -> Iterator[None]:
    """Hook every trained parameter for a `with` statement. Inside `step()`, torch runs the step hooks."""
    core = context.core
    core.scope.refuse("step_in_backward()")
    refuse_options_that_need_all_gradients(context)
    with ExitStack() as stack:
        if run_step_hooks:
            stack.enter_context(as_one_step(context.optimizer))
        buckets = Buckets(context)
        for param in buckets.trained:
            if any(isinstance(hook, Buckets) for hook in gradient_hooks(param)):
                raise RuntimeError(
                    f"{name_of(context.optimizer, param)} is already in another optimizer's "
                    "step_in_backward(), and only one of them could use its gradient. Give it to one "
                    "optimizer, or use an ordinary step()."
                )
            stack.enter_context(add_gradient_hook(param, buckets))
        stack.callback(setattr, core.scope, "name", None)
        core.scope.name, core.stepped_in_backward = IN_BACKWARD, True
        with buckets.late_reads or nullcontext():
            yield
        buckets.finish()


class Buckets:
    """The hook that autograd calls for each finished gradient. It steps each bucket that fills up."""

    @disable_dynamo
    def __init__(self, context: Context) -> None:
        self._context = context
        self._params = all_params(context.optimizer)
        self._positions: dict[int, list[int]] = {}  # By id. A parameter may be listed twice.
        for position, param in enumerate(self._params):
            self._positions.setdefault(id(param), []).append(position)
        self._group_ends = list(accumulate(len(group["params"]) for group in context.optimizer.param_groups))
        distinct = list({id(param): param for param in self._params if not is_lazy(param)}.values())
        self.trained = [param for param in distinct if param.requires_grad and param.is_leaf]
        self._must_wait = _ids_that_must_wait(context, distinct)
        # A gradient is ready only on the stream that made it, so each stream fills a bucket of its own.
        # A bucket is a list of parameters, with the bytes that their gradients count for.
        self._buckets: dict[Hashable, tuple[list[Tensor], int]] = {}
        self._stepped: set[int] = set()  # The parameters' ids.
        self._edits = EditDetector()
        # Watching every op is slow, so it is done once, and again when more or fewer layers are trained.
        is_checked = context.core.params_checked_for_late_reads == len(self.trained)
        self.late_reads = None if is_checked else LateReadDetector(context.optimizer)
        self._has_witness = False
        self._lock = threading.Lock()  # Autograd runs each device's hooks in a thread of their own.
        # Read at the first gradient, since the user may set a learning rate just before `backward()`.
        self._groups: GroupSnapshot | None = None

    @disable_dynamo
    def __call__(self, param: Tensor) -> None:
        grad = param.grad
        if grad is None or id(param) in self._must_wait:
            return
        with self._lock:
            self._refuse_second_step(param)
            self._read_groups()
            self._edits.watch(param, grad)
            size = grad.numel() * grad.itemsize  # A DTensor's whole size, so that all ranks cut alike.
            if not self._has_witness and size < BUCKET_BYTES // 16:
                # One small gradient waits for the end. If every gradient were gone by then, code that clips
                # them all would find nothing to change, and we could not notice it.
                self._has_witness = True
                return
            stream = _producing_stream(param)
            if stream is not None and is_dtensor(grad) and not grad.is_cpu:
                # FSDP2 may have allocated it on another stream, and counts on `.grad` to keep it alive.
                local(grad).record_stream(stream)
            bucket, filled = self._buckets.pop((param.device, stream), ([], 0))
            bucket.append(param)
            # A bucket has room for a matrix for each rank, or the other ranks would wait for the first.
            filled += math.ceil(min(size, BUCKET_BYTES) / self._ranks_that_share_work(param))
            if filled < BUCKET_BYTES:
                self._buckets[param.device, stream] = bucket, filled
                return
            if stream is not None and param.is_cpu:  # FSDP2 may still be copying an offloaded gradient.
                stream.synchronize()
            self._step([param for param in bucket if id(param) not in self._stepped])
            if self.late_reads:
                self.late_reads.watch(bucket)

    @disable_dynamo
    def finish(self) -> None:
        """Step every parameter that still has a gradient, whether or not the hook has seen it."""
        left = [param for param in self._params if param.grad is not None]
        with stepping.announcing_refusals(self._context):
            for param in self._edits.edited_params():
                raise RuntimeError(
                    f"The gradient of {name_of(self._context.optimizer, param)} was changed after "
                    "backward(), when step_in_backward() may already have used and freed the others. Take "
                    "zero_grad() and clipping out of the block. To clamp gradients, use max_grad_value."
                )
            for param in left:
                self._refuse_second_step(param)
        self._step(left)
        stepping.end(self._context, self._read_groups())
        if self._stepped:
            self._context.core.params_checked_for_late_reads = len(self.trained)

    def _read_groups(self) -> GroupSnapshot:
        if self._groups is None:
            context = self._context
            with stepping.announcing_refusals(context), context.core.driver.lock, without_observers():
                self._groups = stepping.begin(context)
        return self._groups

    def _ranks_that_share_work(self, param: Tensor) -> int:
        """More than 1 only for Muon's sharded matrices, each of which is orthogonalised by a single rank."""
        if not is_dtensor(param):
            return 1
        group = bisect_right(self._group_ends, self._positions[id(param)][0])
        spread = spread_of_param(param, self._read_groups().setups[group].rule.recipe)
        return spread.ranks if spread else 1

    def _refuse_second_step(self, param: Tensor) -> None:
        if id(param) in self._stepped:
            raise RuntimeError(
                f"{name_of(self._context.optimizer, param)} got another gradient after step_in_backward() "
                "had stepped it. Call backward() once in the block, and checkpoint with use_reentrant=False."
            )

    def _step(self, params: list[Tensor]) -> None:
        context = self._context
        positions = tuple(sorted({position for param in params for position in self._positions[id(param)]}))
        # Under a dispatch mode, a step would take no kernel. Two optimizers may each have one in force.
        with context.core.driver.lock, without_observers():
            request = make_request(context.optimizer, self._read_groups(), self._params, positions)
            # `zero_grads` must not act, since a gradient may be a view of one that backward still needs.
            context.core.driver.step(request, keep_grads=True)
        for param in params:
            self._stepped.add(id(param))
            self._edits.forget(param)
            param.grad = None


def _ids_that_must_wait(context: Context, params: list[Tensor]) -> set[int]:
    """The parameters that cannot be stepped before the `with` statement ends."""
    # Backward may still need a parameter that shares memory, or a version counter, with a stepped one.
    starts, sizes = zip(*map(storage_range, params)) if params else ((), ())
    waiting = {id(params[index]) for run in overlapping_runs(starts, sizes) for index in run}
    # DDP and FSDP1 reduce a gradient after our hook has seen it, and nothing marks a parameter as DDP's.
    if misuse.in_process_group():
        plain = {id(param) for param in params if param.requires_grad and not is_dtensor(param)}
        if plain - waiting:
            context.core.warn_once(
                "In a distributed run, step_in_backward() frees only the gradients of DTensors early, as "
                "under FSDP2. Others may have yet to be reduced, so they are stepped when the block ends."
            )
        waiting |= plain
    return waiting


def _producing_stream(param: Any) -> torch.Stream | None:
    """The stream on which this parameter's gradient is being made. Call it from the hook."""
    device = param.device
    if param.is_cpu and is_dtensor(param):  # If it is offloaded, its gradient comes from the mesh's device.
        device = torch.device(param.device_mesh.device_type)
    return None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device.index)
