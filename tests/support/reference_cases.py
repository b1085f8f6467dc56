"""Settings and a test problem for comparing optimizers with torch.optim, a formula or an upstream package."""

import torch

import fused_optim as fo
from tests.support.assertions import compute_relative_error
from tests.support.optimizers import set_train_mode
from tests.support.training import clone_params, get_params, make_params

SHAPES = [(67, 65), (3, 5, 7), (130,), (1,)]
FIXED_LR_SETTINGS = {"lr": 0.01, "relative_step": False, "scale_parameter": False}

# Index 0 is the default for tests that need only one configuration.
SETTINGS = {
    "NAdam": [
        {"lr": 0.01},
        {"weight_decay": 0.1, "momentum_decay": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    "RAdam": [
        {"lr": 0.01},
        {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.9, 0.5)},
    ],
    "Adamax": [{"lr": 0.01}, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}],
    "Adadelta": [{}, {"lr": 0.5, "weight_decay": 0.1, "rho": 0.5, "eps": 1e-4, "maximize": True}],
    "AdEMAMix": [
        {"lr": 0.01, "t_alpha": 30, "t_beta3": 60},
        {},
        {"betas": (0.8, 0.9, 0.99), "alpha": 2.0, "t_beta3": 200, "eps": 1e-3, "weight_decay": 0.1},
    ],
    "StableAdamW": [
        {"lr": 0.01},
        {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0},
        {"lr": 0.01, "decouple_lr": True, "max_lr": 0.02, "weight_decay": 5e-4},
    ],
    "AdamWScheduleFree": [
        {"lr": 0.01, "warmup_steps": 3, "weight_decay": 0.1},
        {},
        {"betas": (0.8, 0.9), "eps": 1e-3, "warmup_steps": 40, "r": 0.5, "weight_lr_power": 1.0},
    ],
    "Prodigy": [
        {"d0": 1e-3, "weight_decay": 0.01},
        {},
        {"use_bias_correction": True, "safeguard_warmup": True, "beta3": 0.9, "d_coef": 2.0, "d0": 1e-3, "eps": 1e-2},
        {"betas": (0.0, 0.99), "decouple": False, "weight_decay": 0.1, "growth_rate": 1.05, "d0": 1e-4},
    ],
    "Adafactor": [
        {"beta1": 0.9, "weight_decay": 0.1},
        {},
        FIXED_LR_SETTINGS,
        {"warmup_init": True, "eps": (1e-3, 2.0), "clip_threshold": 0.5, "decay_rate": -0.5},
        FIXED_LR_SETTINGS | {"scale_parameter": True, "beta1": 0.0, "weight_decay": 0.1},
    ],
    "CAME": [
        {"lr": 1e-3, "weight_decay": 0.1},
        {"lr": 0.01, "betas": (0.8, 0.9, 0.95), "eps": (1e-3, 1e-2), "clip_threshold": 0.5},
    ],
    "SparseAdam": [{"lr": 0.01}, {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}],
}
CASES = [(name, index) for name, each in SETTINGS.items() for index in range(len(each))]


def create_fused_optimizer(name, params, index=0, **options):
    return set_train_mode(getattr(fo, f"Fused{name}")(params, **SETTINGS[name][index] | options))


def set_quadratic_grads(params, step, sign=1):
    """Sets noisy gradients of a quadratic, whose minimum Prodigy can estimate. Each tenth is large, to be clipped."""
    target_generator, noise_generator = torch.Generator().manual_seed(7), torch.Generator().manual_seed(step)
    for p in params:
        offset = p.detach().cpu().double() - torch.randn(p.shape, generator=target_generator)
        grad = sign * (5 if step % 10 == 9 else 0.5) * (offset + torch.randn(p.shape, generator=noise_generator))
        p.grad = grad.to(p.device, p.dtype)


def train_on_quadratic(optimizer, steps):
    """Trains on the quadratic, with an lr schedule that warms up from 0."""
    for step in steps:
        for group in optimizer.param_groups:
            if group["lr"] is not None:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * min(step / 2, 1 - step / 200)
        set_quadratic_grads(get_params(optimizer), step, -1 if optimizer.defaults.get("maximize") else 1)
        optimizer.step()
    return optimizer


def assert_matches_reference(name, index, reference, device="cpu", exact=None):
    """Asserts that after 100 steps the error against fp64 is at most twice that of `reference` in fp32."""
    initial_params, settings = make_params(SHAPES), SETTINGS[name][index]
    optimizers = [
        create_fused_optimizer(name, clone_params(initial_params, device=device), index),
        set_train_mode(reference(clone_params(initial_params), **settings)),
        set_train_mode((exact or reference)(clone_params(initial_params, torch.float64), **settings)),
    ]

    def check_errors():
        fused, fp32, fp64 = map(get_params, optimizers)
        assert (
            compute_relative_error(fused, fp64)
            <= 2 * compute_relative_error(fp32, fp64)
            < 1e-2 * compute_relative_error(initial_params, fp64)
        )

    for optimizer in optimizers:
        train_on_quadratic(optimizer, range(100))
    check_errors()
    if hasattr(optimizers[0], "eval"):
        for optimizer in optimizers:
            optimizer.eval()
        check_errors()
