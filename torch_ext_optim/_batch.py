"""Parameters that are updated together, and the test that they are still as they were planned."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ._entry import Entry
from ._inputs import COUNT_KEY, StepInputs
from ._layout import addresses, is_addressable
from ._snapshot import Snapshot, take_snapshot
from ._unwrap import needs_unwrapping, unwrap, unwrap_grad
from ._watch import Watch, signature

SNAPSHOT_FROM = 96  # Tensors. Below this, a snapshot's fixed cost outweighs what it saves.


class Operands(NamedTuple):
    """A batch's unwrapped tensors, for the length of one step."""

    params: list[Tensor]
    grads: list[Any]  # None where a parameter has no gradient on this step.
    slots: list[list[Tensor]]  # A list for each key: the rule's slots, the master, the update.
    counts: list[Tensor]  # Empty if the rule counts nothing.
    complete: bool  # Whether every parameter has a gradient.

    def present_grads(self) -> list[Tensor]:
        return self.grads if self.complete else [grad for grad in self.grads if grad is not None]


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

        def watch(column: list[Tensor]) -> Watch:
            return Watch(list(map(signature, column)), addresses(column) if self.addressable else None)

        self._watches = [watch([entry.param for entry in entries])]
        self._watches += [watch([entry.slots[key] for entry in entries]) for key in first.keys]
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
        self._state_keys = (*first.keys, COUNT_KEY) if self._saves_counts else first.keys

        self._snapshot: Snapshot | None = None
        self._full_checks = 0
        self._wants_snapshot = (
            self.addressable
            and len(self._count_memory) == len(counts)
            and len(entries) * (1 + len(self._state_keys)) >= SNAPSHOT_FROM
        )

    def gather(self, inputs: StepInputs) -> Operands | None:
        """This step's tensors, or None if the plan no longer fits them."""
        params, grads, states = self.pick(inputs.params), self.pick(inputs.grads), self.pick(inputs.states)
        try:
            slots = [[state[key] for state in states] for key in self._state_keys]
            counts = slots.pop() if self._saves_counts else self._private_counts
            if self.wrapped:
                grads = [None if grad is None else unwrap_grad(grad) for grad in grads]
                params, *slots = [list(map(unwrap, column)) for column in (params, *slots)]
            if not self._stayed(params, slots, counts):
                return None
        except (KeyError, TypeError, AttributeError):  # State is gone, or is not a tensor.
            return None
        if not self._grad_watch.holds(grads):
            return None
        return Operands(params, grads, slots, counts, self._grad_watch.complete)

    def _stayed(self, params: list[Tensor], slots: list[list[Tensor]], counts: list[Tensor]) -> bool:
        """Whether all that the step writes is where and as it was planned."""
        written = _joined(params, *slots, counts) if self._saves_counts else _joined(params, *slots)
        if self._snapshot and self._snapshot.holds(written):
            return True
        if not all(map(Watch.holds, self._watches, (params, *slots))):
            return False
        if self._count_addresses and addresses(counts) != self._count_addresses:
            return False
        # Ever more rarely, since a caller may bring new views of the same memory on every step.
        self._full_checks += 1
        if self._wants_snapshot and self._full_checks.bit_count() == 1:
            self._snapshot = take_snapshot(written)
        return True


def _joined(*columns: list[Tensor]) -> tuple[Tensor, ...]:
    joined: list[Tensor] = []
    for column in columns:  # Three times as fast as `chain`.
        joined += column
    return tuple(joined)
