"""The update as Triton launches over a table of addresses."""

import importlib
import json
import struct
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import triton_kernels
from .._batch import Operands
from .._entry import Entry
from .._inputs import UPDATE_KEY, Controls, GradWrite
from .._layout import addresses, arithmetic_dtype
from .._options import Options
from .._rules.base import Hyper
from ..triton_kernels import tables
from ..triton_kernels.formats import FORMATS
from ..triton_kernels.norm import norm_kernel
from ..triton_kernels.prepare import prepare_kernel
from ..triton_kernels.step import update_kernel
from .base import CompileError, Runner, refuse_freed
from .cuda import CudaLink
from .interpreter import InterpreterLink

# Chosen offline by `bench.tune`: autotuning would apply the update once for each trial.
SETTINGS_FILE = Path(__file__).with_name("launch_settings.json")
SETTINGS: dict[str, Any] = json.loads(SETTINGS_FILE.read_text())

_PREPARE_BLOCK = 32
_NO_GRAD: int = tables.NO_GRAD.value
_HYPER_WIDTH: int = tables.HYPER_WIDTH.value
_PACK_GROUP = struct.Struct(f"{_HYPER_WIDTH}d{_HYPER_WIDTH}q").pack
_INLINE_RATES: int = tables.INLINE_RATES.value
_PACK_RATES = struct.Struct(f"{_INLINE_RATES}d").pack
_RATE_BITS = struct.Struct(f"{_INLINE_RATES}q").unpack
_ALL_LITERAL = (0,) * _HYPER_WIDTH
_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    if isinstance(update_kernel, triton.JITFunction):
        return None if device.type == "cuda" else "Triton needs a CUDA device, or TRITON_INTERPRET=1 on a CPU"
    return (
        None
        if device.type == "cpu"
        else "TRITON_INTERPRET=1 is set, and the interpreter reads only CPU memory"
    )


def link_to(device: torch.device) -> CudaLink | InterpreterLink:
    return CudaLink(device) if device.type == "cuda" else InterpreterLink(device)


def settings_key(dtypes: Iterable[torch.dtype]) -> str:
    """Launch settings depend on the bytes an element of the tensors in the update."""
    sizes = {dtype.itemsize for dtype in dtypes}
    return str(sizes.pop()) if len(sizes) == 1 else "mixed"


