"""Every example runs. Most run in this process, which has already paid for importing torch."""

import importlib
import json
import os
import re
import sys
import warnings

import pytest
import torch
from support import CUDA, HAS_C, ROOT, everything, run_python

pytestmark = pytest.mark.slow
# Where CI is set, a missing library must fail and not skip.
need = importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Calls an example's `main` with these arguments, and returns what it printed."""
    for folder in ("basics", "trainer", "lightning"):
        monkeypatch.syspath_prepend(ROOT / "examples" / folder)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def with_trainer(monkeypatch):
    """Trainer leaves its choices in the environment, and Accelerate in its singletons."""
    _, accelerate = need("transformers"), need("accelerate")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def numbers(line):
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def state_bytes(optimizer, param):
    """The bytes of state for each element of the parameter."""
    return sum(tensor.nbytes for tensor in optimizer.state[param].values() if tensor.dim()) / param.numel()


def test_the_index_lists_every_example_and_each_finds_the_helpers():
    folder = ROOT / "examples"
    programs = {path for path in folder.glob("*/*.py") if path.parent.name != "helpers"}
    listed = re.findall(r"\]\((\w+/\w+\.py)\)", (folder / "README.md").read_text(encoding="utf-8"))
    assert {folder / link for link in listed} == programs
    assert all((path.parent / "helpers").samefile(folder / "helpers") for path in programs)


def test_train(run_example, tmp_path):
    lines = run_example("train", "--steps", 12, "--out", tmp_path).splitlines()
    rows = [line for line in lines if line.startswith("torch")]
    theirs, ours, theirs_fused, ours_fused = (numbers(row)[:2] for row in rows)
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert ours_fused == pytest.approx(theirs_fused, abs=2e-4)
    assert ours[1] < ours[0] - 1
    assert rows[-1].split()[-1] in ("native", "triton", "aten")
    assert (tmp_path / "torch_ext_optim.pt").exists()


def test_peak_memory_is_the_most_that_was_held_at_once(run_example, capsys):
    from helpers.peak_memory import print_peak_memory

    with print_peak_memory("Three in turn"):
        first = torch.ones(10**6, device="cuda" if CUDA else "cpu")
        second = first + 1
        del first
        second + 1
    (peak,) = numbers(capsys.readouterr().out)
    assert 8 <= peak < 9  # A GPU's allocator rounds sizes up.


def test_trainer_six_bytes_resumes_exactly_and_without_a_warning(run_example, with_trainer, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"torch_ext_optim|torch\.optim|transformers\.trainer$")
        printed = run_example("trainer_six_bytes", "--steps", 4, "--width", 128, "--out", tmp_path)
    assert "ended with the same weights: True" in printed
    peak, six_bytes = (float(megabytes) for megabytes in re.findall(r"([\d.]+) MB", printed))
    assert six_bytes < peak


def test_trainer_six_bytes_clips_accumulates_and_keeps_six_bytes(run_example, with_trainer, tmp_path):
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from trainer_six_bytes import new_trainer

    def look_at_gradients(optimizer, *_):
        grads = [param.grad for param in trainer.model.parameters()]
        assert {grad.dtype for grad in grads} == {torch.bfloat16}
        norms.append(torch.cat([grad.flatten() for grad in grads]).float().norm().item())

    trainer, norms, forwards = new_trainer(tmp_path, steps=2, width=32, max_grad_norm=0.01), [], []
    trainer.model.register_forward_hook(lambda *_: forwards.append(1))
    with register_optimizer_step_pre_hook(look_at_gradients):
        trainer.train()
    assert norms == pytest.approx([0.01, 0.01], rel=0.02) and len(forwards) == 4
    weights_and_state = [tensor for tensor in everything(trainer.optimizer.optimizer) if tensor.dim()]
    assert sum(tensor.nbytes for tensor in weights_and_state) == 4 * trainer.model.num_parameters()


def test_trainer_keeps_its_weight_decay_with_32_bit_embeddings(run_example, with_trainer, tmp_path):
    from trainer_32_bit_embeddings import new_trainer

    trainer = new_trainer(tmp_path, steps=2, width=16)
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    group_of = {param: group for group in optimizer.param_groups for param in group["params"]}
    for name, param in trainer.model.named_parameters():
        assert group_of[param]["weight_decay"] == (0.0 if "norm" in name else 0.05)
        assert group_of[param]["initial_lr"] == trainer.args.learning_rate
        assert state_bytes(optimizer, param) == (8 if "embed_tokens" in name else 2)


@pytest.mark.parametrize("name", ["trainer_32_bit_embeddings", "muon_trainer"])
def test_trainer_recipes_resume_exactly_and_without_a_warning(name, run_example, with_trainer, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "error", module=rf"{name}|torch_ext_optim|torch\.optim|transformers\.trainer$"
        )
        printed = run_example(name, "--steps", 4, "--width", 16, "--out", tmp_path)
    assert "ended with the same weights: True" in printed


