"""The kinds of Muon's two elementwise passes, each of which is an ordinary runner's update.

The momentum pass advances the momentum, and writes directions to the scratch as a functional call writes its
`updates`. The weight pass moves the weights along the orthogonalised scratch. That is SGD's rule with the
scratch for its gradients, so the weight decay, the weight's format and the average need no code of Muon's.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._backends.interface import BatchKind, CompileError, MakeRunner
from ..._options import Options
from ..._rules import sgd
from ..._rules.base import Hyper
from ..._state.formats import PLAIN, Slot
from ..._state.slots import COUNT, GRAD, UPDATE, WEIGHT, Storage
from ..runners import runner_maker


class PassMaker(NamedTuple):
    kind: BatchKind
    make_runner: MakeRunner
    scratch_name: str  # The operand that lies in the scratch: UPDATE for the momentum pass, and else GRAD.


class PassMakers(NamedTuple):
    momentum: PassMaker
    weight: PassMaker


def pass_makers(kind: BatchKind, options: Options) -> PassMakers:
    """Compiles both passes, so it can raise `CompileError`."""
    momentum_storage, weight_storage = _pass_storages(kind.storage)
    dtypes, scratch = dict(kind.dtypes), scratch_dtype(kind)

    def pass_kind(storage: Storage, scratch_name: str, has_count: bool) -> BatchKind:
        names = [WEIGHT, GRAD, *(slot.key for slot in storage.slots), *([COUNT] if has_count else [])]
        own = tuple((name, scratch if name == scratch_name else dtypes[name]) for name in names)
        return kind._replace(storage=storage, dtypes=own)

    momentum = pass_kind(momentum_storage, UPDATE, has_count=kind.storage.saves_count)
    weight = pass_kind(weight_storage, GRAD, has_count=weight_storage.saves_count)
    with failing_as(kind):
        return PassMakers(
            PassMaker(momentum, runner_maker(momentum, options), UPDATE),
            PassMaker(weight, runner_maker(weight, Options()), GRAD),  # No option on gradients applies.
        )


@functools.lru_cache(maxsize=1024)
def _pass_storages(storage: Storage) -> tuple[Storage, Storage]:
    momentum = replace(storage, weight_format=PLAIN, output_slots=(Slot(UPDATE, None),))
    weight = replace(storage, rule=sgd.WITHOUT_MOMENTUM, state_format=PLAIN, state_slots=())
    return momentum, weight


def scratch_dtype(kind: BatchKind) -> torch.dtype:
    """bf16 where the weights and the momentum are no more precise, which halves the traffic."""
    (momentum,) = kind.storage.state_slots
    weight = dict(kind.dtypes)[WEIGHT]
    return weight if weight is torch.bfloat16 and momentum.dtype in (None, weight) else kind.arithmetic


@contextmanager
def failing_as(kind: BatchKind) -> Iterator[None]:
    """A pass whose kernels cannot be built must send its parameters, which are of `kind`, to another path."""
    try:
        yield
    except CompileError as error:
        error.kind = kind
        raise


def momentum_hyper(hyper: Hyper) -> Hyper:
    return Hyper(0.0, 0.0, False, hyper.maximize, hyper.own)


def weight_hyper(hyper: Hyper) -> Hyper:
    return hyper._replace(maximize=False, own=(0.0,) * 4)  # SGD's own four, none of which applies.
