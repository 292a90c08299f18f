"""Pretrain a small mixture of experts with Muon under Trainer, in 6 bytes a parameter, and then resume.

    torchrun --standalone --nproc-per-node 2 examples/distributed/muon_experts_trainer.py

Start one process for each GPU. The ranks use DDP, or FSDP2 with --fsdp, which Accelerate allows only on an
accelerator. This has run only without a GPU, on gloo. NCCL has not run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from helpers.trainer_run import DATASET, new_arguments
from torch import nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, set_seed

import torch_ext_optim


def new_model() -> nn.Module:
    set_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def new_trainer(model: nn.Module, out: Path, steps: int, fsdp: bool) -> Trainer:
    # Under FSDP, `bf16=True` would make Accelerate widen the weights to fp32.
    args = new_arguments(out, steps, learning_rate=1e-2, fsdp=fsdp, bf16=False)
    _, hyperparameters = Trainer.get_optimizer_cls_and_kwargs(args)  # The lr, and AdamW's betas and eps.
    options = {
        **hyperparameters,
        "weight_decay": args.weight_decay,
        "adamw": {"state_bits": 8},
        "stochastic_rounding": True,  # Stated, so that FSDP's checkpoints keep the rounding's noise too.
    }
    return Trainer(
        model, args, train_dataset=DATASET, optimizer_cls_and_kwargs=(torch_ext_optim.MuonFactory, options)
    )


def bytes_a_parameter(trainer: Trainer) -> float:
    """Those of the weights, of gradients like them, and of the optimizer's state without its step counts."""
    weights = list(trainer.model.parameters())
    state = [tensor for each in trainer.optimizer.state.values() for tensor in each.values() if tensor.dim()]
    return sum(tensor.nbytes for tensor in 2 * weights + state) / trainer.model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default="runs/muon_experts", help="the folder for checkpoints")
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    args = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Trainer would start NCCL alone. With gloo beside it, Muon's ranks agree without waiting for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")

    whole = new_trainer(new_model(), args.out, args.steps, args.fsdp)
    whole.train()

    # Load the weights here, because without FSDP the Trainer of transformers 5.27 skips stacked experts.
    checkpoint = str(args.out / f"checkpoint-{args.steps // 2}")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    resumed = new_trainer(model, args.out, args.steps, args.fsdp)
    resumed.train(resume_from_checkpoint=checkpoint)

    verdicts = list(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    same = all(whole.accelerator.gather_for_metrics(verdicts))  # Those of every rank.
    if whole.is_world_process_zero():
        print(torch_ext_optim.explain_muon_groups(whole.model))
        first, *_, last = (entry["loss"] for entry in whole.state.log_history if "loss" in entry)
        print(f"{whole.args.world_size} ranks, {bytes_a_parameter(whole):.2f} bytes a parameter")
        print(f"Mean loss {first:.3f} in the first half, and {last:.3f} in the second")
        print(f"Resumed from step {args.steps // 2}, and every rank ended with the same weights: {same}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
