"""The update as `torch._foreach_*` ops, a block at a time.

On a CPU a block fits in cache, so the several ops cost one trip through memory. Elsewhere a block
only bounds the temporaries.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._batch import Operands, picker
from .._entry import Entry
from .._inputs import Controls, GradWrite
from .._layout import arithmetic_dtype, widest_dtype
from .._options import Options
from .._rules import ops
from .._rules.base import Hyper, Scalar, is_zero
from .base import Runner, freed_gradient_error
from .blocks import Columns, blocks, pack, scatter, unpack

CPU_BLOCK = 1 << 18
DEVICE_BLOCK = 1 << 25
_NOT_FIRST = 2.0  # The count for a rule that keeps none.


class Context(NamedTuple):
    """What all blocks of one step share. Scalars are floats, or tensors on the batch's device."""

    hyper: Hyper
    grad_factor: Scalar | None
    skip: Tensor | None  # Set only where the host does not know the answer.
    controls: Controls


class ForeachRunner(Runner):
    """Its columns are: parameters, gradients, the rule's slots, then the master or the update."""

    def __init__(self, entries: list[Entry], options: Options) -> None:
        first = entries[0]
        self._rule, self._group, self._master = first.setup.rule, first.group, first.master
        self._writes_updates = first.setup.writes_updates
        self._max_grad_value = options.max_grad_value
        self._device = first.param.device
        self._arithmetic = arithmetic_dtype(first.param.dtype)
        self._dtypes = {first.param.dtype, first.grad_dtype, *(slot.dtype for slot in first.slots.values())}
        self._on_device = first.counts_on_device
        self._limit = CPU_BLOCK if first.param.is_cpu else DEVICE_BLOCK
        if not first.addressable:  # A subclass may not support slicing.
            self._limit = sys.maxsize
        self._checks_grads = first.addressable and first.path != "sparse"
        # Tensor ops would take over a microsecond for each count. `Batch` vouches for the addresses.
        self._count_cells = [
            ctypes.c_float.from_address(entry.count.data_ptr())
            for entry in entries
            if entry.count is not None and not self._on_device
        ]

    def stage(self, operands: Operands, hypers: list[Hyper], grad_write: GradWrite) -> None:
        if self._checks_grads:
            grads = _present(operands)
            if not all(map(Tensor.data_ptr, grads)) and any(g.numel() and not g.data_ptr() for g in grads):
                raise freed_gradient_error()

    def sum_squares(self, operands: Operands) -> Tensor:
        grads, widest = _present(operands), widest_dtype(self._device)
        if not grads:
            return torch.zeros((), dtype=widest, device=self._device)
        if self._device.type != "cpu":
            return self._sum_squares(grads, widest)
        total = self._sum_squares(grads, arithmetic_dtype(grads[0].dtype))
        # Finite gradients can overflow fp32 when squared, and must not pass for infinite ones.
        return self._sum_squares(grads, widest) if total.isinf() else total

    def _sum_squares(self, grads: list[Tensor], dtype: torch.dtype) -> Tensor:
        widest = widest_dtype(self._device)
        if self._device.type == "cuda":  # Its norm kernel widens as it reads.
            return torch.stack(torch._foreach_norm(grads, 2, dtype)).square().sum()
        sums = []
        for _, (block,) in blocks([grads], self._limit):
            values = pack(block).to(dtype).reshape(-1)
            sums.append(torch.dot(values, values))
        return torch.stack(sums).sum(dtype=widest)

    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        columns = [operands.params, operands.grads, *operands.slots]
        if self._master:
            columns[-1] = [stored.view(self._master.dtype) for stored in columns[-1]]
        positions: Sequence[int] = range(len(operands.params))
        if not operands.complete:
            positions = [position for position in positions if operands.grads[position] is not None]
        if not positions:
            return
        context = self._context(hypers[self._group], controls)
        if context.skip is None and controls.skip is not None and controls.skip.item():
            write_grads(_present(operands), controls)
            if self._writes_updates:
                torch._foreach_zero_(columns[-1])
            return
        for members, count in self._advance_counts(positions, operands.counts, context.skip):
            self._update_members(list(map(picker(members), columns)), count, context)

    def _context(self, hyper: Hyper, controls: Controls) -> Context:
        def here(value: Scalar) -> Scalar:
            if not isinstance(value, Tensor):
                return value
            if self._device.type == "cpu" or value.is_cpu:
                return value.item()
            return value.to(self._device, widest_dtype(self._device)).reshape(())

        first, second, third, fourth = map(here, hyper.own)
        hyper = hyper._replace(
            lr=here(hyper.lr), weight_decay=here(hyper.weight_decay), own=(first, second, third, fourth)
        )
        factor: Scalar | None = None
        for control in (controls.unscale, controls.clip):
            if control is not None:
                factor = here(control) if factor is None else factor * here(control)
        skip = controls.skip.to(self._device) if self._on_device and controls.skip is not None else None
        return Context(hyper, factor, skip, controls)

    def _advance_counts(
        self, positions: Sequence[int], counts: list[Tensor], skip: Tensor | None
    ) -> Iterator[tuple[Sequence[int], Scalar]]:
        """Add one to the counts. Yield runs of positions, with their one count or a vector of counts."""
        if not counts:
            yield positions, _NOT_FIRST
        elif self._on_device:
            counts = picker(positions)(counts)
            if skip is None:
                torch._foreach_add_(counts, 1.0)
            else:
                torch._foreach_add_(counts, (~skip).float(), alpha=1.0)
            yield positions, pack(counts).reshape(-1).to(widest_dtype(self._device))
        else:
            by_count: dict[float, list[int]] = {}
            for position in positions:
                cell = self._count_cells[position]
                cell.value = count = cell.value + 1
                by_count.setdefault(count, []).append(position)
            for count, members in by_count.items():
                yield members, count

    def _update_members(self, columns: Columns, count: Scalar, context: Context) -> None:
        direct = self._works_in_place(context)
        for positions, block in blocks(columns, self._block_limit(context)):
            own = count[positions[0] : positions[-1] + 1] if isinstance(count, Tensor) else count
            if direct:
                self._update_in_place(block, own, context)
            else:
                self._update_through_copies(block, own, context)
            write_grads(block[1], context.controls)

    def _block_limit(self, context: Context) -> int:
        return self._limit

    def _works_in_place(self, context: Context) -> bool:
        return self._dtypes == {self._arithmetic} and context.skip is None and not self._writes_updates

    def _update_in_place(self, block: Columns, count: Scalar, context: Context) -> None:
        weights, grads, *states = block
        self._apply(weights, self._conditioned(grads, context), states, count, context.hyper)

    def _update_through_copies(self, block: Columns, count: Scalar, context: Context) -> None:
        """Widen, compute, and round once on the way back. A skipped step stores the old values."""
        skip, slots = context.skip, len(self._rule.slots)
        params, grads, *rest = block
        old_param, *old_states = map(pack, (params, *rest[:slots]))

        def working(packed: Tensor) -> Tensor:
            return packed.to(self._arithmetic, copy=skip is not None)

        def as_list(packed: Tensor) -> list[Tensor]:
            return unpack(packed, params) if isinstance(count, Tensor) else [packed]

        def store(new: Tensor, old: Tensor, tensors: list[Tensor]) -> None:
            if skip is not None:
                new = torch.where(skip, old, new.to(old.dtype))
            if new is not tensors[0]:
                scatter(new, tensors)

        old_master = pack(rest[-1]) if self._master else old_param
        weight = self._master.decode(old_param, old_master) if self._master else working(old_param)
        states = list(map(working, old_states))
        conditioned = self._conditioned(as_list(pack(grads).to(self._arithmetic)), context)
        state_lists = list(map(as_list, states))
        if self._writes_updates:
            shrink = _shrink(context.hyper)
            update = torch.zeros_like(weight) if is_zero(shrink) else weight * -shrink
            penalised = _penalised(conditioned, as_list(weight), context.hyper)
            self._rule.apply(as_list(update), penalised, state_lists, context.hyper, count)
            scatter(update if skip is None else update.masked_fill_(skip, 0), rest[-1])
        else:
            self._apply(as_list(weight), conditioned, state_lists, count, context.hyper)
            if self._master:
                weight, stored = self._master.encode(weight)
                store(stored, old_master, rest[-1])
            store(weight, old_param, params)
        for state, old_state, tensors in zip(states, old_states, rest):
            store(state, old_state, tensors)

    def _conditioned(self, grads: list[Tensor], context: Context) -> list[Tensor]:
        """The gradients unscaled and clipped. The given ones are left as they are."""
        factor = context.grad_factor
        if factor is not None and (isinstance(factor, Tensor) or factor != 1):
            grads = ops.scaled(grads, factor)
        if self._max_grad_value is not None:
            limit = min(self._max_grad_value, torch.finfo(self._arithmetic).max)
            grads = list(torch._foreach_clamp_min(grads, -limit))
            torch._foreach_clamp_max_(grads, limit)
        return grads

    def _apply(
        self, weights: list[Tensor], grads: list[Tensor], states: Columns, count: Scalar, hyper: Hyper
    ) -> None:
        grads = _penalised(grads, weights, hyper)
        shrink = _shrink(hyper)
        if not is_zero(shrink):
            ops.scale_(weights, 1 - shrink)
        self._rule.apply(weights, grads, states, hyper, count)


