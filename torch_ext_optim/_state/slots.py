"""Which tensors are stored for a parameter. Creating, checking, loading and stepping all read this list."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from .._options import Formats
from .._rules.base import Rule, TensorMismatch
from .._tensors.dtypes import at_least_fp32
from .formats import MASTERS, PLAIN, STOCHASTIC, STOCHASTIC_WEIGHTS, Format, Slot
from .packed_moments import PACKED_MOMENTS

State = dict[str, Any]

COUNT = "step"
AVERAGE = "ema_weight"
UPDATE = "update"  # Only functional calls have this slot.
# Names for the operands that are not in the state.
WEIGHT, GRAD = "the parameter", "the gradient"

MASTER_SLOTS = {dtype: master.slot for dtype, master in MASTERS.items() if master.slot}
# Every slot that `torch.optim` does not have.
ADDED_KEYS = (*(slot.key for slot in MASTER_SLOTS.values()), PACKED_MOMENTS.slot.key, AVERAGE)


@dataclass(frozen=True, eq=False)
class Storage:
    """The formats and slots of a parameter. All parameters of one rule, dtype and `Formats` share it."""

    rule: Rule
    weight_format: Format
    state_format: Format
    state_slots: tuple[Slot, ...]
    output_slots: tuple[Slot, ...]  # The average, or a functional call's updates. The rule reads neither.

    @functools.cached_property
    def weight_slots(self) -> tuple[Slot, ...]:
        return (self.weight_format.slot,) if self.weight_format.slot else ()

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        return self.state_slots + self.weight_slots + self.output_slots

    @functools.cached_property
    def keeps_average(self) -> bool:
        return any(slot.key == AVERAGE for slot in self.output_slots)

    @functools.cached_property
    def stochastic(self) -> bool:
        return self.weight_format.stochastic or self.state_format.stochastic

    @functools.cached_property
    def saves_count(self) -> bool:
        """Whether there is a `state["step"]`. The noise needs a count even where the rule does not."""
        return self.rule.counts_steps or self.stochastic

    @functools.cached_property
    def is_plain(self) -> bool:
        return self.weight_format is PLAIN and self.state_format is PLAIN


@functools.lru_cache(maxsize=1024)
def storage_for(rule: Rule, dtype: torch.dtype, formats: Formats, writes_updates: bool = False) -> Storage:
    """Raises `TensorMismatch` if the options mean nothing for this rule or dtype."""
    weight_format = MASTERS.get(dtype, PLAIN) if formats.master_weights else PLAIN
    if formats.stochastic_rounding:
        weight_format = STOCHASTIC_WEIGHTS.get(dtype.to_real(), PLAIN)

    outputs = [Slot(UPDATE, None)] if writes_updates else []
    if formats.keeps_average:
        outputs.append(Slot(AVERAGE, at_least_fp32(dtype)))
    return Storage(rule, weight_format, *_state_storage(rule, dtype, formats, weight_format), tuple(outputs))


def _state_storage(
    rule: Rule, dtype: torch.dtype, formats: Formats, weight_format: Format
) -> tuple[Format, tuple[Slot, ...]]:
    bits = formats.state_bits
    if bits is None and weight_format is not PLAIN:
        # 16 bits mean bf16, in which an fp16 weight's moments do not underflow. There is no complex bf16.
        bits = 16 if weight_format.stochastic and not dtype.is_complex else 32
    if bits in (8, 16) and dtype.is_complex:
        raise TensorMismatch(f"state_bits={bits} has no complex format: use state_bits=32")
    if bits == 8:
        if rule.states != PACKED_MOMENTS.holds:
            raise TensorMismatch(
                "state_bits=8 is for Adam and AdamW without AMSGrad, and for Muon's groups with "
                "use_muon=False: use state_bits=16"
            )
        return PACKED_MOMENTS, (PACKED_MOMENTS.slot,)
    state_dtype = {
        # If a stochastic model is cast up, so must its state be: bf16 rounded to the nearest would stall.
        None: dtype if formats.stochastic_rounding else None,
        16: torch.bfloat16,
        32: torch.complex64 if dtype.is_complex else torch.float32,
    }[bits]
    slots = tuple(Slot(key, state_dtype) for key in rule.states)
    return STOCHASTIC if bits == 16 and slots else PLAIN, slots
