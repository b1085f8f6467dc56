"""`use_in_trainer` with the real Trainer, against Trainer's own optimizers and clipping."""

import copy
import math
import os
from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.apex.optimizers import FusedLAMB as ApexLAMB
from mta.runtime.tensors import is_dtensor
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.custom_rules import Signum, Transcendental
from tests.support.process_launcher import run_on_ranks
from tests.support.training import take_snapshot

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
schedulefree = pytest.importorskip("schedulefree")

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = [
    {"input_ids": token_ids, "labels": token_ids}
    for token_ids in torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))
]
ARGUMENTS = {
    "max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "weight_decay": 0.1, "adam_epsilon": 1e-6,
    "logging_steps": 1, "save_strategy": "no", "optim": "adamw_torch", "use_cpu": True, "disable_tqdm": True,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def make_tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))


def make_trainer(model=None, trainer_class=transformers.Trainer, **arguments):
    args = transformers.TrainingArguments("out", **ARGUMENTS | arguments)
    return trainer_class(model or make_tiny_model(), args, train_dataset=DATA, eval_dataset=DATA[:4])


def run_training(trainer, optimizer_class=None, resume_from=None, **options):
    if optimizer_class:
        fo.use_in_trainer(trainer, optimizer_class, **options)
    trainer.train(resume_from)
    return trainer


def get_weights(trainer):
    return [(param.full_tensor() if is_dtensor(param) else param).detach() for param in trainer.model.parameters()]


def get_logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def assert_same_run(fused, baseline):
    assert_close(get_weights(fused), get_weights(baseline))
    assert len(get_logged_norms(fused)) == fused.state.global_step
    assert get_logged_norms(fused) == pytest.approx(get_logged_norms(baseline), rel=1e-5)


def is_clipped_in_step(trainer):
    return trainer.optimizer.optimizer.grad_norm is not None


@cache
def compute_default_weights():
    return get_weights(run_training(make_trainer()))


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 3e-3},
        {"adam_beta1": 0.5},
        {"adam_beta2": 0.5},
        {"adam_epsilon": 1e-3},
        {"weight_decay": 1.0},
        {"max_grad_norm": 0.01},
        {"max_grad_norm": 0},
        {"gradient_accumulation_steps": 2},
        {"lr_scheduler_type": "cosine", "warmup_steps": 2},
    ],
    ids=str,
)
def test_training_argument_has_the_same_effect_as_with_torch_adamw(change):
    fused, baseline = run_training(make_trainer(**change), fo.FusedAdamW), run_training(make_trainer(**change))
    assert type(baseline.optimizer.optimizer) is torch.optim.AdamW
    assert type(fused.optimizer.optimizer) is fo.FusedAdamW and is_clipped_in_step(fused)
    assert_same_run(fused, baseline)
    assert compute_relative_error(get_weights(fused), compute_default_weights()) > 1e-3


def test_each_trial_of_a_search_gets_its_own_arguments():
    def run_second_trial(optimizer_class):
        trainer = transformers.Trainer(args=make_trainer().args, model_init=make_tiny_model, train_dataset=DATA)
        run_training(trainer, optimizer_class)
        trainer.args.learning_rate, trainer.args.adam_beta2 = 3e-3, 0.5
        return run_training(trainer)

    assert_same_run(run_second_trial(fo.FusedAdamW), run_second_trial(None))


class TwoBetaOptimizer(fo.FusedOptimizer):
    state_kinds = {"mean": "signed"}

    @staticmethod
    def rule(grad, param, state, *, beta1, beta2=0.5, eps=1.0):
        return state.mean.lerp_(grad, 1 - beta1) * beta2 + eps