def test_muon_trainer_has_trainers_hyperparameters_and_six_bytes(run_example, with_trainer, tmp_path):
    from muon_trainer import new_trainer

    trainer = new_trainer(tmp_path, steps=2, width=16)
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    groups = optimizer.param_groups
    rules = [(group["use_muon"], group["weight_decay"]) for group in groups]
    assert rules == [(True, 0.05), (False, 0.05), (False, 0.0)]
    assert {(group["initial_lr"], group["lr"]) for group in groups} == {(1e-3, 0.0)}  # It was scheduled.
    assert {state_bytes(optimizer, param) for param in trainer.model.parameters()} == {2}


def test_muon_lightning_learns_in_six_bytes_and_resumes_exactly(run_example, tmp_path):
    need("lightning")
    from muon_lightning import MuonModule, fit

    assert "reached the same weights: True" in run_example("muon_lightning", "--steps", 4, "--width", 16)
    module, points = MuonModule(16), torch.linspace(-3, 3, 8, dtype=torch.bfloat16).unsqueeze(1)
    before = module.training_step(points).item()
    (optimizer,) = fit(module, tmp_path, max_steps=4).optimizers
    assert module.training_step(points).item() < before
    assert {state_bytes(optimizer, param) for param in module.parameters()} == {2}


def test_pretrain_muon(run_example, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    import pretrain_muon

    monkeypatch.setattr(pretrain_muon, "BATCH", 4)
    monkeypatch.setattr(pretrain_muon, "HELD_OUT", pretrain_muon.HELD_OUT[:8])
    plot = tmp_path / "losses.png"
    sizes = ("--steps", 20, "--seeds", 1, "--width", 16, "--layers", 1)
    printed = run_example("pretrain_muon", *sizes, "--lr", 0.02, "--out", plot)
    _, theirs, ours, six_bytes = map(float, re.findall(r"held-out loss ([\d.]+)", printed))
    assert theirs < 4.5  # It begins at 5.7.
    assert ours == pytest.approx(theirs, abs=0.005)
    assert six_bytes == pytest.approx(theirs, abs=0.03)
    *_, fp32_peak, _, six_byte_peak, _ = map(float, re.findall(r"([\d.]+) MB", printed))
    assert six_byte_peak < fp32_peak
    assert plot.read_bytes().startswith(b"\x89PNG")


def torchrun(name, *args):
    return run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        f"--nproc-per-node={1 if CUDA else 2}",
        *(ROOT / "examples" / "distributed" / f"{name}.py", *args),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )


@pytest.mark.exhaustive  # The manual's recipe does the same in `test_docs.py`.
def test_muon_fsdp_resumes_exactly(tmp_path):
    printed = torchrun("muon_fsdp", "--steps", 6, "--out", tmp_path)
    (line,) = [line for line in printed.splitlines() if "after resuming" in line]
    first, last, resumed = numbers(line)
    assert resumed == last < first - 0.5
    assert line.endswith("with the same weights: True")


def test_fsdp_cpu_offload_steps_with_the_kernel_and_resumes_exactly(tmp_path):
    printed = torchrun("fsdp_cpu_offload", "--steps", 4, "--bytes", 6, 14, "--out", tmp_path)
    lines = [line for line in printed.splitlines() if "after resuming" in line]
    assert len(lines) == 2
    for line in lines:
        first, last, resumed = numbers(line)
        assert resumed == last < first - 0.5
        assert line.endswith("with the same weights: True")
        assert "on the path native:" in line or not HAS_C


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads a model: set CI=1 to run it")
def test_finetune_distilgpt2(run_example, with_trainer, tmp_path):
    *_, settings, losses = run_example("finetune_distilgpt2", "--steps", 3, "--out", tmp_path).splitlines()
    assert numbers(settings) == [0.0001, 0.9, 0.98, 0.01]
    before, after = numbers(losses)
    assert after < before


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads a model: set CI=1 to run it")
def test_compare_formats(run_example, monkeypatch, tmp_path):
    monkeypatch.setattr("compare_formats.HELD_OUT", 8)
    out = tmp_path / "formats"
    run_example("compare_formats", "--rates", 3e-6, "--seeds", 1, "--steps", 15, "--out", out)
    results = json.loads(out.with_suffix(".json").read_text())
    gains = {run["format"]: results["before"] - run["loss"] for run in results["runs"]}
    assert gains["to the nearest"] < 0.3 * gains["fp32"]
    assert all(gains[name] > 0.6 * gains["fp32"] for name in ("default", "6 bytes", "masters, fp32 weights"))
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
