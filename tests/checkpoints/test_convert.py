"""`convert_state_dict`, on checkpoints that the other libraries write."""

import contextlib
import copy
import io
import subprocess
import sys
import warnings
from dataclasses import dataclass

import other_libraries
import pytest
import torch
from support import ROOT, assert_same_bits
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_ext_optim
from torch_ext_optim import convert_state_dict

slow = pytest.mark.slow  # Importing any of the libraries takes seconds.

# Whole blocks, a short last block, and too small to quantise. The last is in a group of its own.
SHAPES = [(16, 4, 8, 8), (4133,), (5, 3), (7,)]
ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}
SGD = {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.3}
FLASH = {"master_weight_bits": None}
UNSAVED_DECAY = "whether weight decay was decoupled"


@dataclass
class Run:
    """Another library's checkpoint, and the step that the library took after saving it."""

    saved: dict
    weights: list  # At full precision, where the library keeps low bits.
    grads: list
    change: list
    dtype: torch.dtype


def grouped(params):
    return [{"params": params[:-1]}, {"params": params[-1:], "lr": 0.02, "weight_decay": 0.0}]


def through_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def full_precision(module, optimizer, param):
    state = optimizer.state.get(param, {})
    if "error_bits" in state:
        return module.reconstruct_fp32_param(param.detach(), state["error_bits"]).cpu()
    low_bits = state.get("kahan_comp")
    return (param.detach().float() + (0 if low_bits is None else low_bits)).cpu()


def record(library, name, options, dtype=torch.float32, channels_last=False, steps=4):
    with getattr(other_libraries, library.lower())() as (module, device):
        weights = [torch.randn(shape).to(device, dtype) for shape in SHAPES]
        if channels_last:
            weights[0] = weights[0].contiguous(memory_format=torch.channels_last)
        params = [nn.Parameter(weight) for weight in weights]
        optimizer = getattr(module, name)(grouped(params), **options)
        # A steady part and uneven sizes make the step depend on each moment and on each block's scale.
        trends = [torch.randn(shape) for shape in SHAPES]

        def step():
            grads = [(trend * (1 + torch.randn_like(trend)) / 2).to(dtype) for trend in trends]
            for param, grad in zip(params, grads):
                param.grad = torch.empty_like(param).copy_(grad)
            if options.get("gradient_release"):
                for param in params:
                    optimizer.step(param=param)
            else:
                optimizer.step()
            return grads

        for _ in range(steps):
            step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.5  # As a scheduler would.
        saved = through_file(optimizer.state_dict())
        before = [full_precision(module, optimizer, param) for param in params]
        grads = step()
        change = [full_precision(module, optimizer, param) - old for param, old in zip(params, before)]
    return Run(saved, before, grads, change, dtype)


def convert(saved, *expected):
    """Converts, with exactly one note for each expected phrase."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        converted = convert_state_dict(saved)
    notes = [note for warning in caught for note in str(warning.message).split("\n- ")[1:]]
    assert len(caught) == bool(expected) and len(notes) == len(expected), notes
    assert all(phrase in note for phrase, note in zip(expected, notes)), notes
    assert all(warning.filename == __file__ for warning in caught)
    return converted


def next_step_error(run, converted, kind, module, arguments):
    """The largest relative error of any parameter's change."""
    masters = module is torch_ext_optim and run.dtype != torch.float32
    params = [
        nn.Parameter(weight.to(run.dtype if masters else torch.float32, copy=True)) for weight in run.weights
    ]
    arguments = arguments | ({"master_weights": True} if masters else {})
    optimizer = getattr(module, kind)(grouped(params), **arguments)
    optimizer.load_state_dict(copy.deepcopy(converted))
    if masters:
        optimizer.set_master_weights(run.weights)
    for param, grad in zip(params, run.grads):
        param.grad = grad.to(param.dtype)
    optimizer.step()
    after = optimizer.get_master_weights() if masters else [param.detach() for param in params]
    return max(
        float((new - old - change).norm() / change.norm())
        for new, old, change in zip(after, run.weights, run.change)
    )


