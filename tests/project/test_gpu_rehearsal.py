"""`./run gpu`, gone through on a CPU, and the tables that are made from its files."""

import copy
import json
import os
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch
from support import CUDA, ROOT, internals, needs_triton

from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import suites
from torch_ext_optim.bench.gpu import __main__ as gpu
from torch_ext_optim.bench.gpu.stage import Stage
from torch_ext_optim.bench.gpu.stages import BENCHMARKS, STAGES
from torch_ext_optim.bench.output import tables, targets
from torch_ext_optim.bench.output.files import read_folder
from torch_ext_optim.bench.timing import contenders, machine

PEERS = [contender.name for contender in contenders.peer_contenders(torch.device("cpu"))]


def rehearse(folder, *arguments):
    gpu.main([*arguments, "--rehearse", "--out", str(folder)])
    return read_folder(folder)


def outcomes(stage_file):
    return {job["job"]: job["outcome"] for job in stage_file["jobs"]}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [name for name in STAGES if name.startswith("bench")])
def test_benchmark_stages(stage, tmp_path, capsys):
    results = rehearse(tmp_path, stage, "--without", *PEERS)
    jobs = outcomes(results[f"stage-{stage}"])
    assert set(jobs.values()) == {"passed"}
    for job in jobs:
        run = results[f"gpu-{job}"]
        assert run["cases"]
        assert run["machine"]["commit"] == machine.describe_machine(torch.device("cpu"))["commit"]
        assert f"`{run['command']}`" in tables.TABLES["gpu-others"](results)
    assert "unmeasured" in capsys.readouterr().out


@pytest.mark.slow
def test_a_peer_that_kills_its_process_costs_only_its_row(tmp_path, monkeypatch):
    (tmp_path / "optimi.py").write_text("import os\nos._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    others = [peer for peer in PEERS if peer != "optimi foreach"]
    run = rehearse(tmp_path / "out", "bench-peers", "--without", *others)["gpu-peers"]
    assert run["left_out"] == {"optimi foreach": "alone, it ended with status 9"}
    assert {"ours", "torch fused"} <= set(run["cases"][0]["results"])


@pytest.mark.slow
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


@pytest.mark.slow
@needs_triton
def test_the_sanitizer_is_given_every_kind_of_kernel(tmp_path, monkeypatch):
    program = tmp_path / "compute-sanitizer"
    program.write_text('#!/bin/sh\necho "$1 $2 $3 $4 $PYTORCH_NO_CUDA_MEMORY_CACHING"\nshift 4\nexec "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert outcomes(rehearse(tmp_path, "sanitize")["stage-sanitize"]) == {"memcheck": "passed"}
    log = (tmp_path / "logs" / "sanitize-memcheck.log").read_text()
    assert log.startswith("--tool memcheck --error-exitcode 1 1")
    assert all(word in log for word in ("'state_bits': 8", "ema_decay", "max_grad_norm", "separate updates"))


def test_a_job_is_stopped_at_the_deadline(tmp_path):
    stage = Stage("slow", tmp_path, {}, seconds=0)
    assert stage.run("sleep", [sys.executable, "-c", "import time; time.sleep(600)"]) == "ran out of time"
    assert stage.failed
    assert outcomes(read_folder(tmp_path)["stage-slow"]) == {"sleep": "ran out of time"}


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
    assert [row[1] for row in rows if row[3] == "missed"] == ["100% of copy", "3.00x", "4.00x"]


def test_the_committed_gpu_figures_were_all_checked():
    runs = [run for name, run in read_folder(ROOT / "docs" / "results").items() if name.startswith("gpu")]
    assert all(run["machine"]["commit"] and run["machine"]["device_type"] == "cuda" for run in runs)
    cases = [case for run in runs for case in run.get("cases", ())]
    assert cases
    assert all(result["right"] is not None for case in cases for result in case["results"].values())


@pytest.fixture
def tune():
    from torch_ext_optim.bench import tune

    shipped = copy.deepcopy(tune.settings.SETTINGS)
    yield tune
    tune.settings.SETTINGS.update(shipped)


@needs_triton
@pytest.mark.parametrize("name", ["adam 4", "sgd stochastic", "norm"])
@pytest.mark.parametrize("largest_that_fits", [4096, 0])
def test_tuning_takes_the_fastest_setting_that_does_not_spill(tune, name, largest_that_fits, monkeypatch):
    (kernel,) = (kernel for kernel in tune._kernels() if kernel.name == name)
    old = dict(kernel.live)
    monkeypatch.setattr(tune, "spills", lambda kernel: kernel.live["block"] > largest_that_fits)
    # Larger blocks are faster, and 16 warps fail.
    trials = tune.tune(kernel, lambda: 1 / kernel.live["block"] / (kernel.live["warps"] != 16))
    assert all(("error" in trial) == (trial["warps"] == 16) for trial in trials)
    if largest_that_fits:
        assert kernel.live["block"] == largest_that_fits
        assert not any("spills" in trial for trial in trials if trial["block"] < largest_that_fits)
    else:
        assert kernel.live == old


@needs_triton
def test_a_spill_in_any_variant_that_uses_a_setting_counts(tune, monkeypatch):
    def launch(name, spilled):
        return SimpleNamespace(kernel=SimpleNamespace(__name__=name), hash=object(), spilled_bytes=spilled)

    variants = [
        ({"settings": ("adam", "4")}, [launch("update_kernel", 0)]),
        ({"settings": ("adam", "4")}, [launch("update_kernel", 8)]),
        ({"settings": ("adam", "2")}, [launch("norm_kernel", 8), launch("update_kernel", 0)]),
    ]
    monkeypatch.setattr(tune.offline, "variant_launches", lambda: variants)
    monkeypatch.setattr(tune.offline, "compile_for", lambda target, launch: launch)
    monkeypatch.setattr(tune.offline, "inspect_cubin", lambda compiled: compiled)
    assert [kernel.name for kernel in tune._kernels() if tune.spills(kernel)] == ["adam 4", "norm"]


@needs_triton
def test_each_tuned_step_uses_the_setting_that_it_tunes(tune):
    for kernel in tune._kernels():
        kernel.live["block"] = 1 << 15
        param = torch.ones(8, dtype=kernel.dtype)
        param.grad = torch.ones_like(param)
        with tune.offline.recorded_launches() as launches:
            getattr(tune.torch_ext_optim, kernel.kind)([param], backend="triton", **kernel.options).step()
        assert any(1 << 15 in launch.keywords.values() for launch in launches), kernel.name
        kernel.live["block"] = 1024


@pytest.mark.slow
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
