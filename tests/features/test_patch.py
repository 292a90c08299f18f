"""`torch_ext_optim.patch`: what code that names `torch.optim` sees, during it and after it."""

import abc
import contextlib
import copy
import copyreg
import importlib
import inspect
import pickle
import typing

import pytest
import torch
from support import (
    FOREACH,
    HAS_C,
    KINDS,
    assert_close,
    assert_same_bits,
    clones,
    internals,
    needs_c,
    needs_triton,
    run_python,
    through_file,
)

import torch_ext_optim
from torch_ext_optim import patch

TORCH = {kind: getattr(torch.optim, kind) for kind in KINDS}  # As code that was imported earlier holds them.
FUSED_PATH = "native" if HAS_C else "aten"


def names(kind):
    return getattr(torch.optim, kind), getattr(importlib.import_module(f"torch.optim.{kind.lower()}"), kind)


def assert_unpatched():
    for kind, original in TORCH.items():
        assert all(found is original for found in names(kind))
        assert original not in copyreg.dispatch_table


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    assert_unpatched()
    yield
    assert_unpatched()


def make(cls, *args, **kwargs):
    return cls([FOREACH.full(4, 1.0)], *args, **kwargs)


def step(optimizer):
    """Step on a gradient of norm 2, and return the parameter."""
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    optimizer.step()
    return param


def is_ours(optimizer):
    return isinstance(optimizer, torch_ext_optim.SGD | torch_ext_optim.Adam)


def test_both_of_torchs_names_give_ours_with_the_options(kind):
    start = [FOREACH.param(5), FOREACH.param(2, 3)]
    want = clones(start)
    truth = TORCH[kind](want, lr=0.1, foreach=False)
    with patch(max_grad_norm=0.5):
        optimizers = [cls(clones(start), lr=0.1) for cls in names(kind)]
    for _ in range(3):  # An optimizer outlives its patch.
        FOREACH.give_grads(want)
        for optimizer in optimizers:
            for param, source in zip(optimizer.param_groups[0]["params"], want):
                param.grad = source.grad.clone()
            optimizer.step()
        torch.nn.utils.clip_grad_norm_(want, 0.5)
        truth.step()
    for optimizer in optimizers:
        assert isinstance(optimizer, getattr(torch_ext_optim, kind))
        assert_close(optimizer.param_groups[0]["params"], want)


def test_classes_that_were_named_directly_are_left_alone(kind):
    with patch(zero_grads=True):
        assert type(make(TORCH[kind])) is TORCH[kind]
        assert step(make(getattr(torch_ext_optim, kind))).grad.all()


def test_an_option_goes_to_the_classes_that_have_it():
    with patch(momentum=0.5, amsgrad=True, decoupled_weight_decay=False, lr_in_momentum=True):
        sgd, adam, adamw = (make(getattr(torch.optim, kind)) for kind in KINDS)
    assert "velocity" in sgd.state[step(sgd)] and "amsgrad" not in sgd.defaults
    assert adam.defaults["amsgrad"] and adamw.defaults["amsgrad"] and adamw.defaults["decoupled_weight_decay"]


def test_every_argument_of_every_class_is_an_option(kind):
    _, *arguments, added = inspect.signature(getattr(torch_ext_optim, kind)).parameters.values()
    (table,) = typing.get_args(added.annotation)
    options = {name: internals.OPTIONS[name].default for name in table.__annotations__}
    with patch(**{argument.name: argument.default for argument in arguments}, **options):
        assert make(getattr(torch.optim, kind)).defaults == make(TORCH[kind]).defaults


def test_a_calls_own_arguments_win():
    with patch(lr=0.5, max_grad_norm=1.0):
        assert_close([step(make(torch.optim.SGD))], [torch.full((4,), 0.75)])
        assert_close([step(make(torch.optim.SGD, 0.25))], [torch.full((4,), 0.875)])
        assert_close([step(make(torch.optim.SGD, max_grad_norm=None))], [torch.full((4,), 0.5)])
        assert torch.optim.SGD(params=[{"params": [torch.ones(1)], "lr": 2}]).param_groups[0]["lr"] == 2


