"""The update as tensor ops, a block at a time.

On a CPU a block fits in cache, so the several ops cost one trip through memory. Elsewhere a block
only bounds the temporaries.
"""

from collections.abc import Iterable
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..._rules.base import Hyper, Inputs, ListOps, Scalar, Tensors, apply_rule
from ..._state.formats import PLAIN, halfway
from ..._state.noise import Draw, Noise, advance_counters_
from ..._state.slots import AVERAGE, COUNT, GRAD, UPDATE, WEIGHT
from ..._tensors.dtypes import widest_dtype
from ..._tensors.memory_layout import form_of
from ..._torch_private import flattened
from ...triton_kernels.layout import INDEX_STRIDE
from ..interface import BatchKind, Controls, MakeRunner, Operands, Roster, Runner, Squares
from . import sparse
from .aten import SinglePass
from .blocks import Block, blocks
from .cohorts import Cohort, Steps, cohorts
from .gradients import Conditioning, clamped_after_decay, write_grads
from .scratch import Buffers, Pool, Scratch, copy_all
from .squares import SquareSummer
from .working_copies import WorkingCopies

CPU_BLOCK = 1 << 19  # Elements.
DEVICE_BLOCK = 1 << 25


class ThisStep(NamedTuple):
    """What all blocks of one step share. Scalars are floats, or tensors on the batch's device."""

    hypers: dict[int, Hyper]  # By group.
    steps: Steps
    conditioning: Conditioning | None
    skip: Tensor | None  # Set only where the host does not know the answer.
    controls: Controls
    noise: Noise | None
    lone_pool: Pool | None  # Holds the working copies of the blocks that have only one tensor.


def runner_maker(kind: BatchKind) -> MakeRunner:
    return partial(TensorOpsRunner, kind, SinglePass(kind) if kind.path == "aten" else None, {})


