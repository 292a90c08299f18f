"""What a user installs."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BACKENDS, ROOT

import torch_ext_optim

USE = """
import sys, torch, torch_ext_optim, torch_ext_optim.bench
assert "torch_ext_optim.triton_kernels.update" not in sys.modules
param = torch.ones(2, requires_grad=True)
param.grad = torch.ones(2)
for backend in sys.argv[1:]:
    optimizer = torch_ext_optim.SGD([param], lr=0.5, backend=backend)
    optimizer.step()
    assert optimizer.explain()[0].path == backend
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("torch_ext_optim")]
print(param.tolist(), *files, sep="\\n")
"""


def shipped_files(package):
    """The modules, the C sources and the data files, wherever the package lies."""
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith((".py", ".c", ".h", ".json", ".typed"))
    }


@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_the_public_surface(kind):
    functions = ["convert_state_dict", "explain_muon_groups", "functional", "muon_groups", "patch"]
    assert torch_ext_optim.__all__ == ["SGD", "Adam", "AdamW", "Muon", "MuonFactory", *functions]
    optimizer = getattr(torch_ext_optim, kind)
    added = {name for name in set(dir(optimizer)) - set(dir(optimizer.__bases__[-1])) if name[0] != "_"}
    assert added == {
        "explain",
        "grad_norm",
        "grad_norms",
        "skipped_steps",
        "shard_group",
        "get_master_weights",
        "set_master_weights",
        "ema_decay",
        "get_averaged_weights",
        "set_averaged_weights",
        "averaged_weights",
        "step_in_backward",
    }


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_installs_and_runs_outside_the_checkout(source, tmp_path):
    # Found and not imported: setuptools fails to import after pip.
    if not all(map(importlib.util.find_spec, ("pip", "setuptools"))):
        pytest.skip("needs pip and setuptools")
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT, project, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    )

    def run(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    pip, offline = (
        (sys.executable, "-m", "pip", "--quiet"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "test")):
            run("git", *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)
    shutil.rmtree(project)

    package, info = sorted(site.iterdir())
    assert package.name == "torch_ext_optim"
    assert shipped_files(package) == shipped_files(ROOT / "torch_ext_optim")
    lines = (info / "METADATA").read_text().splitlines()
    assert [line for line in lines if line.startswith("Requires-Dist") and "extra" not in line] == [
        "Requires-Dist: torch>=2.11"
    ]
    env = {**os.environ, "PYTHONPATH": str(site), "TRITON_INTERPRET": "1"}
    weights, *files = run(sys.executable, "-c", USE, *BACKENDS, cwd=tmp_path, env=env).splitlines()
    assert weights == str([1 - len(BACKENDS) / 2] * 2)
    assert all(file.startswith(str(site)) for file in files)
