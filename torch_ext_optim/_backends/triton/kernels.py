"""The compiled kernels for one kind of batch."""

import functools
import importlib
from typing import Any

import torch
import triton.language as tl

from ..._options import Options
from ..._state.slots import AVERAGE, COUNT, GRAD, UPDATE, WEIGHT
from ...triton_kernels.formats import FORMATS
from ...triton_kernels.memory import FOUR_ELEMENTS
from ...triton_kernels.norm import decide_kernel, norm_kernel
from ...triton_kernels.prepare import prepare_kernel
from ...triton_kernels.tables import owners_kernel
from ...triton_kernels.update import update_kernel
from ..interface import BatchKind, CompileError, GradWrite
from ..tables.kernels import OWNERS_BLOCK, PREPARE_BLOCK, Grid, Kernels
from . import launchers
from .settings import SETTINGS, settings_key, update_settings

_DECIDE_BLOCK = 4096
# The tables' dtypes.
_ROWS, _OWNERS, _INPUTS, _SUMS = torch.int64, torch.int32, torch.int64, torch.float64
_DECISION = torch.float64, torch.float64, torch.bool, torch.int64
# Without contraction, a weight gets the same bits from every variant and at every alignment.
# The noise overflows on purpose.
_COMMON_FLAGS = {"enable_fp_fusion": False, "sanitize_overflow": False}


def grid_for(settings: dict[str, int]) -> Grid:
    """ROCm takes fewer than 2**32 threads in a launch, and has up to 64 in a warp."""
    return Grid(settings["block"], (2**32 - 1) // (64 * settings["warps"]))


def compile_kernels(kind: BatchKind, options: Options) -> Kernels:
    launcher_class, settings = launchers.launcher_class(kind.device), update_settings(kind)
    dtypes = {name: getattr(tl, str(dtype).removeprefix("torch.")) for name, dtype in kind.dtypes}
    storage, rule = kind.storage, importlib.import_module(kind.storage.rule.kernel)

    def compiled(
        kernel: Any, tables: tuple[torch.dtype, ...], flags: dict[str, int], **constants: Any
    ) -> Any:
        """A kernel takes its tables, then integers, then constants. `flags` are for Triton's compiler."""
        integers = (0,) * (len(kernel.arg_names) - len(tables) - len(constants))
        variant = launchers.Variant(kernel, tables + integers, constants, _COMMON_FLAGS | flags)
        try:
            return launcher_class(kind.device).compile(variant)
        except Exception as error:  # No C compiler, no Python.h, a read-only cache, an old GPU...
            raise CompileError(kind, error) from error

    @functools.cache
    def update(grad_write: GradWrite) -> Any:
        block, flags = settings["block"], {"num_warps": settings["warps"]}
        load_weight, store_weight = FORMATS[storage.weight_format.name]
        load_states, store_states = FORMATS[storage.state_format.name]
        # With many values alive, ptxas may spill a few to fit one more block on an SM. A limit stops that.
        # Stochastic rounding's noise is counted as two more tensors.
        is_crowded = settings_key(kind) == "mixed" and len(storage.slots) + 2 * storage.stochastic > 3
        return compiled(
            update_kernel,
            (_ROWS, _OWNERS, _INPUTS, kind.arithmetic),
            flags | {"maxnreg": 128} if is_crowded and not torch.version.hip else flags,
            APPLY=rule.apply,
            EXACT=storage.state_format.needs_exact_arithmetic,
            LOAD_WEIGHT=load_weight,
            STORE_WEIGHT=store_weight,
            LOAD_STATES=load_states,
            STORE_STATES=store_states,
            WEIGHT_TENSORS=1 + len(storage.weight_slots),
            STATE_TENSORS=len(storage.state_slots),
            PARAM=dtypes[WEIGHT],
            GRAD=dtypes[GRAD],
            STATE=dtypes[storage.state_slots[0].key] if storage.state_slots else None,
            UPDATE=dtypes.get(UPDATE),
            AVERAGE=dtypes.get(AVERAGE),
            GREATEST_GRAD=storage.state_format.greatest_grad,
            CLAMP=options.max_grad_value is not None,
            GRAD_WRITE=grad_write,
            HINTS=settings["hints"] | (FOUR_ELEMENTS.value if AVERAGE in dtypes else 0),
            BLOCK=block,
            PART=min(block // 2, 128 * settings["warps"]),
        )

    owners = compiled(owners_kernel, (_ROWS, _OWNERS), {"num_warps": 4}, BLOCK=OWNERS_BLOCK)
    constants = {"DERIVE": rule.derive, "COUNT": dtypes.get(COUNT), "BLOCK": PREPARE_BLOCK}
    prepare = compiled(prepare_kernel, (_ROWS, _INPUTS, kind.arithmetic), {"num_warps": 1}, **constants)
    norm = decide = None
    if options.needs_norm:
        block, flags = SETTINGS["norm"]["block"], {"num_warps": SETTINGS["norm"]["warps"]}
        norm = compiled(norm_kernel, (_ROWS, _OWNERS, _INPUTS, _SUMS), flags, GRAD=dtypes[GRAD], BLOCK=block)
        constants = {"SKIP_NONFINITE": bool(options.skip_nonfinite), "BLOCK": _DECIDE_BLOCK}
        decide = compiled(decide_kernel, (_SUMS, *_DECISION), {"num_warps": 16}, **constants)
    grids = grid_for(settings), grid_for(SETTINGS["norm"])
    return Kernels(owners, prepare, update, norm, decide, *grids, launcher_class)