class TensorOpsRunner(Runner):
    def __init__(self, kind: BatchKind, aten: SinglePass | None, buffers: Buffers, members: Roster) -> None:
        self._kind, self._aten, self._members = kind, aten, members
        self._storage = storage = kind.storage
        self._groups, dtypes = set(members.groups), dict(kind.dtypes)
        if COUNT in dtypes:  # On a CPU, adding a Python number would make it a tensor once for each count.
            self._one = torch.ones((), dtype=dtypes.pop(COUNT), device=kind.count_device)
        self._arithmetic = kind.arithmetic
        self._can_work_in_place = (
            set(dtypes.values()) == {self._arithmetic} and UPDATE not in dtypes and not kind.has_wrappers
        )
        self._on_cpu = kind.device.type == "cpu"
        self._limit: int | None = CPU_BLOCK if self._on_cpu else DEVICE_BLOCK
        if not kind.addressable:  # A subclass may not support slicing.
            self._limit = None
        elif storage.stochastic and self._limit:  # The noise takes several more temporaries.
            self._limit //= 4
        elif aten and self._can_work_in_place and self._on_cpu:  # ATen's op needs at most one temporary.
            self._limit = 2 * CPU_BLOCK
        self._size = sum(form.size for form in members.forms)
        uses_pool = self._on_cpu and kind.addressable and not kind.intercepted and kind.path != "sparse"
        self._pool = Pool(buffers, {}) if uses_pool else None

    def sum_squares(self, operands: Operands) -> Squares:
        if self._kind.path != "sparse":
            return self._dense_summer.sum(operands[GRAD])
        values = [grad.values() for grad in operands[GRAD]]  # Their sizes change from step to step.
        return SquareSummer(list(map(form_of, values)), self._kind, self._limit, self._pool).sum(values)

    @cached_property
    def _dense_summer(self) -> SquareSummer:
        return SquareSummer(self._members.forms, self._kind, self._limit, self._pool)

    def update(self, operands: Operands, hypers: list[Hyper], controls: Controls) -> None:
        if controls.skip is not None and self._kind.host_reads_counts:
            if controls.skip.item():
                write_grads(operands[GRAD], controls)
                for update in operands.get(UPDATE, ()):
                    update.zero_()
                return
            controls = controls._replace(skip=None)
        operands = dict(operands)
        this_step = self._begin(hypers, controls, operands.pop(COUNT, None))
        aten = self._aten if controls.max_grad_value is None else None
        if aten and aten.needs_no_blocks(this_step.hypers.values(), this_step.controls):
            for pick, hyper, step in cohorts(self._members.groups, this_step.steps, this_step.hypers):
                own = {name: pick(tensors) for name, tensors in operands.items()}
                aten.update(own, hyper, step, this_step.controls)
            return
        in_place = self._can_work_in_place and this_step.skip is None
        update_block = self._update_in_place if in_place else self._update_through_copies
        for block in self._blocks(operands, this_step):
            groups, steps = self._members.groups[block.rows], this_step.steps[block.rows]
            update_block(block, cohorts(groups, steps, this_step.hypers), this_step)
            write_grads(block.operands[GRAD], this_step.controls)

    def _begin(self, hypers: list[Hyper], controls: Controls, counts: Tensors | None) -> ThisStep:
        """Advance the counts, and work out what all blocks share."""
        factor: Scalar | None = None
        for control in (controls.unscale, controls.clip):
            if control is not None:
                factor = self._usable(control) if factor is None else factor * self._usable(control)
        if isinstance(factor, float) and factor == 1:  # As when the norm is within its limit.
            factor, controls = None, controls._replace(clip=None)
        limit = controls.max_grad_value and min(controls.max_grad_value, torch.finfo(self._arithmetic).max)
        skip = None if controls.skip is None else controls.skip.to(self._kind.device)
        if counts and controls.advance_counts:
            torch._foreach_add_(counts, self._one if skip is None else (~skip).to(self._one), alpha=1)
        return ThisStep(
            {group: self._usable_hyper(hypers[group]) for group in self._groups},
            self._steps(counts) if counts else [0.0] * len(self._members.forms),
            None if factor is None and limit is None else Conditioning(factor, limit),
            skip,
            controls,
            Noise(self._kind.device) if self._storage.stochastic else None,
            Pool({}, {}) if self._pool else None,
        )

    def _steps(self, counts: Tensors) -> Steps:
        if self._kind.host_reads_counts:
            return list(map(Tensor.item, counts))
        return flattened(counts).to(self._kind.device, widest_dtype(self._kind.device))

    def _usable(self, value: Scalar) -> Scalar:
        """A float if reading the value costs no wait, and otherwise a 0-dim tensor on our device."""
        if not isinstance(value, Tensor):
            return value
        if (self._on_cpu or value.is_cpu) and not self._kind.intercepted:
            return float(value)
        return value.to(self._kind.device, widest_dtype(self._kind.device)).reshape(())

    def _usable_hyper(self, hyper: Hyper) -> Hyper:
        if type(hyper.lr) is type(hyper.weight_decay) is float and set(map(type, hyper.own)) <= {float}:
            return hyper
        lr, weight_decay, *own = map(self._usable, (hyper.lr, hyper.weight_decay, *hyper.own))
        return hyper._replace(lr=lr, weight_decay=weight_decay, own=tuple(own))

    def _blocks(self, operands: Operands, this_step: ThisStep) -> Iterable[Block]:
        if self._kind.path == "sparse":
            hypers = [this_step.hypers[group] for group in self._members.groups]
            return sparse.dense_blocks(operands, self._storage, hypers, self._limit)
        if self._limit is None or self._size <= self._limit:
            return [Block(slice(None), operands, self._members.forms)]
        return blocks(operands, self._members.forms, self._limit)

    def _update_in_place(self, block: Block, block_cohorts: list[Cohort], this_step: ThisStep) -> None:
        """For tensors that are stored in the arithmetic's own dtype."""
        operands, pool = block.operands, self._pool
        grads = operands[GRAD]
        if this_step.conditioning and pool and len(grads) > 1:
            whole, grads = Scratch(grads, block.forms, pool).load(GRAD, grads, self._arithmetic)
            this_step.conditioning.apply_(whole)
        elif this_step.conditioning:
            grads = this_step.conditioning.applied(grads)
        for pick, hyper, step in block_cohorts:
            weights = pick(operands[WEIGHT])
            states = [pick(operands[key]) for key in self._storage.rule.states]
            ops = ListOps(Scratch(weights, pick(block.forms), pool).reserve if pool else None)
            self._apply(ops, Inputs(weights, pick(grads), states, hyper, step))
            if AVERAGE in operands:
                ops.lerp_(pick(operands[AVERAGE]), weights, 1 - hyper.ema_decay)

    def _update_through_copies(self, block: Block, block_cohorts: list[Cohort], this_step: ThisStep) -> None:
        """Widen, compute, and round once on the way back."""
        storage, operands, ops = self._storage, block.operands, ListOps()
        room = Scratch(operands[WEIGHT], block.forms, self._pool, this_step.lone_pool)
        copies = WorkingCopies(operands, storage, room, self._arithmetic, this_step.skip)
        grad = room.load(GRAD, operands[GRAD], self._arithmetic, copy=bool(this_step.conditioning)).whole
        draw = (
            self._draws(this_step.noise, block, this_step.steps, room, grad) if this_step.noise else halfway
        )
        if this_step.conditioning:
            this_step.conditioning.apply_(grad)
        weight_keys = [WEIGHT, *(slot.key for slot in storage.weight_slots)]
        state_keys = [slot.key for slot in storage.state_slots]
        (weight,) = copies.load(storage.weight_format, weight_keys)
        states = copies.load(storage.state_format, state_keys)
        outputs = copies.load(PLAIN, [AVERAGE]) if AVERAGE in operands else []
        if UPDATE in operands:  # A functional call wants the weights' changes, and keeps no average.
            outputs = [torch.zeros_like(weight)]

        # Mostly a packed tensor can stand for its whole list. Not so if the parameters differ in a scalar,
        # or for ATen's op, which rounds a tensor's last few elements differently from the others.
        is_uniform = len(block_cohorts) == 1 and not isinstance(this_step.steps, Tensor) and not self._aten
        lists = [[whole] if is_uniform else room.split(whole) for whole in (weight, grad, *states, *outputs)]
        for pick, hyper, step in block_cohorts:
            weights, grads, *own_states = map(pick, lists)
            own_outputs = own_states.pop() if outputs else []
            inputs = Inputs(weights, grads, own_states, hyper, step)
            if greatest_grad := storage.state_format.greatest_grad:
                inputs = clamped_after_decay(inputs, greatest_grad)
            if UPDATE in operands:
                apply_rule(storage.rule, ops, inputs, updates=own_outputs)
            else:
                self._apply(ops, inputs)
            if AVERAGE in operands:
                ops.lerp_(own_outputs, weights, 1 - hyper.ema_decay)

        if UPDATE in operands:
            update = outputs[0] if this_step.skip is None else outputs[0].masked_fill_(this_step.skip, 0)
            copy_all(operands[UPDATE], room.split(update))
        else:
            copies.store(storage.weight_format, weight_keys, [weight], draw)
        if AVERAGE in operands:
            copies.store(PLAIN, [AVERAGE], outputs, draw)
        copies.store(storage.state_format, state_keys, states, lambda stream, bits: draw(1 + stream, bits))

    def _draws(self, noise: Noise, block: Block, steps: Steps, room: Scratch, grad: Tensor) -> Draw:
        """The block's noise. `grad` must be as it was stored, before any unscaling or clipping."""
        counters, grad_bits = room.reserve("counters", torch.int32), grad.float().view(torch.int32)
        firsts = self._members.first_elements[block.rows]
        if sparse.INDICES in block.operands:
            torch.add(grad_bits, block.operands[sparse.INDICES][0], alpha=INDEX_STRIDE, out=counters.whole)
        else:
            # Number the block's elements from 0, and then move each tensor's numbers to where they belong.
            *starts, size = accumulate((form.size for form in block.forms), initial=0)
            torch.add(grad_bits, room.as_whole(noise.index_terms(size)), out=counters.whole)
            firsts = [first + block.first_element - start for first, start in zip(firsts, starts)]
        advance_counters_(counters.views, firsts, steps[block.rows])
        return noise.draws(counters.whole, room.reserve("noise", torch.int32).whole)

    def _apply(self, ops: ListOps, inputs: Inputs) -> None:
        if self._aten and self._aten.accepts(inputs.hyper):
            self._aten.apply(inputs)
        else:
            apply_rule(self._storage.rule, ops, inputs)
