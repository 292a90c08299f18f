"""The benchmark's bookkeeping. Nothing here asserts a speed."""

import itertools
import json
import math
import platform
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from support import CUDA, ROOT, assert_same_bits, clones, needs_triton

from torch_ext_optim import bench
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import suites
from torch_ext_optim.bench.output import compare, text
from torch_ext_optim.bench.timing import (
    clocks,
    contenders,
    counters,
    floors,
    machine,
    sharding,
    steps,
    turns,
    unsteady,
    workloads,
)
from torch_ext_optim.bench.timing.contenders import Built, Contender
from torch_ext_optim.bench.timing.modes import MODES
from torch_ext_optim.bench.timing.steps import Case, run_case

CPU = torch.device("cpu")
MACHINE = {"device_type": "cpu", "copy_gb_per_s": 10}
PLAIN = contenders.core_contenders(CPU)
TORCH_DEFAULT = next(contender for contender in PLAIN if contender.name == "torch default")


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(clocks, "BURST_SECONDS", 0)
    monkeypatch.setattr(machine, "probe_bytes", lambda device: 1 << 16)
    monkeypatch.setattr(turns.gc, "collect", lambda: 0)  # A tenth of a second each time.


def small_case(entered, kind="SGD", mode="fp32"):
    return run_case(Case("small", kind, mode), [(4096,), (3, 5)], entered, CPU, 2)


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("gpt2", 148, 124_439_808),
        ("resnet50", 161, 25_557_032),
        ("llama", 201, 1_100_048_384),
        ("3x5", 3, 15),
        ("3x5x2", 3, 30),
        ("block768", 12, 7_087_872),
    ],
)
def test_workloads_have_the_published_sizes(name, tensors, elements):
    shapes = workloads.shapes_of(name)
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


def test_least_traffic():
    traffic = {mode: [Case("", kind, mode).bytes_per_element for kind in ("AdamW", "SGD")] for mode in MODES}
    assert traffic == {
        **{mode: [28, 20] for mode in ("fp32", "changing", "dtensor")},
        **{mode: [14, 10] for mode in ("bf16", "fp16", "low-memory")},
        **{mode: [32, 24] for mode in ("clip", "graph", "dtensor-clip")},
        "master": [26, 18],
        "ema": [36, 28],
        "clip-ema": [40, 32],
    }


@pytest.mark.slow
def test_the_command_line_writes_json_and_a_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "mine.py").write_text("import torch\ndef make(): return torch.nn.Linear(64, 64)")
    results_file, chart = tmp_path / "results.json", tmp_path / "chart.png"
    arguments = ["--model", f"{tmp_path / 'mine.py'}:make", "--optimizers", "AdamW", "--rounds", "2"]
    command_line.main([*arguments, "--json", str(results_file), "--chart", str(chart)])
    results = json.loads(results_file.read_text())
    assert results["machine"]["versions"]["torch"] == torch.__version__
    assert results["command"].split()[3:] == arguments
    cases = {case["mode"]: case["results"] for case in results["cases"]}
    graph = ["graph"] if CUDA else []
    assert list(cases) == ["fp32", "bf16", "clip", "master", "changing", "ema", *graph, "fp16"]
    wrong = {(mode, name) for mode, case in cases.items() for name in case if not case[name]["right"]}
    assert wrong <= {("fp16", "torch default"), ("fp16", "torch foreach")}  # Their eps rounds to zero.
    for mode in ("master", "ema"):
        sizes = [cases[mode][name]["state_bytes_per_element"] for name in ("ours", "torch fused")]
        assert sizes == [10 if mode == "master" else 12, 12]
    if CUDA:
        assert cases["fp32"]["ours"]["launches"] in (2, None)
        assert cases["fp32"]["ours"]["extra_bytes"] == 0
    printed = capsys.readouterr().out
    assert printed.count(", the best rival.") == len(cases)
    assert ("device ms" in printed) == CUDA
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_users_model_is_left_alone():
    model = torch.nn.Linear(8, 4)
    before = clones(model.parameters())
    results = bench.benchmark(model, optimizers=["SGD"], rounds=2)
    assert results["cases"][0]["elements"] == 36
    assert_same_bits(list(model.parameters()), before)