def assert_resumes(run, converted, kind, into=(torch_ext_optim, torch.optim), **arguments):
    # Where the library computes in fp32 only rounding is left, and 2% could hide a wrong count or decay.
    limit = 1e-3 if run.dtype == torch.float32 else 0.02
    for module in into:
        error = next_step_error(run, converted, kind, module, arguments)
        print(f"next-step error in {module.__name__}: {error:.1e}")
        assert error < limit


def plain_tensors(state_dict):
    """With the parts of torchao's subclasses in their place."""
    tensors = [leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, torch.Tensor)]
    return [
        part
        for tensor in tensors
        for part in ([getattr(tensor, name) for name in getattr(tensor, "tensor_attrs", ())] or [tensor])
    ]


def as_bytes(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


def needs_converting(saved, library):
    """Whether the state means something else than it would in torch's layout."""
    states = saved["state"].values()
    return {
        "bitsandbytes": bool(states),
        "torchao": any(type(state.get("exp_avg")) is not torch.Tensor for state in states),
        "optimi": True,
        "FlashOptim": any("::" in key or key == "error_bits" for state in states for key in state),
        "DeepSpeed": "step" in saved["param_groups"][0],
    }[library]


def case(library, name, options, kind, *notes, label="", **setup):
    return pytest.param(library, name, options, kind, notes, setup, id=f"{library}-{name}-{label}".strip("-"))


BF16 = {"dtype": torch.bfloat16}
# fmt: off
CASES = [
    case("bitsandbytes", "AdamW32bit", ADAM, "AdamW"),
    case("bitsandbytes", "AdamW8bit", ADAM, "AdamW"),
    case("bitsandbytes", "PagedAdamW8bit", ADAM, "AdamW"),
    case("bitsandbytes", "Adam8bit", ADAM, "Adam"),
    case("bitsandbytes", "AdamW8bit", ADAM, "AdamW", label="unstarted", steps=0),
    case("bitsandbytes", "Adam8bit", ADAM, "Adam", label="unstarted", steps=0),
    case("bitsandbytes", "SGD32bit", SGD, "SGD"),
    case("bitsandbytes", "SGD8bit", SGD, "SGD"),
    case("bitsandbytes", "SGD8bit", {**SGD, "nesterov": True}, "SGD", label="ignored_nesterov"),
    case("torchao", "AdamW8bit", ADAM, "AdamW", UNSAVED_DECAY),
    case("torchao", "AdamW4bit", ADAM, "AdamW", UNSAVED_DECAY),
    case("torchao", "AdamWFp8", ADAM, "AdamW", UNSAVED_DECAY),
    case("torchao", "_AdamW", {**ADAM, "amsgrad": True}, "AdamW", UNSAVED_DECAY, label="amsgrad"),
    case("torchao", "Adam8bit", ADAM, "Adam", UNSAVED_DECAY),
    case("torchao", "Adam8bit", {**ADAM, "weight_decay": 0, "block_size": 64}, "Adam", label="no_decay"),
    case("torchao", "AdamW8bit", ADAM, "AdamW", UNSAVED_DECAY, label="channels_last", channels_last=True),
    case("optimi", "AdamW", ADAM, "AdamW"),
    case("optimi", "Adam", ADAM, "Adam"),
    case("optimi", "Adam", {**ADAM, "decouple_wd": True}, "Adam", label="decouple_wd"),
    case("optimi", "Adam", {**ADAM, "decouple_lr": True, "weight_decay": 9e-4}, "Adam", label="decouple_lr"),
    case("optimi", "AdamW", {**ADAM, "gradient_release": True}, "AdamW", label="gradient_release"),
    case("optimi", "AdamW", {**ADAM, "gradient_release": True}, "AdamW", label="unstarted", steps=0),
    # Its bf16 weight decay bypasses the Kahan sum, and is mostly rounded away.
    case("optimi", "AdamW", {**ADAM, "weight_decay": 0}, "AdamW", "kahan_comp", label="bf16", **BF16),
    case("optimi", "SGD", SGD, "SGD"),
    case("optimi", "SGD", {**SGD, "dampening": True}, "SGD", label="dampening"),
    case("optimi", "SGD", {**SGD, "momentum": 0, "decouple_wd": True}, "SGD", label="no_momentum"),
    case("FlashOptim", "FlashAdamW", {**ADAM, **FLASH}, "AdamW", UNSAVED_DECAY, "decouple_lr"),
    case("FlashOptim", "FlashAdam", {**ADAM, **FLASH}, "Adam", UNSAVED_DECAY, "decouple_lr"),
    case("FlashOptim", "FlashAdam", {**ADAM, **FLASH, "weight_decay": 0, "quantize": False}, "Adam",
         label="unquantised"),
    case("FlashOptim", "FlashAdam", {**ADAM, **FLASH, "weight_decay": 0, "compress_state_dict": False},
         "Adam", label="uncompressed"),
    case("FlashOptim", "FlashAdam", {**ADAM, **FLASH, "weight_decay": 0, "fused": False}, "Adam",
         label="channels_last", channels_last=True),
    *(
        case("FlashOptim", "FlashAdamW", {**ADAM, "master_weight_bits": bits, "fused": False}, "AdamW",
             "error_bits", UNSAVED_DECAY, "decouple_lr", label=f"bf16_{bits}", **BF16)
        for bits in (24, 32)
    ),
    case("FlashOptim", "FlashSGD", {**SGD, **FLASH}, "SGD", "FlashSGDW", "nesterov"),
    case("FlashOptim", "FlashSGD", {**SGD, **FLASH, "dampening": 0.5}, "SGD", "FlashSGDW", label="dampening"),
    case("FlashOptim", "FlashSGD", {**SGD, **FLASH, "quantize": False}, "SGD", "FlashSGDW", "nesterov",
         label="unquantised"),
    case("FlashOptim", "FlashSGD", {"lr": 0.01, **FLASH}, "SGD", label="no_momentum"),
    case("DeepSpeed", "FusedAdam", ADAM, "AdamW", UNSAVED_DECAY),
    case("DeepSpeed", "FusedAdam", {**ADAM, "adam_w_mode": False}, "Adam", UNSAVED_DECAY, label="l2"),
    case("DeepSpeed", "FusedAdam", {**ADAM, "bias_correction": False}, "AdamW", UNSAVED_DECAY,
         "bias_correction=False", label="uncorrected"),
]
# fmt: on
if not torch.cuda.is_available():
    CASES.append(case("DeepSpeed", "DeepSpeedCPUAdam", ADAM, "AdamW", UNSAVED_DECAY))


@slow
@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(("library", "name", "options", "kind", "notes", "setup"), CASES)
def test_the_next_step_is_the_other_librarys(library, name, options, kind, notes, setup):
    run = record(library, name, options, **setup)
    original = through_file(run.saved)
    converted = convert(run.saved, *notes)
    unsaved = {"weight_decay": options.get("weight_decay", 0)} if library == "FlashOptim" else {}
    assert_resumes(run, converted, kind, **unsaved)
    if needs_converting(run.saved, library):
        with pytest.raises(ValueError, match=f"{library}'s layout.*convert_state_dict"):
            getattr(torch_ext_optim, kind)([torch.zeros(1)]).load_state_dict(run.saved)
    else:
        with pytest.warns(match=notes[-1]) if notes else contextlib.nullcontext():
            assert_resumes(run, through_file(run.saved), kind, into=[torch_ext_optim], **unsaved)

    assert repr(convert(converted)["param_groups"]) == repr(converted["param_groups"])  # It is torch's now.
    torch_keys = getattr(torch.optim, kind)([torch.zeros(1)]).param_groups[0].keys()
    left_out = {"nesterov"} if "nesterov" in notes else set()
    if kind != "SGD" and library in ("torchao", "FlashOptim", "DeepSpeed"):
        left_out = {"decoupled_weight_decay"}
    assert all(group.keys() - {"initial_lr"} == torch_keys - left_out for group in converted["param_groups"])
    for tensor in plain_tensors(converted):
        assert type(tensor) is torch.Tensor
        tensor.fill_(7)  # torch's loader shares these tensors, and a step then writes to them.
    assert len(tree_leaves(run.saved)) == len(tree_leaves(original))
    for now, before in zip(plain_tensors(run.saved), plain_tensors(original), strict=True):
        assert torch.equal(as_bytes(now), as_bytes(before))
    assert repr(run.saved["param_groups"]) == repr(original["param_groups"])


@slow
@pytest.mark.parametrize(
    ("library", "name", "options", "reason"),
    [
        ("bitsandbytes", "Lion8bit", {}, "Lion"),
        ("bitsandbytes", "RMSprop", {}, "RMSprop"),
        ("bitsandbytes", "Adagrad", {}, "Adagrad"),
        ("bitsandbytes", "LAMB", {}, "LAMB"),
        ("bitsandbytes", "LARS", {"momentum": 0.9}, "LARS"),
        ("bitsandbytes", "AdEMAMix", {}, "AdEMAMix"),
        ("optimi", "Adan", {}, "Adan"),
        ("optimi", "Lion", {}, "Lion"),
        ("optimi", "Ranger", {}, "Ranger"),
        ("optimi", "StableAdamW", {}, "StableAdamW"),
        ("FlashOptim", "FlashLion", FLASH, "Lion"),
    ],
)
def test_other_algorithms_are_refused(library, name, options, reason):
    saved = record(library, name, {"lr": 0.01, **options}, steps=1).saved
    with pytest.raises(ValueError, match=f"group 0 of this {library} checkpoint: .*{reason}"):
        convert_state_dict(saved)


@slow
def test_bitsandbytes_dampening_converts_as_its_error_advises():
    run = record("bitsandbytes", "SGD", {**SGD, "dampening": 0.5})
    with pytest.raises(ValueError, match=r"set the group's betas to \(momentum, 0\)"):
        convert_state_dict(run.saved)
    for group in run.saved["param_groups"]:
        group["betas"] = (SGD["momentum"], 0)
    assert_resumes(run, convert(run.saved), "SGD")


def unnested(saved):
    """The layout of bitsandbytes's earlier releases."""
    for state in saved["state"].values():
        state.update(state.pop("__bnb_optimizer_quant_state__"))
    for group in saved["param_groups"]:
        del group["alpha"], group["t_alpha"], group["t_beta3"]
    return saved


@slow
def test_earlier_bitsandbytes_layouts():
    run = record("bitsandbytes", "AdamW8bit", ADAM)
    saved = unnested(run.saved)
    assert_resumes(run, convert(saved), "AdamW")

    functional = other_libraries.need("bitsandbytes.functional")
    state = saved["state"][1]
    state["state1"], blocks = functional.quantize_blockwise(torch.randn(4133), state["qmap1"], blocksize=2048)
    state.update(absmax1=blocks.absmax, gnorm_vec=torch.zeros(100))
    expected = functional.dequantize_blockwise(state["state1"], blocks)
    torch.testing.assert_close(convert(saved, "percentile_clipping")["state"][1]["exp_avg"], expected)

    state["absmax1"] = torch.ones(5)
    with pytest.raises(ValueError, match="4133 quantised values have 5 scales"):
        convert_state_dict(saved)
    state["max1"] = state.pop("absmax1")
    with pytest.raises(ValueError, match="block_wise=False"):
        convert_state_dict(saved)


@slow
@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit"])
def test_bitsandbytes_channels_last_state(name):
    run = record("bitsandbytes", name, ADAM, channels_last=True)
    state = unnested(run.saved)["state"][0]
    convert(run.saved, "not contiguous")
    strides = state["state1"].stride()
    for key in ("state1", "state2"):  # As the warning advises for a run on a CPU.
        state[key] = state[key].contiguous()
    assert_resumes(run, convert(run.saved), "AdamW")
    for key in ("state1", "state2"):  # The same memory under the strides that a CUDA run would save.
        state[key] = state[key].as_strided(SHAPES[0], strides)
    assert_resumes(run, convert(run.saved, "not contiguous"), "AdamW")


@slow
def test_flashoptim_goes_on_with_the_constructors_values_or_with_edited_groups():
    run = record("FlashOptim", "FlashSGD", {**SGD, **FLASH, "nesterov": True})
    converted = convert(run.saved, "FlashSGDW", "nesterov")
    assert_resumes(run, converted, "SGD", into=[torch_ext_optim], **SGD, nesterov=True)
    for group in converted["param_groups"]:
        group["nesterov"] = True
    assert_resumes(run, converted, "SGD", **SGD)

    run = record("FlashOptim", "FlashAdamW", {**ADAM, **FLASH, "weight_decay": 0.003, "decouple_lr": True})
    converted = convert(run.saved, UNSAVED_DECAY, "decouple_lr")
    assert_resumes(run, converted, "AdamW", into=[torch_ext_optim], weight_decay=0.003 / ADAM["lr"])
    for group in converted["param_groups"]:
        group["weight_decay"] /= group["initial_lr"]
    assert_resumes(run, converted, "AdamW")


@slow
@pytest.mark.parametrize("dampening", [False, True])
def test_decoupled_sgd_decay_keeps_its_rate(dampening):
    theirs, ours = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    theirs.grad, ours.grad = torch.zeros(1), torch.zeros(1)
    other = other_libraries.need("optimi").SGD([theirs], **SGD, dampening=dampening, decouple_wd=True)
    other.step()
    optimizer = torch_ext_optim.SGD([ours])
    optimizer.load_state_dict(convert(other.state_dict(), "no decoupled weight decay"))
    for _ in range(50):
        before = theirs.item(), ours.item()
        other.step()
        optimizer.step()
    assert 1 - ours.item() / before[1] == pytest.approx(1 - theirs.item() / before[0], rel=0.02)


@slow
def test_decay_that_optimi_rounded_away_is_named():
    run = record("optimi", "AdamW", {"lr": 1e-3, "weight_decay": 0.3}, torch.bfloat16)
    converted = convert(run.saved, "kahan_comp", "rounded away")
    converted["param_groups"][0]["weight_decay"] = 0
    assert_resumes(run, converted, "AdamW")


@slow
def test_a_schedulers_keys_and_the_names_are_kept():
    model = nn.Linear(2, 2)
    other = other_libraries.need("optimi").AdamW(model.named_parameters(), lr=0.1)
    torch.optim.lr_scheduler.OneCycleLR(other, max_lr=0.5, total_steps=10, cycle_momentum=False)
    (group,) = convert(other.state_dict())["param_groups"]
    for key in ("initial_lr", "max_lr", "min_lr", "param_names"):
        assert group[key] == other.param_groups[0][key]


@slow
@pytest.mark.parametrize(
    ("library", "name", "options", "notes"),
    [
        ("torchao", "AdamW8bit", ADAM, [UNSAVED_DECAY]),
        ("FlashOptim", "FlashAdamW", {**ADAM, **FLASH}, [UNSAVED_DECAY, "decouple_lr"]),
    ],
)
def test_sharded_state_stays_sharded(library, name, options, notes):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    saved = record(library, name, options).saved
    expected = convert(saved, *notes)["state"]
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        for state in saved["state"].values():
            for key in state.keys() - {"step"}:
                state[key] = DTensor.from_local(state[key], mesh, [Shard(0)])
        for number, state in convert(saved, *notes)["state"].items():
            for key in ("exp_avg", "exp_avg_sq"):
                assert state[key].placements == (Shard(0),)
                assert type(state[key].to_local()) is torch.Tensor
                assert torch.equal(state[key].to_local(), expected[number][key])
    finally:
        torch.distributed.destroy_process_group()


def trained(module=torch.optim, kind="AdamW", dtype=torch.float32, **options):
    params = [nn.Parameter(torch.randn(size, dtype=dtype)) for size in (3, 4, 5)]
    optimizer = getattr(module, kind)(params, **options)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer.state_dict()


def zeros(dtype=torch.float32):
    """Parameters that fit the checkpoint of `trained`."""
    return [nn.Parameter(torch.zeros(size, dtype=dtype)) for size in (3, 4, 5)]


def fused_adam_layout(saved, group_step, state_steps=None):
    """torch's checkpoint in the layout that Apex's source gives it, or with `state_steps` DeepSpeed's."""
    states = {key: {**state} for key, state in saved["state"].items()}
    for key, state in states.items():
        del state["step"]
        if state_steps:
            state["step"] = state_steps[key]
    group = {key: saved["param_groups"][0][key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    return {"state": states, "param_groups": [{**group, "bias_correction": True, "step": group_step}]}


@pytest.mark.parametrize("capturable", [False, True])
def test_apex_layout(capturable):
    expected = trained(kind="Adam", lr=0.5, weight_decay=0.1)
    saved = fused_adam_layout(expected, torch.tensor([3], dtype=torch.int32) if capturable else 3)
    if capturable:
        saved["param_groups"][0]["lr"] = torch.tensor(0.5)
    with pytest.raises(ValueError, match="Apex's layout"):
        torch_ext_optim.Adam([torch.zeros(1)]).load_state_dict(saved)
    converted = convert(saved, UNSAVED_DECAY)
    torch.testing.assert_close(converted["state"], expected["state"], rtol=0, atol=0)
    del expected["param_groups"][0]["decoupled_weight_decay"]
    assert converted["param_groups"] == expected["param_groups"]
    assert type(converted["param_groups"][0]["lr"]) is float


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_keeps_its_kind_of_decay_if_the_library_did_not_save_one(decoupled):
    converted = convert(fused_adam_layout(trained(weight_decay=0.1), 3), UNSAVED_DECAY)
    optimizer = torch_ext_optim.Adam(zeros(), decoupled_weight_decay=decoupled)
    optimizer.load_state_dict(converted)
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is decoupled


def flash_sgd_layout(weight_decay):
    saved = trained(kind="SGD", **SGD)
    group = {**SGD, "weight_decay": weight_decay, "dampening": 0, "master_bytewidth": 0, "quantize": False}
    return {"state": saved["state"], "param_groups": [group | {"params": [0, 1, 2]}]}


@pytest.mark.filterwarnings("ignore:Not all of this FlashOptim run")
@pytest.mark.parametrize(
    "prepare",
    [
        lambda saved: saved,
        lambda saved: through_file(convert_state_dict(saved)),
        lambda saved: convert_state_dict([convert_state_dict(convert_state_dict(saved))]),
    ],
    ids=["as it is", "converted", "converted again"],
)
@pytest.mark.parametrize(("saved_decay", "decay"), [(0.3, 0.7), (0, 0)])
def test_sgd_keeps_what_flashoptim_did_not_save(prepare, saved_decay, decay):
    optimizer = torch_ext_optim.SGD(zeros(), lr=1, momentum=0.5, nesterov=True, weight_decay=0.7)
    optimizer.load_state_dict(prepare(flash_sgd_layout(saved_decay)))
    group = optimizer.param_groups[0]
    assert [group[key] for key in ("nesterov", "weight_decay", "momentum")] == [True, decay, SGD["momentum"]]

    resumed = torch_ext_optim.SGD(zeros())  # From now on the values are known.
    resumed.load_state_dict(optimizer.state_dict())
    assert [resumed.param_groups[0][key] for key in ("nesterov", "weight_decay")] == [True, decay]


@pytest.mark.filterwarnings("ignore:Not all of this FlashOptim run")
def test_an_unsaved_decay_stays_open_when_groups_are_joined_and_split():
    converted = convert_state_dict([trained(kind="SGD", **SGD), flash_sgd_layout(SGD["weight_decay"])])
    torchs, flashs = converted["param_groups"]
    converted["param_groups"] = [torchs, flashs | {"params": [3]}, flashs | {"params": [4, 5]}]
    first, *others = zeros()
    groups = [{"params": zeros()}, {"params": [first], "weight_decay": 0.5}, {"params": others}]
    optimizer = torch_ext_optim.SGD(groups, weight_decay=0.7)
    optimizer.load_state_dict(converted)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [SGD["weight_decay"], 0.5, 0.7]


def test_an_unsaved_decay_does_not_hide_the_formats_that_the_keys_show():
    masters = dict(trained(torch_ext_optim, "SGD", torch.bfloat16, master_weights=True))  # Without a record.
    optimizer = torch_ext_optim.SGD([{"params": zeros(torch.bfloat16)}, {"params": zeros()}])
    optimizer.load_state_dict(convert([masters, flash_sgd_layout(0.3)], "FlashSGDW", "nesterov"))
    assert "master_residual" in optimizer.state_dict()["state"][0]


def test_doubtful_deepspeed_counts_are_named():
    saved = fused_adam_layout(trained(weight_decay=0), 0, [0, 2, 1])
    assert [state["step"] for state in convert(saved, "miscounts")["state"].values()] == [2, 2, 2]
    saved = fused_adam_layout(trained(weight_decay=0), 0, [0, 0, 6])
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].bfloat16()
    convert(saved, "miscounts")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda saved: saved["param_groups"][0].update(grad_averaging=True), "not FusedAdam's"),
        (lambda saved: saved["param_groups"][0].pop("eps"), "it lacks 'eps'"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "it lacks 'exp_avg_sq'"),
        (lambda saved: saved["state"][1].update(worker_error=torch.zeros(4)), "worker_error"),
    ],
)
def test_a_known_layout_with_other_contents_is_refused(spoil, reason):
    saved = fused_adam_layout(trained(), 3)
    spoil(saved)
    with pytest.raises(ValueError, match=f"group 0 of this Apex checkpoint: .*{reason}"):
        convert_state_dict(saved)


