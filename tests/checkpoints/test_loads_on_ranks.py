"""Loads on two gloo ranks. The test runs this file, since starting the processes takes most of the time."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from support import assert_same_bits, everything, run_python, through_file
from torch import nn

import torch_ext_optim

BF16 = torch.bfloat16


def new_model(dtype=BF16):
    """Five rows shard unevenly, and one row leaves a rank with an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))
        model(inputs.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same_on_both_ranks(tensors):
    both = [None, None]
    dist.all_gather_object(both, [tensor.detach() for tensor in tensors])
    assert_same_bits(*both)


def zero_follows_the_usual_rules():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def wrapped(model, **options):
        return ZeroRedundancyOptimizer(model.parameters(), torch_ext_optim.AdamW, lr=0.1, **options)

    saved_options = {"state_bits": 8, "master_weights": True, "ema_decay": 0.5, "max_grad_value": 0.01}
    model = new_model()
    source = wrapped(model, **saved_options, eps_hat=True, zero_grads=True)
    train(model, source, range(3))
    source.consolidate_state_dict()
    saved = [through_file((model.state_dict(), source.state_dict())) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    train(model, source, range(3, 6))

    def resumed(steps_before=0, **options):
        twin = new_model()
        optimizer = wrapped(twin, **options)
        train(twin, optimizer, range(steps_before))
        twin.load_state_dict(saved[0][0])
        optimizer.load_state_dict(copy.deepcopy(saved[0][1]))
        train(twin, optimizer, range(3, 6))
        return optimizer

    for optimizer in (resumed(), resumed(state_bits=8), resumed(2, **saved_options)):
        assert_same_bits(everything(optimizer.optim), everything(source.optim))
        assert "zero_grads=True" not in repr(optimizer.optim)
    optimizer = resumed(state_bits=32, ema_decay=None, max_grad_value=5.0)
    for _ in range(2):
        for state in optimizer.optim.state.values():
            assert state.keys() == {"step", "exp_avg", "exp_avg_sq", "master_residual"}
        assert "max_grad_value=5.0" in repr(optimizer.optim)
        optimizer.step()
    optimizer.param_groups[0]["state_bits"] = 8  # An edit is no load.
    optimizer.step()
    assert all("packed_moments" in state for state in optimizer.optim.state.values())


def zero_loads_the_options_of_a_run_without_state():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, twin = new_model(torch.float32), new_model(torch.float32)
    source = ZeroRedundancyOptimizer(model.parameters(), torch_ext_optim.SGD, lr=0.1, max_grad_value=0.01)
    optimizer = ZeroRedundancyOptimizer(twin.parameters(), torch_ext_optim.SGD)
    optimizer.load_state_dict(torch.optim.Optimizer.state_dict(source))
    train(model, source, range(2))
    train(twin, optimizer, range(2))
    assert_same_bits(list(twin.parameters()), list(model.parameters()))


def loaded_clipping_waits_for_the_shard_group_that_the_run_had():
    stage = new_model(torch.float32)
    source = torch_ext_optim.SGD(stage.parameters(), max_grad_norm=1.0, shard_group=dist.group.WORLD)
    optimizer = torch_ext_optim.SGD(stage.parameters())
    optimizer.load_state_dict(through_file(source.state_dict()))
    with pytest.raises(RuntimeError, match="the saved run had a shard_group"):
        train(stage, optimizer, [0])
    optimizer.shard_group = dist.group.WORLD
    for each in (optimizer, source):
        each.step()
    assert optimizer.grad_norm == source.grad_norm


def a_whole_checkpoint_from_rank_0_loads_into_any_format():
    from torch.distributed.checkpoint import state_dict as checkpoints
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    from_rank_0 = checkpoints.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    all_off = {"master_weights": False, "state_bits": None, "ema_decay": None}
    everything_on = {"master_weights": True, "ema_decay": 0.5}
    for kind, saved_options, options in [
        ("AdamW", everything_on, {"state_bits": 8}),
        ("AdamW", {"state_bits": 8}, everything_on),
        ("SGD", {"momentum": 0.9, "stochastic_rounding": True}, {"momentum": 0.9}),
    ]:
        make, model = getattr(torch_ext_optim, kind), new_model()
        source = make(model.parameters(), lr=0.01, **saved_options)
        train(model, source, range(3))
        whole = checkpoints.get_optimizer_state_dict(model, source)
        alone = make(copy.deepcopy(model).parameters(), **all_off | options)
        alone.load_state_dict(through_file(source.state_dict()))
        for is_sharded in (True, False):
            twin = fully_shard(copy.deepcopy(model), mesh=mesh) if is_sharded else copy.deepcopy(model)
            optimizer = make(twin.parameters(), **options)
            given = copy.deepcopy(whole) if dist.get_rank() == 0 else {}
            checkpoints.set_optimizer_state_dict(twin, optimizer, given, options=from_rank_0)
            key = (
                "momentum_buffer"
                if kind == "SGD"
                else "packed_moments"
                if "state_bits" in options
                else "exp_avg"
            )
            got = [optimizer.state[param][key] for param in twin.parameters()]
            got = [tensor.full_tensor() for tensor in got] if is_sharded else got
            assert_same_bits(got, [state[key] for state in alone.state.values()])
            train(twin, optimizer, range(3, 5))
            if not is_sharded:
                assert_same_on_both_ranks(everything(optimizer))


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store", 2), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    zero_follows_the_usual_rules()
    loaded_clipping_waits_for_the_shard_group_that_the_run_had()
    zero_loads_the_options_of_a_run_without_state()
    a_whole_checkpoint_from_rank_0_loads_into_any_format()
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {rank} passed", flush=True)


@pytest.mark.slow
def test_loads_by_wrappers_and_from_rank_0(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    printed = run_python(__file__, tmp_path, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    assert printed.count("passed") == 2


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), 2, start_method="spawn")