class KwargsForwardingAdamW(fo.FusedAdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "expected"),
    [
        (fo.FusedLion, {}, {"betas": (0.9, 0.8)}),
        (fo.FusedAdEMAMix, {}, {"betas": (0.9, 0.8, 0.9999), "eps": 1e-6}),
        (fo.FusedAdEMAMix, {"betas": (0.7, 0.8, 0.99)}, {"betas": (0.7, 0.8, 0.99)}),
        (fo.FusedAdagrad, {}, {"eps": 1e-10}),
        (Transcendental, {"power": 0.3}, {"betas": (0.9, 0.8), "power": 0.3}),
        (TwoBetaOptimizer, {}, {"beta1": 0.9, "beta2": 0.8, "eps": 1e-6}),
        (KwargsForwardingAdamW, {}, {"betas": (0.9, 0.8), "eps": 1e-6}),
    ],
)
def test_each_class_gets_the_hyperparameters_that_it_accepts(optimizer_class, options, expected):
    trainer = make_trainer(adam_beta2=0.8)
    fo.use_in_trainer(trainer, optimizer_class, **options)
    groups = trainer.create_optimizer().param_groups
    assert [group["weight_decay"] for group in groups] == [0.1, 0]
    assert all(group.items() >= (expected | {"lr": 1e-2}).items() for group in groups)


@pytest.mark.parametrize(
    ("optimizer_class", "expected"),
    [
        (fo.FusedLion, {"betas": (0.9, 0.99)}),
        (fo.FusedMuon, {"betas": (0.9, 0.95), "eps": 1e-8}),
        (TwoBetaOptimizer, {"beta1": 0.9, "beta2": 0.5, "eps": 1.0}),
    ],
)
def test_arguments_at_their_defaults_leave_the_defaults_of_the_class(optimizer_class, expected):
    fo.use_in_trainer(trainer := make_trainer(adam_epsilon=1e-8), optimizer_class)
    assert trainer.create_optimizer().param_groups[-1].items() >= expected.items()


def test_every_built_in_optimizer_gets_the_learning_rate():
    for name in fo.__all__:
        if name.startswith("Fused") and name != "FusedOptimizer":
            fo.use_in_trainer(trainer := make_trainer(), getattr(fo, name))
            expected = {1e-2, 3e-4} if name == "FusedMuon" else {1e-2}  # Its AdamW groups have a limit.
            assert {group["lr"] for group in trainer.create_optimizer().param_groups} == expected


def test_adafactor_matches_the_trainer_adafactor():
    assert_same_run(run_training(make_trainer(), fo.FusedAdafactor), run_training(make_trainer(optim="adafactor")))


def test_muon_matches_explicit_param_groups():
    fused = run_training(make_trainer(), fo.FusedMuon, groups=partial(fo.muon_groups, lr=1e-3), ns_dtype="fp32")
    baseline = make_trainer()
    named = dict(baseline.model.named_parameters())
    groups = [
        {"params": [named[name] for name in named if "proj" in name]},
        {"params": [named["model.embed_tokens.weight"], named["lm_head.weight"]], "use_muon": False, "lr": 1e-3},
        {"params": [named[name] for name in named if "norm" in name], "use_muon": False, "lr": 1e-3, "weight_decay": 0},
    ]
    baseline.optimizer = fo.FusedMuon(groups, 1e-2, 0.1, eps=1e-6, ns_dtype="fp32")
    assert is_clipped_in_step(fused)
    # Muon rounds its update to bf16, so an ulp in the clipping can move an element by 2**-8 of its step.
    assert_close(get_weights(fused), get_weights(run_training(baseline)), atol=1e-2 * 2**-8 * 4)