def idle(task):
    return Built(torch.optim.SGD(task.params), lambda: None)


def test_wrong_and_missing_contenders_are_named():
    missing = Contender("missing", contenders.other("no_such_library", {"SGD": ("SGD", {})}))
    case = small_case([*PLAIN, Contender("idle", idle), missing, Contender("kernel", idle, needs_cuda=True)])
    assert compare.speed_up(case, "ours", "idle") is None
    assert compare.speed_up(case, "ours", "torch fused") is not None
    lines = text.case_text(case, MACHINE).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("WRONG RESULT")] == ["idle"]
    assert any(line.startswith("Verdict: ") and "torch" in line for line in lines)
    assert text.left_out_lines({"cases": [case]}) == [
        "Left out: missing, because no_such_library is not installed",
        "Left out: kernel, because it runs only on cuda",
    ]


def test_only_filled_columns_are_shown_and_each_is_explained():
    case = small_case(PLAIN)
    headings = text.case_cells(case, MACHINE)[0][1:-1]
    assert {"wall ms", "noise", "speed-up", "of pass"} <= set(headings)
    assert not {"baseline", "of copy", "of products", "host ms", "device ms", "peak MB"} & set(headings)
    legend = text.legend({"machine": MACHINE, "cases": [case]}).strip().splitlines()
    assert [line.split(":")[0].strip() for line in legend] == headings


def broken(task):
    raise RuntimeError("no kernel\nand a second line")


