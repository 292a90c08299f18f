"""Whatever the user does between steps takes effect, and nothing that they drop is kept alive."""

import gc
import weakref

import pytest
import torch
from support import assert_agrees, everything, internals, refused
from torch import nn


@pytest.fixture(params=["native-check", "python-check"])
def each_check(request, monkeypatch):
    if request.param == "python-check":
        monkeypatch.setattr(internals.torch_private, "tensor_guard", lambda tensors: None)


def slot(optimizer, param):
    return "exp_avg" if "exp_avg" in optimizer.state[param] else "momentum_buffer"


def each_tensor(optimizer, param):
    return [param, *(value for key, value in optimizer.state[param].items() if key != "step")]


def swap_data(side, optimizer, param):
    old, param.data = param.data, side.randn(4, 4)
    return old


def swap_state_data(side, optimizer, param):
    tensor = optimizer.state[param][slot(optimizer, param)]
    old, tensor.data = tensor.data, side.randn(4, 4)
    return old


def replace_state_entry(side, optimizer, param):
    state, key = optimizer.state[param], slot(optimizer, param)
    old, state[key] = state[key], side.randn(4, 4)
    return old


def transpose_param_in_place(side, optimizer, param):
    param.data = param.data.t()


def transpose_state_in_place(side, optimizer, param):
    optimizer.state[param][slot(optimizer, param)].t_()


def shrink_at_the_same_address(side, optimizer, param):
    old = param.data
    for tensor in each_tensor(optimizer, param):
        tensor.data = tensor.data[:2]
    return old


def cast_everything(side, optimizer, param):
    for tensor in each_tensor(optimizer, param):
        tensor.data = (tensor.data * 8).round().abs().double()


def free_and_refill_storage(side, optimizer, param):
    for tensor in each_tensor(optimizer, param):
        values = tensor.detach().clone()
        tensor.untyped_storage().resize_(0)
        squatter = torch.zeros_like(values)
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.data.copy_(values)
    return squatter


def offload_and_return(side, optimizer, param):
    for device in ("cpu", side.device):
        for state in optimizer.state.values():
            state.update({key: value.to(device, copy=True) for key, value in state.items()})


def delete_state(side, optimizer, param):
    del optimizer.state[param]


def reassign_all_state(side, optimizer, param):
    optimizer.state = type(optimizer.state)(dict, reversed(optimizer.state.items()))


def exchange_states(side, optimizer, param):
    first, second = optimizer.state
    optimizer.state[first], optimizer.state[second] = optimizer.state[second], optimizer.state[first]


def replace_parameter(side, optimizer, param):
    optimizer.param_groups[0]["params"][0] = side.param(4, 4)
    return param


def move_to_a_new_group(side, optimizer, param):
    optimizer.param_groups[0]["params"].pop(0)
    optimizer.add_param_group({"params": [param], "lr": 0.5})


def edit_step_in_place(side, optimizer, param):
    optimizer.state[param].get("step", torch.zeros(())).fill_(40)


def swap_step_data(side, optimizer, param):
    step = optimizer.state[param].get("step", torch.zeros(()))
    step.data = torch.full_like(step, 40)


def swap_contents(side, optimizer, param):
    other = side.randn(4, 4)
    torch.utils.swap_tensors(optimizer.state[param][slot(optimizer, param)], other)
    return other


def copy_on_write(side, optimizer, param):
    return torch._lazy_clone(param.detach())


def move_to_shared_memory(side, optimizer, param):
    for tensor in (param, *optimizer.state[param].values()):
        tensor.share_memory_()


