"""Run by `test_muon_ranks.py` as real processes: SCENARIOS WORLD_SIZE BACKEND DEVICE FOLDER.

DEVICE is `cpu`, `cuda` for a GPU each and NCCL, or `cuda:0` for one GPU that all ranks share through gloo.

Each scenario compares with Muon in one process, on whole matrices. Parameters are mostly fp64, because they
then iterate in fp64, and any slip shows far above the rounding.
"""

import copy
import datetime
import functools
import itertools
import math
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import Impl, assert_same_bits, internals, params_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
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
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import torch_ext_optim
from torch_ext_optim import muon_groups

F64, F32, BF16 = torch.float64, torch.float32, torch.bfloat16
# With plain "gloo", a mesh of GPUs would make an NCCL group for itself.
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "cuda:0": "cpu:gloo,cuda:gloo"}
# Group keys, with shapes that suit them. Most shapes shard unevenly, and some leave a rank with nothing.
LAYOUTS = [
    ({}, [(13, 5), (5, 13), (5, 13), (8, 8), (1, 6), (6, 1), (4, 0)]),
    ({"transposed": True, "adjust_lr_fn": "spectral_unclamped"}, [(5, 9)]),
    ({"split_sizes": (5, 2, 2), "adjust_lr_fn": "match_rms_adamw"}, [(9, 6), (9, 6)]),
    ({"split_sizes": (3, 4), "transposed": True, "nesterov": False}, [(6, 7)]),
    ({"flatten": True}, [(5, 3, 2, 2), (1, 3, 3)]),
    ({"flatten": False}, [(5, 7, 3), (1, 4, 6), (3, 2, 3, 5)]),
    ({"flatten": False, "transposed": True, "split_sizes": (2, 3)}, [(3, 4, 5)]),
    ({"use_muon": False}, [(5, 3)]),
]
FORMATS = {
    "fp32": (F32, {}),
    "6_bytes": (BF16, {"stochastic_rounding": True}),
    "bf16_master": (BF16, {"master_weights": True, "ema_decay": 0.5}),
    "bf16": (BF16, {}),
    "bf16_nearest": (BF16, {"stochastic_rounding": False}),
    "fp16": (torch.float16, {}),
    "fp16_master": (torch.float16, {"master_weights": True}),
    "16_bit_state": (F32, {"state_bits": 16}),
    "16_bit_state_master": (BF16, {"master_weights": True, "state_bits": 16}),
    "32_bit_state": (BF16, {"stochastic_rounding": True, "state_bits": 32, "ema_decay": 0.5}),
}


# ---------------------------------------------------------------------------------------------- Tools
@functools.cache
def mesh_of(device, *shape):
    names = ("replicate", "dp", "tp")[-len(shape) :] if shape else None
    return init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)


def whole(tensor):
    """A copy on the CPU. An offloaded shard goes to its mesh's device to be gathered."""
    if isinstance(tensor, DTensor) and dist.get_backend() == BACKENDS["cuda:0"]:
        # Only Muon's own collectives are to depend on what gloo can do with CUDA tensors.
        mesh, form = (
            DeviceMesh.from_group(dist.group.WORLD, "cpu"),
            {"shape": tensor.shape, "stride": tensor.stride()},
        )
        tensor = DTensor.from_local(tensor.detach().to_local().cpu(), mesh, tensor.placements, **form)
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().to("cpu", copy=True)


def placed_like(param, tensor):
    if not isinstance(param, DTensor):
        return tensor.to(param.device, copy=True)
    return distribute_tensor(tensor.clone(), param.device_mesh, param.placements, src_data_rank=None)


def outcome(optimizer):
    """The whole weights at full precision, their averages, and the momentum."""
    averages = optimizer.get_averaged_weights() if optimizer.ema_decay else []
    states = [optimizer.state[param] for param in params_of(optimizer) if param in optimizer.state]
    buffers = [state["momentum_buffer"] for state in states if "momentum_buffer" in state]
    return list(map(whole, optimizer.get_master_weights() + averages + buffers))


def assert_near(got, want, tolerance=1e-10):
    assert len(got) == len(want) > 0
    for ours, theirs in zip(got, want):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_same_on_every_rank(tensors):
    """Replicas must agree to the bit. Each gathers a tensor from its own group of shards."""
    own, everyones = [tensor.tolist() for tensor in tensors], [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    assert everyones == [own] * len(everyones)


@contextmanager
def chunks_of(elements):
    with mock.patch.multiple(internals.chunks, CPU_CHUNK=elements, DEVICE_CHUNK=elements):
        yield


def exchanges():
    return mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)


