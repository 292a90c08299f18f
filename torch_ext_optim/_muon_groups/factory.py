"""`MuonFactory`: the whole optimizer from a model, for trainers and configuration files."""

import inspect
from typing import Any

from torch import nn

from .._options import options_of
from ..muon import Muon
from .groups import muon_groups
from .keys import check_adamw, nearest

# Hugging Face's Trainer passes these for its AdamW. Muon has an `eps` too, which means something else.
_FOR_ADAMW = ("betas", "eps", "fused")
_HYPERPARAMETERS = inspect.signature(Muon).parameters.keys() - {"params", "options"}
_ARGUMENTS = {*_HYPERPARAMETERS, *options_of("Muon"), "adamw", "overrides", *_FOR_ADAMW}


class MuonFactory:
    """Builds a `Muon` optimizer for a whole model: `MuonFactory(**defaults)(model, **options)`.

    The options overrule the defaults, and both take these arguments:

    - Those of `Muon`, except that `adjust_lr_fn` defaults to "match_rms_adamw", with which one learning rate
      suits both Muon and AdamW.
    - `adamw` and `overrides`, for `muon_groups`.
    - `betas`, `eps` and `fused`, for the AdamW groups. The same keys in `adamw` overrule these.

    Example:
        >>> optimizer = MuonFactory(lr=3e-3, adamw={"state_bits": 8})(model.bfloat16())

        Hugging Face's Trainer takes the class itself, and passes the model:

        >>> options = {**Trainer.get_optimizer_cls_and_kwargs(args)[1], "weight_decay": args.weight_decay}
        >>> trainer = Trainer(model, args, optimizer_cls_and_kwargs=(MuonFactory, options))
    """

    def __init__(self, **defaults: Any) -> None:
        _refuse_unknown(defaults)
        self.defaults = defaults

    def __call__(self, model: nn.Module, **options: Any) -> Muon:
        _refuse_unknown(options)
        arguments = {"adjust_lr_fn": "match_rms_adamw", **self.defaults, **options}
        adamw = {name: arguments.pop(name) for name in _FOR_ADAMW if name in arguments}
        if (given := arguments.pop("adamw", None)) is not None:
            check_adamw(given)
            adamw.update(given)
        groups = muon_groups(model, adamw, arguments.pop("overrides", None))
        return Muon(groups, **arguments)


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    for name in arguments:
        if name not in _ARGUMENTS:
            raise TypeError(
                f"MuonFactory has no argument {name!r}. The nearest is {nearest(name, _ARGUMENTS)!r}. Keys "
                "for the AdamW groups alone go in adamw={...}."
            )