@pytest.mark.parametrize(
    ("build", "why"), [(idle, "it gave a wrong result"), (broken, "RuntimeError: no kernel")]
)
def test_a_failure_of_ours_costs_only_its_row(build, why, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(contenders, "OURS", Contender("ours", build))
    arguments = "--workloads 1x8 --optimizers SGD --modes fp32 clip --rounds 2 --device cpu --json"
    with pytest.raises(
        SystemExit, match=f"^Failed: ours in 1x8 SGD fp32: {why}\nFailed: ours in 1x8 SGD clip"
    ):
        command_line.main([*arguments.split(), str(tmp_path / "results.json")])
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [case["results"]["ours fused"]["right"] for case in cases] == [True, True]
    printed = capsys.readouterr().out
    assert printed.count(f"ours failed: {why}\n") == len(re.findall("Verdict: .*ours fused ", printed)) == 2

    results = bench.benchmark(torch.nn.Linear(2, 2), device="cpu", rounds=2)
    assert results["failed"] == {"ours in model AdamW fp32": why}


def test_the_share_is_of_a_pass_over_the_bytes_that_each_row_reads(monkeypatch):
    sizes, turns_taken = [], []

    def memory_pass(size, device):
        sizes.append(size)
        return lambda: turns_taken.append(1) or 1e-9  # A gigabyte a second.

    monkeypatch.setattr(floors, "memory_pass", memory_pass)
    plain = run_case(Case("", "AdamW", "clip"), [(10_000,)], PLAIN[:1], CPU, 4)
    assert (sizes, len(turns_taken)) == ([200_000], 5)
    row = plain["results"]["ours"]
    assert (row["floor_ms"], compare.share_of_floor(plain, "ours")) == (0.2, 0.2 / row["wall_ms"])

    entered = contenders.low_memory_contenders(peers=False)[:2]
    lean = run_case(Case("", "AdamW", "low-memory"), [(10_000,)], entered, CPU, 2)
    assert [row["floor_ms"] for row in lean["results"].values()] == [0.06, 0.08]
    assert sizes[1] == pytest.approx(60_000, abs=10)


def test_the_released_keys_are_still_returned():
    results = bench.benchmark(torch.nn.Linear(2, 2), device="cpu", rounds=2)
    released = json.loads((ROOT / "docs" / "results" / "cpu-peers.json").read_text())
    assert set(released) <= set(results)
    assert {"copy_gb_per_s", "rounds", "versions"} <= set(results["machine"])
    assert {"bytes", "elements", "left_out"} <= set(results["cases"][0])
    assert set(results["cases"][0]["results"]["ours"]) >= {
        *("wall_ms", "noise", "host_ms", "device_ms", "first_step_ms", "launches", "extra_bytes"),
        *("state_bytes_per_element", "right", "differs"),
    }


def test_a_failed_case_leaves_the_others_results(tmp_path, monkeypatch):
    def fail_once(case, *args):
        return run_case(case, *args) if case.mode == "clip" else 1 / 0

    monkeypatch.setattr(steps, "run_case", fail_once)
    arguments = "--workloads 1x8 --optimizers SGD --modes fp32 clip --rounds 2 --device cpu --json"
    with pytest.raises(SystemExit, match="1x8 SGD fp32: ZeroDivisionError"):
        command_line.main([*arguments.split(), str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_text())
    assert ([case["mode"] for case in results["cases"]], list(results["failed"])) == (
        ["clip"],
        ["1x8 SGD fp32"],
    )


def spy(name, watch):
    """torch's fused step, calling `watch` first."""

    def build(task):
        built = contenders.TORCH_FUSED.build(task)
        return built._replace(step=lambda: (watch(task), built.step()))

    return Contender(name, build)


@pytest.mark.parametrize("good_steps", [0, 3, 5], ids=["checking", "timing", "counting"])
def test_a_rival_that_fails_costs_only_its_row(good_steps):
    budget = iter(range(good_steps))
    case = small_case([spy("brittle", lambda task: next(budget)), *PLAIN])
    assert list(case["results"]) == [contender.name for contender in PLAIN]
    assert case["left_out"]["brittle"].startswith("StopIteration")


def test_a_contender_that_overwrites_its_gradients_harms_no_other():
    vandal = spy("vandal", lambda task: task.params[0].grad.fill_(1))
    seen = []
    results = small_case([vandal, spy("next", lambda task: seen.append(task.params[0].grad.std())), *PLAIN])
    assert [name for name, result in results["results"].items() if not result["right"]] == ["vandal"]
    assert min(seen[:5]) > 0.9


def test_launches_are_counted_after_every_table_is_out(capsys, monkeypatch):
    """As on a GPU, where the profiler would slow the later cases, and where a run may be stopped early."""
    monkeypatch.setattr(counters, "count_launches", lambda step: 7)
    run = suites.Run(CPU, rounds=2, _needs_bandwidth=True)
    for mode in ("fp32", "clip"):
        count = partial(steps.add_launch_counts, Case("small", "SGD", mode), [(8,)], PLAIN, CPU)
        run._planned.append(suites.Planned(mode, partial(small_case, PLAIN, mode=mode), count))
    assert [case["results"]["ours"]["launches"] for case in run.execute()["cases"]] == [7, 7]
    printed = capsys.readouterr().out
    assert printed.rindex("Verdict") < printed.index("ours: 7")


def test_each_round_has_every_entrant_and_yardstick_in_a_new_order():
    field, order = turns.Field(), []
    field.entrants.update(zip("abc", "abc"))
    field.yardsticks["y"] = lambda: order.append("y") or len(order)
    taken = field.take_turns(lambda name: order.append(name) or len(order), 7)
    assert all(sorted(order[first : first + 4]) == list("abcy") for first in range(0, 32, 4))
    assert [(turn - 1) // 4 for turn in taken["a"]] == [1, 2, 3, 4, 5, 6, 7]  # The first round is dropped.
    assert (field.reading("y") - 1) // 4 == 4
    assert len({before for before, name in itertools.pairwise(order) if name == "a"}) >= 3


@pytest.mark.parametrize(("mode", "addresses"), [("fp32", 1), ("changing", 2)])
def test_timed_steps_get_new_gradient_objects(mode, addresses):
    grads = []
    small_case([spy("watcher", lambda task: grads.append(task.params[0].grad))], mode=mode)
    timed = grads[2:5]
    assert (len(set(map(id, timed))), len({grad.data_ptr() for grad in timed})) == (3, addresses)


PAGE_FAULTS = """
import resource, torch
from torch_ext_optim.bench.timing.turns import warm_allocator

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(40_000_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

cold = min(faults(), faults())
with warm_allocator(320_000_000, torch.device("cpu")):
    print(cold, faults())
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="needs glibc's heap"
)
def test_a_warm_allocator_spares_large_temporaries_their_page_faults():
    printed = subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], cwd=ROOT, text=True)
    cold, warm = map(int, printed.split())
    assert warm < cold / 5


def test_the_bandwidth_probe_is_small(monkeypatch):
    monkeypatch.undo()  # The real size.
    peak = counters.peak_extra_bytes(lambda: machine.copy_bandwidth(CPU), CPU)
    assert 2 * machine.probe_bytes(CPU) <= peak < 2.01 * machine.probe_bytes(CPU) < 540e6


def test_peak_memory_counts_what_is_kept_and_not_what_making_it_took():
    def make():
        torch.ones(1_000_000)
        return torch.ones(1000)

    assert counters.peak_bytes(make, lambda kept: torch.empty(500), CPU)[1] == 6000


def test_an_average_that_is_not_kept_is_a_wrong_result():
    def frozen(task):
        start = clones(task.params)
        return contenders.TORCH_FUSED.build(task)._replace(get_averages=lambda: start)

    results = small_case([contenders.TORCH_FUSED, Contender("frozen", frozen)], "AdamW", "ema")["results"]
    assert [result["right"] for result in results.values()] == [True, False]


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_graph_mode_checks_and_times_the_replay(kind, monkeypatch):
    """On static gradients and a tensor lr. A GPU's real capture is in the command line's test."""
    replays, grads = [], []
    monkeypatch.setattr(steps, "capture", lambda step: lambda: replays.append(step()))
    watcher = spy("watcher", lambda task: grads.append(task.params[0].grad))
    results = small_case([contenders.OURS, watcher], kind, "graph")["results"]
    assert [result["right"] for result in results.values()] == [True, True]
    assert (len(replays), len(set(map(id, grads)))) == (2 * 5, 1)


@pytest.mark.parametrize("mode", ["dtensor", "dtensor-clip"])
def test_the_sharded_modes_step_dtensors_and_leave_no_process_group(mode):
    seen = set()
    watcher = spy("watcher", lambda task: seen.update(map(type, [*task.params, task.params[0].grad])))
    entered = [*PLAIN, watcher, Contender("idle", idle)]
    results = run_case(Case("small", "AdamW", mode), [(4096,), (3, 5), ()], entered, CPU, 2)["results"]
    assert [kind.__name__ for kind in seen] == ["DTensor"]
    assert [name for name, result in results.items() if not result["right"]] == ["idle"]
    assert {round(results[contender.name]["state_bytes_per_element"]) for contender in PLAIN} == {8}
    assert not torch.distributed.is_initialized()


def test_the_sharded_modes_leave_a_programs_own_process_group_alone():
    with sharding.one_rank(CPU):
        results = bench.benchmark(torch.nn.Linear(2, 2), modes=["dtensor"], device="cpu")
        assert torch.distributed.is_initialized()
    assert results["cases"] == []
    assert "no process group" in results["skipped"]["dtensor"]


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
@pytest.mark.parametrize("mode", ["clip", "clip-ema", "dtensor-clip"])
def test_a_step_that_does_not_clip_is_a_wrong_result(mode, kind):
    careless = Contender("careless", lambda task: contenders.OURS.build(task._replace(max_norm=None)))
    results = small_case([careless, contenders.OURS, TORCH_DEFAULT], kind, mode)["results"]
    assert [result["right"] for result in results.values()] == [False, True, True]


def test_the_low_memory_modes():
    case = small_case(contenders.low_memory_contenders(peers=False), "AdamW", "low-memory")
    assert {name: round(result["state_bytes_per_element"]) for name, result in case["results"].items()} == {
        "ours stochastic 8-bit": 2,
        "ours master 8-bit": 4,
        "ours stochastic": 4,
        "ours master 16-bit": 6,
        "ours master": 10,
        "torch fused master": 12,
        "torch default bf16": 4,
        "torch fused bf16": 4,
    }
    assert round(case["results"]["ours stochastic 8-bit"]["bytes"] / case["elements"]) == 10
    assert all(result["right"] for result in case["results"].values())
    assert "of copy" in text.case_cells(case, {**MACHINE, "device_type": "cuda"})[0]
    case = small_case(contenders.low_memory_contenders(peers=False), "SGD", "low-memory")
    assert set(case["left_out"].values()) == {"it has no 8-bit SGD"}


@pytest.mark.parametrize("host", [False, pytest.param(True, marks=needs_triton)], ids=["real", "host"])
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("name", unsteady.SCENARIOS)
def test_unsteady_cases(name, kind, host, monkeypatch):
    scenario = unsteady.SCENARIOS[name]
    shrunk = scenario._replace(tensors=100 if name == "few-are-active" else 6, turns_per_round=1)
    monkeypatch.setitem(unsteady.SCENARIOS, name, shrunk)
    case = unsteady.run_case(name, kind, unsteady.contender_flags(CPU, host), CPU, 2, host)
    assert {result["right"] for result in case["results"].values()} == {None if host else True}
    assert list(case["results"]) == list(unsteady.contender_flags(CPU, host))


def test_a_wrong_result_is_noticed_in_an_unsteady_case():
    entered = {"ours": {}, "torch reversed": {"maximize": True}}
    results = unsteady.run_case("ten-tensors", "SGD", entered, CPU, 1, host=False)["results"]
    assert [result["right"] for result in results.values()] == [True, False]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--workloads", "gpt5"],
        ["--workloads", "gpt2", "--suite", "training"],
        ["--workloads", "gpt2", "--suite", "unsteady"],
        ["--model", "torch"],
        ["--without", "nobody"],
        ["--only", "nobody"],
        ["--rounds", "1"],
        ["--batch", "0", "--suite", "training"],
        ["--batch", "1000000", "--suite", "training"],
        ["--workloads", "1000000000000x1"],
        ["--workloads", "100001x1"],
        ["--workloads", "1x99999999999999999999x3", "--optimizers", "Muon"],
        ["--workloads", "block1000000"],
        ["--overrides", "mine.py:OVERRIDES"],
        ["--processes", "0"],
        ["--modes", "bf16", "--suite", "training"],
        ["--modes", "plain"],
        ["--optimizers", "Muon", "--suite", "unsteady"],
        ["--suite", "unsteady", "--modes", "clip"],
        ["--suite", "sweep", "--loss", "torch:sum"],
        ["--device", "gpu"],
        *([] if CUDA else [["--device", "cuda"]]),
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        command_line.main(arguments)
    assert arguments[1] in capsys.readouterr().err.splitlines()[-1]


@needs_triton
def test_python_time_is_a_row_of_the_host_suite(monkeypatch):
    from tools import kernels

    scenario = unsteady.SCENARIOS["thousand-tensors"]._replace(tensors=10)
    monkeypatch.setitem(unsteady.SCENARIOS, "thousand-tensors", scenario)
    row = kernels.python_time("SGD", rounds=1)
    assert list(row) == ["optimizer", "ours_ms", "torch_fused_ms", "ratio"]
    assert row["ratio"] == round(row["ours_ms"] / row["torch_fused_ms"], 2) > 0
