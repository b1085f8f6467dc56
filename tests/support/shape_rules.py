"""Rules that depend on the exact number of dimensions, on sizes, or on a step input."""

import torch

import fused_optim as fo


class Standardized(fo.FusedOptimizer):
    """Reduces over all dimensions but the first, and has other state for ndim 2 than for the other tensors."""

    state_kinds = {"exp_avg": "signed", "row_maximum": "row"}

    @staticmethod
    def rule(grad, param, state, *, lr=0.1):
        if grad.dim() > 1:
            dims = tuple(range(1, grad.dim()))
            grad = grad - grad.mean(dim=dims, keepdim=True)
            grad = grad / (1 + grad.std(dims, unbiased=False, keepdim=True)) * max(1, grad.size(0) / grad.shape[1])
        if grad.ndim == 2:
            return grad + state.row_maximum.add_(grad.amax(1, keepdim=True))
        return state.exp_avg.lerp_(grad, 0.5) * sum((index + 1) / (size + 1) for index, size in enumerate(grad.shape))


class SelectiveAdam(fo.FusedOptimizer):
    """Adam without bias correction, on the visible rows only."""

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}
    step_inputs = {"visibility": torch.bool}

    @staticmethod
    def rule(grad, param, state, *, visibility, lr=0.1, betas=(0.9, 0.999), eps=1e-8):
        state.exp_avg = state.exp_avg.lerp(grad, 1 - betas[0]).where(visibility, state.exp_avg)
        state.exp_avg_sq = state.exp_avg_sq.lerp(grad * grad, 1 - betas[1]).where(visibility, state.exp_avg_sq)
        return torch.where(visibility, state.exp_avg / (state.exp_avg_sq.sqrt() + eps), 0)
