"""Custom rules for the state tests, whose state keys deliberately resemble other keys."""

import torch

import fused_optim as fo
import mta
from tests.support.training import take_snapshot


class AllStateKinds(fo.FusedOptimizer):
    """Its row, column and scalar state use other classes' moment keys, and "m" is a prefix and suffix of keys."""

    state_kinds = {
        "exp_avg": "row",
        "exp_avg_sq": fo.StateKind("column", initial=0.5),
        "momentum_buffer": "tensor",
        "m": "signed",
        "m_scales": "positive",
        "slow_m": "weight",
        "rate": fo.StateKind("optimizer", initial=1.0),
    }

    @staticmethod
    def rule(grad, param, state, *, lr=1e-2):
        squares = grad * grad + 1e-6
        state.rate = 0.9 * state.rate + 0.1 * torch.tanh(mta.sum_over_all(grad * state.m).abs() / 100)
        state.m.lerp_(grad, 0.1)
        state.m_scales.lerp_(squares, 0.1)
        state.momentum_buffer += grad.norm()
        state.slow_m.lerp_(param, 0.25)
        update = state.m / (state.m_scales.sqrt() + 0.1)
        if grad.dim() >= 2:
            state.exp_avg.lerp_(squares.mean(-1, keepdim=True), 0.1)
            state.exp_avg_sq.lerp_(squares.mean(-2, keepdim=True), 0.1)
            update = update * (state.exp_avg / state.exp_avg.mean(-2, keepdim=True) + state.exp_avg_sq).rsqrt()
        return state.rate * update / (1 + 0.01 * state.momentum_buffer) + param - state.slow_m


class GlobalCounter(fo.FusedOptimizer):
    """Has global state but no global reduction."""

    state_kinds = {"count": "optimizer"}

    @staticmethod
    def rule(grad, param, state, *, lr=1e-2):
        state.count += 1
        return grad / state.count


def create_two_group_optimizer(params, **options):
    return AllStateKinds([{"params": params[:1]}, {"params": params[1:], "lr": 0.02}], **options)


def take_snapshot_with_rate(optimizer):
    return [take_snapshot(optimizer), [group["rate"].clone() for group in optimizer.param_groups]]
