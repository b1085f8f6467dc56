"""GaLore and APOLLO in plain torch, in the dtype of the parameters."""

import torch

from tests.support.reference import ReferenceOptimizer, compute_adam_direction


def compute_singular_vectors(matrix, rank, previous):
    """Returns the leading left ones as columns, each with the sign that is nearer to that column of `previous`."""
    vectors = torch.linalg.svd(matrix, full_matrices=False).U[:, :rank]
    return vectors if previous is None else vectors * torch.where((vectors * previous).sum(0) < 0, -1, 1)


def is_right_projection(matrix, proj_type):
    rows, columns = matrix.shape
    return proj_type in ("right", "full", "std" if rows >= columns else "reverse_std")


class GaLore(ReferenceOptimizer):
    DEFAULTS = {
        "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0, "correct_bias": True, "rank": None,
        "update_proj_gap": 200, "scale": 0.25, "proj_type": "std",
    }  # fmt: skip

    def update(self, p, g, state, lr, betas, eps, weight_decay, correct_bias, rank, update_proj_gap, **settings):
        def run_adam(grad):
            return compute_adam_direction(grad, state, betas, eps, bias_correction=False)

        step = state["step"]
        if rank is None or p.dim() < 2:
            update = run_adam(g)
        else:
            refreshes = (step - 1) % update_proj_gap == 0
            update = self.compute_update(g.flatten(1), state, run_adam, rank, refreshes, **settings).reshape(p.shape)
        p -= lr * ((1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step) if correct_bias else 1) * update
        p *= 1 - lr * weight_decay

    def compute_update(self, g, state, run_adam, rank, refreshes, scale, proj_type):
        is_right = is_right_projection(g, proj_type)
        if refreshes and is_right:
            state["right"] = compute_singular_vectors(g.T, rank, state.get("right"))
        if refreshes and (proj_type == "full" or not is_right):
            state["left"] = compute_singular_vectors(g, rank, state.get("left"))
        if proj_type == "full":
            return scale * state["left"] @ run_adam(state["left"].T @ g @ state["right"]) @ state["right"].T
        if is_right:
            return scale * run_adam(g @ state["right"]) @ state["right"].T
        return scale * state["left"] @ run_adam(state["left"].T @ g)


class APOLLO(GaLore):
    """The key "index" of a group gives the index of its first parameter, if other parameters are omitted."""

    DEFAULTS = GaLore.DEFAULTS | {
        "scale": 1.0, "proj": "random", "scale_type": "channel", "scale_front": False, "disable_nl": False,
    }  # fmt: skip

    def __init__(self, params, **settings):
        super().__init__(params, **settings)
        index = 0
        for group in self.param_groups:
            index = group.get("index", index)
            for p in group["params"]:
                self.state[p]["seed"] = index = index + 1

    def compute_update(
        self, g, state, run_adam, rank, refreshes, scale, proj_type, proj, scale_type, scale_front, disable_nl
    ):
        is_right = is_right_projection(g, proj_type)
        if refreshes and proj == "svd":
            state["basis"] = compute_singular_vectors(g.T if is_right else g, rank, state.get("basis"))
        elif refreshes:
            shape = (rank, g.shape[1]) if is_right else (g.shape[0], rank)
            values = torch.randn(shape, generator=torch.Generator().manual_seed(state["seed"])) / rank**0.5
            state["basis"] = (values.T if is_right else values).to(g)
            generator = torch.Generator().manual_seed(state["seed"])
            state["seed"] = torch.randint(0, 2**63 - 1, (15,), generator=generator)[-1].item()
        projected = g @ state["basis"] if is_right else state["basis"].T @ g
        dims = {"dim": int(is_right), "keepdim": True} if scale_type == "channel" else {}
        scaled = g * run_adam(projected).norm(**dims) / (projected.norm(**dims) + 1e-8)
        scaled = scaled * scale**0.5 if scale_front else scaled
        if not disable_nl:
            if state.get("norm"):
                scaled = scaled / (max(scaled.norm() / (state["norm"] + 1e-8), 1.01) / 1.01)
            state["norm"] = scaled.norm()
        return scaled if scale_front else scaled * scale**0.5
