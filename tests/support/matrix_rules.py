"""Rules with matrix functions, and a reference that runs such a rule eagerly on one matrix at a time."""

from types import SimpleNamespace

import torch

import fused_optim as fo


@fo.matrix_function
def precondition(momentum, covariance, root, *, beta, step, period):
    covariance.baddbmm_(momentum, momentum.mT, beta=beta, alpha=1 - beta)
    if (step - 1) % period == 0:
        values, vectors = torch.linalg.eigh(covariance)
        root = vectors * (values.clamp(min=0) + 1e-2).rsqrt().unsqueeze(1) @ vectors.mT
    return root @ momentum, root


class OneSided(fo.FusedOptimizer):
    """As in docs/matrix-rules.md."""

    square = fo.StateKind("matrix", shape=("rows", "rows"))
    state_kinds = {"exp_avg": "signed", "covariance": square, "root": square}

    @staticmethod
    def rule(grad, param, state, *, lr=0.01, momentum=0.9, beta=0.95, period=3):
        state.exp_avg.lerp_(grad, 1 - momentum)
        if grad.dim() < 2:
            return state.exp_avg
        update, state.root = precondition(
            state.exp_avg, state.covariance, state.root, beta=beta, step=state.step, period=period
        )
        return update


@fo.matrix_function
def project(matrix, *, rank):
    return matrix.cumsum(2)[:, :, :rank]


@fo.matrix_function
def expand(low_rank, like):
    return low_rank @ like[:, : low_rank.shape[2]].tanh(), low_rank.square().mean((1, 2), keepdim=True)


class LowRank(fo.FusedOptimizer):
    """Has moments with their own shape, elementwise work between two functions, and a result that is broadcast."""

    state_kinds = {
        "mean": fo.StateKind("signed", shape=("rows", "rank")),
        "square": fo.StateKind("positive", initial=0.5, shape=("rows", "rank")),
    }

    @staticmethod
    def rule(grad, param, state, *, lr=0.01, rank=3, beta=0.8):
        if grad.dim() < 2:
            return grad
        projected = project(grad, rank=rank)
        state.mean.lerp_(projected, 1 - beta)
        state.square.lerp_(projected * projected, 1 - beta)
        update, size = expand(state.mean / (1 - beta**state.step) / (state.square.sqrt() + 0.1), grad)
        return update / (1 + size)


@fo.matrix_function
def permute_(matrix):
    return matrix.copy_(matrix.flip(1).roll(1, 2))


class TwoRounds(fo.FusedOptimizer):
    """Its second call needs a norm of the first one's result. Two calls overwrite the same argument."""

    state_kinds = {"exp_avg": "signed"}

    @staticmethod
    def rule(grad, param, state, *, lr=0.01):
        if grad.dim() < 2:
            return grad
        state.exp_avg.lerp_(permute_(grad.clone()) + param, 0.5)
        return permute_(state.exp_avg / state.exp_avg.norm()) + permute_(permute_(grad.clone())) + grad


@fo.matrix_function
def swap(matrix, first, second):
    return matrix + first, second, matrix


class Delayed(fo.FusedOptimizer):
    """Its function returns its own arguments, each for another destination."""

    whole = fo.StateKind("matrix", shape=("rows", "columns"))
    state_kinds = {"first": whole, "second": whole}

    @staticmethod
    def rule(grad, param, state, *, lr=0.01):
        if grad.dim() < 2:
            return grad
        update, state.first, state.second = swap(grad, state.first, state.second)
        return update


MATRIX_RULES = [OneSided, LowRank, TwoRounds, Delayed]


def train_eagerly(optimizer_class, param, grads):
    """Returns the weight after a step for each gradient."""
    settings = dict(optimizer_class.rule.__kwdefaults__)
    weight = param.detach().cpu().clone()
    matrix = weight.view(len(weight), -1) if weight.dim() >= 2 else weight
    sizes, state = settings | {"rows": len(matrix), "columns": matrix.shape[-1]}, SimpleNamespace()
    for name, kind in optimizer_class.state_kinds.items():
        kind = fo.StateKind(kind) if isinstance(kind, str) else kind
        shape = [sizes[each] for each in kind.shape] if kind.shape else matrix.shape
        setattr(state, name, torch.full(shape, float(kind.initial)))
    for state.step, grad in enumerate(grads, 1):
        matrix -= settings["lr"] * optimizer_class.rule(grad.cpu().reshape(matrix.shape).clone(), matrix, state)
    return weight
