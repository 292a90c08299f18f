"""Keep weights, gradients and state in host memory with FSDP2, step there, and resume from a checkpoint.

    OMP_NUM_THREADS=8 torchrun --standalone --nproc-per-node 2 examples/distributed/fsdp_cpu_offload.py

Start one process for each GPU. One is enough. FSDP2 copies each layer to the GPU only while that layer
computes, so the optimizer sees CPU shards, and steps them with its C kernel. Set OMP_NUM_THREADS to each
process's share of the cores, because torchrun otherwise gives it one thread.

This has run only without a GPU, on gloo, where the CPU stands in for the GPU too. The copies between host
and GPU, pinned memory and NCCL have not run.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from helpers.language_model import DEVICE, MEMORY_MODES, new_model
from helpers.sharded_run import train_and_resume
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import torch_ext_optim


def new_run(bytes_a_parameter: int) -> tuple[nn.Module, torch_ext_optim.AdamW]:
    # The shards themselves are bf16. A MixedPrecisionPolicy would keep fp32 shards on the host.
    model = new_model(torch.bfloat16)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda"))
    # Make the optimizer after sharding. `max_grad_norm` clips by the norm over all ranks.
    options = MEMORY_MODES[bytes_a_parameter]
    return model, torch_ext_optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bytes", type=int, nargs="+", choices=MEMORY_MODES, default=[6])
    parser.add_argument("--out", type=Path, default=Path("runs/offload"), help="the folder for checkpoints")
    args = parser.parse_args()

    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The gradients' norm is summed on the host, which needs gloo beside NCCL.
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    for size in args.bytes:
        train_and_resume(f"{size} bytes", partial(new_run, size), args.steps, args.out / f"{size}-bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