def profile_of(optimizer):
    """How many collectives a step makes, and how much arithmetic its matrix products take."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        optimizer.step()
    events = profile.events()
    collectives = sum(event.name.startswith("c10d::") for event in events)
    return collectives, sum(event.flops for event in events if event.name.endswith("bmm"))


class Twins:
    """An optimizer of DTensors beside one of whole tensors, with the same weights and gradients."""

    def __init__(self, impl, layouts, mesh, placements, dtype=F64, **options):
        """`placements` may be a list with a (mesh, placements) for each parameter, if `mesh` is None."""
        torch.manual_seed(0)
        sites = itertools.repeat((mesh, placements)) if mesh else iter(placements)
        plain = [[impl.param(*shape, dtype=dtype) for shape in shapes] for _, shapes in layouts]
        sharded = [
            [
                nn.Parameter(distribute_tensor(param.detach().clone(), *next(sites), src_data_rank=None))
                for param in params
            ]
            for params in plain
        ]
        self.alone, self.sharded = (
            impl.make("Muon", [{"params": own, **keys} for own, (keys, _) in zip(params, layouts)], **options)
            for params in (plain, sharded)
        )
        self._impl, self.params = impl, params_of(self.sharded)

    def give_grads(self):
        self._impl.give_grads(params_of(self.alone))
        for param, twin in zip(self.params, params_of(self.alone)):
            param.grad = placed_like(param, twin.grad)

    def train(self, steps=2):
        for _ in range(steps):
            self.give_grads()
            self.step()
        return self

    def step(self):
        self.sharded.step()
        self.alone.step()

    def assert_agree(self, tolerance=1e-10):
        result = outcome(self.sharded)
        assert_near(result, outcome(self.alone), tolerance)
        assert_same_on_every_rank(result)
        for param, state in self.sharded.state.items():
            assert all(value.placements == param.placements for value in state.values() if value.dim())

    def assert_shards_agree(self):
        """Unlike `assert_agree`, this needs no gathering, which DTensor gets wrong for some placements."""
        wanted = [
            placed_like(param, twin.detach()) for param, twin in zip(self.params, params_of(self.alone))
        ]
        assert_near([param.to_local() for param in self.params], [each.to_local() for each in wanted])

    def reasons(self):
        return [route.reason for route in self.sharded.explain()]


# ---------------------------------------------------------------------------------------------- Placements
def layouts(impl, folder):
    for placement in (Shard(0), Shard(1), Replicate()):
        twins = Twins(impl, LAYOUTS, mesh_of(impl.device), [placement]).train()
        twins.assert_agree()
        is_cut = placement.is_shard() and dist.get_world_size() > 1
        assert ("one rank gathers" in twins.reasons()[0]) == is_cut
        assert {route.path for route in twins.sharded.explain()} == {impl.path}
    with chunks_of(50):
        Twins(impl, LAYOUTS, mesh_of(impl.device), [Shard(1)], ema_decay=0.5).train().assert_agree()


def assert_format_agrees(impl, name, mesh, placements):
    """The ranks' result must be far nearer to one process's than either is to the starting point."""
    dtype, options = FORMATS[name]
    groups = [({}, [(13, 24), (24, 13), (1, 30)]), ({"flatten": False, "split_sizes": (5, 4)}, [(3, 9, 20)])]
    twins = Twins(impl, groups, mesh, placements, dtype, lr=2.0, weight_decay=0.01, **options)
    starts = outcome(twins.alone)[:4]
    result, expected = outcome(twins.train().sharded), outcome(twins.alone)
    # A GPU iterates in fp16. Stochastic rounding draws other noise for shards that are not runs of rows.
    rounds_in_16_bits = dtype is not F32 or options or impl.device != "cpu"
    for got, want, start in zip(result, expected, starts):
        assert (got - want).norm() < (0.03 if rounds_in_16_bits else 1e-4) * (want - start).norm(), name
    assert_near(result, expected, 0.05)
    assert_same_on_every_rank(result)


def main_formats(impl, folder):
    for name in list(FORMATS)[:3]:
        assert_format_agrees(impl, name, mesh_of(impl.device), [Shard(0)])


def every_format(impl, folder):
    for name, dim, chunk in itertools.product(FORMATS, (0, 1), (200, 1 << 20)):
        with chunks_of(chunk):
            assert_format_agrees(impl, name, mesh_of(impl.device), [Shard(dim)])


def meshes_of_two_dimensions(impl, folder):
    mesh = mesh_of(impl.device, 2, 2)
    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)]):
        twins = Twins(impl, LAYOUTS, mesh, placements, max_grad_norm=1.0).train()
        twins.assert_agree()
        assert "one rank gathers" in twins.reasons()[0]
    assert_format_agrees(impl, "6_bytes", mesh, [Replicate(), Shard(0)])


def every_pair_of_placements(impl, folder):
    mesh = mesh_of(impl.device, dist.get_world_size() // 2, 2)
    for placements in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2):
        for chunk in (40, 1 << 20):
            with chunks_of(chunk):
                Twins(impl, LAYOUTS, mesh, placements).train().assert_agree()
    for name in FORMATS:
        assert_format_agrees(impl, name, mesh, [Replicate(), Shard(1)])


def packed_rows(impl, folder):
    """Each rank holds rows from both halves of a matrix, as for a fused gate and up projection."""
    groups = [({"split_sizes": (7, 5)}, [(12, 5)] * 3), ({"flatten": True}, [(12, 2, 3), (9, 2, 3), (1, 4)])]
    twins = Twins(impl, groups, mesh_of(impl.device), [_StridedShard(0, split_factor=2)]).train()
    twins.assert_shards_agree()
    assert all("one rank gathers" in reason for reason in twins.reasons())


def fsdp2_over_packed_rows(impl, folder):
    """transformers shards fused layers and experts in this way. The test cuts its own shards."""
    mesh = mesh_of(impl.device, 2, 2)
    data_rank, tensor_rank = mesh.get_coordinate()

    def own(tensor, dim):
        packed = torch.cat([half.chunk(2, dim)[tensor_rank] for half in tensor.chunk(2, dim)], dim)
        return packed.chunk(2)[data_rank].contiguous()

    def sharded_zeros(shape, dim):
        layer, packed = nn.Module(), [_StridedShard(dim, split_factor=2)]
        zeros = torch.zeros(shape, dtype=F64, device=impl.device)
        layer.weight = nn.Parameter(distribute_tensor(zeros, mesh["tp"], packed, src_data_rank=None))
        return fully_shard(layer, mesh=mesh["dp"]).weight

    def as_gradient(param, shard, placements):
        return DTensor.from_local(
            shard, param.device_mesh, placements, shape=param.shape, stride=param.stride()
        )

    experts = {"flatten": False, "split_sizes": (5, 3)}
    for shape, dim, keys in [
        ((16, 12), 0, {}),
        ((4, 8, 6), 1, experts),
        ((4, 6, 8), 2, experts | {"transposed": True}),
    ]:
        torch.manual_seed(0)
        param, alone = sharded_zeros(shape, dim), torch.zeros(shape, dtype=F64, device=impl.device)
        alone.grad = torch.randn_like(alone)
        param.grad = as_gradient(param, own(alone.grad, dim), param.placements)
        for each in (param, alone):
            impl.make("Muon", [{"params": [each], **keys}]).step()
        assert_near([param.to_local()], [own(alone, dim)])

    param = sharded_zeros((16, 12), 0)
    if internals.torch_private.is_strided_shard(param.placements[0]):
        with pytest.raises(ValueError, match="split_sizes needs the order of its outputs"):
            impl.make("Muon", [{"params": [param], "split_sizes": (8, 8)}])
        param.grad = as_gradient(param, impl.randn(16, 12, dtype=F64), [Partial(), Partial()])
        with pytest.raises(RuntimeError, match="cannot rightly move its gradient"):
            impl.make("Muon", [param]).step()


def experts(impl, folder):
    stacks = [({"flatten": False}, [(5, 6, 7), (1, 7, 3)])]
    with exchanges() as sent:
        twins = Twins(impl, stacks, mesh_of(impl.device), [Shard(0)]).train()
    twins.assert_agree()
    assert not sent.called
    with chunks_of(90):
        Twins(impl, stacks, mesh_of(impl.device), [Shard(2)]).train().assert_agree()


def experts_sharded_both_ways(impl, folder):
    """The two groups of ranks hold different numbers of experts, so they make different exchanges."""
    stacks, mesh = [({"flatten": False}, [(5, 6, 7), (1, 7, 3)])], mesh_of(impl.device, 2, 2)
    for placements in ([Shard(0), Shard(1)], [Shard(2), Shard(0)]):
        with chunks_of(42):
            Twins(impl, stacks, mesh, placements, max_grad_norm=1.0).train().assert_agree()
    twins = Twins(
        impl, [({"flatten": False}, [(8, 3, 5)])], mesh, [_StridedShard(0, split_factor=2), Shard(0)]
    )
    with exchanges() as sent:
        twins.train().assert_agree()
    assert not sent.called


def rank_outside_the_mesh(impl, folder):
    """As on another stage of a pipeline. Such a rank holds nothing, and joins no exchange."""
    twins = Twins(impl, LAYOUTS, DeviceMesh(impl.device, [1, 2]), [Shard(0)]).train()
    if dist.get_rank() in (1, 2):
        assert_near(outcome(twins.sharded), outcome(twins.alone))


def meshes_in_any_order(impl, folder):
    """The meshes overlap in a chain. Odd ranks list their matrices backwards, and leave out the others'."""
    rank, links = dist.get_rank(), [[2, 3], [0, 1], [1, 2], [1, 2]]
    sites = [
        (DeviceMesh(impl.device, ranks, mesh_dim_names=(name,)), [Shard(0)])
        for name, ranks in zip("abcd", links)
    ]
    twins = Twins(impl, [({}, [(6, 5)] * len(links))], None, sites)
    own = [number for number, ranks in enumerate(links) if rank in ranks]
    optimizer = impl.make(
        "Muon", [twins.params[number] for number in own[::-1]] if rank % 2 else twins.params
    )
    for refusing in range(4):
        twins.give_grads()
        if rank == refusing:
            twins.params[own[0]].grad = None
        with pytest.raises(RuntimeError, match="gradients for different sharded matrices"):
            optimizer.step()
    twins.give_grads()
    for number in {1, 2} & {*own}:  # Partial sums, which not every rank has.
        twins.params[number].grad = DTensor.from_local(
            params_of(twins.alone)[number].grad / 2, sites[number][0], [Partial()]
        )
    optimizer.step()
    twins.alone.step()
    for number in own:
        assert_near([whole(twins.params[number])], [whole(params_of(twins.alone)[number])])


