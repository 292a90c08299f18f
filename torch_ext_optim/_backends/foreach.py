"""The update as `torch._foreach_*` ops, a block at a time.

On a CPU a block fits in cache, so the several ops cost one trip through memory. Elsewhere a block
only bounds the temporaries.
"""

import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._batch import Operands, picker
from .._entry import Entry
from .._inputs import Controls, GradWrite
from .._interception import ops_are_intercepted
from .._layout import addresses, arithmetic_dtype, is_addressable, widest_dtype, without_repeats
from .._options import Options
from .._rules import ops
from .._rules.base import Hyper, Packed, Scalar, is_zero
from .base import Runner, refuse_freed
from .blocks import Block, Columns, Form, blocks, form_of
from .scratch import CPU_BLOCK, Pool, Scratch, keep_temporaries_mapped

DEVICE_BLOCK = 1 << 25
_NOT_FIRST = 2.0  # The count for a rule that keeps none.
_GRADS = 1  # Their column.
_SPARE, _OLD = -1, -2  # Scratch columns that are no operand's.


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
        self._device = first.param.device
        self._arithmetic = arithmetic_dtype(first.param.dtype)
        largest = torch.finfo(self._arithmetic).max
        self._max_grad_value = options.max_grad_value and min(options.max_grad_value, largest)
        self._dtypes = {first.param.dtype, first.grad_dtype, *(slot.dtype for slot in first.slots.values())}
        self._on_device = first.counts_on_device or (
            first.count is not None and not is_addressable(first.count)
        )
        self._limit: int | None = CPU_BLOCK if first.param.is_cpu else DEVICE_BLOCK
        if not first.addressable:  # A subclass may not support slicing.
            self._limit = None
        self._forms = [form_of(entry.param) for entry in entries]
        self._cpu_pool = Pool(len(entries)) if first.param.is_cpu and first.addressable else None
        self._pool: Pool | None = None  # That one, if this step may use it.
        self._uses_spare = self._rule.uses_spare
        self._checks_grads = first.addressable and first.path != "sparse"
        # Tensor ops would take over a microsecond for each count. `Batch` vouches for the addresses.
        self._count_cells = [
            ctypes.c_float.from_address(entry.count.data_ptr())
            for entry in entries
            if entry.count is not None and not self._on_device
        ]

    def stage(self, operands: Operands, hypers: list[Hyper], grad_write: GradWrite) -> None:
        self._pool = None if self._cpu_pool is None or ops_are_intercepted() else self._cpu_pool
        if self._pool:
            keep_temporaries_mapped()
        if self._checks_grads:
            grads = operands.present_grads()
            refuse_freed(grads, addresses(grads))

    def sum_squares(self, operands: Operands) -> Tensor:
        forms = [form for form, grad in zip(self._forms, operands.grads) if grad is not None]
        return self._sum_squares(operands.present_grads(), forms)

    def _sum_squares(self, grads: list[Tensor], forms: list[Form]) -> Tensor:
        widest = widest_dtype(self._device)
        if not grads:
            return torch.zeros((), dtype=widest, device=self._device)
        if self._device.type == "cuda":  # Its norm kernel widens as it reads.
            return torch.stack(torch._foreach_norm(grads, 2, widest)).square().sum()

        def summed_as(dtype: torch.dtype) -> Tensor:
            sums = []
            for block in blocks([grads], forms, self._limit):
                values = Scratch(block, self._pool).load(_GRADS, block.columns[0], dtype).whole.reshape(-1)
                sums.append(torch.dot(values, values))
            return torch.stack(sums).sum(dtype=widest)

        if self._device.type != "cpu":
            return summed_as(widest)
        total = summed_as(arithmetic_dtype(grads[0].dtype))
        # Finite gradients can overflow fp32 when squared, and must not pass for infinite ones.
        return summed_as(widest) if total.isinf() else total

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
            write_grads(operands.present_grads(), controls)
            if self._writes_updates:
                torch._foreach_zero_(columns[-1])
            return
        for members, count in self._advance_counts(positions, operands.counts, context.skip):
            pick = picker(members)
            self._update_members(list(map(pick, columns)), pick(self._forms), count, context)

    def _context(self, hyper: Hyper, controls: Controls) -> Context:
        def here(value: Scalar) -> Scalar:
            if not isinstance(value, Tensor):
                return value
            if self._device.type == "cpu" or value.is_cpu:
                return value.item()
            return value.to(self._device, widest_dtype(self._device)).reshape(())

        if set(map(type, hyper.flat())) != {float}:
            lr, weight_decay, first, second, third, fourth = map(
                here, (hyper.lr, hyper.weight_decay, *hyper.own)
            )
            hyper = hyper._replace(lr=lr, weight_decay=weight_decay, own=(first, second, third, fourth))
        factor: Scalar | None = None
        for control in (controls.unscale, controls.clip):
            if control is not None:
                factor = here(control) if factor is None else factor * here(control)
        if not isinstance(factor, Tensor) and factor == 1:
            factor = None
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
            yield positions, torch._utils._flatten_dense_tensors(counts).to(widest_dtype(self._device))
        else:
            cells = picker(positions)(self._count_cells)
            advanced = [cell.value + 1 for cell in cells]
            for cell, count in zip(cells, advanced):
                cell.value = count
            if len(set(advanced)) == 1:
                yield positions, advanced[0]
                return
            by_count: dict[float, list[int]] = {}
            for position, count in zip(positions, advanced):
                by_count.setdefault(count, []).append(position)
            for count, members in by_count.items():
                yield members, count

    def _update_members(self, columns: Columns, forms: list[Form], count: Scalar, context: Context) -> None:
        update = self._update_in_place if self._works_in_place(context) else self._update_through_copies
        for block in blocks(columns, forms, self._block_limit(context)):
            update(block, count[block.rows] if isinstance(count, Tensor) else count, context)
            write_grads(block.columns[_GRADS], context.controls)

    def _block_limit(self, context: Context) -> int | None:
        needs_scratch = self._uses_spare or self._conditions(context) or not self._works_in_place(context)
        if self._cpu_pool and self._limit and not needs_scratch:
            return 2 * self._limit  # Twice as much then fits in the cache.
        return self._limit

    def _works_in_place(self, context: Context) -> bool:
        return self._dtypes == {self._arithmetic} and context.skip is None and not self._writes_updates

    def _conditions(self, context: Context) -> bool:
        return context.grad_factor is not None or self._max_grad_value is not None

    def _update_in_place(self, block: Block, count: Scalar, context: Context) -> None:
        weights, grads, *states = block.columns
        if self._conditions(context) and self._pool and len(grads) > ops.FEW:
            packed = Scratch(block, self._pool).load(_GRADS, grads, self._arithmetic)
            self._condition_(packed.whole, context)
            grads = packed.views
        else:
            grads = self._conditioned(grads, context)
        spare = None
        if self._uses_spare and self._pool:
            spare = Scratch(block, self._pool).reserve(_SPARE, self._arithmetic)
        self._apply(weights, grads, states, count, context.hyper, spare)

    def _update_through_copies(self, block: Block, count: Scalar, context: Context) -> None:
        """Widen, compute, and round once on the way back. A skipped step stores the old values."""
        skip, hyper, columns, last = context.skip, context.hyper, block.columns, len(block.columns) - 1
        scratch = Scratch(block, self._pool)

        def load(column: int, dtype: torch.dtype = self._arithmetic) -> Packed:
            return scratch.load(column, columns[column], dtype, copy=skip is not None)

        def store(column: int, packed: Packed, new: Tensor) -> None:
            tensors = columns[column]
            if skip is not None:
                packed = scratch.load(_OLD, tensors, tensors[0].dtype)
                new = torch.where(skip, packed.whole, new.to(packed.whole.dtype))
            if new is not packed.whole:
                packed.whole.copy_(new)
            if packed.whole is not tensors[0]:
                torch._foreach_copy_(tensors, packed.views)

        def as_list(whole: Tensor) -> list[Tensor]:
            return scratch.split(whole) if isinstance(count, Tensor) else [whole]

        grads = self._conditioned(
            as_list(scratch.load(_GRADS, columns[_GRADS], self._arithmetic).whole), context
        )
        states = {column: load(column) for column in range(2, 2 + len(self._rule.slots))}
        state_lists = [as_list(state.whole) for state in states.values()]
        spare = None
        if self._uses_spare and self._pool:
            room = scratch.reserve(_SPARE, self._arithmetic).whole
            spare = Packed(room, as_list(room))
        if self._master:
            param, stored = load(0, columns[0][0].dtype), load(last, self._master.dtype)
            weight = self._master.decode(param.whole, stored.whole)
            self._apply(as_list(weight), grads, state_lists, count, hyper, spare)
            rounded, rest = self._master.encode(weight)
            store(0, param, rounded)
            store(last, stored, rest)
        elif self._writes_updates:
            weight, shrink = load(0).whole, _shrink(hyper)
            update = torch.zeros_like(weight) if is_zero(shrink) else weight * -shrink
            grads = _penalised(grads, as_list(weight), hyper)
            self._rule.apply(as_list(update), grads, state_lists, hyper, count, spare)
            if skip is not None:
                update.masked_fill_(skip, 0)
            torch._foreach_copy_(columns[last], scratch.split(update))
        else:
            param = load(0)
            self._apply(as_list(param.whole), grads, state_lists, count, hyper, spare)
            store(0, param, param.whole)
        for column, state in states.items():
            store(column, state, state.whole)

    def _conditioned(self, grads: list[Tensor], context: Context) -> list[Tensor]:
        """The gradients unscaled and clipped. The given ones are left as they are."""
        if context.grad_factor is not None:
            grads = ops.scaled(grads, context.grad_factor)
        if self._max_grad_value is not None:
            grads = list(torch._foreach_clamp_min(grads, -self._max_grad_value))
            torch._foreach_clamp_max_(grads, self._max_grad_value)
        return grads

    def _condition_(self, grad: Tensor, context: Context) -> None:
        if context.grad_factor is not None:
            grad.mul_(context.grad_factor)
        if self._max_grad_value is not None:
            grad.clamp_(-self._max_grad_value, self._max_grad_value)

    def _apply(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: Columns,
        count: Scalar,
        hyper: Hyper,
        spare: Packed | None,
    ) -> None:
        grads = _penalised(grads, weights, hyper)
        shrink = _shrink(hyper)
        if not is_zero(shrink):
            ops.scale_(weights, 1 - shrink)
        self._rule.apply(weights, grads, states, hyper, count, spare)


def write_grads(grads: list[Tensor], controls: Controls, mixed: bool = False) -> None:
    """Zero or unscale the gradients. `mixed` ones may be of any kind, on any device, and overlap."""
    if controls.grad_write == "zero":
        for same_kind in [[grad] for grad in grads] if mixed else [grads]:
            torch._foreach_zero_(same_kind)
    elif controls.grad_write == "unscale" and controls.unscale is not None:
        factor = controls.unscale if controls.skip is None else controls.unscale.masked_fill(controls.skip, 1)
        grads = list(map(without_repeats, grads))
        # Widened first: the factor may be too small for fp16.
        unscaled = [
            grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor.to(grad.device) for grad in grads
        ]
        for grad, values in zip(grads, unscaled):
            grad.copy_(values)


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
