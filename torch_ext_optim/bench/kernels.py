"""With no GPU: each kernel variant's sm_90 machine code, and the Triton path's Python time."""

import argparse
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import torch_ext_optim

from .. import functional
from . import measure, suites
from .offline import Launch, compile_for, inspect_cubin, recorded_launches
from .workloads import tiny

_CPU = torch.device("cpu")
_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "SGD momentum": ("SGD", {"momentum": 0.9}),
    "Adam": ("Adam", {}),
    "Adam amsgrad": ("Adam", {"amsgrad": True}),
}
# The parameter's dtype, the gradient's, and whether there are master weights.
_STORAGE = {
    "fp32": (torch.float32, torch.float32, False),
    "fp64": (torch.float64, torch.float64, False),
    "bf16": (torch.bfloat16, torch.bfloat16, False),
    "fp16": (torch.float16, torch.float16, False),
    "bf16 master": (torch.bfloat16, torch.bfloat16, True),
    "fp16 master": (torch.float16, torch.float16, True),
    "bf16, fp32 grad": (torch.bfloat16, torch.float32, False),
}
_EXTRAS: dict[str, dict[str, Any]] = {
    "": {},
    "clip + zero": {"max_grad_norm": 1.0, "max_grad_value": 1.0, "skip_nonfinite": True, "zero_grads": True},
    "unscale": {"fused": True},
}


def _param(dtype: torch.dtype, grad_dtype: torch.dtype) -> torch.Tensor:
    param = torch.zeros(10_000, dtype=dtype, requires_grad=True)
    param.grad_dtype = grad_dtype
    param.grad = torch.zeros(10_000, dtype=grad_dtype)
    return param


def variant_launches() -> Iterator[tuple[dict[str, str], list[Launch]]]:
    """The launches of a real step, for every rule, storage format and treatment of gradients."""
    for rule, storage, extras in product(_RULES, _STORAGE, _EXTRAS):
        (kind, options), (dtype, grad_dtype, master_weights) = _RULES[rule], _STORAGE[storage]
        options = {**options, **_EXTRAS[extras], "master_weights": master_weights}
        optimizer = getattr(torch_ext_optim, kind)([_param(dtype, grad_dtype)], backend="triton", **options)
        if extras == "unscale":
            optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
        with recorded_launches() as launches:
            optimizer.step()
        yield {"rule": rule, "storage": storage, "extras": extras}, launches
    for storage in ("fp32", "bf16"):
        param, grad, mean, square, update = (
            [torch.zeros(10_000, dtype=_STORAGE[storage][0])] for _ in range(5)
        )
        with recorded_launches() as launches:
            functional.adam(param, grad, mean, square, [torch.zeros(())], updates=update, backend="triton")
        yield {"rule": "Adam", "storage": storage, "extras": "separate update"}, launches


def _print_row(cells: Iterable[Any]) -> None:
    print("".join(f"{cell!s:18}" for cell in cells).rstrip(), flush=True)


def machine_code() -> list[dict[str, Any]]:
    rows, seen = [], set()
    for labels, launches in variant_launches():
        for launch in launches:
            compiled = compile_for("sm_90", launch)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                rows.append({"kernel": launch.kernel.__name__, **labels, **asdict(inspect_cubin(compiled))})
                if len(rows) == 1:
                    _print_row(rows[0])
                _print_row(rows[-1].values())
    return rows


def python_time(kind: str, rounds: int = 41) -> dict[str, Any]:
    """A step on 1,000 tensors under a changing lr, with our launches and torch's fused ops stubbed."""
    params = [torch.zeros(shape, requires_grad=True) for shape in tiny()]
    for param in params:
        param.grad = torch.zeros_like(param)
    options = {"momentum": 0.9} if kind == "SGD" else {}
    optimizers = [
        getattr(torch_ext_optim, kind)(params, backend="triton", **options),
        getattr(torch.optim, kind)(params, fused=True, **options),
    ]

    def change_lr(optimizer: Any) -> None:
        optimizer.param_groups[0]["lr"] *= 0.999

    stubs: dict[str, Any] = dict.fromkeys(
        ("_fused_adamw_", "_fused_sgd_", "_foreach_add_"), lambda *args, **kwargs: None
    )
    with recorded_launches(), mock.patch.multiple(torch, **stubs):
        times = [
            [measure.time_burst(o.step, partial(change_lr, o), 10, _CPU)[1] for o in optimizers]
            for _ in range(rounds)
        ]
    ours, theirs = (round(1e3 * statistics.median(column), 3) for column in zip(*times))
    ratio = statistics.median(mine / other for mine, other in times)
    return {"optimizer": kind, "ours_ms": ours, "torch_fused_ms": theirs, "ratio": round(ratio, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ext_optim.bench.kernels", description=__doc__)
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the results, with hardware and versions"
    )
    args = parser.parse_args()
    times = [python_time(kind) for kind in ("AdamW", "SGD")]
    for row in (times[0], *(time.values() for time in times)):
        _print_row(row)
    print()
    results = {"machine": suites.describe_machine(_CPU), "python_time": times, "sm_90": machine_code()}
    suites.write_json(results, args.json)


if __name__ == "__main__":
    main()
