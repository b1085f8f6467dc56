"""Custom rules that together use every state kind, reduction and elementwise function."""

import math

import torch

import fused_optim as fo
import mta


class Signum(fo.FusedOptimizer):
    state_kinds = {"exp_avg": "signed"}

    @staticmethod
    def rule(grad, param, state, *, lr=1e-3, momentum=0.9):
        state.exp_avg.lerp_(grad, 1 - momentum)
        return torch.sign(state.exp_avg)


class Transcendental(fo.FusedOptimizer):
    state_kinds = {"mean": "signed", "square": "positive"}

    @staticmethod
    def rule(grad, param, state, *, lr=1e-2, betas=(0.9, 0.99), power=0.4):
        state.mean.lerp_(torch.tanh(grad), 1 - betas[0])
        state.square = betas[1] * state.square + (1 - betas[1]) * grad**2
        angle = torch.atan2(state.mean, state.square**power / math.sqrt(1 - betas[1] ** state.step))
        return angle * torch.exp(-param.abs()) + torch.log(1 + state.square) * min(state.step / 4, 1)


class ManyMoments(fo.FusedOptimizer):
    state_kinds = {"a": "signed", "b": "signed", "c": "signed", "d": "positive", "e": "positive", "start": "weight"}

    @staticmethod
    def rule(grad, param, state, *, lr=1e-2, pull=0.1):
        for average, beta in ((state.a, 0.5), (state.b, 0.8), (state.c, 0.9)):
            average.lerp_(grad, 1 - beta)
        state.d.lerp_(grad * grad, 0.1)
        state.e.lerp_(grad.abs(), 0.2)
        return (state.a + state.b + state.c) / (state.d.sqrt() + state.e + 1e-3) + pull * (param - state.start)


class Factored(fo.FusedOptimizer):
    state_kinds = {"rows": "row", "columns": "column", "full": "positive"}

    @staticmethod
    def rule(grad, param, state, *, lr=1e-2, beta=0.9):
        squares = grad * grad + 1e-12
        if grad.dim() >= 2:
            state.rows.lerp_(squares.mean(-1, keepdim=True), 1 - beta)
            state.columns.lerp_(squares.amax(-2, keepdim=True), 1 - beta)
            update = grad * (state.rows / state.rows.mean(-2, keepdim=True)).rsqrt() * state.columns.rsqrt()
        else:
            update = grad * state.full.lerp_(squares, 1 - beta).rsqrt()
        return update / update.square().mean().sqrt().clamp(min=1)


class GlobalRate(fo.FusedOptimizer):
    """Updates `param` in place, with a learning rate that is global state."""

    state_kinds = {"rate": fo.StateKind("optimizer", initial="first_rate"), "max_grad": "tensor", "last": "signed"}

    @staticmethod
    def rule(grad, param, state, *, lr=1.0, first_rate=0.01):
        agreement = mta.sum_over_all(grad * state.last) / (mta.sum_over_all(grad * grad) + 1e-12)
        state.rate *= torch.exp(0.5 * agreement)
        state.max_grad = torch.maximum(state.max_grad, grad.abs().amax())
        state.last = grad
        param -= lr * state.rate * grad / (state.max_grad + 1e-12)