def dry_run_on_two_meshes(impl, folder):
    mesh = mesh_of(impl.device, 2, 2)
    meshes = mesh["dp"], mesh["tp"]
    with FakeTensorMode(allow_non_fake_inputs=True):
        params = [nn.Parameter(DTensor.from_local(impl.randn(3, 4), each, [Shard(0)])) for each in meshes]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = impl.make("Muon", params, max_grad_norm=1.0)
        optimizer.step()
    assert len(optimizer.state) == 2


def ranks_that_differ_in_strides_and_paths(impl, folder):
    """Such ranks batch their parameters differently, and must still make the same exchanges."""
    flags = impl.flags if dist.get_rank() == 0 else {"backend": "foreach"}
    with chunks_of(100):
        twins = Twins(Impl("mixed", impl.device, flags), LAYOUTS, mesh_of(impl.device), [Shard(1)])
        for step in range(3):
            twins.give_grads()
            if dist.get_rank() == 0 and step == 1:  # So this rank alone makes a new plan.
                for param in twins.params[::2]:
                    shard = param.grad.to_local().mT.contiguous().mT
                    param.grad = DTensor.from_local(
                        shard, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
                    )
                twins.sharded.explain()
            twins.step()
    twins.assert_agree()


def gradients_that_are_partial_sums(impl, folder):
    mesh = mesh_of(impl.device)
    twins = Twins(impl, [({}, [(5, 7), (7, 5)])], mesh, [Shard(0)])
    twins.give_grads()
    share = params_of(twins.alone)[0].grad / dist.get_world_size()
    twins.params[0].grad = DTensor.from_local(share, mesh, [Partial()])
    twins.step()
    twins.assert_agree()


