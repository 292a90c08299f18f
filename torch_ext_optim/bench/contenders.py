"""The optimizers that are compared, each with its fastest settings for a plain step."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_ext_optim

LR = 1e-3
HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.0},
    "Adam": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    "AdamW": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
}


class Task(NamedTuple):
    kind: str
    params: list[Tensor]
    max_norm: float | None
    master_weights: bool


class Built(NamedTuple):
    optimizer: Any
    step: Callable[[], Any]
    masters: tuple[Tensor, ...] = ()  # fp32 copies that live outside the optimizer's state.


class LeftOut(Exception):
    """A contender cannot take part. The message says why."""


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Task], Built]
    differs: str | None = None  # How it computes something else, if it does.
    compiles: bool = False  # Whether its first step runs `torch.compile`, which can take minutes.
    needs_cuda: bool = False

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" or not self.needs_cuda

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("ours")


def _ours(**flags: Any) -> Callable[[Task], Built]:
    def build(task: Task) -> Built:
        options = {"max_grad_norm": task.max_norm, "master_weights": task.master_weights, **flags}
        optimizer = getattr(torch_ext_optim, task.kind)(
            task.params, lr=LR, **HYPERPARAMETERS[task.kind], **options
        )
        return Built(optimizer, optimizer.step)

    return build


def _other(
    module: str, classes: dict[str, tuple[str, dict[str, Any]]], compiled: bool = False
) -> Callable[[Task], Built]:
    """Another library's optimizer, with clipping and master weights written as its users write them."""

    def build(task: Task) -> Built:
        if task.kind not in classes:
            raise LeftOut(f"it has no {task.kind}")
        name, flags = classes[task.kind]
        try:
            cls = getattr(importlib.import_module(module), name)
        except ModuleNotFoundError as error:
            raise LeftOut(f"{error.name} is not installed") from None
        params = task.params
        masters = [param.detach().float() for param in params] if task.master_weights else []
        master_grads = [torch.empty_like(master) for master in masters]
        for master, grad in zip(masters, master_grads):
            master.grad = grad
        # A float would be compiled in, and each change would compile again.
        lr = torch.tensor(LR, device=params[0].device) if compiled else LR
        optimizer = cls(masters or params, lr=lr, **HYPERPARAMETERS[task.kind], **flags)

        def step() -> None:
            if task.max_norm is not None:
                torch.nn.utils.clip_grad_norm_(params, task.max_norm)
            if masters:
                torch._foreach_copy_(master_grads, [param.grad for param in params])  # type: ignore[misc]
            optimizer.step()
            if masters:
                with torch.no_grad():
                    torch._foreach_copy_(params, masters)

        return Built(optimizer, torch.compile(step) if compiled else step, tuple(masters))

    return build


def _named(pattern: str, kinds: tuple[str, ...] = tuple(HYPERPARAMETERS), **flags: Any) -> dict[str, Any]:
    return {kind: (pattern.format(kind), flags) for kind in kinds}


def _adam_modes(name: str, flag: str) -> dict[str, Any]:
    return {"Adam": (name, {flag: False}), "AdamW": (name, {flag: True})}


def core_contenders(device: torch.device) -> list[Contender]:
    if device.type == "cuda":
        second = Contender("ours foreach", _ours(foreach=True))
    else:
        second = Contender("ours fused", _ours(fused=True))
    return [
        Contender("ours", _ours()),
        second,
        Contender("torch default", _other("torch.optim", _named("{}"))),
        Contender("torch foreach", _other("torch.optim", _named("{}", foreach=True))),
        Contender("torch fused", _other("torch.optim", _named("{}", fused=True))),
    ]


def peer_contenders(device: torch.device) -> list[Contender]:
    adams, small_state = ("Adam", "AdamW"), "8-bit state"
    deepspeed = (
        _adam_modes("FusedAdam", "adam_w_mode")
        if device.type == "cuda"
        else _adam_modes("DeepSpeedCPUAdam", "adamw_mode")
    )
    apex = {**_adam_modes("FusedAdam", "adam_w_mode"), "SGD": ("FusedSGD", {})}
    return [
        Contender("torch.compile", _other("torch.optim", _named("{}"), compiled=True), compiles=True),
        # Its Triton kernels launch once a tensor, so its foreach path can win on small ones.
        Contender(
            "optimi triton", _other("optimi", _named("{}", triton=True, kahan_sum=False)), needs_cuda=True
        ),
        Contender("optimi foreach", _other("optimi", _named("{}", foreach=True, kahan_sum=False))),
        Contender("torchao", _other("torchao.optim", _named("_{}", ("AdamW",))), compiles=True),
        Contender(
            "torchao 8-bit", _other("torchao.optim", _named("{}8bit", adams)), small_state, compiles=True
        ),
        Contender("bitsandbytes", _other("bitsandbytes.optim", _named("{}32bit"))),
        Contender("bitsandbytes 8-bit", _other("bitsandbytes.optim", _named("{}8bit")), small_state),
        Contender(
            "FlashOptim",
            _other("flashoptim", _named("Flash{}", quantize=False, master_weight_bits=None)),
            needs_cuda=True,
        ),
        Contender(
            "FlashOptim 8-bit",
            _other("flashoptim", _named("Flash{}", master_weight_bits=None)),
            small_state,
            needs_cuda=True,
        ),
        Contender("Apex", _other("apex.optimizers", apex), needs_cuda=True),
        Contender("DeepSpeed", _other("deepspeed.ops.adam", deepspeed)),
    ]
