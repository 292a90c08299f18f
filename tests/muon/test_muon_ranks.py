"""Muon on real processes, over loopback. `muon_rank_scenarios.py` holds the assertions.

Starting the processes takes much of the time, so the scenarios share them.
"""

import importlib.util
import os
import re
import sys

import pytest
import torch
from support import BACKENDS, CUDA, HAS_C, ROOT, needs_cuda, run_python

pytestmark = pytest.mark.slow
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
USUAL_BACKEND = "native" if HAS_C else "foreach"

FOR_ANY_NUMBER_OF_RANKS = [
    "layouts",
    "main_formats",
    "experts",
    "ranks_that_differ_in_strides_and_paths",
    "gradients_that_are_partial_sums",
    "fsdp2",
    "descending_mesh",
    "cpu_offload",
    "in_backward",
    "shared_work_in_backward",
    "ddp",
    "save_checkpoints",
    "resume_checkpoints",
]
FOR_TWO_RANKS = [
    *FOR_ANY_NUMBER_OF_RANKS,
    "packed_rows",
    "exchange_in_16_bits",
    "shared_work",
    "bounded_scratch",
    "disagreements",
    "disagreements_on_keys",
    "disagreements_without_a_cpu_backend",
    "odd_dtensors",
    "tensor_parallelism",
    "zero_redundancy",
    "fsdp1",
]
FOR_FOUR_RANKS = [
    "meshes_of_two_dimensions",
    "experts_sharded_both_ways",
    "rank_outside_the_mesh",
    "shared_work",
    "disagreement_in_one_of_two_meshes",
    "meshes_in_any_order",
    "dry_run_on_two_meshes",
    "hsdp",
    "fsdp2_over_packed_rows",
    "fsdp2_with_tensor_parallelism",
]
# These need nothing of gloo but Muon's own collectives, and the norm's.
FOR_A_SHARED_GPU = [
    "layouts",
    "main_formats",
    "experts",
    "packed_rows",
    "exchange_in_16_bits",
    "ranks_that_differ_in_strides_and_paths",
    "bounded_scratch",
    "shared_work_in_backward",
    "disagreements",
    "disagreements_on_keys",
    "disagreements_without_a_cpu_backend",
]


def launch(scenarios, world_size, backend, folder, device="cpu"):
    env = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if device == "cpu" else {}
    script = ROOT / "tests" / "muon" / "muon_rank_scenarios.py"
    arguments = ",".join(scenarios), world_size, backend, device, folder
    printed = run_python(script, *arguments, interpret=device == "cpu", **ON_LOOPBACK, **env)
    assert all(f"rank {rank} passed" in printed for rank in range(world_size))


def test_two_ranks_and_then_four_that_resume_their_run(tmp_path):
    # In CI a missing library must fail and not be left out.
    has_deepspeed = os.environ.get("CI") or importlib.util.find_spec("deepspeed")
    launch(FOR_TWO_RANKS + ["deepspeed_zero"] * bool(has_deepspeed), 2, USUAL_BACKEND, tmp_path)
    launch([*FOR_FOUR_RANKS, "resume_checkpoints"], 4, "foreach", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", BACKENDS)
def test_three_ranks_on_every_backend_and_resuming_on_one(backend, tmp_path):
    # Triton's interpreter is too slow for the sweep.
    sweep = [] if backend == "triton" else ["every_format", "shared_work", "bounded_scratch", "disagreements"]
    launch(FOR_ANY_NUMBER_OF_RANKS + sweep, 3, backend, tmp_path)
    launch(["resume_checkpoints"], 1, backend, tmp_path)


@pytest.mark.exhaustive
def test_one_rank_as_on_a_single_gpu(tmp_path):
    launch(FOR_ANY_NUMBER_OF_RANKS, 1, USUAL_BACKEND, tmp_path)


@pytest.mark.exhaustive
def test_every_pair_of_placements_on_six_ranks(tmp_path):
    launch(["every_pair_of_placements", "fsdp2_with_tensor_parallelism"], 6, "foreach", tmp_path)


@needs_cuda
@pytest.mark.parametrize("backend", ["foreach", "triton"])
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_on_nccl(world_size, backend, tmp_path):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    scenarios = {1: FOR_ANY_NUMBER_OF_RANKS, 2: FOR_TWO_RANKS, 4: FOR_FOUR_RANKS}[world_size]
    launch(scenarios, world_size, backend, tmp_path, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", ["foreach", "triton"] if CUDA else [pytest.param("foreach", marks=pytest.mark.exhaustive)]
)
def test_two_gloo_ranks_that_share_a_gpu(backend, tmp_path):
    """NCCL refuses two ranks on one GPU. Without a GPU, this only shows that the scenarios hold."""
    launch(FOR_A_SHARED_GPU, 2, backend, tmp_path, "cuda:0" if CUDA else "cpu")


def test_the_zero_redundancy_example_shares_out_the_state_and_resumes_exactly(tmp_path):
    ranks = min(2, torch.cuda.device_count()) if CUDA else 2
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    example = ROOT / "examples" / "distributed" / "muon_zero.py", "--steps", 8, "--out", tmp_path
    printed = run_python(*torchrun, f"--nproc-per-node={ranks}", *example, **ON_LOOPBACK)
    share, first, last, resumed = map(float, re.findall(r"\d+\.\d+", printed))
    assert share == pytest.approx(100 / ranks, abs=5)
    assert resumed == last < first - 0.5
    assert "with the same weights: True" in printed
