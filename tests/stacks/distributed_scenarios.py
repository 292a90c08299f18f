"""Run by `test_distributed.py` as real processes: SCENARIO WORLD_SIZE BACKEND DEVICE FOLDER.

Each scenario compares with `torch.optim` in one process on the whole batch.
"""

import copy
import datetime
import itertools
import math
import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import KINDS, Impl, assert_close, assert_same_bits, everything, internals, params_of
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

import torch_ext_optim

MAX_NORM = 0.5
GUARDED = {"max_grad_norm": MAX_NORM, "skip_nonfinite": True}


def new_model(impl, dtype=torch.float32):
    """Five rows shard unevenly, and one row leaves a rank with an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(impl.device, dtype)


def backward(impl, model, step, whole=False):
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(step)).to(impl.device)
    mine = inputs if whole else inputs.chunk(dist.get_world_size())[dist.get_rank()]
    (model(mine.to(next(model.parameters()).dtype)) - 1).square().mean().backward()


def gathered(tensors):
    return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def assert_same_on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values)


def assert_trains_like_one_process(impl, kind, model, optimizer, inner=None):
    inner, alone = inner or optimizer, new_model(impl)
    truth = impl.truth.make(kind, alone.parameters())
    for step in range(3):
        optimizer.zero_grad()
        truth.zero_grad()
        backward(impl, model, step)
        backward(impl, alone, step, whole=True)
        norm = nn.utils.clip_grad_norm_(alone.parameters(), MAX_NORM)
        optimizer.step()
        truth.step()
        assert_close([inner.grad_norm], [norm])
        assert_same_on_every_rank(inner.grad_norm.item())
    assert {route.path for route in inner.explain()} <= {impl.path}
    assert_close(gathered(model.parameters()), list(alone.parameters()))


def assert_all_skip_if_one_rank_must(model, optimizer, inner, grad):
    before = gathered([param.detach().clone() for param in model.parameters()])
    if dist.get_rank() == 0:
        grad.view(-1)[0] = torch.inf
    optimizer.step()
    assert inner.skipped_steps == 1
    assert_same_bits(gathered(model.parameters()), before)


def ddp(impl, folder):
    for kind in KINDS:
        model = nn.parallel.DistributedDataParallel(new_model(impl), gradient_as_bucket_view=True)
        assert_trains_like_one_process(impl, kind, model, impl.make(kind, model.parameters(), **GUARDED))


def zero(impl, folder):
    def sharded(kind, params):
        usual = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = ZeroRedundancyOptimizer(
            params, getattr(torch_ext_optim, kind), lr=0.1, **usual, **impl.flags, **GUARDED
        )
        optimizer.optim.shard_group = dist.group.WORLD
        return optimizer

    for kind in KINDS:
        model = nn.parallel.DistributedDataParallel(new_model(impl))
        optimizer = sharded(kind, model.parameters())
        assert_trains_like_one_process(impl, kind, model, optimizer, optimizer.optim)
        own = optimizer.optim.param_groups[0]["params"][0]
        assert_all_skip_if_one_rank_must(model, optimizer, optimizer.optim, own.grad)

        optimizer.consolidate_state_dict()
        checkpoint = [copy.deepcopy(optimizer.state_dict()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(checkpoint)
        twin = nn.parallel.DistributedDataParallel(copy.deepcopy(model.module))
        resumed = sharded(kind, twin.parameters())
        resumed.load_state_dict(checkpoint[0])
        for each_model, each_optimizer in ((model, optimizer), (twin, resumed)):
            each_optimizer.zero_grad()
            backward(impl, each_model, 9)
            each_optimizer.step()
        assert_same_bits(list(twin.parameters()), list(model.parameters()))
        assert copy.deepcopy(optimizer.optim).shard_group is dist.group.WORLD

    only = impl.full(4, 1.0)  # The second rank owns nothing.
    only.grad = torch.ones_like(only)
    optimizer = sharded("SGD", [only])
    optimizer.step()
    assert optimizer.optim.grad_norm == 2
    assert_close([only], [torch.full_like(only, 0.975)])


def fsdp(impl, folder):
    shape = (2, 2) if dist.get_world_size() == 4 else (dist.get_world_size(),)
    mesh = init_device_mesh(impl.device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for kind in KINDS:
        model = fully_shard(new_model(impl), mesh=mesh)
        optimizer = impl.make(kind, model.parameters(), **GUARDED)
        versions = [param._version for param in model.parameters()]
        assert_trains_like_one_process(impl, kind, model, optimizer)
        assert all(param._version > old for param, old in zip(model.parameters(), versions))
        assert all(
            isinstance(v, DTensor) for s in optimizer.state.values() for k, v in s.items() if k != "step"
        )
        exact = [grad.norm().item() for grad in gathered(param.grad for param in model.parameters())]
        assert list(optimizer.grad_norms().values()) == pytest.approx(exact)
        assert_all_skip_if_one_rank_must(model, optimizer, optimizer, model[0].weight.grad.to_local())
        assert [norm == torch.inf for norm in optimizer.grad_norms().values()] == [True, False, False, False]


def mixed_placements(impl, folder):
    """DTensors of several placements beside a plain tensor, and gradients that are still partial sums."""
    mesh = init_device_mesh(impl.device, (2, 2))
    placements = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Replicate(), Replicate()), None]

    def spread(tensor, placement):
        return distribute_tensor(tensor.clone(), mesh, placement) if placement else tensor.clone()

    for kind in KINDS:
        torch.manual_seed(0)
        whole = [impl.param(3, 5) for _ in placements]
        params = [nn.Parameter(spread(p.detach(), placement)) for p, placement in zip(whole, placements)]
        optimizer = impl.make(kind, params, zero_grads=True, **GUARDED)
        truth = impl.truth.make(kind, whole)
        for step in range(3):
            impl.give_grads(whole)
            for param, twin, placement in zip(params, whole, placements):
                param.grad = spread(twin.grad, placement)
            if step == 1:
                params[2].grad = DTensor.from_local(whole[2].grad / 2, mesh, (Partial(), Replicate()))
                if dist.get_rank() == 0:  # This rank alone plans again, and asks for its paths.
                    params[3].data = params[3].data.clone()
                    optimizer.explain()
            if step == 2:
                params[0].grad = whole[0].grad = None
            optimizer.step()
            assert_close([optimizer.grad_norm], [nn.utils.clip_grad_norm_(whole, MAX_NORM)])
            assert_same_on_every_rank(optimizer.grad_norm.item())
            assert not any(grad.any() for grad in gathered([p.grad for p in params if p.grad is not None]))
            truth.step()
        assert_close(gathered(params), whole)

    lonely = nn.Parameter(spread(torch.ones(4, 4, device=impl.device), placements[0]))
    grad = spread(torch.ones(4, 4, device=impl.device), placements[0])
    lonely.grad = grad if dist.get_rank() == 0 else None  # The other ranks have nothing to add.
    optimizer = impl.make("SGD", [lonely], **GUARDED)
    optimizer.step()
    assert optimizer.grad_norm == 2
    assert list(optimizer.grad_norms().values()) == [2]


def meshes_and_shard_groups(impl, folder):
    """On four ranks. Every gradient is all ones, so a squared norm counts elements."""
    rank, world = dist.get_rank(), dist.group.WORLD
    grid = init_device_mesh(impl.device, (2, 2), mesh_dim_names=("outer", "inner"))
    everyone, first_two, last_two, first_three = (
        DeviceMesh(impl.device, ranks) for ranks in ([0, 1, 2, 3], [0, 1], [2, 3], [0, 1, 2])
    )
    ends = DeviceMesh(impl.device, [0, 3])

    def on(mesh, size, placement=Shard(0)):  # noqa: B008
        weight, grad = (torch.full((size,), value, device=impl.device) for value in (0.0, 1.0))
        if mesh is not None:
            weight, grad = (distribute_tensor(each, mesh, [placement] * mesh.ndim) for each in (weight, grad))
        param = nn.Parameter(weight)
        param.grad = grad
        return f"of {size}", param

    def made(named, **options):
        return impl.make("SGD", [{"params": named[::-1] if rank % 2 else named}], **GUARDED, **options)

    def assert_counts(elements, named, **options):
        optimizer = made(named, **options)
        optimizer.step()
        assert optimizer.grad_norm.item() ** 2 == pytest.approx(elements, rel=1e-6)
        assert_same_on_every_rank(optimizer.grad_norm.item())
        held = [
            (name, p) for name, p in named if not isinstance(p, DTensor) or p.device_mesh.get_coordinate()
        ]
        assert optimizer.grad_norms() == pytest.approx({name: p.numel() ** 0.5 for name, p in held})

    # Smaller meshes count once, whether the other ranks list their tensors, or have slices of their own.
    assert_counts(9 + 5 + 2, [on(first_three, 9), on(everyone, 5), on(None, 2)])
    assert_counts(9 + 7 + 5, [on(first_two, 9), on(last_two, 7), on(everyone, 5, Replicate())])
    assert_counts(9 + 5, [on(everyone, 5), *([on(first_two, 9)] if rank < 2 else [])])
    assert_counts(9 + 7 + 5 + 3, [on(grid, 9), on(grid["outer"], 7), on(grid["inner"], 5), on(ends, 3)])
    assert_counts(7 + 5, [on(grid["outer"], 7), on(grid["inner"], 5)])
    # Experts as plain tensors, beside DTensors on the same ranks.
    named = [on(everyone, 9), on(everyone, 5, Replicate()), on(first_two, 7), on(None, 2)]
    assert_counts(9 + 5 + 7 + 4 * 2, named, shard_group=world)
    # Pipelines: of sharded stages, with a tensor that the first and last share, and with empty stages.
    stage = [on(grid["inner"], 9 if rank < 2 else 7), on(None, 2)]
    assert_counts(9 + 7 + 2 * 2, stage, shard_group=grid.get_group("outer"))
    assert_counts(5 + 4 * 2, [on(None, 2), *([on(ends, 5)] if rank in (0, 3) else [])], shard_group=world)
    assert_counts(2 * 3, [on(None, 3)] if rank < 2 else [], shard_group=world)

    stages = [on(first_two, 9), on(last_two, 7)]
    optimizer = made(stages)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=f"of {7 if rank < 2 else 9}: this rank is outside.*shard_group"
        ):
            optimizer.step()
    assert not any(param.to_local().any() for _, param in stages)
    assert_counts(9 + 7, stages, shard_group=world)

    named = [on(first_two, 9), on(everyone, 5)]
    if rank == 0:
        named[0][1].grad.to_local()[0] = torch.nan
    optimizer = made(named)
    with pytest.warns(UserWarning, match="NaN gradient: of 9" if rank == 0 else "other ranks"):
        step_again_and_again(optimizer)
    assert not named[1][1].to_local().any()


def step_again_and_again(optimizer):
    for _ in range(11):
        optimizer.step()


def in_backward(impl, folder):
    """FSDP2's gradients are used early. DDP's wait until they have been reduced."""
    internals.in_backward.BUCKET_BYTES = 16
    mesh = init_device_mesh(impl.device, (dist.get_world_size(),))
    options = {"stochastic_rounding": True, "state_bits": 8, "ema_decay": 0.5}

    def sharded(model):
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in (sharded, nn.parallel.DistributedDataParallel):
        models = [wrap(new_model(impl, torch.bfloat16)) for _ in range(2)]
        early, ordinary = (impl.make("AdamW", model.parameters(), **options) for model in models)
        for step in range(2):
            is_due = wrap is not sharded and step == 0
            warns = pytest.warns(UserWarning, match="yet to be reduced") if is_due else no_warning()
            with warns, early.step_in_backward():
                backward(impl, models[0], step)
                assert {param.grad is None for param in models[0].parameters()} >= {wrap is sharded}
            assert all(param.grad is None for param in models[0].parameters())
            backward(impl, models[1], step)
            ordinary.step()
            ordinary.zero_grad()
        assert_same_bits(outcome(early), outcome(ordinary))
        assert_same_on_every_rank([tensor.tolist() for tensor in outcome(early)])
        inputs = torch.ones(3, device=impl.device, dtype=torch.bfloat16)
        with torch.no_grad():
            raw = models[0](inputs)  # FSDP2 now holds whole copies of the root's weights.
            with early.averaged_weights():
                assert models[0](inputs) != raw
            assert models[0](inputs) == raw
        with early.averaged_weights():
            models[0].state_dict()
            averages = gathered(early.get_averaged_weights())
            assert_same_bits(gathered(models[0].parameters()), [average.bfloat16() for average in averages])


def mixed_formats(impl, folder):
    """Under FSDP2, groups with formats of their own equal separate optimizers, across a checkpoint too."""
    internals.in_backward.BUCKET_BYTES = 16
    mesh = init_device_mesh(impl.device, (dist.get_world_size(),))
    small, exact = {"stochastic_rounding": True, "state_bits": 8}, {"master_weights": True}

    def start():
        model = fully_shard(new_model(impl, torch.bfloat16), mesh=mesh)
        groups = [{"params": model[0].parameters(), **exact}, {"params": model[2].parameters(), **small}]
        return model, impl.make("AdamW", groups)

    model, mixed = start()
    twin = fully_shard(new_model(impl, torch.bfloat16), mesh=mesh)
    separate = [
        impl.make("AdamW", twin[0].parameters(), **exact),
        impl.make("AdamW", twin[2].parameters(), **small),
    ]
    for step in range(3):
        with mixed.step_in_backward():
            backward(impl, model, step)
        backward(impl, twin, step)
        for optimizer in separate:
            optimizer.step()
            optimizer.zero_grad()
        if step == 1:
            dcp.save(dict(zip("mo", get_state_dict(model, mixed))), checkpoint_id=folder / "mixed")
            model, mixed = start()
            saved = dict(zip("mo", get_state_dict(model, mixed)))
            dcp.load(saved, checkpoint_id=folder / "mixed")
            set_state_dict(model, mixed, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    assert_same_bits(outcome(mixed), outcome(separate[0]) + outcome(separate[1]))


def fsdp1(impl, model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device(impl.device), **options)


def train_on_whole_batches(impl, model, optimizer, steps):
    for step in steps:
        backward(impl, model, step, whole=True)
        optimizer.step()
        optimizer.zero_grad()


def averaged_weights(impl, folder):
    """No gathered copy of the raw weights enters the block, and none of the average outlives it."""
    mesh, inputs = init_device_mesh(impl.device, (dist.get_world_size(),)), torch.ones(3, device=impl.device)

    def story(model, evaluate, *given):
        optimizer = impl.make("SGD", model.parameters(), ema_decay=0.5)
        train_on_whole_batches(impl, model, optimizer, range(2))
        with torch.no_grad(), no_warning():
            outputs = [evaluate(inputs)]
            with optimizer.averaged_weights(*given):
                outputs.append(evaluate(inputs))
                kept = model.state_dict()
            outputs += gathered(kept.values())
        train_on_whole_batches(impl, model, optimizer, [2])
        with torch.no_grad():
            return [*outputs, evaluate(inputs)], optimizer

    alone = new_model(impl)
    expected, _ = story(alone, alone)
    for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD):
        for use_orig_params in (True, False):
            options = {"sharding_strategy": strategy, "use_orig_params": use_orig_params}
            model = new_model(impl)
            model[0] = fsdp1(impl, model[0], **options)
            model = fsdp1(impl, model, **options)
            outputs, optimizer = story(model, model, model)
            assert_close(outputs, expected)
    for given in ((), (model.module,)):
        optimizer = impl.make("SGD", model.parameters(), ema_decay=0.5)
        train_on_whole_batches(impl, model, optimizer, [0])
        with pytest.raises(RuntimeError, match="whole wrapped model"), optimizer.averaged_weights(*given):
            pytest.fail("the block was entered")
    with pytest.raises(ValueError, match="Under FSDP1"):
        optimizer.get_averaged_weights(model)

    for choose in (lambda model: model, lambda model: model[0], lambda model: None):
        model = fully_shard(new_model(impl), mesh=mesh)
        model.sample = model.forward  # Calling it runs none of the module's hooks.
        register_fsdp_forward_method(model, "sample")
        outputs, optimizer = story(model, model.sample, choose(model))
        assert_close(outputs, expected)
    with pytest.raises(RuntimeError, match="was cast inside"), optimizer.averaged_weights(model):
        model.half()
    train_on_whole_batches(impl, model, optimizer, [3])
    alone = new_model(impl)
    train_on_whole_batches(impl, alone, impl.truth.make("SGD", alone.parameters()), range(4))
    assert_close([model(inputs)], [alone(inputs)])
    weights_by_name(impl, mesh)


def weights_by_name(impl, mesh):
    """Under FSDP2, also while it holds gathered copies in place of the parameters."""
    exact, model = fully_shard(new_model(impl), mesh=mesh), new_model(impl, torch.bfloat16)
    optimizer = impl.make(
        "SGD", fully_shard(model, mesh=mesh).parameters(), master_weights=True, ema_decay=0.5
    )
    weights, inputs = exact.state_dict(), torch.ones(3, device=impl.device, dtype=torch.bfloat16)
    with torch.no_grad():
        model(inputs)
        optimizer.set_master_weights(weights, model)
        optimizer.set_averaged_weights({name: -weight for name, weight in weights.items()}, model)
        model(inputs)
    assert_same_bits(gathered(optimizer.get_master_weights(model).values()), gathered(weights.values()))
    exact.load_state_dict(optimizer.get_averaged_weights(model))
    assert_same_bits(
        gathered(exact.parameters()), [-each for each in gathered(optimizer.get_master_weights())]
    )


def assert_refused_every_time(optimizer, message):
    before = [param.detach().clone() for param in params_of(optimizer)]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
    assert_same_bits(params_of(optimizer), before)


def fsdp1_saves_what_it_steps(impl, folder):
    """A format is refused exactly where saving would fail. The defaults are saved, and load again."""
    masters, bf16 = {"master_weights": True}, torch.bfloat16
    for kind, dtype, use_orig_params, options, last_group, saves in [
        ("AdamW", bf16, True, masters, {}, False),
        ("AdamW", bf16, True, {"ema_decay": 0.5}, {}, False),
        ("AdamW", bf16, True, {"state_bits": 16}, {"state_bits": 32}, False),
        ("AdamW", bf16, True, {**masters, "state_bits": 16}, {}, True),
        ("AdamW", bf16, True, {"ema_decay": 0.5, "state_bits": 32}, {}, True),
        ("AdamW", bf16, True, {"state_bits": 8}, {}, True),
        ("AdamW", bf16, False, masters, {}, True),
        ("SGD", bf16, True, {"momentum": 0}, {}, True),
        *itertools.product(("AdamW", "SGD"), (bf16, torch.float16), (True, False), [{}], [{}], [True]),
    ]:
        model = fsdp1(impl, new_model(impl, dtype), use_orig_params=use_orig_params)
        params = list(model.parameters())
        groups = [{"params": params[::2]}, {"params": params[1::2], **last_group}][: len(params)]
        optimizer = impl.make(kind, groups, **options)
        if not saves:
            backward(impl, model, 0)
            assert_refused_every_time(optimizer, "unable to save")
            with internals.without_the_fsdp1_check():
                optimizer.step()
            with pytest.raises((AssertionError, RuntimeError)):
                get_state_dict(model, optimizer)
            continue
        train_on_whole_batches(impl, model, optimizer, [0])
        model_state, optim_state = copy.deepcopy(get_state_dict(model, optimizer))
        expected = own_state(optimizer)
        train_on_whole_batches(impl, model, optimizer, [1])
        set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optim_state)
        assert_same_bits(own_state(optimizer), expected)
        train_on_whole_batches(impl, model, optimizer, [1])


def own_state(optimizer):
    """Copies of the weights and state of which this rank holds any elements, without the counts."""
    return [tensor for tensor in everything(optimizer) if tensor.dim() and tensor.numel()]


def parts_are_refused(impl, folder):
    """Each refusal's remedy then gives the norm of one process."""
    clipping = {"max_grad_norm": MAX_NORM}
    for strategy, use_orig_params in itertools.product(
        (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD), (True, False)
    ):
        model = fsdp1(impl, new_model(impl), sharding_strategy=strategy, use_orig_params=use_orig_params)
        optimizer = impl.make("SGD", model.named_parameters(), **clipping)
        backward(impl, model, 0)
        if strategy is ShardingStrategy.FULL_SHARD:
            assert_refused_every_time(optimizer, r"max_grad_norm=0.5 would see only .* FSDP1.*shard_group")
            optimizer.shard_group = model.process_group
        else:
            summing = impl.make("SGD", model.parameters(), **clipping, shard_group=model.process_group)
            assert_refused_every_time(summing, "Leave shard_group out")
        optimizer.step()
        alone = new_model(impl)
        backward(impl, alone, 0, whole=True)
        assert_close([optimizer.grad_norm], [nn.utils.get_total_norm([p.grad for p in alone.parameters()])])
        assert math.hypot(*optimizer.grad_norms().values()) == pytest.approx(optimizer.grad_norm.item())

    # Nothing shows that a unit of vectors is whole.
    norm = fsdp1(impl, nn.LayerNorm(2), sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
    norm(torch.ones(2, device=impl.device)).sum().backward()
    optimizer = impl.make("SGD", norm.parameters(), **clipping)
    assert_refused_every_time(optimizer, "new_subgroups")
    optimizer.shard_group = dist.new_subgroups(1)[0]
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2**0.5)

    def under_zero(optimizer_class, **options):
        params = [impl.full(1, 0.0), impl.full(1, 0.0)]
        for param, value in zip(params, (3.0, 4.0)):
            param.grad = torch.full_like(param, value)
        return ZeroRedundancyOptimizer(params, optimizer_class, lr=1.0, momentum=0.5, **impl.flags, **options)

    def assert_remedy_works(optimizer, distance=MAX_NORM):
        optimizer.optim.shard_group = optimizer.process_group
        optimizer.step()
        assert_close(params_of(optimizer), [impl.full(1, -0.6 * distance), impl.full(1, -0.8 * distance)])

    with torch_ext_optim.patch(**clipping):
        patched = under_zero(torch.optim.SGD)
    stated = under_zero(torch_ext_optim.SGD, **clipping)
    for optimizer in (patched, stated):
        assert_refused_every_time(optimizer, "ZeroRedundancyOptimizer. Set optimizer.optim.shard_group")
        assert_remedy_works(optimizer)
    stated.consolidate_state_dict()
    checkpoint = [stated.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(checkpoint)
    for is_refused_first in (True, False):
        resumed = under_zero(torch_ext_optim.SGD)
        resumed.load_state_dict(copy.deepcopy(checkpoint[0]))
        if is_refused_first:
            assert_refused_every_time(resumed, r"0.5 \(from the checkpoint\) would see only")
        assert_remedy_works(resumed, 1.5 * MAX_NORM)  # With the saved momentum.

    # Under DDP, the same checkpoint needs no shard_group.
    params = params_of(under_zero(torch_ext_optim.SGD))
    replicated = impl.make("SGD", params)
    replicated.load_state_dict(checkpoint[0])
    replicated.step()
    assert replicated.grad_norm == 5


def deepspeed_parts_are_refused(impl, folder):
    """No `shard_group` can help where the parts come one after another."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and gloo will do.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    world = {"shard_group": dist.group.WORLD}
    for stage, group_count, options in [(1, 1, {}), (2, 1, {}), (2, 2, world), (3, 1, {}), (3, 1, world)]:
        model = new_model(impl)
        params = list(model.parameters())
        groups = [{"params": params[first::group_count]} for first in range(group_count)]
        optimizer = impl.make("AdamW", groups, max_grad_norm=MAX_NORM, **options)
        settings = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_batch_size": 8, "zero_allow_untested_optimizer": True, "zero_optimization": settings}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(impl.randn(4, 3)).sum())
        with pytest.raises(RuntimeError, match="gradient_clipping"):
            engine.step()
        assert not any(optimizer.state.values())


def warnings_come_when_due(impl, folder):
    """A ZeRO rank with no parameters is quiet."""
    for dtype in (torch.bfloat16, torch.float32):
        params = [impl.param(4, dtype=dtype)]
        optimizer = ZeroRedundancyOptimizer(params, torch_ext_optim.AdamW, master_weights=True, **impl.flags)
        is_due = dtype is torch.float32 and dist.get_rank() == 0  # The other ranks own nothing.
        with pytest.warns(UserWarning, match="master_weights=True has no effect") if is_due else no_warning():
            impl.train(optimizer, params, 1)

    # ZeRO copies `ema_decay` into its own groups, and from there into ours before each step.
    params = [impl.param(4) for _ in range(dist.get_world_size())]  # Every rank owns a parameter.
    optimizer = ZeroRedundancyOptimizer(params, torch_ext_optim.AdamW, ema_decay=0.9, **impl.flags)
    optimizer.param_groups[0]["ema_decay"] = 0.0
    impl.train(optimizer, params, 1)
    assert_close(optimizer.optim.get_averaged_weights(), optimizer.optim.get_master_weights())


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch_ext_optim")
        yield


def sharded_scaler(impl, folder):
    for options in ({"fused": True}, {"zero_grads": True}):
        model = fsdp1(impl, new_model(impl), use_orig_params=True)
        optimizer = impl.make("SGD", model.parameters(), **options)
        before = [param.detach().clone() for param in model.parameters()]
        for unscale_first in (False, True):
            scaler = ShardedGradScaler(impl.device, init_scale=4.0)
            vars(optimizer).pop("grad_scale", None)  # An error leaves the last scaler's behind.
            scaler.scale(model(torch.ones(3, device=impl.device)).sum()).backward()
            if dist.get_rank() == 0:
                next(model.parameters()).grad[0] = torch.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            with nullcontext() if unscale_first else pytest.raises(RuntimeError, match=r"scaler\.unscale_"):
                scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), optimizer.skipped_steps) == (2, 1)
        assert_same_bits(list(model.parameters()), before)


def wrapped_rates(impl, folder):
    """Such tensors have no memory of their own, and a kernel that took their address would read 0."""
    mesh, ranks = init_device_mesh(impl.device, (dist.get_world_size(),)), dist.get_world_size()
    share = torch.tensor(0.5 / ranks, device=impl.device)
    rates = [
        DTensor.from_local(share * ranks, mesh, [Replicate()]),
        DTensor.from_local(share, mesh, [Partial()]),
        all_reduce(share, "sum", mesh),
    ]
    for rate in rates:
        param = impl.full(3, 1.0)
        param.grad = torch.ones_like(param)
        optimizer = impl.make("SGD", [param])
        optimizer.param_groups[0]["lr"] = rate
        with internals.hyperparameters_as_on_a_gpu():
            optimizer.step()
        assert param.tolist() == [0.5] * 3


# The optimizer that saves, the dtype, and the options of ours.
CHECKPOINTS = {
    "plain": ("ours", torch.float32, {"max_grad_norm": MAX_NORM}),
    "bf16_master": ("ours", torch.bfloat16, {"master_weights": True}),
    "fp16_master": ("ours", torch.float16, {"master_weights": True}),
    "8_bit_master": ("ours", torch.bfloat16, {"master_weights": True, "state_bits": 8, "ema_decay": 0.9}),
    "6_bytes": ("ours", torch.bfloat16, {"stochastic_rounding": True, "state_bits": 8, "ema_decay": 0.9}),
    "torch": ("torch", torch.float32, {}),
    "torch_into_master": ("torch", torch.bfloat16, {"master_weights": True}),
}


def give_known_grads(model, step):
    """Independent of the world size, so that results can be compared exactly."""
    for number, param in enumerate(model.parameters()):
        grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(10 * step + number)).to(
            param.device, param.dtype
        )
        param.grad = (
            distribute_tensor(grad, param.device_mesh, param.placements)
            if isinstance(param, DTensor)
            else grad
        )


def advance(model, optimizer, steps):
    for step in steps:
        give_known_grads(model, step)
        optimizer.step()
    optimizer.zero_grad()


def outcome(optimizer):
    averages = optimizer.get_averaged_weights() if optimizer.ema_decay else []
    return gathered(optimizer.get_master_weights() + averages)


def save_checkpoints(impl, folder):
    mesh = init_device_mesh(impl.device, (dist.get_world_size(),))
    for name, (saver, dtype, options) in CHECKPOINTS.items():
        model = fully_shard(new_model(impl, dtype), mesh=mesh)
        optimizer = (
            impl.make("AdamW", model.parameters(), **options)
            if saver == "ours"
            else impl.truth.make("AdamW", model.parameters())
        )
        advance(model, optimizer, range(2))
        dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer))), checkpoint_id=folder / name)
        full = get_state_dict(
            model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        if dist.get_rank() == 0:
            torch.save(full, folder / f"{name}.pt")
        if saver == "torch":  # What follows is ours in both runs.
            saved, optimizer = optimizer.state_dict(), impl.make("AdamW", model.parameters(), **options)
            optimizer.load_state_dict(saved)
        advance(model, optimizer, range(2, 4))
        weights, expected = gathered(optimizer.get_master_weights()), outcome(optimizer)
        if dist.get_rank() == 0:
            torch.save(expected, folder / f"{name}.expected.pt")
        if "master_weights" in options:
            optimizer.set_master_weights([-weight for weight in optimizer.get_master_weights()])
            assert_same_bits(gathered(optimizer.get_master_weights()), [-weight for weight in weights])


def resume_checkpoints(impl, folder):
    mesh = init_device_mesh(impl.device, (dist.get_world_size(),))
    for name, (_, dtype, options) in CHECKPOINTS.items():
        for full in (False, True):
            model = fully_shard(new_model(impl, dtype), mesh=mesh)
            optimizer = impl.make("AdamW", model.parameters(), **options)
            if full:
                model_state, optim_state = torch.load(folder / f"{name}.pt")
            else:
                model_state, optim_state = get_state_dict(model, optimizer)
                planner = dcp.DefaultLoadPlanner(allow_partial_load=name == "torch_into_master")
                dcp.load(
                    {"model": model_state, "optim": optim_state}, checkpoint_id=folder / name, planner=planner
                )
            set_state_dict(
                model,
                optimizer,
                model_state_dict=model_state,
                optim_state_dict=optim_state,
                options=StateDictOptions(full_state_dict=full),
            )
            advance(model, optimizer, range(2, 4))
            assert_close(outcome(optimizer), torch.load(folder / f"{name}.expected.pt"))


def run_rank(rank, scenarios, world_size, backend, device, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(str(folder / f"store-{scenarios}"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=300),
    )
    for scenario in scenarios.split(","):
        globals()[scenario](Impl(backend, device, {"backend": backend}, backend), folder)
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {rank} passed", flush=True)


if __name__ == "__main__":
    scenarios, world_size, backend, device, folder = sys.argv[1:]
    arguments = scenarios, int(world_size), backend, device, Path(folder)
    # Forked ranks share the imports, which take longer than most scenarios.
    start_method = "fork" if sys.platform == "linux" and device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, arguments, int(world_size), start_method=start_method)
