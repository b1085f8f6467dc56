"""What several adapters share: how other libraries count steps, and their old arguments."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fused_optim.checkpoint.foreign.apex import RUNNING_NORM
from fused_optim.groups import Group, Settings, get_first_device
from fused_optim.optimizer import Closure, FusedOptimizer
from fused_optim.options.registry import LR, OPTIONS
from fused_optim.options.spec import OptionSpec
from fused_optim.state.param_registry import ParamInfo, is_trainable
from fused_optim.state.spec import State
from mta.caching import cached_property


def disable_master_weights(options: Any) -> Any:
    """Returns the options with master weights off by default, because these libraries keep none."""
    return {"master_weights": False, **options}


def make_group_property(key: str) -> Any:
    """Returns a property for a mode that the other library keeps as an attribute, and we under `key` in every group."""

    def set_value(optimizer: FusedOptimizer, value: bool) -> None:
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings[key] = bool(value)

    return property(lambda optimizer: optimizer.defaults[key], set_value)


def reject_removed_arguments(**arguments: Any) -> None:
    """Raises if `step` was given any of these arguments, which the original no longer takes either."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise RuntimeError(f"step() no longer takes {', '.join(given)}: use it as you would torch.optim.Adam's")


def make_divisor_gate(div_scale: float) -> Settings:
    """Returns the `gate` that divides the gradients by `div_scale`. As in ColossalAI, 0 or less means 1."""
    return {"grad_scale": 1 / div_scale} if div_scale > 0 else {}


class Adapter(FusedOptimizer):
    """The base of all optimizers that imitate another library's."""

    # Megatron passes lr=None, and its scheduler sets the lr later. A step rejects an lr that is still None.
    option_specs: ClassVar[tuple[OptionSpec, ...]] = (replace(LR, is_optional=True),)

    @property
    def _dummy_overflow_buf(self) -> Tensor:
        """Trainers borrow this for their own calls to the applier."""
        return self._overflow_buffer

    @cached_property
    def _overflow_buffer(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int32, device=get_first_device(self.param_groups))


class IntegerStepAdapter(Adapter):
    """Saves each parameter's step count as an int, as the imitated library expects it."""

    def export_state(self, param: Tensor, state: State) -> State:
        saved = super().export_state(param, state)
        return saved | {"step": int(saved.get("step", 0))}


def _pair_with_version(step: Any) -> tuple[Any, int]:
    """A tensor's version shows an edit in place, without waiting for its device."""
    return step, step._version if isinstance(step, Tensor) and not step.is_inference() else 0


class GroupStepAdapter(Adapter):
    """Shows the step count as `group["step"]`, and only moments in `state`.

    Each parameter still has a count of its own, so that one which misses steps gets the right bias correction. A
    checkpoint records by how much such parameters lag.
    """

    loads_placeholders = True  # Megatron loads uninitialized tensors, and fills them afterwards.
    counter_keys = (
        "step",
        RUNNING_NORM,
        *(x.key for option in OPTIONS for x in option.state if x.granularity.is_scalar),
    )
    _recorded_steps: dict[int, tuple[Group, tuple[Any, int]]] = {}
    """For the id of each group: that group, and its step count at the last check."""

    def prepare_state(self, members: list[ParamInfo]) -> None:
        """Gives each of these parameters the count from which it starts."""
        counters = self.step_counters
        group_of = {id(param): group for group in self.param_groups for param in group["params"]}
        for param, layout, _ in members:
            if layout.moments and not self.state.get(param):
                counters[param] = {"step": self.defaults.get("step", 0)}
            elif param not in counters:  # The trainer made these moments, or moved them here.
                counters[param] = {"step": group_of[id(param)].get("step", 0)}

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        self._apply_edited_steps()
        loss = super().take_step(closure, gate)
        for group in self.param_groups:
            if group["params"]:
                self._increment_step(group)
        self._record_steps()
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record_steps()

    def _record_steps(self) -> None:
        # Each group is kept too, so that no other takes its id.
        self._recorded_steps = {
            id(group): (group, _pair_with_version(group.get("step"))) for group in self.param_groups
        }

    def _apply_edited_steps(self) -> None:
        """As in apex, a step count that the user puts in a group holds for all its parameters."""
        for group in self.param_groups:
            _, (recorded, version) = self._recorded_steps.get(id(group), (group, (self.defaults.get("step"), 0)))
            step, new_version = _pair_with_version(group.get("step"))
            if (step is recorded and version == new_version) or (
                type(step) is type(recorded) is int and step == recorded
            ):
                continue
            store = self.state_store
            counters = store.counters
            infos = [info for info in store.registry.find_params(group["params"]) if is_trainable(info.param)]
            store.ensure_state([info for info in infos if info.param not in counters and info.param.requires_grad])
            for param in group["params"]:
                if param in counters:
                    counters[param]["step"].copy_(torch.as_tensor(group.get("step", 0)).reshape(()))
        self._record_steps()

    def _increment_step(self, group: Group) -> None:
        step, device = group.get("step", 0), group["params"][0].device
        if not self.capturable and self.step_skipped is None:
            group["step"] = step + 1
            return
        if not isinstance(step, Tensor):
            step = torch.full((1,), step, dtype=torch.int32, device=device)
        group["step"] = step.to(device).add_(1 if self.step_skipped is None else ~self.step_skipped.to(device))

    def state_dict(self) -> dict[str, Any]:
        self._apply_edited_steps()
        return super().state_dict()

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        saved, counters = super().export_checkpoint(packed), self.step_counters
        for group, live_group in zip(saved["param_groups"], self.param_groups, strict=True):
            if "step" not in live_group:
                continue
            step, lags = int(live_group["step"]), []
            for index, (key, param) in enumerate(zip(group["params"], live_group["params"], strict=True)):
                counter = counters.get(param, {})
                if lag := step - int(counter.get("step", step)):
                    lags.append((index, lag))
                if others := {name: value for name, value in counter.items() if name != "step"}:
                    saved["state"][key] = saved["state"].get(key, {}) | others
            group |= {
                "step": live_group["step"].clone()
                if self.capturable and isinstance(live_group["step"], Tensor)
                else step,
                "step_lags": tuple(lags),
            }
        return saved

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        steps = [group["step"]] if "step" in group else [loaded[param]["step"] for param in params if param in loaded]
        super().import_group(group, params, loaded)
        if steps:
            group["step"] = max(map(int, steps))
            if self.capturable and params:
                group["step"] = torch.full((1,), group["step"], dtype=torch.int32, device=params[0].device)
