"""Muon in fp64, one matrix at a time, in the standard form."""

import math

import torch

JORDAN_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def apply_newton_schulz(matrix, rounds=5 * (JORDAN_COEFFICIENTS,)):
    """Applies the iteration to the singular values, on which it is a polynomial."""
    left, singular_values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    singular_values = singular_values / singular_values.norm().clamp(min=1e-7)
    for a, b, c in rounds:
        singular_values = a * singular_values + b * singular_values**3 + c * singular_values**5
    return left * singular_values @ right


def compute_scaled_update(matrix, adjust_lr_fn=None, **options):
    rows, columns = matrix.shape
    scales = {"match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)), "spectral_unclamped": math.sqrt(rows / columns)}
    return apply_newton_schulz(matrix, **options) * scales.get(adjust_lr_fn, math.sqrt(max(1, rows / columns)))


class Muon(torch.optim.Optimizer):
    """`orthogonalize` maps a parameter's momentum to its update. `normuon_beta` selects NorMuon."""

    def __init__(
        self,
        params,
        lr=1e-3,
        weight_decay=0.1,
        momentum=0.95,
        nesterov=True,
        orthogonalize=compute_scaled_update,
        **settings,
    ):
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(params, defaults | {"orthogonalize": orthogonalize, "normuon_beta": None} | settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state, mu = self.state[p], group["momentum"]
                m = state["m"] = mu * state.get("m", 0) + (1 - mu) * p.grad
                update = group["orthogonalize"]((1 - mu) * p.grad + mu * m if group["nesterov"] else m)
                if (beta := group["normuon_beta"]) is not None:
                    v = state["v"] = beta * state.get("v", 0) + (1 - beta) * update.square().mean(-1, keepdim=True)
                    normalized = update / (v.sqrt() + 1e-10)
                    update = (
                        normalized
                        * update.norm(dim=(-2, -1), keepdim=True)
                        / normalized.norm(dim=(-2, -1), keepdim=True)
                    )
                p.copy_(p * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * update)
