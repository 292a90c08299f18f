"""Run by `test_launched_stacks.py` through the launcher, on two gloo ranks: FOLDER PROGRAM...

The programs make their optimizers through `torch.optim`, and compare with one process on the whole batch.
"""

import datetime
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_close
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer

import torch_ext_optim

RANKS, STEPS, LR, MAX_NORM = 2, 4, 0.1, 0.5
TORCH_ADAMW = torch_ext_optim.AdamW.__bases__[-1]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def batch(step):
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step))


def loss_of(model, inputs):
    return (model(inputs) - 1).square().mean()


def my_loss(model, step):
    return loss_of(model, batch(step).chunk(RANKS)[dist.get_rank()])


def groups(model):
    weights, biases = (
        [p for name, p in model.named_parameters() if kind in name] for kind in ("weight", "bias")
    )
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def expected():
    model = new_model()
    optimizer = TORCH_ADAMW(groups(model), lr=LR, foreach=False)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return list(model.parameters())


def zero2(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and gloo will do.
    config = {
        "train_batch_size": 8,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    for steps in (range(2), range(2, STEPS)):
        model = new_model()
        optimizer = torch.optim.AdamW(groups(model), lr=LR)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if steps.start:
            engine.load_checkpoint(folder)
        for step in steps:
            engine.backward(my_loss(engine, step))
            engine.step()
        engine.save_checkpoint(folder)
    assert_close(list(model.parameters()), expected())


def fsdp1(folder):
    saved = None
    for steps in (range(2), range(2, STEPS)):
        model = FSDP(new_model(), device_id=torch.device("cpu"), use_orig_params=True)
        optimizer = torch.optim.AdamW(
            groups(model), lr=LR, max_grad_norm=MAX_NORM, shard_group=dist.group.WORLD
        )
        if saved:
            set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        for step in steps:
            optimizer.zero_grad()
            my_loss(model, step).backward()
            optimizer.step()
        saved = get_state_dict(model, optimizer)
    assert_close(list(model.state_dict().values()), expected())


def zero_with_overlap(folder):
    """It would step with torch's functional SGD, and without the launcher's momentum."""
    model = new_model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True)
    with pytest.raises(RuntimeError, match="cannot apply momentum"):
        optimizer._init_zero_for_overlap()  # DDP's hook calls this before the first update.


def lightning_ddp(folder):
    """Lightning starts the second rank itself. The clipping comes from the launcher's command line."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, step):
            return my_loss(self.model, step)

        def configure_optimizers(self):
            return torch.optim.AdamW(groups(self.model), lr=LR)

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_epochs=1,
        barebones=True,
        default_root_dir=folder,
    )
    trainer.fit(module, range(STEPS))
    assert_close(list(module.parameters()), expected())
    print("lightning_ddp passed", flush=True)


def run_on_this_rank(programs, folder):
    """Under torchrun. One process runs them all, since starting it takes longer than they do."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    assert issubclass(torch.optim.AdamW, torch_ext_optim.AdamW)
    assert torch.optim.SGD([torch.ones(1)]).defaults["momentum"] == 0.25  # From the launcher's `--set`.
    for program in programs:
        globals()[program](folder)
        sys.stdout.write(f"{program} passed\n")  # One write, since the ranks share the pipe.
        sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, programs = Path(sys.argv[1]), sys.argv[2:]
    if programs == ["lightning_ddp"]:
        lightning_ddp(folder)
    else:
        run_on_this_rank(programs, folder)
