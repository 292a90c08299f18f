"""Step parameters in buckets while backward is still running, so that few gradients are alive at once."""

import math
import threading
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._matrices.spread import spread_of_param
from .._step.request import Groups
from .._tensors.memory_layout import is_addressable
from .._tensors.overlap import address_reader, overlapping_runs
from .._tensors.unwrap import is_dtensor, local
from .._torch_private import add_gradient_hook, as_one_step, disable_dynamo, gradient_hooks, version_of
from . import misuse, requests, stepping
from .context import Context

BLOCK = "step_in_backward"
BUCKET_BYTES = 16 << 20


@contextmanager
def backward_block(context: Context, run_step_hooks: bool) -> Iterator[None]:
    """The block of `step_in_backward()`. Inside `step()`, torch runs the step hooks itself."""
    optimizer, block = context.optimizer, context.core.block
    block.refuse(f"{BLOCK}()")
    for name in misuse.NEED_ALL_GRADIENTS:
        if getattr(context.options, name):
            raise RuntimeError(
                f"{BLOCK}() cannot go with {name}, which needs all gradients before the first update. "
                "Use max_grad_value, or an ordinary step()."
            )
    if optimizer.defaults.get("differentiable"):
        raise RuntimeError(f"{BLOCK}() cannot go with differentiable=True")

    with ExitStack() as stack:
        if run_step_hooks:
            stack.enter_context(as_one_step(optimizer))
        buckets = Buckets(context)
        for param in buckets.trained:
            if any(isinstance(hook, Buckets) for hook in gradient_hooks(param)):
                raise RuntimeError(
                    f"{buckets.name_of(param)} is already in another optimizer's {BLOCK}(), and only one "
                    "of them could use its gradient. Give it to one optimizer, or use an ordinary step()."
                )
            stack.enter_context(add_gradient_hook(param, buckets))
        stack.callback(setattr, block, "name", None)
        block.name, block.stepped_in_backward = BLOCK, True
        yield
        buckets.finish()


def check_step_after_block(context: Context, scaled: bool) -> None:
    """Call from the first `step()` after a block. With no gradients left, the loop meant to step here."""
    context.core.block.stepped_in_backward = False
    if any(param.grad is not None for param in requests.all_params(context.optimizer)):
        return
    if scaled:
        raise RuntimeError(
            f"{BLOCK}() cannot go with a GradScaler, which needs all gradients before the first update. "
            "The last block stepped on scaled gradients. Use bf16 with no scaler, or an ordinary step()."
        )
    context.core.warn_once(
        f"step() found no gradients, because {BLOCK}() has already used and freed them. So gradient "
        "clipping before this step() does nothing, and every block is a whole step, even in a loop that "
        "accumulates. Remove this step() and the clipping, and open the block only for the last micro-batch."
    )


