"""The example of a mixture of experts under Trainer, on two ranks. This file is also the ranks' program."""

import importlib
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import CUDA, ROOT, run_python

# Where CI is set, a missing library must fail and not skip.
need = importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_pretrains_in_six_bytes_and_resumes_exactly_under_ddp_and_fsdp2(tmp_path):
    need("transformers"), need("accelerate")
    ranks = min(2, torch.cuda.device_count()) if CUDA else 2
    printed = run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={ranks}", __file__, tmp_path),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert printed.count(f"{ranks} ranks, 6.00 bytes a parameter") == 2
    assert printed.count("every rank ended with the same weights: True") == 2
    assert len(re.findall(r"experts\.\w+_proj +Muon +stack", printed)) == 4
    losses = re.findall(r"Mean loss ([\d.]+) in the first half, and ([\d.]+)", printed)
    assert [float(last) < float(first) - 0.3 for first, last in losses] == [True, True]
    assert (tmp_path / "fsdp" / "checkpoint-3" / "pytorch_model_fsdp.bin").exists()  # FSDP was in force.


def run_the_example_twice(folder):
    """In one process, since starting a process takes longer than the training."""
    import accelerate.state

    sys.path.insert(0, str(ROOT / "examples" / "distributed"))
    example = importlib.import_module("muon_experts_trainer")
    sys.argv[1:] = ["--steps=6", f"--out={folder}/ddp"]
    with mock.patch.object(dist, "destroy_process_group"):
        example.main()

    # Accelerate starts FSDP only for a list of accelerators, so the CPU takes the place of one of those.
    kinds = accelerate.state.DistributedType.__members__
    with_cpu = SimpleNamespace(**{**kinds, "MULTI_NEURON": kinds["MULTI_CPU"]})
    sys.argv[1:] = ["--steps=6", f"--out={folder}/fsdp", "--fsdp"]
    with (
        mock.patch.object(dist, "init_process_group"),
        mock.patch("accelerate.state.DistributedType", with_cpu),
    ):
        example.main()


if __name__ == "__main__":
    run_the_example_twice(sys.argv[1])