# ---------------------------------------------------------------------------------------------- Costs
def shared_work(impl, folder):
    """No two matrices have the same shape, or all are in one stack. The ranks still get even shares."""
    ranks = dist.get_world_size()
    unlike = [({}, [(16 + number, 40 - number) for number in range(12)])]
    stacked = [({"flatten": False}, [(12, 16, 24)])]
    site = (mesh_of(impl.device), [Shard(1)])
    if ranks == 4:
        site = (mesh_of(impl.device, 2, 2), [_StridedShard(1, split_factor=2), Shard(1)])
    for groups in (unlike, stacked):
        twins = Twins(impl, groups, *site).train(1)
        with exchanges() as sent:
            collectives, work = profile_of(twins.sharded)
        assert 0.85 < work * ranks / profile_of(twins.alone)[1] < 1.15
        # For each dimension of the mesh: there and back, and the comparison of what the ranks will step.
        assert sent.call_count == 2 * site[0].ndim
        assert collectives == 3 * site[0].ndim


def bounded_scratch(impl, folder):
    """However many matrices there are, a rank sends and receives no more than a chunk at a time."""
    ranks, chunk = dist.get_world_size(), 2 * 12 * 12
    groups = [({}, [(12, 12)] * 4 * ranks), ({"flatten": False}, [(6 * ranks, 12, 12)])]
    with chunks_of(chunk), exchanges() as sent:
        twins = Twins(impl, groups, mesh_of(impl.device), [Shard(1)]).train(1)
    twins.assert_agree()
    assert sent.call_count == 2 * 5
    buffers = [tensor for call in sent.call_args_list for tensor in call.args[:2]]
    assert max(tensor.untyped_storage().nbytes() for tensor in buffers) == chunk * F64.itemsize


