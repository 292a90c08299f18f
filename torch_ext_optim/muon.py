"""Muon for the hidden matrices and AdamW for the rest, as one optimizer."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._optimizer.base import FusedOptimizer
from ._optimizer.requests import param_names
from ._options import Options, SharedOptions
from ._rules import muon
from ._rules.base import Hyper, Rule, TensorMismatch
from ._torch_private import disable_dynamo

__all__ = ["Muon"]

# An AdamW group is given these. They stay out of `defaults`, where OneCycleLR would take `betas` for a sign
# that there is no `momentum` to cycle, and where `eps` is the iteration's.
_ADAMW_KEYS = {"betas": (0.9, 0.999), "eps": 1e-8}


class Muon(FusedOptimizer, torch.optim.Muon):
    """A drop-in `torch.optim.Muon` that also steps param groups as `AdamW`, and so serves a whole model.

    For a matrix W with gradient G and momentum buffer B, a step does this::

        B = momentum * B + (1 - momentum) * G
        D = momentum * B + (1 - momentum) * G if nesterov else B
        W = W * (1 - lr * weight_decay) - lr * factor * orthogonalise(D)

    `orthogonalise` brings the singular values near 1, by `ns_steps` steps of the Newton-Schulz iteration.
    `muon_groups(model)` makes suitable param groups. A group may have these keys beside torch's:

    - `use_muon=False` steps it as `AdamW` would. Its `lr` and `weight_decay` default to the constructor's,
      and its `betas` and `eps` to AdamW's own. It may set AdamW's other keys, such as `amsgrad` or `fused`.
    - `flatten` is required for more than two dimensions. True suits a convolution, whose matrix is the first
      dimension by all the rest. False suits a stack of matrices in the last two dimensions, such as experts.
    - `transposed=True` says that the matrices are stored inputs by outputs, as in GPT-2.
    - `split_sizes` cuts the outputs into blocks that are orthogonalised apart, as for fused Q, K and V.

    bf16 and fp16 weights are rounded up or down at random, with their state, so that small updates add up on
    average. That takes no extra memory.

    The arguments up to `adjust_lr_fn` are torch's, and the rest are added options. A param group may set the
    last four for its own parameters. `load_state_dict` takes each option that you leave out from the
    checkpoint, except `backend`, `zero_grads` and `shard_group`.

    Args:
        params: parameters, named parameters, or dicts that are param groups.
        lr: the learning rate, as a number or a tensor.
        weight_decay: how much the weights shrink, as above.
        momentum: the buffer's decay.
        nesterov: use Nesterov's momentum.
        ns_coefficients: the iteration's (a, b, c), or a list with a triple for each of the `ns_steps`.
        eps: the least norm by which D is divided before the iteration.
        ns_steps: how many steps the iteration takes, below 100.
        adjust_lr_fn: chooses `factor` from the outputs m and inputs n of each matrix or block. None or
            "original" is sqrt(max(1, m / n)), and "spectral_unclamped" is sqrt(m / n). "match_rms_adamw" is
            0.2 * sqrt(max(m, n)), with which AdamW's learning rate suits Muon too.
        backend: "auto" chooses a path for each parameter, and `explain()` says which. "triton" demands the
            Triton kernels, "native" the C kernel, and "foreach" torch's tensor ops.
        max_grad_norm: clip the global gradient norm as `clip_grad_norm_` does, leaving `.grad` alone.
        max_grad_value: clamp each gradient element as `clip_grad_value_` does, after any norm clipping.
        skip_nonfinite: change nothing on a step with an infinite or NaN gradient.
        zero_grads: zero the gradients in place during the step.
        shard_group: the process group whose ranks hold different parameters, for the global norm.
        master_weights: keep exact fp32 weights, and fp32 state, for bf16 and fp16 parameters.
        stochastic_rounding: None, the default, rounds bf16 and fp16 weights without masters at random. False
            rounds to the nearest, as torch does. True is as None, but cannot go with `master_weights`. It
            also saves the noise's count in the state, for an exact resume from a distributed checkpoint.
        state_bits: store the state in 32 or 16 bits. Only a group with `use_muon=False` can have 8.
        ema_decay: keep an average of each weight, `average = decay * average + (1 - decay) * w`. See
            `averaged_weights()`.

    Example:
        Train a whole model in 6 bytes a parameter:

        >>> groups = torch_ext_optim.muon_groups(model.bfloat16(), adamw={"state_bits": 8})
        >>> optimizer = torch_ext_optim.Muon(groups, adjust_lr_fn="match_rms_adamw")
    """

    _torch_class = torch.optim.Muon
    _family = "Muon"
    _optional_keys = (
        *("use_muon", "flatten", "transposed", "split_sizes", "maximize"),
        *("betas", "amsgrad", "decoupled_weight_decay", "foreach", "fused", "capturable"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | Sequence[Sequence[float]] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        self._construct(params, defaults, options)

    def _construct_in_torch(self, params: Any, defaults: dict[str, Any]) -> None:
        """Not by the constructor of torch's Muon, which would refuse the vectors of an AdamW group."""
        for key, name in (
            ("lr", "Learning rate"),
            ("momentum", "momentum"),
            ("weight_decay", "weight decay"),
        ):
            if not defaults[key] >= 0:
                raise ValueError(f"{name} should be >= 0 but is: {defaults[key]}")
        torch.optim.Optimizer.__init__(self, params, defaults)

    def _tensor_keys(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        is_for_iteration = group.get("use_muon", True)  # The iteration's `eps` is read on the host.
        return ("lr", "weight_decay", "momentum") if is_for_iteration else super()._tensor_keys(group)

    @staticmethod
    def _read_group(group: Mapping[str, Any], options: Options) -> tuple[Rule, Hyper]:
        return muon.read_group(group) if muon.uses_muon(group) else muon.read_adamw_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a param group, as in torch. The class's docstring lists the keys that it may have.

        Example:
            >>> optimizer.add_param_group({"params": embedding.parameters(), "use_muon": False})
        """
        if isinstance(param_group, dict):  # Otherwise torch raises its own error.
            _refuse_foreign_keys(param_group)
            if not muon.uses_muon(param_group):
                for key, value in _ADAMW_KEYS.items():
                    param_group.setdefault(key, value)
            _record_decoupled_decay(param_group)
            if self.param_groups and "param_names" in self.param_groups[0]:
                _give_names(param_group, prefix=f"group_{len(self.param_groups)}")
        super().add_param_group(param_group)

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """The state and the param groups, in torch's layout. Masters and averages are in the state.

        The dict's `_metadata` attribute records the added options, and `torch.save` keeps it.

        Example:
            >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        """
        for group in self.param_groups:  # The user may have switched a group to AdamW since it was added.
            _record_decoupled_decay(group)
        return super().state_dict()

    def _check_group_params(self, group: dict[str, Any]) -> None:
        rule, params = self._context().rule_and_formats(group)[0], group["params"]
        for index, param in enumerate(params):
            try:
                # In AdamW's groups too, where a sorting by shape puts all flat shards.
                muon.refuse_flat_shard(param)
                if not is_lazy(param):
                    rule.check_param(param)
            except TensorMismatch as mismatch:
                name = param_names(self)[index - len(params)]  # This group is the last.
                raise TensorMismatch(f"Muon cannot take {name}: {mismatch}") from None
        super()._check_group_params(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # A group that an AdamW saved lacks keys that schedulers look for.
            for key, value in self.defaults.items():
                # torch adds this default on loading, though Muon has no such key.
                if key != "differentiable":
                    group.setdefault(key, value)


def _give_names(group: dict[str, Any], prefix: str) -> None:
    """`muon_groups` names its parameters, and torch wants names in all groups or in none."""
    params = group["params"]
    if "param_names" in group or isinstance(params, set):  # For a set, torch raises its own error.
        return
    group["params"] = params = [params] if isinstance(params, Tensor) else params
    if isinstance(params, Iterator):
        group["params"] = params = list(params)
    if not any(isinstance(param, tuple) for param in params):
        group["param_names"] = [f"{prefix}.{index}" for index, _ in enumerate(params)]


def _record_decoupled_decay(group: dict[str, Any]) -> None:
    """Without this key, an `Adam` that loads an AdamW group would add the weight decay to the gradient."""
    if not muon.uses_muon(group):
        group.setdefault("decoupled_weight_decay", True)


def _refuse_foreign_keys(group: Mapping[str, Any]) -> None:
    """Other libraries choose a group's rule with keys that torch would carry along unread."""
    rule = "muon" if muon.uses_muon(group) else "adamw"
    asks_for_another_rule = {
        "algorithm": group.get("algorithm", rule) != rule,
        "use_fallback": rule == "muon" and bool(group.get("use_fallback")),
        "use_adamw": rule == "muon" and bool(group.get("use_adamw")),
    }
    for key, asks in asks_for_another_rule.items():
        if asks:
            raise ValueError(
                f"{key}={group[key]!r} is another library's way to choose a param group's rule. Here a group "
                "uses Muon, or AdamW if it has use_muon=False."
            )
    if "betas" in group and "use_muon" not in group:  # Only a warning, since torch's Muon takes such a group.
        warnings.warn(
            "A param group has betas, which Muon ignores. If the group is meant for AdamW, give it "
            "use_muon=False. Otherwise remove the betas, or set use_muon=True.",
            stacklevel=3,
        )
    if group.get("differentiable"):
        raise ValueError("Muon has no differentiable step")