@pytest.mark.parametrize(
    "setup",
    [
        {"kind": "AdamW", "lr": torch.tensor(0.1), "amsgrad": True},
        {"kind": "SGD", "momentum": 0.9, "nesterov": True},
        {"kind": "SGD"},
        {"module": torch_ext_optim, "dtype": torch.bfloat16, "master_weights": True},
        {"module": torch_ext_optim, "dtype": torch.float16, "master_weights": True},
        {"module": torch_ext_optim, "kind": "SGD", "momentum": 0.9, "lr_in_momentum": True},
    ],
)
def test_torchs_layout_is_only_copied(setup):
    saved = {**trained(**setup), "epoch": 3}
    for state in saved["state"].values():
        state["ema_weight"] = torch.ones(2)
    converted = convert(saved)
    assert repr(converted) == repr(saved)
    for new, old in zip(plain_tensors(converted), plain_tensors(saved), strict=True):
        assert torch.equal(as_bytes(new), as_bytes(old)) and new.data_ptr() != old.data_ptr()


def test_our_record_is_kept_as_a_copy():
    options = {"max_grad_norm": 0.5, "ema_decay": 0.9}
    saved = trained(torch_ext_optim, "SGD", torch.bfloat16, momentum=0.9, **options)
    converted = convert(saved)
    optimizer = torch_ext_optim.SGD(zeros(torch.bfloat16))
    optimizer.load_state_dict(converted)
    assert "max_grad_norm=0.5, ema_decay=0.9" in repr(optimizer)
    assert [state["step"] for state in optimizer.state.values()] == [3, 3, 3]
    for new, old in zip(plain_tensors(converted._metadata), plain_tensors(saved._metadata), strict=True):
        assert new.data_ptr() != old.data_ptr()


