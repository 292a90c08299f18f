"""SGD with sparse gradients."""

from torch import Tensor

from .._batch import Operands
from .._rules.base import Scalar, is_zero
from .blocks import Columns, Form, form_of
from .foreach import Context, ForeachRunner


class SparseRunner(ForeachRunner):
    """Takes coalesced COO gradients."""

    def sum_squares(self, operands: Operands) -> Tensor:
        values = [grad.values() for grad in operands.present_grads()]
        return self._sum_squares(values, list(map(form_of, values)))

    def _update_members(self, columns: Columns, forms: list[Form], count: Scalar, context: Context) -> None:
        moves_every_row = self._rule.slots or self._writes_updates or not is_zero(context.hyper.weight_decay)
        for position, (param, grad, *slots) in enumerate(zip(*columns)):
            own = count[position : position + 1] if isinstance(count, Tensor) else count
            if moves_every_row:
                self._update_dense([param, grad.to_dense(), *slots], own, context)
                continue
            index = tuple(grad.indices())
            rows = [tensor[index] for tensor in (param, *slots)]
            self._update_dense([rows[0], grad.values(), *rows[1:]], own, context)
            for tensor, updated in zip((param, *slots), rows):
                tensor[index] = updated

    def _update_dense(self, tensors: list[Tensor], count: Scalar, context: Context) -> None:
        super()._update_members([[tensor] for tensor in tensors], [form_of(tensors[0])], count, context)
