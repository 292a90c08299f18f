"""`with optimizer.step_in_backward()` is `backward(); step(); zero_grad()`, with few gradients alive."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from support import FOREACH, assert_same_bits, everything, internals, refused, through_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_ext_optim import SGD, patch


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch, request):
    if "real_buckets" not in request.node.name:
        monkeypatch.setattr(internals.in_backward, "BUCKET_BYTES", 600)


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.table, self.unused, self.head = nn.Embedding(23, 13), nn.Linear(2, 2), nn.Linear(13, 23)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(13, 13), nn.LayerNorm(13)) for _ in range(2))
        self.head.weight = self.table.weight

    def forward(self, tokens):
        hidden = self.table(tokens)
        for layer in self.layers:
            hidden = (
                layer(hidden)
                if self.reentrant is None
                else checkpoint(layer, hidden, use_reentrant=self.reentrant)
            )
        return self.head(hidden).float().square().mean()


def run(impl, name, model, in_backward, **options):
    torch.manual_seed(1)
    model = copy.deepcopy(model)
    params = list(model.parameters())
    optimizer = impl.make(name, [{"params": params[:4]}, {"params": params[4:], "maximize": True}], **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(2):
        first, last = torch.randint(23, (2, 5), device="cpu").to(impl.device)
        if step:  # An earlier micro-batch, which alone reaches one layer.
            (model(first) + model.unused.bias.sum()).backward()
        if in_backward:
            with optimizer.step_in_backward():
                model(last).backward()
        else:
            model(last).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert all(param.grad is None for param in params)
        scheduler.step()
    return everything(optimizer)


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("SGD", torch.float32, {"dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", torch.bfloat16, {"nesterov": True, "stochastic_rounding": True}),
        ("Adam", torch.bfloat16, {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", torch.float32, {"max_grad_value": 0.01, "ema_decay": 0.9, "zero_grads": True}),
        ("AdamW", torch.bfloat16, {"master_weights": True, "ema_decay": 0.3}),
        ("AdamW", torch.bfloat16, {"stochastic_rounding": True, "state_bits": 8}),
    ],
    ids=str,
)
def test_it_equals_an_ordinary_step_bit_for_bit(impl, name, dtype, options):
    model = Model().to(impl.device, dtype)
    assert_same_bits(run(impl, name, model, True, **options), run(impl, name, model, False, **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(impl, reentrant):
    model = Model(reentrant).to(impl.device)
    assert_same_bits(run(impl, "AdamW", model, True), run(impl, "AdamW", model, False))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_small_tensors_give_the_same_bits_in_any_company(impl, name, dtype):
    """On a CPU they share ops, and an op may treat its last few elements differently."""
    if impl.path == "triton":
        pytest.skip("the kernel has one formula for every element")
    results = []
    for in_backward in (False, True):
        torch.manual_seed(1)
        params = [impl.param(size, dtype=dtype) for size in range(1, 90)]
        options = {"master_weights": dtype is torch.bfloat16, "ema_decay": 0.9, "max_grad_value": 1.0}
        optimizer = impl.make(name, params, weight_decay=0.1, **options)
        for _ in range(3):
            loss = sum((param * impl.randn(len(param))).sum() for param in params)
            if in_backward:
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_real_buckets_are_few_and_keep_little_alive():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(20)))
    params, alive = list(model.parameters()), []
    for param in params:
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(each.grad.nbytes for each in params if each.grad is not None))
        )
    optimizer = FOREACH.make("SGD", params, momentum=0)
    with internals.calls_of(internals.planner.Planner, "build") as plans:
        for _ in range(2):
            with optimizer.step_in_backward():
                model(torch.ones(1024)).sum().backward()
    assert max(alive) < 32 << 20
    assert plans.call_count <= 6  # The second round finds the first one's.


def test_hooks_fire_once_around_the_updates(impl):
    params, seen = [impl.full(200, 1.0), impl.full(200, 1.0)], []
    optimizer = impl.make("SGD", params, lr=9.0)
    optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.5))
    optimizer.register_step_post_hook(lambda *_: seen.append([param[0].item() for param in params]))
    with optimizer.step_in_backward():
        sum(param.sum() for param in params).backward()
    assert seen == [[0.5, 0.5]]
    assert len(through_file(optimizer.state_dict())["state"]) == 2
    params[0].sum().backward()  # Outside the block, backward is as ever.
    assert params[0].grad is not None


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_share_memory_wait_for_the_end(impl):
    results = []
    for in_backward in (False, True):
        torch.manual_seed(1)
        flat, twice = impl.randn(300), impl.param(200)
        first, second = nn.Parameter(flat[:200]), nn.Parameter(flat[100:])
        optimizer = impl.make("SGD", [first, second, twice, twice], weight_decay=0.5)
        loss = (first.square().sin() * second * twice).sum()
        if in_backward:
            with optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
        results.append(everything(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize(("earlier", "cause"), [(0, "read weight after"), (1, "weight got another gradient")])
def test_a_parameter_is_never_stepped_twice(impl, earlier, cause):
    layer = nn.Linear(20, 20, bias=False).to(impl.device)
    optimizer, hidden = impl.make("Adam", layer.named_parameters()), impl.param(20)
    for _ in range(earlier):
        optimizer.step(lambda: layer(impl.randn(20)).sum().backward(), in_backward=True)
    for _ in range(2):
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    with (
        pytest.raises(RuntimeError, match=f"{cause}.*use_reentrant=False"),
        optimizer.step_in_backward(),
    ):
        hidden.sum().backward()
    assert optimizer.state[layer.weight]["step"] == earlier + 1


def test_what_an_exception_leaves_behind(impl):
    early, small, late = impl.full(200, 1.0), impl.full(2, 1.0), impl.full(200, 1.0)
    optimizer = impl.make("SGD", [early, small, late], lr=0.5, momentum=0)
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the step did not finish"))
    hidden = early * 1
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError), optimizer.step_in_backward():
        ((hidden.sum() + small.sum()) + late.sum()).backward()
    assert [(param[0].item(), param.grad is None) for param in (early, small, late)] == [
        (1, True),
        (1, False),
        (0.5, True),
    ]
    late.sum().backward()
    assert late[0] == 0.5


@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"differentiable": True}], ids=str
)
def test_options_that_need_every_gradient_are_refused(options):
    optimizer = FOREACH.make("Adam", [FOREACH.param(2)], **options)
    with refused(optimizer, RuntimeError, next(iter(options))), optimizer.step_in_backward():
        pytest.fail("the block was entered")


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_is_refused(impl, unscale_first):
    param, scaler = impl.param(3), torch.amp.GradScaler(impl.device)
    optimizer = impl.make("Adam", [param])
    with pytest.raises(RuntimeError, match="GradScaler"):
        with optimizer.step_in_backward():
            scaler.scale(param.sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)


def test_steps_and_blocks_can_alternate_but_not_nest():
    param = FOREACH.param(3)
    optimizer = FOREACH.make("Adam", [param])
    with optimizer.step_in_backward():
        param.sum().backward()
        with refused(optimizer, RuntimeError, r"step\(\) cannot be used inside"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="cannot be used inside"), optimizer.step_in_backward():
            pass
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        FOREACH.train(optimizer, [param], 1)
    assert optimizer.state[param]["step"] == 2
    assert not optimizer._step_supports_amp_scaling


def test_zero_grads_spares_a_gradient_that_backward_still_needs(impl):
    weight, shift = impl.full(200, 1.0), impl.full(200, 1.0)
    optimizer = impl.make("SGD", [weight, shift], lr=9.0, zero_grads=True)
    with optimizer.step_in_backward():
        optimizer.param_groups[0]["lr"] = 0.25
        ((weight.unsqueeze(0) * 2 + shift.unsqueeze(0)) * torch.ones_like(weight)).sum().backward()
    assert (weight.unique().tolist(), shift.unique().tolist()) == ([0.5], [0.75])


def test_parameters_that_are_cut_from_one_tensor(impl):
    first, second = map(nn.Parameter, torch.ones(400, device=impl.device).chunk(2))
    optimizer = impl.make("SGD", [first, second], lr=0.25)
    with optimizer.step_in_backward():
        (first.square() * second).sum().backward()
    assert (first.unique().tolist(), second.unique().tolist()) == ([0.5], [0.75])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.zero_grad(),
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    ],
)
def test_gradients_cannot_be_edited_after_backward(edit):
    model = torch.nn.Linear(3, 3)
    optimizer = FOREACH.make("Adam", model.parameters())
    with refused(optimizer, RuntimeError, "changed after backward"), optimizer.step_in_backward():
        model(torch.ones(3)).sum().backward()
        edit(model)


def clamp_by_assignment(params):
    for param in params:
        if param.grad is not None:
            param.grad = param.grad.clamp(-0.1, 0.1)


@pytest.mark.parametrize("edit", [clamp_by_assignment, lambda params: nn.utils.clip_grad_norm_(params, 0.1)])
@pytest.mark.parametrize("edited", [slice(0, 1), slice(1, 2), slice(2, 3), slice(None)], ids=str)
def test_an_edit_of_any_waiting_gradient_is_noticed(edit, edited):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    optimizer = FOREACH.make("Adam", model.parameters())
    with refused(optimizer, RuntimeError, "changed after backward"), optimizer.step_in_backward():
        model(torch.ones(3)).sum().backward()
        edit(list(model[edited].parameters()))


def test_clipping_is_noticed_when_the_last_gradient_fills_a_bucket():
    model = nn.Sequential(nn.Embedding(100, 3), nn.Linear(3, 3))
    optimizer = FOREACH.make("Adam", model.parameters())
    with pytest.raises(RuntimeError, match="changed after backward"), optimizer.step_in_backward():
        model(torch.tensor(0)).sum().backward()
        assert model[0].weight.grad is None
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize("size", [3, 200])
def test_two_open_blocks_cannot_share_a_parameter(size):
    shared, own = FOREACH.full(size, 1.0), FOREACH.full(size, 1.0)
    first, second = FOREACH.make("SGD", [shared], lr=1.0), FOREACH.make("SGD", [own, shared], lr=0.5)
    with (
        pytest.raises(RuntimeError, match="parameter 1 of group 0 is already in another optimizer's"),
        first.step_in_backward(),
        second.step_in_backward(),
    ):
        pytest.fail("the block was entered")
    with first.step_in_backward(), FOREACH.make("SGD", [own], lr=0.5).step_in_backward():
        (shared + own).sum().backward()
    assert (shared.unique().tolist(), own.unique().tolist()) == ([0.0], [0.5])


def test_gradients_are_freed_early_after_swap_tensors():
    param = FOREACH.full(200, 1.0)
    optimizer = FOREACH.make("SGD", [param], lr=1.0, momentum=0)
    for _ in range(3):
        with optimizer.step_in_backward():
            param.sum().backward()
            assert param.grad is None
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone()))
    assert param.unique().tolist() == [-2.0]


@pytest.mark.parametrize("in_closure", [False, True])
def test_a_step_that_finds_the_gradients_gone_is_refused(in_closure):
    """Trainer and Lightning do this if only their backward is wrapped."""
    param = FOREACH.param(3)
    optimizer = FOREACH.make("Adam", [param])

    def block():
        with optimizer.step_in_backward():
            param.sum().backward()

    with pytest.raises(RuntimeError, match=r"found no gradients.*clipping.*accumulate"):
        optimizer.step(block if in_closure else block())
    with refused(optimizer, RuntimeError, "found no gradients"):
        optimizer.step()
    assert optimizer.state[param]["step"] == 1


@pytest.mark.slow
def test_a_distributed_checkpoint_may_step_a_stateless_optimizer_between_blocks():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = nn.ParameterList([FOREACH.full(3, 0.0)])
    optimizer = FOREACH.make("SGD", model.parameters(), lr=1.0, momentum=0)
    for _ in range(2):
        with optimizer.step_in_backward():
            model[0].sum().backward()
        get_optimizer_state_dict(model, optimizer)
    assert model[0].tolist() == [-2.0] * 3


@pytest.mark.parametrize("decorator", [lambda step: step, torch.no_grad(), functools.wraps(SGD.step)])
def test_a_subclasss_step_is_never_bypassed(decorator):
    class Clamped(SGD):
        @decorator
        def step(self, *args, **kwargs):
            super().step(*args, **kwargs)
            param.data.clamp_(min=0)

    param = FOREACH.full(3, 0.5)
    optimizer = Clamped([param], lr=1.0, backend="foreach")
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with refused(optimizer, RuntimeError, r"would bypass .*in_backward=True"), optimizer.step_in_backward():
        pytest.fail("the block was entered")
    optimizer.step(lambda: param.sum().backward(), in_backward=True)
    assert param.tolist() == [0.0] * 3


def test_a_subclass_without_a_step_and_a_patched_class_can_open_a_block():
    param = FOREACH.full(3, 0.0)
    with patch(lr=1.0, backend="foreach"):
        optimizers = [cls([param]) for cls in (torch.optim.SGD, type("Child", (torch.optim.SGD,), {}))]
    for optimizer in optimizers:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with optimizer.step_in_backward():
            param.sum().backward()
    assert param.tolist() == [-2.0] * 3


def offloaded(first, weight):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], lambda packed: packed[0]):
        return first * weight.detach()


def without_grad(weight):
    with torch.no_grad():
        return weight + 0


DETACHED_USES = {
    "checkpoint": lambda first, w: checkpoint(lambda x: x * w.detach(), first, use_reentrant=False),
    "reentrant": lambda first, w: checkpoint(lambda x: x * w.detach(), first, use_reentrant=True),
    "no_grad": lambda first, w: checkpoint(lambda x: x * without_grad(w), first, use_reentrant=False),
    "hooks": offloaded,
    "data": lambda first, w: first * w.data,
}


@pytest.mark.parametrize("use", DETACHED_USES.values(), ids=DETACHED_USES)
def test_backward_cannot_read_a_stepped_weight(impl, use):
    first, weight = impl.full(200, 1.0), impl.full(200, 1.0)
    optimizer = impl.make("SGD", [("first", first), ("weight", weight)], lr=0.5, momentum=0)
    for _ in range(2):  # Catching the error does not end the watch.
        loss = (use(first, weight) * weight).sum()
        with pytest.raises(RuntimeError, match="read weight after"), optimizer.step_in_backward():
            loss.backward()
    assert first.unique().tolist() == [1.0]


def test_a_late_read_is_noticed_after_layers_are_unfrozen():
    first, weight = FOREACH.full(200, 1.0), FOREACH.full(200, 1.0).requires_grad_(False)
    optimizer = FOREACH.make("SGD", [first, weight], lr=0.5)
    with optimizer.step_in_backward():
        (first * weight.data * weight).sum().backward()
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match="read parameter 1"), optimizer.step_in_backward():
        (first * weight.data * weight).sum().backward()


def test_harmless_reads_pass():
    first, weight = FOREACH.full(200, 1.0), FOREACH.full(200, 1.0)
    optimizer = FOREACH.make("SGD", [first, weight], lr=0.25)
    hidden = checkpoint(torch.mul, first, weight.detach().clone(), use_reentrant=False)
    hidden.register_hook(lambda grad: grad + torch.zeros_like(weight.detach()) + weight.new_zeros(()))
    with optimizer.step_in_backward():
        (hidden * weight).sum().backward()
        assert (first + weight).unique().tolist() == [1.5]


def test_only_the_first_block_is_watched_and_it_takes_the_usual_paths(impl):
    params, intercepted = [impl.full(200, 1.0), impl.full(200, 1.0)], []
    first, second = (impl.make("AdamW", [param]) for param in params)
    with internals.calls_of(internals.planner.Planner, "build") as plans:
        for _ in range(2):
            with first.step_in_backward(), second.step_in_backward():
                intercepted.append(internals.torch_private.ops_are_intercepted())
                sum(params).sum().backward()
    assert intercepted == [True, False]
    assert plans.call_count == 4  # For each bucket and each empty rest. An intercepted step keeps no plan.


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_layers_stay_compiled(checkpointed):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: runs.append(graph) or compiled(*args)

    def trained(in_backward):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(13, 13) for _ in range(3))
        optimizer = FOREACH.make("AdamW", layers.parameters())
        for _ in range(2):
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                hidden = torch.ones(13, requires_grad=True)
                for layer in layers:
                    hidden = (
                        checkpoint(apply, layer, hidden, use_reentrant=False)
                        if checkpointed
                        else apply(layer, hidden)
                    )
                hidden.sum().backward()
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
        return everything(optimizer)

    torch.compiler.reset()
    apply = torch.compile(lambda layer, hidden: layer(hidden).sin(), backend=backend, fullgraph=True)
    assert_same_bits(trained(in_backward=True), trained(in_backward=False))
    assert (len(graphs), len(runs)) == (1, 24 if checkpointed else 12)


@pytest.mark.filterwarnings("error")
def test_a_step_can_run_its_closure_in_a_block():
    param, seen = FOREACH.full(200, 1.0), []
    optimizer = FOREACH.make("SGD", [param], lr=0.5, momentum=0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(param[0].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(param[0].item()))

    def closure():
        param.sum().backward()
        return param.grad

    with torch.no_grad():
        assert [optimizer.step(closure, in_backward=True) for _ in range(2)] == [None, None]
    assert seen == [1.0, 0.5, 0.5, 0.0]
    with refused(optimizer, RuntimeError, "needs a closure"):
        optimizer.step(in_backward=True)


def test_gradients_that_are_views_of_one_tensor_can_accumulate():
    """They share a version counter, so adding to the second looks like an edit of the first."""
    params = [FOREACH.full(3, 0.0) for _ in range(2)]
    params[0].grad, params[1].grad = torch.ones(6).split(3)
    optimizer = FOREACH.make("SGD", params, lr=1.0)
    with optimizer.step_in_backward():
        torch.cat(params).sum().backward()
    assert torch.cat(params).tolist() == [-2.0] * 6


def test_the_groups_are_those_of_the_first_gradient():
    param = FOREACH.full(3, 0.0)
    optimizer = FOREACH.make("SGD", [param], lr=1.0)
    with optimizer.step_in_backward():
        with refused(optimizer, RuntimeError, r"add_param_group\(\) cannot be used inside"):
            optimizer.add_param_group({"params": [FOREACH.param(3)]})
        param.sum().backward()
        optimizer.param_groups[0]["lr"] = 0.1
    assert param.tolist() == [-1.0] * 3
