"""`./run gpu`, gone through on a CPU, and the tables that are made from its files."""

import copy
import gc
import json
import math
import os
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import CUDA, FOREACH, ROOT, TRITON, gpu_tests, internals, needs_cuda, needs_triton

from tools import tables, targets
from tools.gpu import __main__ as gpu
from tools.gpu import stage as stage_module
from tools.gpu.stage import GRACE_SECONDS, Stage
from tools.gpu.stages import BENCHMARKS, SECONDS, STAGES, Choices
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import suites
from torch_ext_optim.bench.output.files import read_folder
from torch_ext_optim.bench.timing import clocks, contenders, floors, machine, models, small_updates, training

PEERS = [contender.name for contender in contenders.peer_contenders(torch.device("cpu"))]


def rehearse(folder, *arguments):
    gpu.main([*arguments, "--rehearse", "--out", str(folder)])
    return read_folder(folder)


def outcomes(stage_file):
    return {job["job"]: job["outcome"] for job in stage_file["jobs"]}


def wrong_results(run):
    """Every row that is not marked right, but for the 16-bit steps that torch itself gets wrong."""
    return [
        (case["workload"], case["optimizer"], case["mode"], name)
        for case in run["cases"]
        for name, result in case["results"].items()
        if result["right"] is not True and not torch_is_wrong(case, name, run["machine"]["device_type"])
    ]


def torch_is_wrong(case, name, device_type):
    if case["optimizer"] == "SGD":  # ATen's fused op, on a CPU.
        return (name, device_type) == ("torch fused", "cpu") and case["mode"] in ("bf16", "fp16")
    return name in ("torch default", "torch foreach") and case["mode"] == "fp16"  # Its eps rounds to zero.


@pytest.fixture
def short_benchmarks(monkeypatch):
    """Runs a stage's required jobs in this process, which saves an import of torch for each, and briefly."""
    in_a_child = Stage.run

    def run(stage, job, command, required=True, **options):
        if not required:
            return in_a_child(stage, job, command, required=False, **options)
        assert command[:3] == [sys.executable, "-m", "torch_ext_optim.bench"]
        command_line.main(list(map(str, command[3:])))
        stage.record(job, "passed")
        return "passed"

    monkeypatch.setattr(Stage, "run", run)
    monkeypatch.setitem(models.MODELS, "lora", (partial(models.Transformer, 64, 1, lora=True), 1))
    monkeypatch.setattr(machine, "probe_bytes", lambda device: 1 << 16)
    monkeypatch.setattr(clocks, "BURST_SECONDS", 0)
    monkeypatch.setattr(floors, "_CPU_PRODUCT_SIDE", 16)
    monkeypatch.setattr(small_updates, "STEPS", 1)
    monkeypatch.setattr(training, "_BURST_SECONDS", 0)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # A tenth of a second each time.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [name for name in STAGES if name.startswith("bench")])
