"""`ema_decay`, against an fp64 average."""

import copy
import pickle

import pytest
import torch
from support import (
    FOREACH,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    params_of,
    refused,
    through_file,
)
from support.interrupts import InterruptAt
from torch import nn

BF16 = torch.bfloat16
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript"
)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {"max_grad_norm": 1.0, "zero_grads": True}),
        (torch.complex64, {}),
        (BF16, {"master_weights": True, "state_bits": 16}),
        (torch.float16, {"master_weights": True}),
    ],
    ids=str,
)
def test_it_follows_the_full_precision_weights(impl, kind, dtype, options):
    params = [
        impl.param(1100, dtype=dtype),
        nn.Parameter(impl.randn(4, 6, dtype=dtype)[:, :3]),
        impl.param(2, dtype=dtype),
    ]
    optimizer = impl.make(kind, params, ema_decay=0.9, **options)
    exact = [weight.to(torch.complex128) for weight in optimizer.get_master_weights()]
    for decay, live in [(0.0, [0]), (0.9, [0, 1]), (0.3, [1]), (0.99, [0, 1])]:
        optimizer.param_groups[0]["ema_decay"] = decay
        optimizer.zero_grad()
        impl.train(optimizer, [params[index] for index in live], 1)
        weights = optimizer.get_master_weights()
        for index in live:
            exact[index] = decay * exact[index] + (1 - decay) * weights[index].to(torch.complex128)
    averages = optimizer.get_averaged_weights()
    assert_close(
        averages, [(want if dtype.is_complex else want.real).to(like) for want, like in zip(exact, weights)]
    )


@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}], ids=str)
def test_it_sees_a_bf16_weight_before_it_is_rounded(impl, options):
    param = impl.full(5, 1.0, BF16)
    param.grad = torch.ones_like(param)
    optimizer = impl.make("SGD", [param], lr=2.0**-12, ema_decay=0.5, **options)
    optimizer.step()
    assert optimizer.get_averaged_weights()[0].tolist() == [1 - 2.0**-13] * 5


def test_it_changes_nothing_else(impl, kind):
    params, results = [impl.param(50), impl.param(50, dtype=BF16)], []
    for options in ({}, {"ema_decay": 0.9}):
        torch.manual_seed(1)
        optimizer = impl.make(kind, clones(params), master_weights=True, **options)
        impl.train(optimizer, params_of(optimizer), 2)
        results.append(optimizer.get_master_weights())
    assert_same_bits(*results)


@pytest.mark.slow
def test_a_slow_decay_stays_close_to_fp64():
    params = [FOREACH.param(256, dtype=BF16)]
    optimizer = FOREACH.make("AdamW", params, lr=1e-3, master_weights=True, ema_decay=0.9999)
    start = exact = params[0].detach().double()
    for _ in range(5000):
        FOREACH.train(optimizer, params, 1)
        exact = exact.lerp(optimizer.get_master_weights()[0].double(), 1e-4)
    assert (optimizer.get_averaged_weights()[0] - exact).norm() < 1e-3 * (exact - start).norm()


def test_sparse_gradients_advance_every_row(impl):
    param = impl.full(4, 0.0)
    optimizer = impl.make("SGD", [param], lr=1.0, momentum=0, ema_decay=0.5)
    for row in (0, 1):
        param.grad = torch.eye(4, device=impl.device)[row].to_sparse()
        optimizer.step()
    assert optimizer.get_averaged_weights()[0].tolist() == [-0.75, -0.5, 0, 0]


def test_it_starts_from_a_master_that_was_set(impl):
    param, weight = impl.param(5, dtype=BF16), impl.randn(5)
    optimizer = impl.make("Adam", [param], master_weights=True, ema_decay=1.0)
    for value in (-weight, weight):
        optimizer.set_master_weights([value])
    impl.train(optimizer, [param], 1)
    assert_same_bits(optimizer.get_averaged_weights(), [weight])


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_borrows_the_average_and_is_restored_exactly(impl, fails):
    params = [impl.param(50, dtype=dtype) for dtype in (torch.float32, BF16, torch.float16, BF16)]
    optimizer = impl.make("AdamW", params, master_weights=True, ema_decay=0.5)
    impl.train(optimizer, params[:3], 2)
    before, averages = everything(optimizer), optimizer.get_averaged_weights()
    try:
        with optimizer.averaged_weights():
            assert_same_bits(params, [average.to(param.dtype) for average, param in zip(averages, params)])
            assert_same_bits(optimizer.get_master_weights(), averages)
            assert not fails, "evaluation failed"
    except AssertionError as error:
        assert "evaluation failed" in str(error)
    assert_same_bits(everything(optimizer), before)
    optimizer.step()


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: optimizer.load_state_dict({}),
        lambda optimizer: optimizer.set_master_weights([]),
        lambda optimizer: optimizer.set_averaged_weights([]),
        lambda optimizer: optimizer.averaged_weights().__enter__(),
        lambda optimizer: optimizer.step_in_backward().__enter__(),
        pickle.dumps,
    ],
)
def test_what_would_take_the_average_for_the_weights_is_refused(action):
    params = [FOREACH.param(3)]
    optimizer = FOREACH.make("Adam", params, ema_decay=0.5)
    FOREACH.train(optimizer, params, 1)
    with optimizer.averaged_weights(), refused(optimizer, RuntimeError, r"inside .*averaged_weights"):
        action(optimizer)


