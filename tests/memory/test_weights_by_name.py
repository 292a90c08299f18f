"""Masters and averages, got and set by the model's own names."""

import copy

import pytest
import torch
from support import FOREACH, assert_same_bits, everything, refused, through_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def new_model(seed=0):
    """It has tied and frozen weights, buffers, a wrapper's prefix, and a wrapper that hides its own."""
    torch.manual_seed(seed)
    first, frozen, tied, last = (nn.Linear(4, 4) for _ in range(4))
    tied.weight, norm = first.weight, nn.BatchNorm1d(4)
    norm(torch.randn(3, 4))
    inner = nn.Sequential(first, frozen.requires_grad_(False), norm, tied, checkpoint_wrapper(last))
    return nn.ModuleDict({"module": inner})


def grouped(model, **options):
    """The groups list the parameters in the reverse of the model's order."""
    params = [param for param in model.parameters() if param.requires_grad][::-1]
    groups = [{"params": params[:3]}, {"params": params[3:]}]
    return FOREACH.make("AdamW", groups, master_weights=True, ema_decay=0.5, **options), params


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_fp32_model_goes_in_and_comes_out(dtype):
    original, model = new_model(), new_model(seed=1).to(dtype)
    optimizer, _ = grouped(model)
    optimizer.set_master_weights(original.state_dict(), model)
    saved = through_file(optimizer.get_master_weights(model))
    assert list(saved) == list(model.state_dict()) and saved._metadata == model.state_dict()._metadata
    assert saved["module.0.weight"].data_ptr() == saved["module.3.weight"].data_ptr()
    for name, entry in original.state_dict(keep_vars=True).items():
        has_master = entry.requires_grad or not entry.is_floating_point()
        assert_same_bits([saved[name]], [entry if has_master else entry.to(dtype).float()])
    new_model().load_state_dict(saved)


@pytest.mark.parametrize("what", ["master", "averaged"])
def test_each_name_gets_a_copy_of_its_own_weight(what):
    model, twin = new_model().bfloat16(), new_model()
    optimizer, params = grouped(model)
    FOREACH.train(optimizer, params)
    get = getattr(optimizer, f"get_{what}_weights")
    twin.load_state_dict(get(model))
    assert_same_bits(grouped(twin)[1], get())
    before = copy.deepcopy(model.state_dict()), everything(optimizer)
    for tensor in get(model).values():
        tensor.zero_()
    assert_same_bits(list(model.state_dict().values()), list(before[0].values()))
    assert_same_bits(everything(optimizer), before[1])


def test_averages_are_set_by_name_and_the_model_stays():
    model, source = new_model().bfloat16(), new_model(seed=1)
    (optimizer, _), before = grouped(model), copy.deepcopy(model.state_dict())
    optimizer.set_averaged_weights(source.state_dict(), model)
    assert_same_bits(optimizer.get_averaged_weights(), grouped(source)[1])
    assert_same_bits(list(model.state_dict().values()), list(before.values()))


def test_one_optimizer_may_hold_two_models():
    first, second = nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2).bfloat16()
    optimizer = FOREACH.make("SGD", [*first.parameters(), *second.parameters()], master_weights=True)
    weights, others = nn.Linear(2, 2).state_dict(), optimizer.get_master_weights(first)
    optimizer.set_master_weights(weights, second)
    assert_same_bits(optimizer.get_master_weights(), [*others.values(), *weights.values()])


@pytest.mark.parametrize("method", ["set_master_weights", "set_averaged_weights"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {name.removeprefix("module."): value for name, value in saved.items()}, "lacks.*has"),
        (lambda saved: saved | {"extra": torch.ones(1)}, "has 'extra'"),
        (lambda saved: saved | {"module.4.bias": torch.ones(3)}, r"module\.4\.bias: the weight has shape"),
        (lambda saved: saved | {"module.2.running_var": torch.ones(3)}, "running_var: the weight has shape"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(method, change, message):
    model = new_model().bfloat16()
    (optimizer, _), before = grouped(model), copy.deepcopy(model.state_dict())
    with refused(optimizer, ValueError, message):
        getattr(optimizer, method)(change(new_model(seed=1).state_dict()), model)
    assert_same_bits(list(model.state_dict().values()), list(before.values()))


def test_a_model_whose_weights_could_come_out_rounded_is_refused():
    model = new_model().bfloat16()
    optimizer, params = grouped(model)
    with pytest.raises(ValueError, match="holds none"):
        optimizer.get_master_weights(copy.deepcopy(model))
    for arguments in ((model.state_dict(),), (params, model), (model.state_dict(), model.parameters())):
        with pytest.raises(TypeError, match="model"):
            optimizer.set_master_weights(*arguments)
    model.requires_grad_()
    for get in (optimizer.get_master_weights, optimizer.get_averaged_weights):
        with pytest.raises(ValueError, match=r"module\.1\.weight is trainable"):
            get(model)
    model.register_state_dict_post_hook(lambda _, saved, *rest: saved.update({"module.0.bias": None}))
    with pytest.raises(ValueError, match=r"converts or omits module\.0\.bias"):
        optimizer.get_master_weights(model)


@pytest.mark.parametrize("method", ["set_master_weights", "set_averaged_weights"])
@pytest.mark.parametrize("last_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_list_in_the_models_order_cannot_swap_weights(method, last_dtype):
    model = nn.Sequential(*(nn.Linear(20, 20, bias=False) for _ in range(3)))
    weights = [param.detach().clone() for param in model.parameters()]
    model[:2].bfloat16(), model[2].to(last_dtype)
    groups = [{"params": model[2].parameters()}, {"params": model[:2].parameters()}]
    optimizer = FOREACH.make("SGD", groups, master_weights=True, ema_decay=0.5)
    with refused(optimizer, ValueError, "for parameter 0 of group 0 is the value of parameter 0 of group 1"):
        getattr(optimizer, method)(weights)
    for meant in ([weights[2], *weights[:2]], [weights[0], weights[0], weights[1] + 1], [weights[1] * 0] * 3):
        getattr(optimizer, method)(meant)
        assert_same_bits(getattr(optimizer, method.replace("set", "get"))(), meant)
