"""The benchmark's bookkeeping. Nothing here asserts a speed."""

import json
import math

import pytest
import torch
from support import CUDA, TRITON, assert_same_bits, clones

from torch_ext_optim import bench
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import contenders, measure, report, workloads
from torch_ext_optim.bench.case import MODES, Case, run_case

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_gigabyte_copy(monkeypatch):
    monkeypatch.setattr(measure, "copy_bandwidth", lambda device: 1e10)


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("gpt2", 148, 124_439_808),
        ("resnet50", 161, 25_557_032),
        ("llama", 201, 1_100_048_384),
        ("3x5", 3, 15),
    ],
)
def test_workloads_have_the_published_sizes(name, tensors, elements):
    shapes = workloads.shapes_of(name)
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


def test_least_traffic():
    assert [Case("", "AdamW", mode).bytes_per_element for mode in MODES] == [28, 14, 32, 26, 28]
    assert [Case("", "SGD", mode).bytes_per_element for mode in MODES] == [20, 10, 24, 18, 20]


def test_the_command_line_writes_json_and_a_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "mine.py").write_text("import torch\ndef make(): return torch.nn.Linear(64, 64)")
    results_file, chart = tmp_path / "results.json", tmp_path / "chart.png"
    arguments = ["--model", f"{tmp_path / 'mine.py'}:make", "--optimizers", "AdamW", "--rounds", "2"]
    command_line.main([*arguments, "--json", str(results_file), "--chart", str(chart)])
    results = json.loads(results_file.read_text())
    assert results["machine"]["versions"]["torch"] == torch.__version__
    cases = {case["mode"]: case["results"] for case in results["cases"]}
    assert tuple(cases) == MODES
    assert all(result["right"] for case in cases.values() for result in case.values())
    assert [cases["master"][name]["state_bytes_per_element"] for name in ("ours", "torch fused")] == [10, 12]
    if TRITON.device == "cuda":
        assert (cases["fp32"]["ours"]["launches"], cases["fp32"]["ours"]["extra_bytes"]) in [
            (2, 0),
            (None, 0),
        ]
    assert "torch foreach" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_users_model_is_left_alone():
    model = torch.nn.Linear(8, 4)
    before = clones(model.parameters())
    results = bench.benchmark(model, optimizers=["SGD"], rounds=2)
    assert results["cases"][0]["elements"] == 36
    assert_same_bits(list(model.parameters()), before)


def idle(task):
    return contenders.Built(torch.optim.SGD(task.params), lambda: None)


def test_wrong_and_missing_contenders_are_named():
    missing = contenders.Contender("missing", contenders._other("no_such_library", {"SGD": ("SGD", {})}))
    entered = [*contenders.core_contenders(CPU), contenders.Contender("idle", idle), missing]
    entered.append(contenders.Contender("kernel", idle, needs_cuda=True))
    case = run_case(Case("small", "SGD", "fp32"), [(64,)], entered, CPU, 2)
    assert report.speed_up(case, "ours", "idle") is None
    text = report.as_text({"machine": {"copy_gb_per_s": 10}, "cases": [case]})
    assert [line.split()[0] for line in text.splitlines() if line.endswith("WRONG RESULT")] == ["idle"]
    assert "Left out: missing, because no_such_library is not installed" in text
    assert "Left out: kernel, because it runs only on cuda" in text


def test_a_wrong_result_of_ours_stops_the_run():
    with pytest.raises(AssertionError, match="ours gave a wrong result"):
        run_case(Case("small", "SGD", "fp32"), [(64,)], [contenders.Contender("ours", idle)], CPU, 2)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--workloads", "gpt5"],
        ["--model", "torch"],
        ["--without", "nobody"],
        ["--rounds", "1"],
        ["--device", "gpu"],
        *([] if CUDA else [["--device", "cuda"]]),
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        command_line.main(arguments)
    assert arguments[1] in capsys.readouterr().err.splitlines()[-1]


def test_a_contender_that_overwrites_its_gradients_harms_no_other():
    def vandal(task):
        return contenders.Built(torch.optim.SGD(task.params), lambda: task.params[0].grad.fill_(1))

    entered = [contenders.Contender("vandal", vandal), *contenders.core_contenders(CPU)]
    results = run_case(Case("small", "SGD", "fp32"), [(64,)], entered, CPU, 2)["results"]
    assert [name for name, result in results.items() if not result["right"]] == ["vandal"]