def test_packing_gives_the_words_that_loading_would():
    saved = trained()
    (group,) = saved["param_groups"]
    saved["param_groups"] = [group | {"params": [0], "state_bits": 32}, group | {"params": [1, 2]}]
    packed = convert_state_dict(saved, state_bits=8)
    assert [group["state_bits"] for group in packed["param_groups"]] == [32, 8]
    assert "state_bits" not in saved["param_groups"][1] and "exp_avg" in saved["state"][1]

    first, *others = zeros()
    optimizer = torch_ext_optim.AdamW(
        [{"params": [first], "state_bits": 32}, {"params": others}], state_bits=8
    )
    optimizer.load_state_dict(saved)
    for number, loaded in optimizer.state_dict()["state"].items():
        state = packed["state"][number]
        assert state.keys() == loaded.keys() and state["step"] == 3
        moments = sorted(state.keys() - {"step"})
        assert_same_bits([state[key] for key in moments], [loaded[key] for key in moments])


@pytest.mark.parametrize(
    ("setup", "bits", "reason"),
    [
        ({}, 16, "must be 8 or None, not 16"),
        ({"kind": "SGD"}, 8, "this checkpoint has none"),
        ({"amsgrad": True}, 8, "group 0: .*AMSGrad"),
        ({"dtype": torch.complex64}, 8, "parameter 0: .*no complex format"),
    ],
)
def test_what_cannot_be_packed_is_refused(setup, bits, reason):
    with pytest.raises(ValueError, match=reason):
        convert_state_dict(trained(**setup), state_bits=bits)


