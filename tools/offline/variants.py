"""Real steps that between them use every variant of the kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any
from unittest import mock

import torch

import torch_ext_optim
from torch_ext_optim import functional
from torch_ext_optim._backends.triton import kernels
from torch_ext_optim._backends.triton.settings import settings_key
from torch_ext_optim.bench.timing.recording import Launch, recorded_launches

_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "SGD momentum": ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    "Adam": ("Adam", {}),
    "Adam amsgrad": ("Adam", {"amsgrad": True}),
}
_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_MASTER, _NEAREST = {"master_weights": True}, {"stochastic_rounding": False}
# The parameter's dtype, the gradient's, and the options.
_STORAGE: dict[str, tuple[torch.dtype, torch.dtype, dict[str, Any]]] = {
    "fp32": (_FP32, _FP32, {}),
    "fp64": (torch.float64, torch.float64, {}),
    "bf16 nearest": (_BF16, _BF16, _NEAREST),
    "fp16 nearest": (_FP16, _FP16, _NEAREST),
    "bf16 master": (_BF16, _BF16, _MASTER),
    "fp16 master": (_FP16, _FP16, _MASTER),
    "bf16 stochastic, fp32 grad": (_BF16, _FP32, {}),
    "bf16 stochastic": (_BF16, _BF16, {}),
    "fp16 stochastic": (_FP16, _FP16, {}),
    "bf16 stochastic, 8-bit state": (_BF16, _BF16, {"state_bits": 8}),
    "bf16 master, 16-bit state": (_BF16, _BF16, {**_MASTER, "state_bits": 16}),
    "bf16 master, 8-bit state": (_BF16, _BF16, {**_MASTER, "state_bits": 8}),
    "fp32, 16-bit state": (_FP32, _FP32, {"state_bits": 16}),
    "fp32, 8-bit state": (_FP32, _FP32, {"state_bits": 8}),
}
_EXTRAS: dict[str, dict[str, Any]] = {
    "": {},
    "clip + zero": {"max_grad_norm": 1.0, "max_grad_value": 1.0, "skip_nonfinite": True, "zero_grads": True},
    "unscale": {"fused": True},
    "average": {"ema_decay": 0.999},
}
_SIZE = 10_000
_MATRIX = (4, 16)  # Small, since its products really run.

Variant = tuple[dict[str, Any], list[Launch]]  # Labels, and launches that end with an update.


def _step_of(
    kind: str, shape: tuple[int, ...], storage: str, extras: str, **options: Any
) -> Callable[[], Any]:
    dtype, grad_dtype, storage_options = _STORAGE[storage]
    param = torch.zeros(shape, dtype=dtype, requires_grad=True)
    param.grad_dtype = grad_dtype
    param.grad = torch.zeros(shape, dtype=grad_dtype)
    make = getattr(torch_ext_optim, kind)
    optimizer = make([param], backend="triton", **options, **storage_options, **_EXTRAS[extras])
    if extras == "unscale":
        optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
    return optimizer.step


def variant_launches() -> Iterator[Variant]:
    """For every rule, storage format and treatment of gradients. "settings" labels the launch settings."""
    for rule, storage, extras in product(_RULES, _STORAGE, _EXTRAS):
        kind, rule_options = _RULES[rule]
        state_bits = _STORAGE[storage][2].get("state_bits")
        if (state_bits == 8 and rule != "Adam") or (state_bits and rule == "SGD"):
            continue
        step = _step_of(kind, (_SIZE,), storage, extras, **rule_options)
        yield from _recorded(step, [rule], storage=storage, extras=extras)
    yield from _muon_variants()
    for storage in ("fp32", "bf16 stochastic"):
        weight, grad, mean, square, update = (
            [torch.zeros(_SIZE, dtype=_STORAGE[storage][0])] for _ in range(5)
        )
        step = partial(
            functional.adam, weight, grad, mean, square, [torch.zeros(())], updates=update, backend="triton"
        )
        yield from _recorded(step, ["Adam"], storage=storage, extras="separate update")


def _muon_variants() -> Iterator[Variant]:
    """Muon has no 8-bit state, and no `fused` argument with which to unscale."""
    for storage, extras in product(_STORAGE, _EXTRAS):
        if _STORAGE[storage][2].get("state_bits") != 8 and extras != "unscale":
            step = _step_of("Muon", _MATRIX, storage, extras)
            yield from _recorded(step, ["Muon momentum", "Muon weights"], storage=storage, extras=extras)


def _recorded(step: Callable[[], Any], rules: list[str], **labels: Any) -> Iterator[Variant]:
    """`rules` names each update kernel that the step launches, in order."""
    with (
        recorded_launches() as launches,
        mock.patch.object(kernels, "update_settings", wraps=kernels.update_settings) as asked,
    ):
        step()
    kinds = dict.fromkeys(call.args[0] for call in asked.call_args_list)
    ends = [end for end, launch in enumerate(launches, 1) if launch.kernel.__name__ == "update_kernel"]
    for rule, kind, (start, end) in zip(rules, kinds, pairwise([0, *ends]), strict=True):
        settings = kind.storage.rule.name, settings_key(kind)
        yield {"rule": rule, **labels, "settings": settings}, launches[start:end]
