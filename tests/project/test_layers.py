"""Imports run only down the list of layers in docs/design.md, and never in a circle."""

import ast
import graphlib
import importlib.util
import re

import pytest
from support import ROOT

PACKAGE = "torch_ext_optim"
LAYERS = [
    "bench", "__main__", "_launcher", "__init__", "_patch", "_muon_groups", "adam", "sgd", "muon",
    "functional", "_optimizer", "_convert", "_step",
    "_backends.tensor_ops", "_backends.triton", "_backends.native", "_backends.tables", "_backends",
    "_state", "_rules", "_matrices", "_tensors", "_options",
    "_routing", "_torch_private", "triton_kernels",
]  # fmt: skip
INDEPENDENT_BACKENDS = {"_backends.tensor_ops", "_backends.triton", "_backends.native"}
FILES = [path for folder in (PACKAGE, "triton_kernels") for path in (ROOT / folder).rglob("*.py")]


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == PACKAGE else (PACKAGE, *parts))


def source_of(path):
    return path.read_text(encoding="utf-8")


def imports_in(source, module):
    """Every name that is imported anywhere, even inside a function or under `TYPE_CHECKING`."""
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def imports_of(path):
    return list(imports_in(source_of(path), module_of(path)))


def layer_of(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"{PACKAGE}.{layer}.")), "__init__")


def circle_among(sources):
    """Modules that import each other in a circle, or None. `sources` maps each module to its text."""

    def home_of(name):
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        return next((module for module in candidates if module in sources), None)

    graph = {module: set(map(home_of, imports_in(source, module))) for module, source in sources.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def reaches_into_an_optimizer(source):
    """Uses of a private attribute of something that is named like an optimizer."""
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    uses = [text for text in map(ast.unparse, attributes) if re.search(r"optimizer(\(\))?\._[a-z]\w*$", text)]
    # Despite its name, this is the flag by which any optimizer speaks to `GradScaler`.
    return [use for use in uses if not use.endswith("._step_supports_amp_scaling")]


@pytest.mark.parametrize("path", FILES, ids=module_of)
def test_imports_run_downwards(path):
    own = layer_of(module_of(path))
    assert own != "__init__" or path.name == "__init__.py", "give this module a layer"
    names = imports_of(path)
    used = {layer_of(name) for name in names if name.partition(".")[0] == PACKAGE}
    assert all(LAYERS.index(layer) >= LAYERS.index(own) for layer in used), used
    if own in INDEPENDENT_BACKENDS:
        assert used & INDEPENDENT_BACKENDS <= {own}
    if own == "triton_kernels":
        assert {name.partition(".")[0] for name in names} <= {"triton", PACKAGE}


def test_no_modules_import_each_other_in_a_circle():
    assert circle_among({module_of(path): source_of(path) for path in FILES}) is None


@pytest.mark.parametrize(
    "way_back",
    [
        "if TYPE_CHECKING:\n from .first import Name",
        "def later():\n from . import first",
        "from . import Name",
    ],
)
def test_a_hidden_circle_would_be_found(way_back):
    sources = {"layer.__init__": "from .first import Name", "layer.first": "from . import second"}
    assert circle_among({**sources, "layer.second": ""}) is None
    assert {"layer.first", "layer.second"} <= set(circle_among({**sources, "layer.second": way_back}))


def test_no_module_reaches_into_an_optimizer():
    assert len(reaches_into_an_optimizer("optimizer._rule, self._optimizer._rule, optimizer.state")) == 2
    # That module's job is to hold what we use of torch's private names, those of its optimizers included.
    checked = [path for path in FILES if path.name != "_torch_private.py"]
    assert [(path.name, use) for path in checked for use in reaches_into_an_optimizer(source_of(path))] == []


def test_the_tests_import_private_names_in_one_place():
    for path in set((ROOT / "tests").rglob("*.py")) - {ROOT / "tests" / "support" / "internals.py"}:
        ours = [name.split(".") for name in imports_of(path) if name.startswith(f"{PACKAGE}._")]
        assert all(parts[1] == "__main__" for parts in ours), path
