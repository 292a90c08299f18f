"""Find the plan for a step: a recent plan if it still fits, and otherwise a new one."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from .._backends.interface import Operands
from .._options import Options
from .._rules.base import Hyper, Rule, TensorMismatch
from .._state.formats import MASTERS
from .._state.slots import State
from .._tensors.overlap import assign_waves
from .._tensors.rank_sum import rank_sum_for
from .batch import Batch
from .inspection import Growth, Inspector, Verdict
from .plan import Plan
from .request import Request
from .router import Router

_MOST_PLANS = 1024


class Work(NamedTuple):
    """A plan, with all that it needs for one step."""

    plan: Plan
    operands: dict[Batch, Operands]
    hypers: list[Hyper]  # For each group that the batches refer to.
    growing: dict[int, Growth]  # By row. The operands include this state, but the optimizer does not yet.
    # By row, the keys of new state whose first step differs from later ones: dampened momentum buffers.
    first_steps: dict[int, tuple[str, ...]]


def group_numbers(request: Request) -> list[int]:
    """The number of each row's param group."""
    sizes = request.groups.sizes
    if len(sizes) == 1:
        return [0] * len(request.positions)
    return list(map(partial(bisect_right, list(accumulate(sizes))), request.positions))


class Planner:
    def __init__(self, options: Options, router: Router, intercepted: bool = False) -> None:
        self._options, self._router, self._intercepted = options, router, intercepted
        self._rules: set[Rule] = set()  # Those of the last plan's param groups.
        self.inspector = Inspector(options, router, intercepted)
        # By the request's positions, the least recently used first.
        self._plans: dict[Sequence[int], Plan] = {}
        self._kept_rows = 0

    def reuse(self, request: Request) -> Work | None:
        """The last plan for these parameters, if it still fits.

        The plan leaves the cache, so if the step raises before `keep`, no half-updated plan is used again.
        """
        plan = self._plans.pop(request.positions, None)
        if plan is None:
            return None
        self._kept_rows -= len(request.positions)
        operands = plan.refresh(request)
        return None if operands is None else Work(plan, operands, request.groups.hypers, {}, {})

    def keep(self, request: Request, plan: Plan) -> None:
        """The cache has room for a whole step's plan, and for all the buckets of a `step_in_backward`."""
        self._plans[request.positions] = plan
        self._kept_rows += len(request.positions)
        while self._kept_rows > 2 * len(request.all_params) or len(self._plans) > _MOST_PLANS:
            oldest = next(iter(self._plans))
            del self._plans[oldest]
            self._kept_rows -= len(oldest)

    def build(self, request: Request) -> Work:
        """A new plan. It makes the state that parameters lack, but does not hand it to the optimizer."""
        groups, (setups, _, hypers) = group_numbers(request), request.groups
        self._forget_other_rules({setup.rule for setup in setups})
        verdicts, states, growing, first_steps = [], [], {}, {}
        grown: dict[int, State] = {}  # A parameter that is listed twice must get its state only once.
        for row, (param, grad, given) in enumerate(zip(request.params, request.grads, request.states)):
            setup, owner = setups[groups[row]], id(param if given is None else given)
            state = grown.get(owner) or given or {}
            try:
                verdict, growth = self.inspector.check(setup, param, grad, state)
            except TensorMismatch as mismatch:
                raise request.refusal(row, mismatch) from None
            if growth:
                if setup.rule.first_step_differs and any(state.get(key) is None for key in setup.rule.states):
                    first_steps[row] = setup.rule.states
                growing[row] = growth
                state = grown[owner] = growth.completed
            verdicts.append(verdict)
            states.append(state)

        if first_steps:
            groups, hypers = _with_first_step_groups(request, groups, first_steps)
        request = request._replace(states=states)  # type: ignore[arg-type]
        plan, operands = _assemble(request, verdicts, groups, waves=None)
        if clashes := plan.clashes(request):
            _refuse_rival_masters(request, verdicts, clashes)
            plan, operands = _assemble(request, verdicts, groups, assign_waves(len(verdicts), clashes))
        if self._options.needs_norm:
            # From all parameters, so that every rank joins the same collectives whatever gradients it has.
            plan.rank_sum = rank_sum_for(request.all_params, self._options.shard_group)
        return Work(plan, operands, hypers, growing, first_steps)

    def _forget_other_rules(self, rules: set[Rule]) -> None:
        """A schedule on Muon's coefficients makes a new rule for each step, whose findings would pile up."""
        if not self._rules <= rules:
            self.inspector = Inspector(self._options, self._router, self._intercepted)
            self._router.forget_other_rules(rules)
        self._rules = rules


def _with_first_step_groups(
    request: Request, groups: list[int], first_rows: Collection[int]
) -> tuple[list[int], list[Hyper]]:
    """Each row's group, and each group's hyperparameters, where some rows take their first step.

    Runners take hyperparameters by group. So each param group gets a copy with those of a first step, which
    is listed after all the real groups, and which these rows join.
    """
    setups, _, hypers = request.groups
    copies = [setup.rule.for_first_step(hyper) for setup, hyper in zip(setups, hypers)]
    joined = [len(setups) + group if row in first_rows else group for row, group in enumerate(groups)]
    return joined, hypers + copies


def _refuse_rival_masters(request: Request, verdicts: list[Verdict], clashes: list[list[int]]) -> None:
    """An fp16 master counts only while it rounds to its weight, so two for one weight undo each other."""
    for rows in clashes:
        with_masters = [
            row for row in rows if verdicts[row].kind.storage.weight_format is MASTERS[torch.float16]
        ]
        if len({id(request.params[row]) for row in with_masters}) > 1:
            reason = "it shares memory with another fp16 parameter that has a master. Tie them as one"
            raise request.refusal(with_masters[0], reason)


def _assemble(
    request: Request, verdicts: list[Verdict], groups: list[int], waves: list[list[int]] | None
) -> tuple[Plan, dict[Batch, Operands]]:
    plan = Plan(request, verdicts, groups, waves)
    operands = {batch: batch.fetch(request) for batch in plan.batches}
    for batch, tensors in operands.items():
        batch.read_addresses(tensors, request)
    return plan, operands
