"""DeepSpeed's steps on subgroups, whose state has a number for its key, and undoing such a step."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import fused_optim as core
from fused_optim.groups import Settings
from fused_optim.optimizer import Closure
from fused_optim.options.registry import GROUP_DEFAULTS, LAYOUT_DEFAULTS
from fused_optim.state.conversion import convert_to_entries, convert_to_view
from mta.runtime.copy_on_write import materialize
from mta.runtime.tensors import unwrap_tensor

_SAVED_KEY = "subgroups"
# With any other value of these, the new state does not tell what the old one was.
_REVERSIBLE = {"amsgrad": False, "max_grad_norm": None, "skip_nonfinite": False} | {
    name: value for name, value in GROUP_DEFAULTS.items() if name not in (*LAYOUT_DEFAULTS, "track_norms")
}


def _undo_adam_step(weight: Tensor, grad: Tensor, moments: dict[str, Tensor], step: int, settings: Settings) -> None:
    """Turns the weight and the moments, in place, into what they were before step number `step`."""
    lr, decay, (beta1, beta2) = float(settings["lr"]), float(settings["weight_decay"]), map(float, settings["betas"])
    mean, squares = moments["exp_avg"], moments["exp_avg_sq"]
    first, second = (1 - beta**step if settings["bias_correction"] else 1 for beta in (beta1, beta2))
    denominator = (squares / second).sqrt_().add_(settings["eps"]).clamp_(min=torch.finfo(torch.float32).tiny)
    weight.addcdiv_(mean, denominator, value=lr / first)
    grad = -grad if settings["maximize"] else grad
    if settings["decoupled_weight_decay"]:
        weight.div_(1 - lr * decay)
    else:
        grad = grad.add(weight, alpha=decay)
    if step == 1:  # The subtraction would leave rounding errors, which Adam takes for a signal.
        mean.zero_()
        squares.zero_()
    else:
        mean.sub_(grad, alpha=1 - beta1).div_(beta1)
        squares.addcmul_(grad, grad, value=beta2 - 1).div_(beta2).clamp_(min=0)


class SubgroupAdam(core.FusedAdam):
    """An Adam that keeps state under `state[number]`, for a trainer that brings a new parameter to every step."""

    state: Any

    def step_subgroup(self, subgroup_id: int, closure: Closure = None) -> Any:
        """Updates the one parameter that has a gradient, with the state of this subgroup."""
        loss = _evaluate_closure(closure)
        for param, _ in self._find_param_with_gradient():
            with self._attach_state(subgroup_id, param):
                self.take_step(None, {})
        return loss

    def rollback_subgroup(self, sub_group_id: int, closure: Closure = None) -> Any:
        """Undoes the subgroup's last step, to within rounding. The gradient and the settings must be that step's."""
        loss = _evaluate_closure(closure)
        # DeepSpeed's tests look for the first words of these two messages.
        if not (state := self.state.get(sub_group_id)):
            raise RuntimeError(f"Cannot rollback optimizer state for sub_group_id {sub_group_id}: it has none yet")
        if (step := int(state["step"])) <= 0:
            raise RuntimeError(f"Cannot rollback sub_group_id {sub_group_id}: step count is {step}")
        for param, settings in self._find_param_with_gradient():
            for name, expected in _REVERSIBLE.items():
                if (value := settings[name] if name in settings else getattr(self, name)) != expected:
                    raise ValueError(f"a step with {name}={value!r} cannot be undone")
            with self._attach_state(sub_group_id, param), torch.no_grad():
                (weight,), moments = self.fp32_weights([param]), self.moments(param)
                _undo_adam_step(weight, unwrap_tensor(param.grad, "the gradient").float(), moments, step, settings)
                if not all(each.isfinite().all() for each in (weight, *moments.values())):
                    raise RuntimeError(
                        "the step cannot be undone, because a gradient that was not finite or a beta of 0 has erased "
                        "what was before it"
                    )
                self.load_fp32_weights([weight], [param])
                for name, values in moments.items():
                    materialize(state[name]).copy_(values)
                state["step"].sub_(1)
        return loss

    def _find_param_with_gradient(self) -> list[tuple[Tensor, Settings]]:
        """Returns at most one parameter, with its settings."""
        found = [
            (param, group | self.param_overrides.get(param, {}))
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
        ]
        if len(found) > 1:
            raise ValueError(f"a subgroup has the state of one parameter, but {len(found)} have a gradient")
        return found

    @contextmanager
    def _attach_state(self, number: int, param: Tensor) -> Iterator[None]:
        """Inside this block the subgroup's state is the parameter's."""
        own = self.state.get(param)
        self.state[param] = self.state.get(number, {})
        try:
            yield
        finally:
            if state := self.state.pop(param):
                self.state[number] = state
            if own is not None:
                self.state[param] = own

    def state_dict(self) -> dict[str, Any]:
        """The subgroups get an entry of their own, because in "state" their numbers would stand for parameters."""
        subgroups = {key: self.state.pop(key) for key in list(self.state) if isinstance(key, int)}
        try:
            saved = super().state_dict()
        finally:
            self.state.update(subgroups)
        schema = self.state_store.schema
        stored = {key: dict(convert_to_entries(state, schema)) for key, state in subgroups.items()}
        return saved | {_SAVED_KEY: stored} if stored else saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        schema, stored = self.state_store.schema, copy.deepcopy(state_dict.get(_SAVED_KEY, {}))
        subgroups = {int(key): convert_to_view(state, schema) for key, state in stored.items()}
        super().load_state_dict(state_dict)
        self.state.update(subgroups)


def _evaluate_closure(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()
