"""Run one of Muon's two elementwise passes on pieces of parameters. `pass_makers.py` describes the passes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..._backends.interface import Addresses, Controls, GradWrite, Operands, Roster
from ..._matrices.chunks import Piece
from ..._routing import KERNEL_PATHS
from ..._rules.base import Hyper
from ..._state.slots import COUNT, GRAD, UPDATE
from ..._tensors.memory_layout import Form, form_with
from ..batch import Batch
from .pass_makers import PassMaker, failing_as


class PlacedPiece(NamedTuple):
    """A piece of one of a batch's parameters, with its place in the scratch."""

    number: int  # Of the parameter in its batch.
    piece: Piece
    offset: int  # In elements.


class Pass:
    """One of the two passes, over those pieces of a chunk that come from one batch."""

    def __init__(
        self, batch: Batch, maker: PassMaker, pieces: list[PlacedPiece], advances_counts: bool
    ) -> None:
        self._advances_counts = advances_counts
        self._batch, self._pieces, self._scratch_name = batch, pieces, maker.scratch_name
        self._dtypes = dict(maker.kind.dtypes)
        self._on_kernels = maker.kind.path in KERNEL_PATHS
        self._indices = [placed.number for placed in pieces]
        own, shapes = batch.members, [placed.piece.local_shape for placed in pieces]
        forms = [_form_of_piece(own.forms[index], shape) for index, shape in zip(self._indices, shapes)]
        # How many of its parameter's elements come before each piece.
        self._skipped = [placed.piece.start * math.prod(shape[1:]) for placed, shape in zip(pieces, shapes)]
        self._runner = maker.make_runner(
            Roster(
                [own.groups[index] for index in self._indices],
                forms,
                [own.first_elements[index] + skip for index, skip in zip(self._indices, self._skipped)],
                [own.wrappings[index] for index in self._indices],
            )
        )
        self._addresses = Addresses({}, [])
        # Kernels go through a piece in its parameter's memory order, while the scratch is kept row-major.
        self._reordered = [pair for pair in zip(pieces, forms) if pair[1].strides and self._on_kernels]

    def stage(self, scratch: Tensor, hypers: list[Hyper], grad_write: GradWrite) -> None:
        if self._on_kernels:
            written = {name: self._addresses_of(name, scratch) for name in self._dtypes}
            grads, before = written.pop(GRAD), self._addresses
            # The runner uploads whatever is a new object.
            self._addresses = Addresses(
                before.written if written == before.written else written,
                before.grads if grads == before.grads else grads,
            )
        with failing_as(self._batch.kind):
            self._runner.stage(self._addresses, hypers, grad_write)

    def update(
        self, operands: dict[Batch, Operands], scratch: Tensor, hypers: list[Hyper], controls: Controls
    ) -> None:
        controls = controls._replace(advance_counts=self._advances_counts)
        if not self._on_kernels:
            own = {name: self._tensors_of(name, operands[self._batch], scratch) for name in self._dtypes}
            self._runner.update(own, hypers, controls)
            return
        if self._scratch_name == GRAD:
            for row_major, in_memory_order in self._both_orders(scratch):
                in_memory_order.copy_(row_major.clone())
        self._runner.update({}, hypers, controls)  # Kernels find the operands through the staged addresses.
        if self._scratch_name == UPDATE:
            for row_major, in_memory_order in self._both_orders(scratch):
                row_major.copy_(in_memory_order.clone())

    def _addresses_of(self, name: str, scratch: Tensor) -> list[int]:
        itemsize = self._dtypes[name].itemsize
        if name == self._scratch_name:
            base = scratch.data_ptr()
            return [base + placed.offset * itemsize for placed in self._pieces]
        addresses = self._batch.addresses
        starts = addresses.grads if name == GRAD else addresses.written[name]
        if name == COUNT:
            return [starts[index] for index in self._indices]
        return [starts[index] + skipped * itemsize for index, skipped in zip(self._indices, self._skipped)]

    def _tensors_of(self, name: str, operands: Operands, scratch: Tensor) -> list[Tensor]:
        if name == self._scratch_name:
            return [_place_of(placed, scratch).view(placed.piece.local_shape) for placed in self._pieces]
        if name == COUNT:
            return [operands[name][index] for index in self._indices]
        return [_part_of(operands[name][placed.number], placed.piece) for placed in self._pieces]

    def _both_orders(self, scratch: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Two views of each piece's place in the scratch, for the pieces that need reordering."""
        for placed, form in self._reordered:
            place = _place_of(placed, scratch)
            yield place.view(form.shape), place.as_strided(form.shape, form.strides or ())


def _form_of_piece(whole: Form, shape: tuple[int, ...]) -> Form:
    """A piece keeps its parameter's order, unless it has gaps because the matrices are interleaved."""
    has_gaps = shape != whole.shape and whole.strides and whole.strides[0] != math.prod(shape[1:])
    return form_with(shape, None if has_gaps else whole.strides)


def _place_of(placed: PlacedPiece, scratch: Tensor) -> Tensor:
    return scratch.narrow(0, placed.offset, placed.piece.local_size)


def _part_of(tensor: Tensor, piece: Piece) -> Tensor:
    """A whole parameter is not sliced, since a subclass may not support that."""
    return (
        tensor if tensor.shape == piece.local_shape else tensor.narrow(0, piece.start, piece.local_shape[0])
    )
