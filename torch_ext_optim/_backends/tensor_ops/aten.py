"""ATen's single-pass ops. They check nothing on a CPU, so only regular operands may come here."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._rules.base import Hyper, Inputs, ListOps, Rule, Scalar, apply_rule
from ..._state.slots import AVERAGE, COUNT, GRAD, WEIGHT
from ..interface import BatchKind, Controls, Operands


@functools.cache
def is_right(rule: Rule, device: torch.device, dtype: torch.dtype, unscaling: bool = False) -> bool:
    """Whether the op exists here and agrees with the rule's formula.

    In some torch releases, 2.11 and 2.13 among them, SGD's op leaves most 16-bit elements of a CPU tensor as
    they were. CUDA's ops are taken on trust, since reading a trial's result would wait for the GPU.
    """
    if device.type == "cuda":
        return True

    decay = 0.5 if rule.states else 0.0

    def trial(dtype: torch.dtype) -> Inputs:
        grad = (torch.arange(1001, device=device) % 7 + 1).to(dtype)
        hyper = Hyper(1.0, 0.0, False, False, (decay, decay, 0.0, 0.0))
        return Inputs([8 * grad], [grad], [[4 * grad] for _ in rule.states], hyper, 2.0)

    try:
        atens, amp = trial(dtype), {}
        if unscaling:
            atens.grads[0] *= 2
            amp["grad_scale"], amp["found_inf"] = torch.tensor([2, 0], dtype=torch.float32, device=device)
        rule.apply_single_pass(atens, **amp)
    except RuntimeError:  # Such as NotImplementedError.
        return False
    truth = trial(torch.float32)
    apply_rule(rule, ListOps(), truth)
    pairs = zip([atens.weights, *atens.states], [truth.weights, *truth.states])
    return all(torch.allclose(got.float(), want, rtol=2**-7) for (got,), (want,) in pairs)


class SinglePass:
    """Calls ATen's op for the batches of one kind."""

    def __init__(self, kind: BatchKind) -> None:
        storage, self._device = kind.storage, kind.device
        self._rule = storage.rule
        self._dtype, *others = {dtype for name, dtype in kind.dtypes if name != COUNT}
        self._averages = AVERAGE in dict(kind.dtypes)
        is_uniform = storage.is_plain and not others
        self._takes_stored_tensors = is_uniform and is_right(self._rule, self._device, self._dtype)

    def accepts(self, hyper: Hyper) -> bool:
        """Of the hyperparameters, the op takes only `lr` as a tensor."""
        return all(isinstance(value, float) for value in (hyper.weight_decay, *hyper.own))

    def needs_no_blocks(self, hypers: Iterable[Hyper], controls: Controls) -> bool:
        """Whether the op can do all of this step by itself, on the tensors as they are stored."""
        if not self._takes_stored_tensors or controls.clip is not None or not all(map(self.accepts, hypers)):
            return False
        if controls.unscale is None and controls.skip is None:
            return True
        if self._averages:  # The average is a separate op, which would not skip with the step.
            return False
        # Given a scale, the op always writes the gradients back.
        writes_alike = controls.unscale is None or controls.grad_write == "unscale"
        return writes_alike and is_right(self._rule, self._device, self._dtype, True)

    def update(self, operands: Operands, hyper: Hyper, count: Scalar, controls: Controls) -> None:
        amp = {}
        if controls.unscale is not None:
            amp["grad_scale"] = controls.unscale.reciprocal().to(self._device, torch.float32)
        if controls.skip is not None:
            amp["found_inf"] = controls.skip.to(self._device, torch.float32)
        states = [operands[key] for key in self._rule.states]
        self.apply(Inputs(operands[WEIGHT], operands[GRAD], states, hyper, count), **amp)
        if self._averages:
            torch._foreach_lerp_(operands[AVERAGE], operands[WEIGHT], 1 - hyper.ema_decay)
        if controls.grad_write == "zero":
            torch._foreach_zero_(operands[GRAD])

    def apply(self, inputs: Inputs, **amp: Tensor) -> None:
        if isinstance(lr := inputs.hyper.lr, Tensor):
            inputs = inputs._replace(hyper=inputs.hyper._replace(lr=lr.float()))
        self._rule.apply_single_pass(inputs, **amp)