def test_benchmark_stages(stage, tmp_path, capsys, short_benchmarks):
    results = rehearse(tmp_path, stage, "--without", *PEERS)
    jobs = outcomes(results[f"stage-{stage}"])
    assert jobs
    for job in jobs:
        run = results[f"gpu-{job}"]
        assert run["cases"]
        assert all(any(map(contenders.is_ours, case["results"])) for case in run["cases"])
        assert wrong_results(run) == []
        assert run["machine"]["commit"] == machine.describe_machine(torch.device("cpu"))["commit"]
        assert run["command"] in tables.TABLES["gpu-others"](results)
    assert targets.TARGETS[0].work in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_peer_that_kills_its_process_costs_only_its_row(tmp_path, monkeypatch, short_benchmarks):
    (tmp_path / "optimi.py").write_text("import os\nos._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    others = [peer for peer in PEERS if peer != "optimi foreach"]
    run = rehearse(tmp_path / "out", "bench-peers", "--without", *others)["gpu-peers"]
    assert run["left_out"] == {"optimi foreach": "alone, it ended with status 9"}
    assert set(run["cases"][0]["results"]) == {
        c.name for c in contenders.core_contenders(torch.device("cpu"))
    }


@pytest.mark.exhaustive
def test_the_stage_for_muons_ranks_runs_its_test(tmp_path):
    assert outcomes(rehearse(tmp_path, "muon-ranks")["stage-muon-ranks"]) == {"pytest": "passed"}
    assert " PASSED" in (tmp_path / "logs" / "muon-ranks-pytest.log").read_text()


def test_the_two_first_stages_fit_in_ten_minutes(tmp_path, monkeypatch):
    """By their limits, with 40 seconds to spare for starting Python and importing torch."""
    limits = []
    monkeypatch.setattr(Stage, "run", lambda stage, *args: limits.append(stage.seconds_left()))
    rehearse(tmp_path, "tests", "bench-steps")
    assert len(limits) == 2
    assert 400 < sum(limits) + 2 * GRACE_SECONDS <= 560
    assert max(SECONDS.values()) + GRACE_SECONDS <= 560


def test_the_tests_stage_asks_for_the_gpu_tests_in_small_batches(tmp_path, monkeypatch):
    pytest.importorskip("xdist")
    commands = []
    monkeypatch.setattr(Stage, "run", lambda stage, job, command: commands.append(" ".join(command)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for gibibytes, workers in [(80, 16), (8, 4)]:
        card = SimpleNamespace(total_memory=gibibytes << 30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device, card=card: card)
        STAGES["tests"](Stage("tests", tmp_path, {}, 1), Choices(rehearse=False, tests=[], without=[]))
        assert f"-n {workers} --maxschedchunk 4" in commands[-1]
        assert commands[-1].endswith("-m gpu")


def test_what_only_a_gpu_can_run_comes_first_and_the_rest_is_left_out(monkeypatch):
    def plain():
        return FOREACH

    def on_the_kernels():
        return TRITON

    def item(name, folder="features", function=plain, marks=(), **case):
        added = []
        return SimpleNamespace(
            name=name,
            path=ROOT / "tests" / folder / "test.py",
            function=function,
            callspec=SimpleNamespace(params=case),
            iter_markers=lambda: marks,
            add_marker=added.append,
            added=added,
        )

    triton, foreach = (type(TRITON)(path, "cuda", path=path) for path in ("triton", "foreach"))
    items = [
        item("compile check"),
        item("on a cpu", function=on_the_kernels, impl=FOREACH),
        item("tensor ops", impl=foreach),
        item("feature", impl=triton),
        item("names the kernels", function=on_the_kernels),
        item("parity", "parity", impl=triton),
        item("graph", marks=[needs_cuda.mark]),
    ]
    monkeypatch.setattr(gpu_tests, "CUDA", True)
    gpu_tests.mark_and_order(items)
    chosen = [each.name for each in items if each.added == [pytest.mark.gpu]]
    assert chosen == ["graph", "parity", "feature", "names the kernels", "tensor ops"]


@pytest.mark.exhaustive
def test_a_failed_stage_is_reported_after_the_others_have_run(tmp_path, monkeypatch):
    (tmp_path / "test_failing.py").write_text("def test_it(): assert False")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=r"Failed: tests$"):
        rehearse(tmp_path, "tests", "sanitize", "--tests", str(tmp_path / "test_failing.py"))
    results = read_folder(tmp_path)
    assert outcomes(results["stage-tests"]) == {"pytest": "ended with status 1"}
    assert 'failures="1"' in (tmp_path / "tests.xml").read_text()
    assert outcomes(results["stage-sanitize"]) == {"compute-sanitizer": "is not installed"}


SANITIZER = """
import os, runpy, sys
from tools.offline import recorded_launches

print(*sys.argv[1:5], os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"])
_, _, module, *sys.argv[1:] = sys.argv[5:]
with recorded_launches() as launches:
    runpy.run_module(module, run_name="__main__")
print(*{launch.kernel.__name__ for launch in launches})
"""


@pytest.mark.exhaustive
@needs_triton
def test_the_sanitizer_is_given_every_kind_of_kernel(tmp_path, monkeypatch):
    """The stand-in for the sanitizer lists its program's launches."""
    from tools.offline import variant_launches

    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!{sys.executable}{SANITIZER}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    assert outcomes(rehearse(tmp_path, "sanitize")["stage-sanitize"]) == {"memcheck": "passed"}
    log = (tmp_path / "logs" / "sanitize-memcheck.log").read_text()
    assert log.startswith("--tool memcheck --error-exitcode 1 1")
    assert all(
        word in log for word in ("'state_bits': 8", "ema_decay", "max_grad_norm", "Muon", "separate updates")
    )
    every_kernel = {launch.kernel.__name__ for _, launches in variant_launches() for launch in launches}
    assert set(log.splitlines()[-1].split()) == every_kernel


@needs_triton
def test_both_of_muons_kernels_are_among_the_compiled_variants():
    from tools.offline import variant_launches

    settings_by_rule = {}
    for labels, launches in variant_launches():
        assert [launch.kernel.__name__ for launch in launches].index("update_kernel") == len(launches) - 1
        settings_by_rule.setdefault(labels["rule"], set()).add(labels["settings"][0])
    assert (settings_by_rule["Muon momentum"], settings_by_rule["Muon weights"]) == ({"muon"}, {"sgd"})


JOB_THAT_HANGS = """
import pathlib, signal, sys, time
signal.signal(signal.SIGINT, {handler})
pathlib.Path(sys.argv[1]).touch()
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("handler", "log"), [("lambda *args: sys.exit('its report')", "its report\n"), ("signal.SIG_IGN", "")]
)
def test_a_job_is_interrupted_at_the_deadline_and_then_killed(handler, log, tmp_path, monkeypatch):
    started = tmp_path / "started"

    def no_time_once_started():
        while not started.exists():
            time.sleep(0.01)
        return 0

    stage = Stage("slow", tmp_path, {}, seconds=600)
    monkeypatch.setattr(stage, "seconds_left", no_time_once_started)
    monkeypatch.setattr(stage_module, "GRACE_SECONDS", 60 if log else 0)
    command = [sys.executable, "-c", JOB_THAT_HANGS.format(handler=handler), started]
    assert stage.run("sleep", command) == "ran out of time"
    assert stage.failed
    assert outcomes(read_folder(tmp_path)["stage-slow"]) == {"sleep": "ran out of time"}
    assert (tmp_path / "logs" / "slow-sleep.log").read_text() == log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["benches", "--rehearse"], "not benches"),
        (["--rehearse", "--without", "nobody"], "nobody"),
        *([] if CUDA else [([], "sees no GPU")]),
    ],
)
def test_bad_gpu_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        gpu.main(arguments)
    assert message in capsys.readouterr().err


def test_the_stages_plan_every_case_of_every_target(monkeypatch):
    """The real arguments, planned for a large GPU. Each case is then given made-up times."""
    monkeypatch.setattr(command_line, "choose_device", lambda device: torch.device("cuda"))
    monkeypatch.setattr(machine, "available_bytes", lambda device: 75e9)

    def made_up(case, shapes, entered, *args):
        times = {c.name: 1.0 if contenders.is_ours(c.name) else 2.5 for c in entered}
        results = {
            c.name: {
                "wall_ms": times[c.name],
                "device_ms": times[c.name],
                "right": True,
                "differs": c.differs,
            }
            for c in entered
        }
        return {**vars(case), "bytes": 0.95e9, "results": results}

    monkeypatch.setattr(suites.steps, "run_case", made_up)
    results = {}
    for name in ("core", "memory"):
        run = command_line._plan(command_line._parser().parse_args(shlex.split(BENCHMARKS[name][0])))
        cases = [planned.measure() for planned in run._planned]
        results[f"gpu-{name}"] = {"machine": {"copy_gb_per_s": 1000}, "cases": cases}
    rows = targets.cells(results)[1:]
    assert {row[2] for row in rows} == {"95% of copy", "2.50x"}
    assert [row[1] for row in rows if row[3] != "met"] == ["100% of copy", "3.00x", "4.00x"]

    # A run that is stopped halfway has all of AdamW's, and says what it lacks.
    cases = results["gpu-core"]["cases"]
    del cases[len(cases) // 2 :]
    assert all(case["optimizer"] == "AdamW" for case in cases[:40])
    assert all(row[3].endswith("cases ran)") for row in targets.cells(results)[1:11])
    for case in cases:
        case["results"]["ours"]["right"] = False
    assert {row[2] for row in targets.cells(results)[1:11]} == {"-"}


def test_muon_on_a_billion_parameters_fits_a_large_gpu(monkeypatch):
    monkeypatch.setattr(command_line, "choose_device", lambda device: torch.device("cuda"))
    monkeypatch.setattr(machine, "available_bytes", lambda device: 75e9)
    monkeypatch.setattr(suites.steps, "run_case", lambda case, shapes, entered, *args: (shapes, entered))
    run = command_line._plan(command_line._parser().parse_args(shlex.split(BENCHMARKS["muon-1b"][0])))
    assert len(run._planned) == 2
    for planned in run._planned:
        shapes, entered = planned.measure()
        assert sum(map(math.prod, shapes)) > 1e9
        assert [contender.name for contender in entered] == ["ours", "torch default", "torch fused"]


def test_the_committed_figures_are_of_right_results():
    runs = {name: run for name, run in read_folder(ROOT / "docs" / "results").items() if "cases" in run}
    assert {"cpu-core", "gpu-core"} <= set(runs)
    for name, run in runs.items():
        assert run["cases"], name
        assert run["machine"]["commit"], name
        assert run["machine"]["device_type"] == ("cuda" if name.startswith("gpu") else "cpu")
        assert name == "cpu-host" or wrong_results(run) == [], name  # The host suite runs no kernel.


@pytest.fixture
def tune():
    from tools import tune

    shipped = copy.deepcopy(tune.settings.SETTINGS)
    yield tune
    tune.settings.SETTINGS.update(shipped)


@needs_triton
@pytest.mark.parametrize("name", ["adam 4", "sgd stochastic", "norm"])
@pytest.mark.parametrize("largest_that_fits", [4096, 0])
def test_tuning_takes_the_fastest_setting_that_does_not_spill(tune, name, largest_that_fits, monkeypatch):
    (kernel,) = (kernel for kernel in tune._kernels() if kernel.name == name)
    old = dict(kernel.live)
    compiled = []

    def spills(kernel, candidate, share):
        return share.start == 2 and candidate["block"] > largest_that_fits  # Only one worker finds it.

    def seconds():
        """Larger blocks are faster, and 16 warps fail."""
        assert kernel.live in compiled
        return 1 / kernel.live["block"] / (kernel.live["warps"] != 16)

    monkeypatch.setattr(tune, "spills", spills)
    monkeypatch.setattr(tune, "precompile", lambda kernel, candidate: compiled.append(candidate))
    with ThreadPoolExecutor(3) as pool:
        trials = tune.tune(kernel, seconds, pool, workers=3)
    assert len({str(candidate) for candidate in compiled}) == len(trials) >= 6
    assert all(("error" in trial) == (trial["warps"] == 16) for trial in trials)
    if largest_that_fits:
        assert kernel.live["block"] == largest_that_fits
        assert not any("spills" in trial for trial in trials if trial["block"] < largest_that_fits)
    else:
        assert kernel.live == old


@needs_triton
def test_a_spill_in_any_variant_that_uses_a_setting_counts(tune, monkeypatch):
    def launch(name, spilled):
        return SimpleNamespace(kernel=SimpleNamespace(__name__=name), spilled_bytes=spilled)

    variants = [
        ({"settings": ("adam", "4")}, [launch("update_kernel", 0)]),
        ({"settings": ("adam", "4")}, [launch("update_kernel", 8)]),
        ({"settings": ("adam", "2")}, [launch("norm_kernel", 8), launch("update_kernel", 0)]),
    ]
    monkeypatch.setattr(tune.offline, "variant_launches", lambda: variants)
    monkeypatch.setattr(tune.offline, "compile_for", lambda target, launch: launch)
    monkeypatch.setattr(tune.offline, "inspect_cubin", lambda compiled: compiled)

    def spilling(share):
        return [kernel.name for kernel in tune._kernels() if tune.spills(kernel, kernel.live, share)]

    assert spilling(slice(None)) == ["adam 4", "norm"]
    assert (spilling(slice(0, None, 2)), spilling(slice(1, None, 2))) == (["norm"], ["adam 4"])


@needs_triton
def test_each_tuned_step_uses_the_setting_that_it_tunes(tune, monkeypatch):
    launches = []
    monkeypatch.setattr(tune.offline, "compile_for", lambda target, launch: launches.append(launch))
    for kernel in tune._kernels():
        launches.clear()
        tune.precompile(kernel, {"block": 1 << 15})
        assert any(1 << 15 in launch.keywords.values() for launch in launches), kernel.name
        kernel.live["block"] = 1024


@pytest.mark.exhaustive
@needs_triton
def test_the_tuning_stage(tmp_path, monkeypatch):
    settings = internals.triton_backend("settings")

    before = settings.SETTINGS_FILE.read_text()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = rehearse(tmp_path, "tune-sgd")["gpu-tune-sgd"]
    (chosen,) = (trial for trial in run["trials"] if trial.get("chosen"))
    assert run["settings"]["sgd"]["8"].items() <= chosen.items()
    assert run["settings"]["adam"] == json.loads(before)["adam"]
    assert settings.SETTINGS_FILE.read_text() == before