def test_torchs_layout_with_old_or_leftover_keys_is_not_foreign():
    saved = trained()
    group = saved["param_groups"][0]
    group.update(bias_correction=True, step=0)  # Left by loading a DeepSpeed checkpoint as it was.
    for kept in (group, (*ADAM, "amsgrad", "params")):
        saved["param_groups"] = [{key: group[key] for key in kept}]
        assert convert(saved)["param_groups"] == saved["param_groups"]
        optimizer = torch_ext_optim.AdamW(zeros())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.load_state_dict(saved)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


ADAM_GROUP = {**ADAM, "amsgrad": False, "params": [0]}


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ({}, "layout is unknown"),
        ({"optimizer_state_dict": {}, "ds_version": "0"}, "has the keys .*optimizer_state_dict"),
        ({"state": [], "param_groups": []}, "layout is unknown"),
        ({"state": {}, "param_groups": [None]}, "group 0: it has no list 'params'"),
        ({"state": {1: {"step": 1}}, "param_groups": [ADAM_GROUP]}, "no param group lists it"),
        ({"state": {0: torch.ones(2)}, "param_groups": [ADAM_GROUP]}, "parameter 0 is a Tensor"),
        ({"state": {0: {"step": 1, "exp_avg_var": 0}}, "param_groups": [ADAM_GROUP]}, "unknown.*exp_avg_var"),
        (
            {"state": {0: {"sum": 0}}, "param_groups": [{"rho": 1, "params": [0]}]},
            "params.*rho.* state .*sum",
        ),
    ],
)
def test_an_unknown_layout_is_an_error(saved, reason):
    with pytest.raises(ValueError, match=reason):
        convert_state_dict(saved)