def exchange_in_16_bits(impl, folder):
    """Where the iteration runs in 16 bits, fp32 matrices of any size travel in 16 bits too."""
    with internals.iteration_in_16_bits(), exchanges() as sent:
        twins = Twins(impl, [({}, [(40, 64)] * 2)], mesh_of(impl.device), [Shard(0)], F32, lr=1.0, eps=0.0)
        starts = outcome(twins.alone)
        twins.give_grads()
        for pair, size in zip(zip(twins.params, params_of(twins.alone)), (1e-30, 1e30)):
            for param in pair:
                param.grad *= size
        twins.step()
    assert [call.args[1].dtype for call in sent.call_args_list] == [BF16] * 2
    for got, want, start in zip(outcome(twins.sharded), outcome(twins.alone), starts):
        assert (got - want).norm() < 0.03 * (want - start).norm()


# ---------------------------------------------------------------------------------------------- Refusals
@contextmanager
def refused_everywhere(twins, message):
    before = outcome(twins.sharded)
    with pytest.raises((RuntimeError, TypeError), match=message):
        yield
    assert_same_bits(outcome(twins.sharded), before)


def disagreements(impl, folder):
    """No rank is left waiting, nothing changes, and the next step is right."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    groups = [({}, [(6, 5), (6, 5)]), ({"use_muon": False}, [(4,)])]
    twins = Twins(impl, groups, mesh_of(impl.device), [Shard(0)], max_grad_norm=1.0).train(1)
    # The gradients that the last rank lacks, and those that the others lack.
    for lacking in (([0], []), ([0], [1]), ([0, 1, 2], [])):
        twins.give_grads()
        for number in lacking[0 if is_last else 1]:
            twins.params[number].grad = None
        with refused_everywhere(twins, "gradients for different sharded matrices"):
            twins.sharded.step()

    twins.give_grads()
    state = twins.sharded.state[twins.params[2]]
    with (
        mock.patch.dict(state, {"exp_avg": "damaged"} if is_last else {}),
        refused_everywhere(twins, "exp_avg is a str" if is_last else "another rank refused"),
    ):
        twins.sharded.step()

    twins.params[0].grad = params_of(twins.alone)[0].grad = None  # On all ranks, which is no fault.
    twins.step()
    twins.train(1).assert_agree()

    twins = Twins(impl, [({}, [(6, 4), (4, 6)])], mesh_of(impl.device), [Shard(0)])
    twins.give_grads()
    with refused_everywhere(twins, "different orders"):
        impl.make("Muon", twins.params[::-1] if is_last else twins.params).step()

    twins = Twins(impl, [({}, [(6, 4), (6, 4)])], mesh_of(impl.device), [Shard(0)])
    twins.give_grads()
    named = list(zip(("first", "second"), twins.params))
    with refused_everywhere(twins, "different orders"):
        impl.make("Muon", named[::-1] if is_last else named).step()

    # No matrix is cut here, so the other ranks would wait only for the norm.
    stacks = [({"flatten": False}, [(dist.get_world_size(), 3, 4)])]
    twins = Twins(impl, stacks, mesh_of(impl.device), [Shard(0)], max_grad_norm=1.0).train(1)
    state = twins.sharded.state[twins.params[0]]
    with (
        refused_everywhere(twins, "is a str" if is_last else "another rank refused"),
        mock.patch.dict(state, {"momentum_buffer": "damaged"} if is_last else {}),
    ):
        twins.sharded.step()


def disagreements_on_keys(impl, folder):
    """Each of these keys changes which rank gets which matrix, or whether a rank comes to the exchange."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    groups = [({}, [(6, 6)]), ({"flatten": False}, [(6, 6, 6)])]
    twins = Twins(impl, groups, mesh_of(impl.device), [Shard(0)])
    twins.give_grads()
    for number, keys, message in [
        (0, {"eps": 1e-8}, "group keys"),
        (0, {"use_muon": False, "betas": (0.9, 0.99)}, "group keys"),
        (1, {"flatten": True}, "group keys"),
        (0, {"lr": "1e-3"}, "lr must be a number" if is_last else "another rank refused"),
    ]:
        with (
            refused_everywhere(twins, message),
            mock.patch.dict(twins.sharded.param_groups[number], keys if is_last else {}),
        ):
            twins.sharded.step()

    # To move this gradient, the last rank would start a collective that no other joins.
    partial = DTensor.from_local(impl.randn(6, 6, 6, dtype=F64), mesh_of(impl.device), [Partial()])
    twins.params[1].grad = partial if is_last else None
    with refused_everywhere(twins, "gradients for different sharded matrices"):
        twins.sharded.step()
    twins.train(1).assert_agree()


