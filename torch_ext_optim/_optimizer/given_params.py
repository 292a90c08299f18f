"""Remember what the program gave an optimizer, since a wrapper may show its steps only a part of that."""

from dataclasses import dataclass, field
from typing import Any

from torch.nn.parameter import is_lazy

from .._torch_private import is_called_by_zero_redundancy


@dataclass
class GivenParams:
    """It holds only ids and counts, so that whatever the program drops is freed."""

    under_zero: bool = field(default_factory=is_called_by_zero_redundancy)
    ids: set[int] | None = field(default_factory=set)  # Of the parameters. None after the first step.
    elements: int = 0  # Of those that are trained.
    was_flattened: bool = False  # The first step found fewer elements, in flat tensors that were not given.
    list_id: int = 0  # Of the optimizer's own list of param groups.
    group_count: int = 0

    def note_groups(self, groups: list[dict[str, Any]]) -> None:
        self.list_id, self.group_count = id(groups), len(groups)

    def note_new_group(self, groups: list[dict[str, Any]]) -> None:
        """The new group is the last."""
        self.note_groups(groups)
        if self.ids is not None:
            params = groups[-1]["params"]
            self.ids.update(map(id, params))
            self.elements += _count_elements([param for param in params if param.requires_grad])

    def compare(self, groups: list[dict[str, Any]]) -> None:
        """Call before the first step, and when the groups have changed."""
        # A group that has left the optimizer's own list is gone for good. A wrapper swaps in a shorter list.
        if id(groups) == self.list_id or len(groups) >= self.group_count:
            self.note_groups(groups)
        if self.ids is not None:
            params = [param for group in groups for param in group["params"]]
            new_dims = {param.dim() for param in params if id(param) not in self.ids}
            self.was_flattened = new_dims == {1} and _count_elements(params) < self.elements
            self.ids = None


def _count_elements(params: list[Any]) -> int:
    return sum(param.numel() for param in params if not is_lazy(param))
