"""The adapters for apex, ColossalAI and DeepSpeed: signatures, defaults, checkpoints, and the originals' bugs that they fix."""

import inspect

import pytest
import torch

import fused_optim as fo
from fused_optim.compat import colossalai, deepspeed
from fused_optim.compat.apex import amp_C, multi_tensor_apply, optimizers
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical
from tests.support.formats import FLOAT_DTYPES
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_overflow_flag,
    make_params,
    save_and_load,
    set_grads,
    train,
)

ADAM_SIGNATURE = "lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-08"
SIGNATURES = {
    optimizers.FusedAdam: f"params {ADAM_SIGNATURE} adam_w_mode=True weight_decay=0.0 amsgrad=False set_grad_none=True capturable=False master_weights=False",
    optimizers.FusedSGD: "params lr=None momentum=0 dampening=0 weight_decay=0 nesterov=False wd_after_momentum=False materialize_master_grads=True set_grad_none=False",
    optimizers.FusedLAMB: "params lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-06 weight_decay=0.01 amsgrad=False adam_w_mode=True grad_averaging=True set_grad_none=True max_grad_norm=1.0 use_nvlamb=False",
    optimizers.FusedAdagrad: "params lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False",
    optimizers.FusedNovoGrad: f"params {ADAM_SIGNATURE} weight_decay=0.0 amsgrad=False reg_inside_moment=False grad_averaging=True norm_type=2 init_zero=False set_grad_none=True",
    colossalai.FusedAdam: f"params {ADAM_SIGNATURE} adamw_mode=True weight_decay=0.0 amsgrad=False set_grad_none=True",
    colossalai.HybridAdam: f"model_params {ADAM_SIGNATURE} weight_decay=0 adamw_mode=True nvme_offload_fraction=0.0 nvme_offload_dir=None",
}