def disagreements_without_a_cpu_backend(impl, folder):
    """The ranks then compare on their mesh's device, as after `init_process_group("nccl")`."""
    with mock.patch.object(dist, "get_backend_config", lambda group=None: "cuda:nccl"):
        disagreements_on_keys(impl, folder)


def disagreement_in_one_of_two_meshes(impl, folder):
    """Only two ranks see it, but the other two would wait for them in the first mesh."""
    mesh = mesh_of(impl.device, 2, 2)
    sites = [(mesh["tp"], [Shard(0)]), (mesh["dp"], [Shard(0)])]
    twins = Twins(impl, [({}, [(6, 5), (6, 5)])], None, sites).train(1)
    twins.give_grads()
    if dist.get_rank() == 0:
        twins.params[1].grad = None
    with refused_everywhere(twins, "gradients for different sharded matrices"):
        twins.sharded.step()
    twins.train(1).assert_agree()


def odd_dtensors(impl, folder):
    mesh, ranks = mesh_of(impl.device), dist.get_world_size()
    partial = nn.Parameter(DTensor.from_local(impl.randn(3, 4), mesh, [Partial()]))
    partial.grad = partial.detach()
    with pytest.raises(RuntimeError, match="Partial placement"):
        impl.make("Muon", [partial]).step()
    for placement in (Shard(0), Replicate()):
        shape = {"shape": (2 * ranks, 4), "stride": (4, 1)}
        misshapen = nn.Parameter(DTensor.from_local(impl.randn(3, 4), mesh, [placement], **shape))
        with pytest.raises(ValueError, match=r"its shard has shape \(3, 4\)"):
            impl.make("Muon", [misshapen])


# ---------------------------------------------------------------------------------------------- Models
def new_model(impl, dtype=F64):
    torch.manual_seed(0)
    widths = (6, 11, 6, 1, 4, 3)
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    return nn.Sequential(layers[0], nn.Tanh(), *layers[1:]).to(impl.device, dtype)


def groups_of(model, **adamw):
    """The first matrix is cut into blocks, because otherwise the order of its rows would not matter."""
    return muon_groups(
        model, adamw={"lr": 0.01, **adamw}, overrides={"*0.weight": {"split_sizes": (7, 2, 2)}}
    )


def sharded(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def backward(impl, model, step, part=0, parts=1):
    inputs = torch.randn(24, 6, generator=torch.Generator().manual_seed(step)).chunk(parts)[part]
    (model(inputs.to(impl.device, next(model.parameters()).dtype)) - 1).square().mean().backward()


def own_part():
    return dist.get_rank(), dist.get_world_size()


def assert_trains_like_one_process(impl, model, optimizer, part=None, **options):
    """The last comparison is of what the model computes, which shows any row that is in the wrong place."""
    alone = new_model(impl)
    truth = impl.make("Muon", groups_of(alone), **options)
    for step in range(3):
        optimizer.zero_grad()
        truth.zero_grad()
        backward(impl, model, step, *(part or own_part()))
        backward(impl, alone, step)
        optimizer.step()
        truth.step()
    weights = list(map(whole, model.parameters()))
    assert_near(weights, list(map(whole, alone.parameters())), 1e-8)
    assert_same_on_every_rank(weights)
    inputs = torch.eye(6, dtype=F64, device=impl.device)
    with torch.no_grad():
        assert_near([model(inputs)], [alone(inputs)], 1e-8)
    return truth


def assert_fsdp2_is_right(impl, model, part=None):
    options = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.5}
    optimizer = impl.make("Muon", groups_of(model), **options)
    truth = assert_trains_like_one_process(impl, model, optimizer, part, **options)
    assert truth.grad_norm > 0.5
    assert_near([whole(optimizer.grad_norm)], [whole(truth.grad_norm)], 1e-8)
    assert_near(outcome(optimizer), outcome(truth), 1e-8)
    return optimizer


def fsdp2(impl, folder):
    model = sharded(new_model(impl), mesh_of(impl.device))
    optimizer = assert_fsdp2_is_right(impl, model)
    before = outcome(optimizer)
    if dist.get_rank() == 0:
        params_of(optimizer)[0].grad.to_local()[0, 0] = math.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_bits(outcome(optimizer), before)


def hsdp(impl, folder):
    assert_fsdp2_is_right(impl, sharded(new_model(impl), mesh_of(impl.device, 2, 2)))


