"""For each of NAMES_WITHOUT_SHAPED_STATE, an fp64 reference that steps one parameter with the same state keys."""

from dataclasses import dataclass, field
from functools import partial

import torch

from tests.support import muon_reference, reference
from tests.support.optimizers import OPTIMIZERS

PRODIGY_SETTINGS = {"beta3": 0.5, "d0": 1.0, "d_coef": 16.0}
CAME_FACTORED_KEYS = ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col")


class NovoGrad(reference.NovoGrad):
    def update(self, p, g, state, **settings):
        if state["grad_norm_avg"]:
            state["v"] = state["grad_norm_avg"] ** 2
        super().update(p, g, state, **settings)
        state["grad_norm_avg"] = state.pop("v").sqrt()


class StableAdamW(reference.StableAdamW):
    def update(self, p, g, state, **settings):
        """The optimizer stores bias-corrected moments, and the reference uncorrected ones."""
        betas = dict(zip(("exp_avg", "exp_avg_sq"), settings["betas"], strict=True))
        state |= {key: state[key] * (1 - beta ** (state["step"] - 1)) for key, beta in betas.items()}
        super().update(p, g, state, **settings)
        state |= {key: state[key] / (1 - beta ** state["step"]) for key, beta in betas.items()}


class AdamWScheduleFree(reference.AdamWScheduleFree):
    def update(self, p, g, state, **settings):
        beta1 = settings["betas"][0]
        state["x"] = (p - (1 - beta1) * state["z"]) / beta1
        super().update(p, g, state, **settings)
        state["scheduled_lr"] = torch.tensor(settings["lr"], dtype=torch.float64)


class Adafactor(reference.Adafactor):
    def update(self, p, g, state, **settings):
        """The reference stores sums over the rows and columns, and the optimizer means."""
        if not p.numel():
            return
        state["m"], state["RMS"] = state["exp_avg"], p.square().mean().sqrt()
        if p.dim() >= 2:
            state["rows"] = state["exp_avg_sq_row"].unsqueeze(-1) * p.shape[-1]
            state["columns"] = state["exp_avg_sq_col"].unsqueeze(-2) * p.shape[-2]
        else:
            state["v"] = state["exp_avg_sq"]
        super().update(p, g, state, **settings)
        state["exp_avg"] = state["m"]
        if p.dim() >= 2:
            state["exp_avg_sq_row"] = state["rows"].squeeze(-1) / p.shape[-1]
            state["exp_avg_sq_col"] = state["columns"].squeeze(-2) / p.shape[-2]
        else:
            state["exp_avg_sq"] = state["v"]


class CAME(reference.CAME):
    def update(self, p, g, state, **settings):
        """The reference keeps the dimension that it has reduced, and the optimizer does not."""
        if not p.numel():  # The mean of an empty row or column is 0, which leaves eps.
            for key in state.keys() & CAME_FACTORED_KEYS[2:]:
                state[key] = state[key] + (1 - settings["betas"][2]) * (settings["eps"][1] - state[key])
            return
        dims = {key: -1 if key.endswith("_row") else -2 for key in CAME_FACTORED_KEYS if p.dim() >= 2}
        state |= {key: state[key].unsqueeze(dim) for key, dim in dims.items()}
        super().update(p, g, state, **settings)
        state |= {key: state[key].squeeze(dim) for key, dim in dims.items()}


class SparseAdam(reference.ReferenceOptimizer):
    """Unlike torch's class, it has weight decay."""

    DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0}

    def update(self, p, g, state, lr, betas, weight_decay):
        old, eps = dict(state), 1e-8 / (1 - betas[1] ** state["step"]) ** 0.5
        p -= lr * (reference.compute_adam_direction(g, state, betas, eps) + weight_decay * p).where(g != 0, 0)
        state |= {key: state[key].where(g != 0, old[key]) for key in _ADAM_KEYS}


class Prodigy(reference.ReferenceOptimizer):
    """The update of one parameter for the estimate `state["d"]`, which the caller provides."""

    DEFAULTS = {"lr": 1.0, "betas": (0.9, 0.999), "weight_decay": 0, **PRODIGY_SETTINGS}

    def update(self, p, g, state, lr, betas, weight_decay, beta3, d0, d_coef):
        if not lr:
            return
        (beta1, beta2), d = betas, state["d"]
        state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * d * g
        state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * (d * g) ** 2
        state["s"] = beta3 * state["s"] + lr * d * d / d0 * g
        p -= lr * d * (state["exp_avg"] / (state["exp_avg_sq"].sqrt() + 1e-8 * d) + weight_decay * p)


class Muon(muon_reference.Muon):
    def __init__(self, params, ns_steps, ns_dtype, **settings):
        scale = partial(muon_reference.compute_scaled_update, rounds=ns_steps * (muon_reference.JORDAN_COEFFICIENTS,))
        super().__init__(params, orthogonalize=lambda m: scale(m.flatten(1)).view(m.shape), **settings)

    def step(self):
        (state,) = self.state.values()
        state["m"] = state["momentum_buffer"]
        super().step()
        state["momentum_buffer"] = state["m"]