EDITS = [
    swap_contents,
    copy_on_write,
    move_to_shared_memory,
    swap_data,
    swap_state_data,
    replace_state_entry,
    transpose_param_in_place,
    transpose_state_in_place,
    shrink_at_the_same_address,
    cast_everything,
    free_and_refill_storage,
    offload_and_return,
    delete_state,
    reassign_all_state,
    exchange_states,
    replace_parameter,
    move_to_a_new_group,
    edit_step_in_place,
    swap_step_data,
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_edit_takes_effect(impl, name, edit, each_check):
    def story(side):
        params = [side.param(4, 4), side.param(4, 4)]
        optimizer = side.make(name, params)
        side.train(optimizer, params, 2)
        optimizer.zero_grad()
        bystander = edit(side, optimizer, params[0])
        side.train(optimizer, [param for group in optimizer.param_groups for param in group["params"]], 2)
        return everything(optimizer) + ([] if bystander is None else [bystander])

    assert_agrees(impl, story)


def test_a_step_count_can_be_set_to_a_number(impl):
    def story(side):
        params = [side.param(3)]
        optimizer = side.make("Adam", params)
        side.train(optimizer, params, 1)
        optimizer.state[params[0]]["step"] = torch.tensor(40.0) if side.is_truth else 40
        side.train(optimizer, params, 2)
        return everything(optimizer)

    assert_agrees(impl, story)


def _shrink_grad(param, state):
    param.grad.data = param.grad.data[:2]


def _free_under_an_offset_grad(param, state):
    param.grad = param.new_ones(1028)[1024:]
    param.grad.untyped_storage().resize_(0)


def _shrink_param(param, state):
    param.data = param.data[:2]
    param.grad = param.grad[:2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_shrink_grad, "the gradient has shape"),
        (_shrink_param, "exp_avg has shape"),
        (lambda param, state: state.pop("exp_avg"), "its state lacks exp_avg"),
        (lambda param, state: state.update(exp_avg=state["exp_avg"].int()), "exp_avg has dtype torch.int32"),
        (lambda param, state: param.grad.untyped_storage().resize_(0), "gradient has been freed"),
        (_free_under_an_offset_grad, "gradient has been freed"),
    ],
)
def test_tensors_that_no_longer_fit_are_refused(impl, damage, message, each_check):
    params = [impl.param(4, dtype=torch.float64), impl.param(4)]
    optimizer = impl.make("Adam", params)
    impl.train(optimizer, params, 2)
    damage(params[1], optimizer.state[params[1]])
    with refused(optimizer, RuntimeError, message):
        optimizer.step()


@pytest.mark.parametrize("away", ["meta", "freed"])
def test_state_that_is_still_offloaded_matters_only_with_a_gradient(impl, away):
    params = [impl.param(4), impl.param(4)]
    optimizer = impl.make("Adam", params)
    impl.train(optimizer, params, 1)
    state = optimizer.state[params[1]]
    if away == "meta":
        state["exp_avg"] = state["exp_avg"].to("meta")
    else:
        state["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0: .*exp_avg (is on meta|has been freed)"):
        optimizer.step()
    params[1].grad = None
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [2, 1]


def test_dropped_tensors_are_freed_at_once(impl, kind):
    params = [impl.param(9), impl.param(9, dtype=torch.bfloat16), impl.param(9, dtype=torch.complex64)]
    optimizer = impl.make(kind, params, max_grad_norm=1.0, zero_grads=True, master_weights=True)
    gc.disable()
    try:
        for steps in (1, 2):
            impl.train(optimizer, params, steps)
            tensors = [t for p in params for t in (p.grad, *each_tensor(optimizer, p))]
            memory = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
            assert all(reference() is not None for reference in memory)
            del tensors
            optimizer.zero_grad()
            optimizer.state.clear()
            for param in params:
                param.data = param.data.clone()
            assert all(reference() is None for reference in memory)
    finally:
        gc.enable()


def test_parameters_can_be_swapped_by_module_conversion(impl, kind):
    def story(side):
        model = nn.Linear(3, 2).to(side.device)
        optimizer = side.make(kind, model.parameters())
        side.train(optimizer, list(model.parameters()), 1)
        torch.utils.swap_tensors(model.weight, side.param(2, 3))
        return side.train(optimizer, list(model.parameters()), 1)

    assert_agrees(impl, story)


def test_a_sparse_buffer_takes_its_parameters_order(impl):
    param = nn.Parameter(torch.zeros(3, 2, device=impl.device).t())
    param.grad, buffer = torch.zeros_like(param), impl.randn(2, 3)
    optimizer = impl.make("SGD", [param], lr=1.0, momentum=0.5)
    optimizer.state[param]["momentum_buffer"] = buffer.to_sparse()
    optimizer.step()
    assert torch.equal(param, -0.5 * buffer)
