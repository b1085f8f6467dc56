"""Runs an optimizer class's `rule` on fp64 tensors in eager mode, without tracing or compilation."""

import inspect
from unittest import mock

import torch

import fused_optim as fo
import mta
from fused_optim import AtRate


class State(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def _create_state(optimizer_class, param, settings):
    shape = (1,) * (2 - param.dim()) + param.shape
    shapes = {"row": (*shape[:-1], 1), "column": (*shape[:-2], 1, shape[-1]), "tensor": (), "optimizer": ()}
    state = State(step=settings["step"])
    for name, declared in optimizer_class.state_kinds.items():
        declared = fo.StateKind(declared) if isinstance(declared, str) else declared
        initial = settings.get(declared.initial, declared.initial)
        full = param.new_full(shapes.get(declared.kind, param.shape), initial)
        state[name] = param.clone() if declared.kind == "weight" else full
    return state


def _clone_state(state):
    return State({name: value.clone() if torch.is_tensor(value) else value for name, value in state.items()})


class EagerOptimizer:
    """`decay` is "decoupled", "coupled", or "own" if the rule applies it. `step` is the initial step count."""

    def __init__(self, params, optimizer_class, *, decay="decoupled", max_grad_norm=None, maximize=False, **settings):
        keywords = [
            each
            for each in inspect.signature(optimizer_class.rule).parameters.values()
            if each.kind is each.KEYWORD_ONLY
        ]
        self.settings = (
            {"lr": 1e-3, "weight_decay": 0.0, "step": 0.0} | {each.name: each.default for each in keywords} | settings
        )
        self.param_groups, self._keywords = [{"params": params}], [each.name for each in keywords]
        self._optimizer_class, self._decay, self._max_grad_norm, self._sign = (
            optimizer_class,
            decay,
            max_grad_norm,
            -1 if maximize else 1,
        )
        self.state = {param: _create_state(optimizer_class, param.detach(), self.settings) for param in params}

    def _compute_step(self, param, grad_factor):
        weight, grad, state = param.detach().clone(), grad_factor * param.grad, _clone_state(self.state[param])
        lr, decay = self.settings["lr"], self.settings["weight_decay"] * param.detach()
        state.step += 1
        grad = grad + decay if self._decay == "coupled" else grad
        direction = self._optimizer_class.rule(
            grad, weight, state, **{name: self.settings[name] for name in self._keywords}
        )
        direction, lr = direction if isinstance(direction, AtRate) else (direction, lr)
        weight = weight if direction is None else weight - lr * direction
        return weight - lr * decay if self._decay == "decoupled" else weight, _clone_state(state)

    def _run_pass(self, grad_factor, global_sums):
        """Steps on clones while `sum_over_all` returns `global_sums`. Returns the results and the recomputed sums."""
        terms, results = [], []

        def sum_over_all(value):
            terms[-1].append(value.sum())
            return global_sums.get(len(terms[-1]) - 1, value.new_ones(()))

        rule_globals = inspect.unwrap(self._optimizer_class.rule).__globals__
        with (
            mock.patch.object(mta, "sum_over_all", sum_over_all),
            mock.patch.dict(rule_globals, sum_over_all=sum_over_all),
        ):
            for param in self.state:
                terms.append([])
                results.append(self._compute_step(param, grad_factor))
        return results, dict(enumerate(map(sum, zip(*terms, strict=True))))

    def step(self):
        norm = torch.stack([param.grad.norm() for param in self.state]).norm()
        grad_factor = self._sign * (min(1, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1)
        results, global_sums = self._run_pass(grad_factor, {})
        for _ in range(len(global_sums)):  # A sum may depend on earlier ones, so each pass resolves one more.
            results, global_sums = self._run_pass(grad_factor, global_sums)
        for param, (weight, state) in zip(self.state, results, strict=True):
            param.data, self.state[param] = weight, state
