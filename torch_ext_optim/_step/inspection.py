"""Check each parameter in full once, and remember the verdict for all parameters that look like it."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends.interface import BatchKind, CompileError, MakeRunner
from .._options import Options
from .._routing import KERNEL_PATHS, Path
from .._state.completion import apply_changes, needed_changes
from .._state.counts import count_dtype
from .._state.parameter import check_parameter, check_writable, checked_tensors
from .._state.slots import COUNT, GRAD, WEIGHT, State, Storage, storage_of
from .._tensors.memory_layout import Form, extent, form_of, is_addressable, is_dense, is_opaque
from .._tensors.sharding import first_element, sharding_of
from .._tensors.unwrap import Wrapping, needs_unwrapping, wrapping_of
from .count_placement import place_count
from .freshness import TensorCheck, fetch_operands, tensor_check
from .muon.pass_makers import PassMakers, pass_makers
from .request import GroupSetup
from .router import Router
from .runners import runner_maker

_MOST_FINDINGS = 8192  # Some models have new shapes every few steps, so the memory must be bounded.

# Says whether a parameter, its gradient and its state look like those that a verdict was reached on.
Fits = Callable[[Tensor, Tensor, State], bool]
Finding = TypeVar("Finding")


class Verdict(NamedTuple):
    """The finding that tensors which look like one parameter's can be stepped. It holds none of them."""

    kind: BatchKind
    make_runner: MakeRunner  # The same object for all verdicts of one kind.
    passes: PassMakers | None  # For Muon, these update the batch, and its own runner only takes the norm.
    check: TensorCheck  # Takes the parameter's operands.
    form: Form
    extents: tuple[int, ...]  # The bytes that each operand spans.
    first_element: int
    wrapping: Wrapping


class Growth(NamedTuple):
    """The state that a parameter must be given before it can be stepped."""

    storage: Storage
    changes: State  # A value of None removes its key.
    completed: State  # A copy of the state, with those changes.


class _Memory(Generic[Finding]):
    """What was found about earlier parameters, recalled for any parameter that looks like one of them."""

    def __init__(self) -> None:
        # Keyed by what is cheap to compare. `Fits` then compares the rest.
        self._findings: dict[Hashable, list[tuple[Fits, Finding]]] = {}
        self._size = 0

    def recall(self, setup: GroupSetup, param: Tensor, grad: Tensor, state: State) -> Finding | None:
        for fits, finding in self._findings.get((setup, param.shape, *state), ()):
            if fits(param, grad, state):
                return finding
        return None

    def add(self, setup: GroupSetup, param: Tensor, state: State, fits: Fits, finding: Finding) -> None:
        if self._size == _MOST_FINDINGS:
            self._findings, self._size = {}, 0
        self._findings.setdefault((setup, param.shape, *state), []).append((fits, finding))
        self._size += 1


