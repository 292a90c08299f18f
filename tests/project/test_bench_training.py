"""The benchmark of whole training steps. Nothing here asserts a speed."""

import copy
import gc
import json
import re
import sys
from dataclasses import replace

import pytest
import torch
from support import ROOT, assert_same_bits
from torch import nn

from tools import tables
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import benchmark_training
from torch_ext_optim.bench.output import text
from torch_ext_optim.bench.timing import contenders, machine, models, small_updates, training

CPU = torch.device("cpu")
PLAIN = [contenders.OURS, contenders.TORCH_FUSED]
SMALL_STEPS = small_updates.STEPS


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(small_updates, "STEPS", 1)
    monkeypatch.setattr(training, "_BURST_SECONDS", 0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # A tenth of a second each time.


def mean_square(model):
    return model(torch.randn(4, 64)).float().square().mean()


def small_case(model, loss=mean_square, entered=PLAIN, kind="AdamW", mode="plain"):
    return training.run_case("small", training.Loop(model, loss, kind, mode), entered, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_every_contender_trains_and_the_model_is_left_as_it_was(kind, capsys):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64))
    model[3].weight = model[0].weight
    model.unused = nn.Parameter(torch.ones(3))
    model[0].bias.requires_grad_(False)
    model[3].bias.grad = torch.ones(64)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    (case,) = benchmark_training(model, mean_square, optimizers=[kind], rounds=2)["cases"]
    assert_same_bits([*model.state_dict().values(), torch.get_rng_state()], [*before.values(), random_state])
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["3.bias"]
    assert model[3].bias.grad.tolist() == [1] * 64
    assert not any(module._forward_pre_hooks for module in model.modules())

    assert set(case["left_out"].values()) <= {"it has no 8-bit SGD"}
    assert len(case["results"]) + len(case["left_out"]) == 14
    for name, result in case["results"].items():
        assert result["right"] or (kind, name) == ("SGD", "torch fused bf16"), name  # ATen's own fault.
        assert min(result["forward_ms"], result["backward_ms"], result["steps_per_s"]) > 0
        assert (result["update_ms"] is None) == name.endswith("in backward")
    assert "of the memory of torch" in capsys.readouterr().out


@pytest.mark.slow
def test_bytes_and_peaks_are_measured():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
    case = small_case(model, entered=contenders.training_contenders(CPU, peers=False))
    assert {name: round(result["bytes_per_parameter"]) for name, result in case["results"].items()} == {
        "ours": 16,
        "ours fused": 16,
        "ours in backward": 12,
        "torch default": 16,
        "torch fused": 16,
        "ours stochastic 8-bit in backward": 4,
        "ours stochastic 8-bit": 6,
        "ours master 8-bit": 8,
        "ours stochastic": 8,
        "ours master 16-bit": 10,
        "ours master": 14,
        "torch fused master": 16,
        "torch default bf16": 8,
        "torch fused bf16": 8,
    }
    for result in case["results"].values():
        assert result["peak_bytes"] >= result["bytes_per_parameter"] * case["elements"]

    run = {"machine": machine.describe_machine(CPU), "command": "", "cases": [{**case, "workload": "large"}]}
    rows = tables.TABLES["memory"]({"cpu-memory-training": run}).partition("\n\n")[0].splitlines()[2:]
    assert [float(row.split(" | ")[1]) for row in rows] == [16, 8, 14, 10, 8, 8, 6, 4]


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Muon"])
def test_only_plain_bf16_leaves_most_weights_where_they_were(kind, monkeypatch):
    monkeypatch.setattr(small_updates, "STEPS", SMALL_STEPS)
    weights = [0.05 * torch.randn(300, 100, generator=torch.Generator().manual_seed(0)), torch.ones(100)]
    rows = {contender.name: contender for contender in contenders.training_contenders(CPU, peers=False)}

    def moved(name):
        params = [weight.bfloat16() for weight in weights] if rows[name].bf16 else weights
        return small_updates.share_that_moves(rows[name], kind, params)

    assert min(map(moved, ["ours fused", "ours stochastic", "ours master"])) > 0.97
    assert 0.02 < moved("torch default bf16") < 0.15  # Only weights near zero have a fine enough spacing.


