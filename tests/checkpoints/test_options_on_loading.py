"""A checkpoint continues its run: options that the new optimizer states win, and the others are loaded."""

import copy
import pickle
import sys
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from support import FOREACH, assert_same_bits, clones, everything, internals, params_of, refused, through_file

import torch_ext_optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROUNDING, MASTERS, NEAREST = (
    {"stochastic_rounding": True},
    {"master_weights": True},
    {"stochastic_rounding": False},
)
BITS_8, BITS_16, BITS_32 = ({"state_bits": bits} for bits in (8, 16, 32))
AVERAGE = {"ema_decay": 0.5}


def make(kind, params, group_keys=(), **options):
    """Only the first of the two groups has keys of its own."""
    groups = [{"params": params[:1], **dict(group_keys)}, {"params": params[1:]}]
    return FOREACH.make(kind, groups, **options)


def trained(kind, dtype, group_keys=(), **options):
    optimizer = make(kind, [FOREACH.param(4, 9, dtype=dtype) for _ in range(2)], group_keys, **options)
    FOREACH.train(optimizer, params_of(optimizer))
    return optimizer


def saved_by(optimizer, with_record=True):
    checkpoint = through_file(optimizer.state_dict())
    return checkpoint if with_record else dict(checkpoint)


def resumed(source, group_keys=(), with_record=True, **options):
    optimizer = make(type(source).__name__, clones(params_of(source)), group_keys, **options)
    optimizer.load_state_dict(saved_by(source, with_record))
    return optimizer


def assert_go_on_alike(*optimizers):
    for optimizer in optimizers:
        torch.manual_seed(5)
        FOREACH.train(optimizer, params_of(optimizer))
    assert_same_bits(*map(everything, optimizers))


def state_keys(optimizer):
    return [set(optimizer.state[param]) - {"step"} for param in params_of(optimizer)]


SAVED_RUNS = [
    *((kind, dtype, {}) for kind in ("SGD", "AdamW", "Muon") for dtype in (BF16, FP16)),
    *((kind, BF16, each) for kind in ("SGD", "AdamW", "Muon") for each in (MASTERS, ROUNDING, NEAREST)),
    ("AdamW", BF16, MASTERS | BITS_8 | AVERAGE),
    ("AdamW", FP16, MASTERS | BITS_16),
    ("AdamW", BF16, BITS_32),
    ("Adam", FP32, {"eps_hat": True, "eps": 0.1}),
    ("SGD", FP32, {"lr_in_momentum": True}),
    ("SGD", BF16, {"momentum": 0}),
    ("SGD", FP32, {"max_grad_norm": 0.1, "max_grad_value": 0.01, "skip_nonfinite": True}),
    ("Muon", FP32, AVERAGE | BITS_16),
]


@pytest.mark.parametrize(("kind", "dtype", "options"), SAVED_RUNS, ids=str)
def test_a_resume_that_states_nothing_goes_on_exactly(kind, dtype, options):
    source = trained(kind, dtype, **options)
    optimizer = resumed(resumed(source))  # The second checkpoint must hold what the first one gave.
    assert repr(optimizer) == repr(source)
    assert_go_on_alike(optimizer, source)


@pytest.mark.parametrize(
    "keys", [MASTERS | BITS_32, {"ema_decay": 0.9}, {"ema_decay": None}, NEAREST], ids=str
)
@pytest.mark.parametrize("repeats_the_arguments", [False, True])
def test_a_groups_own_keys_are_loaded_too(keys, repeats_the_arguments):
    arguments = ROUNDING | BITS_8 | AVERAGE
    source = trained("AdamW", BF16, keys, **arguments)
    assert_go_on_alike(resumed(source, **(arguments if repeats_the_arguments else {})), source)


def test_muons_layout_keys_are_loaded_unless_they_are_stated():
    source = trained("Muon", FP32, {"transposed": True, "split_sizes": (5, 4)})
    assert resumed(source, {"split_sizes": None}).param_groups[0]["split_sizes"] is None
    assert_go_on_alike(resumed(source), source)


