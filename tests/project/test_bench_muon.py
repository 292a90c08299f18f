"""The benchmark of Muon. The matrices are tiny, since bf16 products are very slow on some CPUs."""

import gc
import sys
import types
from dataclasses import replace

import pytest
import torch
from torch import nn

from tools import tables
from torch_ext_optim import bench
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench.output import text
from torch_ext_optim.bench.timing import (
    clocks,
    contenders,
    counters,
    floors,
    machine,
    muon,
    small_updates,
    training,
    workloads,
)
from torch_ext_optim.bench.timing.contenders import OURS, TORCH_FUSED, Contender
from torch_ext_optim.bench.timing.steps import Case, run_case

CPU = torch.device("cpu")
# An embedding and a vector for AdamW, three matrices of one shape, a tall one, a convolution and a stack.
SHAPES = [(40, 16), (16,), (16, 48), (16, 48), (16, 48), (64, 16), (16, 4, 3, 3), (2, 16, 32)]
WHOLE = muon.Layout()
LAYOUTS = {**dict.fromkeys(range(2, 7), WHOLE), 7: muon.Layout(flatten=False)}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(clocks, "BURST_SECONDS", 0)
    monkeypatch.setattr(small_updates, "STEPS", 1)
    monkeypatch.setattr(training, "_BURST_SECONDS", 0)
    monkeypatch.setattr(floors, "_CPU_PRODUCT_SIDE", 16)
    monkeypatch.setattr(machine, "probe_bytes", lambda device: 1 << 16)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # A tenth of a second each time.


def small_case(entered, mode="fp32", count=None):
    shapes = SHAPES[:count]
    layouts = {index: layout for index, layout in LAYOUTS.items() if index < len(shapes)}
    return run_case(Case("small", "Muon", mode, layouts), shapes, entered, CPU, 2)


def rightness(case):
    return {name: result["right"] for name, result in case["results"].items()}


def altered(name, **changes):
    """torch's Muon beside its AdamW, given a different task."""
    return Contender(name, lambda task: TORCH_FUSED.build(task._replace(**changes)))


def with_muon_settings(name, **settings):
    def build(task):
        built = TORCH_FUSED.build(task)
        built.optimizer.param_groups[0].update(settings)
        return built

    return Contender(name, build)


def small_model():
    layers = [
        nn.Embedding(8, 16),
        nn.Linear(16, 48),
        nn.Linear(48, 16),
        nn.Conv1d(4, 16, 3),
        nn.Linear(14, 8),
    ]
    return nn.Sequential(*layers)


def loss(model):
    return model(torch.arange(8).view(2, 4)).float().square().mean()


@pytest.mark.parametrize("mode", ["fp32", "bf16", "clip-ema", "master", "dtensor-clip"])
def test_ours_and_torchs_are_right(mode):
    entered = [each for each in contenders.core_contenders(CPU) if "Muon" in each.kinds]
    case = small_case(entered, mode, count=6 if mode.startswith("dtensor") else None)
    assert rightness(case) == dict.fromkeys(["ours", "ours fused", "torch default", "torch fused"], True)


def test_the_low_memory_rows_are_right_and_muons_own_state_stays_in_16_bits():
    case = small_case(contenders.low_memory_contenders(peers=False), "low-memory")
    assert (set(rightness(case).values()), case["left_out"]) == ({True}, {})
    assert round(case["results"]["ours stochastic 8-bit"]["state_bytes_per_element"], 1) == 2


def test_the_check_sees_each_way_of_being_wrong():
    wrong = [
        altered("no clipping", max_norm=None),
        altered("a matrix on AdamW", layouts={index: LAYOUTS[index] for index in LAYOUTS if index != 4}),
        altered("the embedding on Muon", layouts={0: WHOLE, **LAYOUTS}),
        altered("a stack flattened", layouts={**LAYOUTS, 7: WHOLE}),
        altered("a matrix split", layouts={**LAYOUTS, 5: muon.Layout(split_sizes=(16,) * 4)}),
        with_muon_settings("too few iterations", ns_steps=2),
        with_muon_settings("another rate", adjust_lr_fn="original"),
        with_muon_settings("no Nesterov", nesterov=False),
    ]
    assert rightness(small_case([TORCH_FUSED, *wrong], "clip")) == {
        "torch fused": True,
        **{each.name: False for each in wrong},
    }


def test_products_are_counted_once_and_by_dtype():
    wide, stack = torch.ones(2, 3), torch.ones(4, 8, 8, dtype=torch.bfloat16)

    def step():
        torch.addmm(torch.ones(2, 2), wide, wide.T)
        stack.clone().baddbmm_(stack, stack)
        torch.bmm(stack, stack, out=stack.clone())

    assert counters.count_product_flops(step) == {torch.float32: 24, torch.bfloat16: 2 * 2 * 4 * 8**3}


def test_each_row_is_held_to_its_own_products_at_the_rate_of_their_dtype(monkeypatch):
    monkeypatch.setattr(floors, "matrix_product", lambda dtype, device: lambda: 1e-9 / dtype.itemsize)
    case = small_case([OURS, TORCH_FUSED])
    ours, theirs = case["results"].values()
    assert 0 < ours["product_flops"] < theirs["product_flops"] == muon.standard_flops(SHAPES, LAYOUTS)
    assert case["gflop_per_s"]["bfloat16"] == 2
    assert theirs["floor_ms"] == pytest.approx(theirs["product_flops"] / 2e6, abs=1e-4)

    run = {"machine": machine.describe_machine(CPU), "command": "", "cases": [case]}
    headings = set(text.case_cells(case, run["machine"])[0])
    assert {"GFLOP", "of products"} <= headings
    assert not {"GB/s", "of pass", "of copy"} & headings
    assert f"| {ours['floor_ms'] / ours['wall_ms']:.0%} |" in tables.TABLES["cpu-muon"]({"cpu-muon": run})