def descending_mesh(impl, folder):
    mesh = DeviceMesh(impl.device, list(reversed(range(dist.get_world_size()))))
    assert_fsdp2_is_right(impl, sharded(new_model(impl), mesh))


def cpu_offload(impl, folder):
    """The shards are on the CPU whatever the device, so the optimizer chooses its own path."""
    policy = CPUOffloadPolicy(pin_memory=impl.device == "cuda")
    model = sharded(new_model(impl), mesh_of(impl.device), offload_policy=policy)
    optimizer, devices = assert_fsdp2_is_right(Impl("auto", impl.device), model), set()
    with internals.iteration_replaced_by(lambda stack: devices.add(stack.device.type)):
        optimizer.step()
    assert devices <= {impl.device} and (devices or dist.get_rank())  # Even if no rank cuts the matrices.


def with_tensor_parallelism(model, mesh):
    """The hidden width of 11 is cut unevenly, so it stays a DTensor between the two layers."""
    return parallelize_module(
        model, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    )


def tensor_parallelism(impl, folder):
    assert_fsdp2_is_right(impl, with_tensor_parallelism(new_model(impl), mesh_of(impl.device)), part=(0, 1))


def fsdp2_with_tensor_parallelism(impl, folder):
    mesh = mesh_of(impl.device, dist.get_world_size() // 2, 2)
    model = sharded(with_tensor_parallelism(new_model(impl), mesh["tp"]), mesh["dp"])
    optimizer = assert_fsdp2_is_right(impl, model, part=(mesh["dp"].get_local_rank(), mesh["dp"].size()))
    first = params_of(optimizer)[0]
    assert internals.torch_private.is_strided_shard(first.placements[0])
    assert "one rank gathers" in optimizer.explain()[0].reason


def in_backward(impl, folder):
    """Buckets change which matrices share an exchange, and must change nothing else."""
    models = [sharded(new_model(impl), mesh_of(impl.device)) for _ in range(2)]
    early, ordinary = (impl.make("Muon", groups_of(model), ema_decay=0.5) for model in models)
    for step in range(2):
        with mock.patch.object(internals.in_backward, "BUCKET_BYTES", 200), early.step_in_backward():
            backward(impl, models[0], step, *own_part())
            assert models[0][2].weight.grad is None
        backward(impl, models[1], step, *own_part())
        ordinary.step()
        ordinary.zero_grad()
    assert_near(outcome(early), outcome(ordinary))


def shared_work_in_backward(impl, folder):
    """Each matrix would fill a bucket by itself, and the ranks still get even shares."""
    twins = Twins(impl, [({}, [(12, 12)] * 2 * dist.get_world_size())], mesh_of(impl.device), [Shard(0)])
    loss = sum(param.to_local().square().sum() for param in twins.params)
    with (
        mock.patch.object(internals.in_backward, "BUCKET_BYTES", 200),
        exchanges() as sent,
        twins.sharded.step_in_backward(),
    ):
        loss.backward()
    # In each of two buckets, this rank receives one whole matrix. A lone rank has them already.
    received = [call.args[0].numel() for call in sent.call_args_list[::2]]
    assert received == ([12 * 12] * 2 if dist.get_world_size() > 1 else [])


def ddp(impl, folder):
    model = nn.parallel.DistributedDataParallel(new_model(impl), gradient_as_bucket_view=True)
    optimizer = impl.make("Muon", groups_of(model), max_grad_norm=0.5)
    assert_trains_like_one_process(impl, model, optimizer, max_grad_norm=0.5)
    assert profile_of(optimizer)[0] == 0


def zero_redundancy(impl, folder):
    model = nn.parallel.DistributedDataParallel(new_model(impl))
    optimizer = ZeroRedundancyOptimizer(
        groups_of(model), torch_ext_optim.Muon, lr=0.1, max_grad_norm=0.5, **impl.flags
    )
    optimizer.optim.shard_group = dist.group.WORLD
    assert_trains_like_one_process(impl, model, optimizer, max_grad_norm=0.5)
    assert 0 < len(optimizer.optim.state) < len(list(model.parameters()))
    # A rank gets all of a group's names with only some of its parameters.
    by_name = dict(model.named_parameters())
    for route, param in zip(optimizer.optim.explain(), params_of(optimizer.optim)):
        assert by_name.get(route.name, param) is param


# ---------------------------------------------------------------------------------------------- Checkpoints
CHECKPOINTS = {
    "fp64": (F64, {"max_grad_norm": 0.5, "ema_decay": 0.5}, {}),
    "6_bytes": (BF16, {"stochastic_rounding": True}, {"state_bits": 8}),
}


def new_run(impl, name):
    dtype, options, adamw = CHECKPOINTS[name]
    model = sharded(new_model(impl, dtype), mesh_of(impl.device))
    return model, impl.make("Muon", groups_of(model, **adamw), **options)


def advance(optimizer, steps):
    """The gradients do not depend on the number of ranks."""
    for step in steps:
        torch.manual_seed(step)
        for param in params_of(optimizer):
            param.grad = placed_like(param, torch.randn(param.shape).to(param.device, param.dtype))
        optimizer.step()
    optimizer.zero_grad()


def save_checkpoints(impl, folder):
    for name in CHECKPOINTS:
        model, optimizer = new_run(impl, name)
        advance(optimizer, range(2))
        dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer))), checkpoint_id=folder / name)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        full = copy.deepcopy(get_state_dict(model, optimizer, options=options))
        advance(optimizer, range(2, 4))
        saved = {"full": full, "outcome": outcome(optimizer), "ranks": dist.get_world_size()}
        if dist.get_rank() == 0:
            torch.save(saved, folder / f"{name}.pt")
    dist.barrier()


