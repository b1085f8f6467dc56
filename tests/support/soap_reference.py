"""SOAP for one tensor at a time, in the parameter's dtype and with plain torch."""

import math

import torch

DEFAULTS = {
    "lr": 3e-3, "betas": (0.95, 0.95), "shampoo_beta": -1, "eps": 1e-8, "weight_decay": 0.01,
    "precondition_frequency": 10, "max_precond_dim": 10000, "merge_dims": False, "precondition_1d": False,
    "normalize_grads": False, "data_format": "channels_first", "correct_bias": True,
}  # fmt: skip


def merge_shape(shape, limit):
    """Takes the longest prefix whose product is at most `limit`, or else one dimension, and repeats on the rest."""
    if not shape:
        return ()
    count = max((end for end in range(1, len(shape) + 1) if math.prod(shape[:end]) <= limit), default=1)
    return math.prod(shape[:count]), *merge_shape(shape[count:], limit)


def multiply_dims(tensor, matrices):
    for dim, matrix in matrices.items():
        tensor = (tensor.transpose(dim, -1) @ matrix).transpose(dim, -1)
    return tensor


class SOAP(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, DEFAULTS | settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                self.update_param(param, self.state[param], **group)

    def update_param(self, param, state, *, lr, betas, shampoo_beta, eps, max_precond_dim, **group):
        grad, is_preconditioned = param.grad, param.dim() >= 2 or group["precondition_1d"]
        if group["merge_dims"]:
            if group["data_format"] == "channels_last" and param.dim() == 4:
                param, grad = param.permute(0, 3, 1, 2), grad.permute(0, 3, 1, 2)
            grad = grad.reshape(merge_shape(grad.shape, max_precond_dim))
        step = state["step"] = state.get("step", -1) + 1
        factors, factor_beta = state.setdefault("factors", {}), shampoo_beta if shampoo_beta >= 0 else betas[1]
        for dim, size in enumerate(grad.shape):
            if is_preconditioned and size <= max_precond_dim:
                rows = grad.transpose(0, dim).reshape(size, -1)
                factors[dim] = factor_beta * factors.get(dim, 0) + (1 - factor_beta) * (rows @ rows.T)
        if step == 0:
            state["bases"] = {dim: torch.linalg.eigh(factor)[1].flip(1) for dim, factor in factors.items()}
            state["exp_avg"] = state["exp_avg_sq"] = torch.zeros_like(grad)
            return

        bases, inverses = state["bases"], {dim: basis.T for dim, basis in state["bases"].items()}
        rotated = multiply_dims(grad, bases)
        state["exp_avg"] = betas[0] * state["exp_avg"] + (1 - betas[0]) * rotated
        state["exp_avg_sq"] = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * rotated**2
        direction = multiply_dims(state["exp_avg"] / (state["exp_avg_sq"].sqrt() + eps), inverses)
        if group["normalize_grads"]:
            direction = direction / (direction.square().mean().sqrt() + 1e-30)
        correction = math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step) if group["correct_bias"] else 1
        param.sub_(lr * correction * direction.reshape(param.shape))
        param.sub_(lr * group["weight_decay"] * param)

        if step % group["precondition_frequency"] == 0:
            for dim, basis in bases.items():
                order = (basis.T @ factors[dim] @ basis).diagonal().argsort(descending=True)
                state["exp_avg_sq"] = state["exp_avg_sq"].index_select(dim, order)
                bases[dim] = torch.linalg.qr(factors[dim] @ basis[:, order]).Q
            state["exp_avg"] = multiply_dims(multiply_dims(state["exp_avg"], inverses), bases)
