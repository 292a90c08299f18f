"""The fused updates on explicit lists of tensors, with no optimizer object.

The lists run in parallel and are updated in place. With `updates`, the change that each weight would
get, weight decay included, is written there, and the parameters are left alone. Each function returns
the global gradient norm if `max_grad_norm` or `skip_nonfinite` is set, and otherwise None.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._backends import graph_capture
from ._options import Backend, Options, read_options
from ._rules import adam as adam_rules
from ._rules import sgd as sgd_rules
from ._rules.base import Hyper, Rule
from ._state.slots import COUNT, UPDATE, State
from ._step import kept
from ._step.request import GroupSetup, GroupSnapshot, Request
from ._torch_private import disable_dynamo

__all__ = ["adam", "adamw", "sgd"]

_HYPERPARAMETERS = ("lr", "eps", "weight_decay", "momentum", "dampening", "betas")


def adam(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-3,
    betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
    max_exp_avg_sqs: Sequence[Tensor] | None = None,
    maximize: bool = False,
    eps_hat: bool = False,
    updates: Sequence[Tensor] | None = None,
    backend: Backend = "auto",
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    skip_nonfinite: bool = False,
    zero_grads: bool = False,
    stochastic_rounding: bool | None = None,
) -> Tensor | None:
    """Take one Adam step on these tensors, in place, as `torch_ext_optim.Adam` would.

    With g = grad + weight_decay * w, step number t does this::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        exp_avgs, exp_avg_sqs: m and v for each parameter, which start at zero. For fp16 weights they must be
            bf16 or fp32.
        steps: a 0-dim fp32 count for each parameter, on that parameter's device, which starts at zero.
        max_exp_avg_sqs: giving these makes the step AMSGrad.
        updates: if given, each weight's change is written here, and the weights are left alone.

    The other arguments mean what they do for `torch_ext_optim.Adam`.

    Returns:
        The global gradient norm with `max_grad_norm` or `skip_nonfinite`, and otherwise None.

    Example:
        >>> params, grads = [torch.tensor([1.0, 2.0])], [torch.tensor([0.5, -0.5])]
        >>> functional.adam(params, grads, [torch.zeros(2)], [torch.zeros(2)], [torch.zeros(())], lr=0.1)
        >>> params
        [tensor([0.9000, 2.1000])]
    """
    group = {**locals(), "amsgrad": max_exp_avg_sqs is not None}  # The arguments have a param group's keys.
    _check_steps(params, steps)
    moments = dict(zip(adam_rules.STATE_KEYS, (exp_avgs, exp_avg_sqs, max_exp_avg_sqs)))
    return _step(group, {COUNT: steps, **moments}, *adam_rules.read_group(group, eps_hat))


def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    weight_decay: float = 1e-2,
    **options: Any,
) -> Tensor | None:
    """Take one AdamW step: w = w * (1 - lr * weight_decay), and then an `adam` step with no decay.

    It takes `adam`'s arguments, except `decoupled_weight_decay`, and returns what `adam` does.

    Example:
        >>> params, grads = [torch.tensor([1.0, 2.0])], [torch.tensor([0.5, -0.5])]
        >>> functional.adamw(params, grads, [torch.zeros(2)], [torch.zeros(2)], [torch.zeros(())], lr=0.1)
        >>> params
        [tensor([0.8990, 2.0980])]
    """
    lists = params, grads, exp_avgs, exp_avg_sqs, steps
    return adam(*lists, weight_decay=weight_decay, decoupled_weight_decay=True, **options)


def sgd(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffers: list[Tensor | None] | list[Tensor] | None = None,
    *,
    lr: float | Tensor = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float | Tensor = 0,
    nesterov: bool = False,
    maximize: bool = False,
    lr_in_momentum: bool = False,
    steps: Sequence[Tensor] | None = None,
    updates: Sequence[Tensor] | None = None,
    backend: Backend = "auto",
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    skip_nonfinite: bool = False,
    zero_grads: bool = False,
    stochastic_rounding: bool | None = None,
) -> Tensor | None:
    """Take one SGD step on these tensors, in place, as `torch_ext_optim.SGD` would.

    With g = grad + weight_decay * w, a step does this::

        buffer = momentum * buffer + (1 - dampening) * g    # On a first step, buffer = g.
        w = w - lr * buffer                                 # With nesterov, lr * (g + momentum * buffer).

    Args:
        momentum_buffers: a list, needed only with momentum. A None marks a first step, and is replaced by
            the new buffer. With dampening, a skipped step leaves the None in place.
        steps: counts like `adam`'s, which vary the rounding noise of 16-bit weights. Without them, the
            function keeps a count for as long as a weight lives. Pass and save them for an exact resume.
        updates: if given, each weight's change is written here, and the weights are left alone.

    The other arguments mean what they do for `torch_ext_optim.SGD`.

    Returns:
        The global gradient norm with `max_grad_norm` or `skip_nonfinite`, and otherwise None.

    Example:
        >>> params, buffers = [torch.tensor([1.0, 2.0])], [None]
        >>> functional.sgd(params, [torch.tensor([0.5, -0.5])], buffers, lr=0.1, momentum=0.9)
        >>> params
        [tensor([0.9500, 2.0500])]
    """
    group = dict(locals())  # The arguments have a param group's keys.
    rule, hyper = sgd_rules.read_group(group, lr_in_momentum)
    if nesterov and (not rule.states or rule.first_step_differs):
        raise ValueError("Nesterov momentum requires a momentum and zero dampening")
    if rule.states and not isinstance(momentum_buffers, list):
        raise TypeError("With momentum, momentum_buffers must be a list, holding None for a first step")
    _check_steps(params, steps or ())
    return _step(group, {COUNT: steps, **dict.fromkeys(rule.states, momentum_buffers)}, rule, hyper)


def _check_steps(params: Sequence[Tensor], steps: Sequence[Tensor]) -> None:
    for index, (param, step) in enumerate(zip(params, steps)):
        if not isinstance(step, Tensor) or step.dtype is not torch.float32 or step.device != param.device:
            raise ValueError(
                f"steps[{index}] must be a float32 tensor on its parameter's device, {param.device}"
            )


def _queue_behind_last_call(last_streams: dict[torch.device, Any], params: list[Tensor]) -> None:
    """Calls that share a driver share its tables, even if the user has no reason to order their streams."""
    for device in {param.device for param in params if param.is_cuda}:
        stream = torch.cuda.current_stream(device)
        if last_streams.get(device, stream) != stream:
            stream.wait_stream(last_streams[device])
        last_streams[device] = stream


@disable_dynamo
def _step(
    arguments: Mapping[str, Any], state_lists: dict[str, Any], rule: Rule, hyper: Hyper
) -> Tensor | None:
    """`arguments` are those of a public function, and `state_lists` has a list or None for each state key."""
    params, grads = arguments["params"], arguments["grads"]
    given = read_options(arguments)
    if given["stochastic_rounding"]:  # The state is the caller's, so True adds nothing to the default.
        given["stochastic_rounding"] = None
    options = Options(**given)
    state_lists[UPDATE] = arguments["updates"]
    columns = {key: column for key, column in state_lists.items() if column is not None}
    may_be_new = () if rule.counts_steps else rule.states
    _check_arguments({"params": params, "grads": grads, **columns}, arguments, may_be_new)
    if options.stochastic_rounding is None:
        _check_second_moments(params, columns)
    if options.zero_grads and UPDATE in columns:
        written = {update.data_ptr() for update in columns[UPDATE]} - {0}
        if any(not grad.is_sparse and grad.data_ptr() in written for grad in grads):
            raise ValueError("zero_grads=True would erase updates that are written over the gradients")
    if captured := graph_capture.capturing_device():
        graph_capture.refuse_host_tensors({name: arguments.get(name) for name in _HYPERPARAMETERS})
    states: list[Any] = [dict(zip(columns, row)) for row in zip(*columns.values())]
    states = states or [{} for _ in params]
    if COUNT not in columns and options.stochastic_rounding is None:
        kept.add_counts(params, states)

    def adopt(index: int, changes: State) -> None:
        for key, tensor in changes.items():
            if key in columns:
                columns[key][index] = tensor
            else:
                kept.keep_count(params[index], tensor)

    describe: Callable[[int], str] = "params[{}]".format
    setup = GroupSetup(rule, options.formats, sync_free=True, writes_updates=UPDATE in columns)
    groups, params = GroupSnapshot([setup], [len(params)], [hyper]), list(params)
    driver, last_streams = kept.driver_for(params, options, rule)
    with driver.lock:
        if torch.cuda.is_initialized() and not captured:  # A captured step has tables of its own.
            _queue_behind_last_call(last_streams, params)
        driver.step(Request(groups, params, range(len(params)), params, list(grads), states, describe, adopt))
        return driver.monitor.last_norm(params)


def _check_second_moments(params: Sequence[Tensor], columns: Mapping[str, Sequence[Tensor]]) -> None:
    """An optimizer would move fp16 moments to bf16. We cannot replace the caller's tensors."""
    for key in adam_rules.STATE_KEYS if "exp_avg_sq" in columns else ():
        for index, (param, moment) in enumerate(zip(params, columns.get(key, ()))):
            if moment.dtype is torch.float16 and param.itemsize == 2:
                raise ValueError(
                    f"{key}s[{index}] is fp16, in which Adam's moments underflow. Make them bf16 or fp32, or "
                    "pass stochastic_rounding=False for torch's results"
                )


def _check_arguments(
    lists: Mapping[str, Sequence[Any]], group: Mapping[str, Any], may_be_new: Sequence[str]
) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum"):
        value = group.get(name, 0)
        if not isinstance(value, Tensor) and not value >= 0:
            raise ValueError(f"Invalid {name} value: {value}")
    for name, tensors in lists.items():
        if isinstance(tensors, Tensor):
            raise TypeError(f"{name} must be a list of tensors, not one tensor")
        if len(tensors) != len(lists["params"]):
            raise ValueError(f"Got {len(tensors)} {name} tensors for {len(lists['params'])} parameters")
        for kind in set(map(type, tensors)):
            if not issubclass(kind, Tensor) and not (name in may_be_new and kind is type(None)):
                raise TypeError(f"{name} must hold tensors, not {kind.__name__}")
