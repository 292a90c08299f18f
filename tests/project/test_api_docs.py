"""docs/api.md and the classes' docstrings keep up with the signatures and the table of options."""

import inspect
import re

import pytest
import torch
from support import ROOT, internals

import torch_ext_optim
from torch_ext_optim import functional

CLASSES = [torch_ext_optim.SGD, torch_ext_optim.Adam, torch_ext_optim.AdamW, torch_ext_optim.Muon]
PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def section(heading):
    return PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def names_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def row(heading, name):
    """The line of that section's table whose first cell has this name."""
    (line,) = re.findall(rf"^\|[^|]*`{name}[`(].*", section(heading), re.MULTILINE)
    return line


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {"self"}


@pytest.mark.parametrize("cls", CLASSES)
def test_help_on_a_class_describes_exactly_its_own_arguments(cls):
    described = re.findall(r"^    (\w+): ", inspect.getdoc(cls).partition("Args:")[2], re.MULTILINE)
    assert sorted(described) == sorted({*arguments(cls), *internals.options.options_of(cls._family)})
    assert "`Adam` describes" not in cls.__doc__


@pytest.mark.parametrize("cls", CLASSES)
def test_the_page_has_a_class_with_its_arguments_and_added_methods(cls):
    assert arguments(cls) - {"params"} <= names_in_code(row("Optimizers", cls.__name__))
    added = {name for name in dir(cls) if name[0] != "_"} - set(dir(torch.optim.Optimizer))
    for name in {*added, "step"}:
        member, line = getattr(cls, name), row("Methods and attributes", name)
        assert isinstance(member, property) or arguments(member) <= names_in_code(line), name


def test_the_page_has_every_option_with_its_default_and_every_group_key():
    for name, option in internals.options.OPTIONS.items():
        assert f"| `{option.default!r}` |".replace("'", '"') in row("Added options", name)
    keys = names_in_code(section("Group keys") + row("Optimizers", "AdamW"))
    assert {*internals.options.GROUP_OPTIONS, *torch_ext_optim.Muon._optional_keys} <= keys


def test_the_page_has_every_function_with_its_arguments():
    for name in set(torch_ext_optim.__all__) - {"functional", *(cls.__name__ for cls in CLASSES)}:
        assert arguments(getattr(torch_ext_optim, name)) <= names_in_code(row("Functions", name)), name
    shared = section("`functional`").rpartition("|")[2]
    for name in functional.__all__:
        assert arguments(getattr(functional, name)) <= names_in_code(row("`functional`", name) + shared), name
