"""Every private name that the tests use. A refactoring should have to change only this file."""

import contextlib
import importlib
from unittest import mock

from torch_ext_optim import _options as options
from torch_ext_optim import _torch_private as torch_private
from torch_ext_optim._backends import graph_capture
from torch_ext_optim._backends.native import compiler as native_compiler
from torch_ext_optim._backends.native import kernels as native_kernels
from torch_ext_optim._backends.tables import runner as table_runner
from torch_ext_optim._backends.tensor_ops import aten, scratch
from torch_ext_optim._backends.tensor_ops import runner as tensor_ops_runner
from torch_ext_optim._backends.triton.settings import SETTINGS
from torch_ext_optim._matrices import arithmetic, chunks, error_bound, newton_schulz, products
from torch_ext_optim._matrices.recipe import Recipe
from torch_ext_optim._optimizer import in_backward, misuse, requests
from torch_ext_optim._optimizer.base import FusedOptimizer
from torch_ext_optim._options import OPTIONS
from torch_ext_optim._rules import base as rules
from torch_ext_optim._step import count_placement, driver, inspection, planner, router
from torch_ext_optim._tensors import dtypes, overlap, sharding

__all__ = [
    "OPTIONS",
    "SETTINGS",
    "FusedOptimizer",
    "arithmetic",
    "aten",
    "chunks",
    "driver",
    "dtypes",
    "error_bound",
    "graph_capture",
    "in_backward",
    "inspection",
    "native_compiler",
    "native_kernels",
    "newton_schulz",
    "options",
    "overlap",
    "planner",
    "products",
    "requests",
    "router",
    "rules",
    "scratch",
    "sharding",
    "table_runner",
    "torch_private",
]
# For scripts that run in a process of their own.
ROUTING = router.__name__


def triton_backend(name):
    """Imported late, since Triton may be missing."""
    return router.triton_module(name)


def kernel_module(name):
    return importlib.import_module(f"torch_ext_optim.triton_kernels.{name}")


def counts_as_on_a_gpu():
    """Tensor ops then run as they do on a GPU, where the host never reads a count or a decision."""
    return mock.patch.object(count_placement, "counts_on_device", lambda *args: True)


def without_the_c_kernel():
    return mock.patch.multiple(
        native_compiler, obstacle=lambda device: "there is no compiler", is_absent=lambda: True
    )


def hyperparameters_as_on_a_gpu():
    """CPU tensors are then handed on unread, and a capture does not refuse them."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(rules, "may_read", lambda value: False))
    stack.enter_context(mock.patch.object(graph_capture, "refuse_host_tensors", lambda values: None))
    return stack


def a_pinned_reserve_of(cells):
    launchers = triton_backend("launchers")
    return mock.patch.multiple(launchers, _CELLS_FOR_GRAPHS=cells, _reserve=launchers._PinnedReserve())


def pinned_allocations():
    return calls_of(triton_backend("launchers"), "_pinned_cells")


def without_the_fsdp1_check():
    return mock.patch.object(misuse, "_refuse_what_fsdp1_cannot_save")


def use_cpu_block(monkeypatch, size):
    monkeypatch.setattr(tensor_ops_runner, "CPU_BLOCK", size)


def calls_of(owner, name):
    """A context that counts the calls of a method."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def kept_scratch(optimizer):
    """For each block of the last step's one batch, its working copies."""
    plan = next(reversed(optimizer._core.driver._planner._plans.values()))
    (batch,) = plan.batches
    return list(batch.runner._pool.lists_by_block.values())


def known_kinds(optimizer):
    return list(optimizer._core.driver._planner.inspector._makers)


def iteration_replaced_by(function):
    """Muon then calls `function` on each stack of directions in its scratch, and does not iterate."""
    return mock.patch.object(Recipe, "orthogonalise_", lambda recipe, stack: function(stack))


def without_the_iteration():
    """What is left of Muon is elementwise, and so can be checked to the last bits on any device."""
    return iteration_replaced_by(lambda stack: None)


def iteration_in_16_bits():
    """A CPU then iterates in bf16, however slowly, on matrices that are not thin."""
    return mock.patch.object(arithmetic, "_cpu_multiplies_bf16", lambda: True)


def chunks_of(size):
    """Muon's scratch then holds this many elements, unless one matrix has more."""
    return mock.patch.multiple(chunks, CPU_CHUNK=size, DEVICE_CHUNK=size)
