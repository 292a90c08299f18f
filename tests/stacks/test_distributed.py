"""Real processes, on gloo over loopback. `distributed_scenarios.py` holds the assertions."""

import sys

import pytest
from support import BACKENDS, ROOT, needs_cuda, run_python

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.slow]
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


def test_ddp_zero_and_fsdp_on_two_ranks(backend, tmp_path):
    launch("ddp,zero,fsdp", 2, backend, tmp_path)


def test_stepping_in_backward_sharded_scalers_and_wrapped_rates(backend, tmp_path):
    launch("in_backward,sharded_scaler,wrapped_rates", 2, backend, tmp_path)


def test_two_dimensional_meshes(backend, tmp_path):
    launch("fsdp,mixed_placements", 4, backend, tmp_path)


def test_save_on_two_ranks_and_resume_on_one(backend, tmp_path):
    launch("save_checkpoints", 2, backend, tmp_path)
    launch("resume_checkpoints", 1, backend, tmp_path)


@needs_cuda
def test_one_rank_on_nccl(backend, tmp_path):
    launch(
        "ddp,zero,fsdp,in_backward,wrapped_rates,save_checkpoints,resume_checkpoints",
        1,
        backend,
        tmp_path,
        "cuda",
    )
