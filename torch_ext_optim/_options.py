"""The arguments that `torch.optim` does not have.

They stay out of the param groups: `torch.distributed.checkpoint` refuses a checkpoint that lacks
any key of the live groups, and a checkpoint must not change them.
"""

from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal, get_args

Backend = Literal["auto", "triton", "foreach"]


@dataclass(frozen=True)
class Options:
    backend: Backend = "auto"
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    skip_nonfinite: bool = False
    zero_grads: bool = False
    master_weights: bool = False
    eps_hat: bool = False
    lr_in_momentum: bool = False

    def __post_init__(self) -> None:
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}, not {self.backend!r}")
        for name in ("max_grad_norm", "max_grad_value"):
            limit = getattr(self, name)
            if limit is None:
                continue
            if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0:
                raise ValueError(f"{name} must be a positive number, or None for no clipping, not {limit!r}")
            object.__setattr__(self, name, float(limit))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and value not in (True, False):
                raise ValueError(f"{field.name} must be True or False, not {value!r}")

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def in_use(self) -> list[str]:
        """The options, other than the backend, that are switched on."""
        return [field.name for field in fields(self) if field.name != "backend" and getattr(self, field.name)]