def resume_checkpoints(impl, folder):
    for name, is_full in itertools.product(CHECKPOINTS, (False, True)):
        (model, optimizer), saved = new_run(impl, name), torch.load(folder / f"{name}.pt")
        model_state, optim_state = saved["full"] if is_full else get_state_dict(model, optimizer)
        if not is_full:
            dcp.load({"model": model_state, "optim": optim_state}, checkpoint_id=folder / name)
        options = StateDictOptions(full_state_dict=is_full)
        set_state_dict(
            model, optimizer, model_state_dict=model_state, optim_state_dict=optim_state, options=options
        )
        advance(optimizer, range(2, 4))
        if saved["ranks"] == dist.get_world_size():
            assert_same_bits(outcome(optimizer), saved["outcome"])
        else:  # Other stacks are multiplied, so a bf16 weight may round the other way.
            assert_near(outcome(optimizer), saved["outcome"], 1e-10 if name == "fp64" else 2**-7)


# ---------------------------------------------------------------------------------------------- Flat shards
def assert_refused_by_name(impl, model, library):
    """The library's marks on its parameters are private, so this also notices if they are lost."""
    with pytest.raises(ValueError, match=f"held by {library}"):
        muon_groups(model)
    for keys in ({}, {"use_muon": False}):
        with pytest.raises(ValueError, match=f"held by {library}"):
            impl.make("Muon", [{"params": model.parameters(), **keys}])


def fsdp1(impl, folder):
    wrap = functools.partial(FullyShardedDataParallel, device_id=torch.device(impl.device))
    for use_orig_params in (True, False):
        assert_refused_by_name(impl, wrap(new_model(impl), use_orig_params=use_orig_params), "FSDP1")

    # The optimizer is made first. Only the first rank holds any part of Muon's one matrix.
    model = new_model(impl)
    matrix, *others = model.parameters()
    optimizer = impl.make("Muon", [{"params": [matrix]}, {"params": others, "use_muon": False}])
    backward(impl, wrap(model, use_orig_params=True), 0)
    with pytest.raises(RuntimeError, match="held by FSDP1"):
        optimizer.step()
    assert not optimizer.state


def deepspeed_zero(impl, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and gloo will do.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    for stage in (1, 2, 3):
        config = {
            "train_batch_size": 24,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, **buckets},
        }
        model = new_model(impl, F32)
        optimizer = impl.make("Muon", groups_of(model))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        assert_refused_by_name(impl, model, "DeepSpeed's ZeRO")
        engine.backward(engine(impl.randn(4, 6)).sum())
        with pytest.raises(RuntimeError, match="DeepSpeed's ZeRO"):
            engine.step()
        assert not any(optimizer.state.values())


def run_rank(rank, scenarios, world_size, backend, device, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="torch_ext_optim")
    if device != "cpu":
        torch.cuda.set_device(rank if device == "cuda" else device)
    dist.init_process_group(
        BACKENDS[device],
        store=dist.FileStore(str(folder / f"store-of-{world_size}"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=120),
    )
    for scenario in scenarios.split(","):
        globals()[scenario](Impl(backend, torch.device(device).type, {"backend": backend}, backend), folder)
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {rank} passed", flush=True)


if __name__ == "__main__":
    scenarios, world_size, backend, device, folder = sys.argv[1:]
    arguments = scenarios, int(world_size), backend, device, Path(folder)
    # Forked ranks share the imports, which take longer than most scenarios.
    start_method = "fork" if sys.platform == "linux" and device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, arguments, int(world_size), start_method=start_method)
