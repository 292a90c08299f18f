"""The swap inside Trainer, peft, Accelerate and Lightning, against the same run on `torch.optim`."""

import contextlib
import functools
import importlib
import os

import pytest
import torch
from support import (
    CUDA,
    FOREACH,
    HAS_C,
    HAS_TRITON,
    NATIVE,
    TRITON,
    assert_agrees,
    assert_close,
    assert_same_bits,
    everything,
    params_of,
)
from torch import nn

import torch_ext_optim

if os.environ.get("CI"):  # There, a missing library must fail and not skip.
    import accelerate
    import lightning
    import transformers
else:
    accelerate, lightning, transformers = map(
        pytest.importorskip, ("accelerate", "lightning", "transformers")
    )

# The C kernel shares Triton's host code, so Triton's slow interpreter would add nothing here.
IMPLEMENTATIONS = [FOREACH, *([NATIVE] if HAS_C else []), *([TRITON] if CUDA and HAS_TRITON else [])]
on_each_implementation = pytest.mark.parametrize("impl", IMPLEMENTATIONS, ids=lambda impl: impl.name)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer leaves its choices there.
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def hugging_face_trainer(impl, model, folder, swap=False, **arguments):
    rows = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=4,
        optim="adamw_torch_fused",
        learning_rate=0.01,
        adam_beta2=0.95,
        adam_epsilon=1e-4,  # The key bias's gradient is pure rounding noise, which Adam magnifies.
        weight_decay=0.1,
        use_cpu=impl.device == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    _, hyperparameters = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    return transformers.Trainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(torch_ext_optim.AdamW, {**hyperparameters, **impl.flags}) if swap else None,
        **arguments,
    )


@pytest.mark.parametrize("switch", ["argument", "patch"])
@on_each_implementation
def test_trainer_resumes_a_torch_run_on_ours(impl, switch, tmp_path):
    def train(folder, ours, resume=None):
        model = tiny_gpt2()
        with torch_ext_optim.patch(**impl.flags) if ours and switch == "patch" else contextlib.nullcontext():
            trainer = hugging_face_trainer(impl, model, tmp_path / folder, swap=ours and switch == "argument")
            trainer.train(resume_from_checkpoint=resume)
        if ours:
            assert {route.path for route in trainer.optimizer.optimizer.explain()} == {impl.path}
        else:
            assert type(trainer.optimizer.optimizer) is torch.optim.AdamW
        return list(model.parameters())

    want = train("torch", ours=False)
    assert_close(train("resumed", ours=True, resume=str(tmp_path / "torch" / "checkpoint-3")), want)
    assert_close(train("ours", ours=True), want)


@pytest.mark.slow
@on_each_implementation
def test_a_bf16_lora_run_resumes_with_its_masters(impl, tmp_path):
    peft = importlib.import_module("peft") if os.environ.get("CI") else pytest.importorskip("peft")

    def train(folder, resume=None):
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(tiny_gpt2().bfloat16(), config, autocast_adapter_dtype=False)
        model.load_adapter = functools.partial(model.load_adapter, autocast_adapter_dtype=False)
        with torch_ext_optim.patch(master_weights=True, **impl.flags):
            trainer = hugging_face_trainer(impl, model, tmp_path / folder)
            trainer.train(resume_from_checkpoint=resume)
        optimizer = trainer.optimizer.optimizer
        assert {param.dtype for param in params_of(optimizer)} == {torch.bfloat16}
        return optimizer.get_master_weights()

    masters = train("whole")
    assert not any(torch.equal(master, master.bfloat16().float()) for master in masters)
    assert_same_bits(train("resumed", resume=str(tmp_path / "whole" / "checkpoint-3")), masters)


def batches(side):
    """The third overflows."""
    return [side.randn(4, 3) * (torch.inf if index == 2 else 1) for index in range(6)]


