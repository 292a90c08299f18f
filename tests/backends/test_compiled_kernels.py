"""The launches of a real step compile, to the machine code intended. No GPU is needed."""

import pytest
from support import ROOT, needs_triton, run_python

pytestmark = [needs_triton, pytest.mark.slow]


def kernels_checked(*arguments):
    return int(run_python(ROOT / "tests" / "backends" / "compile_checks.py", *arguments, interpret=False))


@pytest.mark.parametrize("rule", ["SGD", "SGD momentum", "Adam", "Adam amsgrad"])
def test_sm_90_has_wide_accesses_and_no_spills(rule):
    assert kernels_checked("sm_90", rule) >= 21


@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
def test_other_gpus(target):
    assert kernels_checked("other_gpu", target) >= 30


def test_sizes_and_hyperparameters_cause_no_recompilation():
    assert kernels_checked("no_recompilation") == 5