def test_it_is_saved_whole(impl, kind):
    params = [impl.param(50, dtype=BF16)]
    original = impl.make(kind, params, ema_decay=0.5)
    impl.train(original, params, 2)
    original.param_groups[0]["ema_decay"] = 0.75
    loaded = impl.make(kind, clones(params))
    loaded.load_state_dict(through_file(original.state_dict(), map_location="cpu"))
    resumed = [loaded, copy.deepcopy(original)]
    for optimizer in (original, *resumed):
        torch.manual_seed(2)
        impl.train(optimizer, params_of(optimizer), 1)
    for optimizer in resumed:
        assert_same_bits(everything(optimizer), everything(original))


@pytest.mark.parametrize("decay", [-0.1, 1.5, torch.nan, True, "0.9"])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay must be"):
        FOREACH.make("SGD", [FOREACH.param(1)], ema_decay=decay)
    with pytest.raises(ValueError, match="ema_decay must be"):
        FOREACH.make("SGD", [{"params": [FOREACH.param(1)], "ema_decay": decay}])


def test_the_decay_cannot_be_assigned():
    optimizer = FOREACH.make("SGD", [FOREACH.param(1)], ema_decay=0.5)
    with pytest.raises(AttributeError, match=r'group\["ema_decay"\]'):
        optimizer.ema_decay = 0.9
    assert optimizer.ema_decay == 0.5


def test_without_the_option_there_is_no_average():
    optimizer = FOREACH.make("SGD", [FOREACH.param(1)])
    assert optimizer.ema_decay is None
    for action in (
        optimizer.get_averaged_weights,
        optimizer.averaged_weights,
        lambda: optimizer.set_averaged_weights([]),
    ):
        with pytest.raises(RuntimeError, match="needs ema_decay"):
            action()


def test_each_group_has_its_own_decay(impl):
    params = [impl.full(3, 0.0) for _ in range(3)]
    groups = [{"params": params[:1]}, {"params": params[1:2], "ema_decay": 0.25}]
    groups.append({"params": params[2:], "ema_decay": None})
    optimizer = impl.make("SGD", groups, lr=1.0, momentum=0, ema_decay=0.5)

    def averages_after_a_step():
        for param in params:
            param.grad = -torch.ones_like(param)
        optimizer.step()
        return [average[0].item() for average in optimizer.get_averaged_weights()]

    assert averages_after_a_step() == [0.5, 0.75, 1]
    assert "ema_weight" not in optimizer.state.get(params[2], {})
    optimizer.param_groups[0]["ema_decay"] = 0.0
    assert averages_after_a_step() == [2, 1.6875, 2]
    optimizer.param_groups[0]["ema_decay"] = 1.0
    assert averages_after_a_step() == [2, 2.671875, 3]
    optimizer.param_groups[0]["ema_decay"] = 1.5
    with refused(optimizer, ValueError, "ema_decay must be"):
        optimizer.step()


def trained_layer(dtype):
    layer = nn.Linear(4, 4).to(dtype)
    optimizer = FOREACH.make("SGD", layer.parameters(), ema_decay=0.5)
    FOREACH.train(optimizer, list(layer.parameters()))
    return layer, optimizer


@pytest.mark.parametrize(("dtype", "cast"), [(torch.float32, torch.float16), (BF16, torch.float16)], ids=str)
@pytest.mark.parametrize("pass_model", [True, False])
def test_a_cast_that_would_lose_the_raw_weights_is_undone_and_refused(dtype, cast, pass_model):
    layer, optimizer = trained_layer(dtype)
    before = everything(optimizer)
    with (
        pytest.raises(RuntimeError, match="was cast inside"),
        optimizer.averaged_weights(*[layer] * pass_model),
    ):
        layer.to(cast)
    assert_same_bits(everything(optimizer), before)
    optimizer.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("casts", [[torch.float64], [torch.float16, torch.float32]], ids=str)
def test_a_cast_that_can_hold_the_raw_weights_stays(casts):
    layer, optimizer = trained_layer(torch.float32)
    before = clones(layer.parameters(), casts[-1])
    with optimizer.averaged_weights():
        for dtype in casts:
            layer.to(dtype)
    assert_same_bits(list(layer.parameters()), before)


@pytest.mark.parametrize("writes", range(4))
def test_an_interrupt_at_any_write_leaves_the_raw_weights(writes):
    _, optimizer = trained_layer(torch.float32)
    before = everything(optimizer)
    with pytest.raises(KeyboardInterrupt), InterruptAt("copy_", writes), optimizer.averaged_weights():
        pass
    assert_same_bits(everything(optimizer), before)
    optimizer.step()


