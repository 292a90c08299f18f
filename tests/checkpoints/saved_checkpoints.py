"""Writes what `checkpoints/` lacks. A file that is there is a released format: never replace it."""

import copy
from pathlib import Path

import torch

import torch_ext_optim

RECIPES = {
    "sgd": ("SGD", torch.float32, {"momentum": 0.9, "dampening": 0.5}),
    "sgd_lr_in_momentum": ("SGD", torch.float32, {"momentum": 0.9, "lr_in_momentum": True}),
    "adam_amsgrad": ("Adam", torch.float32, {"amsgrad": True}),
    "adamw_bf16_master": ("AdamW", torch.bfloat16, {"master_weights": True}),
    "adamw_fp16_master": ("AdamW", torch.float16, {"master_weights": True}),
    "adamw_8_bit_master": ("AdamW", torch.bfloat16, {"master_weights": True, "state_bits": 8}),
    "adamw_16_bit_average": ("AdamW", torch.float32, {"state_bits": 16, "ema_decay": 0.9}),
    "sgd_stochastic": ("SGD", torch.bfloat16, {"momentum": 0.9, "stochastic_rounding": True}),
}
RECORDED = {
    "recorded_sgd": ("SGD", torch.bfloat16, {"momentum": 0.9, "max_grad_norm": 0.5, "ema_decay": 0.9}),
    "recorded_adamw_fp16": ("AdamW", torch.float16, {"eps_hat": True, "eps": 0.1}),
}
_FIRST_OPTIONS = {
    "backend": "foreach",
    "max_grad_norm": 2.0,
    "max_grad_value": 0.5,
    "skip_nonfinite": True,
    "zero_grads": True,
    "master_weights": True,
}
PICKLES = {
    "pickled_sgd": ("SGD", {**_FIRST_OPTIONS, "momentum": 0.9, "nesterov": True, "lr_in_momentum": True}),
    "pickled_adamw": ("AdamW", {**_FIRST_OPTIONS, "amsgrad": True, "eps": 0.01, "eps_hat": True}),
    "pickled_low_memory": (
        "AdamW",
        {
            **_FIRST_OPTIONS,
            "master_weights": False,
            "stochastic_rounding": True,
            "state_bits": 8,
            "ema_decay": 0.9,
        },
    ),
}
# The keys of each bf16 param group, for an AdamW whose constructor has `MIXED_DEFAULTS`.
MIXED_DEFAULTS = {"stochastic_rounding": True, "state_bits": 8, "ema_decay": 0.9, "max_grad_norm": 2.0}
MIXED_GROUPS = [
    {},
    {"state_bits": 32, "ema_decay": 0.5},
    {"stochastic_rounding": False, "master_weights": True, "state_bits": 16, "ema_decay": None},
]
# The weights' dtype, the constructor's options, and the keys of the AdamW group.
MUON_RECIPES = {
    "muon": (torch.float32, {}, {}),
    "muon_bf16_master": (torch.bfloat16, {"master_weights": True}, {}),
    "muon_six_bytes": (torch.bfloat16, {"stochastic_rounding": True, "ema_decay": 0.9}, {"state_bits": 8}),
}


def record(kind, dtype, options):
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.randn(16).to(dtype))
    optimizer = getattr(torch_ext_optim, kind)([param], lr=0.01, weight_decay=0.1, **options)
    for _ in range(3):
        param.grad = torch.randn(16).to(dtype)
        optimizer.step()
    checkpoint = optimizer.state_dict()
    checkpoint["state"] = {0: {key: value.clone() for key, value in checkpoint["state"][0].items()}}
    saved = {"weight": param.detach().clone(), "optimizer": checkpoint, "grad": param.grad}
    optimizer.step()
    return {**saved, "next_weight": optimizer.get_master_weights()[0]}


def recorded(kind, dtype, options):
    """A run whose checkpoint has a record, as a checkpoint and pickled, and the step that follows."""
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.randn(4, 4).to(dtype))
    optimizer = getattr(torch_ext_optim, kind)([param], lr=0.01, **options)
    for _ in range(4):
        saved = {"pickled": copy.deepcopy(optimizer), "optimizer": copy.deepcopy(optimizer.state_dict())}
        param.grad = torch.randn_like(param)
        optimizer.step()
    return {**saved, "grad": param.grad, "next_weight": optimizer.get_master_weights()[0]}


