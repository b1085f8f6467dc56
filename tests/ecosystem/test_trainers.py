"""Hugging Face's Trainer and Accelerate, and Lightning."""

import math

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.training import ForwardingWrapper, take_snapshot

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _reset_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)])
def test_a_resumed_trainer_equals_an_uninterrupted_one(tmp_path, dtype, autocast):
    data = [{"input_ids": token_ids, "labels": token_ids} for token_ids in torch.randint(100, (32, 16))]

    def run_trainer(resume_from=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=1, n_head=2)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=4,
            weight_decay=0.1,
            bf16=autocast,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        model = transformers.GPT2LMHeadModel(config).to(dtype)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            optimizer_cls_and_kwargs=(fo.FusedAdamW, {"lr": 1e-3, "state_format": "int8"}),
        )
        trainer.train(resume_from)
        return take_snapshot(trainer.optimizer.optimizer)

    uninterrupted = run_trainer()
    assert any(isinstance(state["exp_avg"], dict) for state in uninterrupted[1].values())
    assert_identical(run_trainer(str(tmp_path / "checkpoint-3")), uninterrupted)


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, fo.GradScaler])
@pytest.mark.parametrize(("dtype", "capturable"), [(torch.float16, False), (torch.float32, True)])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_accelerate_detects_a_step_that_the_optimizer_skips(scaler_class, dtype, capturable, is_wrapped):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler, accelerator.native_amp = scaler_class("cpu", init_scale=4.0), True
    p = torch.zeros(4, dtype=dtype, requires_grad=True)
    inner = fo.FusedSGD([p], lr=1.0, capturable=capturable)
    optimizer = accelerator.prepare_optimizer(ForwardingWrapper(inner) if is_wrapped else inner)
    observed = []
    for magnitude in (1.0, math.inf, 1.0):
        inner.zero_grad()
        accelerator.backward((p * magnitude).float().sum())
        optimizer.step()
        observed.append((optimizer.step_was_skipped, p[0].item()))
    assert observed == [(False, -1), (True, -1), (False, -2)]


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, fo.GradScaler])
def test_accelerate_clips_and_detects_a_skipped_step(scaler_class):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler, accelerator.native_amp = scaler_class("cpu"), True  # Accelerate creates one only for a GPU.
    model = torch.nn.Linear(4, 1)
    optimizer = fo.FusedAdamW(model.parameters(), lr=1.0)
    optimizer, schedule = accelerator.prepare(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    observed = []
    for magnitude in (1.0, math.inf, 1.0):
        optimizer.zero_grad()
        accelerator.backward(model(torch.full((4,), magnitude)).sum())
        accelerator.scaler.unscale_(optimizer.optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        observed.append((optimizer.step_was_skipped, schedule.get_last_lr()[0]))
    assert observed == [(False, 0.5), (True, 0.5), (False, 0.25)]
    assert optimizer.state[model.weight]["step"] == 2


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.make_optimizer = torch.nn.Linear(64, 64), make_optimizer

    def training_step(self, batch):
        return (self.layer(batch) - batch).float().square().mean()

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def fit_with_lightning(make_optimizer, precision, epochs, directory, resume_from=None):
    if isinstance(precision, type):  # A scaler's class: Lightning creates one only for a GPU.
        setup = {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", precision("cpu"))}
    else:
        setup = {"precision": precision}
    quiet_options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        gradient_clip_val=0.05,
        default_root_dir=directory,
        **setup,
        **quiet_options,
    )
    data = torch.utils.data.DataLoader(torch.randn(16, 64, generator=torch.Generator().manual_seed(0)), batch_size=8)
    trainer.fit(Regression(make_optimizer), data, ckpt_path=resume_from)
    return trainer


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", torch.amp.GradScaler, fo.GradScaler])
def test_a_resumed_lightning_run_equals_an_uninterrupted_one(tmp_path, precision):
    def make_int8_optimizer(params):
        return fo.FusedAdamW(params, state_format="int8")

    fit_with_lightning(make_int8_optimizer, precision, 2, tmp_path).save_checkpoint(tmp_path / "half.ckpt")
    runs = [
        fit_with_lightning(make_int8_optimizer, precision, 4, tmp_path, resume_from)
        for resume_from in (tmp_path / "half.ckpt", None)
    ]
    assert_identical(*(take_snapshot(trainer.optimizers[0]) for trainer in runs))


@pytest.mark.parametrize("scaler", [torch.amp.GradScaler, fo.GradScaler])
def test_lightning_clips_the_unscaled_gradients(tmp_path, scaler):
    runs = [
        fit_with_lightning(fo.FusedAdamW, scaler, 1, tmp_path),
        fit_with_lightning(torch.optim.AdamW, torch.amp.GradScaler, 1, tmp_path),
    ]
    assert_close(*([state["exp_avg"] for state in trainer.optimizers[0].state.values()] for trainer in runs), rtol=1e-3)
