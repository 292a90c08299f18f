"""A doubtful group, gradient or state is refused by name, and nothing has changed by then."""

import pytest
import torch
from support import FOREACH, refused
from support.muon_formula import by_rule, make_muon, small_model
from torch import nn

import torch_ext_optim

# Polar Express, cut to too few digits: the first step overshoots the range of the second.
UNSAFE_STEPS = [(8.3, -23.5, 17.3), (4.1, -2.9, 0.55), (3.9, -2.9, 0.55), (3.3, -2.5, 0.51)]
# The keys that a group of one 6 by 4 matrix cannot have, each with what the error says.
BAD_KEYS = [
    ({"split_sizes": (2, 2)}, "split_sizes=.2, 2. do not add up to its 6 outputs"),
    ({"split_sizes": (3, 3), "transposed": True}, "do not add up to its 4 outputs"),
    ({"split_sizes": (6, 0)}, "split_sizes must list"),
    ({"split_sizes": 3}, "split_sizes must list"),
    ({"split_sizes": (2.5, 3.5)}, "split_sizes must list"),
    ({"flatten": "yes"}, "flatten must be True or False"),
    ({"transposed": "False"}, "transposed must be True or False"),
    ({"use_muon": "False"}, "use_muon must be True or False"),
    ({"use_muon": None}, "use_muon must be True or False"),
    ({"adjust_lr_fn": "match_rms_adam"}, "adjust_lr_fn='match_rms_adam' is not supported"),
    ({"adjust_lr_fn": max}, "adjust_lr_fn=.* is not supported"),
    ({"ns_steps": 100}, "ns_steps must be"),
    ({"ns_steps": -1}, "ns_steps must be"),
    ({"ns_coefficients": (1.5, -0.5)}, "ns_coefficients must be exactly 3"),
    ({"ns_coefficients": (1.5, -0.5, torch.nan)}, "ns_coefficients must be exactly 3"),
    ({"ns_coefficients": [(1.5, -0.5, 0.0)] * 4}, "lists 4 steps, but ns_steps is 5"),
    ({"ns_coefficients": UNSAFE_STEPS, "ns_steps": 4}, "safety factor"),
    ({"ns_coefficients": (3.0, -4.0, 2.0)}, "5 steps of the iteration blow up"),
    ({"ns_coefficients": "210"}, "ns_coefficients must be exactly 3"),
    ({"ns_steps": "5"}, "ns_steps must be"),
    ({"split_sizes": "33"}, "split_sizes must list"),
    ({"split_sizes": (1,) * 100_000}, r"split_sizes=\(1, 1, 1, 1, 1, 1, \.\.\.\) do not add up"),
    ({"maximize": "false"}, "maximize must be True or False"),
    ({"nesterov": "false"}, "nesterov must be True or False"),
    ({"eps": -1e-7}, "eps must be a number that is not negative"),
    ({"state_bits": 8}, "state_bits=8 is for .* use_muon=False"),
]
BAD_NEW_KEYS = [
    ({"algorithm": "adamw"}, "algorithm='adamw' is another library's"),
    ({"algorithm": "lion", "use_muon": False}, "algorithm='lion' is another library's"),
    ({"use_fallback": True}, "use_fallback=True is another library's"),
    ({"use_adamw": True}, "use_adamw=True is another library's"),
    ({"differentiable": True}, "no differentiable step"),
    ({"max_grad_norm": 1.0}, "applies to the whole optimizer"),
]


def trained(impl):
    """The last group's only parameter is a 6 by 4 matrix. All parameters have new gradients."""
    params = [*small_model(impl), impl.param(6, 4, dtype=torch.float64)]
    optimizer = make_muon(impl, [*by_rule(params[:-1]), {"params": params[-1:]}])
    impl.train(optimizer, params, 1)
    impl.give_grads(params)
    return optimizer, params


@pytest.mark.parametrize(("keys", "message"), BAD_KEYS + BAD_NEW_KEYS)
def test_a_new_group_with_doubtful_keys_is_refused(keys, message):
    optimizer, _ = trained(FOREACH)
    with refused(optimizer, ValueError, message):
        optimizer.add_param_group({"params": [FOREACH.param(6, 4)], **keys})