@pytest.mark.parametrize(
    ("name", "matrices"), [("gpt2", 48), ("llama", 154), ("resnet50", 52), ("block64", 4), ("3x8", 0)]
)
def test_embeddings_and_heads_are_left_to_adamw(name, matrices):
    assert len(workloads.named_workload(name).layouts) == matrices


def test_a_users_model_is_routed_by_muon_groups():
    model = small_model().to("meta")
    model[1].bias.requires_grad_(False)
    assert workloads.model_workload(model, for_muon=True).layouts == dict.fromkeys([1, 2, 4], WHOLE)
    (case,) = bench.benchmark(model, optimizers=["Muon"], device="cpu", rounds=2)["cases"]
    assert set(rightness(case).values()) == {True}


OVERRIDES = {
    "1.weight": {"split_sizes": [16, 16, 16], "lr": 0.1},
    "2.weight": {"transposed": True, "split_sizes": [32, 16]},
    "3.weight": {"use_muon": False},
}


def test_a_users_overrides_decide_the_matrices_of_every_row():
    options = {"optimizers": ["Muon"], "overrides": OVERRIDES, "rounds": 2}
    (step,) = bench.benchmark(small_model(), device="cpu", **options)["cases"]
    assert set(rightness(step).values()) == {True}
    blocks = [(16, 16)] * 4 + [(16, 32)]
    expected_flops = muon.standard_flops(blocks, dict.fromkeys(range(5), WHOLE))
    assert step["results"]["torch fused"]["product_flops"] == expected_flops


def test_the_command_line_trains_with_a_users_overrides(tmp_path, monkeypatch):
    built, build_ours = [], muon.build_ours
    monkeypatch.setattr(muon, "build_ours", lambda *args: built.append(build_ours(*args)) or built[-1])
    references = {"--model": "small_model", "--loss": "loss", "--overrides": "OVERRIDES"}
    arguments = [word for flag, name in references.items() for word in (flag, f"{__file__}:{name}")]
    command_line.main([*arguments, "--optimizers", "Muon", "--rounds", "2", "--only", "ours"])
    muon_groups = [group for group in built[-1].param_groups if group.get("use_muon", True)]
    assert [tuple(group["split_sizes"]) for group in muon_groups] == [(16, 16, 16), (32, 16)]


@pytest.mark.parametrize(
    ("optimizer", "overrides", "message"),
    [("Muon", {"1.weight": {"ns_steps": 3}}, "cannot time 'ns_steps'"), ("AdamW", OVERRIDES, "need Muon")],
)
def test_overrides_that_would_not_be_timed_are_refused(optimizer, overrides, message):
    with pytest.raises(ValueError, match=message):
        bench.benchmark(small_model(), optimizers=[optimizer], overrides=overrides)


def test_what_cannot_be_timed_is_named(monkeypatch, capsys):
    monkeypatch.setattr(muon, "LONGEST_STEP_SECONDS", 0)
    arguments = "--optimizers Muon --workloads 2x8 2x8x8 --modes fp32 --rounds 2 --peers --device cpu"
    command_line.main(arguments.split())
    printed = capsys.readouterr().out
    assert "Muon on 2x8 is skipped: it has no matrix" in printed
    rivals = "torch default, torch fused, torch.compile, timm, Dion, gram-newton-schulz"
    assert f"Left out: {rivals}, because this CPU would take over" in printed


def test_a_missing_peer_is_named_and_one_with_other_coefficients_is_no_wrong_result(monkeypatch):
    def dion_muon(matrices, lr, weight_decay, **others):
        converging = {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 12}
        return torch.optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw", **converging)

    monkeypatch.setitem(sys.modules, "dion", types.SimpleNamespace(Muon=dion_muon))
    monkeypatch.setitem(sys.modules, "timm.optim", None)
    timm, dion, _ = (replace(peer, compiles=False) for peer in contenders.muon_peers())
    case = small_case([timm, dion, replace(dion, name="strict", iteration_tolerance=0.1)])
    assert rightness(case) == {"Dion": True, "strict": False}
    assert case["left_out"]["timm"].endswith("is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "clip-ema"])
def test_whole_training_steps(mode):
    results = bench.benchmark_training(small_model(), loss, optimizers=["Muon"], modes=[mode], rounds=2)
    (case,) = results["cases"]
    assert results["failed"] == {}
    assert all(name.endswith("in backward") for name in case["left_out"])
    assert set(rightness(case).values()) == {True}
    assert round(case["results"]["ours stochastic 8-bit"]["bytes_per_parameter"]) == (
        6 if mode == "plain" else 10
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_the_training_check_sees_a_wrong_muon(bf16):
    model = small_model()
    wrong = [altered("no clipping", max_norm=None), with_muon_settings("idle", lr=0.0)]
    entered = [replace(each, bf16=bf16) for each in (OURS, *wrong)]
    loop = training.Loop(model, loss, "Muon", "clip", muon.layouts_of(model))
    assert list(rightness(training.run_case("small", loop, entered, 2)).values()) == [True, False, False]
