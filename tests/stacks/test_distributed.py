"""Real processes, on gloo over loopback. `distributed_scenarios.py` holds the assertions."""

import importlib.util
import sys

import pytest
from support import BACKENDS, ROOT, needs_cuda, run_python

pytestmark = pytest.mark.slow
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(scenarios, world_size, backend, folder, device="cpu"):
    env = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    script = ROOT / "tests" / "stacks" / "distributed_scenarios.py"
    printed = run_python(
        script, scenarios, world_size, backend, device, folder, interpret=device == "cpu", **env
    )
    assert printed.count("passed") == world_size


# Triton's interpreter is slow, and the C kernel shares its host code.
@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=pytest.mark.exhaustive) if name == "triton" else name for name in BACKENDS],
)
def test_two_ranks_and_resuming_on_one(backend, tmp_path):
    """Starting the processes takes most of the time, so the scenarios share them."""
    scenarios = "ddp,zero,fsdp,in_backward,mixed_formats,sharded_scaler,wrapped_rates,save_checkpoints"
    if backend == "foreach":  # No backend has a part in these.
        scenarios += ",averaged_weights,warnings_come_when_due,parts_are_refused,fsdp1_saves_what_it_steps"
    launch(scenarios, 2, backend, tmp_path)
    launch("resume_checkpoints", 1, backend, tmp_path)


def test_two_dimensional_meshes(tmp_path):
    """A backend sees only local shards, whatever the mesh, so one backend will do."""
    launch("fsdp,mixed_placements,meshes_and_shard_groups", 4, "foreach", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_cannot_take_the_norm(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    launch("deepspeed_parts_are_refused", 2, "foreach", tmp_path)


@needs_cuda
@pytest.mark.parametrize("backend", ["foreach", "triton"])
def test_one_rank_on_nccl(backend, tmp_path):
    launch(
        "ddp,zero,fsdp,in_backward,wrapped_rates,save_checkpoints,resume_checkpoints",
        1,
        backend,
        tmp_path,
        "cuda",
    )
