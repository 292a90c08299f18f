"""The manual's way to move a sharded Trainer run to 6 bytes, on two gloo ranks that run this file."""

import os
import re
import shutil
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ROOT, assert_same_bits, run_python

import torch_ext_optim

PACKED = "packed_moments"


@pytest.mark.exhaustive
def test_a_sharded_trainer_run_moves_to_six_bytes(tmp_path):
    if not os.environ.get("CI"):  # There, a missing library must fail and not skip.
        pytest.importorskip("transformers")
    printed = run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        __file__,
        cwd=tmp_path,
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        CUDA_VISIBLE_DEVICES="",
    )
    assert "The run has moved" in printed


def fsdp_on_a_cpu():
    """Accelerate ignores its FSDP plugin unless it finds accelerators. Nothing else needs them."""
    from accelerate.state import AcceleratorState, DistributedType

    construct = AcceleratorState.__init__

    def construct_with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        construct(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    return mock.patch.object(AcceleratorState, "__init__", construct_with_plugin)


class Snapshot(NamedTuple):
    weights: torch.Tensor  # All of them, in one row.
    words: dict  # Each parameter's packed moments, by its name.


def snapshot(model, optimizer):
    weights = torch.cat([param.detach().full_tensor().flatten().float() for param in model.parameters()])
    states = {name: optimizer.state.get(param, {}) for name, param in model.named_parameters()}
    return Snapshot(
        weights, {name: state[PACKED].full_tensor() for name, state in states.items() if PACKED in state}
    )


def train(folder, dtype, resume=None, **options):
    """Returns the optimizer, and snapshots from before and after training up to step 6."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(33, (24, 8))]
    args = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        weight_decay=0.1,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    _, hyperparameters = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    ours = (torch_ext_optim.AdamW, hyperparameters | options) if options else None
    trainer = transformers.Trainer(model, args, train_dataset=data, optimizer_cls_and_kwargs=ours)
    snapshots = []

    class TakeSnapshots(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            snapshots.append(snapshot(model, trainer.optimizer))

        on_train_end = on_train_begin

    trainer.add_callback(TakeSnapshots)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.optimizer.optimizer, *snapshots


def run_the_recipe():
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    (recipe,) = [block for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "to_dcp" in block]
    names = {"shutil": shutil, "torch": torch, "torch_ext_optim": torch_ext_optim}
    exec(recipe.replace("checkpoint-500", "checkpoint-2"), names)


def move_on_this_rank():
    optimizer, _, wide = train("runs/mine", torch.float32)
    assert type(optimizer) is torch.optim.AdamW
    with pytest.raises(dist.checkpoint.CheckpointException, match=f"Missing key.*{PACKED}"):
        train("runs/unconverted", torch.bfloat16, "runs/mine/checkpoint-2", state_bits=8)
    if dist.get_rank() == 0:
        run_the_recipe()
    dist.barrier()

    optimizer, start, moved = train("runs/moved", torch.bfloat16, "runs/moved/checkpoint-2", state_bits=8)
    packed = torch.load("packed.pt")["optimizer"]["state"]
    assert_same_bits([start.words[name] for name in packed], [state[PACKED] for state in packed.values()])
    for param, state in optimizer.state.items():
        assert state.keys() == {"step", PACKED} and state["step"] == 6
        assert param.itemsize == state[PACKED].itemsize == 2
    # Packing the moments adds less to the distance from the fp32 run than bf16 weights do.
    *_, unpacked = train("runs/unpacked", torch.bfloat16, "runs/mine/checkpoint-2", state_bits=32)
    assert (moved.weights - wide.weights).norm() < 2 * (unpacked.weights - wide.weights).norm()

    *_, resumed = train("runs/resumed", torch.bfloat16, "runs/moved/checkpoint-4", state_bits=8)
    assert_same_bits([resumed.weights, *resumed.words.values()], [moved.weights, *moved.words.values()])
    dist.destroy_process_group()
    print("The run has moved")


if __name__ == "__main__":
    with fsdp_on_a_cpu():
        move_on_this_rank()
