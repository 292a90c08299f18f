"""DeepSpeed, FSDP1 and Lightning on two ranks, through the launcher. `launched_programs.py` asserts."""

import importlib.util
import os
import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.slow


def is_expected(library):
    """In CI a missing library must fail and not skip."""
    return os.environ.get("CI") or importlib.util.find_spec(library)


def launch(folder, programs, setting, through=()):
    script = ROOT / "tests" / "stacks" / "launched_programs.py"
    return run_python(
        *(*through, "-m", "torch_ext_optim", "--set", setting, script, folder, *programs),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        MASTER_ADDR="127.0.0.1",
        CUDA_VISIBLE_DEVICES="",
        DS_ACCELERATOR="cpu",
    )


def test_under_torchrun_fsdp1_and_deepspeed_zero2_clip_and_resume(tmp_path):
    programs = ["fsdp1", "zero_with_overlap", *(["zero2"] if is_expected("deepspeed") else [])]
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    printed = launch(tmp_path, programs, "momentum=0.25", through=torchrun)
    assert all(printed.count(f"{program} passed") == 2 for program in programs)


@pytest.mark.skipif(not is_expected("lightning"), reason="needs lightning")
def test_the_rank_that_lightning_starts_gets_the_options_too(tmp_path):
    assert launch(tmp_path, ["lightning_ddp"], "max_grad_norm=0.5").count("lightning_ddp passed") == 2
