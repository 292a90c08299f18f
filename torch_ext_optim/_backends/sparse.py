"""SGD with sparse gradients."""

from torch import Tensor

from .._batch import Operands
from .._rules.base import Scalar, is_zero
from .blocks import Columns
from .foreach import Context, ForeachRunner


class SparseRunner(ForeachRunner):
    """Takes coalesced COO gradients."""

    def sum_squares(self, operands: Operands) -> Tensor:
        values = [grad.values() for grad in operands.grads if grad is not None]
        return super().sum_squares(operands._replace(grads=values, complete=True))

    def _update_members(self, columns: Columns, count: Scalar, context: Context) -> None:
        moves_every_row = self._rule.slots or self._writes_updates or not is_zero(context.hyper.weight_decay)
        for position, (param, grad, *slots) in enumerate(zip(*columns)):
            own = count[position : position + 1] if isinstance(count, Tensor) else count
            if moves_every_row:
                super()._update_members(
                    [[tensor] for tensor in (param, grad.to_dense(), *slots)], own, context
                )
                continue
            index = tuple(grad.indices())
            rows = [tensor[index] for tensor in (param, *slots)]
            super()._update_members(
                [[tensor] for tensor in (rows[0], grad.values(), *rows[1:])], own, context
            )
            for tensor, updated in zip((param, *slots), rows):
                tensor[index] = updated