class Buckets:
    """The hook that autograd calls for each finished gradient. It steps each bucket that fills up."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._params = requests.all_params(context.optimizer)
        self._positions: dict[int, list[int]] = {}  # By id. A parameter may be listed twice.
        for position, param in enumerate(self._params):
            self._positions.setdefault(id(param), []).append(position)
        self._group_ends = list(accumulate(len(group["params"]) for group in context.optimizer.param_groups))
        distinct = list({id(param): param for param in self._params if not is_lazy(param)}.values())
        self.trained = [param for param in distinct if param.requires_grad and param.is_leaf]
        self._late = _ids_that_must_wait(context, distinct)
        # A gradient is ready only on the stream that made it, so each stream fills a bucket of its own.
        # A bucket is a list of parameters, with the bytes that their gradients count for.
        self._buckets: dict[Hashable, tuple[list[Tensor], int]] = {}
        self._stepped: set[int] = set()  # The parameters' ids.
        self._edits = _EditDetector()
        self._has_witness = False
        self._lock = threading.Lock()  # Autograd runs each device's hooks in a thread of their own.
        # Read at the first gradient, since the block may set a learning rate before its `backward()`.
        self._groups: Groups | None = None

    @disable_dynamo
    def __call__(self, param: Tensor) -> None:
        grad = param.grad
        if grad is None or id(param) in self._late:
            return
        with self._lock:
            self._refuse_second_step(param)
            self._read_groups()
            self._edits.watch(param, grad)
            size = grad.numel() * grad.itemsize  # A DTensor's whole size, so that all ranks cut alike.
            if not self._has_witness and size < BUCKET_BYTES // 16:
                # One small gradient waits for the end of the block. If every gradient were gone by then,
                # code that clips them all would find nothing to change, and we could not notice it.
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

    @disable_dynamo
    def finish(self) -> None:
        """Step every parameter that still has a gradient, whether or not the hook has seen it."""
        for param in self._edits.edited_params():
            raise RuntimeError(
                f"The gradient of {self.name_of(param)} was changed after backward(), when {BLOCK}() may "
                "already have used and freed the others. Take zero_grad() and clipping out of the block. "
                "To clamp gradients, use max_grad_value."
            )
        left = [param for param in self._params if param.grad is not None]
        for param in left:
            self._refuse_second_step(param)
        self._step(left)
        stepping.end(self._context, self._read_groups())

    def name_of(self, param: Tensor) -> str:
        return requests.param_names(self._context.optimizer)[self._positions[id(param)][0]]

    def _read_groups(self) -> Groups:
        if self._groups is None:
            try:
                with self._context.core.driver.lock:
                    self._groups = stepping.begin(self._context)
            except Exception:
                stepping.announce_refusal(self._context)
                raise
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
                f"{self.name_of(param)} got another gradient after {BLOCK}() had stepped it. Call "
                "backward() once in the block, and checkpoint with use_reentrant=False."
            )

    def _step(self, params: list[Tensor]) -> None:
        context = self._context
        positions = tuple(sorted({position for param in params for position in self._positions[id(param)]}))
        with context.core.driver.lock:
            request = requests.make_request(context.optimizer, self._read_groups(), self._params, positions)
            # `zero_grads` must not act, since a gradient may be a view of one that backward still needs.
            context.core.driver.step(request, keep_grads=True)
        for param in params:
            self._stepped.add(id(param))
            self._edits.forget(param)
            param.grad = None


class _EditDetector:
    """Notices when the user replaces or edits a gradient that is waiting to be used."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[Tensor, Tensor, int]] = {}  # By id: parameter, gradient and version.
        # Gradients that are views of one tensor share a version, which backward raises as it adds to each.
        self._version_by_storage: dict[int, int] = {}

    def watch(self, param: Tensor, grad: Tensor) -> None:
        self._watched[id(param)] = param, grad, version_of(grad)
        if version_of(grad) and (address := _storage_range(grad)[0]):
            self._version_by_storage[address] = version_of(grad)

    def forget(self, param: Tensor) -> None:
        self._watched.pop(id(param), None)

    def edited_params(self) -> Iterator[Tensor]:
        for param, grad, version in self._watched.values():
            shared_version = self._version_by_storage.get(_storage_range(grad)[0])
            if param.grad is not grad or version_of(grad) not in (version, shared_version):
                yield param


def _ids_that_must_wait(context: Context, params: list[Tensor]) -> set[int]:
    """The parameters that cannot be stepped before the block ends."""
    # Backward may still need a parameter that shares memory, or a version counter, with a stepped one.
    starts, sizes = zip(*map(_storage_range, params)) if params else ((), ())
    waiting = {id(params[index]) for run in overlapping_runs(starts, sizes) for index in run}
    # DDP and FSDP1 reduce a gradient after our hook has seen it, and nothing marks a parameter as DDP's.
    if misuse.in_process_group():
        plain = {id(param) for param in params if param.requires_grad and not is_dtensor(param)}
        if plain - waiting:
            context.core.warn_once(
                f"In a distributed run, {BLOCK}() frees only the gradients of DTensors early, as under "
                "FSDP2. Others may have yet to be reduced, so they are stepped when the block ends."
            )
        waiting |= plain
    return waiting


def _storage_range(tensor: Tensor) -> tuple[int, int]:
    """The address and the size of the storage behind a tensor or its local shard, or zeros if it has none."""
    tensor = local(tensor)
    if not is_addressable(tensor) or not tensor.numel():
        return 0, 0
    start = address_reader(tensor.device)(tensor) - int(tensor.storage_offset()) * tensor.itemsize
    return start, tensor.untyped_storage().nbytes()


def _producing_stream(param: Any) -> torch.Stream | None:
    """The stream on which this parameter's gradient is being made. Call it from the hook."""
    device = param.device
    if param.is_cpu and is_dtensor(param):  # If it is offloaded, its gradient comes from the mesh's device.
        device = torch.device(param.device_mesh.device_type)
    return None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device.index)