@on_each_implementation
def test_accelerate_clips_skips_an_overflow_and_resumes(impl, kind, tmp_path):
    def story(side):
        data, skipped = batches(side), []
        for part in (data[:4], data[4:]):
            accelerator = accelerate.Accelerator(cpu=side.device == "cpu", mixed_precision="fp16")
            if accelerator.scaler is None:  # It makes one only for a GPU.
                accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
            accelerator.scaler._init_scale = 128.0
            model = nn.Linear(3, 2)
            model, optimizer = accelerator.prepare(model, side.make(kind, model.parameters()))
            if skipped:
                accelerator.load_state(tmp_path / side.name)
            for inputs in part:
                optimizer.zero_grad()
                accelerator.backward(model(inputs).square().mean())
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                skipped.append(optimizer.step_was_skipped)
            accelerator.save_state(tmp_path / side.name)
        assert skipped == [False, False, True, False, False, False]
        return list(model.parameters())

    assert_agrees(impl, story)


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.layer, self.make_optimizer, self.norms = nn.Linear(3, 2), make_optimizer, []

    def training_step(self, inputs):
        return self.layer(inputs.to(self.layer.weight.dtype)).float().square().mean()

    def on_train_batch_end(self, *args):
        self.norms.append(getattr(self.optimizers(), "grad_norm", None))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def lightning_trainer(side, folder, epochs, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return lightning.Trainer(
        accelerator=side.device, devices=1, max_epochs=epochs, default_root_dir=folder, **quiet, **options
    )


@on_each_implementation
def test_lightning_clips_skips_an_overflow_and_resumes(impl, kind, tmp_path):
    def story(side):
        data, checkpoint = torch.utils.data.DataLoader(batches(side), batch_size=None), None
        for epochs in (1, 2):
            scaler = torch.amp.GradScaler(side.device, init_scale=128.0)
            precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", side.device, scaler)
            trainer = lightning_trainer(side, tmp_path, epochs, plugins=precision, gradient_clip_val=0.5)
            module = Regression(lambda params: side.make(kind, params))
            trainer.fit(module, data, ckpt_path=checkpoint)
            checkpoint = tmp_path / f"{side.name}.ckpt"
            trainer.save_checkpoint(checkpoint)
        assert scaler.get_scale() == 32
        return list(module.parameters())

    assert_agrees(impl, story)


@on_each_implementation
def test_lightnings_wrapper_shows_our_attributes(impl, tmp_path):
    module = Regression(lambda params: impl.make("AdamW", params, max_grad_norm=0.5, skip_nonfinite=True))
    trainer = lightning_trainer(impl, tmp_path, 1)
    trainer.fit(module, torch.utils.data.DataLoader(batches(impl), batch_size=None))
    assert [bool(norm.isfinite()) for norm in module.norms] == [True, True, False, True, True, True]
    assert module.optimizers().skipped_steps == 1


@on_each_implementation
def test_a_patched_lightning_run_resumes_without_the_patch(impl, kind, tmp_path):
    def fit(epochs, checkpoint=None, **options):
        torch.manual_seed(0)
        module = Regression(lambda params: getattr(torch.optim, kind)(params, lr=0.1))
        trainer = lightning_trainer(impl, tmp_path, epochs, **options)
        trainer.fit(
            module, torch.utils.data.DataLoader(batches(impl)[:2], batch_size=None), ckpt_path=checkpoint
        )
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module

    want = fit(2, gradient_clip_val=0.5)
    with torch_ext_optim.patch(max_grad_norm=0.5, **impl.flags):
        assert fit(1).norms[0] > 0.5
    resumed = fit(2, tmp_path / "last.ckpt", gradient_clip_val=0.5)
    assert resumed.norms == [None, None]
    assert_close(list(resumed.parameters()), list(want.parameters()))


# Each of these stacks trains in bf16, and saves halfway. With `resume`, it trains only the second half.


def run_trainer(impl, make, folder, resume):
    model = tiny_gpt2().to(impl.device, torch.bfloat16)
    optimizer = make(model.parameters())
    trainer = hugging_face_trainer(impl, model, folder / str(resume), optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=str(folder / "False" / "checkpoint-3") if resume else None)
    return optimizer


def run_lightning(impl, make, folder, resume):
    module = Regression(make).bfloat16()
    module.on_train_epoch_end = lambda: trainer.save_checkpoint(folder / f"{module.current_epoch}.ckpt")
    trainer = lightning_trainer(impl, folder, epochs=2)
    data = torch.utils.data.DataLoader(batches(impl)[:2], batch_size=None)
    trainer.fit(module, data, ckpt_path=folder / "0.ckpt" if resume else None)
    return trainer.optimizers[0]


def run_accelerate(impl, make, folder, resume, loads_first=False):
    """`prepare` saves and reloads the optimizer's state, and drops the record on the way."""
    accelerator = accelerate.Accelerator(cpu=impl.device == "cpu")
    model, data = nn.Linear(3, 2).to(impl.device, torch.bfloat16), impl.randn(4, 4, 3, dtype=torch.bfloat16)
    optimizer = make(model.parameters())
    if resume and loads_first:
        model.load_state_dict(torch.load(folder / "pytorch_model.bin", weights_only=True))
        optimizer.load_state_dict(torch.load(folder / "optimizer.bin", weights_only=True))
    model, wrapper = accelerator.prepare(model, optimizer)
    if resume and not loads_first:
        accelerator.load_state(folder)
    for step in range(2 if resume else 0, 4):
        wrapper.zero_grad()
        accelerator.backward(model(data[step]).float().square().mean())
        wrapper.step()
        if step == 1:
            accelerator.save_state(folder, safe_serialization=False)
    return optimizer


STACKS = {
    "Trainer": run_trainer,
    "Lightning": run_lightning,
    "Accelerate, prepared and then loaded": run_accelerate,
    "Accelerate, loaded and then prepared": functools.partial(run_accelerate, loads_first=True),
}
# The class, and the added options that only the first run is given.
FORGOTTEN = [
    ("AdamW", {"master_weights": True, "ema_decay": 0.5, "max_grad_norm": 0.01, "eps_hat": True}),
    ("AdamW", {"state_bits": 8, "max_grad_value": 0.01}),
    ("SGD", {}),  # The count that seeds their noise is only in the record.
    ("Muon", {}),
]
# No backend has a part in loading, but a device has.
on_one_implementation = pytest.mark.parametrize(
    "impl", [TRITON if CUDA and HAS_TRITON else FOREACH], ids=lambda impl: impl.name
)


def optimizer_maker(impl, kind, **options):
    def make(params):
        if kind == "Muon":
            params = [{"params": [param], "use_muon": param.ndim == 2} for param in params]
        return impl.make(kind, params, lr=0.01, **options)

    return make


@on_one_implementation
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(("name", "options"), FORGOTTEN, ids=str)
def test_a_bf16_resume_that_forgets_the_options_goes_on_bit_for_bit(impl, stack, name, options, tmp_path):
    runs = []
    for resume, stated in ((False, options), (True, {})):
        torch.manual_seed(0)
        runs.append(STACKS[stack](impl, optimizer_maker(impl, name, **stated), tmp_path, resume))
    whole, resumed = runs
    assert_same_bits(everything(resumed), everything(whole))
    assert all(f"{option}={value}" in repr(resumed) for option, value in options.items())


@on_one_implementation
def test_a_run_that_omegaconf_configured_resumes_under_accelerate(impl, tmp_path):
    omegaconf = (
        importlib.import_module("omegaconf") if os.environ.get("CI") else pytest.importorskip("omegaconf")
    )
    config = omegaconf.OmegaConf.create(
        "{betas: [0.8, 0.9], eps: 1e-6, state_bits: 8, ema_decay: 0.5, max_grad_norm: 1}"
    )
    runs = []
    for resume, stated in ((False, config), (True, {})):
        torch.manual_seed(0)
        runs.append(run_accelerate(impl, optimizer_maker(impl, "AdamW", **stated), tmp_path, resume))
    whole, resumed = runs
    assert_same_bits(everything(resumed), everything(whole))
    assert resumed.param_groups[0]["betas"] == (0.8, 0.9)