@pytest.mark.parametrize(("keys", "message"), BAD_KEYS)
def test_doubtful_keys_that_are_set_later_are_refused_by_the_step(keys, message):
    optimizer, _ = trained(FOREACH)
    optimizer.param_groups[-1].update(keys)
    with refused(optimizer, (ValueError, RuntimeError), message):
        optimizer.step()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(5), r"shape \(5,\).* use_muon=False"),
        (torch.ones(()), r"shape \(\).* only matrices"),
        (torch.ones(2, 3, 4), r"shape \(2, 3, 4\).* must set flatten"),
        (torch.ones(2, 2, dtype=torch.complex64), "complex"),
    ],
    ids=["vector", "scalar", "three-dimensions", "complex"],
)
def test_a_parameter_that_is_no_matrix_is_refused_by_name(tensor, message):
    params = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(tensor)]
    with pytest.raises(ValueError, match=f"layer.odd: .*{message}"):
        torch_ext_optim.Muon(zip(["layer.weight", "layer.odd"], params))
    with pytest.raises(ValueError, match=f"parameter 1 of group 0: .*{message}"):
        torch_ext_optim.Muon(params)


def test_names_that_no_longer_match_their_parameters_are_not_used():
    """ZeroRedundancyOptimizer cuts a group's parameters, and leaves its names whole."""
    group = {"params": [nn.Parameter(torch.ones(5))], "param_names": ["weight", "bias"]}
    with pytest.raises(ValueError, match="cannot take parameter 0 of group 0"):
        torch_ext_optim.Muon([group])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": -1.0}, "Learning rate should be >= 0"),
        ({"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
        ({"momentum": -0.1}, "momentum should be >= 0"),
        ({"weight_decay": -0.1}, "weight decay should be >= 0"),
        ({"adjust_lr_fn": "rms"}, "not supported"),
    ],
)
def test_muon_refuses_the_arguments_that_torch_refuses(arguments, message):
    for module in (torch_ext_optim, torch.optim):
        with pytest.raises(ValueError, match=message):
            module.Muon([nn.Parameter(torch.ones(2, 2))], **arguments)


def test_a_lazy_matrix_is_checked_once_it_has_a_shape():
    model = nn.LazyLinear(3)
    optimizer = torch_ext_optim.Muon(model.named_parameters())
    model(torch.ones(2, 4)).sum().backward()
    with refused(optimizer, (ValueError, RuntimeError), "bias.* only matrices"):
        optimizer.step()


def _sparse_gradient(optimizer, param):
    param.grad = param.grad.to_sparse()


def _flattened(optimizer, param):
    param.data = param.data.flatten()
    param.grad = torch.ones_like(param)


def _misshapen_momentum(optimizer, param):
    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param.T)


def _momentum_in_the_weight(optimizer, param):
    optimizer.state[param]["momentum_buffer"] = param.detach()


def _moved_to_adamw(optimizer, param):
    optimizer.param_groups[1]["params"].append(optimizer.param_groups.pop()["params"][0])


def _given_adamws_state(optimizer, param):
    optimizer.state[param] = {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}


def _switched_to_adamw(optimizer, param):
    optimizer.param_groups[-1]["use_muon"] = False


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse_gradient, "does not support sparse gradients"),
        (_flattened, "only matrices"),
        (_misshapen_momentum, r"momentum_buffer has shape \(4, 6\)"),
        (_momentum_in_the_weight, "the same memory"),
        (_moved_to_adamw, "its state is Muon's momentum_buffer"),
        (_given_adamws_state, "its state is AdamW's"),
        (_switched_to_adamw, "use_muon=False .* add_param_group"),
    ],
)
def test_a_fault_in_the_last_matrix_stops_the_whole_step(impl, spoil, message):
    optimizer, params = trained(impl)
    spoil(optimizer, params[-1])
    with refused(optimizer, (ValueError, RuntimeError), message):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_betas_without_use_muon_warn_that_the_group_is_not_adamws():
    group = {"params": [FOREACH.param(4, 3)], "betas": (0.9, 0.95)}
    FOREACH.make("Muon", [group | {"use_muon": True}])
    with pytest.warns(UserWarning, match="betas, which Muon ignores"):
        FOREACH.make("Muon", [group])