@pytest.mark.slow
def test_a_bf16_model_gets_each_row_once(capsys):
    model, inputs = nn.Linear(64, 64).bfloat16(), torch.randn(4, 64).bfloat16()
    (case,) = benchmark_training(model, lambda copy: copy(inputs).square().mean(), rounds=2)["cases"]
    assert {name: result["differs"] for name, result in case["results"].items() if result["right"]} == {
        **dict.fromkeys(["ours", "ours in backward"], "stochastic rounding"),
        **dict.fromkeys(["torch default", "torch fused"], "plain bf16"),
        **dict.fromkeys(["ours stochastic 8-bit", "ours stochastic 8-bit in backward"], "8-bit state"),
        "ours master 8-bit": "8-bit state",
        "ours master 16-bit": "16-bit state",
        **dict.fromkeys(["ours master", "torch fused master"], "master weights"),
    }
    assert "moved: the share of the weights" in capsys.readouterr().out


def test_every_row_is_compared_with_torchs_fastest_right_step_in_its_dtype():
    def result(time, peak, differs=None, right=True):
        return {"wall_ms": time, "noise": 0, "peak_bytes": peak, "differs": differs, "right": right}

    results = {
        "ours": result(5, 100),
        "torch default": result(20, 120),
        "torch fused": result(10, 100),
        "ours stochastic 8-bit": result(6, 30, contenders.EIGHT_BITS),
        "torch default bf16": result(4, 40, contenders.PLAIN_BF16),
        "torch fused bf16": result(1, 40, contenders.PLAIN_BF16, right=False),
    }
    cells = text.case_cells(
        {"mode": "training", "waiting_share": 0, "results": results}, {"device_type": "cpu"}
    )
    assert [row[-4:-1] for row in cells] == [
        ["baseline", "time", "memory"],
        ["torch fused", "50%", "100%"],
        ["torch fused", "200%", "120%"],
        ["torch fused", "100%", "100%"],
        ["torch default bf16", "150%", "75%"],
        ["torch default bf16", "100%", "100%"],
        ["torch default bf16", "-", "-"],
    ]


def test_the_peak_does_not_depend_on_who_went_before():
    """Scratch memory that optimizers shared would be charged to the first alone."""
    twins = [contenders.OURS, contenders.Contender("again", contenders.OURS.build)]
    results = small_case(nn.Linear(64, 64), entered=[*twins, contenders.TORCH_FUSED])["results"]
    assert results["again"]["peak_bytes"] == pytest.approx(results["ours"]["peak_bytes"], rel=0.01)
    assert results["ours"]["peak_bytes"] > 1.1 * results["torch fused"]["peak_bytes"]  # The scratch counts.


def test_the_peak_includes_activations():
    def loss(model):
        return model(torch.ones(10_000, 64)).square().mean()

    peak = small_case(nn.Linear(64, 64), loss)["results"]["torch fused"]["peak_bytes"]
    assert 3 <= peak / (4 * 10_000 * 64) < 8


@pytest.mark.parametrize("bf16", [False, True])
def test_an_optimizer_that_does_nothing_is_wrong(bf16):
    def idle(task):
        return contenders.Built(torch.optim.SGD(task.params), lambda: None)

    entered = [contenders.Contender("idle", idle, contenders.EIGHT_BITS, bf16=bf16)]
    assert small_case(nn.Linear(64, 64), entered=entered)["results"]["idle"]["right"] is False


def small_model():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 4))


@pytest.mark.slow
def test_every_contender_clips_and_averages():
    (case,) = benchmark_training(small_model(), mean_square, modes=["clip-ema"], rounds=2)["cases"]
    assert text.case_title(case).endswith("whole training steps with clipping and a weight average")
    assert list(case["left_out"]) == ["ours in backward", "ours stochastic 8-bit in backward"]
    assert not case["failed"]
    assert [name for name, result in case["results"].items() if not result["right"]] == []
    rows = ("ours", "torch fused", "ours stochastic 8-bit", "torch fused bf16", "torch fused master")
    assert [round(case["results"][name]["bytes_per_parameter"]) for name in rows] == [20, 20, 10, 12, 20]


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_loop_that_does_not_clip_is_wrong(kind):
    careless = contenders.Contender("careless", lambda task: PLAIN[0].build(task._replace(max_norm=None)))
    results = small_case(small_model(), entered=[*PLAIN, careless], kind=kind, mode="clip")["results"]
    assert [result["right"] for result in results.values()] == [True, True, False]


