"""Writes what `checkpoints/` lacks. A file that is there is a released format: never replace it."""

from pathlib import Path

import torch

import torch_ext_optim

RECIPES = {
    "sgd": ("SGD", torch.float32, {"momentum": 0.9, "dampening": 0.5}),
    "sgd_lr_in_momentum": ("SGD", torch.float32, {"momentum": 0.9, "lr_in_momentum": True}),
    "adam_amsgrad": ("Adam", torch.float32, {"amsgrad": True}),
    "adamw_bf16_master": ("AdamW", torch.bfloat16, {"master_weights": True}),
    "adamw_fp16_master": ("AdamW", torch.float16, {"master_weights": True}),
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


def pickled():
    param = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    optimizer = torch_ext_optim.Adam([param], lr=0.1, max_grad_norm=1.0)
    param.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    return optimizer


if __name__ == "__main__":
    contents = {name: record(*recipe) for name, recipe in RECIPES.items()} | {"pickled": pickled()}
    for name, content in contents.items():
        path = Path(__file__).parent / "checkpoints" / f"{name}.pt"
        if not path.exists():
            torch.save(content, path)