class AtenRunner(ForeachRunner):
    """`fused=True` on a CPU. ATen's ops check nothing, so only regular entries may come here."""

    def _works_in_place(self, context: Context) -> bool:
        if self._conditions(context):
            return super()._works_in_place(context)
        return len(self._dtypes) == 1 and not self._master and all(map(self._rule.aten_handles, self._dtypes))

    def _block_limit(self, context: Context) -> int:
        makes_temporaries = self._conditions(context) or not self._works_in_place(context)
        return self._limit if makes_temporaries or context.controls.grad_write != "keep" else sys.maxsize

    def _conditions(self, context: Context) -> bool:
        return context.grad_factor not in (None, 1.0) or self._max_grad_value is not None

    def _apply(
        self, weights: list[Tensor], grads: list[Tensor], states: Columns, count: Scalar, hyper: Hyper
    ) -> None:
        self._rule.apply_aten(weights, grads, states, hyper, float(count))


def write_grads(grads: list[Tensor], controls: Controls, mixed: bool = False) -> None:
    """Zero or unscale the gradients. `mixed` ones may be of any kind, on any device, and overlap."""
    if controls.grad_write == "zero":
        for same_kind in [[grad] for grad in grads] if mixed else [grads]:
            torch._foreach_zero_(same_kind)
    elif controls.grad_write == "unscale" and controls.unscale is not None:
        factor = controls.unscale if controls.skip is None else controls.unscale.masked_fill(controls.skip, 1)
        # Widened first: the factor may be too small for fp16.
        unscaled = [
            grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor.to(grad.device) for grad in grads
        ]
        for grad, values in zip(grads, unscaled):
            grad.copy_(values)


def _present(operands: Operands) -> list[Tensor]:
    return operands.grads if operands.complete else [grad for grad in operands.grads if grad is not None]


def _shrink(hyper: Hyper) -> Scalar:
    """The share of each weight that decoupled decay takes away."""
    return hyper.lr * hyper.weight_decay if hyper.decoupled and not is_zero(hyper.weight_decay) else 0.0


def _penalised(grads: list[Tensor], weights: list[Tensor], hyper: Hyper) -> list[Tensor]:
    """The direction to descend, with the L2 penalty."""
    if hyper.maximize:
        grads = list(torch._foreach_neg(grads))
    if hyper.decoupled or is_zero(hyper.weight_decay):
        return grads
    return ops.plus_scaled(grads, weights, hyper.weight_decay)
