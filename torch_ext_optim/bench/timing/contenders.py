"""The optimizers that are compared, each with its fastest settings for a plain step."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_ext_optim

from . import muon
from .counters import held_bytes
from .modes import MODES, Mode

LR = 1e-3
HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.0},
    "Adam": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    "AdamW": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
}
ELEMENTWISE = tuple(HYPERPARAMETERS)
OPTIMIZERS = (*ELEMENTWISE, "Muon")
EIGHT_BITS = "8-bit state"
PLAIN_BF16 = "plain bf16"
_STOCHASTIC = "stochastic rounding"
_ADAMS = ("Adam", "AdamW")


class Task(NamedTuple):
    """What a contender is asked to build."""

    kind: str
    params: list[Tensor]
    max_norm: float | None = None
    mode: Mode = MODES["fp32"]
    layouts: muon.Layouts = {}  # noqa: RUF012 (never changed)


class Built(NamedTuple):
    """An optimizer, and a function that takes its whole step, with any clipping, masters or average."""

    optimizer: Any
    step: Callable[[], Any]
    outside_state: Sequence[Tensor] = ()  # Masters and averages that the optimizer does not hold.
    get_averages: Callable[[], Sequence[Tensor]] = tuple

    def state_bytes(self) -> int:
        return held_bytes([dict(self.optimizer.state), self.outside_state], set())


class LeftOut(Exception):
    """A contender cannot take part. The message says why."""


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Task], Built]
    # What it computes, if not the plain step. Two contenders are rivals when this is the same for both.
    differs: str | None = None
    compiles: bool = False  # Whether its first step runs `torch.compile`, which can take minutes.
    needs_cuda: bool = False
    bf16: bool = False  # Whether it trains the model in bf16.
    in_backward: bool = False
    kinds: Sequence[str] = OPTIMIZERS  # It is not entered for the other rules.
    # How far its Muon update may be from fp64's. On Gaussian gradients, a bf16 iteration is about 2% away.
    iteration_tolerance: float = 0.1

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" or not self.needs_cuda

    def check_device(self, device: torch.device) -> None:
        if not self.runs_on(device):
            raise LeftOut("it runs only on cuda")


def is_ours(name: str) -> bool:
    return name.startswith("ours")


def elementwise_rule(kind: str) -> str:
    """The rule for the parameters that are not orthogonalised."""
    return "AdamW" if kind == "Muon" else kind


def _rate(task: Task, lr: float, compiled: bool) -> float | Tensor:
    # A CUDA graph or torch.compile would freeze a learning rate that is a float.
    return torch.tensor(lr, device=task.params[0].device) if compiled or task.mode.graphed else lr


def _settings(task: Task, compiled: bool = False) -> dict[str, Any]:
    """The arguments of the task's elementwise rule."""
    capturable = {"capturable": True} if task.mode.graphed and task.kind != "SGD" else {}
    return {"lr": _rate(task, LR, compiled), **HYPERPARAMETERS[elementwise_rule(task.kind)], **capturable}


def ours(**flags: Any) -> Callable[[Task], Built]:
    def build(task: Task) -> Built:
        if flags.get("state_bits") == 8 and task.kind == "SGD":
            raise LeftOut("it has no 8-bit SGD")
        options = {"max_grad_norm": task.max_norm, "master_weights": task.mode.master_weights, **flags}
        if task.mode.ema_decay:
            options["ema_decay"] = task.mode.ema_decay
        optimizer: Any
        if task.kind == "Muon":
            lr = _rate(task, muon.LR, compiled=False)
            optimizer = muon.build_ours(task.params, task.layouts, lr, _settings(task), options)
        else:
            optimizer = getattr(torch_ext_optim, task.kind)(task.params, **_settings(task), **options)

        def averages() -> list[Tensor]:
            """In the order of the task's parameters, which Muon's groups do not keep."""
            grouped = [param for group in optimizer.param_groups for param in group["params"]]
            average_of = dict(zip(grouped, optimizer.get_averaged_weights()))
            return [average_of[param] for param in task.params]

        return Built(optimizer, optimizer.step, get_averages=averages)

    return build