@pytest.mark.parametrize("optimizer_class", SIGNATURES)
def test_signature_matches_the_original(optimizer_class):
    arguments = [
        argument
        for argument in inspect.signature(optimizer_class).parameters.values()
        if argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    assert [str(argument.replace(annotation=argument.empty)).replace(" ", "") for argument in arguments] == SIGNATURES[
        optimizer_class
    ].split()


class ClippedLamb(reference.Lamb):
    def step(self):
        torch.nn.utils.clip_grad_norm_(get_params(self), 1.0)
        super().step()


@pytest.mark.parametrize(
    ("optimizer_class", "reference_class", "settings"),
    [
        *(
            (optimizer_class, reference.Adam, {})
            for optimizer_class in (
                optimizers.FusedAdam,
                colossalai.FusedAdam,
                colossalai.HybridAdam,
                deepspeed.FusedAdam,
                deepspeed.DeepSpeedCPUAdam,
            )
        ),
        *(
            (optimizer_class, reference.Lion, {"betas": (0.9, 0.999)})
            for optimizer_class in (deepspeed.FusedLion, deepspeed.DeepSpeedCPULion)
        ),
        (optimizers.FusedSGD, torch.optim.SGD, {}),
        (optimizers.FusedAdagrad, torch.optim.Adagrad, {}),
        (optimizers.FusedLAMB, ClippedLamb, {"use_nvlamb": False}),
        (optimizers.FusedMixedPrecisionLamb, ClippedLamb, {"use_nvlamb": False}),
        (
            optimizers.FusedNovoGrad,
            reference.NovoGrad,
            {"betas": (0.9, 0.999), "bias_correction": True, "grad_averaging": True, "reg_inside_moment": False},
        ),
    ],
)
def test_defaults_match_the_reference_when_a_parameter_misses_steps(device, optimizer_class, reference_class, settings):
    fused = optimizer_class(make_params([300, 5], device), lr=0.01, weight_decay=0.1)
    exact = reference_class(make_params([300, 5], dtype=torch.float64), lr=0.01, weight_decay=0.1, **settings)
    for optimizer in (fused, exact):
        for step in range(6):
            set_grads(get_params(optimizer), step)
            get_params(optimizer)[0].grad = None if step % 3 == 0 else get_params(optimizer)[0].grad
            optimizer.step()
    assert_close(get_params(fused), get_params(exact))


@pytest.mark.parametrize("optimizer_class", [optimizers.FusedAdam, optimizers.FusedLAMB, colossalai.FusedAdam])
def test_step_counts_are_in_the_groups(optimizer_class):
    optimizer = optimizer_class([{"params": make_params([5], dtype=torch.bfloat16)}, {"params": []}])
    assert "step" not in optimizer.param_groups[0]
    saved = train(optimizer, 3).state_dict()
    assert [group.get("step") for group in saved["param_groups"]] == [3, None]
    assert type(saved["param_groups"][0]["step"]) is int
    assert {key: t.dtype for key, t in saved["state"][0].items()} == {
        "exp_avg": torch.float32,
        "exp_avg_sq": torch.float32,
    }


def test_mode_switches_are_attributes():
    reassigned, constructed = (
        optimizers.FusedAdam(make_params([5]), weight_decay=0.5, adam_w_mode=mode) for mode in (True, False)
    )
    reassigned.adam_w_mode = False
    assert_identical(get_params(train(reassigned, 2)), get_params(train(constructed, 2)))
    assert (constructed.adam_w_mode, constructed._dummy_overflow_buf.tolist()) == (False, [0])
    with pytest.raises(RuntimeError, match="grads"):
        constructed.step(grads=[])


@pytest.mark.parametrize("unscale_mode", ["scaler.step", "unscale_ first", "grad_scaler argument"])
def test_capturable_skips_in_every_group(device, unscale_mode):
    def make_optimizer():
        first, second = make_params([9, 9], device, torch.bfloat16 if device == "cpu" else torch.float32)
        return optimizers.FusedAdam(
            [{"params": [first]}, {"params": [second], "lr": 0.5}], capturable=True, master_weights=True
        )

    fused, scaler = make_optimizer(), torch.amp.GradScaler(device, init_scale=16.0)
    for step in range(3):
        set_grads(get_params(fused), step, scaler.scale(torch.ones((), device=device)).item())
        get_params(fused)[1].grad[0] += torch.inf if step == 0 else 0
        if unscale_mode == "unscale_ first":
            scaler.unscale_(fused)
        fused.step(grad_scaler=scaler) if unscale_mode == "grad_scaler argument" else scaler.step(fused)
        scaler.update()
    assert_identical([group["step"] for group in fused.param_groups], [make_overflow_flag(device, 2)] * 2)
    assert all(group["lr"].dtype == torch.float32 for group in fused.param_groups)
    clean = train(make_optimizer(), [1, 2])
    assert_identical(
        [fused.fp32_weights(), fused.state_dict()["state"]], [clean.fp32_weights(), clean.state_dict()["state"]]
    )


@pytest.mark.parametrize(
    ("optimizer_class", "take_step"),
    [
        (colossalai.FusedAdam, lambda optimizer: optimizer.step(div_scale=8)),
        (colossalai.HybridAdam, lambda optimizer: optimizer.step(div_scale=8)),
        (deepspeed.DeepSpeedCPUAdam, lambda optimizer: optimizer.step(grad_scale=1 / 8)),
        (optimizers.FusedSGD, lambda optimizer: setattr(optimizer, "most_recent_scale", 8) or optimizer.step()),
    ],
)
def test_every_unscale_argument_matches_an_unscaled_step(optimizer_class, take_step):
    scaled, plain = (optimizer_class(make_params([9], dtype=torch.bfloat16), lr=0.1) for _ in range(2))
    set_grads(get_params(scaled), 0, 8)
    take_step(scaled)
    assert_identical(
        *(
            [get_params(optimizer), optimizer.state_dict()["state"]]
            for optimizer in (train(scaled, [1]), train(plain, 2))
        )
    )


def test_lamb_clips_over_all_groups_or_not_at_all():
    unclipped, plain = optimizers.FusedLAMB(make_params([9]), max_grad_norm=0), fo.FusedLAMB(make_params([9]))
    assert_identical(get_params(train(unclipped, 2)), get_params(train(plain, 2)))
    with pytest.raises(ValueError, match="spans all groups"):
        optimizers.FusedLAMB([{"params": make_params([9]), "max_grad_norm": 2.0}])


def test_novograd_checkpoint_has_apex_norm_vectors():
    params = [*make_params([5]), *make_params([7], dtype=torch.float16), *make_params([9])]
    optimizer = optimizers.FusedNovoGrad(params)
    optimizer.load_state_dict(optimizer.state_dict())
    saved = save_and_load(train(optimizer, 1).state_dict())
    assert_close(saved["param_groups"][0]["exp_avg_sq"], [params[i].grad.float().norm() for i in (1, 0, 2)])
    fused = fo.FusedNovoGrad(clone_params(params), master_weights=False)
    fused.load_state_dict(saved)
    assert_identical(get_params(train(fused, [1])), get_params(train(optimizer, [1])))


@pytest.mark.parametrize("optimizer_class", [deepspeed.FusedAdam, deepspeed.DeepSpeedCPUAdam, colossalai.HybridAdam])
def test_saved_steps_are_integers(optimizer_class):
    saved = train(optimizer_class(make_params([5, 5])), 3).state_dict()
    assert [(type(state["step"]), state["step"]) for state in saved["state"].values()] == 2 * [(int, 3)]


@pytest.mark.parametrize("optimizer_class", [deepspeed.DeepSpeedCPUAdam, deepspeed.DeepSpeedCPULion])
@pytest.mark.parametrize("size", [5, 4096])
def test_state_can_use_the_parameter_dtype(optimizer_class, size):
    params = [p for dtype in FLOAT_DTYPES for p in make_params([size], dtype=dtype)]
    optimizer = train(optimizer_class(params, fp32_optimizer_states=False), 1)
    states = [get_saved_state(optimizer, index) for index in range(len(params))]
    moment_dtypes = [{t.dtype for t in state.values() if getattr(t, "shape", None) == (size,)} for state in states]
    assert moment_dtypes == [{dtype} for dtype in FLOAT_DTYPES]


@pytest.mark.parametrize("optimizer_class", [*SIGNATURES, deepspeed.FusedAdam, deepspeed.FusedLion])
@pytest.mark.parametrize("capturable", [False, True])
def test_lr_can_be_none_until_a_scheduler_sets_it(device, optimizer_class, capturable):
    without_lr, with_lr = (
        optimizer_class(make_params([9], device), lr=lr, capturable=capturable) for lr in (None, 0.125)
    )
    with pytest.raises(TypeError, match="lr must be a number"):
        train(without_lr, 1)
    assert_identical(get_params(without_lr), get_params(with_lr))
    without_lr.param_groups[0]["lr"] = 0.125
    assert_identical(get_params(train(without_lr, 2)), get_params(train(with_lr, 2)))


def test_apex_sgd_accepts_lr_only_in_the_groups():
    grouped = optimizers.FusedSGD([{"params": make_params([9]), "lr": 0.1}])
    assert_close(get_params(train(grouped, 1)), get_params(train(torch.optim.SGD(make_params([9]), lr=0.1), 1)))


def test_colossalai_loader_exposes_the_multi_tensor_ops():
    module = colossalai.FusedOptimizerLoader().load()
    assert all(
        getattr(module, f"multi_tensor_{name}") is getattr(amp_C, f"multi_tensor_{name}")
        for name in ("adam", "sgd", "lamb", "scale", "l2norm")
    )
    assert colossalai.HybridAdam(make_params([1]), unheard_of=1, state_format="int8").defaults["state_format"] == "int8"


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(("initial_step_count", "step_count"), [(0, 40), (3, 0), (3, 40)])
@pytest.mark.parametrize("resumes", [False, True])
def test_step_count_assigned_to_a_group_takes_effect(device, capturable, initial_step_count, step_count, resumes):
    fused = train(optimizers.FusedAdam(make_params([9], device), lr=0.1, capturable=capturable), initial_step_count)
    torch_optimizer = train(torch.optim.Adam(make_params([9]), lr=0.1), initial_step_count)
    (q,), group = get_params(torch_optimizer), fused.param_groups[0]
    torch_optimizer.state[q] = {
        "exp_avg": torch.zeros(9),
        "exp_avg_sq": torch.zeros(9),
        **torch_optimizer.state[q],
        "step": torch.tensor(1.0 * step_count),
    }
    group["step"] = group["step"].fill_(step_count) if capturable and initial_step_count else step_count
    if resumes:
        fused.load_state_dict(save_and_load(fused.state_dict()))
    assert_close(get_params(train(fused, 2)), get_params(train(torch_optimizer, 2)))
    assert int(fused.param_groups[0]["step"]) == step_count + 2


def test_megatron_call_sequence_matches_the_reference_and_resumes(device):
    applier, overflow_flag = multi_tensor_apply.multi_tensor_applier, make_overflow_flag(device)
    model = make_params([300, 5], device, torch.float16)
    masters = clone_params(model, torch.float32)

    def make_optimizer(params):
        groups = [{"params": params, "wd_mult": 1.0, "is_expert_parallel": False}, {"params": [], "wd_mult": 0.0}]
        return optimizers.FusedAdam(
            params=groups, lr=0.1, weight_decay=0.1, betas=(0.9, 0.95), eps=1e-8, capturable=False, adam_w_mode=True
        )

    def run_iteration(optimizer, step):
        set_grads(get_params(optimizer), step)
        grads = [p.grad for p in get_params(optimizer)]
        norm, _ = applier(amp_C.multi_tensor_l2norm, overflow_flag, [grads], False)
        coefficient = 1.0 / (torch.zeros(1, device=device).add_(norm**2).item() ** 0.5 + 1e-6)
        applier(amp_C.multi_tensor_scale, overflow_flag, [grads, grads], coefficient)
        applier(amp_C.multi_tensor_scale, overflow_flag, [[], []], coefficient)
        for group in optimizer.param_groups:
            group["lr"], group["weight_decay"] = 0.1 / (step + 1), 0.1 * group["wd_mult"]
        optimizer.step()

    optimizer, exact = (
        make_optimizer(masters),
        reference.Adam(clone_params(masters, torch.float64, "cpu"), betas=(0.9, 0.95), weight_decay=0.1),
    )
    for p in masters:  # Megatron's distributed optimizer may allocate the moments itself.
        optimizer.state[p].update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    for step in range(3):
        run_iteration(optimizer, step)
        set_grads(get_params(exact), step)
        torch.nn.utils.clip_grad_norm_(get_params(exact), 1.0)
        exact.param_groups[0]["lr"] = 0.1 / (step + 1)
        exact.step()
    applier(amp_C.multi_tensor_scale, overflow_flag, [masters, model], 1.0)
    assert_close(masters, get_params(exact))
    assert_identical(model, [p.half() for p in masters])

    # Megatron loads placeholders, and then copies a shard into every state tensor.
    resumed = make_optimizer(clone_params(masters))
    template = resumed.state_dict()
    template["param_groups"][0]["step"] = optimizer.state_dict()["param_groups"][0]["step"]
    template["state"] = {
        i: {key: torch.full_like(p, torch.nan) for key in ("exp_avg", "exp_avg_sq")} for i, p in enumerate(masters)
    }
    resumed.load_state_dict(template)
    for p, source in zip(get_params(resumed), masters, strict=True):
        for key, shard in resumed.state[p].items():
            shard.copy_(optimizer.state[source][key])
    run_iteration(resumed, 3)
    run_iteration(optimizer, 3)
    assert_identical(get_params(resumed), masters)