@pytest.mark.parametrize("with_record", [True, False])
@pytest.mark.parametrize("saved_as_keys", [False, True])
@pytest.mark.parametrize(
    ("stated", "keys"),
    [
        ({"master_weights": False}, {"packed_moments", "ema_weight"}),
        (ROUNDING, {"packed_moments", "ema_weight"}),
        ({"state_bits": None}, {"exp_avg", "exp_avg_sq", "master_residual", "ema_weight"}),
        ({"ema_decay": None}, {"packed_moments", "master_residual"}),
    ],
    ids=["no masters", "rounding", "usual state", "no average"],
)
def test_a_stated_option_wins_even_if_it_is_off(stated, keys, saved_as_keys, with_record):
    options = MASTERS | BITS_8 | AVERAGE
    source = trained("AdamW", BF16, options) if saved_as_keys else trained("AdamW", BF16, **options)
    decay = {} if with_record else AVERAGE
    by_argument = resumed(source, with_record=with_record, **decay | stated)
    by_key = resumed(source, stated, with_record, **decay)
    for optimizer in (by_argument, by_key):
        FOREACH.train(optimizer, params_of(optimizer), 1)
        assert state_keys(optimizer)[0] == keys


def test_stated_clipping_wins_and_the_programs_options_are_not_loaded():
    source = trained("SGD", FP32, max_grad_norm=0.1, max_grad_value=0.2, zero_grads=True)
    optimizer = torch_ext_optim.SGD([{"params": [each]} for each in params_of(source)], max_grad_norm=None)
    optimizer.load_state_dict(saved_by(source))
    assert repr(optimizer).endswith("Added options: max_grad_value=0.2\n)")


def test_what_one_checkpoint_gave_does_not_count_as_stated_against_the_next():
    optimizer = resumed(trained("AdamW", BF16, BITS_8, max_grad_norm=0.1, **MASTERS))
    plain = trained("AdamW", BF16)
    torch._foreach_copy_([param.data for param in params_of(optimizer)], params_of(plain))
    optimizer.load_state_dict(saved_by(plain))
    assert repr(optimizer) == repr(plain)
    assert_go_on_alike(optimizer, plain)


@pytest.mark.parametrize(
    ("kind", "dtype", "keys", "options"),
    [
        ("AdamW", BF16, {}, MASTERS | BITS_8),
        ("AdamW", FP16, {}, MASTERS),
        ("AdamW", BF16, {"master_weights": False, "state_bits": None}, MASTERS | BITS_8),
        ("SGD", FP32, {}, {"lr_in_momentum": True}),
    ],
    ids=str,
)
def test_without_a_record_the_states_keys_give_the_formats(kind, dtype, keys, options):
    source = trained(kind, dtype, keys, **options)
    assert_go_on_alike(resumed(source, with_record=False), source)


def test_an_average_whose_decay_is_unknown_is_refused():
    source, optimizer = trained("AdamW", FP32, **AVERAGE), trained("AdamW", FP32)
    with refused(optimizer, ValueError, "ema_weight.*ema_decay"):
        optimizer.load_state_dict(saved_by(source, with_record=False))
    assert_go_on_alike(resumed(source, with_record=False, **AVERAGE), source)


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_a_reload_without_the_record_loses_nothing(kind, is_moved):
    """As in Accelerate's `prepare`, which rebuilds the dict, and may copy the tensors to another device."""
    small = BITS_8 if kind == "AdamW" else {}
    source = trained(kind, BF16, {"ema_decay": 0.9} | BITS_32, max_grad_norm=0.1, **AVERAGE, **small)
    optimizer = resumed(source)
    optimizer.load_state_dict(saved_by(optimizer, False) if is_moved else dict(optimizer.state_dict()))
    assert repr(optimizer) == repr(source)
    assert_go_on_alike(optimizer, source)


def test_torchs_checkpoint_ends_the_options_of_an_earlier_load():
    optimizer = resumed(trained("AdamW", FP32, eps_hat=True))
    optimizer.state_dict()
    torchs = FOREACH.truth.make("AdamW", [{"params": [param]} for param in params_of(optimizer)])
    FOREACH.train(torchs, params_of(torchs))
    optimizer.load_state_dict(torchs.state_dict())
    assert "eps_hat" not in repr(optimizer)


def test_keys_that_a_program_kept_for_itself_before_the_options_existed_still_load():
    source = trained("SGD", FP32)
    checkpoint = saved_by(source, with_record=False)
    checkpoint["param_groups"][0].update(state_bits="mine", ema_decay=0.3)
    optimizer = make("SGD", clones(params_of(source)))
    optimizer.load_state_dict(checkpoint)
    assert_go_on_alike(optimizer, source)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps_hat": True}, "eps_hat=True.*another optimizer"), ({"new": 1}, "no option new"), (5, "_metadata")],
    ids=str,
)
def test_a_record_that_cannot_be_followed_is_refused(options, message):
    optimizer = trained("SGD", FP32)
    checkpoint = saved_by(optimizer)
    checkpoint._metadata["torch_ext_optim"]["options"] = options
    with refused(optimizer, ValueError, message):
        optimizer.load_state_dict(checkpoint)


