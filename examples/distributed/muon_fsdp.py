"""Train with Muon under FSDP2 in 6 bytes a parameter, and resume through torch.distributed.checkpoint.

    torchrun --standalone --nproc-per-node 2 examples/distributed/muon_fsdp.py

Start one process for each GPU. This has run only without a GPU, on gloo. NCCL has not run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from helpers.language_model import DEVICE, new_model
from helpers.sharded_run import train_and_resume
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_ext_optim


def new_run() -> tuple[nn.Module, torch_ext_optim.Muon]:
    # The shards themselves are bf16. A MixedPrecisionPolicy would keep fp32 shards.
    model = new_model(torch.bfloat16)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    query_key_value = {"split_sizes": (model.tokens.embedding_dim,) * 3}  # The sizes of the whole matrix.
    factory = torch_ext_optim.MuonFactory(
        lr=3e-3,
        max_grad_norm=1.0,  # By the norm over all ranks and all groups.
        stochastic_rounding=True,  # Stated, so that distributed checkpoints keep the rounding's noise too.
        adamw={"state_bits": 8},
        overrides={"*.in_proj_weight": query_key_value},
    )
    return model, factory(model)  # After sharding, which replaces the parameters.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/muon_fsdp"), help="the checkpoint's folder")
    args = parser.parse_args()

    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    train_and_resume("Muon in 6 bytes", new_run, args.steps, args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
