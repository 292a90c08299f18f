"""Notice when the model, or a wrapper around the optimizer, keeps an option from doing its job."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._state.slots import ADDED_KEYS
from .._step.request import NO_SCALING, Scaling
from .._torch_private import flat_sharding_library, is_sharded_by_fsdp1, is_whole_flat_parameter
from .context import Context
from .requests import all_params

# The options that can decide nothing until every gradient is known.
NEED_ALL_GRADIENTS = ("max_grad_norm", "skip_nonfinite")


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    return in_process_group() and dist.get_world_size() > 1


def read_scaling(context: Context) -> Scaling:
    """The loss scale and the overflow flag, which a GradScaler sets as attributes for one step."""
    scale = getattr(context.optimizer, "grad_scale", None)
    found_inf = getattr(context.optimizer, "found_inf", None)
    # ShardedGradScaler's ranks agree on an overflow only in `unscale_`, which leaves no scale to pass on.
    if scale is not None and found_inf is not None and _holds_part_of_the_model(context):
        raise RuntimeError(
            "With fused=True or zero_grads=True, a GradScaler or ShardedGradScaler would let each rank skip "
            "and rescale on its own. Use ShardedGradScaler, and call scaler.unscale_(optimizer) before "
            "scaler.step(optimizer)."
        )
    found_inf = found_inf if isinstance(found_inf, Tensor) else None  # With no gradients it is the integer 0.
    return NO_SCALING if scale is None and found_inf is None else Scaling(scale, found_inf)


def check_options_can_act(context: Context) -> None:
    """Call before the first step, and again when the param groups or their formats change.

    The constructor would be too early, because a model may be cast or sharded after its optimizer is built.
    """
    context.core.given.compare(context.optimizer.param_groups)
    is_muon = context.family == "Muon"  # Its step refuses flat shards, whatever the options.
    if context.options.needs_norm:
        _refuse_partial_norm(context, is_muon)
        _refuse_sum_over_fsdp1_copies(context)
    if in_process_group() and not is_muon:
        _refuse_what_fsdp1_cannot_save(context)
    _warn_if_weight_format_is_unused(context)


def _holds_part_of_the_model(context: Context) -> bool:
    """Whether other ranks hold other parameters, as plain tensors."""
    if not has_other_ranks():
        return False
    if (shard_group := context.options.shard_group) is not None:
        return dist.get_world_size(shard_group) > 1
    return any(map(is_sharded_by_fsdp1, all_params(context.optimizer)))


def _refuse_partial_norm(context: Context, is_muon: bool) -> None:
    """No collective can help to tell, since a rank may step alone."""
    given, params = context.core.given, all_params(context.optimizer)
    stated, has_shard_group = context.core.choices.stated, context.options.shard_group is not None
    deepspeed = "Under DeepSpeed, switch that off, and set gradient_clipping in its config"
    if (visible := len(context.optimizer.param_groups)) < given.group_count:
        part = f"{visible} of the optimizer's {given.group_count} param groups"
        remedy = f"{deepspeed}. To remove a group for good, use del optimizer.param_groups[index]"
    elif (given.was_flattened and not has_shard_group) or any(map(_is_deepspeed_part, params)):
        part, remedy = "a flat part of the parameters that the optimizer was given", deepspeed
    elif has_shard_group or not has_other_ranks():
        return
    elif given.under_zero:
        part = "this rank's parameters under ZeroRedundancyOptimizer"
        remedy = "Set optimizer.optim.shard_group = optimizer.process_group"
    elif not is_muon and _has_fsdp1_shards(params):
        part = "this rank's shards under FSDP1"
        remedy = (
            "Pass that to the optimizer with shard_group=model.process_group. If FSDP1 only replicates, pass "
            "shard_group=torch.distributed.new_subgroups(1)[0], a group of this rank alone"
        )
    elif context.core.had_shard_group and not any(map(stated.get, NEED_ALL_GRADIENTS)):
        part = "this rank's parameters, where the saved run had a shard_group"
        remedy = "Set optimizer.shard_group. If each rank now has the whole model, state the option itself"
    else:
        return
    settings = (
        f"{name}={getattr(context.options, name)}{'' if name in stated else ' (from the checkpoint)'}"
        for name in NEED_ALL_GRADIENTS
        if getattr(context.options, name)
    )
    raise RuntimeError(f"Cannot step: {' and '.join(settings)} would see only {part}. {remedy}.")


def _is_deepspeed_part(param: Tensor) -> bool:
    """ZeRO 3 shows one part after another, which no `shard_group` can put together."""
    return not is_sharded_by_fsdp1(param) and flat_sharding_library(param) is not None


def _fsdp1_unit(param: Tensor) -> int:
    """The parameters of an FSDP1 unit are views of one storage. Those with no element here belong to none."""
    return param.untyped_storage().data_ptr()


def _has_fsdp1_shards(params: list[Tensor]) -> bool:
    """FSDP1's shards are flat. So a unit in which some parameter has kept its shape is only replicated."""
    marked = list(filter(is_sharded_by_fsdp1, params))
    whole = {_fsdp1_unit(param) for param in marked if param.dim() != 1 or is_whole_flat_parameter(param)}
    return any(_fsdp1_unit(param) not in whole for param in marked)


