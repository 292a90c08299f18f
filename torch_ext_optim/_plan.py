"""Sort parameters into batches, each with a runner. A plan lasts until its tensors change."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import repeat
from operator import is_
from typing import NamedTuple

from ._backends.aten import AtenRunner
from ._backends.base import CompileError, Runner
from ._backends.foreach import ForeachRunner
from ._backends.sparse import SparseRunner
from ._batch import Batch, Operands, picker
from ._entry import Entry, inspect_param, slot_keys
from ._inputs import StepInputs
from ._layout import assign_waves
from ._master import master_format
from ._options import Options
from ._routing import Route, Router, triton_backend
from ._sharding import Sharding, sharding_of
from ._state import Misfit
from ._unwrap import needs_unwrapping


class Job(NamedTuple):
    batch: Batch
    runner: Runner
    sharding: Sharding | None


class Plan:
    """Building one changes nothing of the user's.

    A parameter that has state but no gradient keeps its place, so that gradients which come and go,
    as in a mixture of experts, need no new plan.
    """

    def __init__(self, inputs: StepInputs, entries: list[Entry], options: Options) -> None:
        self._setups = inputs.setups
        planned = {entry.index for entry in entries}
        self._pick_idle = picker([index for index in range(len(inputs.params)) if index not in planned])
        # Taken from all parameters, so that every rank joins the same collectives whatever gradients it has.
        self.shardings = list(dict.fromkeys(map(sharding_of, inputs.params))) if options.needs_norm else []

        waves = assign_waves([entry.written() for entry in entries])
        batches: dict[Hashable, list[Entry]] = {}
        for wave, entry in sorted(zip(waves, entries), key=lambda pair: pair[0]):
            sharding = sharding_of(entry.source) if options.needs_norm else None
            batches.setdefault((wave, sharding, _batch_key(entry)), []).append(entry)
        self.jobs = [
            Job(Batch(members), _make_runner(members, options), sharding_of(members[0].source))
            for members in batches.values()
        ]
        self.wrapped = any(job.batch.wrapped for job in self.jobs)

    def gather(self, inputs: StepInputs) -> list[Operands] | None:
        """Each job's tensors for this step, or None if the plan is stale."""
        if inputs.setups != self._setups or not all(map(is_, self._pick_idle(inputs.grads), repeat(None))):
            return None
        gathered = []
        for job in self.jobs:
            operands = job.batch.gather(inputs)
            if operands is None:
                return None
            gathered.append(operands)
        return gathered


def build_plan(inputs: StepInputs, options: Options, router: Router) -> tuple[Plan, list[Entry]]:
    """A plan, and the entries whose state must gain their `additions` before it can run."""
    while True:
        entries = _completed_entries(inputs, options, router)
        try:
            return Plan(inputs, entries, options), [entry for entry in entries if entry.additions]
        except CompileError as error:
            router.give_up_triton(error.device, str(error))


def explain_routes(inputs: StepInputs, options: Options, router: Router) -> list[Route]:
    routes = []
    for index, group in enumerate(_group_numbers(inputs)):
        with _naming_misfits(inputs, index):
            routes.append(
                Route(inputs.describe(index), *router.route(_inspect(inputs, index, group, options)))
            )
    return routes


def _completed_entries(inputs: StepInputs, options: Options, router: Router) -> list[Entry]:
    entries = []
    gained: dict[int, Entry] = {}  # A parameter that is listed twice must get its state once.
    for index, group in enumerate(_group_numbers(inputs)):
        if inputs.grads[index] is None:
            entry = _dormant_entry(inputs, index, group, options, router)
        else:
            with _naming_misfits(inputs, index):
                entry = _inspect(inputs, index, group, options)
            entry.path = router.route(entry)[0]
            twin = gained.setdefault(id(entry.source), entry)
            if twin.additions and not entry.setup.writes_updates:
                entry.slots, entry.count, entry.additions = twin.slots, twin.count, twin.additions
            else:
                entry.complete(inputs.states[index] or {})
        if entry:
            entries.append(entry)
    return entries


def _dormant_entry(
    inputs: StepInputs, index: int, group: int, options: Options, router: Router
) -> Entry | None:
    """A parameter without a gradient joins only if its state is usable just as it is."""
    param, state = inputs.params[index], inputs.states[index] or {}
    keys = slot_keys(inputs.setups[group], master_format(param, options.master_weights))
    if not param.requires_grad or not all(state.get(key) is not None for key in keys):
        return None
    try:
        entry = _inspect(inputs, index, group, options)
        entry.path = router.route(entry)[0]
    except (Misfit, RuntimeError):  # It is an error only once a gradient arrives.
        return None
    entry.complete(state)
    return None if entry.additions else entry


def _inspect(inputs: StepInputs, index: int, group: int, options: Options) -> Entry:
    param, grad, state = inputs.params[index], inputs.grads[index], inputs.states[index] or {}
    return inspect_param(index, group, inputs.setups[group], param, grad, state, options)


def _group_numbers(inputs: StepInputs) -> list[int]:
    return [group for group, setup in enumerate(inputs.setups) for _ in range(setup.size)]


@contextmanager
def _naming_misfits(inputs: StepInputs, index: int) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise RuntimeError(f"Cannot step {inputs.describe(index)}: {misfit}") from None


def _batch_key(entry: Entry) -> Hashable:
    dtypes = entry.param.dtype, entry.grad_dtype, *(entry.slots[key].dtype for key in entry.keys)
    common = entry.path, entry.param.device, dtypes, entry.setup.rule
    if entry.path == "triton":
        return common
    # Tensor ops take one group's hyperparameters at a time, and a subclass may not mix with others.
    return (
        common,
        entry.group,
        needs_unwrapping(entry.source, entry.grad),
        entry.addressable or str(entry.index),
    )


def _make_runner(entries: list[Entry], options: Options) -> Runner:
    if entries[0].path == "triton":
        return triton_backend().TritonRunner(entries, options)
    runners = {"foreach": ForeachRunner, "aten": AtenRunner, "sparse": SparseRunner}
    return runners[entries[0].path](entries, options)