@dataclass
class ReferenceSpec:
    name: str
    """The key in OPTIMIZERS."""
    reference_class: type
    choices: dict
    """The values to test for each setting. The first is the initial one."""
    state_keys: tuple
    """The keys that every parameter's state has, besides "step"."""
    constants: dict = field(default_factory=dict)
    """Settings that never change."""
    update_tolerance: float = 1e-5
    """Relative to the largest element of the update."""

    @property
    def optimizer_class(self):
        return OPTIMIZERS[self.name].optimizer_class

    def get_state_kind(self, key):
        kind = self.optimizer_class.state_kinds.get(key, "tensor" if key == "step" else "weight")  # Or a master.
        return getattr(kind, "kind", kind)

    def get_state_keys(self, param, settings):
        """Returns the keys that a step of `param` with `settings` uses."""
        optional_keys = {"max_exp_avg_sq": settings.get("amsgrad"), "momentum_buffer": settings.get("momentum")}
        if self.name in ("adafactor", "came"):
            factored_keys = CAME_FACTORED_KEYS[: 4 if self.name == "came" else 2]
            optional_keys = dict.fromkeys(factored_keys, param.dim() >= 2) | {"exp_avg_sq": param.dim() < 2}
        return list(dict.fromkeys(["step", *self.state_keys, *(key for key, used in optional_keys.items() if used)]))

    def create_initial_value(self, key, weight):
        kind, shape = self.get_state_kind(key), weight.shape
        if kind == "weight":
            return weight.clone()
        shapes = {"tensor": (), "row": shape[:-1], "column": shape[:-2] + shape[-1:]}
        return weight.new_full(shapes.get(kind, shape), 1 if key == "mu_product" else 0)


_COMMON = {"lr": [0.05, 0.125, 0.0], "weight_decay": [0.0625, 0.0]}
_BETAS = _COMMON | {"betas": [(0.75, 0.875), (0.5, 0.75)]}
_MOMENTUM = _COMMON | {"momentum": [0.75, 0.5, 0.0]}
_ADAM_KEYS = ("exp_avg", "exp_avg_sq")
_SPECS = [
    ReferenceSpec("adamw", torch.optim.AdamW, _BETAS | {"amsgrad": [False, True]}, _ADAM_KEYS),
    ReferenceSpec("sgd", torch.optim.SGD, _MOMENTUM | {"dampening": [0.25, 0.0]}, ()),
    ReferenceSpec("lion", reference.Lion, _BETAS, ("exp_avg",)),
    ReferenceSpec("rmsprop", torch.optim.RMSprop, _MOMENTUM | {"alpha": [0.75, 0.5]}, ("square_avg",)),
    ReferenceSpec("adagrad", torch.optim.Adagrad, _COMMON | {"lr_decay": [0.0, 0.25]}, ("sum",)),
    ReferenceSpec("lamb", reference.Lamb, _BETAS, _ADAM_KEYS),
    ReferenceSpec("lars", reference.Lars, _MOMENTUM | {"trust_coefficient": [0.5, 0.0]}, ()),
    ReferenceSpec("novograd", NovoGrad, _BETAS, ("exp_avg", "grad_norm_avg")),
    ReferenceSpec("adam", reference.Adam, _BETAS | {"bias_correction": [True, False]}, _ADAM_KEYS),
    ReferenceSpec("nadam", torch.optim.NAdam, _BETAS, (*_ADAM_KEYS, "mu_product")),
    ReferenceSpec("radam", torch.optim.RAdam, _BETAS, _ADAM_KEYS),
    ReferenceSpec("adamax", torch.optim.Adamax, _BETAS, ("exp_avg", "exp_inf")),
    ReferenceSpec(
        "adadelta", torch.optim.Adadelta, _COMMON | {"rho": [0.75, 0.5]}, ("square_avg", "acc_delta"), {"eps": 0.25}
    ),
    ReferenceSpec(
        "ademamix",
        reference.AdEMAMix,
        _COMMON | {"betas": [(0.75, 0.875, 0.9375), (0.5, 0.75, 0.875)]},
        (*_ADAM_KEYS, "exp_avg_slow"),
    ),
    ReferenceSpec("stable_adamw", StableAdamW, _BETAS, _ADAM_KEYS),
    ReferenceSpec(
        "schedule_free", AdamWScheduleFree, _BETAS, ("exp_avg_sq", "z", "weight_sum", "lr_max", "scheduled_lr")
    ),
    ReferenceSpec("prodigy", Prodigy, _BETAS, (*_ADAM_KEYS, "s", "p0"), PRODIGY_SETTINGS),
    ReferenceSpec(
        "adafactor", Adafactor, _COMMON | {"beta1": [0.75, 0.5]}, ("exp_avg", "RMS"), {"relative_step": False}
    ),
    ReferenceSpec(
        "came",
        CAME,
        _COMMON | {"betas": [(0.75, 0.875, 0.9375), (0.5, 0.75, 0.875)]},
        ("exp_avg", "RMS"),
        {"eps": (1e-30, 2**-6)},
    ),
    ReferenceSpec("sparse_adam", SparseAdam, _BETAS, _ADAM_KEYS),
    # The input and output of the iteration are rounded to bf16, and each iteration can triple the error.
    ReferenceSpec("muon", Muon, _MOMENTUM, ("momentum_buffer",), {"ns_steps": 2, "ns_dtype": "fp32"}, 2**-6),
]
REFERENCE_SPECS = {spec.name: spec for spec in _SPECS}
