"""DeepSpeed, FSDP1 and Lightning on two ranks, through the launcher. `launched_programs.py` asserts."""

import importlib.util
import os
import sys

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.slow


def needs(library):
    """In CI a missing library must fail and not skip."""
    present = os.environ.get("CI") or importlib.util.find_spec(library)
    return pytest.mark.skipif(not present, reason=f"needs {library}")


def launch(program, folder, *flags):
    script = ROOT / "tests" / "stacks" / "launched_programs.py"
    printed = run_python(
        *("-m", "torch_ext_optim", *flags, script, program, folder),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        MASTER_ADDR="127.0.0.1",
        CUDA_VISIBLE_DEVICES="",
        DS_ACCELERATOR="cpu",
    )
    assert printed.count("passed") == 2


@needs("deepspeed")
def test_deepspeed_zero2_accepts_the_class_clips_and_resumes(tmp_path):
    launch("zero2", tmp_path)


def test_fsdp1_clips_over_its_shard_group_and_resumes(tmp_path):
    launch("fsdp1", tmp_path)


@needs("lightning")
def test_the_rank_that_lightning_starts_gets_the_options_too(tmp_path):
    launch("lightning_ddp", tmp_path, "--set", "max_grad_norm=0.5")
