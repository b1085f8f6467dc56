"""Steps of the optimizer classes and of the adapters."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fused_optim as fo
from fused_optim.options.registry import LAYOUT_DEFAULTS
from perf.checks import (
    NORM_TOLERANCE,
    TOLERANCE_4_BIT,
    TOLERANCE_8_BIT,
    TOLERANCE_16_BIT,
    TORCHAO_4_BIT_TOLERANCE,
    Expected,
    check_close,
    compute_fp64_norm,
    to_fp64,
)
from perf.formulas import ADAMW, AdamWClippedToFirstNorm, expect_reference, expect_torch, with_8_bit_tolerance
from perf.inputs import Input, get_gradients
from perf.job import Job, Setup, create_step_setup
from perf.peak_bandwidth import Traffic
from perf.peers import TorchRecipe, compile_optimizer, create_constant_scaler, create_peer_factory
from perf.timing import Candidate

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
EXTREME_INPUTS = ("gpt2", "tiny")
QUANTIZABLE_INPUTS = ("gpt2", "lora")
INPUTS_WITH_XL = ("gpt2", "gpt2_xl", "lora")
OTHER_INPUTS = ("resnet50", "bert", "experts", "square", "odd", "misaligned", "groups", "new_grads", "subnormal")

ADAM = expect_torch("Adam")
EXPECTED_WITH_DECAY = {"Adam": ADAMW, "Lion": expect_reference("Lion", weight_decay=0.01)}
# With these settings, DeepSpeed's classes match EXPECTED_WITH_DECAY.
DEEPSPEED_SETTINGS: Any = {"Adam": {"weight_decay": 0.01}, "Lion": {"weight_decay": 0.01, "betas": (0.9, 0.99)}}
EXPECTED_8_BIT = {"AdamW": with_8_bit_tolerance(ADAMW), "Lion": with_8_bit_tolerance(expect_reference("Lion"))}


def is_quantized(case: Input, device: str) -> bool:
    """Whether most elements are in tensors of at least `min_quantized_size` elements."""
    return 2 * sum(size for size in case.sizes if size >= LAYOUT_DEFAULTS["min_quantized_size"]) > sum(case.sizes)


def is_on_cpu(case: Input, device: str) -> bool:
    return device == "cpu"


def create_torch_peers(name: str, has_fused: bool, dtype: torch.dtype = FP32, **options: Any) -> dict[str, Setup]:
    expected = expect_torch(name, **options)
    return {
        f"torch {mode}": create_step_setup(
            create_peer_factory(f"torch.optim.{name}", None, **options | {mode: True}), expected, dtype
        )
        for mode in (("fused", "foreach") if has_fused else ("foreach",))
    }


def create_deepspeed_peer(rule: str, dtype: torch.dtype = FP32) -> dict[str, Setup]:
    factory = create_peer_factory(f"deepspeed.ops.{rule.lower()}.DeepSpeedCPU{rule}", "cpu", **DEEPSPEED_SETTINGS[rule])
    return {"DeepSpeed": create_step_setup(factory, EXPECTED_WITH_DECAY[rule], dtype)}


def create_apex_peer(name: str, expected: Expected, **options: Any) -> dict[str, Setup]:
    return {"apex": create_step_setup(create_peer_factory(f"apex.optimizers.{name}", "cuda", **options), expected)}


OUR_ADAMW = create_step_setup(fo.FusedAdamW, ADAMW)
TORCH_FUSED = create_torch_peers("AdamW", True)["torch fused"]


def create_fp32_jobs() -> Iterator[Job]:
    fused = {"torch fused": TORCH_FUSED}
    peers = (
        create_torch_peers("AdamW", True)
        | create_deepspeed_peer("Adam")
        | create_apex_peer("FusedAdam", ADAMW, weight_decay=0.01)
    )
    yield Job("AdamW", OUR_ADAMW, peers, Traffic(28))
    # A GPU with 80 GB holds only two candidates of this size.
    yield Job("AdamW", OUR_ADAMW, fused, Traffic(28), ("gpt2_xl",))
    others = (*OTHER_INPUTS, "single", "10k", "100k")
    yield Job("AdamW, other inputs", OUR_ADAMW, fused | create_deepspeed_peer("Adam"), Traffic(28), others)
    yield Job(
        "AdamW beside torch.compile",
        OUR_ADAMW,
        {"torch compiled": create_step_setup(compile_optimizer, ADAMW)},
        Traffic(28),
        ("gpt2",),
    )
    # torch has no Lion, so its fused AdamW is the baseline.
    yield Job(
        "Lion",
        create_step_setup(partial(fo.FusedLion, weight_decay=0.01), EXPECTED_WITH_DECAY["Lion"]),
        create_deepspeed_peer("Lion") | {"torch fused AdamW": TORCH_FUSED},
        Traffic(20),
    )
    options: Any
    for name, torch_name, has_fused, options, size in (
        ("AMSGrad", "AdamW", True, {"amsgrad": True}, 36),
        ("SGD", "SGD", True, {}, 12),
        ("SGD momentum", "SGD", True, {"momentum": 0.9}, 20),
        ("Adagrad", "Adagrad", True, {}, 20),
        ("RMSprop", "RMSprop", False, {}, 20),
        ("RMSprop centered momentum", "RMSprop", False, {"centered": True, "momentum": 0.9}, 36),
    ):
        setup = create_step_setup(
            partial(getattr(fo, f"Fused{torch_name}"), **options), expect_torch(torch_name, **options)
        )
        yield Job(
            name, setup, create_torch_peers(torch_name, has_fused, FP32, **options), Traffic(size), EXTREME_INPUTS
        )
    lamb, novograd = expect_reference("Lamb"), expect_reference("NovoGrad")
    # By default, apex's LAMB clips, and its NovoGrad departs from the paper.
    apex_lamb = create_apex_peer("FusedLAMB", lamb._replace(max_grad_norm=1.0))
    paper_settings = {"bias_correction": False, "grad_averaging": False, "reg_inside_moment": True}
    apex_novograd = create_apex_peer("FusedNovoGrad", novograd, betas=(0.95, 0.98), **paper_settings)
    yield Job("LAMB", create_step_setup(fo.FusedLAMB, lamb), apex_lamb, Traffic(28, read=16), EXTREME_INPUTS)
    yield Job(
        "LARS", create_step_setup(fo.FusedLARS, expect_reference("Lars")), {}, Traffic(20, read=8), EXTREME_INPUTS
    )
    yield Job(
        "NovoGrad", create_step_setup(fo.FusedNovoGrad, novograd), apex_novograd, Traffic(20, read=4), EXTREME_INPUTS
    )


class OurRecipe:
    def __init__(self, groups: Any, scales_loss: bool, leave_grads_scaled: bool = False, **options: Any) -> None:
        self.optimizer = fo.FusedAdamW(groups, max_grad_norm=1.0, **options)
        scaler = partial(fo.GradScaler, leave_grads_scaled=leave_grads_scaled)
        self.scaler = create_constant_scaler(scaler, groups[0]["params"][0].device, scales_loss)

    def step(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()


def create_loss_scaling_setup(expected: Expected, dtype: torch.dtype, leave_grads_scaled: bool) -> Setup:
    """The timed step has a loss scale of 1, so the gradients after the step are checked with a scale of 4."""
    factory = partial(OurRecipe, scales_loss=True, leave_grads_scaled=leave_grads_scaled)

    def check_gradients(case: Input, device: str) -> None:
        params = case.create_parameters(device, dtype)
        recipe, grads, scale = factory(case.create_groups(params)), get_gradients(params), 4.0
        recipe.scaler.update(scale)
        expected_grads = {
            index: to_fp64(grads[index]) / (1 if leave_grads_scaled else scale) for index in case.sample_indices
        }
        recipe.step()
        for index, grad in expected_grads.items():
            check_close(f"gradient {index}", grads[index], grad)

    def setup(case: Input, device: str) -> Candidate:
        check_gradients(case, device)
        return create_step_setup(factory, expected, dtype)(case, device)

    return setup


def create_clipping_setup(function: Any, **options: Any) -> Setup:
    def setup(case: Input, device: str) -> Candidate:
        params = case.create_parameters(device)
        grads = get_gradients(params)
        before, norm = {index: to_fp64(grads[index]) for index in case.sample_indices}, float(compute_fp64_norm(grads))
        function(params, norm / 2, **options)
        for index, grad in before.items():
            check_close(f"gradient {index}", grads[index], grad / 2, grad, NORM_TOLERANCE)
        # max_norm keeps decreasing, so that every call clips.
        limits = (norm / 2 * 0.99**call for call in itertools.count(1))
        return Candidate(lambda: function(params, next(limits), **options))

    return setup


def create_mixed_precision_jobs() -> Iterator[Job]:
    clipped = ADAMW._replace(max_grad_norm=1.0)

    def create_recipe_peer(dtype: torch.dtype, scales_loss: bool) -> dict[str, Setup]:
        return {"torch recipe": create_step_setup(partial(TorchRecipe, scales_loss=scales_loss), clipped, dtype)}

    for name, dtype, leave_grads_scaled, traffic in (
        ("fp32 unscale+clip AdamW", FP32, False, Traffic(32, read=4)),
        ("fp32 unscale+clip AdamW, grads left scaled", FP32, True, Traffic(28, read=4)),
        ("fp16 master unscale+clip AdamW", FP16, False, Traffic(32, read=2)),
    ):
        yield Job(
            name,
            create_loss_scaling_setup(clipped, dtype, leave_grads_scaled),
            create_recipe_peer(dtype, True),
            traffic,
        )
    yield Job(
        "bf16 master clip AdamW",
        create_step_setup(partial(OurRecipe, scales_loss=False), clipped, BF16),
        create_recipe_peer(BF16, False),
        Traffic(26, read=2),
    )
    yield Job(
        "bf16 master clip AdamW int8",
        create_step_setup(
            partial(OurRecipe, scales_loss=False, state_format="int8"), with_8_bit_tolerance(clipped), BF16
        ),
        create_recipe_peer(BF16, False),
        Traffic(14.25, read=2),
        is_applicable=is_quantized,
    )
    # For the same precision, torch steps on fp32 masters. The copies to and from them are not timed.
    yield Job(
        "bf16 master AdamW",
        create_step_setup(fo.FusedAdamW, ADAMW, BF16),
        {"torch fused fp32": TORCH_FUSED},
        Traffic(26),
        (*INPUTS_WITH_XL, "tiny"),
    )
    yield Job(
        "bf16 stochastic AdamW bf16",
        create_step_setup(partial(fo.FusedAdamW, stochastic_rounding=True, state_format="bf16"), ADAMW, BF16),
        {"torch fused": create_torch_peers("AdamW", True, BF16)["torch fused"]},
        Traffic(14),
        QUANTIZABLE_INPUTS,
        is_quantized,
    )
    torch_setup = create_clipping_setup(torch.nn.utils.clip_grad_norm_, foreach=True)
    yield Job(
        "clip_grad_norm_", create_clipping_setup(fo.clip_grad_norm_), {"torch foreach": torch_setup}, Traffic(8, read=4)
    )


def create_8_bit_peers(rule: str, dtype: torch.dtype = FP32) -> dict[str, Setup]:
    """With bf16 weights, FlashOptim keeps masters of 32 bits, as we do, or of 24. The other peers keep none."""
    flash = partial(create_peer_factory, f"flashoptim.Flash{rule}", "cuda")
    factories = {"bitsandbytes": create_peer_factory(f"bitsandbytes.optim.{rule}8bit")}
    if dtype == FP32:
        factories["FlashOptim"] = flash(master_weight_bits=None)
    else:
        factories |= {f"FlashOptim {bits}": flash(master_weight_bits=bits) for bits in (32, 24)}
    if rule == "AdamW":
        factories["torchao"] = create_peer_factory("torchao.optim.AdamW8bit")
    return {name: create_step_setup(factory, EXPECTED_8_BIT[rule], dtype) for name, factory in factories.items()}


def create_quantized_jobs() -> Iterator[Job]:
    create_job, fp32 = partial(Job, is_applicable=is_quantized), {"torch fused fp32": TORCH_FUSED}
    for name, rule, dtype, size, inputs, more_inputs in (
        ("AdamW int8", "AdamW", FP32, 16.25, INPUTS_WITH_XL, OTHER_INPUTS),
        ("bf16 master AdamW int8", "AdamW", BF16, 14.25, INPUTS_WITH_XL, ()),
        ("Lion int8", "Lion", FP32, 14.125, QUANTIZABLE_INPUTS, ()),
    ):
        setup = create_step_setup(
            partial(getattr(fo, f"Fused{rule}"), state_format="int8"), EXPECTED_8_BIT[rule], dtype
        )
        yield create_job(name, setup, create_8_bit_peers(rule, dtype), Traffic(size), inputs)
        yield create_job(f"{name} beside fp32", setup, fp32, Traffic(size), (*inputs, *more_inputs))
    # With the default min_quantized_size, these tensors would keep fp32 state.
    setup = create_step_setup(
        partial(fo.FusedAdamW, state_format="int8", min_quantized_size=0), EXPECTED_8_BIT["AdamW"]
    )
    yield Job("AdamW int8 min_quantized_size=0 beside fp32", setup, fp32, Traffic(16.25), ("tiny",))
    int4 = create_step_setup(partial(fo.FusedAdamW, state_format="int4"), ADAMW._replace(tolerance=TOLERANCE_4_BIT))
    torchao_expected = ADAMW._replace(tolerance=TORCHAO_4_BIT_TOLERANCE)
    torchao = {"torchao": create_step_setup(create_peer_factory("torchao.optim.AdamW4bit"), torchao_expected)}
    yield create_job("AdamW int4", int4, torchao, Traffic(14.25), ("gpt2",))
    yield create_job("AdamW int4 beside fp32", int4, fp32, Traffic(14.25), (*QUANTIZABLE_INPUTS, "resnet50", "bert"))
    for state_format, size, tolerance in (
        ("bf16", 20, TOLERANCE_16_BIT),
        ("fp16", 20.125, TOLERANCE_16_BIT),
        ("fp8_e4m3", 16.125, TOLERANCE_8_BIT),
        ("fp8_e5m2", 16.125, TOLERANCE_8_BIT),
        ("dynamic8", 16.06, TOLERANCE_8_BIT),
    ):
        setup = create_step_setup(
            partial(fo.FusedAdamW, state_format=state_format), ADAMW._replace(tolerance=tolerance)
        )
        yield create_job(f"AdamW {state_format} state", setup, fp32, Traffic(size), QUANTIZABLE_INPUTS)


def create_adamw_with_overrides(groups: Any) -> torch.optim.Optimizer:
    optimizer = fo.FusedAdamW(groups)
    optimizer.override([param for group in groups for param in group["params"]][::10], weight_decay=0)
    return optimizer


def create_reference_with_overrides(groups: Any) -> Any:
    return ADAMW.reference([group if group["index"] % 10 else group | {"weight_decay": 0} for group in groups])


def create_option_jobs() -> Iterator[Job]:
    """The peer is our own step without the option, so the ratio is the option's cost."""

    def create_job(
        name: str, factory: Any, expected: Expected, traffic: Traffic, baseline: Setup = OUR_ADAMW, **job_options: Any
    ) -> Job:
        return Job(
            f"option {name}",
            create_step_setup(factory, expected),
            {"ours without": baseline},
            traffic,
            QUANTIZABLE_INPUTS,
            **job_options,
        )

    def bind_adamw(**options: Any) -> Any:
        return partial(fo.FusedAdamW, **options)

    yield create_job("skip_nonfinite", bind_adamw(skip_nonfinite=True), ADAMW, Traffic(28, read=4))
    yield create_job("skip_zeros", bind_adamw(skip_zeros=True), ADAMW, Traffic(28))
    percentile = Expected(AdamWClippedToFirstNorm)
    yield create_job("percentile_clipping", bind_adamw(percentile_clipping=5), percentile, Traffic(28, read=4))
    limited = expect_reference("Adam", weight_decay=0.01, max_unorm=0.5)
    yield create_job("max_unorm", bind_adamw(max_unorm=0.5), limited, Traffic(28, read=16))
    yield create_job(
        "block_wise=False",
        bind_adamw(state_format="int8", block_wise=False),
        EXPECTED_8_BIT["AdamW"],
        Traffic(16, read=10),
        create_step_setup(bind_adamw(state_format="int8"), EXPECTED_8_BIT["AdamW"]),
        is_applicable=is_quantized,
    )
    yield create_job("override", create_adamw_with_overrides, Expected(create_reference_with_overrides), Traffic(28))