def test_masters_of_another_dtype_are_refused_unless_they_are_switched_off():
    source = trained("AdamW", BF16, **MASTERS)
    with pytest.raises(ValueError, match=r"master_residual does not fit.*master_weights=False"):
        make("AdamW", clones(params_of(source), FP16)).load_state_dict(saved_by(source))
    optimizer = make("AdamW", clones(params_of(source), FP16), master_weights=False)
    optimizer.load_state_dict(saved_by(source))
    assert state_keys(optimizer) == [{"exp_avg", "exp_avg_sq"}] * 2


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_loaded_state_shares_no_memory_with_the_checkpoint(kind, impl):
    params = [impl.param(4, 9, dtype=BF16)]
    optimizer = FOREACH.make(kind, params, **AVERAGE)
    impl.train(optimizer, params)
    optimizer.state[params[0]]["mine"] = [torch.zeros(4, dtype=BF16, device=impl.device)]
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for _ in range(2):
        optimizer.load_state_dict(checkpoint)
        loaded = everything(optimizer)[1:]
        assert not optimizer.state[params[0]]["mine"][0].any()
        optimizer.state[params[0]]["mine"][0].add_(1)
        impl.train(optimizer, params)
        optimizer.load_state_dict(checkpoint)
        assert_same_bits(everything(optimizer)[1:], loaded)


def test_a_mapped_file_can_be_saved_over(tmp_path):
    source, path = trained("AdamW", FP32), tmp_path / "run.pt"
    torch.save(source.state_dict(), path)
    optimizer = make("AdamW", clones(params_of(source)))
    mapped = torch.load(path, mmap=True)
    optimizer.load_state_dict(mapped)
    # Checked first, since saving would otherwise end the process.
    for saved, live in zip(mapped["state"].values(), optimizer.state.values()):
        assert all(saved[key].data_ptr() != live[key].data_ptr() for key in saved)
    torch.save(optimizer.state_dict(), path)
    optimizer.load_state_dict(torch.load(path))
    assert_go_on_alike(optimizer, source)


def test_state_in_shared_memory_or_already_ours_is_not_copied():
    source = trained("AdamW", BF16)
    tensors = [value.share_memory_() for state in source.state.values() for value in state.values()]
    other = make("AdamW", params_of(source))
    other.load_state_dict(source.state_dict())
    assert all(
        map(
            torch.Tensor.is_set_to,
            tensors,
            (each for state in other.state.values() for each in state.values()),
        )
    )
    own = trained("AdamW", BF16)
    addresses = [value.data_ptr() for state in own.state.values() for value in state.values()]
    own.load_state_dict(own.state_dict())
    assert addresses == [value.data_ptr() for state in own.state.values() for value in state.values()]


def named(*groups, prefix=""):
    torch.manual_seed(0)
    params = {name: FOREACH.param(3, dtype=BF16) for name in "abcd"}
    groups = [{"params": [(prefix + name, params[name]) for name in names]} for names in groups]
    return FOREACH.make("SGD", groups), params


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_named_parameters_in_another_order_are_matched_by_name(prefix):
    source, saved = named("ab", "cd")
    FOREACH.train(source, [saved["a"]])
    FOREACH.train(source, params_of(source))
    optimizer, live = named("ba", "cd", prefix=prefix)
    optimizer.load_state_dict(saved_by(source))
    for name in "abcd":
        assert_same_bits(
            *([*each.values()] for each in (optimizer.state[live[name]], source.state[saved[name]]))
        )
    assert optimizer.param_groups[0]["param_names"] == [f"{prefix}b", f"{prefix}a"]


@pytest.mark.parametrize("groups", [("cb", "ad"), ("cd", "ab")], ids=str)
def test_named_parameters_in_other_groups_are_refused(groups):
    (source, _), (optimizer, _) = named("ab", "cd"), named(*groups)
    with refused(optimizer, ValueError, "lists a where this optimizer has c"):
        optimizer.load_state_dict(saved_by(source))


@pytest.mark.parametrize("kind", ["SGD", "Muon"])
def test_a_count_without_its_momentum_is_refused(kind):
    optimizer = trained(kind, BF16, **ROUNDING)
    checkpoint = saved_by(optimizer)
    del checkpoint["state"][1]["momentum_buffer"]
    with refused(optimizer, ValueError, "parameter 0 of group 1: its state lacks momentum_buffer"):
        optimizer.load_state_dict(checkpoint)


