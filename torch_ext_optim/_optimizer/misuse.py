"""Notice when the model, or a wrapper around the optimizer, keeps an option from doing its job."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._step.request import NO_SCALING, Scaling
from .._torch_private import is_sharded_by_fsdp1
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
    _warn_if_norm_is_partial(context)
    _warn_if_weight_format_is_unused(context)
    if in_process_group():
        _warn_if_fsdp1_cannot_save(context)


def _holds_part_of_the_model(context: Context) -> bool:
    """Whether other ranks hold other parameters, as plain tensors."""
    if not has_other_ranks():
        return False
    if (shard_group := context.options.shard_group) is not None:
        return dist.get_world_size(shard_group) > 1
    return any(map(is_sharded_by_fsdp1, all_params(context.optimizer)))


def _warn_if_norm_is_partial(context: Context) -> None:
    """These are no errors: the user may have removed param groups for good, and FSDP1 may be replicating."""
    core, options, visible = context.core, context.options, len(context.optimizer.param_groups)
    if not options.needs_norm:
        return
    names = " and ".join(name for name in NEED_ALL_GRADIENTS if getattr(options, name))
    if visible < core.groups_added:
        core.warn_once(
            f"{names} can see only {visible} of the optimizer's {core.groups_added} param groups. If a "
            "wrapper steps them one at a time, as DeepSpeed's ZeRO does, each is measured alone: use its "
            "own clipping and skipping."
        )
    if context.options.shard_group is None and _holds_part_of_the_model(context):
        core.warn_once(
            f"Under FSDP1, {names} can see only this rank's shards, so each rank decides alone. Pass "
            "shard_group, or use the model's own clip_grad_norm_."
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


def _warn_if_fsdp1_cannot_save(context: Context) -> None:
    """With `use_orig_params=True`, FSDP1 saves a unit's state through flat buffers of a single dtype."""
    if not any(map(is_sharded_by_fsdp1, all_params(context.optimizer))):
        return
    from torch.distributed.fsdp import FlatParameter  # Slow to import, unless FSDP1 is already in use.

    # The slots of each unit's first parameter. The parameters of a unit are views of one storage.
    first_slots: dict[int, dict[str, torch.dtype]] = {}
    for param, storage in context.params_with_storage():
        if not is_sharded_by_fsdp1(param) or isinstance(param, FlatParameter):
            continue
        if param.requires_grad and param.numel():
            slots = {slot.key: slot.dtype or param.dtype for slot in storage.slots}
            unit_slots = first_slots.setdefault(param.untyped_storage().data_ptr(), slots)
            if len(set(slots.values())) > 1 or slots != unit_slots:
                context.core.warn_once(
                    "FSDP1 with use_orig_params=True will be unable to save this optimizer's state: it "
                    "needs the same state tensors, all of one dtype, for every parameter of a unit. Use "
                    "FSDP2 or use_orig_params=False. Or choose formats whose state has one dtype, such as "
                    "master_weights=True with state_bits=16 for bf16, and use them in every param group."
                )
