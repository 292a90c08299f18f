"""Drop-in Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer.base import FusedOptimizer
from ._options import Backend, StateBits
from ._rules import adam
from ._rules.base import Hyper, Rule

__all__ = ["Adam", "AdamW"]


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with the same arguments and checkpoints, and these besides:

    Args:
        backend: "auto" is Triton on CUDA and torch's ops elsewhere. "triton" and "foreach" force one.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an inf or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        master_weights: keep fp32 state and exact fp32 weights for bf16 and fp16 parameters.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        eps_hat: add `eps` before bias correction, as Keras and TensorFlow do.
        stochastic_rounding: round bf16 weights, and their bf16 state, without bias.
        state_bits: 32, 16 or 8 bits for each moment, whatever the parameter's dtype.
        ema_decay: keep an fp32 exponential average of the weights, with this decay.
    """

    _torch_class = torch.optim.Adam
    _state_keys = adam.STATE_KEYS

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
        backend: Backend = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        skip_nonfinite: bool = False,
        zero_grads: bool = False,
        master_weights: bool = False,
        shard_group: Any = None,
        eps_hat: bool = False,
        stochastic_rounding: bool = False,
        state_bits: StateBits | None = None,
        ema_decay: float | None = None,
    ) -> None:
        self._set_options(
            shard_group,
            backend=backend,
            max_grad_norm=max_grad_norm,
            max_grad_value=max_grad_value,
            skip_nonfinite=skip_nonfinite,
            zero_grads=zero_grads,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            ema_decay=ema_decay,
            eps_hat=eps_hat,
        )
        self._torch_class.__init__(
            self,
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
        )

    def _read_group(self, group: Mapping[str, Any]) -> tuple[Rule, Hyper]:
        return adam.read_group(group, self._step_driver.options.flags["eps_hat"])


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same arguments and checkpoints. `Adam` describes the added ones."""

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
        backend: Backend = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        skip_nonfinite: bool = False,
        zero_grads: bool = False,
        master_weights: bool = False,
        shard_group: Any = None,
        eps_hat: bool = False,
        stochastic_rounding: bool = False,
        state_bits: StateBits | None = None,
        ema_decay: float | None = None,
        decoupled_weight_decay: bool = True,  # Libraries rebuild an optimizer from its `defaults`.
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
            decoupled_weight_decay=True,
            backend=backend,
            max_grad_norm=max_grad_norm,
            max_grad_value=max_grad_value,
            skip_nonfinite=skip_nonfinite,
            zero_grads=zero_grads,
            master_weights=master_weights,
            shard_group=shard_group,
            eps_hat=eps_hat,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            ema_decay=ema_decay,
        )
