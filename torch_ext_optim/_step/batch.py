"""Parameters that one runner updates together."""

import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from .._backends.interface import Addresses, Operands, Roster, picker
from .._state.slots import GRAD
from .._tensors.memory_layout import first_freed
from .._tensors.overlap import address_reader
from .._tensors.unwrap import wrapping_of
from .freshness import TensorCheck, fetch_operands, list_checks
from .inspection import Verdict
from .request import Request

_LIST_CHECKS_FROM = 8  # Parameters. With fewer, a check for each parameter is as fast.
_LARGEST_OFFSET = 1 << 40  # Bytes. A lower address may be freed memory: a null base plus an offset.
_call = getattr(operator, "call", lambda function, *args: function(*args))  # It came in Python 3.11.


class Batch:
    """Holds no parameter, gradient or state tensor: they are fetched and checked afresh on each step."""

    def __init__(self, request: Request, rows: list[int], verdicts: list[Verdict], groups: list[int]) -> None:
        """`rows` selects this batch's parameters from the request, and from `verdicts` and `groups`."""
        self.rows, self.pick = rows, picker(rows)
        own: list[Verdict] = self.pick(verdicts)
        self.kind, self.passes = own[0].kind, own[0].passes
        self._checks = [verdict.check for verdict in own]
        self.members = Roster(
            self.pick(groups),
            [verdict.form for verdict in own],
            [verdict.first_element for verdict in own],
            [verdict.wrapping for verdict in own],
        )
        extents_by_operand = zip(*[verdict.extents for verdict in own])
        self.extents = {name: extents for (name, _), extents in zip(self.kind.dtypes, extents_by_operand)}
        # If the user adds a key, such as another format's, the parameter needs the full check again.
        # `length_hint` is `len`, but gives 0 for a parameter whose state is None.
        self._state_sizes = list(map(operator.length_hint, self.pick(request.states)))
        self._size_of: Callable[[Any], int] = len if all(self._state_sizes) else operator.length_hint
        self._list_checks: list[TensorCheck] | None = None
        self._address_of = address_reader(self.kind.device)
        self.addresses = Addresses({}, [])
        self.runner = own[0].make_runner(self.members)

    def fetch(self, request: Request) -> Operands:
        """This step's tensors, unchecked."""
        pick = self.pick
        return fetch_operands(self.kind, pick(request.params), pick(request.grads), pick(request.states))

    def gather(self, request: Request) -> Operands | None:
        """This step's tensors, or None if they no longer look as they did when they were checked."""
        pick = self.pick
        params, states = pick(request.params), pick(request.states)
        try:
            if list(map(self._size_of, states)) != self._state_sizes:
                return None
            if self.kind.unwrapped and list(map(wrapping_of, params)) != self.members.wrappings:
                return None
            operands = fetch_operands(self.kind, params, pick(request.grads), states)
        except (KeyError, TypeError, AttributeError, RuntimeError):  # The full check will name the cause.
            return None
        lists = operands.values()
        if self._list_checks and all(check(*tensors) for check, tensors in zip(self._list_checks, lists)):
            return operands
        if not all(map(_call, self._checks, *lists)):
            return None
        # A check for each list is faster, but costs time to build, so it waits for a plan's first reuse.
        if self._list_checks is None:
            self._list_checks = list_checks(operands) if len(params) >= _LIST_CHECKS_FROM else []
        return operands

    def read_addresses(self, operands: Operands, request: Request) -> None:
        """Bring `addresses` up to date, and refuse a tensor whose memory has been freed."""
        if not self.kind.addressable:
            return
        address_of, (written, grads) = self._address_of, self.addresses
        for name, tensors in operands.items():
            is_grad = name == GRAD
            if is_grad and self.kind.path == "sparse":
                continue
            starts = list(map(address_of, tensors))
            before = grads if is_grad else written.get(name)
            if starts == before:
                continue
            # Gradients move on most steps, so they get a cheaper test first. Freed storage has a null base,
            # so its tensor's address is small.
            if not (is_grad and before and min(starts) >= _LARGEST_OFFSET):
                moved = list(map(operator.ne, starts, before)) if before else None
                self._refuse_freed(name, tensors, moved, request)
            written, grads = (written, starts) if is_grad else ({**written, name: starts}, grads)
            self.addresses = Addresses(written, grads)

    def _refuse_freed(
        self, name: str, tensors: list[Any], moved: list[bool] | None, request: Request
    ) -> None:
        """Resizing a storage moves it, so only the tensors that have moved are looked at."""
        rows = self.rows
        extents: Sequence[int] = self.extents[name]
        if moved and not all(moved):
            rows, tensors, extents = (list(compress(items, moved)) for items in (rows, tensors, extents))
        freed = first_freed(tensors, extents)
        if freed is not None:
            raise request.refusal(rows[freed], f"the storage of {name} has been freed")