def create_adapter_jobs() -> Iterator[Job]:
    def create_adapter_setup(path: str, expected: Expected, dtype: torch.dtype = FP32, **options: Any) -> Setup:
        return create_step_setup(create_peer_factory(f"fused_optim.compat.{path}", **options), expected, dtype)

    fused = {"torch fused": TORCH_FUSED}
    for rule, size in (("Adam", 22.0), ("Lion", 14.0)):
        setup = create_adapter_setup(
            f"deepspeed.DeepSpeedCPU{rule}", EXPECTED_WITH_DECAY[rule], BF16, **DEEPSPEED_SETTINGS[rule]
        )
        yield Job(
            f"compat DeepSpeedCPU{rule} bf16",
            setup,
            create_deepspeed_peer(rule, BF16),
            Traffic(size),
            is_applicable=is_on_cpu,
        )
    for rule, size in (("AdamW", 16.06), ("Lion", 14.03)):
        setup = create_adapter_setup(f"bitsandbytes.optim.{rule}8bit", EXPECTED_8_BIT[rule])
        peers = {"bitsandbytes": create_8_bit_peers(rule)["bitsandbytes"]}
        yield Job(f"compat bitsandbytes {rule}8bit", setup, peers, Traffic(size), QUANTIZABLE_INPUTS, is_quantized)
    setup = create_adapter_setup("apex.optimizers.FusedAdam", ADAM)
    yield Job("compat apex FusedAdam", setup, fused | create_apex_peer("FusedAdam", ADAM), Traffic(28), EXTREME_INPUTS)
    yield Job(
        "compat colossalai HybridAdam",
        create_adapter_setup("colossalai.HybridAdam", ADAM),
        fused,
        Traffic(28),
        EXTREME_INPUTS,
    )
    yield Job(
        "compat msamp LBAdamW",
        create_adapter_setup("msamp.LBAdamW", EXPECTED_8_BIT["AdamW"]),
        {},
        Traffic(18, read=11),
        EXTREME_INPUTS,
    )