class TritonRunner(Runner):
    def __init__(self, entries: list[Entry], options: Options) -> None:
        first = entries[0]
        self._device = first.param.device
        self._link = link_to(self._device)
        self._groups = sorted({entry.group for entry in entries})
        self._max_grad_value = options.max_grad_value or 0.0
        self._sizes = [entry.param.numel() for entry in entries]
        self._pack_addresses = struct.Struct(f"{len(entries)}q").pack
        self._uploaded: tuple[list[int], bytes] | None = None
        self._packed_addresses = b""
        self._converted_hypers: list[Tensor] = []
        self._inline_rates = (0,) * _INLINE_RATES

        dtypes = [first.param.dtype, first.grad_dtype, *(slot.dtype for slot in first.slots.values())]
        self._settings = SETTINGS[first.setup.rule.kernel][settings_key(dtypes)]
        update_blocks = self._block_counts(self._settings["block"])
        norm_blocks = self._block_counts(SETTINGS["norm"]["block"])
        rows = self._table(self._rows(entries, update_blocks, norm_blocks))
        self._inputs = self._empty(len(entries) + 2 * _HYPER_WIDTH * len(self._groups), torch.int64)
        coefficients = self._empty(len(entries) * tables.COEFFICIENT_WIDTH.value, arithmetic_dtype(dtypes[0]))
        self._one = self._link.hold(torch.ones((), dtype=torch.float64, device=self._device))
        self._false = self._link.hold(torch.zeros((), dtype=torch.bool, device=self._device))

        arithmetic = importlib.import_module(f"{triton_kernels.__name__}.{first.setup.rule.kernel}")
        self._prepare_args = rows, self._inputs, coefficients, len(entries)
        self._prepare = self._bind(
            prepare_kernel,
            -(-len(entries) // _PREPARE_BLOCK),
            (*self._prepare_args, self._one, self._one, self._false, *self._inline_rates),
            {"DERIVE": arithmetic.derive, "BLOCK": _PREPARE_BLOCK},
            warps=1,
        )
        self._update_args = rows, self._owners(update_blocks), self._inputs, coefficients
        self._update_constants = self._constants(first, arithmetic.apply, options)
        self._updates: dict[GradWrite, Callable[..., None]] = {}
        self._bind_update("zero" if options.zero_grads else "keep")
        if options.needs_norm:
            self._sums = self._empty(sum(norm_blocks), torch.float64)
            self._norm_args = rows, self._owners(norm_blocks), self._inputs, self._sums
            constants = {"GRAD": _DTYPES[first.grad_dtype], "BLOCK": SETTINGS["norm"]["block"]}
            self._norm = self._bind(
                norm_kernel, sum(norm_blocks), self._norm_args, constants, SETTINGS["norm"]["warps"]
            )

    def stage(self, operands: Operands, hypers: list[Hyper], grad_write: GradWrite) -> None:
        self._link.begin_step()
        if grad_write not in self._updates:
            self._bind_update(grad_write)
        if operands.complete:
            starts = addresses(operands.grads)
        else:
            starts = [_NO_GRAD if grad is None else grad.data_ptr() for grad in operands.grads]
        packed_hypers = self._pack_hypers(hypers)
        if self._uploaded is None or starts != self._uploaded[0]:
            present = starts if operands.complete else [start for start in starts if start != _NO_GRAD]
            refuse_freed(operands.present_grads(), present)
            self._packed_addresses = self._pack_addresses(*starts)
        elif packed_hypers == self._uploaded[1] and not self._link.captured:
            return
        self._uploaded = None  # In case the upload fails.
        self._link.upload(self._inputs, self._packed_addresses + packed_hypers)
        self._uploaded = starts, packed_hypers

    def sum_squares(self, operands: Operands) -> Tensor:
        self._norm(*self._norm_args)
        return self._sums.sum()

    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        self._prepare(
            *self._prepare_args,
            self._control(controls.unscale, self._one),
            self._control(controls.clip, self._one),
            self._control(controls.skip, self._false),
            *self._inline_rates,
        )
        self._updates[controls.grad_write](*self._update_args)

    def _control(self, value: Tensor | None, neutral: Tensor) -> Tensor:
        return (
            neutral if value is None else value.to(self._device, neutral.dtype, non_blocking=neutral.is_cuda)
        )

    def _pack_hypers(self, hypers: list[Hyper]) -> bytes:
        """The groups' part of the `inputs` table. The rates that it leaves out go to `_inline_rates`."""
        self._converted_hypers = []
        rates, rows = [0.0] * _INLINE_RATES, []
        for number, group in enumerate(self._groups):
            values = [*hypers[group].flat(), self._max_grad_value]
            if number < _INLINE_RATES and isinstance(values[0], float):
                rates[number], values[0] = values[0], 0.0
            if set(map(type, values)) == {float}:
                rows.append(_PACK_GROUP(*values, *_ALL_LITERAL))
            else:
                literals = [0.0 if isinstance(value, Tensor) else value for value in values]
                rows.append(_PACK_GROUP(*literals, *map(self._hyper_address, values)))
        self._inline_rates = _RATE_BITS(_PACK_RATES(*rates))
        return b"".join(rows)

    def _hyper_address(self, value: float | Tensor) -> int:
        """The kernel reads a tensor hyperparameter where it lies, so that a graph's replays see it change."""
        if not isinstance(value, Tensor):
            return 0
        if value.device != self._device or value.dtype not in (torch.float32, torch.float64):
            value = value.to(self._device, torch.float64)
            self._converted_hypers.append(value)
        return value.data_ptr() + (tables.FP64_TAG.value if value.dtype is torch.float64 else 0)

    def _block_counts(self, block: int) -> list[int]:
        return [-(-size // block) for size in self._sizes]

    def _rows(self, entries: list[Entry], update_blocks: list[int], norm_blocks: list[int]) -> list[int]:
        """The cells of the `rows` table, in the column order of `triton_kernels/tables.py`."""
        group_numbers = {group: number for number, group in enumerate(self._groups)}
        first = entries[0]
        keys = [first.master.key if first.master else "", UPDATE_KEY, *first.setup.rule.slots]
        keys += [""] * (tables.ROW_WIDTH.value - tables.MASTER.value - len(keys))
        cells: list[int] = []
        starts = zip(accumulate(update_blocks, initial=0), accumulate(norm_blocks, initial=0))
        for entry, size, first_blocks in zip(entries, self._sizes, starts):
            tensors = (entry.count, entry.param, *map(entry.slots.get, keys))
            cells += (size, *first_blocks, group_numbers[entry.group])
            cells += [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        return cells

    def _owners(self, block_counts: list[int]) -> Tensor:
        """For each block, the number of its tensor."""
        numbers = torch.arange(len(block_counts), dtype=torch.int32, device=self._device)
        return self._link.hold(
            numbers.repeat_interleave(self._table(block_counts), output_size=sum(block_counts))
        )

    def _table(self, cells: list[int]) -> Tensor:
        table = self._empty(len(cells), torch.int64)
        self._link.upload(table, struct.pack(f"{len(cells)}q", *cells))
        return table

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return self._link.hold(torch.empty(size, dtype=dtype, device=self._device))

    def _constants(self, first: Entry, apply: Any, options: Options) -> dict[str, Any]:
        states = [first.slots[key] for key in first.setup.rule.slots]
        load_weight, store_weight = FORMATS[first.master.name if first.master else "plain"]
        return {
            "APPLY": apply,
            "LOAD_WEIGHT": load_weight,
            "STORE_WEIGHT": store_weight,
            "PARAM": _DTYPES[first.param.dtype],
            "GRAD": _DTYPES[first.grad_dtype],
            "STATE": _DTYPES[states[0].dtype] if states else None,
            "STATES": len(states),
            "UPDATE": _DTYPES[first.slots[UPDATE_KEY].dtype] if first.setup.writes_updates else None,
            "CLAMP": options.max_grad_value is not None,
            "HINTS": self._settings["hints"],
            "BLOCK": self._settings["block"],
            "PART": min(self._settings["block"] // 2, 128 * self._settings["warps"]),
        }

    def _bind_update(self, grad_write: GradWrite) -> None:
        constants = {**self._update_constants, "GRAD_WRITE": grad_write}
        programs = len(self._update_args[1])
        self._updates[grad_write] = self._bind(
            update_kernel, programs, self._update_args, constants, self._settings["warps"]
        )

    def _bind(
        self, kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any], warps: int
    ) -> Callable[..., None]:
        if not programs:  # Every tensor is empty.
            return lambda *args: None
        # Without contraction, a weight gets the same bits from every variant and at every alignment.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        try:
            return self._link.bind(kernel, programs, args, constants, options)
        except Exception as error:  # No C compiler, no Python.h, a read-only cache, an old GPU...
            raise CompileError(self._device, error) from error