class Inspector:
    """Raises `TensorMismatch` for a parameter that cannot be stepped, and changes nothing of the user's."""

    def __init__(self, options: Options, router: Router, intercepted: bool) -> None:
        self._options, self._router, self._intercepted = options, router, intercepted
        self._makers: dict[BatchKind, tuple[MakeRunner, PassMakers | None]] = {}
        self._verdicts: _Memory[Verdict] = _Memory()
        self._stateless_kinds: _Memory[BatchKind] = _Memory()  # A kind says what state to make.

    def check(
        self, setup: GroupSetup, param: Tensor, grad: Tensor, state: State
    ) -> tuple[Verdict, Growth | None]:
        """The verdict on the parameter as it will be once it has any state that it still lacks."""
        growth = None
        # Each turn either completes a copy of the state, which is then checked afresh, or finds it complete.
        while (verdict := self._verdicts.recall(setup, param, grad, state)) is None:
            kind = self._kind_of(setup, param, grad, state)
            changes = needed_changes(state, param, kind.storage, kind.count_device)
            if not changes:
                verdict = self._verdict_on(kind, param, grad, state)
                self._verdicts.add(setup, param, state, _fits_operands(verdict, grad, state), verdict)
                break
            state = apply_changes(dict(state), changes)
            growth = Growth(kind.storage, growth.changes | changes if growth else changes, state)
        return verdict, growth

    def foresee(
        self, setup: GroupSetup, param: Tensor, grad: Tensor | None, state: State
    ) -> tuple[Path, str]:
        """The path that a step would take, and the reason. This builds the kernels, but makes no state."""
        kind, reason = self.classify(setup, param, grad, state)
        if kind.path in KERNEL_PATHS:
            try:
                self._makers_for(kind)
            except CompileError as error:
                self._router.give_up(error)
                kind, reason = self.classify(setup, param, grad, state)
        return kind.path, reason

    def classify(
        self, setup: GroupSetup, param: Tensor, grad: Tensor | None, state: State
    ) -> tuple[BatchKind, str]:
        """The full check. Returns the kind, and the reason for its path.

        A gradient or a state tensor that is still missing is taken to be as it will be made.
        """
        check_parameter(param)
        storage = storage_of(setup.rule, param.dtype, setup.formats, state, setup.writes_updates)
        tensors = checked_tensors(param, grad, state, storage)
        count = state.get(COUNT) if storage.saves_count else None
        device, plain_grad = tensors[WEIGHT].device, tensors.get(GRAD)

        def kind_on(path: Path) -> BatchKind:
            count_device, host_reads_counts = place_count(
                path, device, setup, storage, count, self._intercepted
            )
            return BatchKind(
                path,
                device,
                storage,
                _operand_dtypes(param, tensors, storage, count, count_device),
                count_device,
                host_reads_counts,
                addressable=all(is_addressable(tensor) or tensor.is_sparse for tensor in tensors.values()),
                dense_grads=plain_grad is None or (not plain_grad.is_sparse and is_dense(plain_grad)),
                has_wrappers=any(map(is_opaque, tensors.values())),
                unwrapped=needs_unwrapping(param, grad) or plain_grad is not grad,
                intercepted=self._intercepted,
                sharding=sharding_of(param) if self._options.needs_norm else None,
            )

        path, reason = self._router.route(setup, tensors, storage, count, self._intercepted)
        kind = kind_on(path)
        if failure := self._router.build_failures.get(kind):
            path, reason = self._router.route(setup, tensors, storage, count, self._intercepted, failure)
            kind = kind_on(path)
        if path != "triton":
            check_writable(tensors | ({COUNT: count} if isinstance(count, Tensor) else {}))
        return kind, reason

    def _kind_of(self, setup: GroupSetup, param: Tensor, grad: Tensor, state: State) -> BatchKind:
        """`classify`, with a short cut for a first step, on which many parameters alike have no state."""
        kind = None if state else self._stateless_kinds.recall(setup, param, grad, state)
        if kind is None:
            kind, _ = self.classify(setup, param, grad, state)
            if not state and not kind.unwrapped:
                self._stateless_kinds.add(setup, param, state, _fits_stateless(param, grad), kind)
        return kind

    def _makers_for(self, kind: BatchKind) -> tuple[MakeRunner, PassMakers | None]:
        if kind not in self._makers:
            if kind.storage.rule.recipe:
                passes = pass_makers(kind, self._options)
                self._makers[kind] = passes.momentum.make_runner, passes
            else:
                self._makers[kind] = runner_maker(kind, self._options), None
        return self._makers[kind]

    def _verdict_on(self, kind: BatchKind, param: Tensor, grad: Tensor, state: State) -> Verdict:
        operands = _operands_of(kind, param, grad, state)
        return Verdict(
            kind,
            *self._makers_for(kind),
            tensor_check(operands),
            form_of(operands[0]),
            extents=tuple(extent(tensor) if is_addressable(tensor) else 0 for tensor in operands),
            first_element=first_element(param),
            wrapping=Wrapping(*wrapping_of(param)),
        )


def _operand_dtypes(
    param: Tensor, tensors: dict[str, Tensor], storage: Storage, count: Any, count_device: torch.device
) -> tuple[tuple[str, torch.dtype], ...]:
    """`BatchKind.dtypes`, once the parameter has a gradient and all its state. `tensors` are unwrapped."""
    weight = tensors[WEIGHT]
    dtypes = {WEIGHT: weight.dtype, GRAD: tensors.get(GRAD, weight).dtype}
    if GRAD not in tensors and param.is_leaf and (chosen := getattr(param, "grad_dtype", None)):
        dtypes[GRAD] = chosen.to_real()
    for slot in storage.slots:
        dtypes[slot.key] = slot.dtype.to_real() if slot.dtype else tensors.get(slot.key, weight).dtype
    if storage.saves_count:
        dtypes[COUNT] = count.dtype if isinstance(count, Tensor) else count_dtype(storage, count_device)
    return tuple(dtypes.items())


def _operands_of(kind: BatchKind, param: Tensor, grad: Tensor, state: State) -> list[Tensor]:
    return [tensor for (tensor,) in fetch_operands(kind, [param], [grad], [state]).values()]


def _fits_stateless(param: Tensor, grad: Tensor) -> Fits:
    check = tensor_check([param, grad])
    return lambda param, grad, state: check(param, grad)


def _fits_operands(verdict: Verdict, grad: Tensor, state: State) -> Fits:
    kind, check = verdict.kind, verdict.check
    keys = [key for key, _ in kind.dtypes[2:]]
    if not kind.unwrapped:
        return lambda param, grad, state: check(param, grad, *map(state.__getitem__, keys))

    def wrappings(grad: Tensor, state: State) -> list[Hashable]:
        return [wrapping_of(grad), *(wrapping_of(state[key]) for key in keys)]

    expected = wrappings(grad, state)

    def fits(param: Tensor, grad: Tensor, state: State) -> bool:
        try:
            if wrapping_of(param) != verdict.wrapping or wrappings(grad, state) != expected:
                return False
            return check(*_operands_of(kind, param, grad, state))
        except (TypeError, AttributeError, RuntimeError):  # The full check will name the cause.
            return False

    return fits