def test_only_a_module_can_be_given():
    layer, optimizer = trained_layer(torch.float32)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a generator"):
        optimizer.averaged_weights(layer.parameters())


def test_a_param_group_can_switch_it_on():
    param = FOREACH.full(1, 1.0)
    param.grad = torch.ones(1)
    optimizer = FOREACH.make("SGD", [{"params": [param], "ema_decay": 0.5}], lr=1.0)
    optimizer.step()
    with optimizer.averaged_weights():
        assert param == 0.5


def test_an_open_autocast_region_sees_the_swap():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    layer.weight.grad = torch.ones(1, 1)
    optimizer = FOREACH.make("SGD", layer.parameters(), lr=1.0, ema_decay=0.5)
    optimizer.step()
    with torch.autocast("cpu"):
        before = layer(torch.ones(1))
        with optimizer.averaged_weights():
            inside = layer(torch.ones(1))
        assert [before, inside, layer(torch.ones(1))] == [0, 0.5, 0]


def rename_bias(module, state_dict, prefix, metadata):
    state_dict[f"{prefix}shift"] = state_dict.pop(f"{prefix}bias")


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("given", ["model", "part", "nothing"])
def test_a_state_dict_from_the_block_keeps_the_averages(dtype, given):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.PReLU()).to(dtype)
    model[1].weight = model[0].weight
    model[1].register_state_dict_post_hook(rename_bias)
    params = list(model.parameters())
    optimizer = FOREACH.make("SGD", params, lr=0.5, ema_decay=0.5)
    FOREACH.train(optimizer, params)
    before, addresses = everything(optimizer), [param.data_ptr() for param in params]
    weight, bias, shift, slope = (average.to(dtype) for average in optimizer.get_averaged_weights())
    as_a_graph_reads_it = params[0].detach()
    with optimizer.averaged_weights({"model": model, "part": model[2]}.get(given)), torch.inference_mode():
        whole, part = model.state_dict(), model[1].state_dict()
        assert model.state_dict(keep_vars=True)["0.weight"] is params[0]
        assert_same_bits([as_a_graph_reads_it], [weight])
        assert given != "model" or [param.data_ptr() for param in params] == addresses
    assert_same_bits(everything(optimizer), before)
    assert [param.data_ptr() for param in params] == addresses
    assert model.state_dict()["0.weight"].data_ptr() == addresses[0]
    FOREACH.train(optimizer, params)
    assert_same_bits([*whole.values(), *part.values()], [weight, bias, weight, shift, slope, weight, shift])
    assert whole["0.weight"].data_ptr() == whole["1.weight"].data_ptr()


def test_a_model_that_is_copied_in_the_block_owes_nothing_to_this_package():
    layer, optimizer = trained_layer(torch.float32)
    with optimizer.averaged_weights(layer):
        copied, pickled = copy.deepcopy(layer), pickle.dumps(layer)
    assert b"torch_ext_optim" not in pickled + pickle.dumps(copied)
    for each in (copied, pickle.loads(pickled)):
        assert_same_bits(list(each.state_dict().values()), optimizer.get_averaged_weights())
        assert each.state_dict()["weight"].data_ptr() == each.weight.data_ptr()


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_setting_the_averages_changes_nothing_else(impl, kind, options, earlier_steps):
    results = []
    for is_set in (False, True):
        torch.manual_seed(0)
        params = [impl.param(5, dtype=dtype) for dtype in (torch.float32, BF16, torch.float16)]
        averages, dampening = [impl.randn(5) for _ in params], {"dampening": 0.5} if kind == "SGD" else {}
        optimizer = impl.make(kind, params, ema_decay=1.0, **options, **dampening)
        impl.train(optimizer, params[:1], earlier_steps)
        if is_set:
            with torch.inference_mode():
                optimizer.set_averaged_weights(averages)
        impl.train(optimizer, params, 2)
        results.append(optimizer.get_master_weights())
    assert_same_bits(*results)
    assert_same_bits(optimizer.get_averaged_weights(), averages)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: None,
        pytest.param(lambda layer: torch.jit.trace(layer, torch.ones(4)), marks=needs_torchscript),
    ],
)
def test_the_block_works_in_inference_mode_and_on_torchscript(wrap):
    layer, optimizer = trained_layer(torch.float32)
    model, averages = wrap(layer), optimizer.get_averaged_weights()
    with torch.inference_mode(), optimizer.averaged_weights(model):
        kept = (model or layer).state_dict()
    layer(torch.ones(4, requires_grad=True)).sum().backward()
    optimizer.step()
    assert_same_bits(list(kept.values()), averages)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_submodules_state_dict_keeps_the_averages():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    optimizer = FOREACH.make("SGD", model.parameters(), ema_decay=0.5)
    FOREACH.train(optimizer, list(model.parameters()))
    with optimizer.averaged_weights(model):
        saved = model.state_dict()
    assert_same_bits(list(saved.values()), optimizer.get_averaged_weights())