@pytest.mark.parametrize(
    ("options", "call", "path"),
    [
        ({"fused": True}, {}, FUSED_PATH),
        ({"fused": True}, {"foreach": True}, "foreach"),
        ({"fused": True}, {"differentiable": True}, "torch"),
        ({"foreach": True}, {"fused": True}, FUSED_PATH),
        ({"backend": "foreach"}, {"fused": True}, "foreach"),
        pytest.param({"backend": "native"}, {}, "native", marks=needs_c),
        pytest.param({"backend": "native"}, {"foreach": True}, "foreach", marks=needs_c),
        pytest.param({"backend": "native"}, {"fused": False}, "foreach", marks=needs_c),
        pytest.param({"backend": "native"}, {"differentiable": True}, "torch", marks=needs_c),
        pytest.param({"foreach": True}, {"backend": "native"}, "native", marks=needs_c),
        pytest.param({"backend": "triton"}, {"foreach": True}, "foreach", marks=needs_triton),
        pytest.param({"backend": "triton"}, {"fused": False}, "foreach", marks=needs_triton),
        pytest.param({"backend": "triton"}, {"differentiable": True}, "torch", marks=needs_triton),
    ],
    ids=str,
)
def test_a_call_that_picks_another_implementation_gets_it(kind, options, call, path):
    with patch(**options):
        assert [route.path for route in make(getattr(torch.optim, kind), **call).explain()] == [path]


@needs_c
@pytest.mark.parametrize("keys", [{"fused": False}, {"foreach": True}], ids=str)
@pytest.mark.parametrize("container", [list, iter])
def test_a_param_group_that_picks_another_implementation_gets_it(kind, keys, container):
    def paths(keys):
        params = [FOREACH.param(4) for _ in range(2)]
        groups = container([{"params": iter(params[:1])}, {"params": params[1:], **keys}])
        return [route.path for route in getattr(torch.optim, kind)(params=groups).explain()]

    with patch(backend="native"):
        assert paths({}) == ["native", "native"]
        assert paths(keys) == ["foreach", "foreach"]
        with pytest.raises(ValueError, match="cannot go with backend"):  # The call's own backend stays.
            getattr(torch.optim, kind)([{"params": [FOREACH.param(1)], **keys}], backend="native")


def test_an_option_that_changes_the_update_is_never_dropped():
    with (
        patch(max_grad_norm=1.0),
        pytest.raises(ValueError, match=r"differentiable.*patch added.*max_grad_norm"),
    ):
        make(torch.optim.Adam, differentiable=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_norm": 1}, TypeError, "no option 'max_norm'.*max_grad_norm"),
        ({"params": []}, TypeError, "no option 'params'"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm"),
        ({"betas": (0.9, 2.0)}, ValueError, "beta"),
        ({"betas": (0.9,)}, ValueError, "betas takes 2 values"),
        ({"momentum": -1}, ValueError, "momentum"),
        ({"state_bits": 8, "amsgrad": True}, ValueError, "AMSGrad"),
        ({"fused": True, "foreach": True}, RuntimeError, "fused"),
    ],
)
def test_bad_options_are_refused_before_anything_is_patched(options, error, message):
    with pytest.raises(error, match=message):
        patch(**options)


def test_a_value_that_only_some_classes_take_is_refused_by_the_others():
    with patch(state_bits=8):
        optimizer = make(torch.optim.AdamW)
        (param,) = FOREACH.train(optimizer, optimizer.param_groups[0]["params"], 1)
        assert "packed_moments" in optimizer.state[param]
        with pytest.raises(ValueError, match=r"is for Adam.*patch added"):
            make(torch.optim.SGD)


def test_an_inner_patch_picks_the_implementation():
    with patch(fused=True), patch(foreach=True):
        defaults = make(torch.optim.Adam).defaults
    assert (defaults["foreach"], defaults["fused"]) == (True, None)


def test_patches_nest_and_come_off_in_any_order():
    def defaults():
        found = make(torch.optim.SGD).defaults
        return found["lr"], found["momentum"]

    with patch(lr=1, momentum=0.5) as outer:
        with patch(lr=2):
            assert defaults() == (2, 0.5)
        assert defaults() == (1, 0.5)
        with patch(lr=3):
            outer.undo()
            outer.undo()
            assert defaults() == (3, 0)
        assert_unpatched()


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), patch():
        raise KeyError


def test_a_name_imported_under_a_patch_follows_the_patch_in_force(kind):
    with patch(lr=1):
        kept = getattr(torch.optim, kind)
    after = make(kept)
    assert type(after) is TORCH[kind] and after.defaults == make(TORCH[kind]).defaults
    with patch(lr=2):
        assert is_ours(make(kept)) and make(kept).defaults["lr"] == 2


