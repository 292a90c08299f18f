"""`fused=True` on a CPU."""

from torch import Tensor

from .._entry import Entry
from .._options import Options
from .._rules.base import Hyper, Packed, Scalar
from .blocks import Columns
from .foreach import Context, ForeachRunner


class AtenRunner(ForeachRunner):
    """ATen's single-pass ops check nothing, so only regular entries may come here."""

    def __init__(self, entries: list[Entry], options: Options) -> None:
        super().__init__(entries, options)
        self._uses_spare = False
        self._needs_no_widening = (
            len(self._dtypes) == 1 and not self._master and self._rule.aten_handles(entries[0].param.dtype)
        )

    def _works_in_place(self, context: Context) -> bool:
        return super()._works_in_place(context) if self._conditions(context) else self._needs_no_widening

    def _block_limit(self, context: Context) -> int | None:
        makes_temporaries = self._conditions(context) or not self._works_in_place(context)
        return self._limit if makes_temporaries or context.controls.grad_write != "keep" else None

    def _apply(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: Columns,
        count: Scalar,
        hyper: Hyper,
        spare: Packed | None,
    ) -> None:
        self._rule.apply_aten(weights, grads, states, hyper, float(count))
