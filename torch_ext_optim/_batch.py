"""Parameters that are updated together, and the test that they are still as they were planned."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ._entry import Entry
from ._inputs import COUNT_KEY, StepInputs
from ._layout import addresses, is_addressable
from ._unwrap import needs_unwrapping, unwrap, unwrap_grad
from ._watch import Watch, signature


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
        self._keys = first.keys

        def watch(column: list[Tensor]) -> Watch:
            return Watch(list(map(signature, column)), addresses(column) if self.addressable else None)

        self._param_watch = watch([entry.param for entry in entries])
        self._slot_watches = [watch([entry.slots[key] for entry in entries]) for key in first.keys]
        # Gradients may move freely: a runner that needs their addresses reads them on every step.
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
        self._count_addresses = addresses(counts) if self._count_memory else None

    def gather(self, inputs: StepInputs) -> Operands | None:
        """This step's tensors, or None if the plan no longer fits them."""
        params, grads, states = self.pick(inputs.params), self.pick(inputs.grads), self.pick(inputs.states)
        try:
            if self.wrapped:
                grads = [None if grad is None else unwrap_grad(grad) for grad in grads]
                params = list(map(unwrap, params))
            if not self._param_watch.holds(params):
                return None
            counts = [state[COUNT_KEY] for state in states] if self._saves_counts else self._private_counts
            if self._count_addresses and addresses(counts) != self._count_addresses:
                return None
            # A column at a time, so that its tensors are still in the cache for each check.
            slots = []
            for key, watch in zip(self._keys, self._slot_watches):
                slots.append([unwrap(s[key]) for s in states] if self.wrapped else [s[key] for s in states])
                if not watch.holds(slots[-1]):
                    return None
        except (KeyError, TypeError, AttributeError):  # State is gone, or is not a tensor.
            return None
        if not self._grad_watch.holds(grads):
            return None
        return Operands(params, grads, slots, counts, self._grad_watch.complete)