@pytest.mark.parametrize(
    ("optimizer_class", "dtype", "options"),
    [
        (fo.FusedAdamW, torch.float32, {"state_format": "int8"}),
        (fo.FusedMuon, torch.bfloat16, {}),
        (fo.FusedAdamWScheduleFree, torch.bfloat16, {"state_format": "int8"}),
        (Signum, torch.float32, {}),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(optimizer_class, dtype, options):
    def run_case(resume_from):
        trainer = make_trainer(make_tiny_model().to(dtype), save_strategy="steps", save_steps=2)
        run_training(trainer, optimizer_class, resume_from, **options)
        return take_snapshot(trainer.optimizer.optimizer), get_logged_norms(trainer)

    uninterrupted = run_case(None)
    assert_identical(run_case("out/checkpoint-2"), uninterrupted)


def test_torch_adamw_checkpoint_resumes_with_fused_adamw():
    baseline = run_training(make_trainer(save_strategy="steps", save_steps=2))
    assert_same_run(run_training(make_trainer(), fo.FusedAdamW, "out/checkpoint-2"), baseline)


def load_saved_weights(directory):
    return list(transformers.LlamaForCausalLM.from_pretrained(directory).parameters())


def test_schedule_free_saves_and_ends_with_the_averaged_weights():
    arguments = {"lr_scheduler_type": "constant", "optim": "schedule_free_adamw"}
    fused = run_training(make_trainer(save_strategy="steps", save_steps=2, **arguments), fo.FusedAdamWScheduleFree)
    for steps in (2, 4):
        baseline = run_training(make_trainer(max_steps=steps, **arguments))
        assert type(baseline.optimizer.optimizer) is schedulefree.AdamWScheduleFree
        baseline.optimizer.eval()
        assert_close(load_saved_weights(f"out/checkpoint-{steps}"), get_weights(baseline))
    assert_same_run(fused, baseline)
    assert_same_run(run_training(make_trainer(**arguments), fo.FusedAdamWScheduleFree), baseline)


def test_schedule_free_loads_the_best_model_unchanged():
    class SaveAtSecondStepCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_evaluate = state.global_step == 2

    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = make_trainer(load_best_model_at_end=True, **every_step)
    trainer.add_callback(SaveAtSecondStepCallback)
    run_training(trainer, fo.FusedAdamWScheduleFree)
    assert_identical(get_weights(trainer), load_saved_weights("out/checkpoint-2"))


def test_schedule_free_continues_after_a_callback_saves_the_model():
    class SaveModelCallback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.save_model("saved")

    fo.use_in_trainer(trainer := make_trainer(), fo.FusedAdamWScheduleFree)
    trainer.add_callback(SaveModelCallback)
    assert_same_run(run_training(trainer), run_training(make_trainer(), fo.FusedAdamWScheduleFree))


def make_trainer_with_gradient_callback():
    class EditGradientsCallback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.grad.add_(1e-3)

    (trainer := make_trainer()).add_callback(EditGradientsCallback)
    return trainer


def make_trainer_with_gradient_hook():
    class RegisterHookCallback(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            @optimizer.optimizer.register_step_pre_hook
            def _(*_):
                model.lm_head.weight.grad.add_(1e-3)

    (trainer := make_trainer()).add_callback(RegisterHookCallback)
    return trainer


def make_trainer_with_custom_clipping():
    class ClipByValueTrainer(transformers.Trainer):
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)

    return make_trainer(trainer_class=ClipByValueTrainer)


def make_trainer_with_unregistered_layer():
    class UnfreezeCallback(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            model.lm_head.requires_grad_(True)

    (trainer := make_trainer()).add_callback(UnfreezeCallback)
    trainer.model.lm_head.requires_grad_(False)
    return trainer


@pytest.mark.parametrize(
    "factory",
    [
        make_trainer_with_gradient_callback,
        make_trainer_with_gradient_hook,
        make_trainer_with_custom_clipping,
        make_trainer_with_unregistered_layer,
    ],
)
def test_trainer_clips_if_fused_clipping_would_differ(factory):
    fused = run_training(factory(), fo.FusedAdamW)
    assert not is_clipped_in_step(fused)
    assert_same_run(fused, run_training(factory()))


def test_step_in_backward_matches_and_rejects_clipping():
    def run_case(max_grad_norm):
        fo.use_in_trainer(trainer := make_trainer(max_grad_norm=max_grad_norm), fo.FusedAdamW)
        trainer.create_optimizer().step_in_backward()
        return run_training(trainer)

    assert_close(get_weights(run_case(0)), get_weights(run_training(make_trainer(max_grad_norm=0))))
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        run_case(1.0)


def test_optimizer_keeps_its_default_max_grad_norm():
    trainer = run_training(make_trainer(max_grad_norm=0.01), ApexLAMB)
    optimizer = trainer.optimizer.optimizer
    assert optimizer.max_grad_norm == 1 and float(optimizer.grad_norm) == pytest.approx(0.01, rel=1e-4)
    assert min(get_logged_norms(trainer)) > 0.1


def inject_overflow_at_second_step(trainer):
    trainer.model.lm_head.weight.register_hook(lambda grad: grad * (math.inf if trainer.state.global_step == 1 else 1))
    return trainer


def test_a_loss_scaler_gives_the_same_run_and_no_stale_norm():
    def run_case(optimizer_class):
        trainer = inject_overflow_at_second_step(make_trainer())
        # Accelerate creates a scaler only for a GPU.
        trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        trainer.accelerator.state._mixed_precision = "fp16"
        run_training(trainer, optimizer_class)
        accelerate.state.AcceleratorState._reset_state(True)
        return trainer

    fused, baseline = run_case(fo.FusedAdamW), run_case(None)
    assert is_clipped_in_step(fused)
    norms = [
        [norm if math.isfinite(norm) else -1 for norm in get_logged_norms(finished_trainer)]
        for finished_trainer in (fused, baseline)
    ]
    assert norms[0][1] == -1 and norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert (
        compute_relative_error(get_weights(fused), get_weights(baseline)) < 2**-10
    )  # The forward pass rounds to fp16.


def test_a_gradient_that_is_not_finite_is_logged_and_skipped():
    trainer = run_training(inject_overflow_at_second_step(make_trainer()), fo.FusedAdamW)
    assert list(map(math.isfinite, get_logged_norms(trainer))) == [True, False, True, True]
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["step"] == 3


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (torch.optim.AdamW, {}, "subclass of FusedOptimizer"),
        (fo.FusedAdamW, {"lr": 0.1}, r"TrainingArguments\.learning_rate"),
        (fo.FusedAdamW, {"max_grad_norm": 0.1}, r"TrainingArguments\.max_grad_norm"),
        (fo.FusedAdamW, {"betas": (0.9, 0.95)}, r"contradicts TrainingArguments\.adam_beta2=0\.8"),
        (fo.FusedAdamW, {"groups": []}, "function of the model"),
    ],
)
def test_invalid_call_changes_nothing(optimizer_class, options, message):
    trainer = make_trainer(adam_beta2=0.8)
    before, callbacks = copy.copy(vars(trainer)), list(trainer.callback_handler.callbacks)
    with pytest.raises((TypeError, ValueError), match=message):
        fo.use_in_trainer(trainer, optimizer_class, **options)
    assert vars(trainer) == before and trainer.callback_handler.callbacks == callbacks


def test_other_optimizer_on_the_trainer_is_rejected():
    class CustomOptimizerTrainer(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(RuntimeError, match="another optimizer than FusedAdamW"):
        run_training(trainer := make_trainer(trainer_class=CustomOptimizerTrainer), fo.FusedAdamW)
    with pytest.raises(ValueError, match="has an optimizer already"):
        fo.use_in_trainer(trainer, fo.FusedAdamW)


def check_distributed_training(directory):
    os.chdir(directory)
    from transformers.distributed import DistributedConfig

    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")  # Accelerate requires these.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def load_sharded_model():
        return transformers.LlamaForCausalLM.from_pretrained(
            directory, distributed_config=DistributedConfig(fsdp_size=2)
        )

    for factory in (make_tiny_model, load_sharded_model):
        fused, baseline = (
            run_training(make_trainer(factory(), max_grad_norm=0.1), optimizer_class)
            for optimizer_class in (fo.FusedAdamW, None)
        )
        assert fused.args.world_size == 2 and is_clipped_in_step(fused)
        assert is_dtensor(fused.model.lm_head.weight) == (factory is load_sharded_model)
        assert_same_run(fused, baseline)
    # Prodigy raises unless sharded_over declares the ranks as replicas.
    result = get_weights(run_training(make_trainer(learning_rate=1.0), fo.FusedProdigy))
    check_deepspeed_training()
    return result


def check_deepspeed_training():
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # Otherwise it compiles its shared-memory collectives.
    zero_config = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": zero_config}
    factory = partial(make_trainer, deepspeed=config, use_cpu=False, max_grad_norm=0.1, dataloader_pin_memory=False)
    fused = run_training(factory(), fo.FusedAdamW)
    assert type(fused.model_wrapped.basic_optimizer) is fo.FusedAdamW
    assert_same_run(fused, run_training(factory()))
    with pytest.raises(ValueError, match="weights that DeepSpeed evaluates"):
        fo.use_in_trainer(factory(), fo.FusedAdamWScheduleFree)


def test_ddp_fsdp2_and_deepspeed_match_torch_adamw_on_two_ranks(tmp_path):
    if not find_spec("deepspeed"):
        pytest.skip("needs the ecosystem extra")
    make_tiny_model().save_pretrained(tmp_path)
    assert_identical(*run_on_ranks(2, check_distributed_training, tmp_path))
