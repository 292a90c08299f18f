"""The two `examples/*/in_backward_*.py` recipes, against ordinary steps under the same trainer."""

import importlib
import os
import re
import sys

import pytest
from support import ROOT, assert_same_bits, everything, internals
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# Where CI is set, a missing library must fail and not skip.
load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
accelerate, _, transformers = map(load, ("accelerate", "lightning", "transformers"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore", "error:::torch_ext_optim", "error:.*lr_scheduler"),
]


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    for folder in ("trainer", "lightning"):
        monkeypatch.syspath_prepend(ROOT / "examples" / folder)
    monkeypatch.setattr(internals.in_backward, "BUCKET_BYTES", 4096)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer leaves its choices there.
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def hook_calls():
    """The learning rate at each call of a step hook, and a weight."""
    calls = []

    def record(optimizer, *_):
        group = optimizer.param_groups[0]
        calls.append((group["lr"], group["params"][0].float().sum().item()))

    with register_optimizer_step_pre_hook(record), register_optimizer_step_post_hook(record):
        yield calls


@pytest.mark.parametrize("accumulate", [1, 2])
def test_trainer_counts_saves_and_steps_as_usual(accumulate, tmp_path, hook_calls):
    example = importlib.import_module("in_backward_trainer")
    results = []
    for trainer_class in (transformers.Trainer, example.InBackwardTrainer):
        folder = tmp_path / trainer_class.__name__
        settings = {"max_steps": 3, "save_steps": 2, "gradient_accumulation_steps": accumulate}
        trainer = example.new_trainer(trainer_class, str(folder), width=16, **settings)
        trainer.train()
        assert trainer.state.global_step == 3
        assert sorted(path.name for path in folder.glob("checkpoint*")) == ["checkpoint-2", "checkpoint-3"]
        results.append(everything(trainer.optimizer))
    assert_same_bits(*results)
    assert len(hook_calls) == 12 and hook_calls[:6] == hook_calls[6:]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_lightning_counts_saves_and_steps_as_usual(accumulate, tmp_path, hook_calls):
    """With four batches an epoch and three to a step, an epoch ends in a short accumulation."""
    example = importlib.import_module("in_backward_lightning")
    results = []
    for module_class in (example.OrdinaryModule, example.InBackwardModule):
        folder = tmp_path / module_class.__name__
        settings = {"batch_size": 2, "max_steps": 4, "accumulate_grad_batches": accumulate}
        trainer = example.fit(module_class(width=8), folder, **settings)
        assert trainer.global_step == 4
        assert (folder / "step=4.ckpt").exists()
        results.append(everything(trainer.optimizers[0]))
    assert_same_bits(*results)
    assert len(hook_calls) == 16 and hook_calls[:8] == hook_calls[8:]


def test_a_trainers_clipping_is_refused_by_name(tmp_path, hook_calls):
    example = importlib.import_module("in_backward_trainer")
    with pytest.raises(ValueError, match="max_grad_norm"):
        example.new_trainer(example.InBackwardTrainer, str(tmp_path), width=16, max_grad_norm=1.0).train()
    example = importlib.import_module("in_backward_lightning")
    with pytest.raises(ValueError, match="gradient_clip_val"):
        example.fit(example.InBackwardModule(width=8), tmp_path, max_steps=1, gradient_clip_val=1.0)
    assert not hook_calls


def test_a_block_under_lightning_is_refused(tmp_path, hook_calls):
    """Lightning counts calls of `step()`, so `global_step` would stay at 0."""
    example = importlib.import_module("in_backward_lightning")

    class Module(example.OrdinaryModule):
        def backward(self, loss):
            with self.optimizers().step_in_backward():
                loss.backward()

    with pytest.raises(RuntimeError, match=r"would bypass LightningOptimizer\.step"):
        example.fit(Module(width=8), tmp_path, max_steps=1)
    assert len(hook_calls) == 1  # Only the pre-hook of Lightning's own call.


@pytest.mark.parametrize(("name", "width"), [("in_backward_trainer", 64), ("in_backward_lightning", 128)])
def test_the_example_saves_memory_and_resumes(name, width, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--width", str(width), "--steps", "3"])
    importlib.import_module(name).main()
    printed = capsys.readouterr().out
    ordinary, in_backward = map(float, re.findall(r"peak memory (\S+) MB", printed))
    assert in_backward < ordinary
    assert "reached the same weights: True" in printed
