"""One batch's tables on the device, and the launches that read them."""

import math
from array import array
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._options import Options
from ..._rules.base import Hyper
from ...triton_kernels.layout import COEFFICIENT_WIDTH
from ..interface import (
    Addresses,
    BatchKind,
    Controls,
    Decider,
    Decision,
    GradWrite,
    Operands,
    Roster,
    Runner,
    Squares,
)
from .kernels import OWNERS_BLOCK, PREPARE_BLOCK, Grid, Kernels
from .packing import Hypers, Rows, bits_of


class TableRunner(Runner):
    """The kernels find every tensor through the tables, so this runner never looks at the operands."""

    def __init__(self, kernels: Kernels, kind: BatchKind, options: Options, members: Roster) -> None:
        self._kernels, self._device, self._options = kernels, kind.device, options
        self._launcher = launcher = kernels.launcher_class(kind.device)
        self._tensors = tensors = len(members.forms)
        norm_block = kernels.norm_grid.block if options.needs_norm else 0
        self._host_rows = rows = Rows(members, kind.storage, kernels.update_grid.block, norm_block)
        self._hypers = Hypers(rows.groups, self._device)

        self._rows = launcher.table(rows.size, torch.int64)
        self._owners = launcher.table(rows.blocks + rows.norm_blocks, torch.int32)
        self._inputs = launcher.table(tensors + self._hypers.size, torch.int64)
        self._coefficients = launcher.table(tensors * COEFFICIENT_WIDTH, kind.arithmetic)
        if norm_block:
            self._sums = launcher.table(rows.norm_blocks, torch.float64)
            self._squares = Squares(self._sums, partial(_block_owners, members, norm_block))
        self._update_launches = _launches(rows.blocks, kernels.update_grid)
        # What was last uploaded, so that a step uploads only what has changed.
        self._written: dict[str, list[int]] | None = None
        self._grads: list[int] | None = None
        self._packed_hypers = b""

    def stage(self, addresses: Addresses, hypers: list[Hyper], grad_write: GradWrite) -> None:
        launcher = self._launcher
        launcher.begin_step()
        self._update_kernel: Any = self._kernels.update(grad_write)
        written, grads = addresses
        if written is not self._written:
            launcher.upload(self._rows, self._host_rows.packed(written))
            if self._written is None:
                self._find_owners()
            self._written = written
        packed_hypers = self._hypers.packed(hypers)
        if grads is not self._grads or packed_hypers != self._packed_hypers:
            launcher.upload(self._inputs, array("q", grads).tobytes() + packed_hypers)
            self._grads, self._packed_hypers = grads, packed_hypers

    def sum_squares(self, operands: Operands) -> Squares:
        self._sum_blocks()
        return self._squares

    def deciders(self) -> list[Decider]:
        return [self]

    def decide(self, decision: Decision, scaler: Controls, is_first: bool, is_last: bool) -> Squares:
        self._sum_blocks()
        place = self._host_rows.norm_blocks, int(is_first), int(is_last)
        scaling = _address(scaler.unscale), _address(scaler.skip)
        max_norm = bits_of(self._options.max_grad_norm or 0.0)
        self._launcher.launch(self._kernels.decide, 1, self._sums, *decision, *place, *scaling, max_norm)
        return self._squares

    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        launch, programs = self._launcher.launch, -(-self._tensors // PREPARE_BLOCK)
        unscale, clip, skip, _, max_grad_value, advance_counts = controls
        addresses = 0, 0, 0
        if unscale is not None or clip is not None or skip is not None:
            # Any copies stay alive in these names until the launch has been queued.
            unscale, clip = self._on_device(unscale, torch.float64), self._on_device(clip, torch.float64)
            skip = self._on_device(skip, torch.bool)
            addresses = _address(unscale), _address(clip), _address(skip)
        numbers = self._hypers.arguments(max_grad_value or math.inf)
        prepared = self._rows, self._inputs, self._coefficients, self._tensors, 1 if advance_counts else 0
        launch(self._kernels.prepare, programs, *prepared, *addresses, *numbers)
        tables = self._rows, self._owners, self._inputs, self._coefficients
        for first_block, programs in self._update_launches:
            launch(self._update_kernel, programs, *tables, first_block)

    def _find_owners(self) -> None:
        rows, tensors = self._host_rows, self._tensors
        if rows.blocks:
            programs = -(-(rows.blocks + rows.norm_blocks) // OWNERS_BLOCK)
            sizes = tensors, tensors.bit_length(), rows.blocks, rows.norm_blocks
            self._launcher.launch(self._kernels.owners, programs, self._rows, self._owners, *sizes)

    def _sum_blocks(self) -> None:
        rows, tables = self._host_rows, (self._rows, self._owners, self._inputs, self._sums)
        for first_block, programs in _launches(rows.norm_blocks, self._kernels.norm_grid):
            self._launcher.launch(self._kernels.norm, programs, *tables, rows.blocks, first_block)

    def _on_device(self, value: Any, dtype: torch.dtype) -> Tensor | None:
        if value is None or (value.dtype is dtype and value.device == self._device):
            return value
        return value.to(self._device, dtype, non_blocking=self._device.type != "cpu")


def _block_owners(members: Roster, block: int) -> list[int]:
    return [index for index, form in enumerate(members.forms) for _ in range(0, form.size, block)]


def _address(value: Tensor | None) -> int:
    return 0 if value is None else value.data_ptr()


def _launches(blocks: int, grid: Grid) -> list[tuple[int, int]]:
    """For each launch, its first block and its number of programs."""
    most = grid.most_programs
    return [(first, min(most, blocks - first)) for first in range(0, blocks, most)]
