"""Where an optimizer's options come from: the program, and failing that the last checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._options import OPTIONS, Formats, Options, overruled, read_options
from .._step.router import triton_module


class Choices(NamedTuple):
    """Options by name. One that neither the program nor a checkpoint has mentioned is absent."""

    stated: dict[str, Any]  # By the constructor's arguments.
    loaded: dict[str, Any]  # By the last checkpoint.
    # For each param group, the keys that it got from the last checkpoint. Its other keys count as stated.
    loaded_keys: list[dict[str, Any]]

    def merged(self) -> dict[str, Any]:
        return overruled(self.loaded, by=self.stated)

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in self.merged().items() if OPTIONS[name].saved}

    def in_force(self) -> Options:
        """Raises if the options do not go together, or cannot act here."""
        Formats.of(self.merged())
        options = Options(**self.merged())
        if options.shard_group is not None and not options.needs_norm:
            raise ValueError("shard_group has no effect without max_grad_norm or skip_nonfinite")
        if options.backend == "triton":
            try:
                triton_module("kernels")
            except ImportError as error:
                raise RuntimeError(
                    f'backend="triton" needs Triton, which cannot be imported: {error}'
                ) from error
        return options


class ParamList(list[Any]):
    """A group's `params`. It carries the choices to any optimizer that is rebuilt from the param groups.

    Horovod and others do that. A group key could not carry them: see `_options.py`.
    """

    def __init__(self, params: Iterable[Any], choices: Choices, family: str | None) -> None:
        super().__init__(params)
        self.choices, self.family = choices, family

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def inherited_by(group: Any, family: str | None) -> Choices | None:
    """The choices of the optimizer from which this group was taken, if that was of the same family."""
    params = group.get("params") if isinstance(group, dict) else None
    return params.choices if isinstance(params, ParamList) and params.family == family else None


def from_arguments(arguments: Mapping[str, Any], first_group: Any, family: str | None) -> Choices:
    inherited = inherited_by(first_group, family) or Choices({}, {}, [])
    return Choices(overruled(inherited.stated, by=read_options(arguments)), inherited.loaded, [])
