"""Turn coalesced COO gradients into dense work."""

from collections.abc import Iterator

from ..._rules.base import Hyper, is_zero
from ..._state.slots import GRAD, Storage
from ..interface import Operands


def dense_operands(operands: Operands, storage: Storage, hyper: Hyper) -> Iterator[Operands]:
    """Each parameter's, in turn. Where these are copies of some rows, they are stored back afterwards."""
    moves_every_row = storage.state_slots or storage.output_slots or not is_zero(hyper.weight_decay)
    for row, grad in enumerate(operands[GRAD]):
        tensors = {name: column[row] for name, column in operands.items() if name != GRAD}
        # The noise goes by an element's place in its parameter.
        if moves_every_row or storage.stochastic:
            yield {name: [tensor] for name, tensor in tensors.items()} | {GRAD: [grad.to_dense()]}
            continue
        index = tuple(grad.indices())
        touched = {name: [tensor[index]] for name, tensor in tensors.items()}
        yield touched | {GRAD: [grad.values()]}
        for name, tensor in tensors.items():
            tensor[index] = touched[name][0]