def pickled():
    param = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    optimizer = torch_ext_optim.Adam([param], lr=0.1, max_grad_norm=1.0)
    param.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    return optimizer


def pickled_with(kind, options):
    """An optimizer that has stepped and skipped, its `explain()`, the next gradients, and what follows."""
    torch.manual_seed(0)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)[: 2 if "stochastic_rounding" in options else 3]
    params = [torch.nn.Parameter(torch.randn(16).to(dtype)) for dtype in dtypes]
    optimizer = getattr(torch_ext_optim, kind)(params, lr=0.01, weight_decay=0.1, **options)
    for size in (1, torch.inf, 1):
        for param in params:
            param.grad = size * torch.randn_like(param)
        optimizer.step()
    grads = [torch.randn_like(param) for param in params]
    saved = {"optimizer": copy.deepcopy(optimizer), "routes": optimizer.explain(), "grads": grads}
    for param, grad in zip(params, grads):
        param.grad = grad.clone()
    optimizer.step()
    return {**saved, "next_weights": optimizer.get_master_weights(), "grad_norm": optimizer.grad_norm}


def mixed_optimizer(weights):
    groups = [{"params": [torch.nn.Parameter(each)], **keys} for each, keys in zip(weights, MIXED_GROUPS)]
    return torch_ext_optim.AdamW(groups, lr=0.1, **MIXED_DEFAULTS)


def mixed_groups():
    """An optimizer whose groups differ in format, pickled and as a checkpoint, and the step that follows."""
    torch.manual_seed(0)
    optimizer = mixed_optimizer([torch.randn(16).bfloat16() for _ in MIXED_GROUPS])
    params = [group["params"][0] for group in optimizer.param_groups]
    for _ in range(4):
        saved = {"pickled": copy.deepcopy(optimizer), "optimizer": copy.deepcopy(optimizer.state_dict())}
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return {
        **saved,
        "grads": [param.grad for param in params],
        "next_weights": optimizer.get_master_weights(),
    }


def muon_groups_of(weights, adamw):
    """A matrix, a stack with every layout key, and a vector."""
    matrix, stack, vector = map(torch.nn.Parameter, weights)
    return [
        {"params": [matrix]},
        {"params": [stack], "flatten": False, "transposed": True, "split_sizes": (8, 4)},
        {"params": [vector], "use_muon": False, **adamw},
    ]


def muon(dtype, options, adamw, pickles=False):
    """Muon after three steps, the next gradients, and what follows.

    The decay is so strong that the weights stay as small as a step, which their rounding then cannot hide.
    """
    torch.manual_seed(0)
    weights = [torch.zeros(shape, dtype=dtype) for shape in [(6, 16), (2, 4, 12), (16,)]]
    groups = muon_groups_of(weights, {"betas": (0.8, 0.9), **adamw})
    groups[1].update(ns_coefficients=[(3.0, -3.2, 1.2), (1.5, -0.5, 0.0)], ns_steps=2)
    settings = {"lr": 0.5, "weight_decay": 1.0, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}
    optimizer = torch_ext_optim.Muon(groups, **settings, **options)
    params = [group["params"][0] for group in groups]
    for _ in range(4):
        saved = {
            "weights": [param.detach().clone() for param in params],
            "optimizer": copy.deepcopy(optimizer if pickles else optimizer.state_dict()),
            "grads": [torch.randn_like(param) for param in params],
        }
        for param, grad in zip(params, saved["grads"]):
            param.grad = grad.clone()
        optimizer.step()
    return {**saved, "next_weights": optimizer.get_master_weights(), "grad_norm": optimizer.grad_norm}


if __name__ == "__main__":
    contents = {name: record(*recipe) for name, recipe in RECIPES.items()} | {"pickled": pickled()}
    contents |= {name: pickled_with(*recipe) for name, recipe in PICKLES.items()}
    contents |= {name: recorded(*recipe) for name, recipe in RECORDED.items()}
    contents["mixed_groups"] = mixed_groups()
    contents |= {name: muon(*recipe) for name, recipe in MUON_RECIPES.items()}
    every_option = {**_FIRST_OPTIONS, "state_bits": 16, "ema_decay": 0.9}
    contents["pickled_muon"] = muon(torch.bfloat16, every_option, {"state_bits": 8}, pickles=True)
    for name, content in contents.items():
        path = Path(__file__).parent / f"{name}.pt"
        if not path.exists():
            torch.save(content, path)