@pytest.mark.parametrize("bf16", [False, True])
def test_a_loop_that_does_not_average_is_wrong(bf16):
    def frozen(task):
        start = [param.detach().float().clone() for param in task.params]
        return contenders.OURS.build(task)._replace(get_averages=lambda: start)

    entered = [replace(PLAIN[0], in_backward=True), PLAIN[1], contenders.Contender("frozen", frozen)]
    entered = [replace(contender, bf16=bf16) for contender in entered]
    results = small_case(small_model(), entered=entered, mode="ema")["results"]
    assert [result["right"] for result in results.values()] == [True, True, False]


def test_contenders_that_do_not_fit_together_run_one_after_another(monkeypatch):
    copies = []
    monkeypatch.setattr(machine, "available_bytes", lambda device: 0)
    case = small_case(nn.Linear(64, 4), lambda model: copies.append(model) or mean_square(model))
    assert list(case["results"]) == ["ours", "torch fused"]
    assert list(map(copies.index, copies)) == sorted(map(copies.index, copies))


def test_a_model_that_fails_in_bf16_loses_only_those_rows():
    entered = contenders.training_contenders(CPU, peers=False)
    case = small_case(nn.Linear(64, 4), lambda model: (model.weight @ torch.ones(64)).sum(), entered)
    assert list(case["results"]) == [contender.name for contender in entered if not contender.bf16]
    assert list(case["left_out"]) == [contender.name for contender in entered if contender.bf16]
    (line,) = text.left_out_lines({"cases": [case, case]})
    assert line.startswith(
        f"Left out: {', '.join(case['left_out'])}, because the model or its loss fails in bf16"
    )


def test_sparse_gradients_and_buffers_are_counted_as_they_are_stored():
    model, rows = nn.Embedding(1000, 64, sparse=True), torch.arange(4)
    entered = [
        entrant for entrant in contenders.training_contenders(CPU, False) if entrant.name == "torch default"
    ]
    case = small_case(model, lambda model: model(rows).square().mean(), entered, "SGD")
    assert not case["left_out"]
    assert 4 < case["results"]["torch default"]["bytes_per_parameter"] < 5


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda mine, given: mine(torch.randn(4, 2)).sum(), "a copy of yours"),
        (lambda mine, given: mine.weight.sum() + given.weight.sum(), "a copy of yours"),
        (lambda mine, given: given.weight, "one element"),
        (lambda mine, given: given.weight.sum().item(), "one element"),
    ],
)
def test_a_bad_loss_is_refused_before_the_model_changes(loss, message):
    model = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match=message):
        benchmark_training(model, lambda given: loss(model, given), rounds=2)
    assert (model.num_batches_tracked, model.weight.grad) == (0, None)


@pytest.mark.parametrize(
    ("model", "message"), [(nn.ReLU(), "no trainable"), (nn.Linear(2, 2, device="meta"), "one real device")]
)
def test_a_bad_model_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        benchmark_training(model, mean_square)


@pytest.mark.parametrize(("name", "trained"), [("transformer", 3_307_264), ("lora", 131_072)])
def test_the_shipped_models(name, trained):
    model, loss = models.shipped_model(name, CPU, batch=1)
    loss(model).backward()
    assert sum(param.numel() for param in model.parameters() if param.grad is not None) == trained


@pytest.mark.slow
def test_the_command_line_takes_a_model_and_a_loss(tmp_path):
    pytest.importorskip("matplotlib")
    mine, results, chart = tmp_path / "mine.py", tmp_path / "results.json", tmp_path / "chart.png"
    mine.write_text(
        "import torch\nmodel = torch.nn.Linear(8, 8)\ndef loss(model): return model(torch.ones(8)).sum()"
    )
    arguments = f"--model {mine}:model --loss {mine}:loss --rounds 2 --json {results} --chart {chart}"
    command_line.main([*arguments.split(), "--modes", "clip", "--only", "ours", "torch fused"])
    (case,) = json.loads(results.read_text())["cases"]
    assert (case["mode"], case["elements"], list(case["results"])) == (
        "training",
        72,
        ["ours", "torch fused"],
    )
    assert case["training_mode"] == "clip"
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    """Its model file, its command and its Python, as they are printed."""
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page, names = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8"), {}
    model_file, program = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    (tmp_path / "mine.py").write_text(model_file)
    arguments = re.search(r"-m torch_ext_optim.bench (.*)", page)[1].split()
    command_line.main([*arguments, "--rounds", "2", "--only", "ours", "torch fused"])
    assert "torch fused, the best rival" in capsys.readouterr().out

    exec(program, names)
    del sys.modules["mine"]
    assert names["results"]["cases"][0]["left_out"] == {}
    assert (tmp_path / "runs" / "training.png").exists()