def test_momentum_that_has_just_been_switched_on_is_no_half_state():
    source = trained("SGD", BF16, momentum=0, **ROUNDING)
    source.param_groups[0]["momentum"] = 0.9
    assert_go_on_alike(resumed(source), source)


def test_momentum_that_set_master_weights_made_stays_undampened_after_a_resume():
    source = make("SGD", [FOREACH.param(4, 9, dtype=BF16) for _ in range(2)], dampening=0.5, **MASTERS)
    source.set_master_weights(source.get_master_weights())
    optimizer = resumed(source)
    (param, _) = FOREACH.train(optimizer, params_of(optimizer), 1)
    assert torch.equal(optimizer.state[param]["momentum_buffer"], param.grad.float())


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("Muon", {"lr": float("nan")}),
        ("AdamW", {"lr": -1.0}),
        ("AdamW", {"eps": -1.0}),
        ("AdamW", {"maximize": "false"}),
        ("AdamW", {"betas": "(0.9, 0.95)"}),
        ("SGD", {"weight_decay": float("nan")}),
        ("SGD", {"momentum": -0.5}),
        ("SGD", {"dampening": 0.5, "nesterov": True}),
    ],
    ids=str,
)
def test_a_saved_hyperparameter_that_the_constructor_would_refuse_is_refused(kind, keys):
    optimizer = trained(kind, FP32)
    checkpoint = saved_by(optimizer)
    checkpoint["param_groups"][1].update(keys)
    with refused(optimizer, ValueError, f"group 1.*{next(iter(keys))}"):
        optimizer.load_state_dict(checkpoint)


def test_a_schedule_that_ended_below_zero_still_loads():
    source = trained("SGD", FP32)
    schedule = torch.optim.lr_scheduler.OneCycleLR(source, 0.1, total_steps=5, anneal_strategy="linear")
    for _ in range(5):
        source.step()
        schedule.step()
    assert resumed(source).param_groups[0]["lr"] == source.param_groups[0]["lr"] < 0


@pytest.mark.parametrize("how", ["as built", "loaded", "copied", "one group at a time"])
def test_an_optimizer_rebuilt_from_anothers_groups_keeps_the_options(how):
    source = trained("AdamW", BF16, max_grad_norm=0.1, eps_hat=True, **MASTERS)
    old = {"loaded": resumed, "copied": copy.deepcopy}.get(how, lambda optimizer: optimizer)(source)
    if how == "one group at a time":
        rebuilt = torch_ext_optim.AdamW(old.param_groups[:1])
        rebuilt.add_param_group(old.param_groups[1])
    else:
        rebuilt = torch_ext_optim.AdamW(old.param_groups)
    assert repr(rebuilt) == repr(source)
    assert "max_grad_norm" not in repr(torch_ext_optim.AdamW(old.param_groups, max_grad_norm=None))
    assert type(pickle.loads(pickle.dumps(old.param_groups))[0]["params"]) is list


def test_groups_of_two_optimizers_keep_their_formats_and_cannot_differ_in_clipping():
    small, exact = trained("AdamW", BF16, **BITS_8), trained("AdamW", BF16, **MASTERS)
    joined = torch_ext_optim.AdamW(small.param_groups + exact.param_groups)
    FOREACH.train(joined, params_of(joined), 1)
    assert state_keys(joined) == state_keys(small) + state_keys(exact)
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        joined.add_param_group(trained("AdamW", BF16, max_grad_norm=1.0).param_groups[0])


def test_another_family_inherits_nothing():
    assert "Added options" not in repr(torch_ext_optim.SGD(trained("AdamW", BF16, **BITS_8).param_groups))


def test_a_lazy_module_and_a_subclasss_own_tensor_can_be_saved():
    optimizer = torch_ext_optim.AdamW(torch.nn.LazyLinear(3).parameters())
    optimizer.defaults["mine"] = optimizer.param_groups[0]["mine"] = torch.ones(2)
    optimizer.load_state_dict(saved_by(optimizer))
    assert torch.equal(optimizer.param_groups[0]["mine"], torch.ones(2))


