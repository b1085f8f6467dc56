"""Schedule-free AdamW."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings
from fused_optim.optimizer import Closure, FusedOptimizer
from fused_optim.options.registry import Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.state import masters
from fused_optim.state.spec import State
from fused_optim.state.weight_swap import check_model_uses_params, publish_weights
from mta.caching import cached_property
from mta.ops.formulas import clamp_eps
from mta.runtime.launch import run_uninterrupted
from mta.runtime.tensors import unwrap_tensor

# The schedulefree package keeps these in each group. This maps our keys in a parameter's state to its keys.
_GROUP_KEYS = {"step": "k", "weight_sum": "weight_sum", "lr_max": "lr_max", "scheduled_lr": "scheduled_lr"}


@dataclass
class _ModeChange:
    """The progress of `train()` or `eval()`. After Ctrl-C or an out-of-memory error, the next call resumes it."""

    moved: set[int] = field(default_factory=set)
    """The ids of the parameters that are not in their group's mode."""
    unwritten: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """A 16-bit parameter that counts as moved, with the fp32 weight that it may not have got yet."""


class FusedAdamWScheduleFree(FusedOptimizer):
    """AdamW that averages its weights in place of a schedule (Defazio et al., arXiv 2405.15682).

    It has the constructor and the checkpoints of schedulefree's AdamWScheduleFree. Call `train()` before stepping, and
    `eval()` before evaluating or saving the model.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The fraction of the average in the weights that train, and the decay rate of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: The decay coefficient. It is decoupled.
        warmup_steps: The number of steps in which the learning rate rises from 0.
        r: A step's weight in the average is proportional to this power of its number.
        weight_lr_power: That weight is also proportional to this power of the largest learning rate so far.
        foreach: Has no effect.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdamWScheduleFree([weight], lr=0.1)
        >>> optimizer.train()
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> optimizer.step()
        >>> optimizer.eval()
        >>> weight
        tensor([ 0.8500, -1.8500])
    """

    state_kinds = {
        "exp_avg_sq": "positive",
        "z": "weight",
        "weight_sum": "tensor",
        "lr_max": "tensor",
        "scheduled_lr": "tensor",
    }
    option_specs = (
        OptionSpec("warmup_steps", interval="[0, inf)"),
        OptionSpec("r", interval="(-inf, inf)"),
        OptionSpec("weight_lr_power", interval="[0, inf)"),
        OptionSpec("betas[0]", interval="(0, 1)"),  # With 0, the average could not be recovered from the weights.
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = 0.0025, betas: Any = (0.9, 0.999), eps: Any = 1e-8,
        weight_decay: Any = 0, warmup_steps: Any = 0, r: Any = 0, weight_lr_power: Any = 2,
    ) -> None:  # fmt: skip
        """Algorithm 1 of the paper. `param` is its y, which lies between z and their average x, so x is not kept."""
        beta1, beta2 = betas
        lr = state.scheduled_lr = lr * torch.where(state.step < warmup_steps, state.step / warmup_steps, 1)
        state.lr_max = torch.maximum(state.lr_max, lr)
        weight = state.step**r * state.lr_max**weight_lr_power
        state.weight_sum += weight
        fraction = torch.where(state.weight_sum > 0, weight / state.weight_sum, 0)

        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = state.exp_avg_sq.sqrt() / (1 - beta2**state.step) ** 0.5 + clamp_eps(eps)
        update = grad / denominator + weight_decay * param
        param += fraction * (state.z - param) - lr * (1 - beta1 * (1 - fraction)) * update
        state.z -= lr * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparameters = select_arguments(locals(), "foreach") | {"train_mode": False}
        super().__init__(params, hyperparameters, **options)

    def rule_settings(self, settings: Settings) -> Settings:
        if settings["max_unorm"]:
            raise ValueError("max_unorm would limit the step of the weights, but not that of z. Use max_grad_norm")
        return settings

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, which starts in the mode that the others are in."""
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)
        param_group.setdefault("scheduled_lr", 0.0)

    def prepare_backward(self) -> None:
        self._check_mode_change_finished()
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("this optimizer is in eval mode: call its train() before the forward pass of a step")

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        self.prepare_backward()
        loss = super().take_step(closure, gate)
        freed = self._bucket_scheduler.last_updated if self._bucket_scheduler else ()
        for group in self.param_groups:
            stepped = next((param for param in group["params"] if param.grad is not None or id(param) in freed), None)
            if stepped is not None:  # Trainers log it from the group.
                group["scheduled_lr"] = self.state[stepped]["scheduled_lr"]
        return loss

    def train(self) -> None:
        """Sets the weights, and their masters, to the point at which gradients are taken."""
        self._set_mode(True)

    def eval(self) -> None:
        """Sets the weights, and their masters, to their average. That is the model to evaluate and to save."""
        self._set_mode(False)

    @cached_property
    def _mode_change(self) -> _ModeChange:
        return _ModeChange()

    def _check_mode_change_finished(self) -> None:
        if self._mode_change.moved or self._mode_change.unwritten:
            raise RuntimeError("train() or eval() was interrupted, and has moved only some weights. Call either again")

    def _set_mode(self, train_mode: bool) -> None:
        change, executor = self._mode_change, self.step_executor
        if change.moved or change.unwritten or any(group["train_mode"] != train_mode for group in self.param_groups):
            executor.check_weights_not_swapped("change the mode")
            if not train_mode:
                check_model_uses_params(executor.reduction_scope.original_params, self.param_groups, "eval()")
            with torch.no_grad(), publish_weights(self, self.roster.get_params()):
                self._move_weights(train_mode)

    def _move_weights(self, train_mode: bool) -> None:
        moved, overrides = self._mode_change.moved, self.param_overrides
        self._write_moved_weight()
        for group in self.param_groups:
            for param in group["params"]:
                is_training = bool(group["train_mode"]) != (id(param) in moved)
                if is_training != train_mode and "z" in self.state.get(param, ()):
                    beta1 = float(overrides.get(param, {}).get("betas", group["betas"])[0])
                    self._move_toward_z(param, 1 - beta1 if train_mode else 1 - 1 / beta1)
            ids = list(map(id, group["params"]))
            run_uninterrupted([partial(group.update, train_mode=train_mode), partial(moved.difference_update, ids)])
        moved.clear()  # Some may have left the groups.

    def _move_toward_z(self, param: Tensor, fraction: float) -> None:
        weight = self.fp32_weights([param])[0] if param.itemsize == 2 else param
        local, z, step = unwrap_tensor(weight, "a parameter"), self.state[param]["z"], self.state[param].get("step", 0)
        if type(z) is not Tensor or z.device != local.device:  # It is paged, or a trainer has moved it.
            z = unwrap_tensor(self.moments(param)["z"], "z")
        # State that was made before the first step, as for a checkpoint, may be older than the weight.
        fractions = fraction * (torch.as_tensor(step, device=local.device) > 0).to(local.dtype)
        run_uninterrupted(
            [
                partial(local.lerp_, z, fractions),
                partial(self._mode_change.moved.symmetric_difference_update, [id(param)]),
                partial(self._mode_change.unwritten.extend, [] if weight is param else [(param, weight)]),
            ]
        )
        self._write_moved_weight()

    def _write_moved_weight(self) -> None:
        for param, weight in self._mode_change.unwritten:
            masters.load_fp32_weights(self.state_store, self.roster.find_params(param), [weight])
        self._mode_change.unwritten.clear()

    def __getstate__(self) -> dict[str, Any]:
        self._check_mode_change_finished()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_mode_change": _ModeChange()})  # A checkpoint brings its own mode.

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        """Each group also gets the count and the sums of its oldest parameter, so that schedulefree can load it."""
        self._check_mode_change_finished()
        saved = super().export_checkpoint(packed)
        for group in saved["param_groups"]:
            states = [state for key in group["params"] if (state := saved["state"].get(key))]
            oldest: State = max(states, key=lambda state: float(state.get("step", 0)), default={})
            group |= {group_key: float(oldest.get(key, 0)) for key, group_key in _GROUP_KEYS.items()}
            group |= {"k": int(group["k"]), "foreach": True}
        return saved

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State:
        if "format_version" in group:
            return saved
        from_group = {key: group[group_key] for key, group_key in _GROUP_KEYS.items() if group_key in group}
        return {"scheduled_lr": 0.0} | saved | from_group  # Its older releases do not save that one.

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        super().import_group(group, params, loaded)
        for key in ("k", "weight_sum", "lr_max"):
            group.pop(key, None)
