"""`eps_hat` and `lr_in_momentum`, against their formulas in fp64."""

import pytest
import torch
from support import assert_close, refused

RATES = (0.1, 0.02, 0.0, 0.3)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_eps_hat(impl, name, dtype):
    param = impl.param(50, dtype=dtype)
    optimizer = impl.make(name, [param], eps=0.01, weight_decay=0.1, eps_hat=True)
    weight, mean, square = param.detach().double().clone(), 0, 0
    for step, lr in enumerate(RATES, 1):
        optimizer.param_groups[0]["lr"] = lr
        impl.train(optimizer, [param], 1)
        grad = param.grad.double() + (0.1 * weight if name == "Adam" else 0)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        weight = weight * (1 - 0.1 * lr if name == "AdamW" else 1)
        weight -= lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * mean / (square.sqrt() + 0.01)
    assert_close([param], [weight.to(dtype)])


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.9, False), (0.9, True), (0, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_lr_in_momentum(impl, momentum, nesterov, dtype):
    param = impl.param(50, dtype=dtype)
    optimizer = impl.make(
        "SGD", [param], momentum=momentum, nesterov=nesterov, weight_decay=0.1, lr_in_momentum=True
    )
    weight, velocity = param.detach().double().clone(), 0
    for lr in RATES:
        optimizer.param_groups[0]["lr"] = lr
        impl.train(optimizer, [param], 1)
        grad = param.grad.double() + 0.1 * weight
        velocity = momentum * velocity - lr * grad
        weight += momentum * velocity - lr * grad if nesterov else velocity
    assert_close([param], [weight.to(dtype)])
    if momentum:
        assert_close([optimizer.state[param]["velocity"]], [velocity.to(dtype)])


@pytest.mark.parametrize("saved_with", [False, True])
def test_momentum_of_the_other_meaning_is_refused(impl, saved_with):
    params = [impl.param(3)]
    source = impl.make("SGD", params, lr_in_momentum=saved_with)
    impl.train(source, params, 1)
    optimizer = impl.make("SGD", params, lr_in_momentum=not saved_with)
    with refused(optimizer, ValueError, f"built with lr_in_momentum={saved_with}"):
        optimizer.load_state_dict(source.state_dict())


def test_lr_in_momentum_has_no_dampening(impl):
    with pytest.raises(ValueError, match="lr_in_momentum=True has no dampening"):
        impl.make("SGD", [{"params": [impl.param(3)], "dampening": 0.5}], lr_in_momentum=True)
