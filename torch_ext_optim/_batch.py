"""Parameters that are updated together, and the test that they are still as they were planned."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ._entry import Entry
from ._inputs import COUNT_KEY, StepInputs
from ._layout import is_addressable
from ._unwrap import needs_unwrapping, unwrap, unwrap_grad
from ._watch import Watch, signature

_data_ptr = Tensor.data_ptr


class Operands(NamedTuple):
    """A batch's unwrapped tensors, for the length of one step."""

    params: list[Tensor]
    grads: list[Any]  # None where a parameter has no gradient on this step.
    slots: list[list[Tensor]]  # A list for each key: the rule's slots, the master, the update.
    counts: list[Tensor]  # Empty if the rule counts nothing.
    complete: bool  # Whether every parameter has a gradient.


def picker(indices: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    """A fast function from a list to its items at these ascending indices."""
    if not indices:
        return itemgetter(slice(0))
    if indices[-1] - indices[0] == len(indices) - 1:
        return itemgetter(slice(indices[0], indices[-1] + 1))
    scattered = itemgetter(*indices)
    return lambda items: list(scattered(items))


class Batch:
    """Holds no parameter, gradient or state tensor: they are fetched and checked afresh on each step.

    Kernels get raw addresses, so a change that `gather` missed would corrupt memory.
    """

    def __init__(self, entries: list[Entry]) -> None:
        first = entries[0]
        self.pick = picker([entry.index for entry in entries])
        self.wrapped = any(needs_unwrapping(entry.source, entry.grad) for entry in entries)
        self.addressable = first.addressable
        self._slot_getters = [itemgetter(key) for key in first.keys]

        columns = [[entry.param for entry in entries]]
        columns += [[entry.slots[key] for entry in entries] for key in first.keys]
        self._watches = [Watch(list(map(signature, column))) for column in columns]
        self._addresses = [list(map(_data_ptr, column)) for column in columns] if first.addressable else None
        self._grad_watch = Watch(
            [signature(e.param, e.grad_dtype) if e.grad is None else signature(e.grad) for e in entries],
            optional=True,
        )

        counts = [entry.count for entry in entries if entry.count is not None]
        self._saves_counts = first.setup.rule.counting == "saved"
        self._private_counts = [] if self._saves_counts else counts
        # While these four bytes are held, no other tensor can take a count's address. So the
        # address alone identifies a count, and writing to it is always safe.
        self._count_memory = [count.untyped_storage() for count in counts if is_addressable(count)]
        self._count_addresses = list(map(_data_ptr, counts)) if self._count_memory else None

    def gather(self, inputs: StepInputs) -> Operands | None:
        """This step's tensors, or None if the plan no longer fits them."""
        params, grads, states = self.pick(inputs.params), self.pick(inputs.grads), self.pick(inputs.states)
        try:
            slots = [list(map(getter, states)) for getter in self._slot_getters]
            counts = list(map(itemgetter(COUNT_KEY), states)) if self._saves_counts else self._private_counts
            if self._count_addresses and list(map(_data_ptr, counts)) != self._count_addresses:
                return None
            if self.wrapped:
                grads = [None if grad is None else unwrap_grad(param, grad) for param, grad in zip(params, grads)]
                params = list(map(unwrap, params))
                slots = [list(map(unwrap, column)) for column in slots]
        except (KeyError, TypeError, AttributeError):  # State is gone, or is not a tensor.
            return None
        columns = [params, *slots]
        if not all(map(Watch.holds, self._watches, columns)) or not self._grad_watch.holds(grads):
            return None
        if self._addresses and [list(map(_data_ptr, column)) for column in columns] != self._addresses:
            return None
        return Operands(params, grads, slots, counts, self._grad_watch.complete)