def test_type_checks_answer_as_they_do_without_it():
    def family(classes):
        return [*classes, *(type("Child", (cls,), {}) for cls in classes)]

    before = family([*TORCH.values(), torch.optim.RMSprop])
    with patch():
        during = family([*(getattr(torch.optim, kind) for kind in KINDS), torch.optim.RMSprop])
        for candidates in (before, during):
            for candidate, plain in zip(candidates, before):
                optimizer = make(candidate)
                for held in (before[:4], during[:4]):
                    want = [issubclass(plain, cls) for cls in before[:4]]
                    assert [issubclass(candidate, cls) for cls in held] == want
                    assert [isinstance(optimizer, cls) for cls in held] == want
                    exact = {cls: index for index, cls in enumerate(held)}
                    assert exact.get(type(optimizer)) == (
                        before.index(plain) if plain in before[:4] else None
                    )
        assert not isinstance(make(torch.optim.SGD), during[4])
        assert torch.optim.Adam != torch.optim.AdamW


def test_a_config_parser_sees_torchs_name_and_signature(kind):
    with patch(max_grad_norm=1.0):
        cls = getattr(torch.optim, kind)
        assert repr(cls) == repr(TORCH[kind])
        assert inspect.signature(cls) == inspect.signature(TORCH[kind])


def test_a_subclass_is_ours_and_gets_the_options():
    with patch(max_grad_norm=1.0, lr=9):

        class Halved(torch.optim.SGD, abc.ABC):
            def __init__(self, params, lr):
                super().__init__(params, lr / 2)

            def step(self):
                super().step()
                self.stepped = True

        optimizer = make(Halved, 1.0)
    assert_close([step(optimizer)], [torch.full((4,), 0.75)])
    assert optimizer.stepped
    assert_close([step(make(Halved, 1.0))], [torch.full((4,), 0.5)])


@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1.0}, {"max_grad_norm": None, "backend": "foreach"}], ids=str
)
def test_a_subclass_that_never_calls_our_step_cannot_have_our_options(options):
    with patch(**options):

        class Own(torch.optim.SGD):
            def step(self):
                (group,) = self.param_groups
                group["params"][0].data -= group["lr"] * group["params"][0].grad

        optimizer = make(Own, lr=0.0)
    step(optimizer)  # As at the start of a warm-up.
    optimizer.param_groups[0]["lr"] = 1.0
    refusal = pytest.raises(RuntimeError, match=r"cannot apply max_grad_norm, because Own\.step")
    with refusal if options["max_grad_norm"] else contextlib.nullcontext():
        step(optimizer)


def test_a_subclass_may_call_our_step_only_at_times():
    with patch(max_grad_norm=1.0):

        class Accumulating(torch.optim.SGD):
            calls = 0

            def step(self):
                self.calls += 1
                if self.calls == 2:
                    super().step()
                if self.calls == 3:
                    self.param_groups[0]["params"][0].data /= 2

        optimizer = make(Accumulating, lr=1.0)
    assert [step(optimizer)[0].item() for _ in range(3)] == pytest.approx([1, 0.5, 0.25], abs=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{"max_grad_value": 1.0}, {"lr": 0.5}], ids=str)
def test_torchs_functional_twin_is_refused_while_there_are_options(kind, options):
    """`ZeroRedundancyOptimizer(overlap_with_ddp=True)` takes its optimizer from the same table."""
    from torch.distributed.optim import as_functional_optim

    with patch(fused=True):
        twin = type(as_functional_optim(getattr(torch.optim, kind)))
        with patch(**options), pytest.raises(RuntimeError, match=f"{next(iter(options))}.*overlap_with_ddp"):
            as_functional_optim(getattr(torch.optim, kind))
    assert type(as_functional_optim(TORCH[kind])) is twin


def test_deepspeeds_own_optimizer_is_refused_while_there_are_added_options():
    """For offloading, Accelerate builds it from our param groups. The real class would be compiled first."""
    cls = type("DeepSpeedCPUAdam", (TORCH["Adam"],), {"__module__": "deepspeed.ops.adam.cpu_adam"})
    with patch(lr=0.5, fused=False):
        with patch(ema_decay=0.5):
            optimizer = cls(make(torch.optim.Adam).param_groups)
            with pytest.raises(RuntimeError, match=r"ema_decay, because DeepSpeedCPUAdam.*zero_force_ds_cpu"):
                step(optimizer)
        assert_close([step(optimizer)], [torch.full((4,), 0.5)])


