"""The tests notice a fault in the kernels. Each is planted in a copy, and one quick test must then fail."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, needs_triton, run_python

pytestmark = [needs_triton, pytest.mark.slow]
ADAM, LATE = (
    "triton_kernels/rules/adam.py",
    "tests/parity/test_parity.py::test_the_bias_correction_late_in_a_run",
)
COMPILED = "tests/backends/test_compiled_kernels.py::test_the_arithmetic_is_exact"
FAULTS = {
    "capped count": (
        ADAM,
        "tl.exp(count * tl.log(beta2))",
        "tl.exp(tl.minimum(count, 100) * tl.log(beta2))",
        LATE,
    ),
    "approximate division": (
        ADAM,
        "tl.div_rn(numerator, tl.sqrt_rn(square) + eps)",
        "numerator / (tl.sqrt_rn(square) + eps)",
        COMPILED,
    ),
    "approximate root": (ADAM, "tl.sqrt_rn(", "tl.sqrt(", COMPILED),
    "fp fusion": (
        "torch_ext_optim/_backends/triton/kernels.py",
        '"enable_fp_fusion": False',
        '"enable_fp_fusion": True',
        COMPILED,
    ),
    "small second moments": (
        ADAM,
        "new_states = (mean, square)",
        "new_states = (mean, square + 1e-12)",
        "tests/features/test_gradient_options.py::test_the_second_moment_is_of_the_clipped_gradient",
    ),
}


@pytest.fixture
def copy(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "docs", "build", "runs")
    return shutil.copytree(ROOT, tmp_path / "project", symlinks=True, ignore=ignored)


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_a_test(copy, fault):
    file, old, new, test = FAULTS[fault]
    edit(copy / file, old, new)
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-k", "triton or exact", test]
    done = subprocess.run(
        command, cwd=copy, env={**os.environ, "PYTHONPATH": ""}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "AssertionError" in done.stdout, done.stdout[-3000:]


def test_tritons_cache_notices_an_edit_to_the_tables(copy):
    script = """
from torch_ext_optim.triton_kernels import norm, prepare, tables, update
print(*(each.cache_key for each in (tables.owners_kernel, norm.norm_kernel, prepare.prepare_kernel, update.update_kernel)))
"""  # noqa: E501
    before = run_python("-c", script, interpret=False, cwd=copy).split()
    tables = copy / "triton_kernels" / "tables.py"
    edit(tables, "GRAD_FACTOR = tl.constexpr(2)", "GRAD_FACTOR = tl.constexpr(15)")
    edit(tables, "FIRST_NORM_BLOCK = tl.constexpr(2)", "FIRST_NORM_BLOCK = tl.constexpr(15)")
    after = run_python("-c", script, interpret=False, cwd=copy).split()
    assert len({*before, *after}) == 8
