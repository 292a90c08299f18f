import os
import re

import pytest
from support import CUDA, ROOT, run_python

pytestmark = pytest.mark.slow


def numbers(line):
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_train(tmp_path):
    lines = run_python(ROOT / "examples" / "train.py", "--steps", 12, "--out", tmp_path).splitlines()
    theirs, ours = (numbers(line) for line in lines if line.startswith("torch"))
    assert ours[:2] == pytest.approx(theirs[:2], abs=2e-4)
    assert ours[1] < ours[0] - 1
    assert (tmp_path / "torch_ext_optim.pt").exists()


def test_precision(tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "losses.png"
    printed = run_python(
        ROOT / "examples" / "precision.py", "--steps", 60 if CUDA else 12, "--lr", 4e-5, "--out", plot
    )
    fp32, bf16, *cures = numbers(printed.partition("Wrote")[0])
    assert len(cures) == 3
    assert all(abs(loss - fp32) < abs(bf16 - fp32) / 5 for loss in cures)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads a model: set CI=1 to run it")
def test_finetune_distilgpt2(tmp_path):
    *_, settings, losses = run_python(
        ROOT / "examples" / "finetune_distilgpt2.py", "--steps", 3, "--out", tmp_path
    ).splitlines()
    assert numbers(settings) == [0.0001, 0.9, 0.98, 0.01]
    before, after = numbers(losses)
    assert after < before


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads a model: set CI=1 to run it")
def test_finetune_low_memory():
    printed = run_python(ROOT / "examples" / "finetune_low_memory.py", "--steps", 2, "--bytes", 6)
    before, after = numbers(printed)
    assert after < before