def _refuse_sum_over_fsdp1_copies(context: Context) -> None:
    """With `ShardingStrategy.NO_SHARD`, `model.process_group` is no group of shards."""
    params, shard_group = all_params(context.optimizer), context.options.shard_group
    if (
        shard_group is None
        or not 1 < shard_group.size() == dist.get_world_size()
        or context.core.given.under_zero
    ):
        return
    if params and all(map(is_sharded_by_fsdp1, params)) and not _has_fsdp1_shards(params):
        raise RuntimeError(
            "Cannot step: FSDP1 only replicates this model, so shard_group would count each gradient once "
            "for each rank. Leave shard_group out."
        )


def _warn_if_weight_format_is_unused(context: Context) -> None:
    """The results are right, but the user expects a saving of memory."""
    groups = context.optimizer.param_groups
    for name in ("master_weights", "stochastic_rounding"):
        stated = context.core.choices.stated.get(name)
        params = (param for group in groups if group.get(name, stated) for param in group["params"])
        trained = {param.dtype for param in params if param.requires_grad or param.grad is not None}
        if trained and trained <= {torch.float32, torch.float64, torch.complex64, torch.complex128}:
            context.core.warn_once(
                f"{name}=True has no effect and saves no memory: it acts on bf16 and fp16 parameters, and "
                f"these are {' and '.join(sorted(map(str, trained)))}. Cast the model with model.bfloat16(), "
                "or load it with dtype=torch.bfloat16. Autocast does not narrow the weights. Under FSDP, a "
                "trainer's bf16=True even widens them to fp32, so leave that off."
            )


def _refuse_what_fsdp1_cannot_save(context: Context) -> None:
    """With `use_orig_params=True`, FSDP1 saves a unit's state through flat buffers of a single dtype."""
    if not any(map(is_sharded_by_fsdp1, all_params(context.optimizer))):
        return
    from torch.distributed.fsdp import FlatParameter  # Slow to import, unless FSDP1 is already in use.

    formats_by_unit: dict[int, set[object]] = {}
    for param, storage in context.params_with_storage():
        if not is_sharded_by_fsdp1(param) or isinstance(param, FlatParameter) or not param.requires_grad:
            continue
        slots = {slot.key: slot.dtype or param.dtype for slot in storage.slots}
        formats = {*slots.values(), *(slots.keys() & ADDED_KEYS)}  # torch's own keys may differ by group.
        if len(set(slots.values())) > 1:
            cause = "has " + ", ".join(f"{key} in {dtype}" for key, dtype in slots.items())
        elif slots and param.numel() and formats != formats_by_unit.setdefault(_fsdp1_unit(param), formats):
            cause = "differs among the param groups of one FSDP unit"
        else:
            continue
        raise RuntimeError(
            "Cannot step: FSDP1 with use_orig_params=True would be unable to save this optimizer's state, "
            f"which {cause}. Use FSDP2 or use_orig_params=False. Or give all groups the same formats, with "
            "state of one dtype: state_bits=16 beside bf16 masters, or state_bits=32 beside ema_decay."
        )