@pytest.mark.parametrize("kind", ["RAdam", "NAdam", "Adamax", "RMSprop"])
def test_torchs_other_algorithms_are_an_error(kind):
    saved = trained(kind=kind)
    with pytest.raises(ValueError, match="layout is unknown"):
        convert_state_dict(saved)


def test_the_optimizer_itself_is_an_error():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with pytest.raises(ValueError, match=r"state_dict\(\), not a SGD"):
        convert_state_dict(optimizer)


@slow
def test_converting_needs_no_other_library(tmp_path):
    torch.save(record("bitsandbytes", "AdamW8bit", ADAM).saved, tmp_path / "saved.pt")
    program = (
        "import sys, torch, torch_ext_optim\n"
        "assert torch_ext_optim.convert_state_dict(torch.load(sys.argv[1]))['state'][0]['exp_avg'].any()\n"
        "assert not {'bitsandbytes', 'torchao', 'optimi', 'flashoptim', 'deepspeed'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "saved.pt"], cwd=ROOT, check=True)


def test_state_keys_that_became_strings_convert():
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    optimizer = torch.optim.SGD([param], momentum=0.5)
    optimizer.step()
    saved = optimizer.state_dict()
    converted = convert({**saved, "state": {"0": saved["state"][0]}})
    assert converted["state"][0]["momentum_buffer"].tolist() == [1, 1, 1]
