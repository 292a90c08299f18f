"""Launch each kind of kernel on tensors with awkward ends, for compute-sanitizer to watch."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

import torch_ext_optim
from torch_ext_optim import functional

# Less than one vector, a ragged block, and more than one block of the norm.
_SIZES = (3, 1031, 8300)
_RULES: list[tuple[str, dict[str, Any]]] = [("SGD", {"momentum": 0.9}), ("AdamW", {})]
_GRADIENT_OPTIONS = {"max_grad_norm": 1.0, "max_grad_value": 1.0, "skip_nonfinite": True, "zero_grads": True}
_FORMATS: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, {}),
    (torch.float32, {**_GRADIENT_OPTIONS, "ema_decay": 0.9}),
    (torch.float64, _GRADIENT_OPTIONS),
    (torch.bfloat16, _GRADIENT_OPTIONS),
    (torch.bfloat16, {"master_weights": True, "state_bits": 16}),
    (torch.bfloat16, {"stochastic_rounding": False}),
    (torch.float16, {}),
    (torch.float16, {"master_weights": True, "fused": True}),
]
_ADAM_ONLY: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, {"amsgrad": True}),
    (torch.bfloat16, {"state_bits": 8}),
    (torch.bfloat16, {"master_weights": True, "state_bits": 8, "ema_decay": 0.9}),
]
# Matrices of those sizes, with a pair that is orthogonalised as one stack.
_MATRIX_SHAPES = ((1, 3), (1031, 1), (83, 100), (83, 100))
_MUON_FORMATS = [(dtype, options) for dtype, options in _FORMATS if "fused" not in options]


def _tensors(dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    misaligned = torch.rand(_SIZES[1] + 1, dtype=dtype, device=device)[1:]
    return [*(torch.rand(size, dtype=dtype, device=device) for size in _SIZES), misaligned]


def _matrices(dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    misaligned = torch.rand(7 * 149 + 1, dtype=dtype, device=device)[1:].view(7, 149)
    return [*(torch.rand(shape, dtype=dtype, device=device) for shape in _MATRIX_SHAPES), misaligned]


def _step_twice(optimizer: Any, make_grads: Callable[[], list[torch.Tensor]]) -> None:
    params = optimizer.param_groups[0]["params"]
    for _ in range(2):
        for param, grad in zip(params, make_grads()):
            param.grad = grad
        optimizer.step()
    if {route.path for route in optimizer.explain()} != {"triton"}:
        raise AssertionError(f"Some parameters missed the kernels: {optimizer.explain()}")
    if not all(param.isfinite().all() for param in params):
        raise AssertionError("A weight is not finite")


def launch_all(device: str) -> None:
    variants = [*product(_RULES, _FORMATS), *product(_RULES[1:], _ADAM_ONLY)]
    for (kind, rule), (dtype, options) in variants:
        print(kind, dtype, options, flush=True)
        make = partial(_tensors, dtype, device)
        optimizer = getattr(torch_ext_optim, kind)(make(), backend="triton", **rule, **options)
        if options.get("fused"):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=device)
        _step_twice(optimizer, make)
    for dtype, options in _MUON_FORMATS:
        print("Muon", dtype, options, flush=True)
        make = partial(_matrices, dtype, device)
        _step_twice(torch_ext_optim.Muon(make(), backend="triton", **options), make)
    params, grads, means, squares, updates = (_tensors(torch.float32, device) for _ in range(5))
    steps = [torch.zeros((), device=device) for _ in params]
    functional.adam(params, grads, means, squares, steps, updates=updates, backend="triton")
    print("separate updates", updates[0].tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    launch_all(parser.parse_args().device)