@pytest.mark.parametrize(
    ("options", "weight"), [({}, 0.5), ({"max_grad_norm": None}, 0.0), ({"max_grad_norm": 0.5}, 0.75)]
)
def test_a_patchs_options_count_as_stated_and_the_others_come_from_a_checkpoint(options, weight):
    saved = through_file(make(torch_ext_optim.SGD, lr=1.0, max_grad_norm=1.0, ema_decay=0.5).state_dict())
    with patch(**options):
        optimizer = make(torch.optim.SGD)
        optimizer.load_state_dict(saved)
    assert_close([step(optimizer)], [torch.full((4,), weight)])
    assert optimizer.ema_decay == 0.5


def test_step_hooks_fire_once(kind):
    fired = []
    with patch():
        for cls in (getattr(torch_ext_optim, kind), getattr(torch.optim, kind)):
            optimizer = make(cls)
            optimizer.register_step_post_hook(lambda *_: fired.append(1))
            step(optimizer)
    assert fired == [1, 1]


def test_checkpoints_go_both_ways(kind):
    options = {"momentum": 0.9} if kind == "SGD" else {}
    with patch(skip_nonfinite=True):
        first, last = (make(getattr(torch.optim, kind), lr=0.1, **options) for _ in range(2))
    middle, truth = (make(TORCH[kind], lr=0.1, foreach=False, **options) for _ in range(2))
    weights = step(first)
    for source, target in ((first, middle), (middle, last)):
        target.load_state_dict(through_file(source.state_dict()))
        target.param_groups[0]["params"][0].data.copy_(weights)
        weights = step(target)
    assert_close([weights], [[step(truth) for _ in range(3)][-1]])
    assert is_ours(last) and last.grad_norm == 2


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "pickle-0": lambda value: pickle.loads(pickle.dumps(value, 0)),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_copies_keep_their_kind_and_their_own_options(kind, copier):
    with patch(max_grad_norm=1.0):
        ours = make(getattr(torch.optim, kind))
    with patch(zero_grads=True):
        copies, torchs = [copier(ours)], copier(make(TORCH[kind]))
    for each in [*copies, copier(ours)]:
        assert type(each) is getattr(torch_ext_optim, kind)
        assert step(each).grad.all() and each.grad_norm == 2
    assert type(torchs) is TORCH[kind]
    assert_same_bits([step(torchs)], [step(make(TORCH[kind]))])


def test_pickles_of_torchs_optimizer_and_of_the_class_do_not_name_this_package(kind):
    with patch():
        saved = pickle.dumps((make(TORCH[kind]), getattr(torch.optim, kind)))
    optimizer, cls = pickle.loads(saved)
    assert type(optimizer) is cls is TORCH[kind] and b"torch_ext_optim" not in saved


def test_a_subclass_unpickles_whether_or_not_it_was_pickled_under_a_patch(monkeypatch):
    def define():
        cls = type("Custom", (torch.optim.SGD,), {"__module__": __name__})
        monkeypatch.setitem(globals(), "Custom", cls)
        return cls

    without = pickle.dumps(make(define(), lr=0.5))
    with patch(max_grad_norm=1.0):
        under = pickle.dumps(make(define(), lr=0.5))
        assert_close([step(pickle.loads(without))], [torch.full((4,), 0.5)])
        assert_close([step(pickle.loads(under))], [torch.full((4,), 0.75)])
        plain = pickle.dumps(make(define(), lr=0.5, max_grad_norm=None))
    define()
    assert_close([step(pickle.loads(plain))], [torch.full((4,), 0.5)])
    with pytest.raises(RuntimeError, match=r"cannot apply max_grad_norm.*pickled under a patch"):
        pickle.loads(under)


LOAD = """
import sys, torch
before = dict(vars(torch.optim))
optimizer = torch.load(sys.argv[1], weights_only=False)
assert "torch_ext_optim" in sys.modules and vars(torch.optim) == before and type(torch.optim.SGD) is type
(param,) = optimizer.param_groups[0]["params"]
param.grad = torch.ones(4)
optimizer.step()
print(type(optimizer).__module__, f"{param[0]:.4f}")
"""


@pytest.mark.slow
def test_a_pickle_loads_in_a_process_that_only_imports_the_package(tmp_path):
    with patch(max_grad_norm=1.0):
        torch.save(make(torch.optim.SGD, lr=0.5), tmp_path / "optimizer.pt")
    assert run_python("-c", LOAD, tmp_path / "optimizer.pt").split() == ["torch_ext_optim.sgd", "0.7500"]