class Listed(Sequence):
    """A list as a config library gives it."""

    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize(
    ("kind", "given", "stored"),
    [
        ("AdamW", {"betas": Listed(np.float32(0.5), 0.75)}, {"betas": (0.5, 0.75)}),
        (
            "AdamW",
            {"betas": np.array([0.5, 0.75]), "amsgrad": np.True_},
            {"betas": (0.5, 0.75), "amsgrad": True},
        ),
        ("SGD", {"lr": np.float64(0.5), "nesterov": torch.tensor(True)}, {"lr": 0.5, "nesterov": True}),
        ("Muon", {"ns_steps": torch.tensor(2), "eps": torch.tensor(0.5)}, {"ns_steps": 2, "eps": 0.5}),
        (
            "Muon",
            {"ns_coefficients": Listed(*[Listed(1.5, -0.5, 0)] * 5)},
            {"ns_coefficients": ((1.5, -0.5, 0),) * 5},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
@pytest.mark.parametrize("way", ["argument", "key", "later key"])
def test_values_from_configs_are_saved_as_plain_ones(kind, given, stored, way):
    options = {"max_grad_norm": torch.tensor(2.0), "state_bits": np.int64(32), "ema_decay": np.float32(0.5)}
    arguments = options | given if way == "argument" else options
    optimizer = trained(kind, FP32, given if way == "key" else {}, **arguments)
    if way == "later key":
        optimizer.param_groups[0].update(given, initial_lr=np.float64(0.5))
    saved = saved_by(optimizer)["param_groups"][0]
    assert repr({key: saved[key] for key in stored}) == repr(stored)


@pytest.mark.parametrize(
    ("kind", "key", "text"),
    [
        ("AdamW", "betas", "(0.9, 0.95)"),
        ("AdamW", "lr", "1e-3"),
        *(
            ("Adam", key, "false")
            for key in ("amsgrad", "maximize", "decoupled_weight_decay", "fused", "foreach")
        ),
        ("Adam", "capturable", "false"),
        ("SGD", "nesterov", "false"),
        ("SGD", "master_weights", "false"),
        ("SGD", "ema_decay", "0.9"),
    ],
)
def test_text_is_refused_by_the_keys_name(kind, key, text):
    for place in ({key: text}, {"group_keys": {key: text}}):
        with pytest.raises((TypeError, ValueError), match=key):
            trained(kind, FP32, **place)
    optimizer = trained(kind, FP32)
    optimizer.param_groups[1][key] = text
    with refused(optimizer, (TypeError, ValueError), key):
        optimizer.step()


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
@pytest.mark.parametrize(
    "keys",
    [
        {"max_grad_norm": 1.0},
        {"zero_grads": True},
        {"backend": "native"},
        {"eps_hat": True},
        {"shard_group": 1},
    ],
    ids=str,
)
def test_an_option_that_cannot_act_as_a_group_key_is_refused(kind, keys):
    beside_muon = {"use_muon": False} if kind == "Muon" else {}
    with pytest.raises((TypeError, ValueError), match=next(iter(keys))):
        trained(kind, FP32, keys | beside_muon)
    optimizer = trained(kind, FP32, {"mine": "carried along", **beside_muon})
    assert resumed(optimizer, beside_muon).param_groups[0]["mine"] == "carried along"
    optimizer.param_groups[0].update(keys)
    with refused(optimizer, (TypeError, ValueError), next(iter(keys))):
        optimizer.step()


def test_an_unknown_argument_is_refused_by_name():
    for kind, name in [("SGD", "eps_hat"), ("AdamW", "max_grad_nrom"), ("Muon", "lr_in_momentum")]:
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
            trained(kind, FP32, **{name: True})


def test_the_constructors_types_list_the_table_of_options():
    options = internals.options
    for family, typed in [
        ("Adam", options.AdamOptions),
        ("SGD", options.SGDOptions),
        ("Muon", options.SharedOptions),
    ]:
        assert list(typed.__annotations__) == options.options_of(family)


def test_loading_is_linear_in_the_number_of_groups():
    def lines_run_for_each_group(count):
        params = [FOREACH.param(1) for _ in range(count)]
        source = FOREACH.truth.make("Adam", [{"params": [param]} for param in params])
        FOREACH.train(source, params, 1)
        optimizer = FOREACH.make("Adam", [{"params": [param]} for param in clones(params)])
        saved, lines, usual = source.state_dict(), 0, sys.gettrace()

        def count_line(*_):
            nonlocal lines
            lines += 1
            return count_line

        sys.settrace(count_line)
        try:
            optimizer.load_state_dict(saved)
        finally:
            sys.settrace(usual)
        assert_same_bits(everything(optimizer)[1::4], everything(source)[1::4])
        return lines / count

    assert lines_run_for_each_group(200) < 1.1 * lines_run_for_each_group(20)
