"""Drop-in Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._optimizer.base import FusedOptimizer
from ._options import AdamOptions, Options
from ._rules import adam
from ._rules.base import Hyper, Rule

__all__ = ["Adam", "AdamW"]


class Adam(FusedOptimizer, torch.optim.Adam):
    """A drop-in `torch.optim.Adam`, with the same arguments and checkpoints, and a faster step.

    For a weight w with gradient g, step number t does this::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    bf16 and fp16 weights are rounded up or down at random, with their state, so that small updates add up on
    average. That takes no extra memory.

    The arguments up to `decoupled_weight_decay` are torch's, and the rest are added options. A param group
    may set the last four for its own parameters. `load_state_dict` takes each option that you leave out from
    the checkpoint, except `backend`, `zero_grads` and `shard_group`.

    Args:
        params: parameters, named parameters, or dicts that are param groups.
        lr: the learning rate, as a number or a tensor.
        betas: beta1 and beta2, the decays of the two moments.
        eps: added to the denominator.
        weight_decay: the L2 penalty.
        amsgrad: divide by the largest v so far.
        maximize: climb the gradient.
        foreach: True selects torch's tensor ops in place of our kernels.
        fused: True selects the C kernel for fp32 and fp64 on a CPU too, and leaves a GradScaler's unscaling
            to the step. False selects tensor ops.
        capturable: keep the step count on the device, so that a CUDA graph can capture the step.
        differentiable: take torch's own step, which autograd can follow. It goes with none of the added
            options.
        decoupled_weight_decay: shrink the weights as `AdamW` does, in place of the L2 penalty.
        backend: "auto" chooses a path for each parameter, and `explain()` says which. "triton" demands the
            Triton kernels, "native" the C kernel, and "foreach" torch's tensor ops.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        eps_hat: add `eps` before the bias correction, as Keras and TensorFlow do.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: None, the default, rounds bf16 and fp16 weights without masters at random. False
            rounds to the nearest, as torch does. True is as None, but cannot go with `master_weights`.
        state_bits: store each moment in 32, 16 or 8 bits, whatever the parameter's dtype. AMSGrad cannot have
            8.
        ema_decay: keep an average of each weight, `average = decay * average + (1 - decay) * w`. See
            `averaged_weights()`.

    Example:
        >>> optimizer = torch_ext_optim.Adam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        >>> model(inputs).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    _torch_class = torch.optim.Adam
    _family = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[AdamOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        self._construct(params, defaults, options)

    @staticmethod
    def _read_group(group: Mapping[str, Any], options: Options) -> tuple[Rule, Hyper]:
        return adam.read_group(group, options.eps_hat)


class AdamW(Adam, torch.optim.AdamW):
    """A drop-in `torch.optim.AdamW`, with the same arguments and checkpoints, and a faster step.

    For a weight w with gradient g, step number t does this::

        w = w * (1 - lr * weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    bf16 and fp16 weights are rounded up or down at random, with their state, so that small updates add up on
    average. That takes no extra memory.

    The arguments up to `differentiable` are torch's, and the rest are added options. A param group may set
    the last four for its own parameters. `load_state_dict` takes each option that you leave out from the
    checkpoint, except `backend`, `zero_grads` and `shard_group`.

    Args:
        params: parameters, named parameters, or dicts that are param groups.
        lr: the learning rate, as a number or a tensor.
        betas: beta1 and beta2, the decays of the two moments.
        eps: added to the denominator.
        weight_decay: how much the weights shrink, as above.
        amsgrad: divide by the largest v so far.
        maximize: climb the gradient.
        foreach: True selects torch's tensor ops in place of our kernels.
        fused: True selects the C kernel for fp32 and fp64 on a CPU too, and leaves a GradScaler's unscaling
            to the step. False selects tensor ops.
        capturable: keep the step count on the device, so that a CUDA graph can capture the step.
        differentiable: take torch's own step, which autograd can follow. It goes with none of the added
            options.
        decoupled_weight_decay: must be True. It is there for libraries that pass `defaults` back in.
        backend: "auto" chooses a path for each parameter, and `explain()` says which. "triton" demands the
            Triton kernels, "native" the C kernel, and "foreach" torch's tensor ops.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        eps_hat: add `eps` before the bias correction, as Keras and TensorFlow do.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: None, the default, rounds bf16 and fp16 weights without masters at random. False
            rounds to the nearest, as torch does. True is as None, but cannot go with `master_weights`.
        state_bits: store each moment in 32, 16 or 8 bits, whatever the parameter's dtype. AMSGrad cannot have
            8.
        ema_decay: keep an average of each weight, `average = decay * average + (1 - decay) * w`. See
            `averaged_weights()`.

    Example:
        Train bf16 weights in 6 bytes a parameter, but keep 32-bit state for the embedding:

        >>> model.bfloat16()
        >>> groups = [
        ...     {"params": model.embedding.parameters(), "state_bits": 32},
        ...     {"params": model.layers.parameters()},
        ... ]
        >>> optimizer = torch_ext_optim.AdamW(groups, lr=1e-4, state_bits=8)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,  # For libraries that pass `optimizer.defaults` back in.
        **options: Unpack[AdamOptions],
    ) -> None:
        if not decoupled_weight_decay:
            raise ValueError("AdamW always decouples its weight decay. For an L2 penalty, use Adam.")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )
