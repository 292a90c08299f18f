"""Notice a program that `step_in_backward()` would train differently from an ordinary step."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .._tensors.memory_layout import is_addressable
from .._tensors.overlap import address_reader
from .._tensors.unwrap import is_dtensor, local
from .._torch_private import OpObserver, is_in_backward, tensors_in, version_of
from .context import Context
from .misuse import NEED_ALL_GRADIENTS
from .requests import all_params, name_of


def refuse_options_that_need_all_gradients(context: Context) -> None:
    for name in NEED_ALL_GRADIENTS:
        if getattr(context.options, name):
            raise RuntimeError(
                f"step_in_backward() cannot go with {name}, which needs all gradients before the first "
                "update. Use max_grad_value, or an ordinary step()."
            )
    if context.optimizer.defaults.get("differentiable"):
        raise RuntimeError("step_in_backward() cannot go with differentiable=True")


def refuse_bypassed_step(optimizer: Optimizer, our_step: Callable[..., Any]) -> None:
    """A `with` statement calls no `step()`, so what a subclass or Lightning adds to ours would not run."""
    step = _without_torchs_wrappers(optimizer.step)
    if step is not _without_torchs_wrappers(our_step):
        raise RuntimeError(
            f"step_in_backward() would bypass {getattr(step, '__qualname__', step)}(). Pass it a closure "
            "that calls backward() instead: optimizer.step(closure, in_backward=True)."
        )


def _without_torchs_wrappers(step: Any) -> Any:
    """Step hooks, schedulers and `torch.compile` each wrap `step`, and none of them changes the update."""
    step = getattr(step, "__func__", step)
    # `functools.wraps` overwrites a wrapper's `__module__`, but not its globals.
    is_torchs = getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.")
    return _without_torchs_wrappers(step.__wrapped__) if is_torchs and hasattr(step, "__wrapped__") else step


def check_next_step(context: Context, scaled: bool) -> None:
    """For a `step()` after `step_in_backward()`. With no gradients left, the loop meant to step here."""
    params = all_params(context.optimizer)
    if any(param.grad is not None for param in params) or not any(param.requires_grad for param in params):
        context.core.stepped_in_backward = False
    elif scaled:
        raise RuntimeError(
            "step_in_backward() cannot go with a GradScaler, which needs all gradients before the first "
            "update. The last block stepped on scaled gradients. Use bf16 with no scaler, or an ordinary "
            "step()."
        )
    else:
        raise RuntimeError(
            "step() found no gradients, because step_in_backward() has used and freed them. Every block is a "
            "whole step, so remove this step() and any clipping before it. To accumulate gradients, open the "
            "block only for the last micro-batch."
        )


class EditDetector:
    """Notices when the user replaces or edits a gradient that is waiting to be used."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[Tensor, Tensor, int]] = {}  # By id: parameter, gradient and version.
        # Gradients that are views of one tensor share a version, which backward raises as it adds to each.
        self._version_by_storage: dict[int, int] = {}

    def watch(self, param: Tensor, grad: Tensor) -> None:
        self._watched[id(param)] = param, grad, version_of(grad)
        if version_of(grad) and (address := storage_range(grad)[0]):
            self._version_by_storage[address] = version_of(grad)

    def forget(self, param: Tensor) -> None:
        self._watched.pop(id(param), None)

    def edited_params(self) -> Iterator[Tensor]:
        for param, grad, version in self._watched.values():
            shared_version = self._version_by_storage.get(storage_range(grad)[0])
            if param.grad is not grad or version_of(grad) not in (version, shared_version):
                yield param


class LateReadDetector(OpObserver):
    """While entered, raises if an op in backward reads a weight that has been stepped.

    Autograd does not make a weight's gradient wait for a detached use of that weight. Its own check misses
    such a use under saved-tensor hooks, as in checkpointing, and through `.data`.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._stepped: dict[tuple[int, bool], Tensor] = {}

    def watch(self, stepped: list[Tensor]) -> None:
        self._stepped.update((self._key(param), param) for param in stepped if storage_range(param)[0])

    def observe(self, name: str, is_view: bool, args: Any, kwargs: Any) -> None:
        if name.startswith("aten::_foreach_") and name.endswith("_"):
            # Under a dispatch mode these ops leave the versions alone, and `EditDetector` relies on those.
            increment_version(args[0])
        reads_only_the_shape = is_view or name.endswith("_like") or name.startswith("aten::new_")
        if not self._stepped or reads_only_the_shape or not is_in_backward():
            return
        for tensor in tensors_in((args, kwargs)):
            if (param := self._stepped.get(self._key(tensor))) is not None:
                raise RuntimeError(
                    f"backward() read {name_of(self._optimizer, param)} after step_in_backward() had "
                    "stepped it. If the model also uses that weight detached, clone it outside any "
                    "checkpoint. If checkpoints share it, pass use_reentrant=False. Or use step()."
                )

    @staticmethod
    def _key(tensor: Tensor) -> tuple[int, bool]:
        # A DTensor's bare shard gets another key, because FSDP2 prefetches shards that it then does not use.
        return storage_range(tensor)[0], is_dtensor(tensor)


def storage_range(tensor: Tensor) -> tuple[int, int]:
    """The address and the size of the storage behind a tensor or its local shard, or zeros if it has none."""
    tensor = local(tensor)
    if not is_addressable(tensor) or tensor.is_nested or not tensor.numel():
        return 0, 0
    start = address_reader(tensor.device)(tensor) - int(tensor.storage_offset()) * tensor.itemsize
    return start, tensor.untyped_storage().nbytes()
