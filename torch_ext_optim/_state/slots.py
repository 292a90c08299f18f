"""Which tensors are stored for a parameter. Creating, checking, loading and stepping all read this list."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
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

PACKED = PACKED_MOMENTS.slot.key
MASTER_SLOTS = {dtype: master.slot for dtype, master in MASTERS.items() if master.slot}
# Every slot that `torch.optim` does not have.
ADDED_KEYS = (*(slot.key for slot in MASTER_SLOTS.values()), PACKED, AVERAGE)


@dataclass(frozen=True, eq=False)
class Storage:
    """The formats and slots of a parameter. All parameters of one rule, dtype and `Formats` share it."""

    rule: Rule
    weight_format: Format
    state_format: Format
    state_slots: tuple[Slot, ...]
    output_slots: tuple[Slot, ...]  # The average, or a functional call's updates. The rule reads neither.
    rounds_by_default: bool = False  # It is stochastic, though no option asks for that.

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
    def hides_count(self) -> bool:
        """Whether a checkpoint's state leaves the count out, so that it has just the keys of torch's."""
        return self.rounds_by_default and self.saves_count and not self.rule.counts_steps

    @functools.cached_property
    def is_plain(self) -> bool:
        return self.weight_format is PLAIN and self.state_format is PLAIN


def storage_of(
    rule: Rule, dtype: torch.dtype, formats: Formats, state: Mapping[str, Any], writes_updates: bool
) -> Storage:
    """`storage_for` a parameter that may have state already, whose dtype counts where no option decides."""
    storage = storage_for(rule, dtype, formats, writes_updates)
    if not state or formats.master_weights or formats.stochastic_rounding is not None or formats.state_bits:
        return storage
    held = {getattr(state.get(key), "dtype", None) for key in rule.states} - {None}
    # A second moment underflows in fp16, and stalls in bf16 unless it is rounded stochastically.
    has_second_moment = "exp_avg_sq" in rule.states
    if storage.rounds_by_default:  # State of a wider dtype stays, since the user may have made it so.
        replaced = {torch.bfloat16, torch.float16} if has_second_moment else {torch.bfloat16}
        return storage if held <= replaced else _with_state_as_it_is(storage)
    if has_second_moment and held == {torch.bfloat16}:  # As when a model has been cast up.
        return _with_stochastic_state(storage)
    return storage


@functools.lru_cache(maxsize=1024)
def _with_stochastic_state(storage: Storage) -> Storage:
    slots = tuple(Slot(key, torch.bfloat16) for key in storage.rule.states)
    return replace(storage, state_format=STOCHASTIC, state_slots=slots, rounds_by_default=True)


@functools.lru_cache(maxsize=1024)
def _with_state_as_it_is(storage: Storage) -> Storage:
    slots = tuple(Slot(key, None) for key in storage.rule.states)
    return replace(storage, state_format=PLAIN, state_slots=slots)


@functools.lru_cache(maxsize=1024)
def storage_for(rule: Rule, dtype: torch.dtype, formats: Formats, writes_updates: bool = False) -> Storage:
    """Raises `TensorMismatch` if the options mean nothing for this rule or dtype."""
    weight_format = PLAIN
    if formats.master_weights:
        weight_format = MASTERS.get(dtype, PLAIN)
    elif formats.stochastic_rounding is not False:
        weight_format = STOCHASTIC_WEIGHTS.get(dtype.to_real(), PLAIN)
    state_format, state_slots = _state_storage(rule, dtype, formats, weight_format)
    is_asked_for = formats.stochastic_rounding or (formats.state_bits and state_format.stochastic)
    rounds_by_default = weight_format.stochastic and not is_asked_for

    outputs = []
    if writes_updates:  # The weights are then only read.
        weight_format, outputs = PLAIN, [Slot(UPDATE, None)]
    if formats.keeps_average:
        outputs.append(Slot(AVERAGE, at_least_fp32(dtype)))
    return Storage(rule, weight_format, state_format, state_slots, tuple(outputs), rounds_by_default)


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
                "use_muon=False, as through adamw={'state_bits': 8}. Here, use state_bits=16"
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