def _with_extras(task: Task, make: Callable[[list[Tensor]], Any], master_weights: bool) -> Built:
    """Another library's optimizer, with clipping, masters and an average written as its users write them."""
    params = task.params
    weights = [param.detach() for param in params]
    masters = [weight.float() for weight in weights] if master_weights else []
    master_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, master_grads):
        master.grad = grad
    optimizer = make(masters or params)

    is_narrow = not masters and any(weight.itemsize < 4 for weight in weights)

    def widened() -> list[Tensor]:
        """An average in 16 bits would round away its own updates."""
        return [weight.float() for weight in weights] if is_narrow else masters or weights

    averages = [weight.clone() for weight in widened()] if task.mode.ema_decay else []

    def step() -> None:
        if task.max_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, task.max_norm)
        if masters:
            grads = [grad if (own := p.grad) is None else own for p, grad in zip(params, master_grads)]
            torch._foreach_copy_(master_grads, grads)
        optimizer.step()
        if masters:
            torch._foreach_copy_(weights, masters)
        if task.mode.ema_decay:
            torch._foreach_lerp_(averages, widened(), 1 - task.mode.ema_decay)

    return Built(optimizer, step, masters + averages, averages.copy)


def other(
    module: str,
    classes: dict[str, tuple[str, dict[str, Any]]],
    compiled: bool = False,
    master_weights: bool = False,
    make_muon: muon.MakeRival = muon.torch_muon,
) -> Callable[[Task], Built]:
    """A class from `module`. For Muon, that is its AdamW, beside the optimizer that `make_muon` makes."""

    def make(task: Task, params: list[Tensor]) -> Any:
        name, flags = classes[elementwise_rule(task.kind)]
        cls = getattr(importlib.import_module(module), name)
        make_elementwise = partial(cls, **_settings(task, compiled), **flags)
        if task.kind != "Muon":
            return make_elementwise(params)
        lr = _rate(task, muon.LR, compiled)
        return muon.BesideAdamW(params, task.layouts, lambda each: make_muon(each, lr), make_elementwise)

    def build(task: Task) -> Built:
        if elementwise_rule(task.kind) not in classes:
            raise LeftOut(f"it has no {task.kind}")
        if task.kind == "Muon" and task.mode.graphed:
            raise LeftOut("its Muon reads the learning rate on the host, so a graph cannot hold it")
        try:
            built = _with_extras(task, partial(make, task), master_weights or task.mode.master_weights)
        except ModuleNotFoundError as error:
            raise LeftOut(f"{error.name} is not installed") from None
        return built._replace(step=torch.compile(built.step)) if compiled else built

    return build


def _named(pattern: str, kinds: tuple[str, ...] = ELEMENTWISE, **flags: Any) -> dict[str, Any]:
    """For each rule, the name of a library's class and the arguments to add."""
    return {kind: (pattern.format(kind), flags) for kind in kinds}


def _adam_modes(name: str, flag: str) -> dict[str, Any]:
    return {"Adam": (name, {flag: False}), "AdamW": (name, {flag: True})}


def _not_for_muon(contenders: list[Contender]) -> list[Contender]:
    return [replace(contender, kinds=ELEMENTWISE) for contender in contenders]


OURS = Contender("ours", ours())
_OURS_FUSED = Contender("ours fused", ours(fused=True))
_TORCH_DEFAULT = Contender("torch default", other("torch.optim", _named("{}")))
TORCH_FUSED = Contender("torch fused", other("torch.optim", _named("{}", fused=True)))
SIX_BYTES = Contender("ours stochastic 8-bit", ours(state_bits=8), EIGHT_BITS)


def core_contenders(device: torch.device) -> list[Contender]:
    return [
        OURS,
        # Whichever of the two is not the default on this device.
        Contender("ours foreach", ours(foreach=True)) if device.type == "cuda" else _OURS_FUSED,
        _TORCH_DEFAULT,
        Contender("torch foreach", other("torch.optim", _named("{}", foreach=True)), kinds=ELEMENTWISE),
        TORCH_FUSED,
    ]


def eight_bit_peers(master_weight_bits: int | None = None) -> list[Contender]:
    torchao = other("torchao.optim", _named("{}8bit", _ADAMS, bf16_stochastic_round=True))
    flash = other("flashoptim", _named("Flash{}", master_weight_bits=master_weight_bits))
    peers = [
        Contender("torchao 8-bit", torchao, EIGHT_BITS, compiles=True),
        Contender("bitsandbytes 8-bit", other("bitsandbytes.optim", _named("{}8bit")), EIGHT_BITS),
        Contender("FlashOptim 8-bit", flash, EIGHT_BITS, needs_cuda=True),
    ]
    return _not_for_muon(peers)


def muon_peers() -> list[Contender]:
    """Each steps the other parameters with torch's fused AdamW, so that only the Muon differs."""

    def peer(name: str, make_muon: muon.MakeRival, **traits: Any) -> Contender:
        build = other("torch.optim", _named("{}", fused=True), make_muon=make_muon)
        return Contender(name, build, kinds=("Muon",), **traits)

    return [
        peer("timm", muon.timm_muon),
        # Its coefficients bring singular values near to 1, where torch's leave some as low as 0.68.
        peer("Dion", muon.dion_muon, compiles=True, iteration_tolerance=0.6),
        peer("gram-newton-schulz", muon.gram_muon, compiles=True),
    ]


def peer_contenders(device: torch.device) -> list[Contender]:
    deepspeed = (
        _adam_modes("FusedAdam", "adam_w_mode")
        if device.type == "cuda"
        else _adam_modes("DeepSpeedCPUAdam", "adamw_mode")
    )
    apex = {**_adam_modes("FusedAdam", "adam_w_mode"), "SGD": ("FusedSGD", {})}
    flash = _named("Flash{}", quantize=False, master_weight_bits=None)
    libraries = [
        # optimi's Triton kernels launch once a tensor, so its foreach path can win on small ones.
        Contender(
            "optimi triton", other("optimi", _named("{}", triton=True, kahan_sum=False)), needs_cuda=True
        ),
        Contender("optimi foreach", other("optimi", _named("{}", foreach=True, kahan_sum=False))),
        Contender("torchao", other("torchao.optim", _named("_{}", ("AdamW",))), compiles=True),
        Contender("bitsandbytes", other("bitsandbytes.optim", _named("{}32bit"))),
        Contender("FlashOptim", other("flashoptim", flash), needs_cuda=True),
        Contender("Apex", other("apex.optimizers", apex), needs_cuda=True),
        Contender("DeepSpeed", other("deepspeed.ops.adam", deepspeed)),
    ]
    return [
        Contender("torch.compile", other("torch.optim", _named("{}"), compiled=True), compiles=True),
        *_not_for_muon(libraries),
        *eight_bit_peers(),
        *muon_peers(),
    ]


def _bf16_formats(peers: bool) -> list[Contender]:
    """What an option makes of bf16 weights. Each peer keeps small updates in its own way, if it has one."""
    master = "master weights"
    return [
        SIX_BYTES,
        Contender("ours master 8-bit", ours(master_weights=True, state_bits=8), EIGHT_BITS),
        *(eight_bit_peers(master_weight_bits=24) if peers else []),
        Contender("ours master 16-bit", ours(master_weights=True, state_bits=16), "16-bit state"),
        Contender("ours master", ours(master_weights=True), master),
        Contender(
            "torch fused master", other("torch.optim", _named("{}", fused=True), master_weights=True), master
        ),
    ]


def low_memory_contenders(peers: bool) -> list[Contender]:
    """For bf16 weights: the formats, then each library's step with no option."""
    return [
        *_bf16_formats(peers),
        replace(OURS, name="ours stochastic", differs=_STOCHASTIC),
        # The baselines. Both are here because torch's fused SGD is wrong in 16 bits on a CPU.
        replace(_TORCH_DEFAULT, name="torch default bf16", differs=PLAIN_BF16),
        replace(TORCH_FUSED, name="torch fused bf16", differs=PLAIN_BF16),
    ]


def _in_backward(contender: Contender, name: str) -> Contender:
    return replace(contender, name=f"{name} in backward", in_backward=True)


def training_contenders(device: torch.device, peers: bool) -> list[Contender]:
    """The model as it is, and then cast to bf16."""
    low_memory = [_in_backward(SIX_BYTES, SIX_BYTES.name), *low_memory_contenders(peers)]
    return [
        OURS,
        *([] if device.type == "cuda" else [_OURS_FUSED]),
        _in_backward(OURS if device.type == "cuda" else _OURS_FUSED, "ours"),
        _TORCH_DEFAULT,
        TORCH_FUSED,
        *(muon_peers() if peers else []),
        *(replace(contender, bf16=True) for contender in low_memory),
    ]


def bf16_training_contenders(peers: bool) -> list[Contender]:
    """For a model that is bf16 already. No row casts it, and our default is fused on a CPU too."""
    our_default = replace(OURS, differs=_STOCHASTIC)
    rivals = [_TORCH_DEFAULT, TORCH_FUSED, *(muon_peers() if peers else [])]
    return [
        our_default,
        _in_backward(our_default, "ours"),
        *(replace(rival, differs=PLAIN_BF16) for rival in rivals),
        _in_backward(SIX_BYTES, SIX_BYTES.name),
        *_bf16_formats(peers),
    ]
